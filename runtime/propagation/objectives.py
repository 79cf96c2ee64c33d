"""What is demanded of a network: the output's cumulants, those of every layer, or a loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.ops import KernelStage, VarianceMargin
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.propagation.schedule import Block, Schedule
from cumulantnet.runtime.propagation.storage.factored import FactoredThird
from cumulantnet.runtime.propagation.storage.inputs import feed_shares
from cumulantnet.runtime.propagation.storage.local import Sparse
from cumulantnet.runtime.propagation.storage.state import State, Through
from cumulantnet.runtime.propagation.storage.whole import Whole, whole_state
from cumulantnet.runtime.propagation.truncation import Rule
from cumulantnet.runtime.propagation.validity import nearest_valid, tolerance

# A diagonal or local covariance of more units is written out only if it is read.
_WIDEST_AT_ONCE = 1024


class Visit(NamedTuple):
    """One block: `before` goes `through` its linear map and then its vertex, and becomes `after`."""

    block: Block
    before: State
    through: Through
    entering_cov: Value | None
    after: State


class Course(NamedTuple):
    """The lowered network, up to its last linear map."""

    builder: Builder
    schedule: Schedule
    visits: Sequence[Visit]
    state: State
    readout: Through
    is_pooled: bool  # then only the average over the groups is a variance


class Demanded(Protocol):
    @property
    def now(self) -> Sequence[Value]: ...

    @property
    def later(self) -> Sequence[Value]: ...


Results = TypeVar("Results", bound=Demanded, covariant=True)


class Objective(Protocol[Results]):
    """Hashable, since it is part of the key of a Program."""

    @property
    def project(self) -> bool: ...

    @property
    def checked(self) -> bool:
        """Whether a result that no distribution has is refused."""

    @property
    def pools(self) -> bool: ...

    @property
    def skips_constant_inputs(self) -> bool: ...

    def order(self, rule: Rule) -> int:
        """The highest order that it reads."""

    def lower(self, course: Course) -> Results: ...


class VarianceCheck(NamedTuple):
    """A covariance, and a number that is negative if one of its variances is."""

    place: str
    cov: Value
    margin: Value


def variance_check(builder: Builder, place: str, cov: Value, *shares: Value) -> VarianceCheck:
    return VarianceCheck(place, cov, builder.apply(VarianceMargin(tolerance(builder.dtype)), cov, *shares))


def _whole_cov(state: State) -> Value | None:
    form = state.forms[1] if state.order > 1 else None
    return form.cumulant if isinstance(form, Whole) else None


class CumulantSlots(NamedTuple):
    """Orders from the mean up: first those that are made at once, then those that wait until they are read."""

    now: Sequence[Value]
    later: Sequence[Value]


def _cumulants(state: State, through: Through, order: int, project: bool, lazily: bool = False) -> CumulantSlots:
    slots = state.whole(through, order)
    if project and order > 1:
        slots[1] = through.builder.compute("project", nearest_valid, slots[1], shape=slots[1].shape)
    at_once = 2 if lazily or any(isinstance(form, FactoredThird) for form in state.forms) else order
    if order > 1 and through.outputs > _WIDEST_AT_ONCE and any(isinstance(form, Sparse) for form in state.forms):
        at_once = 1
    return CumulantSlots(slots[:at_once], slots[at_once:])


class OutputSlots(NamedTuple):
    output: CumulantSlots
    checks: Sequence[VarianceCheck]

    @property
    def now(self) -> Sequence[Value]:
        return [*self.output.now, *(check.margin for check in self.checks)]

    @property
    def later(self) -> Sequence[Value]:
        return self.output.later


@dataclass(frozen=True)
class Output:
    """The output's cumulants up to `highest`. With `project`, each covariance is replaced by the nearest valid one."""

    project: bool = False
    highest: int | None = None
    checked: bool = True
    pools = False
    skips_constant_inputs = True

    def order(self, rule: Rule) -> int:
        if self.highest is not None and self.highest > rule.order:
            raise CumulantNetError(f"order is {self.highest}, but the truncation carries only order {rule.order}")
        return self.highest or rule.order

    def lower(self, course: Course) -> OutputSlots:
        builder, checks = course.builder, []
        output = _cumulants(course.state, course.readout, course.schedule.order, self.project)
        for visit in () if course.schedule.is_safe or self.project or not self.checked else course.visits:
            builder.block = visit.block.position
            if cov := _whole_cov(visit.after):
                checks.append(variance_check(builder, visit.block.vertex.name, cov))
        return OutputSlots(output, checks)


class LayerSlots(NamedTuple):
    layers: Sequence[tuple[str, CumulantSlots, CumulantSlots]]
    output: CumulantSlots

    def _all(self) -> list[CumulantSlots]:
        return [*(part for _, *parts in self.layers for part in parts), self.output]

    @property
    def now(self) -> Sequence[Value]:
        return [slot for part in self._all() for slot in part.now]

    @property
    def later(self) -> Sequence[Value]:
        return [slot for part in self._all() for slot in part.later]


@dataclass(frozen=True)
class EveryLayer:
    """The cumulants before and after each vertex, and those of the output."""

    project: bool = False
    highest: int | None = None
    checked: bool = True
    pools = False
    skips_constant_inputs = True

    def order(self, rule: Rule) -> int:
        return self.highest or rule.order

    def lower(self, course: Course) -> LayerSlots:
        builder, order, layers = course.builder, course.schedule.order, []
        output = _cumulants(course.state, course.readout, order, self.project)
        for block, before, through, _, after in course.visits:
            builder.block = block.position
            entering = _cumulants(before, through, max(order, 2), self.project, lazily=True)
            leaving = _cumulants(
                after, Through(builder, after.width), min(block.order, self.highest or block.order), project=False
            )
            layers.append((block.vertex.name, entering, leaving))
        return LayerSlots(layers, output)


class LossSlots(NamedTuple):
    """The loss is the sum of `terms`: the squared distance of the means and, from order 2 on, the variance."""

    terms: Sequence[Value]
    checks: Sequence[VarianceCheck]
    output_place: str
    targets: Value
    later: Sequence[Value] = ()

    @property
    def now(self) -> Sequence[Value]:
        return [*self.terms, *(check.margin for check in self.checks)]


@dataclass(frozen=True)
class SquaredError:
    """Eq. 55. With `checked`, the variances along the way are noted too.

    Without `shortcuts` the Program holds kernel stages alone, which a compiled loop can replay.
    """

    checked: bool
    shortcuts: bool = True
    project = False

    @property
    def pools(self) -> bool:
        return self.shortcuts

    @property
    def skips_constant_inputs(self) -> bool:
        return self.shortcuts

    def order(self, rule: Rule) -> int:
        return min(rule.order, 2)

    def lower(self, course: Course) -> LossSlots:
        builder, state, readout, order = course.builder, course.state, course.readout, course.schedule.order
        place, given = f"of the output, after {readout.name},", builder.operands.source.targets
        if given.shape[1] != readout.outputs:
            raise CumulantNetError(f"the model has {readout.outputs} outputs, but the targets have {given.shape[1]}")
        shares = feed_shares(builder)
        targets = builder.input(lambda operands: operands.source.targets, given.shape, given.requires_grad)
        if not course.visits or readout.operator or not all(isinstance(form, Whole) for form in state.forms[:order]):
            state, readout = whole_state(state.whole(readout, order)), Through(builder, readout.outputs)
        mean, *cov = state.whole(Through(builder, state.width), min(order, state.order))
        kernel, needs_torch, weight = linear_kernel(), shares.tracked or targets.tracked, readout.weight
        terms = builder.run(KernelStage(kernel.mean_loss, needs_torch), weight, mean, readout.bias, shares, targets)
        if cov:
            terms += builder.run(KernelStage(kernel.variance_loss, needs_torch), weight, *cov, shares)
        is_checked = self.checked and not course.schedule.is_safe
        return LossSlots(terms, variance_checks(course, shares) if is_checked else (), place, targets)


def variance_checks(course: Course, shares: Value) -> list[VarianceCheck]:
    builder, checks = course.builder, []
    for block, _, _, entering_cov, after in course.visits:
        builder.block = block.position
        if entering_cov:
            checks.append(variance_check(builder, f"before {block.vertex.name}", entering_cov))
        if cov := _whole_cov(after):
            checks.append(variance_check(builder, f"after {block.vertex.name}", cov, *[shares] * course.is_pooled))
    return checks
