"""Importance sampling of the tails, where events too rare for a sample may carry the variance.

Widened noise meets such events in any dimension, but its own weights degenerate in many. So it only finds the
directions in which the output strays most. Normal numbers are then shifted along those, which costs one dimension.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError

_WIDENING, _PROBES, _DIRECTIONS = 3.0, 128, 4
_DISTANCES = (3.0, 5.0)  # in standard deviations; with their own spread they cover 1.5 to 6.5
SHIFTS = _DIRECTIONS * len(_DISTANCES)


def tail_shifts(outputs_of: Callable[[Tensor], Tensor], like: Tensor, generator: torch.Generator) -> Tensor:
    """(groups, SHIFTS, dimensions), for `like` of the shape (groups, dimensions).

    `outputs_of` takes standard normal numbers (groups, 1, points, dimensions) to (groups, 1, points, outputs).
    """
    groups, dimensions = like.shape
    wide = _WIDENING * torch.randn(_PROBES, dimensions, generator=generator, device="cpu").to(like)
    with torch.no_grad():
        outputs = outputs_of(wide.expand(groups, 1, -1, -1))
    centre = outputs.nanmedian(2, keepdim=True).values
    furthest = (outputs - centre).norm(dim=3).nan_to_num(0, 0)[:, 0].topk(_DIRECTIONS).indices
    points = directions = wide[furthest]
    # The gradient leaves out the coordinates that play no part. A model without one keeps the points themselves.
    with torch.inference_mode(False), torch.enable_grad(), contextlib.suppress(RuntimeError, CumulantNetError):
        start = points.clone().requires_grad_()
        (slopes,) = torch.autograd.grad((outputs_of(start[:, None]) - centre.clone()).norm(dim=3).sum(), start)
        sizes = slopes.norm(dim=2, keepdim=True)
        directions = slopes.where((sizes > 0) & sizes.isfinite(), points)
    directions = directions / directions.norm(dim=2, keepdim=True)
    return torch.cat([distance * directions for distance in _DISTANCES], 1)


def importance_weights(normals: Tensor, shifts: Tensor, shifted_share: float) -> Tensor:
    """(groups, replicates, points), for normal numbers of which this share was shifted, equally by each shift."""
    exponents = normals.to(shifts) @ shifts[:, None].mT - shifts.square().sum(2)[:, None, None] / 2
    return 1 / (1 - shifted_share + shifted_share * exponents.double().exp().mean(3))
