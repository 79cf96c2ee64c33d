"""The launch of any other named activation: the three rules of `vertices/quadrature.py`, unit by unit."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from cumulantnet._support.numba_executor import Array, Pointer
from cumulantnet._support.numba_lanes import view
from cumulantnet.runtime.gaussian import panels
from cumulantnet.runtime.gaussian.averages import REACH
from cumulantnet.runtime.gaussian.launches.formulas import value_at
from cumulantnet.runtime.gaussian.launches.lengths import is_due
from cumulantnet.runtime.gaussian.launches.polynomials import recentre, taylor_averages
from cumulantnet.runtime.gaussian.launches.workspace import OWN_ARRAY, OWN_SIZE, SCALE, STD, Bench, helper, opened
from cumulantnet.runtime.gaussian.quadrature import LOCAL_FITS, WIDEST_SHARED, even_grid_size
from cumulantnet.runtime.gaussian.resolution import chebyshev_fit, resolution
from cumulantnet.runtime.networks.activations import ActivationFunction

_LOCAL, _TRAPEZOID, _PANELS = range(3)


def averager(
    bench: Bench, function: ActivationFunction, formula: Array, floor: float
) -> Callable[[Sequence[int]], None]:
    """What launches the averages of one try."""
    place = torch.float64, torch.device("cpu")
    known, (degree, *shares) = resolution(function, *place), LOCAL_FITS[torch.float64]
    numbers = np.array([floor, REACH, known.length, WIDEST_SHARED, *shares])
    nodes, fit, monomials = (part.numpy() for part in chebyshev_fit(degree, *place))
    legendre = np.stack([part.numpy() for part in panels.legendre_rule(*place)[:2]])
    pieces, breaks, local = known.pieces.numpy(), known.breaks.numpy(), np.vstack([nodes, fit, monomials])

    def average(attempt: Sequence[int]) -> None:
        most = max(bench.space.values.shape[1] - 1, attempt[1])
        even = panels.even_ends(most, known.breaks).numpy()
        room = max(panels.NODES * (len(even) + len(breaks)), even_grid_size(WIDEST_SHARED, most))
        sizes = *attempt, len(pieces), len(breaks), len(even), degree + 1, panels.NODES, room
        bench.launch(_averages_loop, sizes, [formula, numbers, pieces, breaks, even, local, legendre])

    return average


def _averages_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    if not is_due(sizes, tables):
        return
    unusual, _, mean, _, spread, _, shift, values, hermite = opened(sizes, tables)
    formula, numbers = data[OWN_ARRAY], data[OWN_ARRAY + 1]
    pieces, breaks = (
        view(data[OWN_ARRAY + 2], (sizes[OWN_SIZE + 2],)),
        view(data[OWN_ARRAY + 3], (sizes[OWN_SIZE + 3],)),
    )
    even, size, room = view(data[OWN_ARRAY + 4], (sizes[OWN_SIZE + 4],)), sizes[OWN_SIZE + 5], sizes[OWN_SIZE + 7]
    local, legendre = (
        view(data[OWN_ARRAY + 5], (2 * size + 1, size)),
        view(data[OWN_ARRAY + 6], (2, sizes[OWN_SIZE + 6])),
    )
    most, reach, length = max(values.shape[1] - 1, hermite.shape[1]), numbers[1], numbers[2]
    unusual[0] = 1  # stays if an allocation fails, whose error no caller would see
    work, fitted, table = np.empty((4, room)), np.empty((2, size)), np.empty((most + 1, room))
    u, weights, widest = work[0], work[1], 0.0
    for r in range(len(mean)):
        std = spread[STD, r]
        rule, centre, half = _choice(mean[r], std, pieces, numbers)
        if rule == _LOCAL:
            _local_fit(formula, mean[r], centre, half, local, fitted[0], fitted[1])
            shift[r] = taylor_averages(fitted[0], fitted[1], std, spread[SCALE, r], r, values, hermite)
        elif rule == _PANELS:
            count = _panel_rule(mean[r], std, even, breaks, legendre, u, weights)
            _tabulate(u, count, table)
            shift[r] = _project(formula, mean[r], std, work, count, table, r, values, hermite)
        else:
            widest = max(widest, std)
    if widest:
        wave_number = 20 * widest / length + math.sqrt(most) + 7
        count, total = min(16 * math.ceil(wave_number * reach / math.pi / 16), room), 0.0
        for q in range(count):
            u[q] = reach * (2 * q / (count - 1) - 1)
            weights[q] = math.exp(-0.5 * u[q] * u[q])
            total += weights[q]
        for q in range(count):
            weights[q] /= total
        _tabulate(u, count, table)
        for r in range(len(mean)):
            if _choice(mean[r], spread[STD, r], pieces, numbers)[0] == _TRAPEZOID:
                shift[r] = _project(formula, mean[r], spread[STD, r], work, count, table, r, values, hermite)
    unusual[0] = 0


@helper
def _choice(mean: float, std: float, pieces: Array, numbers: Pointer) -> tuple[int, float, float]:
    """The unit's rule, and the centre and half width of a local fit."""
    floor, reach, length, widest = numbers[0], numbers[1], numbers[2], numbers[3]
    of_length, of_mean, rounding, above = numbers[4], numbers[5], numbers[6], 1
    while pieces[above] < mean:
        above += 1
    low, high = pieces[above - 1], pieces[above]
    half = min(max(of_mean * abs(mean), of_length * length), (high - low) / 2)
    is_smooth = reach * std <= min(mean - low, high - mean)
    is_narrow = std < floor or std < rounding * abs(mean) or (is_smooth and reach * std <= half)
    rule = _LOCAL if is_narrow else _TRAPEZOID if is_smooth and std <= widest * length else _PANELS
    return rule, min(max(mean, low + half), high - half), half


@helper
def _local_fit(
    formula: Pointer, mean: float, centre: float, half: float, local: Array, taylor: Array, spare: Array
) -> None:
    """`local` holds the nodes, and then the two matrices of `chebyshev_fit`."""
    size, at_mean = len(taylor), value_at(formula, mean)
    for q in range(size):
        taylor[q] = value_at(formula, centre + half * local[0, q]) - at_mean
    for start in range(1, len(local), size):
        for q in range(size):
            spare[q] = taylor[q]
        for n in range(size):
            total = 0.0
            for q in range(size):
                total += local[start + n, q] * spare[q]
            taylor[n] = total
    recentre(taylor, size, (mean - centre) / half)
    taylor[0], power = at_mean, 1.0
    for n in range(1, size):
        power *= half
        taylor[n] /= power


@helper
def _panel_rule(mean: float, std: float, even: Array, breaks: Array, legendre: Array, u: Array, weights: Array) -> int:
    """Fills in the nodes and weights, and returns their number."""
    start, next_even, next_break, count = even[0], 1, 0, 0
    while next_even < len(even):
        end = (breaks[next_break] - mean) / std if next_break < len(breaks) else math.inf
        if end < even[next_even]:
            next_break += 1
        else:
            end, next_even = even[next_even], next_even + 1
        if end > start:
            for q in range(legendre.shape[1]):
                node = start + (end - start) * legendre[0, q]
                u[count] = node
                weights[count] = (end - start) * legendre[1, q] * math.exp(-0.5 * node * node) / math.sqrt(2 * math.pi)
                count += 1
            start = end
    return count


@helper
def _tabulate(u: Array, count: int, table: Array) -> None:
    """table[k, q] = He_k(u[q]) / sqrt(k!)."""
    for q in range(count):
        table[0, q] = 1.0
    for k in range(len(table) - 1):
        first, second = 1 / math.sqrt(k + 1), math.sqrt(k / (k + 1))
        new, last, before = table[k + 1], table[k], table[max(k - 1, 0)]
        for q in range(count):
            new[q] = first * u[q] * last[q] - second * before[q]


@helper
def _project(
    formula: Pointer,
    mean: float,
    std: float,
    work: Array,
    count: int,
    table: Array,
    r: int,
    values: Array,
    hermite: Array,
) -> float:
    """Fills in unit r, and returns its shift. The rows of `work` are the nodes, their weights, and scratch."""
    u, weights, heights, weighted, shift = work[0], work[1], work[2], work[3], 0.0
    for q in range(count):
        heights[q], weighted[q] = value_at(formula, mean + std * u[q]), weights[q]
        shift += weights[q] * heights[q]
    for p in range(len(values)):
        for q in range(count):
            weighted[q] *= heights[q] - shift
        terms, norm = hermite.shape[1] if p < len(hermite) else 0, 1.0
        for k in range(max(values.shape[1], terms + 1)):
            total = 0.0
            for q in range(count):
                total += weighted[q] * table[k, q]
            if k < values.shape[1]:
                values[p, k, r], norm = total * norm, norm * math.sqrt(k + 1) / std
            if 0 < k <= terms:
                hermite[p, k - 1, r] = total
    return shift
