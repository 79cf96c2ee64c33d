"""Exact vertices of polynomials, from their Taylor coefficients at each unit's mean."""

import functools
import math

import torch
from torch import Tensor

from cumulantnet.runtime.gaussian.averages import Averages, Extent, constants


@functools.lru_cache(maxsize=64)
def _binomials(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    rows = [[float(math.comb(k + n, k)) for k in range(size)] for n in range(size)]
    return torch.tensor(rows, dtype=dtype, device=device)[..., None]


def _displaced(coefficients: Tensor, moments: dict[int, Tensor]) -> Tensor:
    """Coefficients (..., degree + 1, units) of x -> E[p(x + d)], from the moments n >= 1 of d."""
    size = coefficients.shape[-2]
    binomials = _binomials(size, coefficients.dtype, coefficients.device)
    result = coefficients.clone(memory_format=torch.contiguous_format)
    for n, moment in moments.items():
        result[..., : size - n, :].addcmul_(coefficients[..., n:, :] * binomials[n, : size - n], moment)
    return result


def _smoothed(taylor: Tensor, std: Tensor) -> Tensor:
    """E[p^(k)] / k! under a centred Gaussian."""
    variance = std * std
    moments = {2: variance} if taylor.shape[-2] > 2 else {}
    for n in range(4, taylor.shape[-2], 2):
        moments[n] = (n - 1) * variance * moments[n - 2]
    return _displaced(taylor, moments)


def recentred(coefficients: Tensor, point: Tensor) -> Tensor:
    """Taylor coefficients (degree + 1, units) at `point`, from those at zero."""
    return _displaced(coefficients, {n: point**n for n in range(1, len(coefficients))})


def taylor_averages(taylor: Tensor, std: Tensor, scale: Tensor, extent: Extent, degree: int) -> Averages:
    """Vertices from Taylor coefficients at the mean. Powers of the activation are cut at `degree`."""
    centred = taylor.clone()
    centred[0] = 0  # the constant would only cancel
    offset = _smoothed(centred, std)[0]
    centred[0] = -offset
    powers = taylor.new_zeros(extent.powers, degree + 1, len(std))
    powers[0, : len(centred)] = centred
    for p in range(1, extent.powers):
        for n, coefficient in enumerate(centred):
            powers[p, n:].addcmul_(powers[p - 1, : degree + 1 - n], coefficient)
    averages = _smoothed(powers, std)

    legs, terms = min(extent.legs, degree), min(extent.terms, degree)
    counts = torch.arange(degree + 1, dtype=std.dtype, device=std.device).clamp(min=1)[:, None]
    found = Averages.empty(std, extent)
    found.shift.copy_(taylor[0] + offset)
    found.values.zero_()[:, : legs + 1] = averages[:, : legs + 1] * counts[: legs + 1].cumprod(0)
    norms = (scale * counts[1 : terms + 1].sqrt()).cumprod(0)
    found.hermite.zero_()[:, :terms] = averages[: extent.series_powers, 1 : terms + 1] * norms
    return found


def polynomial_averages(
    coefficients: tuple[float, ...], mean: Tensor, std: Tensor, scale: Tensor, extent: Extent
) -> Averages:
    taylor = recentred(constants(coefficients, mean.dtype, mean.device).expand(-1, len(mean)), mean)
    return taylor_averages(taylor, std, scale, extent, (len(coefficients) - 1) * extent.powers)
