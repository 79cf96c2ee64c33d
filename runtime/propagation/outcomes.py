"""From the values of a finished run to what users get: cumulants and losses that some distribution has."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cumulantnet._base.errors import ValidityError
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import is_functorch_active, without_autocast
from cumulantnet.runtime.propagation.costs import plan_of
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.objectives import CumulantValues
from cumulantnet.runtime.propagation.program import Env, Value
from cumulantnet.runtime.propagation.truncation import Exact
from cumulantnet.runtime.propagation.validity import (
    cause,
    impossible_higher_orders,
    invalid,
    mended,
    require_orders,
    tolerance,
    without_negative_rounding,
)
from cumulantnet.runtime.sampling.forward import require_finite_parameters
from cumulantnet.runtime.statistics.cumulants import Cumulants, Lazy


@dataclass(frozen=True)
class Loss:
    value: Tensor
    # Where a variance was checked, and a number that is negative if it is.
    margins: dict[str, Tensor]


@dataclass(frozen=True)
class Layer:
    """The cumulants before and after one activation. For the output, the two are the same."""

    name: str
    before: Cumulants
    after: Cumulants


def loss_of(evaluation: Evaluation) -> Loss:
    values, results, source = evaluation.run(), evaluation.lowered.results, evaluation.operands.source
    value, *variance = (values[term.index] for term in results.terms)
    margins = {check.place: values[check.margin.index] for check in results.checks}
    if variance and results.checks:
        scale = value + source.shares @ source.targets.square().sum(1) + evaluation.target_variance
        margins[results.output_place] = (variance[0] + tolerance(value.dtype) * scale).detach()
    return Loss(sum(variance, value), margins)


def valid_loss(run: Evaluation) -> Tensor:
    if run.objective.checked:
        require_orders(run.lowered.schedule, run.operands.source.cumulants)
    loss = loss_of(run)
    if _has_numbers(run):
        if not math.isfinite(loss.value.detach()):
            require_finite_parameters(run.model)
        if place := next((place for place, value in loss.margins.items() if value < 0), None):
            raise invalid(run.lowered.schedule, f"the loss is {loss.value.item():.3g}: a variance {place} is negative")
        if run.objective.checked and not math.isfinite(loss.value.detach()):
            raise ValidityError(f"the loss overflows {run.like.dtype}")
    return loss.value


def valid_output(run: Evaluation) -> Cumulants:
    values, results = _values(run), run.lowered.results
    margins = [(check.place, values[check.margin.index]) for check in results.checks]
    return cumulants_of(run, values, results.cumulants[-1], "the output", margins)


def valid_layers(run: Evaluation) -> list[Layer]:
    values, names = _values(run), [vertex.name for vertex in run.operands.vertices]
    places = [*(place for name in names for place in (f"the input of {name}", name)), "the output"]
    *sides, output = map(functools.partial(cumulants_of, run, values), run.lowered.results.cumulants, places)
    return [*map(Layer, names, sides[::2], sides[1::2]), Layer("output", output, output)]


def _values(run: Evaluation) -> Env:
    if run.objective.checked:
        require_orders(run.lowered.schedule, run.operands.source.cumulants)
    return run.run()


def _has_numbers(run: Evaluation) -> bool:
    return not (run.like.is_meta or is_functorch_active())


def _is_finite(tensor: Tensor) -> bool:
    """A sum is quicker, but may itself overflow."""
    return math.isfinite(tensor.sum()) or bool(tensor.isfinite().all())


def cumulants_of(
    run: Evaluation, values: Env, results: CumulantValues, name: str, margins: Sequence[tuple[str, Tensor]] = ()
) -> Cumulants:
    """Those of the place `name`. Unless the run allows it, what no distribution has is refused."""
    batch, is_judged = run.operands.source.cumulants.batch_shape, run.objective.checked and _has_numbers(run)
    now = [_with_batch(values[value.index], batch) for value in results.now]
    if _has_numbers(run) and not all(_is_finite(each.detach()) for each in now):
        require_finite_parameters(run.model)
        if is_judged:
            raise ValidityError(f"the cumulants of {name} overflow {run.like.dtype}")
    if is_judged and (negative := next((place for place, margin in margins if margin < 0), None)):
        raise _impossible(run, f"a variance after {negative} is negative")
    if is_judged and len(now) > 1:
        is_safe = run.lowered.schedule.is_safe
        if (cov := now[1] if is_safe else mended(now[1])) is None:
            raise _impossible(run, f"the covariance of {name} is indefinite")
        now[1] = without_negative_rounding(cov, is_safe)
    later = (
        _on_request(run, values, value, f"the cumulant of order {order} of {now[0].shape[-1]} units")
        for order, value in enumerate(results.later, len(now) + 1)
    )
    result = Cumulants.from_packed([*now, *later])
    if is_judged and (finding := impossible_higher_orders(result)):
        raise ValidityError(
            f"no distribution has the cumulants of {name}: {finding}. The expansion fails here: use "
            "Truncation(components=) or predict. allow_invalid=True gives the numbers as they are."
        )
    result.truncation = "exact" if isinstance(run.truncation, Exact) else run.truncation
    if isinstance(run.truncation, Exact) and run.objective.checked and not run.mask:
        result.error = result.mean.new_zeros(batch)
    return result


def _impossible(run: Evaluation, finding: str) -> ValidityError:
    return ValidityError(
        f"{finding}, because {cause(run.lowered.schedule)}. project=True gives the nearest valid covariance, and "
        "allow_invalid=True the numbers as they are."
    )


def _with_batch(tensor: Tensor, batch: torch.Size) -> Tensor:
    return tensor.reshape(*batch, *tensor.shape[1:])


def _on_request(evaluation: Evaluation, values: Env, value: Value, what: str) -> Lazy:
    program, backend, source = evaluation.lowered.later[value], evaluation.backend, evaluation.operands.source
    inputs = {each.value for each in evaluation.lowered.program.inputs}
    borrowed: Env = [None] * program.size
    for part in program.borrowed:  # the model or the input may be changed before the cumulant is read
        borrowed[part.index] = values[part.index].clone() if part in inputs else values[part.index]
    tracking = torch.is_grad_enabled()

    @functools.cache
    @without_autocast
    def later() -> Tensor:
        if source.like.is_cpu:
            require_memory(plan_of(program, backend).peak_bytes, what, "Read only the lower orders.")
        with torch.set_grad_enabled(tracking):
            found = program.run(backend, borrowed.copy())[value.index]
            return _with_batch(found, source.cumulants.batch_shape)

    return later
