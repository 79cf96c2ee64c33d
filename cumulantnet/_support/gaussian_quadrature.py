"""Averages of any activation by quadrature: E[f^(k)] = E[f He_k(u)] / std^k, with z = mean + std u.

Each unit gets the cheapest rule that is accurate for it:

- a narrow unit, where dividing by std^k would magnify rounding, uses a local polynomial;
- a unit that sees no kink and is not very wide uses the trapezoid rule, on nodes shared by all;
- any other uses Gauss-Legendre panels that end at the kinks and follow the function's structure.

Where that structure is not known in full, each unit is surveyed on panels that are refined for it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, legendre

from cumulantnet._support.gaussian_averages import (
    Averages,
    Extent,
    Numbers,
    VertexError,
    hermite_functions,
    hermite_rows,
    lent,
    normal_density,
    on_host,
    recentred,
    taylor_averages,
)

REACH = 10.0  # standard deviations beyond which the Gaussian's tail is dropped
PANEL_NODES = 16
WIDEST_TRAPEZOID = 8.0  # in units of the function's own length
LOCAL_DEGREE = 14
# The half width of a local fit, as a share of the function's length and at least of the mean.
LOCAL_OF_LENGTH, LOCAL_OF_MEAN = 1 / 4, 1e-7
ONE_NUMBER = 1e-13  # the share of the mean below which a unit's nodes would round to one number
_NODES_AT_ONCE, _SURVEYED_AT_ONCE = 2**15, 64

_RESOLVING_DEGREE, _RESOLVED, _SHORTEST_INTERVAL, _MOST_INTERVALS = 17, 1e-12, 1e-5, 2048
_ACCURACY = 1e-6  # of the activation's standard deviation
_AIM, _ROUNDING = _ACCURACY / 10, 1e-14
_REACHES = (REACH, 20.0, 37.0)  # beyond the last, the density underflows
_MOST_PANELS, _MOST_ROUNDS = 3000, 20


class Resolution(NamedTuple):
    """Where a function has structure: intervals on each of which it is a polynomial, to rounding."""

    breaks: Numbers  # sorted ends of the intervals, kinks included
    pieces: Numbers  # -inf, the kinks, +inf
    length: float  # over this distance the function is a polynomial anywhere between its kinks
    variation: float  # between -1 and 1
    trusted: float  # up to this |z| the intervals hold all its structure


class Integrand:
    """An activation, as the averages see it. `phi` acts on each element of an array of `xp`, in float64.

    A `slope` below zero marks ReLU and LeakyReLU, and `coefficients` a polynomial. A function `is_familiar` if it
    has no structure that could hide between two nodes; that is never known of a user's.
    """

    def __init__(
        self,
        xp: Any,
        phi: Callable[[Any], Any],
        kinks: Sequence[float] = (),
        *,
        slope: float | None = None,
        coefficients: tuple[float, ...] | None = None,
        is_familiar: bool = False,
    ) -> None:
        self.xp, self.phi, self.kinks = xp, phi, sorted(set(map(float, kinks)))
        self.slope, self.coefficients, self.is_familiar = slope, coefficients, is_familiar

    def __call__(self, z: Numbers) -> Numbers:
        values = self.phi(lent(self.xp, z))
        if getattr(values, "requires_grad", False):
            raise VertexError("the activation has trainable parameters, which get no gradient: freeze them")
        if getattr(values, "shape", None) != z.shape:
            raise VertexError("phi must map an array to finite values of the same shape")
        return on_host(values).astype(float, copy=False)

    @property
    def has_closed_form(self) -> bool:
        return self.slope is not None or self.coefficients is not None

    @functools.cached_property
    def resolution(self) -> Resolution:
        with np.errstate(all="ignore"):
            return _resolve(self)


@functools.cache
def chebyshev_fit(degree: int) -> tuple[Numbers, Numbers, Numbers]:
    """Nodes on (-1, 1), and the matrices from values to Chebyshev coefficients and on to monomial ones."""
    nodes, monomials = chebyshev.chebpts1(degree + 1), np.zeros((degree + 1, degree + 1))
    for n in range(degree + 1):
        monomials[: n + 1, n] = chebyshev.cheb2poly(np.eye(n + 1)[n])
    return nodes, np.linalg.inv(chebyshev.chebvander(nodes, degree)), monomials


@functools.cache
def legendre_rule(count: int) -> Numbers:
    """Nodes and weights on (0, 1)."""
    nodes, weights = legendre.leggauss(count)
    return np.array([(nodes + 1) / 2, weights / 2])


def _resolve(function: Integrand) -> Resolution:
    """Halve intervals until a Chebyshev series converges on each, those nearest to zero first."""
    nodes, fit, _ = chebyshev_fit(_RESOLVING_DEGREE)
    middle = np.nan_to_num(function(nodes.copy()), nan=0, posinf=0, neginf=0)

    def is_rough(ends: Numbers) -> Any:
        """An overflow is not, since halving is of no use there."""
        values = function((ends[1:] + ends[:-1]) / 2 + np.diff(ends) / 2 * nodes[:, None])
        return abs(fit[-2:] @ values).max(0) > _RESOLVED * np.maximum(abs(values).max(0), abs(middle).max())

    # Off centre, so that no break hides an undeclared kink at a round number.
    breaks, length = np.union1d(np.outer((-1.0137, 1.0591), 4.0 ** np.arange(6)), function.kinks), 2.0
    while len(breaks) < _MOST_INTERVALS:
        centres, halves = (breaks[1:] + breaks[:-1]) / 2, np.diff(breaks) / 2
        split = np.flatnonzero(is_rough(breaks) & (halves > _SHORTEST_INTERVAL))
        if not len(split):
            break
        split = split[np.argsort(abs(centres[split]))][: _MOST_INTERVALS // 16]
        length = min(length, float(halves[split].min()))
        breaks = np.union1d(breaks, centres[split])
    farther, trusted = np.union1d(breaks, 1e3 * breaks[[0, -1]]), 0.0
    if function.is_familiar and np.isfinite(function(farther.copy())).all() and not is_rough(breaks).any():
        trusted = min(-breaks[0], breaks[-1]) if is_rough(farther).any() else math.inf
    return Resolution(breaks, np.array([-np.inf, *function.kinks, np.inf]), length, float(np.ptp(middle)), trusted)


def quadrature_averages(function: Integrand, mean: Numbers, std: Numbers, scale: Numbers, extent: Extent) -> Averages:
    known, (low, high, half) = function.resolution, _smooth_piece(function, mean)
    is_point = (std < scale) | (std < ONE_NUMBER * abs(mean))
    is_smooth = REACH * std <= np.minimum(mean - low, high - mean)
    is_narrow = is_point | (is_smooth & (REACH * std <= half))
    is_even = is_smooth & ~is_narrow & (std <= WIDEST_TRAPEZOID * known.length)
    if is_even.all():
        found = _by_trapezoid(function, mean, std, extent)
    else:
        found = Averages.zeros(len(mean), extent)
        if len(units := np.flatnonzero(is_narrow)):
            found.put(units, _by_local_fit(function, mean[units], std[units], scale[units], extent))
        for rule, chosen in (_by_trapezoid, is_even), (_by_panels, ~(is_narrow | is_even)):
            if len(units := np.flatnonzero(chosen)):
                found.put(units, rule(function, mean[units], std[units], extent))
    farthest = abs(mean) + REACH * std
    doubted = np.flatnonzero((farthest > known.trusted) & (farthest < np.inf) & ~is_point)
    for start in range(0, len(doubted), _SURVEYED_AT_ONCE):
        units = doubted[start : start + _SURVEYED_AT_ONCE]
        survey, is_refined = surveyed(function, mean[units], std[units], extent.powers + extent.powers % 2)
        errors = abs(found.shift[units] - survey.shift) + abs(np.sqrt(found.values[1, 0, units]) - survey.deviation)
        is_wrong = is_refined | ~(errors <= survey.allowed(_AIM))
        if len(wrong := units[is_wrong]):
            found.put(wrong, _by_panels(function, mean[wrong], std[wrong], extent, survey.ends[is_wrong]))
    return found


def _smooth_piece(function: Integrand, mean: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """The kinks on either side of each mean, and the half width of a local fit between them."""
    known = function.resolution
    above = known.pieces[1:-1].searchsorted(mean) + 1
    low, high = known.pieces[above - 1], known.pieces[above]
    half = np.maximum(LOCAL_OF_MEAN * abs(mean), LOCAL_OF_LENGTH * known.length)
    return low, high, np.minimum(half, (high - low) / 2)


def _by_local_fit(function: Integrand, mean: Numbers, std: Numbers, scale: Numbers, extent: Extent) -> Averages:
    low, high, half = _smooth_piece(function, mean)
    centre, (nodes, fit, monomials) = mean.clip(low + half, high - half), chebyshev_fit(LOCAL_DEGREE)
    at_mean = function(mean.copy())
    rise = function(centre + half * nodes[:, None]) - at_mean
    # Not by BLAS, whose order of sums depends on the other units: high derivatives magnify the rounding.
    coefficients = np.einsum("ab,br->ar", monomials, np.einsum("ab,br->ar", fit, rise))
    taylor = recentred(coefficients, (mean - centre) / half)
    taylor[1:] /= np.broadcast_to(half, taylor[1:].shape).cumprod(0)
    taylor[0] = at_mean
    return taylor_averages(taylor, std, scale, extent, LOCAL_DEGREE)


def _weighted_powers(values: Numbers, weights: Numbers, powers: int) -> tuple[Numbers, Numbers]:
    """The mean (units,) and the weighted centred powers (powers, units, nodes) of values at the nodes."""
    shift, first = np.vecdot(values, weights), values[:, 0]
    shift = np.where(abs(shift - first) < _ROUNDING * abs(first), first, shift)  # so a constant has no variance at all
    centred, weighted = values - shift[:, None], np.empty((powers, *values.shape))
    for p in range(powers):
        np.multiply(weighted[p - 1] if p else weights, centred, out=weighted[p])
    return shift, weighted


def _projected(project: Callable[[slice], tuple[Any, Any]], nodes: int, std: Numbers, extent: Extent) -> Averages:
    """Collect shifts and Hermite coefficients (powers, order, units), and turn these into vertices."""
    found, step = Averages.zeros(len(std), extent), max(1, _NODES_AT_ONCE // nodes)
    for start in range(0, len(std), step):
        units = slice(start, start + step)
        found.shift[units], coefficients = project(units)
        found.values[..., units] = coefficients[:, : extent.legs + 1]
        found.hermite[..., units] = coefficients[: extent.series_powers, 1 : extent.terms + 1]
    found.values[:, 1:] *= (np.sqrt(np.arange(1, extent.legs + 1))[:, None] / std).cumprod(0)
    return found


def trapezoid_size(widest: float, most: int) -> int:
    """The rule is exact for wave numbers below 2 pi / step: those of the function plus those of He_k."""
    return 16 * math.ceil((20 * widest + math.sqrt(most) + 7) * REACH / math.pi / 16)


@functools.lru_cache(maxsize=32)
def _trapezoid_rule(count: int, most: int) -> tuple[Numbers, Numbers, Numbers]:
    u = np.linspace(-REACH, REACH, count)
    weights = normal_density(u)
    return u, weights / weights.sum(), hermite_functions(u, np.ones_like(u), most).T


def _by_trapezoid(function: Integrand, mean: Numbers, std: Numbers, extent: Extent) -> Averages:
    xp, most = function.xp, max(extent.legs, extent.terms)
    u, weights, polynomials = _trapezoid_rule(trapezoid_size(std.max() / function.resolution.length, most), most)

    def project(units: slice) -> tuple[Numbers, Numbers]:
        z = std[units, None] * u
        z += mean[units, None]
        shift, weighted = _weighted_powers(function(z), weights, extent.powers)
        return shift, on_host(lent(xp, weighted) @ lent(xp, polynomials)).mT

    return _projected(project, len(u), std, extent)


def even_ends(most: int, reach: float = REACH) -> Numbers:
    """Panels that follow the waves of He_k up to k = `most`. A longer reach only adds panels at both ends."""
    count = math.ceil(math.sqrt(most)) + 5
    more = math.ceil((reach - REACH) * count / (2 * REACH))
    return REACH * (2 * np.arange(-more, count + more + 1) / count - 1)


def merged_ends(even: Numbers, own: Numbers, reach: Any) -> Numbers:
    """For each row, the sorted ends within its reach. Rows with fewer than others repeat their last."""
    ends = np.concatenate([np.broadcast_to(even, (len(own), even.shape[-1])), own], 1)
    ends = np.sort(np.fmin(np.maximum(ends, -reach), reach), 1)
    is_repeated = ends[:, 1:] == ends[:, :-1]
    ends[:, 1:][is_repeated] = np.inf
    merged: Numbers = np.minimum(np.sort(ends, 1)[:, : ends.shape[1] - is_repeated.sum(1).min()], reach)
    return merged


def _breaks_in_reach(function: Integrand, mean: Numbers, std: Numbers, reach: float) -> Numbers:
    """(units, breaks), in each unit's standard deviations."""
    breaks = function.resolution.breaks
    breaks = breaks[(breaks > np.fmin.reduce(mean - reach * std)) & (breaks < np.fmax.reduce(mean + reach * std))]
    own: Numbers = (breaks - mean[:, None]) / std[:, None]
    return own


def _by_panels(
    function: Integrand, mean: Numbers, std: Numbers, extent: Extent, refined: Numbers | None = None
) -> Averages:
    """Even panels follow the waves of He_k. The function's breaks, or each unit's `refined` ends, divide them."""
    most, (nodes, node_weights) = max(extent.legs, extent.terms), legendre_rule(PANEL_NODES)
    if refined is None:
        ends = merged_ends(even_ends(most), _breaks_in_reach(function, mean, std, REACH), REACH)
    else:
        ends = merged_ends(even_ends(most, refined.max()), refined, refined[:, -1:])

    def project(units: slice) -> tuple[Numbers, Numbers]:
        lengths = np.diff(ends[units])[..., None]
        u = (ends[units, :-1, None] + lengths * nodes).reshape(len(lengths), -1)
        weights = (lengths * node_weights).reshape(u.shape) * normal_density(u)
        shift, weighted = _weighted_powers(function(mean[units, None] + std[units, None] * u), weights, extent.powers)
        coefficients = np.empty((extent.powers, most + 1, len(u)))
        for k, (norm, row) in enumerate(hermite_rows(u, np.ones_like(u), most)):
            powers = extent.powers if k <= extent.legs else extent.series_powers
            coefficients[:powers, k] = norm * np.vecdot(weighted[:powers], row)
        return shift, coefficients

    return _projected(project, ends.shape[1] * PANEL_NODES, std, extent)


class Survey(NamedTuple):
    """A function on each unit's panels. Errors are in units of the function."""

    ends: Numbers  # (units, panels + 1)
    shift: Numbers
    deviation: Numbers
    errors: Numbers  # (units, panels)
    rounding: Numbers
    is_cut_short: Numbers  # the function grows so fast that the tails count

    def allowed(self, share: float) -> Numbers:
        return share * self.deviation + self.rounding


@functools.cache
def _probes() -> tuple[Numbers, Numbers]:
    """A panel's nodes and two probes; and from the values there to the interpolant's misses at the probes."""
    nodes, probes = legendre_rule(PANEL_NODES)[0], np.array([1e-6, 1 - 1e-6])  # a declared jump may lie on an end
    at_probes, at_nodes = (legendre.legvander(2 * x - 1, PANEL_NODES - 1) for x in (probes, nodes))
    return np.append(nodes, probes), np.vstack([(at_probes @ np.linalg.inv(at_nodes)).T, -np.eye(2)])


def _survey(function: Integrand, mean: Numbers, std: Numbers, ends: Numbers, power: int) -> Survey:
    (places, misses), lengths = _probes(), np.diff(ends)[..., None]
    u = ends[:, :-1, None] + lengths * places
    values = function(mean[:, None, None] + std[:, None, None] * u)
    weights = lengths * legendre_rule(PANEL_NODES)[1] * normal_density(u[..., :PANEL_NODES])
    shift = np.einsum("rpq,rpq->r", weights, values[..., :PANEL_NODES])
    values = values - shift[:, None, None]
    inner = values[..., :PANEL_NODES]
    deviation = np.sqrt(np.einsum("rpq,rpq->r", weights * inner, inner))
    rounding = _ROUNDING * (abs(shift) + 10 * function.resolution.variation + deviation * abs(mean) / std)

    # An error counts by the panel's share of the mass, and of the moment of the highest power.
    sizes = abs(values) / np.maximum(deviation + rounding, 1e-300)[:, None, None]
    leverage = math.prod([sizes[..., :PANEL_NODES]] * (power - 1), start=weights)
    moment = np.maximum(np.einsum("rpq,rpq->r", leverage, sizes[..., :PANEL_NODES]), 1)
    masses = np.einsum("rpq->rp", weights) + np.einsum("rpq->rp", leverage) / moment[:, None]
    errors = abs(values @ misses).sum(2) * masses / 2
    edge = np.maximum(sizes[:, 0, PANEL_NODES], sizes[:, -1, -1]) ** power * normal_density(ends[:, 0])
    return Survey(ends, shift, deviation, errors, rounding, edge > _AIM**2 * moment)


def surveyed(function: Integrand, mean: Numbers, std: Numbers, power: int) -> tuple[Survey, Numbers]:
    """Widen each unit's reach while its tails count, then quarter its worst panels. Which units needed either?"""
    reach, is_short = np.zeros((len(mean), 1)), np.ones(len(mean), bool)
    for farthest in _REACHES:
        reach[is_short] = farthest
        ends = merged_ends(even_ends(9, farthest), _breaks_in_reach(function, mean, std, farthest), reach)
        survey = _survey(function, mean, std, ends, power)
        if not (is_short := survey.is_cut_short).any():
            break
    is_refined = reach[:, 0] > REACH
    for _ in range(_MOST_ROUNDS):
        starts, lengths, aim = survey.ends[:, :-1], np.diff(survey.ends), survey.allowed(_AIM)[:, None]
        panels, is_rough = (lengths > 0).sum(1, keepdims=True), survey.errors.sum(1, keepdims=True) > aim
        ranks = np.argsort(np.argsort(-survey.errors, 1), 1)
        is_split = is_rough & (survey.errors * panels > aim) & (ranks < (_MOST_PANELS - panels) // 3)
        if not is_split.any():
            break
        is_refined |= is_rough[:, 0]
        inner = np.concatenate([starts + share * is_split * lengths for share in (0.25, 0.5, 0.75)], 1)
        survey = _survey(function, mean, std, merged_ends(survey.ends, inner, reach), power)
    is_accurate = (survey.errors.sum(1) <= survey.allowed(_ACCURACY)) & np.isfinite(survey.deviation)
    if len(failed := np.flatnonzero(survey.is_cut_short | ~is_accurate)):
        raise VertexError(
            f"the activation cannot be averaged to {_ACCURACY:g} of its standard deviation over a unit with mean "
            f"{mean[failed[0]]:.3g} and standard deviation {std[failed[0]]:.3g}: on that scale it is too rough, has "
            f"no finite values, grows too fast, or is not computed in float64"
        )
    return survey, is_refined
