"""The launch of a polynomial, which kept units and the local fits of quadrature use too."""

import math

from cumulantnet._support.numba_executor import Array, Pointer
from cumulantnet._support.numba_lanes import view
from cumulantnet.runtime.gaussian.launches.lengths import is_due
from cumulantnet.runtime.gaussian.launches.workspace import (
    OWN_ARRAY,
    OWN_SIZE,
    SCALE,
    STD,
    WIDTH,
    helper,
    opened,
)


@helper
def recentre(coefficients: Array, count: int, point: float) -> None:
    """In place, from Taylor coefficients at zero to those at `point`."""
    for low in range(count - 1):
        for n in range(count - 2, low - 1, -1):
            coefficients[n] += point * coefficients[n + 1]


@helper
def _smoothed(taylor: Array, k: int, variance: float) -> float:
    """E[p^(k)] / k! under a centred Gaussian."""
    total, weight = 0.0, 1.0
    for n in range(0, len(taylor) - k, 2):
        total += weight * taylor[k + n]
        weight *= variance * (k + n + 1) * (k + n + 2) / (n + 2)
    return total


@helper
def taylor_averages(
    taylor: Array, power: Array, std: float, scale: float, r: int, values: Array, hermite: Array
) -> float:
    """Fills in unit r, and returns its shift. Powers are cut at the length of `taylor`; `power` is scratch as long."""
    at_mean, size = taylor[0], len(taylor)
    taylor[0] = 0.0  # the constant would only cancel
    offset = _smoothed(taylor, 0, std * std)
    taylor[0] = -offset
    for n in range(size):
        power[n] = n == 0
    for p in range(len(values)):
        for n in range(size - 1, -1, -1):
            total = 0.0
            for i in range(n + 1):
                total += power[i] * taylor[n - i]
            power[n] = total
        terms, factorial, norm = hermite.shape[1] if p < len(hermite) else 0, 1.0, 1.0
        for k in range(max(values.shape[1], terms + 1)):
            average = _smoothed(power, k, std * std)
            if k < values.shape[1]:
                values[p, k, r] = average * factorial
            if 0 < k <= terms:
                hermite[p, k - 1, r] = average * norm
            if k + 1 < size:  # later averages are zero
                factorial, norm = factorial * (k + 1), norm * scale * math.sqrt(k + 1)
    return float(at_mean + offset)


def averages_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    """For the units of each group from `start` on."""
    if not is_due(sizes, tables):
        return
    _, _, mean, _, spread, _, shift, values, hermite = opened(sizes, tables)
    start, count, size = sizes[OWN_SIZE + 2], sizes[OWN_SIZE + 3], sizes[OWN_SIZE + 4]
    coefficients, taylor, power = (
        data[OWN_ARRAY],
        view(data[OWN_ARRAY + 1], (size,)),
        view(data[OWN_ARRAY + 2], (size,)),
    )
    for r in range(len(mean)):
        if r % sizes[WIDTH] >= start:
            for n in range(size):
                taylor[n] = coefficients[n] if n < count else 0.0
            recentre(taylor, count, mean[r])
            shift[r] = taylor_averages(taylor, power, spread[STD, r], spread[SCALE, r], r, values, hermite)
