"""The launches that look at the correlations: for stretches and close pairs, and for the length of the series.

Each limit on that length is one *try*. Its launches do nothing once an earlier try has chosen the length.
"""

import math

from cumulantnet._support.numba_executor import Array, Pointer
from cumulantnet._support.numba_lanes import view
from cumulantnet.runtime.backends.capture import doubles
from cumulantnet.runtime.gaussian.launches.workspace import (
    ACTIVE,
    FAINT,
    GROUPS,
    INVERSE_STD,
    OWN_ARRAY,
    OWN_SIZE,
    PAIRS,
    ROWS,
    SCALE,
    STRETCH,
    TERMS,
    WIDTH,
    helper,
    opened,
)
from cumulantnet.runtime.gaussian.loops import close_pairs, series_length, spreads


@helper
def is_due(sizes: Pointer, tables: Pointer) -> bool:
    """A try's sizes start with whether it is for layers with close pairs, and with the rows of its averages."""
    state = tables[1]
    if state[TERMS] or (state[PAIRS] > 0) != sizes[OWN_SIZE]:
        return False
    state[ROWS] = sizes[OWN_SIZE + 1]
    return True


def spreads_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    """The first launch. Numbers that are not finite make the run unusual."""
    unusual, state, mean, _, spread, pairs, _, _, _ = opened(sizes, tables)
    m, is_polynomial, is_adaptive = sizes[WIDTH], sizes[OWN_SIZE], sizes[OWN_SIZE + 1]
    given, entries, numbers = data[OWN_ARRAY], data[OWN_ARRAY + 1], doubles(tables[OWN_ARRAY + 2])
    cov, floor, close, largest, total = view(entries, (sizes[GROUPS], m, m)), numbers[0], numbers[1], numbers[2], 0.0
    for r in range(len(mean)):
        mean[r] = given[r]
        total += given[r]
    for i in range(cov.size):
        total += entries[i]
    unusual[0] = not math.isfinite(total)
    _, has_close, has_faint = spreads(cov, floor, close, largest, spread)
    for r in range(len(mean)):
        spread[INVERSE_STD, r] = 1 / (spread[SCALE, r] * spread[STRETCH, r])
        if is_polynomial:  # a finite series is exact at any scale
            spread[SCALE, r], spread[STRETCH, r] = spread[SCALE, r] * spread[STRETCH, r], 1.0
    state[TERMS], state[FAINT] = 0, has_faint
    inverse = spread[INVERSE_STD]
    state[PAIRS] = close_pairs(cov, inverse, sizes[ACTIVE], close, pairs) if has_close and is_adaptive else 0
    rho = opened(sizes, tables)[3]
    for i in range(len(rho)):
        rho[i] = entries[pairs[0, i] * m + pairs[1, i] % m] * inverse[pairs[0, i]] * inverse[pairs[1, i]]


def fixed_length_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    opened(sizes, tables)[1][TERMS] = sizes[OWN_SIZE]


def length_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    if not is_due(sizes, tables):
        return
    unusual, state, _, rho, spread, pairs, _, values, hermite = opened(sizes, tables)
    lengths, numbers = view(tables[OWN_ARRAY], (sizes[OWN_SIZE + 2],)), doubles(tables[OWN_ARRAY + 1])
    m = sizes[WIDTH]
    cov = view(data[OWN_ARRAY + 2], (sizes[GROUPS], m, m))
    least_terms, most_twins = sizes[OWN_SIZE + 3], sizes[OWN_SIZE + 4]
    inverse, variance = spread[INVERSE_STD], values[1, 0]
    unusual[0] = 1  # stays if an allocation fails, whose error no caller would see
    limits, alike = (numbers[0], numbers[1], numbers[2], numbers[3]), view(tables[OWN_ARRAY], (0,))
    terms = series_length(cov, inverse, hermite[0], variance, lengths, *limits, least_terms, alike)
    twins, shortest, most = 0, terms, lengths[-1]
    for i in range(state[PAIRS] if terms and most_twins else 0):
        own = shortest
        while _is_doubtful(hermite[0], variance, m, pairs[0, i], pairs[1, i], rho[i], own, numbers[4], numbers[5]):
            if own == most:
                twins += 1
                break
            own = min(2 * own, most)
        terms = max(terms, own)
    state[TERMS] = 0 if twins else terms
    unusual[0] = 0 < twins <= most_twins  # their differences are integrated in torch


@helper
def _is_doubtful(
    hermite: Array, variance: Array, m: int, r: int, s: int, rho: float, terms: int, negligible: float, tolerance: float
) -> bool:
    """As `twins.unresolved_twins`, for one pair at one length."""
    largest = 0.0
    for unit in range(r - r % m, r - r % m + m):
        largest = max(largest, variance[unit])
    left, right, at_one, sign = variance[r], variance[s], 0.0, math.copysign(1.0, rho)
    for j in range(terms):
        left, right = left - hermite[j, r] ** 2, right - hermite[j, s] ** 2
        at_one += hermite[j, r] * hermite[j, s] * (1.0 if j % 2 else sign)
    whole = math.sqrt(variance[r]) * math.sqrt(variance[s])
    rest = math.sqrt(max(left, 0.0)) * math.sqrt(max(right, 0.0))
    bound = (abs(rho) ** (terms + 1.0) * rest - negligible * largest) / tolerance
    return bool(bound > max(1 - abs(rho), 0.0) * whole and bound > whole - abs(at_one) - rest)
