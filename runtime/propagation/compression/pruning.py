"""Which rows and ranks are worth their cost.

A loss is a squared norm of terms. A cost counts the operations on one row in one layer, over 4 * width, so that a full
leg costs the width. Choices are made in float64, since they weigh sixth powers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.backends.matrix_products import Multiply
from cumulantnet.runtime.propagation.compression.families import TERMS, FactorFamily
from cumulantnet.runtime.propagation.compression.legs import Axes, Full, Leg, Short

Numbers = np.ndarray[Any, np.dtype[np.float64]]

_RANK_STEP = 8
_EVERY_NTH_ROW = 16  # of a full leg, to guess its rank
_ROW_COST = 64  # of the passes over a row that are no products
_LEAST_PRUNED = 1 / 16  # fewer rows would not repay the copy
_TINY = np.finfo(float).tiny


def _numbers(tensor: Tensor) -> Numbers:
    return tensor.numpy(force=True).astype(float)


def _cost_of_rank(rank: Any, width: int) -> Any:
    return rank + rank**2 / (2 * width)


def _cost(leg: Leg, width: int) -> float:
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
        """Each 4 width^3 operations that are saved may lose this `share` of the whole. Groups keep what any needs.

        The first families are `spared`.
        """
        with np.errstate(all="ignore"):
            sizes = list(map(_Sizes, families))
            price = share / self.basis.shape[2] ** 2 * sum(size.norms.sum(1)[:, None] for size in sizes) + _TINY
            if not np.isfinite(price).all():
                return list(families)
            others = (self._pruned(*both, price) for both in zip(families[spared:], sizes[spared:], strict=True))
            return [*families[:spared], *filter(None, others)]

    def _pruned(self, family: FactorFamily[Leg], sizes: _Sizes, price: Any) -> FactorFamily[Leg] | None:
        cost = _ROW_COST + sum(_cost(leg, self.basis.shape[2]) for leg in family.legs)
        rows: Any = np.flatnonzero((sizes.norms > price * cost).any(0))
        if not len(rows):
            return None
        if len(rows) < (1 - _LEAST_PRUNED) * family.rows:
            chosen = torch.from_numpy(rows).to(self.basis.device)
            family = FactorFamily([leg.selected(chosen) for leg in family.legs], family.weights.index_select(2, chosen))
        else:
            rows = slice(None)
        parts = zip(family.legs, sizes.slopes, sizes.squares, strict=True)
        legs = [self._shortened(leg, slopes[:, rows] / price, squares[:, rows]) for leg, slopes, squares in parts]
        return FactorFamily(legs, family.weights)

    def _shortened(self, leg: Leg, worth: Numbers, squares: Numbers) -> Leg:
        """`worth` is the cost that would repay the loss of a unit of each row's squared length."""
        if isinstance(leg, Short) and leg.rank > _RANK_STEP:
            rank = self._best_rank(leg.values, worth)
            return leg if rank == leg.rank else Short(leg.values[..., :rank])
        if not isinstance(leg, Full):
            return leg
        # A few rows say whether it pays to project all. The choice is then made on all.
        few = (slice(None), slice(None, None, _EVERY_NTH_ROW))
        trial = self.multiply(leg.values.detach()[few], self.basis.detach().mT)
        if rank := self._best_rank(trial, worth[few], squares[few]):
            coordinates = leg.coordinates(self.basis[:, :rank], self.multiply)
            if rank := self._best_rank(coordinates, worth, squares):
                return Short(coordinates[..., :rank])
        return leg

    def _best_rank(self, coordinates: Tensor, worth: Numbers, full_squares: Numbers | None = None) -> int:
        """The rank at which loss and cost are least; 0 if a full leg with these squared lengths is better."""
        (_, rows, held), width = coordinates.shape, self.basis.shape[2]
        largest = worth.max(1, keepdims=True) + _TINY
        shares = torch.from_numpy((worth / largest)[:, None]).to(coordinates)
        kept = (largest * _numbers(torch.bmm(shares, coordinates.detach().square()))[:, 0]).cumsum(1)
        ranks = np.array([*range(_RANK_STEP, held, _RANK_STEP), held])
        whole = kept[:, -1] if full_squares is None else (worth * full_squares).sum(1)
        totals = whole[:, None] - kept[:, ranks - 1] + rows * _cost_of_rank(ranks, width)
        if full_squares is not None and not (totals.min(1) < rows * width).all():
            return 0
        return int(ranks[totals.argmin(1).max()])
