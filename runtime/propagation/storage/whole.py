"""Cumulants with every entry stored: dense up to order 2, and packed from order 3 on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from cumulantnet._support.interface import Slice
from cumulantnet.runtime.propagation.program import Value
from cumulantnet.runtime.propagation.storage.factored import factors_of
from cumulantnet.runtime.propagation.storage.skipping import covariance_map, live_inputs, mapped_from
from cumulantnet.runtime.propagation.storage.state import Factors, LoweredMap, Mapped, State, diagonal


@dataclass(frozen=True)
class Whole:
    cumulant: Value
    mean: Value  # of as many groups; a stage that arranges the cumulant reads its sizes from it

    def slice(self, linear: LoweredMap, wanted: Slice, mapped: Mapped) -> Value:
        builder, x = linear.builder, self.cumulant
        if wanted.arrange is None and (linear.is_identity or (linear.is_shift and wanted.order > 1)):
            return x
        if wanted.order <= 2 and (linear.operator or linear.is_shift):
            return self._without_matrix(linear, wanted)
        if wanted.order == 1:
            return builder.stage(wanted.map, linear.weight, x, linear.bias)[0]
        if wanted.order == 2:
            mapped.live = live_inputs(linear, x)
        axes = [wanted.order] if wanted.order > 2 and not wanted.arrange else Counter(wanted.indices).values()
        if wanted.arrange:
            (x,) = builder.stage(wanted.arrange, self.mean, x, cached=True)
        return mapped_from(linear, mapped.live, wanted.map, (x, tuple(axes)))[0]

    def _without_matrix(self, linear: LoweredMap, wanted: Slice) -> Value:
        builder, operator, x = linear.builder, linear.operator, self.cumulant
        groups, n, m = x.shape[0], linear.inputs, linear.outputs
        if operator is None:
            if wanted.order == 2:
                return diagonal(builder, x)
            return builder.compute("shift", Tensor.add, x, linear.bias, shape=x.shape, operations=groups * n)
        tracked = linear.has_trained_operator
        if wanted.order == 1:
            work = groups * operator.operations
            return builder.compute("map mean", operator, x, shape=(groups, m), products=work, tracked=tracked)
        cov = builder.compute(
            "map covariance",
            covariance_map(linear, operator, x),
            x,
            shape=(groups, m, m),
            products=groups * (n + m) * operator.operations,
            scratch=groups * (n + m) * max(part.outputs for part in operator.parts) + 2 * groups * n * m,
            tracked=tracked,
        )
        return cov if wanted.indices == "rs" else diagonal(builder, cov)

    def factors(self, linear: LoweredMap) -> Factors:
        return factors_of(linear, self.cumulant)


def whole_state(cumulants: Sequence[Value]) -> State:
    groups, width = cumulants[0].shape
    return State(tuple(Whole(cumulant, cumulants[0]) for cumulant in cumulants), groups, width)
