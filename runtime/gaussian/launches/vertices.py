"""`gaussian_vertices` on a recorder. Where that would warn or integrate twins, these launches call the run unusual."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from cumulantnet._support.interface import VertexCounts
from cumulantnet._support.numba_executor import Array
from cumulantnet.runtime.backends.capture import Capturer
from cumulantnet.runtime.gaussian import relu_pairs, series
from cumulantnet.runtime.gaussian import vertices as ordinary
from cumulantnet.runtime.gaussian.launches import formulas, lengths, polynomials, quadrature, relu, windows
from cumulantnet.runtime.gaussian.launches.workspace import TERMS, Bench, Workspace
from cumulantnet.runtime.gaussian.relu import TAIL
from cumulantnet.runtime.gaussian.resolution import resolution
from cumulantnet.runtime.gaussian.twins import TWIN_TOLERANCE
from cumulantnet.runtime.networks.activations import ActivationFunction

# Each unit keeps room for the longest series. torch evaluates an activation faster, which soon makes up for its calls.
_MOST_UNITS, _MOST_UNITS_BY_QUADRATURE = 2048, 512
# Launches the averages of a try, given whether that is for close pairs and its number of rows.
Averager = Callable[[Sequence[int]], None]


def has_launches(function: ActivationFunction, units: int) -> bool:
    """For so many units in all groups."""
    if function.wrapped is not None or function.expression is not None or units > _MOST_UNITS:
        return False
    if function.coefficients is not None or ordinary.relu_slope(function) is not None:
        return True
    is_known = function.name in formulas.NAMES and units <= _MOST_UNITS_BY_QUADRATURE
    return is_known and resolution(function, torch.float64, torch.device("cpu")).is_complete


def recorded_vertices(
    run: Capturer, function: ActivationFunction, kept: int, counts: VertexCounts, mean: Array, cov: Array
) -> tuple[Array, ...]:
    """The fields of `Vertices`, for a function that `has_launches`. The correction is zero where there is none."""
    (groups, m), (powers, legs, series_powers) = mean.shape, counts
    is_tracked, is_polynomial = run.wants(mean) or run.wants(cov), function.coefficients is not None
    is_adaptive, spare = bool(series_powers) and not is_polynomial, 2 * is_tracked
    floor = ordinary.floor_of(torch.float64 if run.dtype == np.float64 else torch.float32, torch.float64, legs)
    room = ordinary.TERM_LIMITS[-1] if is_adaptive else ordinary._fixed_terms(function, series_powers)
    bench = _bench(
        run, mean.shape, kept, VertexCounts(max(powers, series_powers, 2), legs + spare, series_powers), room
    )

    limits = np.array([floor, series.CLOSE, series._LARGEST_CORRELATION])
    bench.launch(lengths.spreads_loop, [is_polynomial, is_adaptive], [mean, cov, limits], mixed=True)
    averagers = list(_averagers(bench, function, floor))
    if is_adaptive:
        _adapt(bench, function, averagers, cov, spare, floor)
    else:
        for average in averagers:
            average([False, room + spare])
        bench.launch(lengths.fixed_length_loop, [room])

    shift, values, inverse_std = run.empty(groups, m), run.empty(powers, legs + 1, groups, m), run.empty(groups, m)
    hermite = run.varying(bench.space.state[TERMS:], series_powers, groups, room, m)
    window, d_hermite = [powers, legs + 1, room], np.asarray(hermite.cotangent)
    bench.launch(windows.hand_out_loop, window, [shift, values, np.asarray(hermite), inverse_std], mixed=True)

    def adjoint(_: Any) -> None:
        bench.launch(windows.pull_back_loop, window, [*map(run.cotangent, (mean, cov, values)), d_hermite], mixed=True)

    run.remember(adjoint, (mean, cov), (values, hermite))
    is_corrected = is_adaptive and ordinary.relu_slope(function) is not None
    correction = _relu_correction(bench, function, floor, mean, cov) if is_corrected else run.empty(groups, m, m)
    return shift, values, hermite, inverse_std, correction


def _bench(run: Capturer, shape: Sequence[int], kept: int, counts: VertexCounts, terms: int) -> Bench:
    (groups, m), units = shape, math.prod(shape)
    room = units * (m - 1) // 2
    space = Workspace(
        run.unusual,
        state=run.work(4, dtype=np.intp),
        mean=run.work(units),
        rho=run.work(room),
        spread=run.work(4, units),
        pairs=run.work(2, room, dtype=np.intp),
        shift=run.work(units),
        values=run.work(counts.powers, counts.legs + 1, units),
        hermite=run.work(counts.series_powers, terms + 2, units),
    )
    return Bench(run, space, groups, m, m - kept)


def _formula(function: ActivationFunction) -> Array:
    return np.array([formulas.NAMES.index(function.name), *function.parameters, 0, 0], np.float64)


def _relu_numbers(function: ActivationFunction, floor: float) -> Array:
    return np.array([ordinary.relu_slope(function), floor, TAIL, relu_pairs._LEAST_GAP])


def _averagers(bench: Bench, function: ActivationFunction, floor: float) -> Iterator[Averager]:
    """The activation for all units, and then the identity for those that are kept."""
    if function.coefficients is not None:
        yield _polynomial(bench, function.coefficients, 0)
    elif ordinary.relu_slope(function) is not None:
        yield lambda attempt: bench.launch(relu.averages_loop, attempt, [_relu_numbers(function, floor)])
    else:
        yield quadrature.averager(bench, function, _formula(function), floor)
    if bench.active < bench.width:
        yield _polynomial(bench, (0.0, 1.0), bench.active)


def _polynomial(bench: Bench, coefficients: Sequence[float], start: int) -> Averager:
    size = (len(coefficients) - 1) * len(bench.space.values) + 1
    arrays = np.array(coefficients, np.float64), bench.run.work(size), bench.run.work(size)
    return lambda attempt: bench.launch(polynomials.averages_loop, [*attempt, start, len(coefficients), size], arrays)


def _adapt(
    bench: Bench, function: ActivationFunction, averagers: Sequence[Averager], cov: Array, spare: int, floor: float
) -> None:
    """The tries of `_adaptive_averages`: those for a layer without close pairs, and those for one with them."""
    is_relu, (series_powers, _, units) = ordinary.relu_slope(function) is not None, bench.space.hermite.shape
    for has_close in (False, True):
        allowance, limits = ordinary.tries(function, series_powers, has_close, units, bench.width)
        bounds = series.TOLERANCE, series.CLOSE + 1e-6 if allowance.closed else math.inf, *allowance[1:3]
        numbers = np.array([*bounds, series.NEGLIGIBLE, TWIN_TOLERANCE])
        for failed, most in zip((0, *limits), limits, strict=False):
            attempt, tried = [has_close, most + spare], series._lengths(failed, most)
            for average in averagers:
                average(attempt)
            sizes = *attempt, len(tried), allowance.least_terms, 0 if is_relu else units
            bench.launch(lengths.length_loop, sizes, [tried, numbers, cov], mixed=True)
    numbers = np.array([floor, series.TOLERANCE, 0 if is_relu else ordinary._variation(function)])
    bench.launch(formulas.faint_units_loop, [], [_formula(function), numbers])


def _relu_correction(bench: Bench, function: ActivationFunction, floor: float, mean: Array, cov: Array) -> Array:
    run, room = bench.run, bench.space.pairs.shape[1]
    slopes, scratch = run.work(6, room), [run.work(mean.size), run.work(4, room)]
    bench.launch(relu.pairs_loop, [], [_relu_numbers(function, floor), slopes, *scratch])
    correction = run.zeros(*cov.shape)
    bench.launch(windows.correction_loop, [], [correction, slopes], mixed=True)

    def adjoint(_: Any) -> None:
        cotangents = map(run.cotangent, (mean, cov, correction))
        bench.launch(windows.correction_adjoint_loop, [], [*cotangents, slopes], mixed=True)

    run.remember(adjoint, (mean, cov), (correction,))
    return correction
