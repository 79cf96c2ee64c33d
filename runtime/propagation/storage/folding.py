"""The diagrams of order 3 that cost one more than its factors, folded into those factors at no further product.

In a deep network they carry the scale's fluctuations from order 4 into order 3, and are as large as the leading ones.
A star around unit r is a matrix in its arms s and t. The factors can hold two such matrices: the covariance, as a
remainder, and cp_factor x cp_factor. The star is fitted by these two where s = t, since only there it is known.
"""

import torch
from torch import Tensor

from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.propagation.storage.cp_factors import divisor
from cumulantnet.runtime.propagation.storage.state import Mapped

_RIDGE = 1e-3  # where all correlations are equal, the two shapes cannot be told apart


def folded(builder: Builder, entering: Mapped, gain: Value, vertices: Value) -> Value | None:
    """What the remainder and the cp_weight gain, (groups, units, 2). None before there are higher orders."""
    if not {"rrs", "rrss"} <= entering.slices.keys():
        return None
    cov, (groups, units) = entering.slices["rs"], gain.shape
    slices = [entering.slices[indices] for indices in ("rs", "rrs", "rrss")]
    (stars,) = builder.stage(linear_kernel().heavier_stars, *slices, vertices)
    entries = groups * units**2
    return builder.compute(
        "fold", fitted, stars, cov, gain, shape=(groups, units, 2), operations=14 * entries, scratch=3 * entries
    )


def fitted(stars: Tensor, cov: Tensor, gain: Tensor) -> Tensor:
    """Least squares over s != r for stars[r, s] = gain[s]^2 (a[r] cov[s, s] + b[r] cov[r, s]^2).

    Each s counts by the variance that it passes on, so the sum over s is kept.
    """
    variance = cov.diagonal(dim1=1, dim2=2).abs()
    inverse, passed = 1 / divisor(variance), gain.square() * variance
    squares = (cov * inverse[..., None]) * (cov * inverse[:, None])
    squares = squares.diagonal_scatter(torch.zeros_like(gain), dim1=1, dim2=2)
    total = divisor(passed.sum(1, keepdim=True) - passed)
    mean, mean_square = (torch.bmm(x, passed[..., None])[..., 0] / total for x in (squares, squares.square()))
    level = (stars.sum(2) - stars.diagonal(dim1=1, dim2=2)) / total
    slope = (torch.linalg.vecdot(stars, squares) / total - level * mean) / divisor((1 + _RIDGE) * mean_square - mean**2)
    return torch.stack([level - slope * mean, slope * inverse], 2)
