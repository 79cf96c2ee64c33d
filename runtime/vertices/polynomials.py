"""Exact vertices of polynomials, from their Taylor coefficients at each unit's mean."""

import functools
import math

import torch
from torch import Tensor

from cumulantnet.runtime.vertices.table import Request, Table


@functools.lru_cache(maxsize=64)
def constants(numbers: tuple[float, ...], device: torch.device) -> Tensor:
    """A float64 column, sent to the device once."""
    return torch.tensor(numbers, dtype=torch.float64, device=device)[:, None]


@functools.lru_cache(maxsize=64)
def _binomials(size: int, device: torch.device) -> Tensor:
    rows = [[float(math.comb(k + n, k)) for k in range(size)] for n in range(size)]
    return torch.tensor(rows, dtype=torch.float64, device=device)[..., None]


def _displaced(coefficients: Tensor, moments: dict[int, Tensor]) -> Tensor:
    """Coefficients (..., degree + 1, units) of x -> E[p(x + d)], from the moments n >= 1 of d."""
    size = coefficients.shape[-2]
    binomials = _binomials(size, coefficients.device)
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


def taylor_table(taylor: Tensor, std: Tensor, scale: Tensor, request: Request, degree: int) -> Table:
    """Vertices from Taylor coefficients at the mean. Powers of the activation are cut at `degree`."""
    centred = taylor.clone()
    centred[0] = 0  # the constant would only cancel
    offset = _smoothed(centred, std)[0]
    centred[0] = -offset
    powers = taylor.new_zeros(request.powers, degree + 1, len(std))
    powers[0, : len(centred)] = centred
    for p in range(1, request.powers):
        for n, coefficient in enumerate(centred):
            powers[p, n:].addcmul_(powers[p - 1, : degree + 1 - n], coefficient)
    averages = _smoothed(powers, std)

    legs, terms = min(request.legs, degree), min(request.terms, degree)
    counts = torch.arange(degree + 1, dtype=std.dtype, device=std.device).clamp(min=1)[:, None]
    table = Table.empty(std, request)
    table.shift.copy_(taylor[0] + offset)
    table.values.zero_()[:, : legs + 1] = averages[:, : legs + 1] * counts[: legs + 1].cumprod(0)
    norms = (scale * counts[1 : terms + 1].sqrt()).cumprod(0)
    table.hermite.zero_()[:, :terms] = averages[: request.series_powers, 1 : terms + 1] * norms
    return table


def polynomial_table(
    coefficients: tuple[float, ...], mean: Tensor, std: Tensor, scale: Tensor, request: Request
) -> Table:
    taylor = recentred(constants(coefficients, mean.device).expand(-1, len(mean)), mean)
    return taylor_table(taylor, std, scale, request, (len(coefficients) - 1) * request.powers)
