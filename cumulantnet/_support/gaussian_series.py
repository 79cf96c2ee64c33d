"""The series in the correlation that sums parallel covariance lines: its argument, and its length in each group.

By Parseval, n terms leave a unit the remainder R = variance - sum of hermite^2, and miss at most
|rho|^(n + 1) sqrt(R_r R_s) of an off-diagonal entry. A group's length depends on that group alone.
"""

from typing import Any, NamedTuple

import numpy as np

from cumulantnet._support.gaussian_averages import Averages, Numbers, on_host

SERIES_TOLERANCE = 5e-5  # on the bound of the covariance's relative error, in Frobenius norm
COLLINEAR = 0.99  # above this correlation, the difference of two units magnifies the series' error a hundred times
DIFFERENCE_TOLERANCE = 0.01  # of the variance of the difference of such units
NEGLIGIBLE = 1e-12  # of the variance that a unit would have where the activation is steep
LARGEST_CORRELATION = 1.001
LINEAR_SHARE = 1e-4  # of the squared tolerance
LINEAR_TERMS = 2  # the series of a linear unit ends here, and so does that of its square
LEAST_SIFTED_WIDTH = 128  # in a narrower layer, finding the linear units costs more than their terms
# Second derivatives by a zero covariance need the second term. Each length is about a sixth more than the last.
_SHORT_LENGTHS = (2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 26, 31, 32)
LENGTHS = (*_SHORT_LENGTHS, 38, 45, 53, 62, 64, 75, 88, 103, 121, 128, 150, 176, 206, 241, 282, 330, 386, 451, 512)
USUAL_TERMS = 32  # the most that are tried first, as a rule
MOST_TERMS = LENGTHS[-1]


class Allowance(NamedTuple):
    """The errors that a length need not answer for, in a layer that is dead or saturated throughout."""

    negligible: float  # one of this share of the input's variance,
    widest: float  # which counts up to here,
    least_terms: int  # in a series of at least this length
    tolerance: float  # on the relative error, in any layer


class UnitCorrelations:
    """rho = cov inverse_std inverse_std. Only its squares are held, in float32 and on the covariance's device.

    `cov` (groups, m, m) is an array of `xp`. A pair is two places r > s among the units of all groups.
    """

    def __init__(self, xp: Any, cov: Any, inverse_std: Numbers) -> None:
        self.xp, self.cov, self.inverse_std, self.width = xp, cov, inverse_std, cov.shape[1]
        inverse, units = self.moved(inverse_std.reshape(-1, self.width), cov.dtype), np.arange(self.width)
        rho = cov * inverse[:, :, None]
        rho *= inverse[:, None, :]
        rho[:, units, units] = 0
        rho *= rho
        self.squares = self.moved(rho, xp.float32)

    def moved(self, values: Any, dtype: Any) -> Any:
        return self.xp.asarray(values, dtype=dtype, device=self.cov.device)

    def pairs_where(self, mask: Any) -> Numbers:
        """(2, pairs), from a mask of the covariance's shape."""
        if not mask.any():
            return np.empty((2, 0), np.intp)
        first, column = np.divmod(np.flatnonzero(on_host(mask) & np.tri(self.width, k=-1, dtype=bool)), self.width)
        return np.array([first, first - first % self.width + column])

    def places(self, pairs: Numbers) -> tuple[Numbers, ...]:
        return pairs[0] // self.width, *(pairs % self.width)

    def of(self, pairs: Numbers) -> Numbers:
        rho: Numbers = on_host(self.cov[self.places(pairs)]) * self.inverse_std[pairs[0]] * self.inverse_std[pairs[1]]
        return rho

    def squares_without(self, pairs: Numbers) -> Any:
        if not pairs.size:
            return self.squares
        squares = self.xp.asarray(self.squares, device=self.cov.device, copy=True)
        squares[self.places(pairs)] = squares[self.places(pairs[::-1])] = 0
        return squares

    def stretch(self, variance: Numbers) -> Numbers | None:
        """Rounding or truncation can leave a correlation above 1, where the series diverges.

        The narrower unit of such a pair gets a factor that brings it back to 1. None if no unit needs one.
        """
        pairs, own = self.pairs_where(self.squares > LARGEST_CORRELATION**2), -variance * self.inverse_std**2
        if not (pairs.size or (own > LARGEST_CORRELATION).any()):
            return None
        factors: Numbers = np.where(own > LARGEST_CORRELATION, np.sqrt(own), 1)  # a negative variance, on both sides
        is_narrower = self.inverse_std[pairs] >= self.inverse_std[pairs[::-1]]
        np.maximum.at(factors, pairs[is_narrower], np.broadcast_to(abs(self.of(pairs)), pairs.shape)[is_narrower])
        return factors


class SeriesBound:
    """The bound on the error of each group's covariance, for series of up to `most` terms, but for `closed` pairs.

    The first term less its bound gives a norm that the covariance has at least. Variances are divided by the
    group's largest, since they are squared.
    """

    def __init__(
        self,
        rho: UnitCorrelations,
        found: Averages,
        variance: Numbers,
        most: int,
        allowance: Allowance,
        closed: Numbers,
    ) -> None:
        self.rho, self.squares, self.most, self.least_terms = (
            rho,
            rho.squares_without(closed),
            most,
            allowance.least_terms,
        )
        own = found.values[1, 0].reshape(-1, rho.width)
        size = np.maximum(own.max(1, keepdims=True), 1e-300)
        self.variance, self.groups = own / size, np.arange(len(own))
        summed = np.square(found.hermite[0, :most].reshape(most, *own.shape))
        self.summed = np.cumsum(np.divide(summed, size, out=summed), 0, out=summed)
        noise = allowance.negligible * np.minimum(variance.reshape(own.shape), allowance.widest) / size
        self.noise, self.powers = np.vecdot(noise, noise), rho.squares * rho.squares
        least = np.sqrt(self._total(rho.squares, self.summed[0])) - np.sqrt(self._total(self.powers, self._rest(1)))
        self.budget = allowance.tolerance**2 * (np.vecdot(self.variance, self.variance) + np.maximum(least, 0) ** 2)
        self.bent = self._bent_units()

    def _bent_units(self) -> Numbers | None:
        """(groups, count), or None for all. The others miss next to nothing even at rho = 1, and need no search."""
        rest = self._rest(1)
        is_linear = 2 * rest * rest.sum(1, keepdims=True) * self.rho.width <= LINEAR_SHARE * self.budget[:, None]
        count = max(self.rho.width - is_linear.sum(1).min(), 1)
        # More would not repay the copy.
        return np.argsort(is_linear, kind="stable")[:, :count] if count < 0.8 * self.rho.width else None

    def _rest(self, terms: Any) -> Any:
        return np.maximum(self.variance - self.summed[terms - 1, self.groups], 0)

    def _total(self, matrices: Any, weights: Numbers) -> Any:
        vectors = self.rho.moved(weights, matrices.dtype)
        return np.vecdot(on_host(vectors[:, None] @ matrices)[:, 0], weights)

    def _is_met(self, terms: Any) -> Any:
        """With rho^(2 terms + 2) in `powers`."""
        rest = self._rest(terms)
        missed = self._total(self.powers, rest if self.bent is None else np.take_along_axis(rest, self.bent, 1))
        return ~(missed > self.budget + (terms >= self.least_terms) * self.noise)

    def lengthen(self, lengths: Numbers, failed: int) -> None:
        """Each zero becomes the least length that meets the tolerance, if any does. Those up to `failed` do not."""
        xp, squares = self.rho.xp, self.squares
        if self.bent is not None:
            rows = self.bent + self.rho.width * self.groups[:, None]
            squares = squares.reshape(-1)[self.rho.width * rows[..., None] + self.bent[:, None]]
            self.powers = xp.empty_like(squares)
        if not failed:  # wide layers seldom need more than these, which take no logarithms
            xp.multiply(squares, squares, out=self.powers)
            for short in LENGTHS[:3]:
                self.powers *= squares
                lengths[(lengths == 0) & self._is_met(short)] = short
                if lengths.all():
                    return
        tried = np.array([length for length in LENGTHS[3:] if failed < length <= self.most])
        logarithms, lowest = xp.log(squares), self.rho.moved(-50, xp.float32)  # subnormal numbers are slow

        def suffices(terms: Numbers) -> Any:
            xp.multiply(logarithms, self.rho.moved(terms + 1, xp.float32)[:, None, None], out=self.powers)
            xp.exp(xp.maximum(self.powers, lowest, out=self.powers), out=self.powers)
            return self._is_met(terms)

        is_open = (lengths == 0) & suffices(tried[-1:])
        low, high = np.where(is_open, 0, len(tried) - 1), np.full(len(lengths), len(tried) - 1)
        while (low < high).any():
            middle = (low + high) // 2
            is_enough = suffices(tried[middle])
            low, high = np.where(is_enough, low, np.minimum(middle + 1, high)), np.where(is_enough, middle, high)
        lengths[is_open] = tried[high[is_open]]

    def beyond_share(self, is_failing: Numbers) -> Numbers:
        """The pairs of the failing groups that miss by more than an equal share of the tolerance."""
        rho, rest = self.rho, self._rest(self.most) * is_failing[:, None] * self.rho.width
        weights = rho.moved(rest / np.sqrt(self.budget + self.noise)[:, None], rho.squares.dtype)
        return rho.pairs_where(self.squares ** (self.most + 1) * weights[:, :, None] * weights[:, None, :] > 1)


def serve_differences(
    rho: UnitCorrelations, found: Averages, pairs: Numbers, least: Numbers, most: int
) -> tuple[Numbers, Numbers] | None:
    """Lengths from `least` on for near-collinear `pairs`, and the pairs that they leave to be integrated.

    Variances are exact and the series is cut, so the variance of a difference would have a floor. A group's length
    doubles until that is low enough, or few pairs are left. None if `most` terms are too few.
    """
    m, hermite, variance, lengths = rho.width, found.hermite[0], found.values[1, 0], least.copy()
    rounding, correlation = NEGLIGIBLE * variance.reshape(-1, m).max(1), rho.of(pairs)
    while lengths.max() <= most:
        groups, size, terms = pairs[0] // m, abs(correlation), lengths.max()
        rows = hermite[:terms] * (np.arange(terms)[:, None] < lengths.repeat(m))
        whole = np.sqrt(variance)[pairs].prod(0)
        rest = np.sqrt(np.maximum(variance - np.square(rows).sum(0), 0))[pairs].prod(0)
        bound = (size ** (lengths[groups] + 1) * rest - rounding[groups]) / DIFFERENCE_TOLERANCE
        # Half the variance of the difference is what the covariance lacks of `whole`. No function of two
        # Gaussians is more closely correlated than they are, nor more so than its series at rho = 1 allows.
        is_doubtful = bound > np.maximum(1 - size, 0) * whole
        if is_doubtful.any():
            by_group = rows.reshape(terms, -1, m).swapaxes(0, 1)
            odd, even = ((part.mT @ part)[rho.places(pairs)] for part in (by_group[:, ::2], by_group[:, 1::2]))
            is_doubtful &= bound > whole - abs(np.sign(correlation) * odd + even) - rest
        pairs, correlation = pairs[:, is_doubtful], correlation[is_doubtful]
        counts = np.bincount(pairs[0] // m, minlength=len(lengths))
        is_growing = (counts > np.where(lengths < USUAL_TERMS, 0, m)) & (lengths < MOST_TERMS)
        if not is_growing.any():
            return lengths, pairs
        doubled = np.minimum(2 * lengths, np.where(lengths < USUAL_TERMS, USUAL_TERMS, MOST_TERMS))
        lengths[is_growing] = doubled[is_growing]
    return None
