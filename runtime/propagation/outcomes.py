"""From the slots of a finished run to what users get: Cumulants and losses."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.objectives import CumulantSlots, LossSlots
from cumulantnet.runtime.propagation.program.costs import plan_of
from cumulantnet.runtime.propagation.program.program import Slot
from cumulantnet.runtime.propagation.program.running import Values, run
from cumulantnet.runtime.propagation.validity import tolerance
from cumulantnet.runtime.statistics.cumulants import Cumulants, Form


@dataclass(frozen=True)
class Loss:
    value: Tensor
    # Where a variance was checked, and a number that is negative if it is.
    margins: dict[str, Tensor]


def loss_of(evaluation: Evaluation[LossSlots]) -> Loss:
    values, slots, source = evaluation.run(), evaluation.lowered.results, evaluation.operands.source
    value, *variance = (values[term.index] for term in slots.terms)
    margins = {check.place: values[check.margin.index] for check in slots.checks}
    if variance and slots.checks:
        scale = value + source.shares @ source.targets.square().sum(1) + evaluation.target_variance
        margins[slots.output_place] = (variance[0] + tolerance(value.dtype) * scale).detach()
    return Loss(sum(variance, value), margins)


def cumulants_of(evaluation: Evaluation[Any], values: Values, slots: CumulantSlots) -> Cumulants:
    batch = evaluation.operands.source.cumulants.batch_shape
    forms: list[Form] = [_with_batch(values[slot.index], batch) for slot in slots.now]
    for slot in slots.later:
        what = f"the cumulant of order {len(forms) + 1} of {slots.now[0].shape[1]} units"
        forms.append(_on_request(evaluation, values, slot, what))
    return Cumulants._trusted(forms)


def _with_batch(tensor: Tensor, batch: torch.Size) -> Tensor:
    return tensor.reshape(*batch, *tensor.shape[1:])


def _on_request(evaluation: Evaluation[Any], values: Values, slot: Slot, what: str) -> Form:
    program, backend, source = evaluation.lowered.later[slot], evaluation.backend, evaluation.operands.source
    parameters = {feed.slot for feed in evaluation.lowered.program.feeds if feed.is_parameter}
    borrowed: Values = [None] * program.slot_count
    for part in program.borrowed:  # a weight is copied, since the model may be trained on before the cumulant is read
        borrowed[part.index] = values[part.index].clone() if part in parameters else values[part.index]
    tracking = torch.is_grad_enabled()

    @functools.cache
    @without_autocast
    def later() -> Tensor:
        if source.like.is_cpu:
            require_memory(plan_of(program, backend).peak_bytes, what, "Read only the lower orders.")
        with torch.set_grad_enabled(tracking):
            found = run(program, backend, borrowed.copy(), source)[slot.index]
            return _with_batch(found, source.cumulants.batch_shape)

    return later
