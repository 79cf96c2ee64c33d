"""The launches that look at the correlations: for stretches and close pairs, and for the length of the series.

Each limit on that length is one *try*. Its launches do nothing once an earlier try has chosen the length.
"""

import math

from cumulantnet._support.numba_lanes import view
from cumulantnet._support.numba_machine import Array, Pointer
from cumulantnet.runtime.vertices.launches.workspace import (
    FAINT,
    INVERSE_STD,
    OWN_ARRAY,
    OWN_SIZE,
    PAIRS,
    ROWS,
    SCALE,
    STRETCH,
    TERMS,
    helper,
    opened,
)
from cumulantnet.runtime.vertices.loops import close_pairs, series_length, spreads


@helper
def is_due(sizes: Pointer, tables: Pointer) -> bool:
    """A try's sizes start with whether it is for layers with close pairs, and with the rows of its averages."""
    state = tables[1]
    if state[TERMS] or (state[PAIRS] > 0) != sizes[OWN_SIZE]:
        return False
    state[ROWS] = sizes[OWN_SIZE + 1]
    return True


def spreads_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    _, state, mean, cov, spread, pairs, _, _, _ = opened(sizes, tables)
    is_polynomial, is_adaptive, numbers = sizes[OWN_SIZE], sizes[OWN_SIZE + 1], data[OWN_ARRAY]
    floor, close, largest = numbers[0], numbers[1], numbers[2]
    _, has_close, has_faint = spreads(cov, floor, close, largest, spread)
    for r in range(len(mean)):
        spread[INVERSE_STD, r] = 1 / (spread[SCALE, r] * spread[STRETCH, r])
        if is_polynomial:  # a finite series is exact at any scale
            spread[SCALE, r], spread[STRETCH, r] = spread[SCALE, r] * spread[STRETCH, r], 1.0
    state[TERMS], state[FAINT] = 0, has_faint
    state[PAIRS] = close_pairs(cov, spread[INVERSE_STD], sizes[6], close, pairs) if has_close and is_adaptive else 0


def fixed_length_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    opened(sizes, tables)[1][TERMS] = sizes[OWN_SIZE]


def length_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    if not is_due(sizes, tables):
        return
    unusual, state, _, cov, spread, pairs, _, values, hermite = opened(sizes, tables)
    lengths, numbers = view(tables[OWN_ARRAY], (sizes[OWN_SIZE + 2],)), data[OWN_ARRAY + 1]
    least_terms, most_twins = sizes[OWN_SIZE + 3], sizes[OWN_SIZE + 4]
    inverse, variance = spread[INVERSE_STD], values[1, 0]
    unusual[0] = 1  # stays if an allocation fails, whose error no caller would see
    terms = series_length(
        cov, inverse, hermite[0], variance, lengths, numbers[0], numbers[1], numbers[2], numbers[3], least_terms
    )
    twins, shortest, most = 0, terms, lengths[-1]
    for i in range(state[PAIRS] if terms and most_twins else 0):
        own = shortest
        while _is_doubtful(cov, inverse, hermite[0], variance, pairs[0, i], pairs[1, i], own, numbers[4], numbers[5]):
            if own == most:
                twins += 1
                break
            own = min(2 * own, most)
        terms = max(terms, own)
    state[TERMS] = 0 if twins else terms
    unusual[0] = 0 < twins <= most_twins  # their differences are integrated in torch


@helper
def _is_doubtful(
    cov: Array,
    inverse: Array,
    hermite: Array,
    variance: Array,
    r: int,
    s: int,
    terms: int,
    negligible: float,
    tolerance: float,
) -> bool:
    """As `twins.unresolved_twins`, for one pair at one length."""
    m = cov.shape[1]
    rho, largest = cov[r // m, r % m, s % m] * inverse[r] * inverse[s], 0.0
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
