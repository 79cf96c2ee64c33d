"""The loops that give `Averages`, by the methods of gaussian_averages.py and gaussian_quadrature.py.

Each fills `shift`, `values` and the first `terms` rows of `hermite`, for units with `mean`, `std` and `scale`.
"""

import functools
import math
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types

from cumulantnet._base import named_activations
from cumulantnet._base.jit import Function, compiled
from cumulantnet._support.gaussian_averages import RELU_TAIL
from cumulantnet._support.gaussian_quadrature import LOCAL_OF_LENGTH, LOCAL_OF_MEAN, ONE_NUMBER, REACH, WIDEST_TRAPEZOID
from cumulantnet._support.numba_cache import c_function
from cumulantnet._support.numba_executor import JIT_OPTIONS, Array
from cumulantnet._support.numba_lanes import intrinsic

_BLOCK = 256  # units whose scratch arrays stay in the cache


def helper(function: Function) -> Function:
    """It is compiled into the loops that call it, and cached with them."""
    njit: Any = numba.njit
    return cast(Function, njit(no_cpython_wrapper=True, **JIT_OPTIONS)(function))


@compiled
def relu(
    slope: float, mean: Array, std: Array, scale: Array, terms: int, shift: Array, values: Array, hermite: Array
) -> bool:
    powers, legs = values.shape[0], values.shape[1] - 1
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
            t = min(max(mu / max(sigma, 1e-300), -RELU_TAIL), RELU_TAIL)
            inside = abs(t) < RELU_TAIL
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
                corner[n, r], std_power[n, r] = -c * corner[n - 1, r], scale[start + r] * std_power[n - 1, r]
            waves[0, r] = density if sigma >= scale[start + r] else 0.0
            waves[1, r] = -t * waves[0, r]
            inverse_power[0, r] = 1.0
            for n in range(legs):
                inverse_power[n + 1, r] = inverse_power[n, r] / scale[start + r]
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
    return False


@helper
def _recentre(coefficients: Array, count: int, point: float) -> None:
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
def _taylor_averages(
    taylor: Array, power: Array, std: float, scale: float, r: int, terms: int, values: Array, hermite: Array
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
        own, factorial, norm = terms if p < len(hermite) else 0, 1.0, 1.0
        for k in range(max(values.shape[1], own + 1)):
            average = _smoothed(power, k, std * std)
            if k < values.shape[1]:
                values[p, k, r] = average * factorial
            if 0 < k <= own:
                hermite[p, k - 1, r] = average * norm
            if k + 1 < size:  # later averages are zero
                factorial, norm = factorial * (k + 1), norm * scale * math.sqrt(k + 1)
    return float(at_mean + offset)


@compiled
def polynomial(
    coefficients: Array,
    width: int,
    start: int,
    stop: int,
    mean: Array,
    std: Array,
    scale: Array,
    terms: int,
    shift: Array,
    values: Array,
    hermite: Array,
) -> bool:
    """For the units of each group from `start` to `stop`."""
    count = len(coefficients)
    work = np.empty((2, (count - 1) * len(values) + 1))
    taylor, power = work[0], work[1]
    for first in range(0, len(mean), width):
        for r in range(first + start, first + stop):
            for n in range(len(taylor)):
                taylor[n] = coefficients[n] if n < count else 0.0
            _recentre(taylor, count, mean[r])
            shift[r] = _taylor_averages(taylor, power, std[r], scale[r], r, terms, values, hermite)
    return False


@helper
def _where(test: bool, then: float, otherwise: float) -> float:
    return then if test else otherwise


_FORMULA = """
def values_of_{name}(points, count, parameters):
    for q in range(count):
        z = points[q]
        points[q] = {formula}
"""


@functools.cache
def _compiled_formula(name: str) -> Any:
    row = named_activations.NAMED_ACTIVATIONS[name]
    words = {"maximum": "max", "minimum": "min", "where": "where"}
    words |= {parameter: f"parameters[{place}]" for place, parameter in enumerate(row.defaults)}
    text = named_activations.spelled(row.formula, lambda word: words.get(word, f"math.{word}"))
    scope = {"__name__": __name__, "math": math, "where": _where}
    exec(compile(_FORMULA.format(name=name, formula=text), __file__, "exec"), scope)
    pointer = types.CPointer(types.float64)
    return c_function(cast(Any, scope[f"values_of_{name}"]), types.void(pointer, types.intp, pointer), JIT_OPTIONS)


def formula(name: str) -> int:
    """The address of a function that applies a row of the table in place. So one `quadrature` serves every row."""
    return int(_compiled_formula(name).address)


def _call_formula(_: Any, address: Any, points: Any, count: Any, parameters: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        z, given = (
            context.make_array(kind)(context, builder, values[k]).data for k, kind in ((1, points), (3, parameters))
        )
        kind = ir.FunctionType(ir.VoidType(), [z.type, values[2].type, given.type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [z, values[2], given])
        return context.get_dummy_value()

    return types.none(types.intp, points, types.intp, parameters), lower


apply_formula = intrinsic(_call_formula)


@compiled
def quadrature(
    phi: int,
    parameters: Array,
    pieces: Array,
    breaks: Array,
    length: float,
    trusted: float,
    even: Array,
    local: Array,
    legendre: Array,
    room: int,
    width: int,
    active: int,
    mean: Array,
    std: Array,
    scale: Array,
    terms: int,
    shift: Array,
    values: Array,
    hermite: Array,
) -> bool:
    """For the first `active` units of each group. `phi` is from `formula`, and no rule has more nodes than `room`."""
    most, size = max(values.shape[1] - 1, terms), local.shape[1]
    work, fitted, table = np.empty((4, room)), np.empty((2, size)), np.empty((most + 1, room))
    u, weights, widest, even_units, evens = work[0], work[1], 0.0, np.empty(len(mean), np.intp), 0
    for r in range(len(mean)):
        if r % width >= active:
            continue
        if abs(mean[r]) + REACH * std[r] > trusted:
            return True
        above = 1
        while pieces[above] < mean[r]:
            above += 1
        low, high = pieces[above - 1], pieces[above]
        half = min(max(LOCAL_OF_MEAN * abs(mean[r]), LOCAL_OF_LENGTH * length), (high - low) / 2)
        is_smooth = REACH * std[r] <= min(mean[r] - low, high - mean[r])
        if std[r] < scale[r] or std[r] < ONE_NUMBER * abs(mean[r]) or (is_smooth and REACH * std[r] <= half):
            centre = min(max(mean[r], low + half), high - half)
            _local_fit(phi, parameters, mean[r], centre, half, local, fitted[0], fitted[1])
            shift[r] = _taylor_averages(fitted[0], fitted[1], std[r], scale[r], r, terms, values, hermite)
        elif is_smooth and std[r] <= WIDEST_TRAPEZOID * length:
            even_units[evens], evens, widest = r, evens + 1, max(widest, std[r])
        else:
            count = _panel_rule(mean[r], std[r], even, breaks, legendre, u, weights)
            _tabulate(u, count, table)
            shift[r] = _project(phi, parameters, mean[r], std[r], work, count, table, r, terms, values, hermite)
    if evens:
        wave_number = 20 * widest / length + math.sqrt(most) + 7
        count, total = min(16 * math.ceil(wave_number * REACH / math.pi / 16), room), 0.0
        for q in range(count):
            u[q] = REACH * (2 * q / (count - 1) - 1)
            weights[q] = math.exp(-0.5 * u[q] * u[q])
            total += weights[q]
        for q in range(count):
            weights[q] /= total
        _tabulate(u, count, table)
        for i in range(evens):
            r = even_units[i]
            shift[r] = _project(phi, parameters, mean[r], std[r], work, count, table, r, terms, values, hermite)
    return False


@helper
def _local_fit(
    phi: int, parameters: Array, mean: float, centre: float, half: float, local: Array, taylor: Array, spare: Array
) -> None:
    """`local` holds the nodes, and then the two matrices of `chebyshev_fit`."""
    size, spare[0] = len(taylor), mean
    for q in range(size):
        taylor[q] = centre + half * local[0, q]
    apply_formula(phi, spare, 1, parameters)
    apply_formula(phi, taylor, size, parameters)
    at_mean = spare[0]
    for q in range(size):
        taylor[q] -= at_mean
    for start in range(1, len(local), size):
        for q in range(size):
            spare[q] = taylor[q]
        for n in range(size):
            total = 0.0
            for q in range(size):
                total += local[start + n, q] * spare[q]
            taylor[n] = total
    _recentre(taylor, size, (mean - centre) / half)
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
    phi: int,
    parameters: Array,
    mean: float,
    std: float,
    work: Array,
    count: int,
    table: Array,
    r: int,
    terms: int,
    values: Array,
    hermite: Array,
) -> float:
    """Fills in unit r, and returns its shift. The rows of `work` are the nodes, their weights, and scratch."""
    u, weights, heights, weighted, shift = work[0], work[1], work[2], work[3], 0.0
    for q in range(count):
        heights[q], weighted[q] = mean + std * u[q], weights[q]
    apply_formula(phi, heights, count, parameters)
    for q in range(count):
        shift += weights[q] * heights[q]
    for p in range(len(values)):
        for q in range(count):
            weighted[q] *= heights[q] - shift
        own, norm = terms if p < len(hermite) else 0, 1.0
        for k in range(max(values.shape[1], own + 1)):
            total = 0.0
            for q in range(count):
                total += weighted[q] * table[k, q]
            if k < values.shape[1]:
                values[p, k, r], norm = total * norm, norm * math.sqrt(k + 1) / std
            if 0 < k <= own:
                hermite[p, k - 1, r] = total
    return shift
