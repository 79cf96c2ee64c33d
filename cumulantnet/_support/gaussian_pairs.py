"""What the series misses of the covariance of two near-collinear units: its true value less the terms summed.

Two ReLUs have a closed form. Any other pair is integrated over the plane. Each function gives rows with a column for
each pair: Cov(f, g) and, with slopes, Cov(f', g), Cov(f, g'), Cov(f'', g), Cov(f, g'') and E[f' g']. By Price's theorem
those are its derivatives. Here f and g are functions of standard normals.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import hermite_e

from cumulantnet._support.gaussian_averages import RELU_TAIL, Numbers, VertexError, erfc_of, normal_density
from cumulantnet._support.gaussian_quadrature import Integrand, legendre_rule, merged_ends, surveyed

LEAST_GAP = 1e-14  # of a correlation from 1; second derivatives divide by its root
_PAIR_NODES = 6  # they integrate twice the degree that they would interpolate
_ACROSS = (-7.0, -4.0, -2.0, 0.0, 2.0, 4.0, 7.0)  # the ends of panels across the ridge, in its own width
_LEAST_WIDTH = 1e-4  # of the ridge for slopes, which divide by its square
_ENDS_AT_ONCE, _MOST_NODES = 2**15, 4e9


def relu_bend_with(exp: Callable[[Any], Any], erfc: Callable[[Any], Any]) -> Callable[..., tuple[Any, ...]]:
    """The covariance of two ReLUs, for a correlation near 1. One text serves numbers in numba, and arrays.

    For unit variances and means l <= h, Price's theorem gives M(rho) = E[relu relu] the second derivative
    p(l, h; rho), the bivariate density. From rho = 1, where M is a single integral, that is

        M(rho) = (l h + rho) Phi(l) + h phi(l) + integral from rho to 1 of (x - rho) p(l, h; x) dx.

    With y^2 = 1 - x^2, the integrand is exp(-(h - l)^2 / 2 y^2) times a smooth function of y^2. Four terms of that
    function's Taylor series leave 1e-10 at a correlation of 0.99, and each integrates in closed form.
    """

    def relu_bend(low: Any, high: Any, rho: Any, gap: Any) -> tuple[Any, ...]:
        """The covariance less its linear term; its derivatives by low, high and rho; phi(low) and phi(high).

        `gap` is 1 - rho, kept above zero. Past a correlation of 1 the covariance goes on in a straight line.
        """
        root, half = math.sqrt(2 * math.pi), math.sqrt(0.5)
        square, apart, both = gap * (2 - gap), high - low, low * high
        end = square**0.5
        decay = end * exp(-0.5 * apart * apart / square)
        i0 = decay - 0.5 * root * apart * erfc(half * apart / end)
        i1 = (decay * square - apart * apart * i0) / 3
        i2 = (decay * square**2 - apart * apart * i1) / 5
        i3 = (decay * square**3 - apart * apart * i2) / 7
        height = exp(-0.5 * both) / (2 * math.pi)
        # The integrals of p and of x p from rho to 1.
        mass = (
            i0 + (4 - both) * (i1 / 8 + (12 - both) * i2 / 128) + (960 - both * (360 - both * (36 - both))) * i3 / 3072
        )
        moment = i0 - both * (i1 / 8 + (8 - both) * i2 / 128 + (120 - both * (24 - both)) * i3 / 3072)
        mass, moment = height * mass, height * moment

        at_low, at_high = exp(-0.5 * low * low) / root, exp(-0.5 * high * high) / root
        to_low, to_high = 0.5 * erfc(-half * low), 0.5 * erfc(-half * high)
        mean_low, mean_high, together = low * to_low + at_low, high * to_high + at_high, to_low - mass
        edge_low = at_low * 0.5 * erfc(-half * (apart + gap * low) / end)
        edge_high = at_high * 0.5 * erfc(half * (apart - gap * high) / end)
        product = (both + rho) * to_low + high * at_low + moment - (1 - gap) * mass
        return (
            product - mean_low * mean_high - rho * to_low * to_high,
            high * together + edge_high + rho * edge_low - to_low * mean_high - rho * at_low * to_high,
            low * together + edge_low + rho * edge_high - mean_low * to_high - rho * to_low * at_high,
            together - to_low * to_high,
            at_low,
            at_high,
        )

    return relu_bend


def relu_pair_rows(xp: Any, ratios: Any, rho: Any) -> Any:
    """Less the linear term. `ratios` (2, pairs) are the means in standard deviations."""
    (t, s), sign = ratios.clip(-RELU_TAIL, RELU_TAIL), xp.sign(rho)
    in_order, size = t <= sign * s, sign * rho
    low, high = xp.where(in_order, t, sign * s), xp.where(in_order, sign * s, t)
    bend, by_low, by_high, by_size, *_ = relu_bend_with(xp.exp, erfc_of(xp))(
        low, high, size, (1 - size).clip(LEAST_GAP)
    )
    by_t, by_s = xp.where(in_order, by_low, by_high), sign * xp.where(in_order, by_high, by_low)
    rest = bend - size * by_size  # ReLU is homogeneous, which gives the second derivatives
    return xp.stack([bend, by_t, by_s, rest - t * by_t, rest - s * by_s, sign * by_size])


def summed_rows(xp: Any, left: Any, right: Any, rho: Any, lengths: Any, first: int, with_slopes: bool) -> Any:
    """Terms `first` to `lengths` of the series. The coefficients (pairs, terms) have two more for slopes."""
    terms = left.shape[1] - 2 * with_slopes
    j = xp.arange(1, terms + 1, dtype=rho.dtype, device="cpu")
    factors = rho[:, None] * (j <= lengths[:, None])
    factors[:, 0] = 1
    powers, counted = factors.cumprod(1), xp.asarray(j >= first, dtype=rho.dtype, device="cpu")  # rho^(j - 1)
    with_left = left[:, :terms] * powers
    plain = with_left * right[:, :terms]
    rows = [rho * (plain @ counted)]
    if with_slopes:
        with_right, weights = right[:, :terms] * powers, counted
        for legs in (1, 2):
            weights, later = weights * xp.sqrt(j + legs), slice(legs, legs + terms)
            rows += [rho * ((left[:, later] * with_right) @ weights), rho * ((with_left * right[:, later]) @ weights)]
        rows.append(plain @ (j * counted))
    return xp.stack(rows)


def in_own_units(xp: Any, rows: Any, scales: Any, inverses: Any) -> Any:
    """The covariance, and its derivatives by the two means, the two variances, and either entry of the matrix."""
    if len(rows) == 1:
        return rows
    by_entry = rows[5:] * inverses[0] * inverses[1] / 2
    return xp.concatenate([rows[:1], rows[1:3] / scales, rows[3:5] / (2 * scales * scales), by_entry])


class PairSide(NamedTuple):
    """One unit of each pair, with the function ((phi - shift)^power - centre) / deviation, of mean 0 and variance 1."""

    function: Integrand
    power: int
    mean: Numbers
    std: Numbers
    shift: Numbers
    centre: Numbers
    deviation: Numbers

    def at(self, owners: Numbers, u: Numbers) -> Numbers:
        """`u` (rows, nodes) is in standard deviations, and each row belongs to the pair in `owners`."""
        mean, std, shift, centre, deviation = (part[owners, None] for part in self[2:])
        values: Numbers = ((self.function(mean + std * u) - shift) ** self.power - centre) / deviation
        return values

    def ends(self, owners: Numbers) -> Numbers:
        """Of panels on which the function is resolved."""
        units, places = np.unique(self.mean[owners] + 1j * self.std[owners], return_inverse=True)
        ends: Numbers = surveyed(self.function, units.real, units.imag, 2 * self.power)[0].ends[places]
        return ends


def integrated_rows(first: PairSide, second: PairSide, rho: Numbers, with_slopes: bool) -> Numbers:
    rho, rows = rho.clip(-1, 1), np.empty((6, len(rho)))
    widths, start, step, nodes = np.sqrt(1 - rho * rho), 0, 4, 0
    while start < len(rho):
        pairs = np.arange(start, min(start + step, len(rho)))
        ends = first.ends(pairs), second.ends(pairs)
        rows[:, pairs], count = _integrals(first, second, pairs, ends, rho[pairs], widths[pairs])
        if with_slopes and (is_thin := widths[pairs] < _LEAST_WIDTH).any():
            thin, wider = pairs[is_thin], np.full(is_thin.sum(), _LEAST_WIDTH)
            own = ends[0][is_thin], ends[1][is_thin]
            rows[1:, thin] = _integrals(first, second, thin, own, np.sign(rho[thin]) * np.sqrt(1 - wider**2), wider)[0][
                1:
            ]
        start, step, nodes = start + len(pairs), max(1, _ENDS_AT_ONCE // ends[1].shape[1] ** 2), nodes + count
        if nodes / start * len(rho) > _MOST_NODES:
            raise VertexError(
                f"{len(rho):,} pairs of units are almost perfectly correlated, and the activation is close to a step "
                f"on their scale. Integrating each would take minutes: scale the input down, or use fewer groups"
            )
    return rows[: 6 if with_slopes else 1] * first.deviation * second.deviation


def _panel_nodes(ends: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """For each panel that is not empty: its row of `ends`, and its nodes and weights for a standard normal."""
    (nodes, weights), lengths = legendre_rule(_PAIR_NODES), np.diff(ends)
    rows, panels = np.nonzero(lengths > 0)
    u = ends[rows, panels, None] + lengths[rows, panels, None] * nodes
    return rows, u, lengths[rows, panels, None] * weights * normal_density(u)


def _integrals(
    first: PairSide, second: PairSide, pairs: Numbers, ends: tuple[Numbers, Numbers], rho: Numbers, width: Numbers
) -> tuple[Numbers, int]:
    """The rows, and the number of nodes. The first unit is at u, and the second at rho u + width w."""
    # Smoothing spreads each kink of the second over the ridge's width. Named functions bend at zero.
    kinks = (np.array([0, *second.function.kinks]) - second.mean[pairs, None]) / second.std[pairs, None]
    spread = (kinks[:, None] + np.outer(width, _ACROSS)[..., None]).reshape(len(pairs), -1)
    along = merged_ends(ends[0], np.concatenate([ends[1], spread], 1) / rho[:, None], ends[0][:, -1:])
    owners, u, weights = _panel_nodes(along)
    f, owners = first.at(pairs[owners], u).ravel(), owners.repeat(_PAIR_NODES)
    u, weights, rho, width = u.ravel(), weights.ravel(), rho[owners], width[owners]
    ridge = rho * u
    g = second.at(pairs[owners], ridge[:, None])[:, 0]

    # Across the ridge, one Gauss-Hermite rule serves where g is a polynomial, and panels where it breaks.
    breaks = (ends[1][owners] - ridge[:, None]) / width[:, None]
    is_broken = (abs(breaks) < _ACROSS[-1]).any(1)
    broken, (nodes, shares) = np.flatnonzero(is_broken), hermite_e.hermegauss(_PAIR_NODES)
    rules = [(np.flatnonzero(~is_broken), nodes, shares / shares.sum())]
    if len(broken):
        panels, *rule = _panel_nodes(merged_ends(np.array(_ACROSS), breaks[broken], _ACROSS[-1]))
        rules.append((broken[panels], rule[0], rule[1]))
    moments = np.zeros((4, len(u)))
    for rows, w, masses in rules:
        rise = second.at(pairs[owners[rows]], ridge[rows, None] + width[rows, None] * w) - g[rows, None]
        weighted = masses * rise
        for moment, factor in zip(moments, (np.ones(_PAIR_NODES), w, w * w - 1, rise), strict=True):
            moment += np.bincount(rows, np.einsum("...q,...q->...", weighted, factor), len(u))

    def total(values: Numbers) -> Numbers:
        return np.bincount(owners, weights * values, len(pairs))

    # By parts, the derivatives of f become polynomials in u, and those of g polynomials in w.
    level, slope, curvature = g + moments[0], moments[1] / width, moments[2] / width**2
    by_first, by_both = u * level - rho * slope, u * slope - rho * curvature
    slopes = [by_first, slope, u * by_first - level - rho * by_both, curvature, by_both]
    # From the variance of the difference, which is then accurate however small it is.
    sign = np.where(total(f * level) < 0, -1, 1)
    apart = g - sign[owners] * f
    cov = sign * (1 - total(apart * (apart + 2 * moments[0]) + moments[3]) / 2)
    return np.array([cov, *(total(f * each) for each in slopes)]), _PAIR_NODES * sum(len(rule[0]) for rule in rules)
