"""Units that are off, or saturated, leave the products of the next map, and linear ones add no factors to order 3.

Which these are shows only in a run. So a plan counts every unit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor

from cumulantnet._support.interface import Cost, Shape, Stage, StageCost
from cumulantnet.runtime.backends.backends import Backend
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.ops import KernelStage
from cumulantnet.runtime.base.arrays import reused_tensor
from cumulantnet.runtime.propagation.program import Value
from cumulantnet.runtime.propagation.storage.state import LoweredMap
from cumulantnet.runtime.statistics.packing import selected_positions

# Less would not repay the search and the copies: the operations of a stage on one group, those on each entry that it
# takes, and the share of its inputs that are off.
_LEAST_OPERATIONS, _LEAST_ON_AN_ENTRY, _LEAST_OFF = 4e7, 300, 1 / 4


def beyond(sizes: Tensor, share: float) -> Tensor:
    """False for the smallest entries of each row, as long as they hold less than this share of its sum."""
    rising, order = sizes.sort(stable=True)
    is_small = rising.cumsum(-1) < share * sizes.sum(-1, keepdim=True)
    return torch.empty_like(is_small).scatter_(-1, order, ~is_small)


def live_inputs(linear: LoweredMap, cov: Value) -> Value | None:
    """None where all count. They do for a gradient, which need not be small where a unit's share is."""
    if not linear.tolerance or linear.builder.device.type != "cpu" or cov.tracked or linear.weight.tracked:
        return None
    (groups, n, _), m = cov.shape, linear.outputs
    function, work = partial(live_units, linear.tolerance), groups * n * (3 * n + 4 * m)
    return linear.builder.compute(
        "live units", function, linear.weight, cov, shape=(groups, n), operations=work, scratch=n * (n + m)
    )


def _reach(weight: Tensor, variance: Tensor) -> Tensor:
    """The squared weights of each unit, each over what its output would get from independent inputs."""
    squares = weight.square()
    return (variance @ squares.mT).clamp(min=torch.finfo(weight.dtype).tiny ** 0.75).reciprocal() @ squares


def live_units(tolerance: float, weight: Tensor, cov: Tensor) -> Tensor:
    """Without the others, the covariance changes by less than `tolerance` of its Frobenius norm.

    There each unit is scaled by its reach. So it stays if any output depends on it, however small that output is.
    """
    variance = cov.diagonal(dim1=1, dim2=2).abs()
    reach = _reach(weight, variance)
    shares, live = reach * variance, torch.ones_like(variance, dtype=torch.bool)
    is_promising = (shares < tolerance * shares.sum(1, keepdim=True)).sum(1) >= _LEAST_OFF * weight.shape[1]
    if groups := is_promising.nonzero()[:, 0].tolist():
        rows = torch.stack([(cov[group] * reach[group]).mul_(cov[group]).sum(1) for group in groups])
        live[groups] = beyond(rows * reach[groups], tolerance**2 / 2)  # rows and columns
    return live | (live.sum(1, keepdim=True) > (1 - _LEAST_OFF) * weight.shape[1])


def counting_factors(
    tolerance: float, weight: Tensor, cov: Tensor, cp_factor: Tensor, repeated: Tensor, cp_weight: Tensor
) -> Tensor:
    """The factors of the other units hold less than tolerance^2 of the terms' squared norm, scaled by the reach.

    The terms of different units are orthogonal, since each has a leg along its own unit.
    """
    reach = _reach(weight, cov.diagonal(dim1=1, dim2=2).abs())
    scale = reach.sqrt()
    stars = cp_weight * scale * (cp_factor * scale[..., None]).square_().sum(1)
    rest = (repeated * reach[..., None]).mul_(scale[:, None]).square_().sum(2)
    return beyond(stars.double().square() + rest, tolerance**2)


def _repays(live: Value | None, stage: Stage, weight: Value, *values: Value) -> TypeGuard[Value]:
    shapes = [value.shape for value in values]
    least = max(_LEAST_OPERATIONS * shapes[0][0], _LEAST_ON_AN_ENTRY * sum(map(math.prod, shapes)))
    is_large = sum(step.operations for step in stage.cost(weight.shape, *shapes).forward) >= least
    return live is not None and is_large and not any(value.tracked for value in values)


def mapped_from(
    linear: LoweredMap, live: Value | None, stage: Stage, *inputs: tuple[Value, tuple[int, ...]]
) -> tuple[Value, ...]:
    """A stage that takes the weight and then these values. Each has the orders of its packed axes over the inputs."""
    values, axes = zip(*inputs, strict=True)
    if _repays(live, stage, linear.weight, *values):
        return linear.builder.run(_OnLiveInputs(KernelStage(stage), axes), linear.weight, *values, live)
    return linear.builder.stage(stage, linear.weight, *values)


def opened(linear: LoweredMap, live: Value | None, cov: Value, *made: Value) -> tuple[Value, ...]:
    """The results of `open_factors` for what an activation `made`, and then the CP weights."""
    stage = linear_kernel().open_factors
    if _repays(live, stage, linear.weight, *made):
        return linear.builder.run(_OnCountingFactors(linear.tolerance), linear.weight, *made, cov, live)
    return *linear.builder.stage(stage, linear.weight, *made), made[-1]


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
        (cp_factor, repeated, cp_weight), rank, n = made, int(counts.sum(1).max()), weight.shape[1]
        if rank > (1 - _LEAST_OFF) * n:
            return *backend.call(kernel.open_factors, [weight, *made]), cp_weight
        # A group with fewer factors is filled up with zeros.
        counts, units = (part[:, :rank] for part in counts.sort(dim=1, descending=True, stable=True))
        groups = torch.arange(len(units))[:, None]
        unit = cov.new_zeros(len(units), n, rank).scatter_(1, units[:, None], counts[:, None].to(cov))
        factors = unit, cp_factor.take_along_dim(units[:, None], 2), repeated[groups, units].mT, cp_weight[groups, units]
        carry = _OnLiveInputs(KernelStage(kernel.carry_factors), (*[(1,)] * 4, ()))
        return *carry.run(backend, [weight, torch.ones_like(cp_weight), *factors, live]), factors[3]


def _cut(x: Tensor, units: Tensor, orders: Sequence[int]) -> Tensor:
    for axis, order in enumerate(orders):
        x = x.index_select(axis, units if order == 1 else selected_positions(units.tolist(), order))
    return x
