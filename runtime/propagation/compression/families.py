"""The terms that one activation, or several neighbouring ones, added to order 3."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from cumulantnet._support.interface import COMPRESSED_TERMS, LEGS
from cumulantnet.runtime.propagation.compression.legs import Axes, Full, Leg, Short, divisor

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


def inherited(unit: Tensor, spoke: Tensor, rest: Tensor, hub: Tensor) -> Held:
    """From factors that are not compressed."""
    weights = torch.stack([hub, torch.zeros_like(hub), torch.zeros_like(hub)])
    return FactorFamily([Full(factor.mT) for factor in (unit, spoke, rest)], weights)


def newborn(spoke: Tensor, repeated: Tensor, hub: Tensor, missing: Tensor, metric: Tensor) -> FactorFamily[Leg]:
    """An activation's own factors, rewritten so that two of the three legs have a low rank.

    The spokes get the diagonal that they are `missing`, and the rest loses its parts along the other two legs.
    """
    spokes, rest = (matrices * metric[:, None] for matrices in (spoke.mT.contiguous(), repeated))
    squares = torch.linalg.vecdot(spokes, spokes)
    squares = squares + torch.finfo(hub.dtype).eps * squares.mean(1, keepdim=True)
    along_spoke = torch.linalg.vecdot(spokes, rest) / divisor(squares)
    rest = rest.addcmul(along_spoke[..., None], spokes, value=-1)
    rest.diagonal(dim1=1, dim2=2).zero_()
    spokes = spokes.diagonal_scatter(missing * metric, dim1=1, dim2=2)
    along_unit = repeated.diagonal(dim1=1, dim2=2) + missing * (hub * missing - along_spoke)
    legs = Axes(metric, torch.arange(hub.shape[1], device=hub.device)), Full(spokes), Full(rest)
    return FactorFamily(legs, torch.stack([hub, along_spoke - 2 * hub * missing, along_unit]))


def merged(families: Sequence[Held], width: int) -> list[Held]:
    """Neighbours of like ranks become one, so that the number of families does not grow with the depth."""
    found = list(families[:1])
    for younger in families[1:]:
        older = found[-1]
        waste = sum(map(_waste, older.legs, younger.legs))
        if 4 * width * older.weights.shape[1] * waste < _FAMILY_OPERATIONS:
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
