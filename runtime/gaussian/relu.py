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
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.gaussian.averages import Averages, Extent, Route, constants, hermite_recurrence

TAIL = 30.0  # in standard deviations; the density is below 1e-195 there, and counts as zero
_HOST_ENTRIES = 2**16  # terms of units that are made at once


def relu_averages(slope: float, mean: Tensor, std: Tensor, extent: Extent) -> Averages:
    if extent.route is Route.DEVICE:
        return _portable(slope, mean, std, extent)
    if extent.route is Route.HOST:
        step = max(1, _HOST_ENTRIES // max(extent.terms, extent.legs))
        with np.errstate(all="ignore"):
            parts = [_portable(slope, mean[i : i + step], std[i : i + step], extent) for i in range(0, len(mean), step)]
        return parts[0] if len(parts) == 1 else Averages(*(torch.cat(same, -1) for same in zip(*parts, strict=True)))
    from cumulantnet.runtime.gaussian import loops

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


def _portable(slope: float, mean: Tensor, std: Tensor, extent: Extent) -> Averages:
    """The arrays are NumPy's on the host, where its calls cost a third of torch's."""
    powers, legs, series_powers, terms, floor, route = extent
    limits, place = torch.finfo(mean.dtype), (mean.dtype, mean.device)
    xp: Any = np if route is Route.HOST else torch

    def own(tensor: Tensor) -> Any:
        return tensor.numpy() if xp is np else tensor

    def as_tensor(array: Any) -> Tensor:
        return torch.from_numpy(array) if xp is np else array

    def zeros(*shape: int) -> Any:
        return own(mean.new_zeros(*shape, len(mean)))

    mu, sigma = own(mean), own(std)
    t, scale = (mu / sigma.clip(min=limits.tiny)).clip(-TAIL, TAIL), sigma.clip(min=floor)
    inside, beyond = abs(t) < TAIL, own(torch.erfc(as_tensor(abs(t) / math.sqrt(2))))
    height, tail = inside * xp.exp(-0.5 * t * t) / math.sqrt(2 * math.pi), inside * beyond / 2
    up, down, edge = xp.where(t > 0, 1 - tail, tail), xp.where(t > 0, tail, 1 - tail), sigma * height

    # Each row holds above[n], below[n] and (-c)^n.
    mean_above, mean_below = (1 - slope) * (mu * down - edge), (slope - 1) * (mu * up + edge)
    means, rows = xp.stack([mean_above, mean_below, mean_below - slope * mu]), zeros(powers + 1, 3)
    variances = sigma * sigma * own(constants((1, slope**2, 0), *place))
    edges = edge * own(constants((1, -slope, 0), *place))
    rows[0, 0], rows[0, 1], rows[0, 2] = up, down, 1
    for n in range(powers):
        rows[n + 1] = means * rows[n] + edges * rows[n, 2] + n * variances * rows[max(n - 1, 0)]
    parts = own(_weights(slope, powers, *place)) @ rows.reshape(-1, len(mean))
    regular, jumps = parts.reshape(2, powers, powers + 1, -1)

    most = max(legs, terms, 2) - 2
    norms, steps = (own(constants(numbers, *place)) for numbers in hermite_recurrence(most))
    before, waves = 0.0, [height * (sigma >= floor)]
    for step in -t * steps:
        before, wave = waves[-1], before + step * waves[-1]
        waves.append(wave)
    waves = norms * xp.stack(waves)

    values = zeros(powers, legs + 1)
    values[:, : powers + 1] = regular[:, : legs + 1]
    if legs > 1:
        roots = own(constants(tuple(max(n, 1) ** 0.5 for n in range(legs - 1)), *place))
        deltas = waves[: legs - 1] * (roots / scale).cumprod(0).clip(max=limits.max)
        for i in range(1, min(powers, legs - 1) + 1):
            values[:, i + 1 :] += jumps[:, i, None] * deltas[: legs - i]

    hermite = zeros(series_powers, terms)
    for i in range(1, min(series_powers, terms) + 1):
        scaling, weighted = scale**i, own(_norms(i, terms, *place)) * waves[: terms - i]
        hermite[:, i - 1] += regular[:series_powers, i] * scaling / math.sqrt(math.factorial(i))
        hermite[:, i:] += jumps[:series_powers, i, None] * scaling * weighted
    return Averages(*map(as_tensor, (-means[2], values, hermite)))
