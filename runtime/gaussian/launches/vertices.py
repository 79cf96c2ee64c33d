"""The steps of `gaussian_vertices.dress` as compiled loops: run at once, or captured as launches.

A loop returns True where the work is *unusual*: a number that is not finite, a pair to integrate, a unit to survey.
The array route then does all of it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from cumulantnet._base.named_activations import NAMED_ACTIVATIONS
from cumulantnet._support.gaussian_averages import Averages, on_host
from cumulantnet._support.gaussian_quadrature import (
    LOCAL_DEGREE,
    PANEL_NODES,
    REACH,
    WIDEST_TRAPEZOID,
    chebyshev_fit,
    even_ends,
    legendre_rule,
    trapezoid_size,
)
from cumulantnet._support.gaussian_series import LENGTHS, MOST_TERMS
from cumulantnet._support.gaussian_vertices import Dressing, Request
from cumulantnet._support.numba_executor import Array
from cumulantnet._support.numba_lanes import view
from cumulantnet._support.torch_vertices import dress_tensors
from cumulantnet.runtime.backends.capture import Capturer, doubles
from cumulantnet.runtime.gaussian.launches import averages, layout, series
from cumulantnet.runtime.gaussian.launches.series import DUE, PAIRS, TERMS
from cumulantnet.runtime.gaussian.requests import integrand_of, request_for
from cumulantnet.runtime.networks.activations import ActivationFunction

Loop = Callable[..., bool]
# torch evaluates a smooth activation in vector registers, which for more units makes up for the cost of its calls.
_MOST_SMOOTH_UNITS = 512
_MOST_CAPTURED_PAIRS = 2**21
_LENGTHS, _LOCAL_FIT = np.array(LENGTHS, np.intp), np.vstack(chebyshev_fit(LOCAL_DEGREE))


def has_launches(function: ActivationFunction, units: int) -> bool:
    """Whether a loop gives the averages of so many units in all groups."""
    if function.coefficients is not None or function.slope is not None:
        return True
    if function.name not in NAMED_ACTIVATIONS or not integrand_of(function).resolution.trusted:
        return False
    return units <= _MOST_SMOOTH_UNITS or any(abs(kink) < REACH for kink in function.kinks)


class _Launched(Dressing):
    """Its arrays are the loops' workspace. Under capture each has the most rows that it can need."""

    run: Capturer | None
    state: Array

    def work(self, *shape: int, dtype: Any = np.float64) -> Array:
        return np.empty(shape, dtype) if self.run is None else self.run.work(*shape, dtype=dtype)

    def launch(self, loop: Loop, *arguments: Any, most: int = series.DONE) -> None:
        """A loop of the try with the limit `most` runs only if that try is due."""
        if self.run is not None:
            _capture(self.run, loop, self.state, most, arguments)
        elif loop(*arguments):
            raise _UnusualError

    def allocate(self, terms: int) -> None:
        (powers, legs, series_powers, rows), units = self.request.extent(terms), len(self.mean)
        shapes = (units,), (powers, legs + 1, units), (series_powers, rows, units)
        self.found = Averages(*(self.work(*shape) for shape in shapes))

    def fill(self, outputs: Sequence[Array]) -> None:
        shift, values, hermite, inverse_std = outputs
        given, made = (*self.found, self.inverse_std, self.stretch), (shift, values, _by_power(hermite), inverse_std)
        self.launch(layout.hand_out, self.state, self.lengths, *given, *made)

    def add_cotangents(self, by_values: Array, by_hermite: Array, by_mean: Array, by_variance: Array) -> None:
        """`by_variance` is (g, m), or (g, m, m) with the variances on its diagonal."""
        given, step = (*self.found[1:], self.scale, self.stretch), self.shape[1] + 1 if by_variance.ndim == 3 else 1
        cotangents = by_values, _by_power(by_hermite), by_mean, by_variance.reshape(self.shape[0], -1)
        self.launch(layout.pull_back, self.state, self.lengths, *given, *cotangents, step, int(self.run is not None))

    def hand_out(self, dtype: Any) -> tuple[Array, ...]:
        outputs = tuple(np.empty(shape, dtype) for shape in self.shapes(self.state[TERMS]))
        self.fill(outputs)
        return outputs

    def pull_back(self, by_values: Array, by_hermite: Array) -> tuple[Array, Array]:
        by_mean, by_variance = np.zeros((2, *self.shape), by_values.dtype)
        self.add_cotangents(np.ascontiguousarray(by_values), np.ascontiguousarray(by_hermite), by_mean, by_variance)
        return by_mean, by_variance

    def shapes(self, terms: int) -> list[tuple[int, ...]]:
        (groups, m), (_, powers, legs, series_powers, *_) = self.shape, self.request
        return [(groups, m), (powers, legs + 1, groups, m), (series_powers, groups, terms, m), (groups, m)]


class _UnusualError(Exception):
    pass


def _by_power(hermite: Array) -> Array:
    """Each power's terms are packed at the start of its row, for the length that was chosen."""
    plain = np.asarray(hermite)
    return plain.reshape(len(plain), plain.shape[1] * plain.shape[2] * plain.shape[3])


def dress_by_launches(function: ActivationFunction, request: Request, mean: Tensor, cov: Tensor) -> Dressing:
    matrices = on_host(cov)[: len(cov) if cov.stride(0) else 1]  # one that all groups share is read once
    try:
        return _dress(None, function, request, *map(np.ascontiguousarray, (on_host(mean), matrices)))
    except _UnusualError:
        return dress_tensors(request, mean, cov)


def captured_vertices(
    run: Capturer,
    function: ActivationFunction,
    bypass: int,
    counts: tuple[int, int, int],
    tolerance: float,
    mean: Array,
    cov: Array,
) -> tuple[Array, ...]:
    """The fields of `Vertices`, for a function that `has_launches`. The correction is zero where there is none."""
    request = request_for(function, mean.shape[1], bypass, counts, None, tolerance)._replace(
        is_tracked=run.wants(mean) or run.wants(cov)
    )
    dressing = _dress(run, function, request, mean, cov)
    state, shapes = dressing.state, dressing.shapes(request.fixed_terms or MOST_TERMS)
    shift, values, inverse_std = run.empty(*shapes[0]), run.empty(*shapes[1]), run.empty(*shapes[3])
    hermite = run.varying(state[TERMS:], *shapes[2])
    dressing.fill([shift, values, hermite, inverse_std])
    run.remember(
        lambda _: dressing.add_cotangents(*map(run.cotangent, (values, hermite, mean, cov))),
        (mean, cov),
        (values, hermite),
    )
    if not dressing.pairs.size:
        return shift, values, hermite, inverse_std, run.empty(*cov.shape)
    correction, pairs = run.zeros(*cov.shape), (state, dressing.pairs, dressing.corrections)
    dressing.launch(layout.scatter_corrections, *pairs, correction)

    def adjoint(_: Any) -> None:
        dressing.launch(layout.pull_back_corrections, *pairs, *map(run.cotangent, (correction, mean, cov)))

    run.remember(adjoint, (mean, cov), (correction,))
    return shift, values, hermite, inverse_std, correction


def _dress(run: Capturer | None, function: ActivationFunction, request: Request, mean: Array, cov: Array) -> _Launched:
    (groups, m), fixed, (integrand, active) = mean.shape, request.fixed_terms, request.segments[0]
    centre, std, scale, inverse_std, stretch = np.empty((5, mean.size)) if run is None else run.work(5, mean.size)
    dressing = _Launched(request, (groups, m), centre, std, scale, inverse_std, stretch)
    dressing.run = run
    dressing.state = state = dressing.work(series.STATE_SIZE, dtype=np.intp)
    dressing.lengths, least = dressing.work(2, groups, dtype=np.intp)
    tries = [[fixed] if fixed else request.tries(groups, m, has_collinear) for has_collinear in (False, True)]
    floor, spread = request.floor(cov.dtype == np.float32), (std, scale, inverse_std)
    settings = floor, int(request.is_polynomial), fixed or 0, tries[0][0], tries[1][0]
    dressing.launch(series.spreads, mean, cov, *settings, state, dressing.lengths, least, centre, *spread, stretch)

    if run is not None:
        dressing.allocate(fixed or MOST_TERMS)
    for most in tries[0]:
        if run is None and state[DUE] > most:
            continue
        _average(dressing, function, most)
        if not fixed:
            found = dressing.found.values[1, 0], dressing.found.hermite[0]
            rule = *request.allowance, int(request.is_relu), int(request.series_powers == 1), active, most, _LENGTHS
            dressing.launch(
                series.choose_lengths, cov, *spread, *found, *rule, state, least, dressing.lengths, most=most
            )
    if fixed:
        return dressing

    if not has_launches(function, 0):
        if ((std > 0) & (std < scale)).any():  # its kinks may be undeclared
            raise _UnusualError
    elif function.kinks:
        jump = np.inf if function.slope is None else abs(1 - function.slope)
        near = np.array(function.kinks), jump, m, active
        dressing.launch(series.has_unseen_kink, centre, std, scale, dressing.found.values[1, 0], *near)
    room = state[PAIRS] if run is None else min(groups * active * (active - 1) // 2, _MOST_CAPTURED_PAIRS)
    if integrand.slope is not None and room:
        if run is None:
            request.reserve(4 * groups * cov[0].nbytes + 96 * room, "correcting near-collinear units")
        pairs, rows, bend = dressing.work(2, room, dtype=np.intp), dressing.work(6, room), (1 - integrand.slope) ** 2
        dressing.launch(series.correct_relus, cov, centre, *spread, bend, active, dressing.lengths, state, pairs, rows)
        dressing.closed = state[PAIRS] if run is None else room
        dressing.pairs, dressing.corrections = pairs[:, : dressing.closed], rows[:, : dressing.closed]
    return dressing


def _average(dressing: _Launched, function: ActivationFunction, most: int) -> None:
    """The averages of one try: the activation's, and then the identity's for bypass units."""
    request, m, extent = dressing.request, dressing.shape[1], dressing.request.extent(most)
    if dressing.run is None:
        dressing.reserve_terms(most)
        if not has_launches(function, len(dressing.mean)):
            dressing.found = dressing.averages(extent)
            return
        dressing.allocate(most)
    units = dressing.mean, dressing.std, dressing.scale, extent.terms, *dressing.found
    for part, run in request.runs():
        if part.coefficients is not None:
            dressing.launch(averages.polynomial, np.array(part.coefficients), m, run.start, run.stop, *units, most=most)
        elif part.slope is not None:
            dressing.launch(averages.relu, part.slope, *units, most=most)
        else:
            known, highest = part.resolution, max(extent.legs, extent.terms)
            even, formula = even_ends(highest), (averages.formula(function.name), np.array([*function.parameters, 0.0]))
            room = max(PANEL_NODES * (len(even) + len(known.breaks)), trapezoid_size(WIDEST_TRAPEZOID, highest))
            structure = known.pieces, known.breaks, known.length, float(known.trusted)
            rules = even, _LOCAL_FIT, legendre_rule(PANEL_NODES), room
            dressing.launch(averages.quadrature, *formula, *structure, *rules, m, run.stop, *units, most=most)


def _capture(run: Capturer, loop: Loop, state: Array, most: int, arguments: Sequence[Any]) -> None:
    """A launch holds whole numbers and addresses. So it goes through a function that puts the arguments together."""
    sizes, arrays, texts, dtype = [most], [run.unusual, state[DUE:]], [], np.dtype(np.float64)
    for argument in arguments:
        pointer = f"doubles(tables[{len(arrays)}])"
        if isinstance(argument, np.ndarray):
            if argument.dtype == np.float32:
                pointer, dtype = f"data[{len(arrays)}]", argument.dtype
            elif argument.dtype == np.intp:
                pointer = f"tables[{len(arrays)}]"
            texts.append(f"view({pointer}, ({''.join(f'sizes[{len(sizes) + k}],' for k in range(argument.ndim))}))")
            sizes += argument.shape
            arrays.append(argument)
        elif isinstance(argument, float):
            texts.append(f"{pointer}[0]")
            arrays.append(np.array([argument]))
        else:
            texts.append(f"sizes[{len(sizes)}]")
            sizes.append(argument)
    run.launch_allocating(_as_launch(loop, ", ".join(texts)), sizes, arrays, dtype)


_LAUNCH = """
def launch_{name}(first, step, sizes, data, tables):
    unusual, due = tables[0], tables[1]
    if due[0] <= sizes[0]:
        unusual[0] = 1  # stays if an allocation fails, whose error no caller would see
        unusual[0] = loop({arguments})
"""


@functools.cache
def _as_launch(loop: Loop, arguments: str) -> Any:
    """It counts as part of the loop's file, so that its machine code is renewed with the loop's."""
    scope = {"__name__": loop.__module__, "loop": loop, "view": view, "doubles": doubles}
    exec(compile(_LAUNCH.format(name=loop.__name__, arguments=arguments), loop.__code__.co_filename, "exec"), scope)
    return scope[f"launch_{loop.__name__}"]
