"""The dressed vertices of a layer: its averages, the length of each group's series, and what that series misses."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cumulantnet._support.gaussian_averages import (
    Averages,
    Extent,
    Numbers,
    VertexError,
    lent,
    on_host,
    polynomial_averages,
    relu_averages,
)
from cumulantnet._support.gaussian_pairs import PairSide, in_own_units, integrated_rows, relu_pair_rows, summed_rows
from cumulantnet._support.gaussian_quadrature import Integrand, quadrature_averages
from cumulantnet._support.gaussian_series import (
    COLLINEAR,
    LEAST_SIFTED_WIDTH,
    LENGTHS,
    LINEAR_TERMS,
    MOST_TERMS,
    NEGLIGIBLE,
    SERIES_TOLERANCE,
    USUAL_TERMS,
    Allowance,
    SeriesBound,
    UnitCorrelations,
    serve_differences,
)

MODULE_TERMS = 128  # the shortest series of a generated module, which is made for accuracy
_TRIES = (8, USUAL_TERMS, 64, 103, 206, MOST_TERMS)
_BYTES_A_TERM = 48  # for each unit and power: the average, its copy for the kernel, and what the gradient makes of them
_PAIR_TERMS_AT_ONCE = 2**16


class Request(NamedTuple):
    """The vertices that a kernel takes, for a layer whose groups consist of runs of units with one function each."""

    segments: Sequence[tuple[Integrand, int]]
    powers: int
    legs: int
    series_powers: int
    is_tracked: bool = False  # derivatives will be asked for
    terms: int | None = None  # a fixed length, for a caller that answers for its accuracy
    shortest: int = LENGTHS[0]
    tolerance: float = SERIES_TOLERANCE
    reserve: Callable[[int, str], None] = lambda nbytes, what: None  # may refuse a large allocation

    def extent(self, terms: int) -> Extent:
        spare = 2 * self.is_tracked  # a derivative by the variance adds two legs
        return Extent(max(self.powers, self.series_powers, 2), self.legs + spare, self.series_powers, terms + spare)

    @property
    def curved(self) -> list[Integrand]:
        return [function for function, _ in self.segments if _is_curved(function)]

    @property
    def is_polynomial(self) -> bool:
        return all(function.coefficients is not None for function, _ in self.segments)

    @property
    def is_relu(self) -> bool:
        return all(function.slope is not None for function in self.curved)

    @property
    def fixed_terms(self) -> int | None:
        """None where the correlations decide."""
        if self.terms is None and (self.is_polynomial or not self.series_powers):
            degree = max(len(function.coefficients or ()) - 1 for function, _ in self.segments)
            return max(LENGTHS[0], max(degree, 1) * self.series_powers)
        return self.terms

    @property
    def allowance(self) -> Allowance:
        if self.is_relu:
            return Allowance(NEGLIGIBLE, math.inf, LENGTHS[0], self.tolerance)
        # Small values may be all that a function has, so they get a fair series first.
        variation = min(1.0 if f.has_closed_form else f.resolution.variation for f in self.curved)
        return Allowance(NEGLIGIBLE * variation**2, 1.0, USUAL_TERMS, self.tolerance)

    def tries(self, groups: int, width: int, has_collinear: bool) -> list[int]:
        """Limits on the length of the series. They decide the time that it takes to find, and not the length."""
        units, least = groups * width, USUAL_TERMS
        if self.is_relu and has_collinear and (units <= 256 or width >= 256):
            least = 103 if self.series_powers == 1 else 206  # here a failed try costs more than unused terms
        elif self.is_relu and width >= 256 and units >= 4096:
            least = _TRIES[0]  # wide layers seldom need more, and tabulating so many units is dear
        return [most for most in _TRIES if most >= max(least, self.shortest)]

    def floor(self, is_single: bool) -> float:
        """A kink makes v_k grow as std^(1 - k); above this, products of vertices stay in the dtype's range."""
        return math.pow(1e-36 if is_single else 1e-180, 1 / max(self.legs, 6))

    def runs(self) -> Iterator[tuple[Integrand, slice]]:
        stops = itertools.accumulate(count for _, count in self.segments)
        return ((function, slice(stop - n, stop)) for (function, n), stop in zip(self.segments, stops, strict=True))

    def of_units(self, describe: Callable[[Integrand], Any]) -> Numbers:
        return np.repeat([describe(function) for function, _ in self.segments], [n for _, n in self.segments])


def _is_curved(function: Integrand) -> bool:
    return function.coefficients is None or len(function.coefficients) > 2


class Dressing:
    """A request for g groups of m Gaussian units, and its answer. Arrays (units,) run over the units of all groups.

    `scale` is the standard deviation kept above the floor, and the series has inverse_std = 1 / (scale stretch).
    """

    found: Averages
    lengths: Numbers  # (groups,)

    def __init__(
        self,
        request: Request,
        shape: tuple[int, int],
        mean: Numbers,
        std: Numbers,
        scale: Numbers,
        inverse_std: Numbers,
        stretch: Numbers | None,
    ) -> None:
        self.request, self.shape, self.mean, self.std = request, shape, mean, std
        self.scale, self.inverse_std, self.stretch = scale, inverse_std, stretch
        # Near-collinear pairs, with the rows of `in_own_units` for what the series misses of their covariance.
        self.pairs: Numbers = np.empty((2, 0), np.intp)
        self.corrections: Numbers = np.empty((6, 0))
        self.closed = 0  # so many of the first pairs are ReLUs in closed form

    def averages(self, extent: Extent) -> Averages:
        with np.errstate(all="ignore"):
            if len(self.request.segments) == 1:
                return _averages_of(self.request.segments[0][0], self.mean, self.std, self.scale, extent)
            found, places = Averages.zeros(len(self.mean), extent), np.arange(len(self.mean)).reshape(self.shape)
            for function, run in self.request.runs():
                units = places[:, run].ravel()
                found.put(units, _averages_of(function, self.mean[units], self.std[units], self.scale[units], extent))
            return found

    def fix_length(self, terms: int) -> "Dressing":
        self.found, self.lengths = self.averages(self.request.extent(terms)), np.full(self.shape[0], terms)
        return self

    def reserve_terms(self, most: int) -> None:
        units = len(self.mean)
        needed = _BYTES_A_TERM * units * most * self.request.series_powers
        self.request.reserve(needed, f"a series of {most} terms in the correlation of {units} units")

    def with_spare_rows(self) -> "Dressing":
        """The averages that derivatives read, as vertices of their own, for derivatives of higher order."""
        request = self.request._replace(legs=self.request.legs + 2)
        longer = Dressing(request, self.shape, self.mean, self.std, self.scale, self.inverse_std, None)
        return longer.fix_length(int(self.lengths.max()) + 2)

    def by_group(self) -> tuple[Numbers, Numbers]:
        """Views of the values and the series in the kernels' order of axes."""
        values, hermite = (part.reshape(*part.shape[:2], *self.shape) for part in self.found[1:])
        return values, hermite.swapaxes(1, 2)

    def weigh(self, hermite: Numbers) -> Numbers:
        """In place: zeros past each group's length. The first term is the bare covariance line, and stays exact."""
        if self.lengths.min() < hermite.shape[2]:
            hermite[:, np.arange(hermite.shape[2]) >= self.lengths[:, None]] = 0
        if self.stretch is not None:
            hermite[:, :, 0] *= self.stretch.reshape(self.shape)
        return hermite

    def hand_out(self, dtype: Any) -> tuple[Numbers, ...]:
        """The shift, the values, the series and inverse_std, as a kernel takes them."""
        (values, hermite), request = self.by_group(), self.request
        values, hermite = values[: request.powers, : request.legs + 1], hermite[:, :, : self.lengths.max()]
        parts = self.found.shift.reshape(self.shape), values, hermite, self.inverse_std.reshape(self.shape)
        with np.errstate(all="ignore"):
            shift, values, hermite, inverse_std = (part.astype(dtype, order="C") for part in parts)
            if not request.fixed_terms and self.shape[1] >= LEAST_SIFTED_WIDTH:
                self._end_linear_series(hermite)
            return shift, values, self.weigh(hermite), inverse_std

    def _end_linear_series(self, hermite: Numbers) -> None:
        """In place: zeros for the terms after the second, where together they lie below the unit's rounding.

        By Cauchy and Schwarz, no entry of the edge then changes by more than that rounding times the other unit's size.
        A unit that is off is measured by what it would give where the activation is steep, up to the group's largest.
        """
        variance, allowance = self.found.values[1, 0].reshape(self.shape), self.request.allowance
        steep = allowance.negligible / NEGLIGIBLE * np.minimum(self.std.reshape(self.shape) ** 2, allowance.widest)
        size = np.sqrt(np.maximum(variance, np.minimum(steep, variance.max(1, keepdims=True))))
        for power, later in enumerate(hermite[:, :, LINEAR_TERMS:], 1):
            rounding = np.finfo(hermite.dtype).eps * size**power
            later *= ~(np.sqrt(np.einsum("gjr,gjr->gr", later, later, dtype=float)) <= rounding)[:, None]

    def pull_back(self, by_values: Numbers, by_hermite: Numbers) -> tuple[Numbers, Numbers]:
        """The cotangents (g, m) of the means and the variances."""
        roots, scale = np.sqrt(np.arange(2, by_hermite.shape[2] + 3))[:, None], self.scale.reshape(self.shape)
        with np.errstate(all="ignore"):
            by_mean, by_variance = pulled_back(by_values, self.weigh(by_hermite.copy()), scale, roots, *self.by_group())
            return by_mean.astype(by_values.dtype), by_variance.astype(by_values.dtype)

    def entries(self) -> Numbers:
        """Where (r, s) and (s, r) of each pair lie in the flattened covariance."""
        places: Numbers = self.pairs * self.shape[1] + self.pairs[::-1] % self.shape[1]
        return places


def pulled_back(by_values: Any, by_hermite: Any, scale: Any, roots: Any, values: Any, hermite: Any) -> tuple[Any, Any]:
    """By d v_k / d mean = v_(k+1) and d v_k / d variance = v_(k+2) / 2. `roots` is the column sqrt(2), sqrt(3), ..."""
    (powers, rows), terms, by_next = by_values.shape[:2], by_hermite.shape[2], by_hermite * roots[:-1]
    one_leg = (by_next * hermite[:, :, 1 : terms + 1]).sum((0, 2)) / scale
    two_legs = (by_next * roots[1:] * hermite[:, :, 2 : terms + 2]).sum((0, 2)) / scale**2
    by_mean = (by_values * values[:powers, 1 : rows + 1]).sum((0, 1)) + one_leg
    return by_mean, ((by_values * values[:powers, 2 : rows + 2]).sum((0, 1)) + two_legs) / 2


def _averages_of(function: Integrand, mean: Numbers, std: Numbers, scale: Numbers, extent: Extent) -> Averages:
    if function.coefficients is not None:
        return polynomial_averages(function.coefficients, mean, std, scale, extent)
    if function.slope is not None:
        return relu_averages(function.xp, function.slope, mean, std, scale, extent)
    return quadrature_averages(function, mean, std, scale, extent)


def dress(request: Request, xp: Any, mean: Numbers, cov: Any) -> Dressing:
    """For `mean` (g, m), and `cov` (g, m, m) in `xp` on any device. Each group's answer depends on it alone."""
    is_single = cov.dtype == xp.float32
    floors = np.full(len(mean), request.floor(is_single))
    with np.errstate(all="ignore"):
        dressing, is_blind = _dress_above(request, xp, mean, cov, floors)
        if is_blind.any() and not request.legs:  # only the variance must then stay in range
            floors[is_blind] = 1e-15 if is_single else 1e-140
            dressing, is_blind = _dress_above(request, xp, mean, cov, floors)
    if is_blind.any():
        raise VertexError(
            f"units with a standard deviation below {floors[is_blind][0]:.0e} lie at a kink of the activation, which "
            f"they are too narrow to see in this precision: scale the input up{', or use float64' * is_single}"
        )
    return dressing


def _dress_above(request: Request, xp: Any, mean: Numbers, cov: Any, floors: Numbers) -> tuple[Dressing, Numbers]:
    """The answer, and the groups in which a near-constant unit makes it wrong."""
    groups, width = mean.shape
    variance = on_host(cov.diagonal(0, 1, 2)).astype(float).ravel()
    std = np.sqrt(np.maximum(variance, 0))
    scale = np.maximum(std, floors.repeat(width))
    rho = UnitCorrelations(xp, cov, 1 / scale)
    if (stretch := rho.stretch(variance)) is not None:
        rho = UnitCorrelations(xp, cov, 1 / (scale * stretch))
        if request.is_polynomial:  # a finite series is exact at any scale
            scale, stretch = scale * stretch, None
    dressing = Dressing(request, (groups, width), mean.astype(float).ravel(), std, scale, rho.inverse_std, stretch)
    if terms := request.fixed_terms:
        return dressing.fix_length(terms), np.zeros(groups, bool)
    _correct(dressing, rho, _choose_lengths(dressing, rho, variance))
    return dressing, _departs_from_derivatives(dressing)


def _choose_lengths(dressing: Dressing, rho: UnitCorrelations, variance: Numbers) -> Numbers:
    """Fills in the averages and the lengths. Returns the pairs that need a correction at those lengths."""
    request, (groups, width) = dressing.request, dressing.shape
    is_curved = np.tile(request.of_units(_is_curved), groups) & (dressing.std >= dressing.scale)
    collinear = rho.pairs_where(rho.squares > COLLINEAR**2)
    collinear = collinear[:, is_curved[collinear].all(0)]
    lengths, failed, beyond = np.zeros(groups, np.intp), 0, collinear[:, :0]
    # The edges of higher powers have no closed form, so there such pairs lengthen the series too.
    closed = collinear if request.is_relu and request.series_powers == 1 else beyond
    for most in request.tries(groups, width, collinear.size > 0):
        dressing.reserve_terms(most)
        dressing.found = dressing.averages(request.extent(most))
        if not lengths.all():
            bound = SeriesBound(rho, dressing.found, variance, most, request.allowance, closed)
            bound.lengthen(lengths, failed)
            if most == MOST_TERMS and not lengths.all():
                beyond, lengths[lengths == 0] = bound.beyond_share(lengths == 0), most
        dressing.lengths, failed = np.maximum(lengths, request.shortest), most
        if lengths.all() and (request.is_relu or not collinear.size):
            break
        if lengths.all() and (served := serve_differences(rho, dressing.found, collinear, dressing.lengths, most)):
            dressing.lengths, collinear = served
            break
    if not beyond.size:
        return collinear
    return np.unique(np.concatenate([collinear, beyond[:, is_curved[beyond].all(0)]], 1), axis=1)


def _correct(dressing: Dressing, rho: UnitCorrelations, pairs: Numbers) -> None:
    if not pairs.size:
        return
    request, width = dressing.request, dressing.shape[1]
    request.reserve(4 * rho.cov.nbytes + 96 * pairs.shape[1], "correcting near-collinear units")
    correlation, xp = rho.of(pairs), request.segments[0][0].xp
    is_relu = request.of_units(lambda function: function.slope is not None)
    is_closed = is_relu[pairs % width].all(0) & (abs(correlation) > COLLINEAR - 1e-6)
    order = np.argsort(~is_closed, kind="stable")
    dressing.pairs, dressing.closed, correlation = pairs[:, order], int(is_closed.sum()), correlation[order]
    dressing.corrections = np.empty((6 if request.is_tracked else 1, len(order)))
    rows = dressing.found.hermite[0, : request.extent(dressing.lengths.max()).terms]
    arrays = [lent(xp, part) for part in (dressing.mean, dressing.scale, rows.T.copy(), correlation)]
    for part in pair_chunks(dressing, 0, dressing.closed):
        dressing.corrections[:, part] = on_host(relu_corrections(dressing, xp, part, *arrays))
    if dressing.closed < len(order):
        # Where the covariance cannot tell a correlation from 1, it is 1: the integral is then a single one.
        is_one = abs(correlation) > 1 - 2 * rho.xp.finfo(rho.cov.dtype).eps
        rest, rounded = slice(dressing.closed, None), np.where(is_one, np.sign(correlation), correlation)
        dressing.corrections[:, rest] = integrated(dressing, dressing.pairs[:, rest], rounded[rest], (1, 1))
    for part in pair_chunks(dressing, dressing.closed, len(order)):
        units = dressing.pairs[:, part]
        missed = dressing.corrections[:, part] - on_host(_summed(dressing, xp, part, arrays[2], arrays[3], 1))
        dressing.corrections[:, part] = in_own_units(np, missed, dressing.scale[units], dressing.inverse_std[units])


def pair_chunks(dressing: Dressing, start: int, stop: int) -> Iterator[slice]:
    step = max(1, _PAIR_TERMS_AT_ONCE // max(int(dressing.lengths.max()), 16))
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def _summed(dressing: Dressing, xp: Any, part: slice, hermite: Any, rho: Any, first: int) -> Any:
    pairs = dressing.pairs[:, part]
    lengths, (left, right) = lent(xp, dressing.lengths[pairs[0] // dressing.shape[1]]), hermite[lent(xp, pairs)]
    return summed_rows(xp, left, right, rho[part], lengths, first, dressing.request.is_tracked)


def relu_corrections(dressing: Dressing, xp: Any, part: slice, mean: Any, std: Any, hermite: Any, rho: Any) -> Any:
    """For a `part` of the pairs. The arrays may carry gradients: `hermite` (units, terms) and `rho` hold the scale."""
    pairs = dressing.pairs[:, part]
    jumps = dressing.request.of_units(lambda function: 1 - (function.slope or 0.0))[pairs % dressing.shape[1]]
    units, scales, inverses = (lent(xp, each) for each in (pairs, dressing.scale[pairs], dressing.inverse_std[pairs]))
    summed, stds = _summed(dressing, xp, part, hermite, rho, 2), std[units]
    rows = relu_pair_rows(xp, mean[units] / stds, rho[part] * (scales / stds).prod(0))[: len(summed)]
    closed = in_own_units(xp, rows * (lent(xp, jumps) * stds).prod(0), stds, inverses * scales / stds)
    return closed - in_own_units(xp, summed, scales, inverses)


def integrated(dressing: Dressing, pairs: Numbers, rho: Numbers, powers: tuple[int, int]) -> Numbers:
    """The rows of `integrated_rows` for these powers of the two units. The averages must reach twice the powers."""
    request, values = dressing.request, dressing.found.values[:, 0]
    rows, places = np.empty((6 if request.is_tracked else 1, len(rho))), pairs % dressing.shape[1]

    def side(function: Integrand, units: Numbers, power: int) -> PairSide:
        centre = values[power - 1, units]
        moments = dressing.mean[units], dressing.std[units], dressing.found.shift[units], centre
        return PairSide(function, power, *moments, np.sqrt(values[2 * power - 1, units] - centre**2))

    for (first, left), (second, right) in itertools.product(request.runs(), repeat=2):
        chosen = (left.start <= places[0]) & (places[0] < left.stop)
        chosen &= (right.start <= places[1]) & (places[1] < right.stop)
        sides = map(side, (first, second), pairs[:, chosen], powers)
        rows[:, chosen] = integrated_rows(next(sides), next(sides), rho[chosen], request.is_tracked)
    return rows


def _departs_from_derivatives(dressing: Dressing) -> Numbers:
    """For each group, whether the function leaves the parabola that a near-constant unit takes for it."""
    (groups, width), found, is_blind = dressing.shape, dressing.found, np.zeros(dressing.shape[0], bool)
    constant = np.flatnonzero((dressing.std > 0) & (dressing.std < dressing.scale))
    for function, run in dressing.request.runs() if len(constant) else ():
        units = constant[(run.start <= constant % width) & (constant % width < run.stop)]
        if function.coefficients is not None or not len(units):
            continue
        mean, floor, (slope, curvature) = dressing.mean[units], dressing.scale[units], found.hermite[0, :2, units].T
        steps, at_mean = np.outer((-3, -1, 1, 3), dressing.std[units] / floor), function(mean.copy())
        misses = function(mean + floor * steps) - at_mean - slope * steps - curvature * steps**2 / math.sqrt(2)
        size = abs(at_mean) + abs(slope * mean / floor) + (function.slope is None and function.resolution.variation)
        largest = found.values[1, 0].reshape(groups, width).max(1)[units // width]
        is_blind[units[(abs(misses) > np.sqrt(SERIES_TOLERANCE * largest) + 1e-13 * size).any(0)] // width] = True
    return is_blind
