"""Gaussian averages of the powers of an activation: what they are, and their closed forms for polynomials and ReLU.

The files gaussian_*.py are the array route. Work on single units is done in NumPy and float64, wherever the model is.
`xp` is the caller's library, torch or NumPy, and lends what NumPy lacks or would run on a second pool of threads.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]

RELU_TAIL = 30.0  # in standard deviations; the density is below 1e-195 there, and counts as zero
_RELU_ENTRIES = 2**16  # terms of units that are made at once


class VertexError(ValueError):
    """An average cannot be computed to its stated accuracy."""


class Extent(NamedTuple):
    """How many averages are wanted. `powers` is at least 2, and at least `series_powers`."""

    powers: int
    legs: int
    series_powers: int
    terms: int


class Averages(NamedTuple):
    """Of f_p = (phi - shift)^p, where shift = E[phi]. The last axis is the units'.

    values[p - 1, k] = E[f_p^(k)], and hermite[p - 1, j - 1] = scale^j E[f_p^(j)] / sqrt(j!). The scale is the standard
    deviation, kept above a floor. A unit below the floor is near-constant: it sees only the derivatives at its mean.
    """

    shift: Numbers
    values: Numbers
    hermite: Numbers

    @classmethod
    def zeros(cls, units: int, extent: Extent) -> "Averages":
        powers, legs, series_powers, terms = extent
        return cls(np.zeros(units), np.zeros((powers, legs + 1, units)), np.zeros((series_powers, terms, units)))

    def put(self, units: Numbers | slice, part: "Averages") -> None:
        for whole, piece in zip(self, part, strict=True):
            whole[..., units] = piece


def on_host(values: Any) -> Numbers:
    array: Numbers = values if isinstance(values, np.ndarray) else values.numpy(force=True)
    return array


def lent(xp: Any, values: Numbers) -> Any:
    """The same memory as an array of `xp`."""
    return values if xp is np else xp.from_numpy(values)


def erfc_of(xp: Any) -> Any:
    return np.vectorize(math.erfc, otypes="d") if xp is np else xp.erfc


def normal_density(u: Numbers) -> Numbers:
    density: Numbers = np.exp(-0.5 * u * u) / math.sqrt(2 * math.pi)
    return density


@functools.lru_cache(maxsize=64)
def _hermite_recurrence(most: int) -> tuple[Numbers, Numbers]:
    """With He_k / sqrt(k!) = norms[k] y_k, the recurrence is y_(k+1) = y_(k-1) + steps[k] u y_k."""
    norms = np.ones(most + 2)
    for k in range(1, most):
        norms[k + 1] = -math.sqrt(k / (k + 1)) * norms[k - 1]
    return norms[: most + 1], norms[:most] / norms[1 : most + 1] / np.sqrt(np.arange(1, most + 1))


def hermite_rows(u: Numbers, weight: Numbers, most: int) -> Iterator[tuple[float, Numbers]]:
    """For k = 0 to `most`, a norm and a row whose product is weight He_k(u) / sqrt(k!). Rows are overwritten."""
    norms, steps = _hermite_recurrence(most)
    before, last, rise = np.zeros_like(u), weight.copy(), np.empty_like(u)
    yield 1.0, last
    for norm, step in zip(norms[1:], steps, strict=True):
        np.multiply(u, last, out=rise)
        rise *= step
        before += rise
        before, last = last, before
        yield norm, last


def hermite_functions(u: Numbers, weight: Numbers, most: int) -> Numbers:
    """weight He_k(u) / sqrt(k!) for k = 0 to `most`, as (most + 1, len(u))."""
    norms, steps = _hermite_recurrence(most)
    before, rows = 0.0, [weight]
    for step in steps[:, None] * u:
        before, row = rows[-1], before + step * rows[-1]  # type: ignore[assignment]
        rows.append(row)
    functions: Numbers = norms[:, None] * np.array(rows)
    return functions


@functools.lru_cache(maxsize=64)
def _binomials(size: int) -> Numbers:
    return np.array([[[float(math.comb(k + n, k))] for k in range(size)] for n in range(size)])


def _displaced(coefficients: Numbers, moments: dict[int, Numbers]) -> Numbers:
    """Coefficients (..., degree + 1, units) of x -> E[p(x + d)], from the moments n >= 1 of d."""
    size, result = coefficients.shape[-2], coefficients.copy()
    for n, moment in moments.items():
        result[..., : size - n, :] += coefficients[..., n:, :] * (_binomials(size)[n, : size - n] * moment)
    return result


def _smoothed(taylor: Numbers, std: Numbers) -> Numbers:
    """E[p^(k)] / k! under a centred Gaussian."""
    variance = std * std
    moments = {2: variance} if taylor.shape[-2] > 2 else {}
    for n in range(4, taylor.shape[-2], 2):
        moments[n] = (n - 1) * variance * moments[n - 2]
    return _displaced(taylor, moments)


def recentred(coefficients: Numbers, point: Numbers) -> Numbers:
    """Taylor coefficients (degree + 1, units) at `point`, from those at zero."""
    powers = np.broadcast_to(point, (len(coefficients) - 1, len(point))).cumprod(0)
    return _displaced(coefficients, dict(enumerate(powers, 1)))


def taylor_averages(taylor: Numbers, std: Numbers, scale: Numbers, extent: Extent, degree: int) -> Averages:
    """From Taylor coefficients at the mean. Powers of the activation are cut at `degree`."""
    centred = taylor.copy()
    centred[0] = 0  # the constant would only cancel
    offset = _smoothed(centred, std)[0]
    centred[0] = -offset
    powers = np.zeros((extent.powers, degree + 1, len(std)))
    powers[0, : len(centred)] = centred
    for p in range(1, extent.powers):
        for n, coefficient in enumerate(centred):
            powers[p, n:] += powers[p - 1, : degree + 1 - n] * coefficient
    smoothed = _smoothed(powers, std)

    legs, terms = min(extent.legs, degree), min(extent.terms, degree)
    counts, found = np.maximum(np.arange(degree + 1.0), 1)[:, None], Averages.zeros(len(std), extent)
    found.shift[:] = taylor[0] + offset
    found.values[:, : legs + 1] = smoothed[:, : legs + 1] * counts[: legs + 1].cumprod(0)
    norms = (scale * np.sqrt(counts[1 : terms + 1])).cumprod(0)
    found.hermite[:, :terms] = smoothed[: extent.series_powers, 1 : terms + 1] * norms
    return found


def polynomial_averages(
    coefficients: tuple[float, ...], mean: Numbers, std: Numbers, scale: Numbers, extent: Extent
) -> Averages:
    taylor = recentred(np.outer(coefficients, np.ones_like(mean)), mean)
    return taylor_averages(taylor, std, scale, extent, (len(coefficients) - 1) * extent.powers)


def relu_averages(xp: Any, slope: float, mean: Numbers, std: Numbers, scale: Numbers, extent: Extent) -> Averages:
    """With slope a and shift c, f_p is (z - c)^p above zero and (a z - c)^p below. So E[f_p^(k)] is the sum of

    - a regular part, p! / (p - k)! (above[p - k] + a^k below[p - k]), where above[n] and below[n] average the
      nth power over one half line. Partial integration gives their recurrence;
    - one term for each derivative i < k that jumps at zero, by p! / (p - i)! (1 - a^i) (-c)^(p - i), times
      E[delta^(n)(z)] = (-1)^n He_n(t) density(t) / std^(n + 1), where n = k - 1 - i and t = mean / std.
    """
    found, step = Averages.zeros(len(mean), extent), max(1, _RELU_ENTRIES // max(extent.terms, extent.legs))
    for start in range(0, len(mean), step):
        units = slice(start, start + step)
        _fill_relu(xp, slope, mean[units], std[units], scale[units], Averages(*(part[..., units] for part in found)))
    return found


@functools.lru_cache(maxsize=64)
def _relu_weights(slope: float, powers: int) -> Numbers:
    """From above[n], below[n] and (-c)^n to the regular part and the jump of each power and derivative."""
    weights = np.zeros((2, powers, powers + 1, powers + 1, 3))
    for p in range(1, powers + 1):
        for i in range(p + 1):
            weights[:, p - 1, i, p - i] = math.perm(p, i) * np.array([[1, slope**i, 0], [0, 0, 1 - slope**i]])
    return weights.reshape(2 * powers * (powers + 1), -1)


@functools.lru_cache(maxsize=64)
def _delta_norms(i: int, terms: int) -> Numbers:
    """sqrt(n! / k!) for k = i + 1 to `terms`, where n = k - 1 - i."""
    return np.array([math.perm(k, i + 1) ** -0.5 for k in range(i + 1, terms + 1)])[:, None]


def _fill_relu(xp: Any, slope: float, mean: Numbers, std: Numbers, scale: Numbers, found: Averages) -> None:
    shift, values, hermite = found
    powers, legs, (series_powers, terms, units) = len(values), values.shape[1] - 1, hermite.shape
    t = np.minimum(np.maximum(mean / np.maximum(std, 1e-300), -RELU_TAIL), RELU_TAIL)
    inside, beyond = abs(t) < RELU_TAIL, on_host(erfc_of(xp)(lent(xp, abs(t) / math.sqrt(2))))
    height, tail = inside * normal_density(t), inside * beyond / 2
    up, down, edge = np.where(t > 0, 1 - tail, tail), np.where(t > 0, tail, 1 - tail), std * height

    # Each row holds above[n], below[n] and (-c)^n.
    mean_above, mean_below = (1 - slope) * (mean * down - edge), (slope - 1) * (mean * up + edge)
    means, rows = np.array([mean_above, mean_below, mean_below - slope * mean]), np.empty((powers + 1, 3, units))
    variances, edges = np.outer((1, slope**2, 0), std * std), np.outer((1, -slope, 0), edge)
    shift[:], rows[0, 0], rows[0, 1], rows[0, 2] = -means[2], up, down, 1
    for n in range(powers):
        rows[n + 1] = means * rows[n] + edges * rows[n, 2] + n * variances * rows[max(n - 1, 0)]
    regular, jumps = (_relu_weights(slope, powers) @ rows.reshape(-1, units)).reshape(2, powers, powers + 1, units)
    waves = hermite_functions(-t, height * (std >= scale), max(legs, terms, 2) - 2)

    values[:, : powers + 1] = regular[:, : legs + 1]
    if legs > 1:
        roots = np.sqrt(np.maximum(np.arange(legs - 1), 1))[:, None]
        deltas = waves[: legs - 1] * np.minimum((roots / scale).cumprod(0), np.finfo(float).max)
        for i in range(1, min(powers, legs - 1) + 1):
            values[:, i + 1 :] += jumps[:, i, None] * deltas[: legs - i]
    for i in range(1, min(series_powers, terms) + 1):
        scaling, weighted = scale**i, _delta_norms(i, terms) * waves[: terms - i]
        hermite[:, i - 1] += regular[:series_powers, i] * scaling / math.sqrt(math.factorial(i))
        hermite[:, i:] += jumps[:series_powers, i, None] * scaling * weighted
