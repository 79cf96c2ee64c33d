"""Vertices of ReLU and LeakyReLU in closed form.

With slope a and shift c, f_p is (z - c)^p above zero and (a z - c)^p below. So E[f_p^(k)] is the sum of

- a regular part, p! / (p - k)! (above[p - k] + a^k below[p - k]), where above[n] and below[n] average the
  nth power over one half line. Partial integration gives their recurrence;
- one term for each derivative i < k that jumps at zero, by p! / (p - i)! (1 - a^i) (-c)^(p - i), times
  E[delta^(n)(z)] = (-1)^n He_n(t) density(t) / std^(n + 1), where n = k - 1 - i and t = mean / std.

`loops.relu_averages` follows the same lines.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.vertices.averages import Averages, Extent, Route, constants, density, hermite_functions

TAIL = 30.0  # in standard deviations; the density is below 1e-195 there, and counts as zero


def relu_averages(slope: float, mean: Tensor, std: Tensor, extent: Extent) -> Averages:
    if extent.route is not Route.COMPILED:
        return _in_torch(slope, mean, std, extent)
    from cumulantnet.runtime.vertices import loops

    units = mean.shape[0]
    shift = np.empty(units)
    values = np.empty((extent.powers, extent.legs + 1, units))
    hermite = np.empty((extent.series_powers, extent.terms, units))
    loops.relu_averages(slope, mean.numpy(), std.numpy(), extent.floor, TAIL, shift, values, hermite)
    return Averages(torch.from_numpy(shift), torch.from_numpy(values), torch.from_numpy(hermite))


@functools.lru_cache(maxsize=64)
def _weights(slope: float, powers: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """From above[n], below[n] and (-c)^n to the regular part and the jump of each power and derivative."""
    weights = np.zeros((2, powers, powers + 1, powers + 1, 3))
    for p in range(1, powers + 1):
        for i in range(p + 1):
            weights[:, p - 1, i, p - i] = math.perm(p, i) * np.array([[1, slope**i, 0], [0, 0, 1 - slope**i]])
    return torch.tensor(weights.reshape(2 * powers * (powers + 1), -1), dtype=dtype, device=device)


@functools.lru_cache(maxsize=64)
def _norms(i: int, terms: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """sqrt(n! / k!) for k = i + 1 to `terms`, where n = k - 1 - i."""
    return constants(tuple(math.perm(k, i + 1) ** -0.5 for k in range(i + 1, terms + 1)), dtype, device)


def _half_line_powers(slope: float, mean: Tensor, std: Tensor, t: Tensor, edge: Tensor, powers: int) -> Tensor:
    """above[n], below[n] and (-c)^n for n = 0 to `powers`, as (powers + 1, 3, units)."""

    def column(*numbers: float) -> Tensor:
        return constants(numbers, mean.dtype, mean.device)

    halves = torch.erfc(t * column(-(0.5**0.5), 0.5**0.5)) * (t * column(1, -1) > -TAIL) / 2
    up, down = halves
    mean_above, mean_below = (1 - slope) * (mean * down - edge), (slope - 1) * torch.addcmul(edge, mean, up)
    means = torch.stack([mean_above, mean_below, mean_below - slope * mean])
    variances, edges = std * std * column(1, slope**2, 0), edge * column(1, -slope, 0)
    rows = [torch.stack([up, down, torch.ones_like(up)])]
    for n in range(1, powers + 1):
        row = torch.addcmul(means * rows[-1], edges, rows[-1][2])
        rows.append(row.addcmul_(variances, rows[-2], value=n - 1) if n > 1 else row)
    return torch.stack(rows)


def _in_torch(slope: float, mean: Tensor, std: Tensor, extent: Extent) -> Averages:
    powers, legs, series_powers, terms, floor, _ = extent
    limits, place = torch.finfo(mean.dtype), (mean.dtype, mean.device)
    t, scale = (mean / std.clamp(min=limits.tiny)).clamp(-TAIL, TAIL), std.clamp(min=floor)
    height = density(t) * (t.abs() < TAIL)
    rows = _half_line_powers(slope, mean, std, t, std * height, powers)
    regular, jumps = (_weights(slope, powers, *place) @ rows.flatten(0, 1)).view(2, powers, powers + 1, -1)
    waves = hermite_functions(-t, height * (std >= floor), max(legs, terms, 2) - 2)

    values = mean.new_zeros(powers, legs + 1, len(mean))
    values[:, : powers + 1] = regular[:, : legs + 1]
    if legs > 1:
        roots = constants(tuple(max(n, 1) ** 0.5 for n in range(legs - 1)), *place)
        deltas = waves[: legs - 1] * (roots / scale).cumprod(0).clamp(max=limits.max)
        for i in range(1, min(powers, legs - 1) + 1):
            values[:, i + 1 :].addcmul_(jumps[:, i, None], deltas[: legs - i])

    hermite, scaling = mean.new_zeros(series_powers, terms, len(mean)), scale
    for i in range(1, min(series_powers, terms) + 1):
        hermite[:, i - 1].addcmul_(regular[:series_powers, i], scaling, value=math.factorial(i) ** -0.5)
        hermite[:, i:].addcmul_(jumps[:series_powers, i, None] * scaling, _norms(i, terms, *place) * waves[: terms - i])
        scaling = scaling * scale
    return Averages(-rows[1, 2], values, hermite)
