"""The loops around the averages: correlations, lengths and ReLU pairs as in gaussian_series.py and gaussian_pairs.py.

`cov` has a matrix for each group, or one for all. Each limit on the length of the series is one *try*.
"""

import math
from typing import Any

import numpy as np
from numba import types

from cumulantnet._base.jit import compiled
from cumulantnet._support.gaussian_averages import RELU_TAIL
from cumulantnet._support.gaussian_pairs import LEAST_GAP, relu_bend_with
from cumulantnet._support.gaussian_series import (
    COLLINEAR,
    DIFFERENCE_TOLERANCE,
    LARGEST_CORRELATION,
    LINEAR_SHARE,
    MOST_TERMS,
    NEGLIGIBLE,
    SERIES_TOLERANCE,
    USUAL_TERMS,
)
from cumulantnet._support.numba_executor import Array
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
from cumulantnet.runtime.gaussian.launches.averages import helper

# The entries of `state`: the least limit whose try is due, or DONE; the greatest that failed; the longest series of
# any group; and the number of near-collinear pairs.
DUE, FAILED, TERMS, PAIRS, STATE_SIZE = range(5)
DONE = 2**30
_FAR = 1e150
_BLOCK = 256  # pairs whose scratch arrays stay in the cache


@compiled
def spreads(
    given: Array,
    cov: Array,
    floor: float,
    is_polynomial: int,
    fixed: int,
    first_try: int,
    first_try_of_pairs: int,
    state: Array,
    lengths: Array,
    least: Array,
    mean: Array,
    std: Array,
    scale: Array,
    inverse_std: Array,
    stretch: Array,
) -> bool:
    """The first loop, which fills in all arrays from `state` on. `fixed` is the length of the series, or 0."""
    groups, m, total, pairs, own_pairs = given.shape[0], given.shape[1], 0.0, 0, 0
    for g in range(groups):
        start, matrix = g * m, cov[g % len(cov)]
        lengths[g] = least[g] = fixed
        for r in range(m):
            mean[start + r], std[start + r] = given[g, r], math.sqrt(max(float(matrix[r, r]), 0.0))
            scale[start + r] = max(std[start + r], floor)
            stretch[start + r] = 1.0 if g < len(cov) else stretch[r]
            total += given[g, r]
        if g < len(cov):
            own_pairs, entries = _scan(matrix, scale[start : start + m], stretch[start : start + m])
            total += entries
        pairs += own_pairs
    for r in range(len(mean)):
        inverse_std[r] = 1 / (scale[r] * stretch[r])
        if is_polynomial:  # a finite series is exact at any scale
            scale[r], stretch[r] = scale[r] * stretch[r], 1.0
    state[DUE], state[FAILED], state[TERMS], state[PAIRS] = first_try_of_pairs if pairs else first_try, 0, fixed, pairs
    return not math.isfinite(total)


@helper
def _scan(cov: Array, scale: Array, stretch: Array) -> tuple[int, float]:
    """Fills in the stretches. Returns at least the number of near-collinear pairs, and the sum of the entries."""
    m, count, total = len(cov), 0, 0.0
    for r in range(m):
        row, near, far, nearby = cov[r], (COLLINEAR - 1e-9) * scale[r], LARGEST_CORRELATION * scale[r], 0
        for s in range(m):  # a count vectorises, a maximum does not
            nearby += abs(row[s]) > near * scale[s]
            total += row[s]
        nearby -= abs(row[r]) > near * scale[r]
        count, beyond = count + nearby, 0
        for s in range(m if nearby or row[r] < 0 else 0):
            beyond += abs(row[s]) > far * scale[s]
        for s in range(m if beyond else 0):
            if scale[s] >= scale[r] and abs(row[s]) > far * scale[s]:
                rho = abs(row[s]) / (scale[r] * scale[s])
                stretch[r] = max(stretch[r], math.sqrt(rho) if s == r else rho)
    return (count + 1) // 2, total


def _pair_sum_of_rows(
    cov: Array, g: int, units: Array, top: int, work: Array, row: int, exponent: Any, digits: int, closed: float
) -> Any:
    """The part of `_pair_sum` in the rows of four `units`, from `top` up. `exponent` has so many binary `digits`."""
    zero: Any = zero_lanes(cov, VECTOR_BYTES)
    rows, total = [units[max(top - k, 0)] * (top >= k) for k in FOUR], RunningSum(zero)
    for s, live in vectors(zero, rows[-1], rows[0]):
        past = [live if isinstance(live, int) else live + r - rows[-1] for r in rows]  # a whole vector needs no mask
        inverse, weight = (load(zero, work, (line, s), past[0]) for line in (0, row))
        rhos = [work[0, r] * inverse * load(zero, cov, (g, r, s), n) for r, n in zip(rows, past, strict=True)]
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
def _pair_sum(
    cov: Array, g: int, units: Array, work: Array, row: int, exponent: int, closed: float, enough: float
) -> float:
    """The sum of rho^(2 exponent) w_r w_s over the pairs of group g with |rho| up to `closed`, or `enough` of it.

    r runs over the rising `units`. work[0] holds the inverse deviations, and work[row] the weights w.
    """
    total, digits, modes = 0.0, 1, flush_subnormals()
    while exponent >> digits:
        digits += 1
    for top in range(len(units) - 1, -1, -4):
        total += pair_sum_of_rows(cov, g, units, top, work, row, exponent, digits, closed)
        if total > enough:
            break
    restore_subnormals(modes)
    return total


@compiled
def choose_lengths(
    cov: Array,
    std: Array,
    scale: Array,
    inverse_std: Array,
    variance: Array,
    hermite: Array,
    negligible: float,
    widest: float,
    least_terms: int,
    tolerance: float,
    is_relu: int,
    has_one_power: int,
    active: int,
    most: int,
    all_lengths: Array,
    state: Array,
    least: Array,
    lengths: Array,
) -> bool:
    """One try. `least` is the length that meets the bound, and `lengths` serves near-collinear pairs too."""
    m, low, high = cov.shape[1], 0, 0
    for length in all_lengths:
        low, high = low + (length <= state[FAILED]), high + (length <= most)
    tried, closed = all_lengths[low:high], COLLINEAR + 1e-6 if is_relu and has_one_power else _FAR  # above rounding
    # The inverse deviations, the first term, what it leaves, and what each of the lengths leaves.
    work, remainder = np.empty((3 + len(tried), m), cov.dtype), np.empty(m)
    units, bent = np.empty((2, m), np.intp)
    choice, longest, is_done = 0, 0, True
    for g in range(len(lengths)):
        matrix, start = g % len(cov), g * m
        own = variance[start : start + m]
        if not least[g]:
            size, norm, noise, rest, count = 1e-300, 0.0, 0.0, 0.0, 0
            for r in range(m):
                size = max(size, own[r])
            for r in range(m):
                linear = hermite[0, start + r] ** 2 / size
                remainder[r] = max(own[r] / size - linear, 0.0)
                work[0, r], work[1, r], work[2, r] = inverse_std[start + r], linear, remainder[r]
                units[r], norm, rest = r, norm + (own[r] / size) ** 2, rest + remainder[r]
                noise += (negligible * min(cov[matrix, r, r], widest) / size) ** 2
            for r in range(m):
                bent[count] = r
                count += 2 * remainder[r] * rest * m > LINEAR_SHARE * tolerance**2 * norm
            off_diagonal = 0.0
            for row in range(1, 3):
                rows = units if row == 1 else bent[:count]
                off_diagonal += (3 - 2 * row) * math.sqrt(_pair_sum(cov, matrix, rows, work, row, row, _FAR, _FAR))
            norm += 2 * max(off_diagonal, 0.0) ** 2

            # From the last group's length, up to the first that suffices or down to the last.
            known, summed, failing, sufficing = 0, 1, -1, len(tried)
            while sufficing - failing > 1:
                choice = min(max(choice, failing + 1), sufficing - 1)
                while known <= choice:
                    for j in range(summed, tried[known]):
                        coefficients = hermite[j, start : start + m]
                        for r in range(m):
                            remainder[r] = max(remainder[r] - coefficients[r] ** 2 / size, 0.0)
                    for r in range(m):
                        work[3 + known, r] = remainder[r]
                    known, summed = known + 1, tried[known]
                budget = (tolerance**2 * norm + (noise if tried[choice] >= least_terms else 0.0)) / 2
                if _pair_sum(cov, matrix, bent[:count], work, 3 + choice, tried[choice] + 1, closed, budget) > budget:
                    failing = choice
                else:
                    sufficing = choice
            least[g] = tried[sufficing] if sufficing < len(tried) else 0

        terms = lengths[g] if lengths[g] else least[g]
        while state[PAIRS] and not is_relu and 0 < terms <= most:
            doubtful = _count_doubtful(
                cov[matrix], std, scale, inverse_std, own, hermite, start, active, terms, remainder
            )
            if not doubtful:
                break
            if terms == MOST_TERMS or (terms >= USUAL_TERMS and doubtful <= m):
                return True
            terms = min(2 * terms, USUAL_TERMS if terms < USUAL_TERMS else MOST_TERMS)
        lengths[g], longest, is_done = terms, max(longest, terms), is_done and 0 < terms <= most
    state[DUE], state[FAILED], state[TERMS] = DONE if is_done else most + 1, most, longest
    return most == MOST_TERMS and not is_done


@helper
def _count_doubtful(
    cov: Array,
    std: Array,
    scale: Array,
    inverse_std: Array,
    variance: Array,
    hermite: Array,
    start: int,
    active: int,
    terms: int,
    rest: Array,
) -> int:
    """As `serve_differences`, for the group whose units begin at `start`. `rest` is scratch."""
    largest, count = 0.0, 0
    for r in range(len(cov)):
        largest, rest[r] = max(largest, variance[r]), variance[r]
    for j in range(terms):
        for r in range(active):
            rest[r] -= hermite[j, start + r] ** 2
    for r in range(active):
        rest[r] = math.sqrt(max(rest[r], 0.0)) if std[start + r] >= scale[start + r] else 0.0
        for s in range(r):
            rho = cov[r, s] * inverse_std[start + r] * inverse_std[start + s]
            if abs(rho) <= COLLINEAR or rest[r] * rest[s] <= NEGLIGIBLE * largest:
                continue
            whole, at_one, sign = math.sqrt(variance[r]) * math.sqrt(variance[s]), 0.0, math.copysign(1.0, rho)
            bound = (abs(rho) ** (terms + 1.0) * rest[r] * rest[s] - NEGLIGIBLE * largest) / DIFFERENCE_TOLERANCE
            if bound > max(1 - abs(rho), 0.0) * whole:
                for j in range(terms):
                    at_one += hermite[j, start + r] * hermite[j, start + s] * (1.0 if j % 2 else sign)
                count += bound > whole - abs(at_one) - rest[r] * rest[s]
    return count


@compiled
def has_unseen_kink(
    mean: Array, std: Array, scale: Array, variance: Array, kinks: Array, jump: float, m: int, active: int
) -> bool:
    """Whether a near-constant unit reaches a kink, where the slope changes by up to `jump`, and that may matter."""
    for start in range(0, len(mean), m):
        largest = miss = 0.0
        for r in range(start, start + m):
            largest = max(largest, variance[r])
            for k in range(len(kinks) if r < start + active and std[r] < scale[r] else 0):
                if abs(mean[r] - kinks[k]) < 3 * std[r]:
                    miss = max(miss, 3 * std[r] * jump)
        if miss > math.sqrt(SERIES_TOLERANCE * largest):
            return True
    return False


_relu_bend = compiled(relu_bend_with(math.exp, math.erfc))


@compiled
def correct_relus(
    cov: Array,
    mean: Array,
    std: Array,
    scale: Array,
    inverse_std: Array,
    bend: float,
    active: int,
    lengths: Array,
    state: Array,
    pairs: Array,
    rows: Array,
) -> bool:
    """Lists the near-collinear pairs, and fills in their `rows` as `Dressing.corrections`. Too many are unusual."""
    if not state[PAIRS]:
        return False
    m, count, work = cov.shape[1], 0, np.empty(12 * _BLOCK)
    for g in range(len(lengths)):
        first, start, matrix = count, g * m, cov[g % len(cov)]
        for r in range(start, start + active):
            row, limit = matrix[r - start], COLLINEAR / inverse_std[r]
            for s in range(start, r if std[r] >= scale[r] else start):
                if abs(row[s - start]) * inverse_std[s] > limit and std[s] >= scale[s]:
                    if count == pairs.shape[1]:
                        return True
                    pairs[0, count], pairs[1, count] = r, s
                    rows[0, count], count = row[s - start] * inverse_std[r] * inverse_std[s], count + 1
        for block in range(first, count, _BLOCK):
            size = min(_BLOCK, count - block)
            _relu_tails(mean, scale, inverse_std, bend, pairs, block, size, lengths[g], work, rows)
    state[PAIRS] = count
    return False


@helper
def _relu_tails(
    mean: Array,
    scale: Array,
    inverse_std: Array,
    bend: float,
    pairs: Array,
    start: int,
    size: int,
    terms: int,
    work: Array,
    rows: Array,
) -> None:
    """For `size` pairs from `start` on, whose correlations are in the first of the `rows`.

    Term j is wave[j - 2](t) wave[j - 2](s) rho^j / (j (j - 1)), and wave[n] has the slope sqrt(n + 1) wave[n + 1].
    """
    # One array with fixed offsets, since only then can LLVM tell the rows apart and vectorise the series.
    tail, by_t, by_s, by_rho, t, s = 0, _BLOCK, 2 * _BLOCK, 3 * _BLOCK, 4 * _BLOCK, 5 * _BLOCK
    own, power, left, right = 6 * _BLOCK, 7 * _BLOCK, 8 * _BLOCK, 9 * _BLOCK
    left_before, right_before = 10 * _BLOCK, 11 * _BLOCK
    for i in range(size):
        one, other, signed = pairs[0, start + i], pairs[1, start + i], rows[0, start + i]
        first = min(max(mean[one] / scale[one], -RELU_TAIL), RELU_TAIL)
        second = min(max(mean[other] / scale[other], -RELU_TAIL), RELU_TAIL)
        sign, gap = math.copysign(1.0, signed), max(1 - abs(signed), LEAST_GAP)
        low, high = min(first, sign * second), max(first, sign * second)
        whole, by_low, by_high, slope, at_low, at_high = _relu_bend(low, high, abs(signed), gap)
        if first > sign * second:
            by_low, by_high, at_low, at_high = by_high, by_low, at_high, at_low
        row = (whole, by_low, sign * by_high, sign * slope, first, second, signed, signed, at_low, at_high, 0.0, 0.0)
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
    for i in range(size):
        pair = start + i
        factor, rest = (
            bend * scale[pairs[0, pair]] * scale[pairs[1, pair]],
            work[tail + i] - work[own + i] * work[by_rho + i],
        )
        rows[0, pair] = factor * work[tail + i]
        for side in range(2):
            r, ratio, by_ratio = pairs[side, pair], work[t + side * _BLOCK + i], work[by_t + side * _BLOCK + i]
            rows[1 + side, pair] = factor * by_ratio / scale[r]
            rows[3 + side, pair] = factor * (rest - ratio * by_ratio) / (2 * scale[r] ** 2)
        rows[5, pair] = factor * work[by_rho + i] * inverse_std[pairs[0, pair]] * inverse_std[pairs[1, pair]] / 2
