"""Splits and merges as calls of a Program. The components of all groups are one batch of groups to the kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cumulantnet._support.interface import Shape, Slice
from cumulantnet.runtime.frontend.network import Activation
from cumulantnet.runtime.propagation.components.merging import merge
from cumulantnet.runtime.propagation.components.mixture import (
    GRID_POINTS,
    Mixture,
    activation_remainder,
    joint_remainder,
)
from cumulantnet.runtime.propagation.components.splitting import (
    BESIDE_HIGHER_ORDERS,
    FIRST,
    LATER,
    POWER_STEPS,
    rounds,
    split,
)
from cumulantnet.runtime.propagation.program.builder import Builder
from cumulantnet.runtime.propagation.program.program import Slot
from cumulantnet.runtime.propagation.schedule import Block, Schedule
from cumulantnet.runtime.propagation.storage.state import Mapped, State, Through, diagonal
from cumulantnet.runtime.propagation.storage.whole import whole_state
from cumulantnet.runtime.statistics.mixtures import mixture_series
from cumulantnet.runtime.statistics.packing import pack

_FIRST_PASSES = 2  # the second spreads the first components more evenly
_MERGE_ROUNDS = 10  # for a plan, which cannot know how many it takes


class Carrier:
    """Follows the lowering from block to block, and knows the shares of the components in the present state."""

    def __init__(self, builder: Builder, schedule: Schedule, components: int) -> None:
        self._builder, self._schedule = builder, schedule
        self._components = components
        self._shares: Slot | None = None

    def entering(self, block: Block, state: State, through: Through) -> State:
        """The state for this block's vertex."""
        if not self._splits_at(block, state):
            return state
        builder, count, width, vertex = self._builder, self._components, through.outputs, block.vertex
        is_activation = isinstance(vertex, Activation)
        bend = partial(activation_remainder, vertex) if is_activation else partial(joint_remainder, vertex.kept)
        parts: Sequence[Slot] = [self._shares or builder.full((state.groups, 1), 1.0), *state.whole(through, 2)]
        # The merge undoes the splits that matter less than the differences that were there before.
        counts, strength = ([3 * count], LATER) if self._shares else ([3 * count] * _FIRST_PASSES, FIRST)
        if state.order > 2:
            counts, strength = [count | 1], BESIDE_HIGHER_ORDERS
        for finer in counts:
            parts = _split(builder, parts, finer, partial(split, bend=bend, carried=count, strength=strength))
            parts = _merged(builder, parts, count) if parts[0].shape[1] > count else parts
        self._shares, mean, cov = parts
        forms = (*whole_state([mean, cov]).forms, *state.forms[2:])
        return _Split(forms, mean.shape[0], width, mean, cov, state)

    def _splits_at(self, block: Block, state: State) -> bool:
        # The last vertex gives mean and covariance without any closure, so a split could only blur them.
        is_settled = block.order <= 2 and all(map(_is_straight, self._schedule.blocks[block.position + 1 :]))
        if self._components == 1 or state.order < 2 or _is_straight(block) or is_settled:
            return False
        # A merge would multiply the factors of higher cumulants, so components that carry them stay as they are.
        return state.order == 2 or (block.order > 2 and not self._shares)

    def pooled(self, state: State) -> State:
        """The present state as results read it: with the input's groups."""
        if not self._shares:
            return state
        return _Pooled(state.forms, self._shares.shape[0], state.width, self._shares)


def _is_straight(block: Block) -> bool:
    return not isinstance(block.vertex, Activation) and block.vertex.degree == 1


@dataclass(frozen=True)
class _Split(State):
    """The components after the block's linear map. Cumulants add, so each has the higher ones of its `parent`."""

    mean: Slot
    cov: Slot
    parent: State

    def mapped(self, through: Through, demand: Sequence[Slice], factored: bool = False) -> Mapped:
        builder, own = through.builder, {"r": self.mean, "rs": self.cov, "rr": diagonal(through.builder, self.cov)}

        def for_each_part(slot: Slot) -> Slot:
            parts, shape = self.groups // self.parent.groups, (self.groups, *slot.shape[1:])
            return builder.compute("inherit", lambda x: x.repeat_interleave(parts, 0), slot, shape=shape)

        if self.parent.order == 2:
            return whole_state([self.mean, self.cov]).mapped(Through(builder, self.width), demand, factored)
        whole = self.parent.mapped(through, demand, factored)
        slices = {indices: own.get(indices) or for_each_part(slot) for indices, slot in whole.slices.items()}
        return Mapped(slices, tuple(tuple(map(for_each_part, factors)) for factors in whole.factors))


@dataclass(frozen=True)
class _Pooled(State):
    """The mixture of each group's components. The forms are theirs."""

    shares: Slot

    def whole(self, through: Through, order: int) -> list[Slot]:
        parts = State(self.forms, math.prod(self.shares.shape), self.width).whole(through, order)
        return [
            through.builder.compute(
                "pool components",
                _pool,
                self.shares,
                *parts[:n],
                shape=(self.groups, *part.shape[1:]),
                operations=2**n * math.prod(part.shape),
                scratch=(4 if n > 2 else 0) * math.prod(part.shape),
            )
            for n, part in enumerate(parts, 1)
        ]


def _pool(shares: Tensor, *cumulants: Tensor) -> Tensor:
    """The mixture's cumulant of the highest order given."""
    means, *higher = (torch.unflatten(part, 0, shares.shape) for part in cumulants)
    if len(higher) > 1:
        return mixture_series([means, pack(higher[0], 2), *higher[1:]], shares, len(cumulants))[-1]
    origin = means[:, :1].detach()  # the means may share a large offset
    mean = origin + shares[:, None] @ (means - origin)
    if not higher:
        return mean[:, 0]
    offsets = shares.sqrt()[..., None] * (means - mean)
    return torch.einsum("gk,gkrs->grs", shares, higher[0]) + offsets.mT @ offsets


def _shapes(groups: int, count: int, width: int) -> list[Shape]:
    return [(groups, count), (groups * count, width), (groups * count, width, width)]


def _as_mixture(shares: Tensor, mean: Tensor, cov: Tensor) -> Mixture:
    return Mixture(shares.detach(), mean.unflatten(0, shares.shape), cov.unflatten(0, shares.shape))


def _as_batch(mixture: Mixture) -> tuple[Tensor, ...]:
    return mixture.shares, mixture.mean.flatten(0, 1), mixture.cov.flatten(0, 1)


def _merged(builder: Builder, parts: Sequence[Slot], goal: int) -> Sequence[Slot]:
    (groups, count), width = parts[0].shape, parts[1].shape[1]
    return builder.compute_many(
        "merge components",
        lambda *tensors: _as_batch(merge(_as_mixture(*tensors), goal)),
        *parts,
        shapes=_shapes(groups, goal, width),
        operations=groups * count * (4 * width**2 + _MERGE_ROUNDS * count * (4 * width + 8)),
        scratch=groups * count * (2 * width**2 + 6 * count),
    )


def _split(builder: Builder, parts: Sequence[Slot], goal: int, splitter: Callable[..., Mixture]) -> Sequence[Slot]:
    (groups, count), width = parts[0].shape, parts[1].shape[1]
    splits = list(rounds(count, goal))
    made = count + 2 * sum(splits)
    judged = count + 3 * sum(splits[:-1])
    # Each round makes the mixture anew. Autograd keeps the parts that were judged.
    alive = 2 * goal + (judged + sum(splits) if any(part.tracked for part in parts) else 0)
    return builder.compute_many(
        "split components",
        lambda *tensors: _as_batch(splitter(_as_mixture(*tensors), goal)),
        *parts,
        shapes=_shapes(groups, made, width),
        operations=groups * width**2 * (judged * (2 * POWER_STEPS + 6) + 2 * sum(splits)),
        scratch=groups * width * (alive * width + 4 * GRID_POINTS * judged),
    )
