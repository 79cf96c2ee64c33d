"""The units that compressed factors hold: those that bend, and then the linear ones. The others are off."""

from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet.runtime.propagation.storage.live import beyond


class HeldUnits(NamedTuple):
    """The units that are not off, of which the first are `bent`. None stands for all."""

    units: Tensor | None = None
    bent: int | None = None


def held_units(share: float, vertices: Tensor, variance: Tensor) -> HeldUnits:
    """For one group's v_k, (legs, units). Order 3 passes a unit through v_1, and acts on it through v_2 and v_3.

    The units that are left out hold less than `share` of the squares of either. These are the Hermite coefficients
    v_k std^k / sqrt(k!), over std so that a unit's scale does not count.
    """
    legs, variance = torch.arange(len(vertices[1:4]), device=variance.device), variance.detach().abs()
    squares = vertices.detach()[1:4].square() * variance ** legs[:, None] / (legs + 1).cumprod(0)[:, None]
    passes, bends = beyond(torch.stack([squares[:1].sum(0), squares[1:].sum(0)]), share)
    bent, linear = bends.nonzero()[:, 0], (passes & ~bends).nonzero()[:, 0]
    return HeldUnits() if len(bent) in (0, len(variance)) else HeldUnits(torch.cat([bent, linear]), len(bent))


def among(x: Tensor, units: Tensor | None, *axes: int) -> Tensor:
    """None stands for all units."""
    for axis in axes:
        x = x if units is None else x.index_select(axis, units)
    return x


def with_block(matrices: Tensor, rows: Tensor, columns: Tensor, block: Tensor) -> Tensor:
    """In place."""
    return matrices.index_copy_(1, rows, matrices.index_select(1, rows).index_copy_(2, columns, block))
