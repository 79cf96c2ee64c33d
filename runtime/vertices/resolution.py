"""Where an activation has structure: intervals on each of which it is a polynomial, to rounding."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from cumulantnet.runtime.networks.activations import ActivationFunction

_DEGREE = 17
_TOLERANCE = 1e-12
_SHORTEST = 1e-5
_MOST_INTERVALS = 2048
# Off centre, so that no break hides an undeclared kink at a round number.
_FIRST_BREAKS = np.concatenate([-(4.0 ** np.arange(6)) * 1.0137, 4.0 ** np.arange(6) * 1.0591])


class Resolution(NamedTuple):
    breaks: Tensor  # sorted ends of the intervals, kinks included
    pieces: Tensor  # -inf, the kinks, +inf
    length: float  # over this distance the function is a polynomial anywhere between its kinks


@functools.lru_cache(maxsize=16)
def chebyshev_fit(degree: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Nodes on (-1, 1), and the matrices from values to Chebyshev coefficients and on to monomial ones."""
    nodes = chebyshev.chebpts1(degree + 1)
    monomials = np.zeros((degree + 1, degree + 1))
    for n in range(degree + 1):
        monomials[: n + 1, n] = chebyshev.cheb2poly(np.eye(n + 1)[n])
    fit = np.linalg.inv(chebyshev.chebvander(nodes, degree))
    return (
        torch.tensor(nodes, device=device),
        torch.tensor(fit, device=device),
        torch.tensor(monomials, device=device),
    )


@functools.lru_cache(maxsize=64)
def resolution(function: ActivationFunction, device: torch.device) -> Resolution:
    """Halve intervals until a Chebyshev series converges on each, those nearest to zero first."""
    nodes, fit, _ = chebyshev_fit(_DEGREE, torch.device("cpu"))
    typical = function(nodes).double().abs().nan_to_num(0, 0, 0).max()
    breaks = np.union1d(_FIRST_BREAKS, function.kinks)
    length = 2.0
    while len(breaks) < _MOST_INTERVALS:
        centres, halves = (breaks[1:] + breaks[:-1]) / 2, np.diff(breaks) / 2
        values = function(torch.from_numpy(centres) + torch.from_numpy(halves) * nodes[:, None]).double()
        remainder = (fit[-2:] @ values).abs().amax(0)
        rough = (remainder > _TOLERANCE * values.abs().amax(0).clamp(min=typical)).numpy()
        split = np.flatnonzero(rough & (halves > _SHORTEST))
        if not len(split):
            break
        split = split[np.argsort(np.abs(centres[split]))][: _MOST_INTERVALS // 16]
        length = min(length, float(halves[split].min()))
        breaks = np.union1d(breaks, centres[split])
    pieces = np.array([-np.inf, *function.kinks, np.inf])
    return Resolution(torch.tensor(breaks, device=device), torch.tensor(pieces, device=device), length)
