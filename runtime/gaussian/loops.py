"""The compiled route. The modules that call these loops give the method, and do the same work without numba.

Machine code is not renewed when another file changes, so constants of other modules come as arguments.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from cumulantnet._base.jit import compiled
from cumulantnet._support.numba_lanes import (
    VECTOR_BYTES,
    flush_subnormals,
    lane_sum,
    load,
    restore_subnormals,
    zero_above,
    zero_lanes,
)
from cumulantnet._support.numba_tracing import RunningSum, inlined, vectors, when
from cumulantnet._support.numba_transposes import FOUR
from cumulantnet.runtime.gaussian.bivariate import relu_bend_with

Array = NDArray[np.float64]
Indices = NDArray[np.int64]

_TINY, _FAR = 1e-300, 1e150
_BLOCK = 256  # units or pairs whose scratch arrays stay in the cache


@compiled
def relu_averages(
    slope: float, mean: Array, std: Array, floor: float, tail_end: float, shift: Array, values: Array, hermite: Array
) -> None:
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
            t = min(max(mu / max(sigma, _TINY), -tail_end), tail_end)
            inside = abs(t) < tail_end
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


@compiled
def hermite_sums(weighted: Array, u: Array, most: int) -> Array:
    """sums[p, k, r] = sum over q of weighted[p, r, q] He_k(u[r, q]) / sqrt(k!)."""
    powers, units, nodes = weighted.shape
    sums = np.empty((powers, most + 1, units))
    before, last = np.empty(nodes), np.empty(nodes)
    for r in range(units):
        points = u[r]
        for q in range(nodes):
            before[q], last[q] = 0.0, 1.0
        for k in range(most + 1):
            for p in range(powers):
                row, total = weighted[p, r], 0.0
                for q in range(nodes):
                    total += row[q] * last[q]
                sums[p, k, r] = total
            first, second = 1 / math.sqrt(k + 1), math.sqrt(k / (k + 1))
            for q in range(nodes):
                before[q], last[q] = last[q], first * points[q] * last[q] - second * before[q]
    return sums


@compiled
def spreads(cov: Array, floor: float, close: float, largest: float, out: Array) -> tuple[bool, bool, bool]:
    """Fill the rows of `out` with std, scale and stretch. Is any unit stretched, close to another, or faint?"""
    groups, width, _ = cov.shape
    is_stretched = has_close = has_faint = False
    for g in range(groups):
        start = g * width
        own = out[1, start : start + width]
        for r in range(width):
            variance = float(cov[g, r, r])
            std = 0.0 if variance < 0 else math.sqrt(variance)
            out[0, start + r], own[r], out[2, start + r] = std, max(std, floor), 1.0
            has_faint |= 0 < std < floor
        for r in range(width):
            row, near, far, nearby = cov[g, r], close * own[r], largest * own[r], 0
            for s in range(width):  # a count vectorises, a maximum does not
                nearby += abs(row[s]) > near * own[s]
            is_close, beyond = nearby > (abs(row[r]) > near * own[r]), 0
            has_close |= is_close
            for s in range(width if is_close or row[r] < 0 else 0):
                beyond += abs(row[s]) > far * own[s]
            for s in range(width if beyond else 0):
                if own[s] >= own[r] and abs(row[s]) > far * own[s]:
                    rho = abs(row[s]) / (own[r] * own[s])
                    out[2, start + r] = max(out[2, start + r], math.sqrt(rho) if s == r else rho)
                    is_stretched = True
    return is_stretched, has_close, has_faint


@compiled
def close_pairs(cov: Array, inverse: Array, active: int, close: float, pairs: Indices) -> int:
    """Count the pairs, and note those that `pairs` has room for."""
    groups, width, _ = cov.shape
    count = 0
    for g in range(groups):
        own = inverse[g * width : (g + 1) * width]
        for r in range(active):
            row, limit = cov[g, r], close / own[r]
            for s in range(r):
                if abs(row[s]) * own[s] > limit:
                    if count < pairs.shape[1]:
                        pairs[0, count], pairs[1, count] = g * width + r, g * width + s
                    count += 1
    return count


def _pair_sum_of_rows(
    cov: Array, g: int, top: int, work: Array, row: int, exponent: Any, digits: int, closed: float
) -> Any:
    """The part of `_pair_sum` in four rows from `top` up. `exponent` has so many binary `digits`."""
    zero: Any = zero_lanes(cov, VECTOR_BYTES)
    rows, total = [max(top - k, 0) for k in FOUR], RunningSum(zero)
    for s, live in vectors(zero, top - 3, top):
        inverse, weight = (load(zero, work, (line, s), live + 3) for line in (0, row))
        rhos = [work[0, r] * inverse * load(zero, cov, (g, r, s), live + 3 - k) for k, r in enumerate(rows)]
        squares = [RunningSum(zero_above(rho * rho, closed * closed)) for rho in rhos]
        powers, bits = [RunningSum(work[row, r] * weight) for r in rows], RunningSum(exponent)
        for _ in range(digits):
            with when(bits % 2 == 1):
                for power, square in zip(powers, squares, strict=True):
                    power.set(power * square)
            for square in squares:
                square.set(square * square)
            bits.set(bits // 2)
        total += (powers[0] + powers[1]) + (powers[2] + powers[3])
    return lane_sum(total)


pair_sum_of_rows = inlined(_pair_sum_of_rows, types.float64)


@compiled
def _pair_sum(cov: Array, g: int, work: Array, row: int, exponent: int, closed: float, enough: float) -> float:
    """The sum of rho^(2 exponent) w_r w_s over the pairs of group g with |rho| up to `closed`, or `enough` of it.

    work[0] holds the inverse deviations, and work[row] the weights w.
    """
    total, digits, modes = 0.0, 1, flush_subnormals()
    while exponent >> digits:
        digits += 1
    for top in range(cov.shape[1] - 1, 0, -4):
        total += pair_sum_of_rows(cov, g, top, work, row, exponent, digits, closed)
        if total > enough:
            break
    restore_subnormals(modes)
    return total


@compiled
def series_length(
    cov: Array,
    inverse_std: Array,
    hermite: Array,
    variance: Array,
    lengths: Indices,
    tolerance: float,
    closed: float,
    negligible: float,
    widest: float,
    least_terms: int,
    own: Indices,
) -> int:
    """`own` may be empty, and `cov` may be one matrix for all groups."""
    width, is_apart = cov.shape[1], len(own) > 0
    # The inverse deviations, the first term, what it leaves, and what each of the lengths leaves.
    work, remainder = np.empty((3 + len(lengths), width), cov.dtype), np.empty(width)
    choice, longest, has_failed = 0, 0, False
    for g in range(len(variance) // width):
        if is_apart and own[g]:
            longest = max(longest, own[g])
            continue
        matrix, start, size, norm, noise = g % len(cov), g * width, _TINY, 0.0, 0.0
        diagonal = variance[start : start + width]
        for r in range(width):
            size = max(size, diagonal[r])
        for r in range(width):
            linear = hermite[0, start + r] ** 2 / size
            remainder[r] = max(diagonal[r] / size - linear, 0.0)
            work[0, r], work[1, r], work[2, r] = inverse_std[start + r], linear, remainder[r]
            norm += (diagonal[r] / size) ** 2
            noise += (negligible * min(cov[matrix, r, r], widest) / size) ** 2
        least = 0.0
        for row in range(1, 3):
            least += (3 - 2 * row) * math.sqrt(_pair_sum(cov, matrix, work, row, row, _FAR, _FAR))
        norm += 2 * max(least, 0.0) ** 2

        # From the last group's length, up to the first that suffices or down to the last.
        known, summed, failing, sufficing = 0, 1, -1 if is_apart else choice - 1, len(lengths)
        while sufficing - failing > 1:
            choice = min(max(choice, failing + 1), sufficing - 1)
            while known <= choice:
                for j in range(summed, lengths[known]):
                    coefficients = hermite[j, start : start + width]
                    for r in range(width):
                        remainder[r] = max(remainder[r] - coefficients[r] ** 2 / size, 0.0)
                for r in range(width):
                    work[3 + known, r] = remainder[r]
                known, summed = known + 1, lengths[known]
            terms = lengths[choice]
            budget = (tolerance**2 * norm + (noise if terms >= least_terms else 0.0)) / 2
            if _pair_sum(cov, matrix, work, 3 + choice, terms + 1, min(closed, _FAR), budget) > budget:
                failing = choice
            else:
                sufficing = choice
        if sufficing < len(lengths):
            choice, longest = sufficing, max(longest, lengths[sufficing])
            if is_apart:
                own[g] = lengths[sufficing]
        elif not is_apart:
            return 0
        else:
            has_failed = True
    return 0 if has_failed else longest


@compiled
def series_slopes(by_hermite: Array, hermite: Array, own: Indices, out: Array) -> None:
    """What `by_hermite` (powers, groups, terms, m) gives with one more leg and with two, in the rows of `out`."""
    powers, groups, _, width = by_hermite.shape
    for p in range(powers):
        for g in range(groups):
            units = slice(g * width, (g + 1) * width)
            one_leg, two_legs = out[0, g], out[1, g]
            for j in range(own[g]):
                first, second = math.sqrt(j + 2), math.sqrt((j + 2) * (j + 3))
                seeds, following, after = by_hermite[p, g, j], hermite[p, j + 1, units], hermite[p, j + 2, units]
                for r in range(width):
                    one_leg[r] += first * seeds[r] * following[r]
                    two_legs[r] += second * seeds[r] * after[r]


_relu_bend = compiled(relu_bend_with(math.exp, math.erfc))


@compiled
def relu_tails(ratio: Array, pairs: Indices, rho: Array, terms: int, least_gap: float, out: Array) -> None:
    """Fill the rows of `out` with the tail and its derivatives by the two ratios and by rho."""
    # One array with fixed offsets, since only then can LLVM tell the rows apart and vectorise the series.
    work = np.empty(12 * _BLOCK)
    tail, by_t, by_s, by_rho, t, s = 0, _BLOCK, 2 * _BLOCK, 3 * _BLOCK, 4 * _BLOCK, 5 * _BLOCK
    own, power, left, right, left_before, right_before = (
        6 * _BLOCK,
        7 * _BLOCK,
        8 * _BLOCK,
        9 * _BLOCK,
        10 * _BLOCK,
        11 * _BLOCK,
    )
    for start in range(0, len(rho), _BLOCK):
        size = min(_BLOCK, len(rho) - start)
        for i in range(size):
            first, second, signed = ratio[pairs[0, start + i]], ratio[pairs[1, start + i]], rho[start + i]
            sign, gap = math.copysign(1.0, signed), max(1 - abs(signed), least_gap)
            low, high = min(first, sign * second), max(first, sign * second)
            bend, by_low, by_high, slope, at_low, at_high = _relu_bend(low, high, abs(signed), gap)
            if first > sign * second:
                by_low, by_high, at_low, at_high = by_high, by_low, at_high, at_low
            row = (bend, by_low, sign * by_high, sign * slope, first, second, signed, signed, at_low, at_high, 0.0, 0.0)
            for k in range(12):
                work[k * _BLOCK + i] = row[k]
        for j in range(2, terms + 1):
            step, lag, share = 1 / math.sqrt(j - 1), math.sqrt((j - 2) / (j - 1)), 1 / j
            for i in range(size):
                at_t, at_s, lower = work[left + i], work[right + i], work[power + i]
                next_t = -step * work[t + i] * at_t - lag * work[left_before + i]
                next_s = -step * work[s + i] * at_s - lag * work[right_before + i]
                slope, higher = step * step * at_t * at_s * lower, lower * work[own + i]
                work[tail + i] -= share * slope * work[own + i]
                work[by_t + i] -= share * step * next_t * at_s * higher
                work[by_s + i] -= share * step * at_t * next_s * higher
                work[by_rho + i] -= slope
                work[left_before + i], work[right_before + i] = at_t, at_s
                work[left + i], work[right + i], work[power + i] = next_t, next_s, higher
        for k in range(4):
            for i in range(size):
                out[k, start + i] = work[k * _BLOCK + i]
