"""The terms that one activation, or several neighbouring ones, added to order 3."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from cumulantnet._support.interface import COMPRESSED_TERMS, LEGS
from cumulantnet.runtime.propagation.compression.legs import Axes, Full, Leg, Short

_FAMILY_OPERATIONS = 3e7  # take about as long as the calls for one more family

TERMS = [(LEGS.index(arm), LEGS.index(middle)) for arm, middle in COMPRESSED_TERMS]

AnyLeg = TypeVar("AnyLeg", bound=Leg, covariant=True)


@dataclass(frozen=True)
class Family(Generic[AnyLeg]):
    """The sum of `TERMS` over the rows of its legs."""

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
