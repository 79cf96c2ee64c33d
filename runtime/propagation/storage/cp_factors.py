"""The CP factors of order 3 in deep networks, and which of their rows and ranks are worth their cost.

A family holds the terms that one activation, or several neighbouring ones, added. It has three legs: matrices with a
row for each term, in full or as coordinates in a basis. Every tensor holds one group, on an axis of size 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.interface import COMPRESSED_TERMS, LEGS
from cumulantnet.runtime.backends.backends import Multiply


def divisor(squares: Tensor) -> Tensor:
    """1 in place of next to nothing. A tiny floor would give the same zeros, but infinite derivatives."""
    return torch.where(squares > torch.finfo(squares.dtype).tiny ** 0.5, squares, 1)


@dataclass(frozen=True)
class _Matrix:
    values: Tensor  # (groups, rows, columns)

    @cached_property
    def squares(self) -> Tensor:
        """The squared length of each row."""
        return self.along(self.values)

    def along(self, rows: Tensor) -> Tensor:
        return (self.values * rows).sum(2)


@dataclass(frozen=True)
class Full(_Matrix):
    # Its coordinates in the first rows of this layer's basis, as far as traces and pruning have asked for them.
    known: list[Tensor] = field(default_factory=list)

    def advanced(self, gain: Tensor, triangle: Tensor, multiply: Multiply) -> Leg:
        return Full(self.values * gain[:, None])

    def selected(self, rows: Tensor) -> Leg:
        return Full(self.values.index_select(1, rows), [part.index_select(1, rows) for part in self.known])

    def summed(self, shares: Tensor, basis: Tensor) -> Tensor:
        return torch.bmm(shares[:, None], self.values)

    def coordinates(self, basis: Tensor, multiply: Multiply) -> Tensor:
        if (start := sum(part.shape[2] for part in self.known)) < basis.shape[1]:
            self.known.append(multiply(self.values, basis[:, start:].mT))
        return (torch.cat(self.known, 2) if self.known[1:] else self.known[0])[..., : basis.shape[1]]

    def mapped(self, weight: Tensor, multiply: Multiply) -> Full | Short:
        return Full(multiply(self.values, weight))


class Short(_Matrix):
    """Holds coordinates in the first rows of the basis."""

    @property
    def rank(self) -> int:
        return self.values.shape[2]

    def advanced(self, gain: Tensor, triangle: Tensor, multiply: Multiply) -> Leg:
        return Short(multiply(self.values, triangle[:, : self.rank, : self.rank]))

    def selected(self, rows: Tensor) -> Leg:
        return Short(self.values.index_select(1, rows))

    def summed(self, shares: Tensor, basis: Tensor) -> Tensor:
        return torch.bmm(torch.bmm(shares[:, None], self.values), basis[:, : self.rank])

    def coordinates(self, basis: Tensor, multiply: Multiply) -> Tensor:
        return self.values

    def mapped(self, weight: Tensor, multiply: Multiply) -> Full | Short:
        return self


@dataclass(frozen=True)
class Axes:
    """Rows of a diagonal matrix, which need no product to be mapped."""

    lengths: Tensor  # (groups, rows)
    units: Tensor

    @property
    def squares(self) -> Tensor:
        return self.lengths.square()

    def selected(self, rows: Tensor) -> Leg:
        return Axes(self.lengths[:, rows], self.units[rows])

    def summed(self, shares: Tensor, basis: Tensor) -> Tensor:
        return basis.new_zeros(basis.shape[::2]).index_add(1, self.units, shares * self.lengths)[:, None]

    def coordinates(self, basis: Tensor, multiply: Multiply) -> Tensor:
        return self.lengths[..., None] * basis.mT.index_select(1, self.units)

    def along(self, rows: Tensor) -> Tensor:
        return self.lengths * rows.gather(2, self.units.expand(len(rows), -1)[..., None])[..., 0]

    def mapped(self, weight: Tensor, multiply: Multiply) -> Full | Short:
        return Full(self.lengths[..., None] * weight.index_select(1, self.units))


Leg = Full | Short | Axes


_FAMILY_OPERATIONS = 1.5e8  # take about as long as the calls for one more family

TERMS = [(LEGS.index(arm), LEGS.index(middle)) for arm, middle in COMPRESSED_TERMS]

AnyLeg = TypeVar("AnyLeg", bound=Leg, covariant=True)


@dataclass(frozen=True)
class FactorFamily(Generic[AnyLeg]):
    """The sum of `TERMS` over the rows of its legs."""

    legs: Sequence[AnyLeg]
    weights: Tensor  # (terms - 1, groups, rows)

    @property
    def rows(self) -> int:
        return self.weights.shape[2]


Held = FactorFamily[Full | Short]


def inherited(unit: Tensor, cp_factor: Tensor, rest: Tensor, cp_weight: Tensor) -> Held:
    """From factors that are not compressed."""
    weights = torch.stack([cp_weight, torch.zeros_like(cp_weight), torch.zeros_like(cp_weight)])
    return FactorFamily([Full(factor.mT) for factor in (unit, cp_factor, rest)], weights)


def newborn(
    cp_factor: Tensor, repeated: Tensor, cp_weight: Tensor, missing: Tensor, metric: Tensor
) -> FactorFamily[Leg]:
    """An activation's own factors, rewritten so that two of the three legs have a low rank.

    The cp_factors get the diagonal that they are `missing`, and the rest loses its parts along the other two legs.
    """
    cp_factors, rest = (matrices * metric[:, None] for matrices in (cp_factor.mT.contiguous(), repeated))
    squares = torch.linalg.vecdot(cp_factors, cp_factors)
    squares = squares + torch.finfo(cp_weight.dtype).eps * squares.mean(1, keepdim=True)
    along_factor = torch.linalg.vecdot(cp_factors, rest) / divisor(squares)
    rest = rest.addcmul(along_factor[..., None], cp_factors, value=-1)
    rest.diagonal(dim1=1, dim2=2).zero_()
    cp_factors = cp_factors.diagonal_scatter(missing * metric, dim1=1, dim2=2)
    along_unit = repeated.diagonal(dim1=1, dim2=2) + missing * (cp_weight * missing - along_factor)
    legs = Axes(metric, torch.arange(cp_weight.shape[1], device=cp_weight.device)), Full(cp_factors), Full(rest)
    return FactorFamily(legs, torch.stack([cp_weight, along_factor - 2 * cp_weight * missing, along_unit]))


def merged(families: Sequence[Held], width: int) -> list[Held]:
    """Neighbours of like ranks become one, so that the number of families does not grow with the depth."""
    found = list(families[:1])
    for younger in families[1:]:
        older = found[-1]
        waste = sum(map(_waste, older.legs, younger.legs))
        if 4 * width * waste < _FAMILY_OPERATIONS:
            legs = list(map(_joined, older.legs, younger.legs))
            found[-1] = FactorFamily(legs, torch.cat([older.weights, younger.weights], 2))
        else:
            found.append(younger)
    return found


def _waste(older: Full | Short, younger: Full | Short) -> float:
    """The entries that a joined leg holds in vain. A full one can be shortened only when its youngest rows can."""
    if type(older) is not type(younger):
        return math.inf
    (_, rows, columns), (_, more_rows, more_columns) = older.values.shape, younger.values.shape
    if isinstance(older, Full):
        return rows * columns
    return max(rows * (more_columns - columns), more_rows * (columns - more_columns))


def _joined(*legs: Full | Short) -> Full | Short:
    parts = [leg.values for leg in legs]
    gaps = [max(part.shape[2] for part in parts) - part.shape[2] for part in parts]
    padded = [torch.nn.functional.pad(part, (0, gap)) if gap else part for part, gap in zip(parts, gaps, strict=True)]
    return type(legs[0])(torch.cat(padded, 1))


Numbers = np.ndarray[Any, np.dtype[np.float64]]

_RANK_STEP = 8
_EVERY_NTH_ROW = 16  # of a full leg, to guess its rank
_ROW_COST = 64  # of the passes over a row that are no products
_LEAST_PRUNED = 1 / 16  # fewer rows would not repay the copy
_TINY = np.finfo(float).tiny


def _numbers(tensor: Tensor) -> Numbers:
    """Of the one group. Choices are made in float64, since they weigh sixth powers."""
    return tensor.numpy(force=True)[..., 0, :].astype(float)


def _cost_of_rank(rank: Any, width: int) -> Any:
    return rank + rank**2 / (2 * width)


def _cost(leg: Leg, width: int) -> float:
    """The operations on one row in one layer, over 4 * width. Against it stands a loss, a squared norm of terms."""
    if isinstance(leg, Short):
        return float(_cost_of_rank(leg.rank, width))
    return width / 2 if isinstance(leg, Axes) else width


class _Sizes:
    """The squared norm of each row's terms, and how it changes with the squared length of each leg."""

    def __init__(self, family: FactorFamily[Leg]) -> None:
        self.squares = [_numbers(leg.squares) for leg in family.legs]
        self.slopes = [np.zeros_like(squares) for squares in self.squares]
        self.norms: Numbers = np.zeros_like(self.squares[0])
        for weight, (arm, middle) in zip([*_numbers(family.weights) ** 2, 1], TERMS, strict=True):
            with_arm = weight * self.squares[arm] * (3 if arm == middle else 1)  # the three places then coincide
            self.slopes[arm] += 2 * with_arm * self.squares[middle]
            self.slopes[middle] += with_arm * self.squares[arm]
            self.norms += with_arm * self.squares[arm] * self.squares[middle]


@dataclass(frozen=True)
class Pruner:
    basis: Tensor  # (groups, rank, width), orthonormal
    multiply: Multiply

    def pruned(self, families: Sequence[FactorFamily[Leg]], share: float, spared: int) -> list[FactorFamily[Leg]]:
        """Each 4 width^3 operations that are saved may lose this `share` of the whole.

        The first families are `spared`.
        """
        with np.errstate(all="ignore"):
            sizes = list(map(_Sizes, families))
            price = share / self.basis.shape[2] ** 2 * sum(size.norms.sum() for size in sizes) + _TINY
            if not np.isfinite(price):
                return list(families)
            others = (self._pruned(*both, price) for both in zip(families[spared:], sizes[spared:], strict=True))
            return [*families[:spared], *filter(None, others)]

    def _pruned(self, family: FactorFamily[Leg], sizes: _Sizes, price: Any) -> FactorFamily[Leg] | None:
        cost = _ROW_COST + sum(_cost(leg, self.basis.shape[2]) for leg in family.legs)
        rows: Any = np.flatnonzero(sizes.norms > price * cost)
        if not len(rows):
            return None
        if len(rows) < (1 - _LEAST_PRUNED) * family.rows:
            chosen = torch.from_numpy(rows).to(self.basis.device)
            family = FactorFamily([leg.selected(chosen) for leg in family.legs], family.weights.index_select(2, chosen))
        else:
            rows = slice(None)
        parts = zip(family.legs, sizes.slopes, sizes.squares, strict=True)
        legs = [self._shortened(leg, slopes[rows] / price, squares[rows]) for leg, slopes, squares in parts]
        return FactorFamily(legs, family.weights)

    def _shortened(self, leg: Leg, worth: Numbers, squares: Numbers) -> Leg:
        """`worth` is the cost that would repay the loss of a unit of each row's squared length."""
        if isinstance(leg, Short) and leg.rank > _RANK_STEP:
            rank = self._best_rank(leg.values, worth)
            return leg if rank == leg.rank else Short(leg.values[..., :rank])
        if not isinstance(leg, Full):
            return leg
        # A few rows say whether it pays to project all. The choice is then made on all.
        few = slice(None, None, _EVERY_NTH_ROW)
        trial = self.multiply(leg.values.detach()[:, few], self.basis.detach().mT)
        if rank := self._best_rank(trial, worth[few], squares[few]):
            coordinates = leg.coordinates(self.basis[:, :rank], self.multiply)
            if rank := self._best_rank(coordinates, worth, squares):
                return Short(coordinates[..., :rank])
        return leg

    def _best_rank(self, coordinates: Tensor, worth: Numbers, full_squares: Numbers | None = None) -> int:
        """The rank at which loss and cost are least; 0 if a full leg with these squared lengths is better."""
        (_, rows, held), width = coordinates.shape, self.basis.shape[2]
        largest = worth.max() + _TINY
        shares = torch.from_numpy(worth / largest).to(coordinates)
        retained = (largest * _numbers(shares @ coordinates.detach().square())).cumsum()
        ranks = np.array([*range(_RANK_STEP, held, _RANK_STEP), held])
        whole = retained[-1] if full_squares is None else worth @ full_squares
        totals = whole - retained[ranks - 1] + rows * _cost_of_rank(ranks, width)
        return int(ranks[totals.argmin()]) if full_squares is None or totals.min() < rows * width else 0
