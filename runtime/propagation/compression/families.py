"""The terms that one activation added to order 3, and which of them are worth their cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.interface import COMPRESSED_TERMS, LEGS
from cumulantnet.runtime.propagation.compression.legs import Axes, Frame, Full, Leg, Numbers, Short, numbers

_ROW_COST = 64  # the passes over a row, in the units of `Leg.cost`
_FAMILY_OPERATIONS = 3e7  # take about as long as the calls for one more family
_LEAST_PRUNED = 1 / 16  # fewer rows would not repay the copy

AnyLeg = TypeVar("AnyLeg", bound=Leg, covariant=True)


@dataclass(frozen=True)
class Family(Generic[AnyLeg]):
    """The sum of `COMPRESSED_TERMS` over the rows of its legs."""

    legs: Sequence[AnyLeg]
    weights: Tensor  # (terms - 1, groups, rows)

    @property
    def rows(self) -> int:
        return self.weights.shape[2]


Held = Family[Full | Short]


def inherited(unit: Tensor, spoke: Tensor, rest: Tensor, hub: Tensor) -> Held:
    """From factors that are not compressed."""
    weights = torch.stack([hub, torch.zeros_like(hub), torch.zeros_like(hub)])
    return Family([Full(factor.mT) for factor in (unit, spoke, rest)], weights)


def newborn(spoke: Tensor, repeated: Tensor, hub: Tensor, missing: Tensor, metric: Tensor) -> Family[Leg]:
    """An activation's own factors, rewritten so that two of the three legs have a low rank.

    The spokes get the diagonal that they are `missing`, and the rest loses its parts along the other two legs.
    """
    spokes, rest = (matrices * metric[:, None] for matrices in (spoke.mT.contiguous(), repeated))
    squares = torch.linalg.vecdot(spokes, spokes)
    limits = torch.finfo(hub.dtype)
    along_spoke = torch.linalg.vecdot(spokes, rest) / (
        squares + limits.eps * squares.mean(1, keepdim=True) + limits.tiny**0.5
    )
    rest = rest.addcmul(along_spoke[..., None], spokes, value=-1)
    rest.diagonal(dim1=1, dim2=2).zero_()
    spokes = spokes.diagonal_scatter(missing * metric, dim1=1, dim2=2)
    along_unit = repeated.diagonal(dim1=1, dim2=2) + missing * (hub * missing - along_spoke)
    legs = Axes(metric, torch.arange(hub.shape[1], device=hub.device)), Full(spokes), Full(rest)
    return Family(legs, torch.stack([hub, along_spoke - 2 * hub * missing, along_unit]))


class _Sizes:
    """The squared norm of each row's terms, and how it changes with the squared length of each leg."""

    def __init__(self, family: Family[Leg]) -> None:
        self.squares = [leg.squares() for leg in family.legs]
        self.slopes = [np.zeros_like(squares) for squares in self.squares]
        self.norms: Numbers = np.zeros_like(self.squares[0])
        for weight, (arm, middle) in zip([*numbers(family.weights) ** 2, 1], COMPRESSED_TERMS, strict=True):
            a, m = LEGS.index(arm), LEGS.index(middle)
            weight = weight * (3 if a == m else 1)  # the three places of the middle then coincide
            self.slopes[a] += 2 * weight * self.squares[a] * self.squares[m]
            self.slopes[m] += weight * self.squares[a] ** 2
            self.norms = self.norms + weight * self.squares[a] ** 2 * self.squares[m]


def compressed(families: Sequence[Family[Leg]], frame: Frame, compression: float) -> list[Family[Leg]]:
    """Work of 4 width^3 operations is left out where that loses less than compression / width of the squared norm."""
    sizes, width = list(map(_Sizes, families)), frame.basis.shape[2]
    price = compression / width**3 * sum(size.norms.sum(1, keepdims=True) for size in sizes) + np.finfo(float).tiny
    if not np.isfinite(price).all():
        return list(families)
    kept = []
    for family, size in zip(families, sizes, strict=True):
        cost = _ROW_COST + sum(leg.cost(width) for leg in family.legs)
        rows = np.flatnonzero((size.norms > price * cost).any(0))
        if not len(rows):
            continue
        if len(rows) < (1 - _LEAST_PRUNED) * family.rows:
            chosen = torch.from_numpy(rows).to(family.weights.device)
            family = Family([leg.selected(chosen) for leg in family.legs], family.weights.index_select(2, chosen))
        else:
            rows = np.arange(family.rows)
        parts = zip(family.legs, size.slopes, size.squares, strict=True)
        legs = [leg.shortened(frame, slope[:, rows] / price, squares[:, rows]) for leg, slope, squares in parts]
        kept.append(Family(legs, family.weights))
    return kept


def merged(families: Sequence[Held], width: int) -> list[Held]:
    """Neighbours of like ranks become one, so that the number of families does not grow with the depth."""
    found = list(families[:1])
    for family in families[1:]:
        pair = found[-1], family
        legs = list(zip(*(each.legs for each in pair), strict=True))
        if all(isinstance(leg, Short) for both in legs for leg in both):
            values = [[leg.values for leg in both] for both in legs]
            gaps = [[max(x.shape[2] for x in both) - x.shape[2] for x in both] for both in values]
            padding = sum(gap * each.rows for both in gaps for gap, each in zip(both, pair, strict=True))
            if 4 * width * family.weights.shape[1] * padding < _FAMILY_OPERATIONS:
                joined = [Short(torch.cat(list(map(_padded, *both)), 1)) for both in zip(values, gaps, strict=True)]
                found[-1] = Family(joined, torch.cat([each.weights for each in pair], 2))
                continue
        found.append(family)
    return found


def _padded(coordinates: Tensor, gap: int) -> Tensor:
    return torch.nn.functional.pad(coordinates, (0, gap)) if gap else coordinates
