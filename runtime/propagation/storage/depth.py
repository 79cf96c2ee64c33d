"""Two closures for deep chains of wide layers, where the skewness has grown large."""

import torch
from torch import Tensor

from cumulantnet.runtime.propagation.program.builder import Builder
from cumulantnet.runtime.propagation.program.program import Slot

_LEAST_VARIANCE = 1e-3  # of the layer's mean. The skewness of a unit with less is not trusted.
_NEGLIGIBLE_VARIANCE = 0.05  # of the layer's mean, about the error of a variance at such depths


def implied_fourth(builder: Builder, cov: Slot, third: Slot, level: Slot) -> tuple[Slot, ...]:
    """The G[r, r, s, s] and G[r, r, r, s] that G[r, r, s] implies, and the level that is left for the rest."""
    entries, shapes = cov.shape[0] * cov.shape[1] ** 2, [cov.shape, cov.shape, level.shape]
    return builder.compute_many(
        "implied order 4",
        _implied_fourth,
        cov,
        third,
        level,
        shapes=shapes,
        operations=16 * entries,
        scratch=6 * entries,
    )


def _implied_fourth(cov: Tensor, third: Tensor, level: Tensor) -> tuple[Tensor, ...]:
    """A Gaussian that is slightly bent, x + a x^2, has the cumulants 6 a and 48 a^2 = 4/3 (6 a)^2.

    So each of the three ways to pair four indices gives 4/9 of two third cumulants, joined by an inverse variance.
    """
    variance, tiny = cov.diagonal(dim1=1, dim2=2).abs(), torch.finfo(cov.dtype).tiny
    inverse = 1 / (variance + _LEAST_VARIANCE * variance.mean(1, keepdim=True) + tiny**0.25)
    own = 4 / 9 * inverse * third.diagonal(dim1=1, dim2=2)
    half = third * own[:, None].addcmul(third, 8 / 9 * inverse[..., None])
    # Paths through r and through s count twice what the two units share.
    squares = cov.square()
    rrss = (half + half.mT) / (squares * inverse[..., None]).mul_(inverse[:, None]).add_(1)
    pairings = variance.sum(1).square() + 2 * squares.sum((1, 2))
    # It is a part of the trace that is known, and so no more than that.
    implied = rrss.sum((1, 2)) / pairings.clamp(min=tiny**0.75)
    share = (level / implied.clamp(min=torch.finfo(cov.dtype).eps)).clamp(0, 1)
    return rrss * share[:, None, None], (3 * share[:, None] * own)[..., None] * third, level - share * implied


def without_overshoot(builder: Builder, cov: Slot) -> Slot:
    entries = cov.shape[0] * cov.shape[1] ** 2
    return builder.compute("still units", _without_overshoot, cov, shape=cov.shape, operations=2 * entries)


def _without_overshoot(cov: Tensor) -> Tensor:
    """Far in a tail the series can take a variance of almost nothing below zero. Such a unit counts as constant."""
    variance = cov.detach().diagonal(dim1=1, dim2=2)
    varies = (variance >= 0) | (variance < -_NEGLIGIBLE_VARIANCE * variance.mean(1, keepdim=True))
    if cov.is_cpu and varies.all():
        return cov
    return (cov * varies.to(cov.dtype)[..., None]).mul_(varies.to(cov.dtype)[:, None])
