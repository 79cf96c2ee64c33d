"""What is demanded of a network: the output's cumulants, those of every layer, or a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.ops import KernelStage, VarianceMargin
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.propagation.schedule import Block, Schedule
from cumulantnet.runtime.propagation.storage.factored import FactoredThird
from cumulantnet.runtime.propagation.storage.inputs import input_shares
from cumulantnet.runtime.propagation.storage.local import Sparse
from cumulantnet.runtime.propagation.storage.state import LoweredMap, State
from cumulantnet.runtime.propagation.storage.whole import Whole, whole_state
from cumulantnet.runtime.propagation.truncation import Truncation
from cumulantnet.runtime.propagation.validity import nearest_valid, tolerance
from cumulantnet.runtime.statistics.objectives import (
    CROSS_ENTROPY,
    gaussian_cross_entropy,
    point_count,
    require_objective_of,
    require_outputs,
)
from cumulantnet.runtime.statistics.statistics import Statistics

# A diagonal or local covariance of more units is written out only if it is read.
_WIDEST_AT_ONCE = 1024


class LoweredBlock(NamedTuple):
    """`before` goes through the `linear` map and then the block's vertex, and becomes `after`."""

    block: Block
    before: State
    linear: LoweredMap
    entering_cov: Value | None
    after: State


class LoweredNetwork(NamedTuple):
    """What an objective starts from: every block, and the state before the last linear map."""

    builder: Builder
    schedule: Schedule
    blocks: Sequence[LoweredBlock]
    state: State
    readout: LoweredMap
    is_pooled: bool  # then only the average over the groups is a variance


class CumulantValues(NamedTuple):
    """Orders from the mean up: first those that are made at once, then those that wait until they are read."""

    now: Sequence[Value]
    later: Sequence[Value] = ()


class VarianceCheck(NamedTuple):
    place: str
    margin: Value  # negative if a variance there is


@dataclass(frozen=True)
class Results:
    """The values of a Program that answer an objective."""

    cumulants: Sequence[CumulantValues] = ()  # the last are the output's
    checks: Sequence[VarianceCheck] = ()
    terms: Sequence[Value] = ()  # of a loss. A second one is the output's variance.
    targets: Value | None = None
    output_place: str = ""

    @cached_property
    def now(self) -> Sequence[Value]:
        cumulants = (value for each in self.cumulants for value in each.now)
        return [*cumulants, *self.terms, *(check.margin for check in self.checks)]

    @cached_property
    def later(self) -> Sequence[Value]:
        return [value for each in self.cumulants for value in each.later]


@dataclass(frozen=True)
class Objective(ABC):
    """Hashable, since it is part of the key of a Program."""

    checked: bool = True  # whether a result that no distribution has is refused
    project: bool = field(default=False, kw_only=True)  # each covariance becomes the nearest valid one
    # To skip inputs that do not vary, and to pool. Without them the Program can be captured at any size.
    shortcuts: bool = field(default=True, kw_only=True)
    # Its parts may differ in scale, and a bound on the whole covariance would not hold the small ones.
    is_joint: bool = field(default=False, kw_only=True)
    pools = False  # whether it is linear in the cumulants of the groups

    def order(self, truncation: Truncation) -> int:
        """The highest order that it reads."""
        return min(truncation.order, 2)

    @abstractmethod
    def lower(self, network: LoweredNetwork) -> Results: ...


@dataclass(frozen=True)
class Output(Objective):
    """The output's cumulants up to order `highest`."""

    highest: int | None = None

    def order(self, truncation: Truncation) -> int:
        if self.highest is not None and self.highest > truncation.order:
            raise CumulantNetError(f"order is {self.highest}, but the truncation carries only order {truncation.order}")
        return self.highest or truncation.order

    def lower(self, network: LoweredNetwork) -> Results:
        builder, checks = network.builder, []
        output = _cumulants(network.state, network.readout, network.schedule.order, self.project)
        for block, *_, after in (
            network.blocks if self.checked and not (network.schedule.is_safe or self.project) else ()
        ):
            builder.block = block.position
            checks += _checks(builder, block.vertex.name, _whole_cov(after))
        return Results([output], checks)


class EveryLayer(Output):
    """The cumulants before and after each vertex, and those of the output."""

    def lower(self, network: LoweredNetwork) -> Results:
        builder, order, sides = network.builder, network.schedule.order, []
        output = _cumulants(network.state, network.readout, order, self.project)
        for block, before, linear, _, after in network.blocks:
            builder.block, highest = block.position, min(block.order, self.highest or block.order)
            sides.append(_cumulants(before, linear, max(order, 2), self.project, lazily=True))
            sides.append(_cumulants(after, LoweredMap(builder, after.width), highest, project=False))
        return Results([*sides, output])


class SquaredError(Objective):
    """Eq. 55: the squared distance of the means and, from order 2 on, the variance."""

    pools = True

    def lower(self, network: LoweredNetwork) -> Results:
        builder, state, readout, order = network.builder, network.state, network.readout, network.schedule.order
        shares, targets, place = _shares_and_targets(network)
        if targets.shape[1] != readout.outputs:
            raise CumulantNetError(f"the model has {readout.outputs} outputs, but the targets have {targets.shape[1]}")
        if not network.blocks or readout.operator or not all(isinstance(x, Whole) for x in state.formats[:order]):
            state, readout = whole_state(state.whole(readout, order)), LoweredMap(builder, readout.outputs)
        mean, *cov = state.whole(LoweredMap(builder, state.width), min(order, state.order))
        kernel, needs_torch, weight = linear_kernel(), shares.tracked or targets.tracked, readout.weight
        terms = builder.run(KernelStage(kernel.mean_loss, needs_torch), weight, mean, readout.bias, shares, targets)
        if cov:
            terms += builder.run(KernelStage(kernel.variance_loss, needs_torch), weight, *cov, shares)
        checks = _hidden_checks(network, shares) if self.checked and not network.schedule.is_safe else []
        return Results((), checks, terms, targets, place)


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """The logits of each group are taken as Gaussian. `fresh` is as for `gaussian_cross_entropy`."""

    fresh: torch.Generator | None = None

    def lower(self, network: LoweredNetwork) -> Results:
        builder, is_safe = network.builder, network.schedule.is_safe
        shares, targets, place = _shares_and_targets(network)
        require_outputs(network.readout.outputs, targets.shape[1], CROSS_ENTROPY)
        mean, *cov = network.state.whole(network.readout, network.schedule.order)

        def expected(shares: Tensor, targets: Tensor, mean: Tensor, cov: Tensor | None = None) -> Tensor:
            cov = cov if cov is None or is_safe else nearest_valid(cov)
            return shares @ gaussian_cross_entropy(mean, cov, targets, self.fresh)

        groups, width = mean.shape
        logits = groups * width * point_count(groups, width - 1, self.fresh is not None)
        costs = {"operations": 20 * logits, "products": 2 * width * logits, "scratch": 4 * logits}
        value = builder.compute("cross-entropy", expected, shares, targets, mean, *cov, shape=(), **costs)
        checks = []
        if self.checked and not is_safe:
            at_the_output = _checks(builder, place, cov[0] if cov else None)
            checks = _hidden_checks(network, shares) + at_the_output
        return Results((), checks, [value], targets, place)


def loss_objective(name: str, stats: Statistics, checked: bool, fresh: torch.Generator | None = None) -> Objective:
    require_objective_of(stats, name)
    return CrossEntropy(checked, fresh) if name == CROSS_ENTROPY else SquaredError(checked)


def _cumulants(state: State, linear: LoweredMap, order: int, project: bool, lazily: bool = False) -> CumulantValues:
    values = state.whole(linear, order)
    if project and order > 1:
        values[1] = linear.builder.compute("project", nearest_valid, values[1], shape=values[1].shape)
    at_once = 2 if lazily or any(isinstance(stored, FactoredThird) for stored in state.formats) else order
    if order > 1 and linear.outputs > _WIDEST_AT_ONCE and any(isinstance(stored, Sparse) for stored in state.formats):
        at_once = 1
    return CumulantValues(values[:at_once], values[at_once:])


def _shares_and_targets(network: LoweredNetwork) -> tuple[Value, Value, str]:
    """And how a message names the output's variance."""
    builder, given = network.builder, network.builder.operands.source.targets
    shares = input_shares(builder)
    targets = builder.input(lambda operands: operands.source.targets, given.shape, given.requires_grad)
    return shares, targets, f"of the output, after {network.readout.name},"


def _whole_cov(state: State) -> Value | None:
    stored = state.formats[1] if state.order > 1 else None
    return stored.cumulant if isinstance(stored, Whole) else None


def _checks(builder: Builder, place: str, cov: Value | None, *shares: Value) -> list[VarianceCheck]:
    """None where the covariance is not formed."""
    return [VarianceCheck(place, builder.apply(VarianceMargin(tolerance(builder.dtype)), cov, *shares))] if cov else []


def _hidden_checks(network: LoweredNetwork, shares: Value) -> list[VarianceCheck]:
    builder, checks = network.builder, []
    for block, _, _, entering_cov, after in network.blocks:
        builder.block = block.position
        checks += _checks(builder, f"before {block.vertex.name}", entering_cov)
        checks += _checks(builder, f"after {block.vertex.name}", _whole_cov(after), *[shares] * network.is_pooled)
    return checks
