"""Units that are off, or saturated, leave the products of the next map, and linear ones add no factors to order 3.

Which these are shows only in a run. So a plan counts every unit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cumulantnet._support.interface import Cost, Shape, Stage, StageCost
from cumulantnet.runtime.backends.backends import Backend
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.ops import KernelStage
from cumulantnet.runtime.base.arrays import reused_tensor
from cumulantnet.runtime.frontend.maps import Operator, Rearrangement, RowMap
from cumulantnet.runtime.propagation.program import Value
from cumulantnet.runtime.propagation.storage.live import counting_factors, live_units
from cumulantnet.runtime.propagation.storage.matrix_free import Linear, from_live_rows, mapped_covariance
from cumulantnet.runtime.propagation.storage.state import LoweredMap
from cumulantnet.runtime.statistics.packing import selected_positions

# Less would not repay the search and the copies: the operations on one group, and on each entry that a stage takes.
_LEAST_OPERATIONS, _LEAST_ON_AN_ENTRY = 4e7, 300


def _may_skip(linear: LoweredMap, *values: Value) -> bool:
    """Not for a gradient, which need not be small where a unit's share is."""
    return bool(linear.tolerance) and linear.builder.device.type == "cpu" and not any(x.tracked for x in values)


def _repays(operations: int, *values: Value) -> bool:
    entries = sum(math.prod(value.shape) for value in values)
    return operations >= max(_LEAST_OPERATIONS * values[0].shape[0], _LEAST_ON_AN_ENTRY * entries)


def live_inputs(linear: LoweredMap, cov: Value) -> Value | None:
    """None where all count."""
    if not _may_skip(linear, cov, linear.weight):
        return None
    (groups, n, _), m = cov.shape, linear.outputs
    function, work = partial(live_units, linear.tolerance), groups * n * (3 * n + 4 * m)
    return linear.builder.compute(
        "live units", function, linear.weight, cov, shape=(groups, n), operations=work, scratch=n * (n + m)
    )


def _is_sifted(linear: LoweredMap, stage: Stage, *values: Value) -> bool:
    cost = stage.cost(linear.weight.shape, *(value.shape for value in values))
    return _may_skip(linear, *values) and _repays(sum(step.operations for step in cost.forward), *values)


def mapped_from(
    linear: LoweredMap, live: Value | None, stage: Stage, *inputs: tuple[Value, tuple[int, ...]]
) -> tuple[Value, ...]:
    """A stage that takes the weight and then these values. Each has the orders of its packed axes over the inputs."""
    values, axes = zip(*inputs, strict=True)
    if live and _is_sifted(linear, stage, *values):
        return linear.builder.run(_OnLiveInputs(KernelStage(stage), axes), linear.weight, *values, live)
    return linear.builder.stage(stage, linear.weight, *values)


def opened(linear: LoweredMap, live: Value | None, cov: Value, *made: Value) -> tuple[Value, ...]:
    """The results of `open_factors` for what an activation `made`, and then the CP weights."""
    stage = linear_kernel().open_factors
    if live and _is_sifted(linear, stage, *made):
        return linear.builder.run(_OnCountingFactors(linear.tolerance), linear.weight, *made, cov, live)
    return *linear.builder.stage(stage, linear.weight, *made), made[-1]


def covariance_map(linear: LoweredMap, operator: Operator, cov: Value) -> Linear:
    """W S W^T. A chain of convolutions and scales skips the rows of units that are off; its outputs keep their grid."""
    whole, work = partial(mapped_covariance, operator.linear), math.prod(cov.shape[:2]) * operator.operations
    if not _may_skip(linear, cov) or not _repays(2 * work, cov) or linear.has_trained_operator:
        return whole
    parts = []
    for part in operator.parts:
        step = part.as_convolution(None) if isinstance(part, RowMap) else part
        if step is None or (isinstance(step, Rearrangement) and step.sources is not None):
            return whole
        parts.append(step)

    def skipping(cov: Tensor) -> Tensor:
        live = live_units(linear.tolerance, parts, cov)
        return whole(cov) if live.all() else from_live_rows(operator.linear, operator.outputs, cov, live)

    return skipping


@dataclass(frozen=True)
class _OnLiveInputs:
    """A kernel knows no sizes, so each group can take it on its own live inputs."""

    op: KernelStage
    axes: tuple[tuple[int, ...], ...]

    @property
    def name(self) -> str:
        return self.op.name

    def cost(self, *shapes: Shape) -> StageCost:
        cost = self.op.cost(*shapes[:-1])
        copies = math.prod(shapes[0]) + sum(math.prod(shape[1:]) for shape in shapes[1:])
        return cost._replace(forward=[*cost.forward, Cost("live units", entries=copies)])

    def run(self, backend: Backend, inputs: Sequence[Any]) -> Sequence[Any]:
        weight, *values, live = inputs
        if live.all():
            return self.op.run(backend, [weight, *values])
        results: list[Tensor] = []
        for group, is_live in enumerate(live):
            units = is_live.nonzero()[:, 0]
            parts = [_cut(value[group], units, orders)[None] for value, orders in zip(values, self.axes, strict=True)]
            found = self.op.run(backend, [weight.index_select(1, units), *parts])
            if len(live) == 1:
                return found
            results = results or [reused_tensor(part, len(live), *part.shape[1:]) for part in found]
            for result, part in zip(results, found, strict=True):
                result[group] = part[0]
        return results


@dataclass(frozen=True)
class _OnCountingFactors:
    """Its factors may have a lower rank than was planned."""

    tolerance: float
    name = "open_factors"

    def cost(self, *shapes: Shape) -> StageCost:
        cost = linear_kernel().open_factors.cost(*shapes[:4])
        choice = Cost("live units", 8 * math.prod(shapes[1]), 3 * math.prod(shapes[1]))
        return cost._replace(outputs=[*cost.outputs, shapes[3]], forward=[*cost.forward, choice])

    def run(self, backend: Backend, inputs: Sequence[Any]) -> Sequence[Any]:
        (weight, *made, cov, live), kernel = inputs, linear_kernel()
        counts = counting_factors(self.tolerance, weight, cov, *made)
        (cp_factor, repeated, cp_weight), rank = made, int(counts.sum(1).max())
        if counts.all() and live.all():
            return *backend.call(kernel.open_factors, [weight, *made]), cp_weight
        # They go on as older factors do. A group with fewer is filled up with zeros.
        counts, units = (part[:, :rank] for part in counts.sort(dim=1, descending=True, stable=True))
        unit = cov.new_zeros(*live.shape, rank).scatter_(1, units[:, None], counts[:, None].to(cov))
        chosen = torch.arange(len(units), device=units.device)[:, None], units
        factors = unit, cp_factor.take_along_dim(units[:, None], 2), repeated[chosen].mT, cp_weight[chosen]
        carry = _OnLiveInputs(KernelStage(kernel.carry_factors), (*[(1,)] * 4, ()))
        return *carry.run(backend, [weight, torch.ones_like(cp_weight), *factors, live]), factors[3]


def _cut(x: Tensor, units: Tensor, orders: Sequence[int]) -> Tensor:
    for axis, order in enumerate(orders):
        x = x.index_select(axis, units if order == 1 else selected_positions(units.tolist(), order))
    return x
