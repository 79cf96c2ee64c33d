"""Splits the components that a vertex bends most, each in three along the direction that it bends.

A split moves a share of the variance along one direction onto the three Gauss-Hermite nodes. That keeps every
moment up to order 5.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet.runtime.propagation.components.mixture import Bend, Mixture, root, take, tie_breakers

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
    return [torch.cat([take(kept, others), added], 1) for kept, added in zip(old, new, strict=True)]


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
