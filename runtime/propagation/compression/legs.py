"""One of the three matrices of a family, with a row for each of its terms: in full, or as coordinates in a basis."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cumulantnet.runtime.backends.matrix_products import Multiply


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


class Full(_Matrix):
    def advanced(self, gain: Tensor, triangle: Tensor, multiply: Multiply) -> Leg:
        return Full(self.values * gain[:, None])

    def selected(self, rows: Tensor) -> Leg:
        return Full(self.values.index_select(1, rows))

    def summed(self, shares: Tensor, basis: Tensor) -> Tensor:
        return torch.bmm(shares[:, None], self.values)

    def coordinates(self, basis: Tensor, multiply: Multiply) -> Tensor:
        return multiply(self.values, basis.mT)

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
