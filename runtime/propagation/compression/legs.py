"""One of the three matrices of a family, with a row for each of its terms: in full, or as coordinates in a basis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.kernels.matrix_products import Multiply

Numbers = np.ndarray[Any, np.dtype[np.float64]]

RANK_STEP = 8
_EVERY_NTH_ROW = 16  # of a full leg, to guess its rank


def numbers(tensor: Tensor) -> Numbers:
    """Choices are made in float64, since they weigh sixth powers."""
    return tensor.detach().cpu().double().numpy()


def _squared_rows(matrices: Tensor) -> Numbers:
    return numbers(torch.linalg.vector_norm(matrices.detach(), dim=2)) ** 2


def _cost(rank: Any, width: int) -> Any:
    """The operations on one row in a layer, over 4 * width. A full leg costs `width`."""
    return rank + rank**2 / (2 * width)


@dataclass(frozen=True)
class Frame:
    """Orthonormal rows that span the directions which the network has stretched most, the strongest first."""

    basis: Tensor  # (groups, rank, width)
    multiply: Multiply

    def best_rank(self, coordinates: Tensor, worth: Numbers, outside: Numbers | None = None) -> int | None:
        """The rank at which loss and cost are least, or None if the full leg is better, given what lies `outside`.

        `worth` is the cost that would repay the loss of a unit of each row's squared length.
        """
        (_, rows, held), width = coordinates.shape, self.basis.shape[2]
        largest = worth.max(1, keepdims=True) + np.finfo(float).tiny
        shares = torch.from_numpy(worth / largest).to(coordinates)
        kept = (largest * numbers(shares[:, None] @ coordinates.detach().square())[:, 0]).cumsum(1)
        ranks = np.array([*range(RANK_STEP, held, RANK_STEP), held])
        losses = kept[:, -1:] - kept[:, ranks - 1] + rows * _cost(ranks, width)
        if outside is not None and not (losses.min(1) + (worth * outside).sum(1) - kept[:, -1] < rows * width).all():
            return None
        return int(ranks[losses.argmin(1).max()])


@dataclass(frozen=True)
class Full:
    values: Tensor  # (groups, rows, width)

    def squares(self) -> Numbers:
        return _squared_rows(self.values)

    def cost(self, width: int) -> float:
        return width

    def advanced(self, gain: Tensor, triangle: Tensor, multiply: Multiply) -> Leg:
        return Full(self.values * gain[:, None])

    def selected(self, rows: Tensor) -> Leg:
        return Full(self.values.index_select(1, rows))

    def shortened(self, frame: Frame, worth: Numbers, squares: Numbers) -> Leg:
        """A few rows say whether it pays to project all. The choice is then made on all."""
        few = (slice(None), slice(None, None, _EVERY_NTH_ROW))
        trial = frame.multiply(self.values.detach()[few], frame.basis.detach().mT)
        if (rank := frame.best_rank(trial, worth[few], squares[few])) is None:
            return self
        coordinates = frame.multiply(self.values, frame.basis[:, :rank].mT)
        return self if (rank := frame.best_rank(coordinates, worth, squares)) is None else Short(coordinates[..., :rank])

    def mapped(self, weight: Tensor, multiply: Multiply) -> Full | Short:
        return Full(multiply(self.values, weight))


@dataclass(frozen=True)
class Short:
    values: Tensor  # (groups, rows, rank), the coordinates in the first rows of the basis

    @property
    def rank(self) -> int:
        return self.values.shape[2]

    def squares(self) -> Numbers:
        return _squared_rows(self.values)

    def cost(self, width: int) -> float:
        return float(_cost(self.rank, width))

    def advanced(self, gain: Tensor, triangle: Tensor, multiply: Multiply) -> Leg:
        return Short(multiply(self.values, triangle[:, : self.rank, : self.rank]))

    def selected(self, rows: Tensor) -> Leg:
        return Short(self.values.index_select(1, rows))

    def shortened(self, frame: Frame, worth: Numbers, squares: Numbers) -> Leg:
        return self if self.rank <= RANK_STEP else Short(self.values[..., : frame.best_rank(self.values, worth)])

    def mapped(self, weight: Tensor, multiply: Multiply) -> Full | Short:
        return self


@dataclass(frozen=True)
class Axes:
    """Rows of a diagonal matrix, which need no product to be mapped."""

    lengths: Tensor  # (groups, rows)
    units: Tensor

    def squares(self) -> Numbers:
        return numbers(self.lengths) ** 2

    def cost(self, width: int) -> float:
        return width / 2

    def selected(self, rows: Tensor) -> Leg:
        return Axes(self.lengths[:, rows], self.units[rows])

    def shortened(self, frame: Frame, worth: Numbers, squares: Numbers) -> Leg:
        return self

    def mapped(self, weight: Tensor, multiply: Multiply) -> Full | Short:
        return Full(self.lengths[..., None] * weight.index_select(1, self.units))


Leg = Full | Short | Axes
