"""The expansions that `predict` may use: what they cost, and how far off they are.

They run in torch, on shipped kernels, so nothing is compiled. Times are nominal, counted from operations, so that
a seed gives the same answer on a busy machine as on an idle one.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.backends.backends import TORCH
from cumulantnet.runtime.base.memory import fits
from cumulantnet.runtime.frontend.maps import Operator
from cumulantnet.runtime.frontend.network import Activation, read_network
from cumulantnet.runtime.frontend.stacks import read_stack
from cumulantnet.runtime.prediction.sampler import Answer
from cumulantnet.runtime.propagation.costs import Plan, plan_of
from cumulantnet.runtime.propagation.lowering import Lowered, lowered
from cumulantnet.runtime.propagation.objectives import CumulantValues, LoweredNetwork, Output, Results
from cumulantnet.runtime.propagation.operands import InputSource, Operands, checked_like
from cumulantnet.runtime.propagation.storage.state import LoweredMap
from cumulantnet.runtime.propagation.truncation import Truncation
from cumulantnet.runtime.sampling.forward import Forward
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.rare_events import total_variance

# Nominal seconds on one core: for an operation in a matrix product, for any other, and for one step of a plan.
_PRODUCT, _ELEMENTWISE, _STEP = 1.3e-11, 3e-10, 2e-5
# For a normal number and a unit of one sample; for the vertices of a layer, and of each unit in it.
_NORMAL_NUMBER, _UNIT, _VERTICES, _VERTICES_A_UNIT = 6e-9, 1e-9, 1e-3, 6e-6
_WORTH_RECORDING = 0.1
_LEAST_WIDTH, _LEAST_INPUTS = 64, 32
_NEXT_TERM = 3  # over the effective width, it is the error of order 3 as a share of its step
_BYTES_AT_ONCE = 2**28
# What the vertices and the summed edge promise.
_MEAN_ACCURACY, _COV_ACCURACY = 1e-5, 1e-4


@dataclass(frozen=True)
class _MeanAndCovariance(Output):
    """Of the output and then, in a deep network, of the last hidden layer."""

    def order(self, truncation: Truncation) -> int:
        return 2

    def lower(self, network: LoweredNetwork) -> Results:
        output, hidden = network.state.whole(network.readout, 2), LoweredMap(network.builder, network.state.width)
        return Results([CumulantValues(output + (network.state.whole(hidden, 2) if network.blocks[1:] else []))])


def readable_network(forward: Forward, inputs: Inputs, samples: float) -> Sequence[Any] | None:
    """The model as linear maps and activations. None for any other, and where `samples` are quicker than reading."""
    if forward.is_random or forward.like.dtype not in (torch.float32, torch.float64):
        return None
    width, seconds = inputs.centres.shape[1], 2 * forward.size * _PRODUCT + inputs.dimensions * _NORMAL_NUMBER
    try:
        network: Sequence[Any] | None = read_stack(forward.model, forward.shape, width)
        if network is None and samples * seconds > _WORTH_RECORDING:
            network = read_network(forward.model, width, forward.shape)
        # A model without weights is read in float64, whatever it runs in.
        if network is None or checked_like(network[::2], forward.like).dtype != forward.like.dtype:
            return None
    except CumulantNetError:
        return None
    return network if all(isinstance(vertex, Activation) for vertex in network[1::2]) else None


class Expansions:
    def __init__(self, network: Sequence[Any], like: Tensor, inputs: Inputs) -> None:
        self.network, self._like = network, like
        # A Gaussian reaches the only activation, so order 2 leaves nothing out.
        self.is_exact = len(network) <= 3
        self._plans: dict[tuple[int, int], Plan] = {}
        hidden = [len(step.bias) for step in network[:-1:2] if isinstance(step, Operator)]
        hidden += [len(step.weight) for step in network[:-1:2] if getattr(step, "weight", None) is not None]
        # Order 3 is an expansion in 1 / width. In narrow networks its step from order 2 says little of its error.
        self.is_wide = min(hidden, default=0) >= _LEAST_WIDTH and inputs.dimensions >= _LEAST_INPUTS
        self._hidden_units = sum(hidden)
        self.seconds_a_sample = inputs.dimensions * _NORMAL_NUMBER
        for step in network[::2]:
            if isinstance(step, Operator):
                self.seconds_a_sample += step.operations * _PRODUCT + step.outputs * _UNIT
            elif step.weight is not None:
                self.seconds_a_sample += 2 * step.weight.numel() * _PRODUCT + len(step.weight) * _UNIT

    def samples_as_dear(self, inputs: Inputs, order: int, components: int = 1) -> float:
        """For each group."""
        try:
            plan = self._plan(inputs, order, components)
        except CumulantNetError:
            return torch.inf
        work = sum(step.operations * (_PRODUCT if step.is_product else _ELEMENTWISE) for step in plan.steps)
        calls = len(plan.steps) * _STEP + len(self.network) // 2 * _VERTICES
        seconds = (
            work + components * self._hidden_units * _VERTICES_A_UNIT + calls / min(len(inputs), _groups_at_once(plan))
        )
        return seconds / self.seconds_a_sample if fits(plan.peak_bytes) else torch.inf

    def expand(self, inputs: Inputs, order: int, components: int = 1) -> list[Answer]:
        """For the output and any last hidden layer, as if exact. Empty where a vertex is refused, or warns."""
        step, parts = _groups_at_once(self._plan(inputs, order, components)), []
        with warnings.catch_warnings(action="error", category=CumulantNetWarning):
            try:
                for start in range(0, len(inputs), step):
                    operands, found = self._lowered(inputs[start : start + step], order, components)
                    values = found.program.run(TORCH, found.program.bind(operands), operands.source)
                    parts.append([values[slot.index].cpu().double() for slot in found.results.now])
            except (CumulantNetError, CumulantNetWarning):
                return []
        moments = list(map(torch.cat, zip(*parts, strict=True)))
        errors = [moments[0].new_full((len(inputs),), error) for error in (_MEAN_ACCURACY, _COV_ACCURACY)]
        return [Answer(mean, cov, *errors) for mean, cov in zip(moments[::2], moments[1::2], strict=True)]

    def _plan(self, inputs: Inputs, order: int, components: int) -> Plan:
        """For one group."""
        if (order, components) not in self._plans:
            self._plans[order, components] = plan_of(self._lowered(inputs[:1], order, components)[1].program, TORCH)
        return self._plans[order, components]

    def _lowered(self, inputs: Inputs, order: int, components: int) -> tuple[Operands, Lowered]:
        operands = Operands(self.network[::2], self.network[1::2], InputSource(inputs.cumulants(), self._like))
        truncation = Truncation(order, wide=True, components=components)  # `wide` takes polynomials to the same kernels
        return operands, lowered(operands, truncation, None, _MeanAndCovariance())


def _groups_at_once(plan: Plan) -> int:
    return max(1, _BYTES_AT_ONCE // max(plan.peak_bytes, 1))


def with_errors(thirds: Sequence[Answer], seconds: Sequence[Answer], pilot: Answer) -> Answer:
    """Order 3 with its errors: its step from order 2, shrunk as the series shrinks, unless the pilot shows more.

    The step of a few outputs may vanish by chance, so that of the last hidden layer counts too.
    """
    steps = [torch.stack(third.distances(second)) for third, second in zip(thirds, seconds, strict=True)]
    (step, cov_step), third = torch.stack(steps).amax(0), thirds[0]
    hidden = thirds[1].cov
    effective_width = total_variance(hidden).square() / hidden.square().sum((1, 2))
    ratio, (missed, cov_missed) = (_NEXT_TERM / effective_width).clamp(max=1), pilot.distances(third)
    error = torch.maximum(third.error + ratio * step, _beyond_noise(missed, pilot.error))
    cov_error = torch.maximum(third.cov_error + ratio * cov_step, _beyond_noise(cov_missed, pilot.cov_error))
    return third._replace(error=error.nan_to_num(torch.inf), cov_error=cov_error)


def _beyond_noise(distance: Tensor, noise: Tensor) -> Tensor:
    return distance.where(~(distance <= 2.5 * noise), 0)
