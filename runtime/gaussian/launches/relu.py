"""The launches of ReLU and LeakyReLU."""

from cumulantnet._support.numba_executor import Pointer
from cumulantnet._support.numba_lanes import view
from cumulantnet.runtime.gaussian.launches.lengths import is_due
from cumulantnet.runtime.gaussian.launches.workspace import (
    INVERSE_STD,
    OWN_ARRAY,
    PAIRS,
    SCALE,
    STD,
    TERMS,
    opened,
)
from cumulantnet.runtime.gaussian.loops import relu_averages, relu_tails


def averages_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    if is_due(sizes, tables):
        unusual, _, mean, _, spread, _, shift, values, hermite = opened(sizes, tables)
        numbers = data[OWN_ARRAY]
        slope, floor, tail_end = numbers[0], numbers[1], numbers[2]
        unusual[0] = 1  # stays if an allocation fails, whose error no caller would see
        relu_averages(slope, mean, spread[STD], floor, tail_end, shift, values, hermite)
        unusual[0] = 0


def pairs_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    """As `relu_pairs._evaluate`. The rows are the correction, and its slopes by two means, two variances, an entry."""
    unusual, state, mean, rho, spread, pairs, _, _, _ = opened(sizes, tables)
    count, numbers = state[PAIRS], data[OWN_ARRAY]
    if not count:
        return
    bend, tail_end, least_gap = (1 - numbers[0]) ** 2, numbers[2], numbers[3]
    slopes, ratio = view(data[OWN_ARRAY + 1], (6, pairs.shape[1])), view(data[OWN_ARRAY + 2], mean.shape)
    tails, scale, inverse = view(data[OWN_ARRAY + 3], (4, count)), spread[SCALE], spread[INVERSE_STD]
    for r in range(len(mean)):
        ratio[r] = min(max(mean[r] / scale[r], -tail_end), tail_end)
    unusual[0] = 1
    relu_tails(ratio, pairs, rho, state[TERMS], least_gap, tails)
    unusual[0] = 0
    for i in range(count):
        size = bend * scale[pairs[0, i]] * scale[pairs[1, i]]
        slopes[0, i] = size * tails[0, i]
        for side in range(2):
            r, by_ratio = pairs[side, i], tails[1 + side, i]
            slopes[1 + side, i] = size * by_ratio / scale[r]
            slopes[3 + side, i] = (
                size * (tails[0, i] - rho[i] * tails[3, i] - ratio[r] * by_ratio) / (2 * scale[r] ** 2)
            )
        slopes[5, i] = size * tails[3, i] * inverse[pairs[0, i]] * inverse[pairs[1, i]] / 2
