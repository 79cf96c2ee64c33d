"""Where an activation has structure: intervals on each of which it is a polynomial, to rounding."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet.runtime.networks.activations import ActivationFunction

_DEGREE = 17
_TOLERANCE = 1e-12
_SHORTEST = 1e-5
_MOST_INTERVALS = 2048
_LARGEST_PARAMETER = 100  # a steeper function may bend unseen between two nodes
# Off centre, so that no break hides an undeclared kink at a round number.
_FIRST_BREAKS = np.concatenate([-(4.0 ** np.arange(6)) * 1.0137, 4.0 ** np.arange(6) * 1.0591])


class Resolution(NamedTuple):
    breaks: Tensor  # sorted ends of the intervals, kinks included
    pieces: Tensor  # -inf, the kinks, +inf
    length: float  # over this distance the function is a polynomial anywhere between its kinks
    variation: float  # between -1 and 1
    is_complete: bool  # the intervals hold all its structure; never known of a user's function


def values_at(function: ActivationFunction, z: Tensor) -> Tensor:
    return function(z).to(z.dtype)


@functools.lru_cache(maxsize=16)
def chebyshev_fit(degree: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """Nodes on (-1, 1), and the matrices from values to Chebyshev coefficients and on to monomial ones."""
    nodes = chebyshev.chebpts1(degree + 1)
    monomials = np.zeros((degree + 1, degree + 1))
    for n in range(degree + 1):
        monomials[: n + 1, n] = chebyshev.cheb2poly(np.eye(n + 1)[n])
    fit = np.linalg.inv(chebyshev.chebvander(nodes, degree))
    return tuple(torch.tensor(part, dtype=dtype, device=device) for part in (nodes, fit, monomials))


@functools.lru_cache(maxsize=64)
def resolution(function: ActivationFunction, dtype: torch.dtype, device: torch.device) -> Resolution:
    """Halve intervals until a Chebyshev series converges on each, those nearest to zero first."""
    nodes, fit, _ = chebyshev_fit(_DEGREE, torch.float64, torch.device("cpu"))
    middle = values_at(function, nodes).nan_to_num(0, 0, 0)

    def is_smooth(breaks: NDArray[np.float64]) -> NDArray[np.bool_]:
        centres, halves = torch.from_numpy((breaks[1:] + breaks[:-1]) / 2), torch.from_numpy(np.diff(breaks) / 2)
        values = values_at(function, centres + halves * nodes[:, None])
        remainder = (fit[-2:] @ values).abs().amax(0)
        # An overflow counts as smooth, since halving is of no use there.
        return ~(remainder > _TOLERANCE * values.abs().amax(0).clamp(min=middle.abs().max())).numpy()

    breaks = np.union1d(_FIRST_BREAKS, function.kinks)
    length = 2.0
    while len(breaks) < _MOST_INTERVALS:
        centres, halves = (breaks[1:] + breaks[:-1]) / 2, np.diff(breaks) / 2
        split = np.flatnonzero(~is_smooth(breaks) & (halves > _SHORTEST))
        if not len(split):
            break
        split = split[np.argsort(np.abs(centres[split]))][: _MOST_INTERVALS // 16]
        length = min(length, float(halves[split].min()))
        breaks = np.union1d(breaks, centres[split])
    farther = np.union1d(breaks, 1e3 * breaks[[0, -1]])
    is_finite = bool(values_at(function, torch.from_numpy(farther)).isfinite().all())
    is_familiar = function.wrapped is None and all(abs(value) <= _LARGEST_PARAMETER for value in function.parameters)
    is_complete = is_familiar and is_finite and bool(is_smooth(farther).all())
    places = (torch.tensor(part, dtype=dtype, device=device) for part in (breaks, [-np.inf, *function.kinks, np.inf]))
    return Resolution(next(places), next(places), length, float(middle.max() - middle.min()), is_complete)
