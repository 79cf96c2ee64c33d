"""Whether some distribution has these higher cumulants, judged entry by entry.

A distribution's moments m_(i+j) form a positive semidefinite matrix. At order 4 that is Pearson's inequality,
excess kurtosis >= skewness^2 - 2. Orders up to 3 can take any values.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cumulantnet._support.shapes import packed_size
from cumulantnet.runtime.statistics.moments import moments_from_cumulants

_SLACK = 1e-3  # on the least eigenvalue, for a matrix with ones on its diagonal


def own_cumulants(packed: Tensor, width: int, order: int) -> Tensor:
    """G[r, ..., r] of a packed cumulant."""
    return packed[..., [packed_size(r + 1, order) - 1 for r in range(width)]]


def impossibility(own: Sequence[Tensor]) -> str | None:
    """What rules out every distribution, given each entry's cumulants (..., width) from order 2 on."""
    half = (len(own) + 1) // 2
    if half < 2:
        return None
    variance, *higher = (cumulant.detach().cpu().double() for cumulant in own)
    # Adding a little Gaussian noise keeps a distribution one, and hides the rounding of nearly constant entries.
    noise = torch.finfo(own[0].dtype).eps ** 0.5 * variance.amax(-1, keepdim=True)
    std = (variance.clamp(min=0) + noise).sqrt()[..., None]
    standard = [(cumulant[..., None] / std**n).nan_to_num(0, 1e30, -1e30) for n, cumulant in enumerate(higher, 3)]
    zero = torch.zeros_like(std)
    moments = torch.cat(moments_from_cumulants([zero, zero, zero + 1, *standard], 2 * half), -1)
    matrix = moments.unfold(-1, half + 1, 1)
    scale = matrix.diagonal(dim1=-2, dim2=-1).abs().clamp(min=1).rsqrt()
    least = torch.linalg.eigvalsh((matrix * scale[..., None] * scale[..., None, :]).nan_to_num(0, 0, 0))[..., 0]
    if least.min() >= -_SLACK:
        return None
    worst = int(least.argmin())
    skewness, kurtosis = (float(part.flatten()[worst]) for part in standard[:2])
    entry = f"entry {worst % least.shape[-1]}"
    if kurtosis < skewness**2 - 2:
        return f"{entry} has an excess kurtosis of {kurtosis:.3g}, and the least possible is {skewness**2 - 2:.3g}"
    return f"the moments of {entry} up to order {2 * half} give a polynomial a negative variance"
