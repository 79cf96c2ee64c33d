"""Mixtures between layers: each group travels as several Gaussians, which split and merge before a vertex.

A split moves a share of the variance along one direction onto the three Gauss-Hermite nodes, which keeps every moment
up to order 5. A merge keeps the mean and covariance. To the kernels, the components of all groups are one batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet._support.interface import Shape, Slice
from cumulantnet.runtime.frontend.network import Activation
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.propagation.schedule import Block, Schedule
from cumulantnet.runtime.propagation.storage.state import LoweredMap, Mapped, State, diagonal
from cumulantnet.runtime.propagation.storage.whole import whole_state
from cumulantnet.runtime.statistics.mixtures import mixture_series
from cumulantnet.runtime.statistics.packing import pack

# An even grid, in standard deviations, serves kinks better than Gauss's nodes do. It only steers the splits.
GRID_POINTS, _GRID_REACH = 25, 4.5


class Mixture(NamedTuple):
    shares: Tensor  # (groups, components). They follow from discrete choices alone, and have no gradient.
    mean: Tensor  # (groups, components, width)
    cov: Tensor  # (groups, components, width, width)

    @property
    def variance(self) -> Tensor:
        return self.cov.diagonal(dim1=-2, dim2=-1)


# From the means and variances of the units, the variance of each that no straight line explains.
Bend = Callable[[Tensor, Tensor], Tensor]


def take(tensor: Tensor, components: Tensor) -> Tensor:
    """These (groups, count) components of each group."""
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], components]


def tie_breakers(like: Tensor) -> Tensor:
    """Factors near 1 along the last axis. Mirror images tie exactly, and rounding must not choose between them."""
    golden_ratio = (1 + 5**0.5) / 2
    return 1 + torch.arange(like.shape[-1], device=like.device).to(like) * golden_ratio % 1 / 50


def root(variance: Tensor) -> Tensor:
    """Never zero, so that it has a gradient and can divide."""
    return variance.clamp(min=torch.finfo(variance.dtype).tiny ** 0.5).sqrt()


def activation_remainder(activation: Activation, mean: Tensor, variance: Tensor) -> Tensor:
    nodes = torch.linspace(-_GRID_REACH, _GRID_REACH, GRID_POINTS, dtype=mean.dtype, device=mean.device)
    weights = (-nodes.square() / 2).softmax(0)
    values = activation(mean[..., None, :] + nodes[:, None] * root(variance)[..., None, :])
    values = values - (weights @ values)[..., None, :]
    rise = (weights * nodes) @ values / (weights @ nodes.square())
    return weights @ (values - nodes[:, None] * rise[..., None, :]).square()


def joint_remainder(bypass: int, mean: Tensor, variance: Tensor) -> Tensor:
    """A vertex of several units is taken to bend each of them as a square does. The last `bypass` pass it by."""
    is_read = torch.arange(mean.shape[-1], device=mean.device) < mean.shape[-1] - bypass
    return variance.square() * is_read


POWER_STEPS = 8


class Strength(NamedTuple):
    """How much variance a split takes.

    Three parts leave ripples in a unit's density, which no later split smooths. So the share that a unit gives up
    falls with a `power` of the number of components that the parent is worth.
    """

    of_the_direction: float
    of_a_unit: float
    power: float


# The input's ripples would reach every later layer. Later splits get one round to narrow their parent.
FIRST, LATER = Strength(0.85, 0.5, 0.1), Strength(0.85, 0.85, 0.2)
# A part keeps its parent's higher cumulants whole, so it must stay wide.
BESIDE_HIGHER_ORDERS = Strength(0.3, 0.3, 0.1)


class _Direction(NamedTuple):
    step: Tensor  # the covariance of each unit with the standardised direction
    remainder: Tensor  # of all units together
    explained: Tensor  # the share of a unit's variance that lies along the direction, averaged by remainder


def rounds(count: int, goal: int) -> Iterator[int]:
    """How many components split in each round. Few at a time, so that one which needs it splits again."""
    while splits := min(-(-count // 3), (goal - count) // 2):
        yield splits
        count += 2 * splits


def split(mixture: Mixture, goal: int, bend: Bend, carried: int, strength: Strength) -> Mixture:
    """Into at most `goal` components, of which `carried` will meet the vertex."""
    found = _best_direction(mixture, bend)
    for splits in rounds(mixture.shares.shape[1], goal):
        # The root favours the tails, where rare parts can carry most of the output's variance.
        benefit = mixture.shares.sqrt() * tie_breakers(mixture.shares) * found.remainder * found.explained
        ranking = benefit.detach().argsort(dim=1, descending=True, stable=True)
        chosen, others = ranking[:, :splits], ranking[:, splits:]
        parents = Mixture(*(take(part, chosen) for part in mixture))
        allowed = strength.of_a_unit * (parents.shares * carried / 3).clamp(min=1) ** -strength.power
        share = (allowed / take(found.explained, chosen).clamp(min=0.01)).clamp(max=strength.of_the_direction)
        parts = _in_three(parents, share.sqrt()[..., None] * take(found.step, chosen))
        mixture = Mixture(*_joined(mixture, others, parts))
        if mixture.shares.shape[1] + 2 <= goal:
            found = _Direction(*_joined(found, others, _best_direction(parts, bend)))
    return mixture


def _joined(old: Sequence[Tensor], others: Tensor, new: Sequence[Tensor]) -> list[Tensor]:
    return [torch.cat([take(before, others), added], 1) for before, added in zip(old, new, strict=True)]


def _in_three(mixture: Mixture, step: Tensor) -> Mixture:
    shares, mean, cov = mixture
    offset = math.sqrt(3) * step
    return Mixture(
        torch.cat([shares / 6, shares * (2 / 3), shares / 6], 1),
        torch.cat([mean - offset, mean, mean + offset], 1),
        torch.addcmul(cov, step[..., :, None], step[..., None, :], value=-1).repeat(1, 3, 1, 1),
    )


def _best_direction(mixture: Mixture, bend: Bend) -> _Direction:
    """The leading one of the correlation matrix in which each unit is scaled by the fourth root of its remainder."""
    cov, std = mixture.cov, root(mixture.variance)
    remainder = bend(mixture.mean, mixture.variance)
    emphasis = root(remainder / root(remainder.amax(-1, keepdim=True)) ** 2).sqrt()
    scale = emphasis * (mixture.variance > 0) / std

    def times_cov(vector: Tensor) -> Tensor:
        return (vector[..., None, :] @ cov)[..., 0, :]

    with torch.no_grad():  # start from the unit that has most in common with the others
        overlap = (scale[..., :, None] * cov * scale[..., None, :]).square_().sum(-1) * tie_breakers(scale)
        vector = torch.zeros_like(scale).scatter_(-1, overlap.argmax(-1, keepdim=True), 1)
    for _ in range(POWER_STEPS):
        vector = torch.nn.functional.normalize(scale * times_cov(scale * vector), dim=-1)
    step = times_cov(scale * vector)
    step = step / root((scale * vector * step).sum(-1, keepdim=True))
    total, along = remainder.sum(-1), (step / std).square().clamp(max=1)
    # Ripples grow with the cube of the share, so the units that lie along the direction count most.
    return _Direction(step, total, root((remainder * along**3).sum(-1) / root(total) ** 2) ** (2 / 3))


_WEIGHT_OF_A_WIDTH = 2  # tails decide what an activation gives, and they lie about two deviations out


def merge(mixture: Mixture, goal: int) -> Mixture:
    """Components are alike if each unit has about the same mean and standard deviation in both."""
    with torch.no_grad():
        features = torch.cat([mixture.mean, _WEIGHT_OF_A_WIDTH * root(mixture.variance)], -1)
        labels = _clusters(mixture.shares, features - mixture.shares[:, None] @ features, goal)
    shares = _totals(mixture.shares, labels, goal)
    within = (mixture.shares / take(shares, labels))[..., None]
    mean = _totals(within * mixture.mean, labels, goal)
    offset = mixture.mean - take(mean, labels)
    spread = torch.addcmul(mixture.cov, offset[..., :, None], offset[..., None, :])
    return Mixture(shares, mean, _totals(within[..., None] * spread, labels, goal))


def _totals(values: Tensor, labels: Tensor, count: int) -> Tensor:
    groups, _, *axes = values.shape
    places = labels + count * torch.arange(groups, device=labels.device)[:, None]
    totals = values.new_zeros(groups * count, *axes).index_add(0, places.flatten(), values.flatten(0, 1))
    return totals.view(groups, count, *axes)


def _clusters(shares: Tensor, features: Tensor, goal: int) -> Tensor:
    """Ward's clustering: labels below `goal`. Each round joins the cheapest pairs of mutual nearest neighbours."""
    groups, count = shares.shape
    own = torch.arange(count, device=shares.device).expand(groups, count)
    labels, nudge = own, tie_breakers(shares)
    while (surplus := (shares > 0).sum(1, keepdim=True) - goal).any():
        # The root of a pair's mass keeps the tails apart. Components that are gone have no share.
        mass = 1 / (1 / shares[:, :, None] + 1 / shares[:, None])
        cost = mass.sqrt() * torch.cdist(features, features).square_().mul_(nudge[:, None] * nudge)
        cost = torch.minimum(cost, cost.mT).nan_to_num(0).where(mass > 0, torch.inf)
        cost.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        least, nearest = cost.min(2)
        affordable = least <= least.sort(1).values.gather(1, surplus)
        leaves = (nearest.gather(1, nearest) == own) & (nearest < own) & affordable
        leaves &= least.where(leaves, torch.inf).argsort(1).argsort(1) < surplus
        target = nearest.where(leaves, own)
        sums, shares = _totals(shares[..., None] * features, target, count), _totals(shares, target, count)
        labels, features = target.gather(1, labels), sums / shares.where(shares > 0, 1)[..., None]
    return ((shares > 0).cumsum(1) - 1).gather(1, labels)


_FIRST_PASSES = 2  # the second spreads the first components more evenly
_MERGE_ROUNDS = 10  # for a plan, which cannot know how many it takes


class Components:
    """Follows the lowering from block to block, and knows the shares of the components in the present state."""

    def __init__(self, builder: Builder, schedule: Schedule, components: int) -> None:
        self._builder, self._schedule = builder, schedule
        self._components = components
        self._shares: Value | None = None

    def entering(self, block: Block, state: State, linear: LoweredMap) -> State:
        """The state for this block's vertex."""
        if not self._splits_at(block, state):
            return state
        builder, count, width, vertex = self._builder, self._components, linear.outputs, block.vertex
        is_activation = isinstance(vertex, Activation)
        bend = partial(activation_remainder, vertex) if is_activation else partial(joint_remainder, vertex.bypass)
        parts: Sequence[Value] = [self._shares or builder.full((state.groups, 1), 1.0), *state.whole(linear, 2)]
        # The merge undoes the splits that matter less than the differences that were there before.
        counts, strength = ([3 * count], LATER) if self._shares else ([3 * count] * _FIRST_PASSES, FIRST)
        if state.order > 2:
            counts, strength = [count | 1], BESIDE_HIGHER_ORDERS
        for finer in counts:
            parts = _split(builder, parts, finer, partial(split, bend=bend, carried=count, strength=strength))
            parts = _merged(builder, parts, count) if parts[0].shape[1] > count else parts
        self._shares, mean, cov = parts
        formats = (*whole_state([mean, cov]).formats, *state.formats[2:])
        return _Split(formats, mean.shape[0], width, mean, cov, state)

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
        return _Pooled(state.formats, self._shares.shape[0], state.width, self._shares)


def _is_straight(block: Block) -> bool:
    return not isinstance(block.vertex, Activation) and block.vertex.degree == 1


@dataclass(frozen=True)
class _Split(State):
    """The components after the block's linear map. Cumulants add, so each has the higher ones of its `parent`."""

    mean: Value
    cov: Value
    parent: State

    def mapped(self, linear: LoweredMap, demand: Sequence[Slice], factored: bool = False) -> Mapped:
        builder, own = linear.builder, {"r": self.mean, "rs": self.cov, "rr": diagonal(linear.builder, self.cov)}

        def for_each_part(value: Value) -> Value:
            parts, shape = self.groups // self.parent.groups, (self.groups, *value.shape[1:])
            return builder.compute("inherit", lambda x: x.repeat_interleave(parts, 0), value, shape=shape)

        if self.parent.order == 2:
            return whole_state([self.mean, self.cov]).mapped(LoweredMap(builder, self.width), demand, factored)
        whole = self.parent.mapped(linear, demand, factored)
        slices = {indices: own.get(indices) or for_each_part(value) for indices, value in whole.slices.items()}
        return Mapped(slices, tuple(tuple(map(for_each_part, factors)) for factors in whole.factors))


@dataclass(frozen=True)
class _Pooled(State):
    """The mixture of each group's components. The forms are theirs."""

    shares: Value

    def whole(self, linear: LoweredMap, order: int) -> list[Value]:
        parts = State(self.formats, math.prod(self.shares.shape), self.width).whole(linear, order)
        return [
            linear.builder.compute(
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


def _merged(builder: Builder, parts: Sequence[Value], goal: int) -> Sequence[Value]:
    (groups, count), width = parts[0].shape, parts[1].shape[1]
    return builder.compute_many(
        "merge components",
        lambda *tensors: _as_batch(merge(_as_mixture(*tensors), goal)),
        *parts,
        shapes=_shapes(groups, goal, width),
        operations=groups * count * (4 * width**2 + _MERGE_ROUNDS * count * (4 * width + 8)),
        scratch=groups * count * (2 * width**2 + 6 * count),
    )


def _split(builder: Builder, parts: Sequence[Value], goal: int, splitter: Callable[..., Mixture]) -> Sequence[Value]:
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
