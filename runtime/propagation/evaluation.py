"""The driver: model -> operands -> Program -> backend, and then its cost or its values."""

import copy
from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.backends.backends import check_backend
from cumulantnet.runtime.base.memory import format_bytes, require_memory
from cumulantnet.runtime.frontend.network import Reader, sample_shape
from cumulantnet.runtime.propagation.capture.repeats import replayed
from cumulantnet.runtime.propagation.choice import Choice
from cumulantnet.runtime.propagation.lowering import lowered
from cumulantnet.runtime.propagation.objectives import Objective, Results
from cumulantnet.runtime.propagation.operands import Operands, checked_like
from cumulantnet.runtime.propagation.program.costs import Plan, plan_of
from cumulantnet.runtime.propagation.program.running import Values, fed, run
from cumulantnet.runtime.propagation.regression import carrying_targets, of_differences, target_variance
from cumulantnet.runtime.propagation.schedule import Mask
from cumulantnet.runtime.propagation.source import InputSource
from cumulantnet.runtime.propagation.truncation import TruncationLike, as_rule
from cumulantnet.runtime.sampling.forward import require_finite_parameters as require_finite_parameters
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics


class Evaluation(Generic[Results]):
    """A model, an input and an objective, ready to run. `repeats` is how often that is expected to happen."""

    def __init__(
        self,
        model: nn.Module,
        given: Cumulants | Statistics,
        objective: Objective[Results],
        truncation: TruncationLike = 2,
        backend: str = "auto",
        input_shape: Sequence[int] | None = None,
        mask: Mask = None,
        repeats: int = 1,
    ) -> None:
        check_backend(backend)
        self.objective, self.rule, self.mask = objective, as_rule(truncation), mask
        self.model, self.given, self._backend_name, self._repeats = model, given, backend, repeats
        cumulants = given.cumulants if isinstance(given, Statistics) else given
        self.shape = sample_shape(model, cumulants.width, shape_of_samples(model, cumulants, input_shape))
        self._inputs, self._targets, self.target_variance = cumulants.width, 0, 0.0
        if isinstance(given, Statistics) and given.joint:
            self._targets, self.target_variance, given = given._outputs, target_variance(given), of_differences(given)
        self._read = Reader(model, cumulants.width, self.shape)
        network: Sequence[Any] = self._read()
        self.like = checked_like(network[::2], cumulants.mean)
        self._lower(network, InputSource(given, self.like))
        self._choose()

    def _choose(self) -> None:
        schedule, program, learns = self.lowered.schedule, self.lowered.program, isinstance(self.given, Statistics)
        self.choice = Choice(self._backend_name, schedule, program, self.like, self._repeats, learns)
        self.backend = self.choice.backend

    def with_truncation(self, truncation: TruncationLike) -> "Evaluation[Results]":
        """The model is not read again."""
        other = copy.copy(self)
        other.rule = as_rule(truncation)
        other.lowered = lowered(self.operands, other.rule, self.mask, self.objective)
        other._choose()
        return other

    def _lower(self, network: Sequence[Any], source: InputSource) -> None:
        if self._targets:
            network = carrying_targets(network, self._inputs, self._targets, self.like)
        self.operands = Operands(network[::2], network[1::2], source)
        self.lowered = lowered(self.operands, self.rule, self.mask, self.objective)

    def refresh(self) -> None:
        """Take the model's weights as they are now. What was prepared from the input stays."""
        self._lower(self._read(), self.operands.source)

    @property
    def plan(self) -> Plan:
        return plan_of(self.lowered.program, self.backend)

    def run(self) -> Values:
        self.require_memory()
        program, source = self.lowered.program, self.operands.source
        values = fed(program, self.operands)
        if not replayed(program, self.choice, values, source):
            run(program, self.backend, values, source)
        self.choice.note_run()
        return values

    def require_memory(self) -> None:
        needed, like, schedule = self.plan.peak_bytes, self.like, self.lowered.schedule
        order = max((block.order for block in schedule.blocks), default=schedule.order)
        what = f"carrying order {order} through {self.lowered.widest} units"
        advice = "Use fewer units or groups, or a lower rank."
        if any(spec.order > 2 and not spec.factored for spec in schedule.specs):
            advice += " Order 2 and Truncation(3, wide=True) need far less."
        if like.is_cpu:
            require_memory(needed, what, advice)
        elif like.is_cuda and needed > torch.cuda.get_device_properties(like.device).total_memory:
            raise CumulantNetError(f"{what} needs {format_bytes(needed)}, more than the GPU has. {advice}")


def shape_of_samples(model: nn.Module, cumulants: Cumulants, input_shape: Sequence[int] | None) -> Sequence[int] | None:
    """`input_shape` if it is given, else the shape that the input remembers, unless the model knows its own."""
    remembered = cumulants._sample_shape
    if input_shape is not None or remembered is None:
        return input_shape
    known = sample_shape(model, cumulants.width, None)
    if len(known) == 1 and getattr(model, "input_shape", None) is None:
        return remembered
    if len(long := [n for n in known if n > 1]) > 1 and long != [n for n in remembered if n > 1]:
        raise CumulantNetError(f"the model takes samples of shape {known}, but the inputs have the shape {remembered}")
    return known
