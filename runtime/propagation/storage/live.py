"""Which units count in the next map: those that are not off or saturated, and for order 3 those that bend."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cumulantnet.runtime.frontend.maps import Convolution, Rearrangement
from cumulantnet.runtime.propagation.storage.matrix_free import Linear

Weights = Tensor | Sequence[Convolution | Rearrangement]  # a matrix, or a chain of convolutions and scales
_LEAST_OFF = 1 / 4  # of a group's units. Fewer would not repay the copies.
_CACHED_ENTRIES = 2**17


def beyond(sizes: Tensor, share: float, whole: Tensor | None = None) -> Tensor:
    """False for the smallest entries of each row, as long as they hold less than this share of the `whole` row."""
    rising, order = sizes.sort(stable=True)
    is_small = rising.cumsum(-1) < share * (sizes if whole is None else whole).sum(-1, keepdim=True)
    return torch.empty_like(is_small).scatter_(-1, order, ~is_small)


def _reach(weight: Weights, variance: Tensor) -> Tensor:
    """The squared weights of each unit, each over what its output would get from independent inputs."""
    squares = [_squared(part) for part in ([weight] if isinstance(weight, Tensor) else weight)]
    for forward, _ in squares:
        variance = forward(variance)
    reach = variance.clamp(min=torch.finfo(variance.dtype).tiny ** 0.75).reciprocal()
    for _, transposed in reversed(squares):
        reach = transposed(reach)
    return reach


def _squared(part: Tensor | Convolution | Rearrangement) -> tuple[Linear, Linear]:
    """The map with the squares of these weights, and its transpose."""
    if isinstance(part, Convolution):
        step = replace(part, weight=part.weight.square())
        return step, step.transposed
    if isinstance(part, Rearrangement):
        return (lambda rows: part(part(rows)),) * 2
    squares = part.square()
    return lambda rows: rows @ squares.mT, lambda rows: rows @ squares


def live_units(tolerance: float, weight: Weights, cov: Tensor) -> Tensor:
    """Without the others, the covariance changes by less than `tolerance` of its diagonal, in the Frobenius norm.

    There each unit is scaled by its reach. So it stays if any output depends on it, however small that output is.
    The other entries are no measure: for a unit that is far off they are rounding, which its reach can magnify.
    """
    variance = cov.diagonal(dim1=1, dim2=2).abs()
    reach = _reach(weight, variance)
    shares, live = reach * variance, torch.ones_like(variance, dtype=torch.bool)
    is_promising = (shares < tolerance * shares.norm(dim=1, keepdim=True)).sum(1) >= _LEAST_OFF * cov.shape[1]
    if groups := is_promising.nonzero()[:, 0].tolist():
        rows = torch.stack([_squared_rows(cov[group], reach[group]) for group in groups])
        live[groups] = beyond(rows * reach[groups], tolerance**2 / 2, shares[groups].square())  # rows and columns
    return _all_if_most(live)


def _all_if_most(counts: Tensor) -> Tensor:
    return counts | (counts.sum(1, keepdim=True) > (1 - _LEAST_OFF) * counts.shape[1])


def _squared_rows(matrix: Tensor, weights: Tensor) -> Tensor:
    blocks = matrix.split(max(1, _CACHED_ENTRIES // len(matrix)))
    return torch.cat([(block * weights).mul_(block).sum(1) for block in blocks])


def counting_factors(
    tolerance: float, weight: Tensor, cov: Tensor, cp_factor: Tensor, repeated: Tensor, cp_weight: Tensor
) -> Tensor:
    """The factors of the other units hold less than tolerance^2 of the terms' squared norm, scaled by the reach.

    With its indices in one order, a term is orthogonal to those of other units: it has a leg along its own.
    It counts towards that norm with a skewness of 1 at most, or a unit that is seldom on would outweigh all others.
    """
    variance = cov.diagonal(dim1=1, dim2=2).abs()
    reach = _reach(weight, variance)
    scale = reach.sqrt()
    stars = cp_weight * scale * (cp_factor * scale[..., None]).square_().sum(1)
    rest = (repeated * reach[..., None]).mul_(scale[:, None]).square_().sum(2)
    sizes = stars.square() + rest
    return _all_if_most(beyond(sizes, tolerance**2, sizes.minimum((reach * variance) ** 3)))
