"""Vertices of ReLU and LeakyReLU in closed form.

With slope a and shift c, f_p is (z - c)^p above zero and (a z - c)^p below. So E[f_p^(k)] is the sum of

- a regular part, p! / (p - k)! (above[p - k] + a^k below[p - k]), where above[n] and below[n] average the
  nth power over one half line. Partial integration gives their recurrence;
- one term for each derivative i < k that jumps at zero, by p! / (p - i)! (1 - a^i) (-c)^(p - i), times
  E[delta^(n)(z)] = (-1)^n He_n(t) density(t) / std^(n + 1), where n = k - 1 - i and t = mean / std.

Both functions below follow these lines: one as compiled loops, one in torch for other devices.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.jit import compiled
from cumulantnet.runtime.vertices.table import Request, Table

Array = NDArray[np.float64]

_TAIL = 30.0  # in standard deviations; the density is below 1e-195 there, and counts as zero
_TINY = 1e-300
_BLOCK = 256  # units whose scratch arrays stay in the cache


def relu_table(slope: float, mean: Tensor, std: Tensor, request: Request) -> Table:
    if not request.on_host:
        return _portable_table(slope, mean, std, request)
    units = mean.shape[0]
    shift = np.empty(units)
    values = np.empty((request.powers, request.legs + 1, units))
    hermite = np.empty((request.series_powers, request.terms, units))
    _fill(slope, mean.numpy(), std.numpy(), request.floor, shift, values, hermite)
    return Table(torch.from_numpy(shift), torch.from_numpy(values), torch.from_numpy(hermite))


@compiled
def _fill(slope: float, mean: Array, std: Array, floor: float, shift: Array, values: Array, hermite: Array) -> None:
    powers, legs, terms = values.shape[0], values.shape[1] - 1, hermite.shape[1]
    most, block = max(legs, terms), min(_BLOCK, len(mean))
    above, below, corner = np.empty((3, powers + 1, block))  # corner[n] = (-c)^n
    std_power, inverse_power = np.empty((powers + 1, block)), np.empty((legs + 1, block))
    waves = np.empty((most + 2, block))  # (-1)^n He_n(t) density(t) / sqrt(n!)
    ratio, total = np.empty(block), np.empty(block)
    root = np.sqrt(np.arange(most + 2.0))

    for start in range(0, len(mean), _BLOCK):
        size = min(_BLOCK, len(mean) - start)
        for r in range(size):
            mu, sigma = mean[start + r], std[start + r]
            t = min(max(mu / max(sigma, _TINY), -_TAIL), _TAIL)
            inside = abs(t) < _TAIL
            density = math.exp(-0.5 * t * t) / math.sqrt(2 * math.pi) if inside else 0.0
            tail = 0.5 * math.erfc(abs(t) / math.sqrt(2.0)) if inside else 0.0
            up, down = (1 - tail, tail) if t > 0 else (tail, 1 - tail)
            edge = sigma * density
            mean_above, mean_below = (1 - slope) * (mu * down - edge), (slope - 1) * (mu * up + edge)
            c = slope * mu - mean_below
            shift[start + r], ratio[r] = c, t
            above[0, r], below[0, r], corner[0, r], std_power[0, r] = up, down, 1.0, 1.0
            for n in range(1, powers + 1):
                spread, boundary = (n - 1) * sigma * sigma, edge * corner[n - 1, r]
                older = max(n - 2, 0)
                above[n, r] = mean_above * above[n - 1, r] + spread * above[older, r] + boundary
                below[n, r] = mean_below * below[n - 1, r] + slope * (slope * spread * below[older, r] - boundary)
                corner[n, r], std_power[n, r] = -c * corner[n - 1, r], max(sigma, floor) * std_power[n - 1, r]
            waves[0, r] = density if sigma >= floor else 0.0
            waves[1, r] = -t * waves[0, r]
            inverse_power[0, r] = 1.0
            for n in range(legs):
                inverse_power[n + 1, r] = inverse_power[n, r] / max(sigma, floor)
        for n in range(1, most - 1):
            first, second = 1 / root[n + 1], root[n] / root[n + 1]
            new, last, before = waves[n + 1], waves[n], waves[n - 1]
            for r in range(size):
                new[r] = -first * ratio[r] * last[r] - second * before[r]

        for p in range(1, powers + 1):
            for series in range(2 if p <= len(hermite) else 1):
                falling, root_factorial = 1.0, 1.0  # p! / (p - k)! and sqrt(k!)
                for k in range(terms + 1 if series else legs + 1):
                    for r in range(size):
                        total[r] = 0.0
                    if k <= p:
                        weight, tilt = falling / root_factorial if series else falling, slope**k
                        for r in range(size):
                            regular = weight * (above[p - k, r] + tilt * below[p - k, r])
                            total[r] = regular * std_power[k, r] if series else regular
                    jump, norm = 1.0, root[k]  # p! / (p - i)! and sqrt(k! / n!)
                    for i in range(1, min(p, k - 1) + 1):
                        jump, norm, n = jump * (p - i + 1), norm * root[k - i], k - 1 - i
                        weight = jump * (1 - slope**i) / norm * (1.0 if series else root_factorial)
                        scaling = std_power[i] if series else inverse_power[n + 1]
                        height, wave = corner[p - i], waves[n]
                        for r in range(size):
                            total[r] += weight * height[r] * wave[r] * scaling[r]
                    if k > 0 or not series:
                        row = hermite[p - 1, k - 1, start:] if series else values[p - 1, k, start:]
                        for r in range(size):
                            row[r] = total[r]
                    falling, root_factorial = falling * max(p - k, 0), root_factorial * root[k + 1]


def _portable_table(slope: float, mean: Tensor, std: Tensor, request: Request) -> Table:
    t = (mean / std.clamp(min=_TINY)).clamp(-_TAIL, _TAIL)
    inside = t.abs() < _TAIL
    density = inside * torch.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)
    tail = inside * 0.5 * torch.erfc(t.abs() / math.sqrt(2))
    above, below = [torch.where(t > 0, 1 - tail, tail)], [torch.where(t > 0, tail, 1 - tail)]
    edge, scale = std * density, std.clamp(min=request.floor)
    mean_above, mean_below = (1 - slope) * (mean * below[0] - edge), (slope - 1) * (mean * above[0] + edge)
    shift = slope * mean - mean_below
    for n in range(1, request.powers + 1):
        spread, boundary, older = (n - 1) * std * std, edge * (-shift) ** (n - 1), max(n - 2, 0)
        above.append(mean_above * above[-1] + spread * above[older] + boundary)
        below.append(mean_below * below[-1] + slope * (slope * spread * below[older] - boundary))

    most = max(request.legs, request.terms)
    rows = [density * (std >= request.floor)]
    for n in range(most):
        rows.append((-t * rows[n] - math.sqrt(n) * rows[n - 1]) / math.sqrt(n + 1))
    waves = torch.stack(rows)
    order = torch.arange(most + 1, dtype=mean.dtype, device=mean.device)[:, None]
    log_root_factorial = torch.lgamma(order + 1) / 2
    head = slice(request.legs + 1)
    deltas = waves[head] * log_root_factorial[head].exp() / scale ** (order[head] + 1)

    values = mean.new_zeros(request.powers, request.legs + 1, len(mean))
    hermite = mean.new_zeros(request.powers, most + 1, len(mean))
    for p in range(1, request.powers + 1):
        for i in range(min(p, most) + 1):
            regular = math.perm(p, i) * (above[p - i] + slope**i * below[p - i])
            jump = math.perm(p, i) * (1 - slope**i) * (-shift) ** (p - i)
            hermite[p - 1, i] += regular * scale**i / math.sqrt(math.factorial(i))
            norms = (log_root_factorial[: most - i] - log_root_factorial[i + 1 :]).exp()
            hermite[p - 1, i + 1 :] += jump * scale**i * norms * waves[: most - i]
            if i <= request.legs:
                values[p - 1, i] += regular
                values[p - 1, i + 1 :] += jump * deltas[: request.legs - i]
    return Table(shift, values, hermite[: request.series_powers, 1 : request.terms + 1])
