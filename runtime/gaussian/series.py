"""The series in the correlation that sums parallel covariance lines: its argument and its length."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet.runtime.gaussian.averages import Averages, Route

Array = NDArray[Any]

TOLERANCE = 5e-5  # on the bound of the covariance's relative error, in Frobenius norm
FEWEST_TERMS = 2  # second derivatives by a zero covariance need the second term
CLOSE = 0.99  # above this correlation, the difference of two units magnifies the series' error a hundred times
NEGLIGIBLE = 1e-12  # of the variance that a unit would have where the activation is steep
_LARGEST_CORRELATION = 1.001
# With more units in all than these, and at least so many in a group, each group's series has a length of its own.
_MOST_UNITS_ALIKE, _LEAST_WIDTH_APART = 2048, 32


class Spreads(NamedTuple):
    """Each tensor is (groups * units,).

    Rounding or truncation can leave a correlation above 1, where the series diverges. The narrower unit of
    such a pair gets a stretch that brings it back to 1.
    """

    std: Tensor
    scale: Tensor  # the standard deviation, kept above the floor
    stretch: Tensor | None  # None if no unit needs one
    has_close_pairs: bool = False
    has_faint_units: bool = False  # below the floor, but not zero


class SeriesArgument(NamedTuple):
    """The argument of the series on the host: rho = cov inverse_std inverse_std."""

    cov: Array  # (groups, units, units)
    inverse_std: Array  # (groups * units,)
    route: Route

    def squares(self) -> Array:
        """rho^2 in float32, with zeros on the diagonal."""
        groups, width, _ = self.cov.shape
        inverse = self.inverse_std.astype(self.cov.dtype).reshape(groups, width)
        rho: Array = self.cov * inverse[:, :, None]
        rho *= inverse[:, None, :]
        rho.reshape(groups, -1)[:, :: width + 1] = 0
        return np.square(rho, out=rho).astype(np.float32, copy=False)

    def close_pairs(self, active: int) -> Array:
        """The places (2, pairs) among all groups' units of each close pair of a group's first `active` units."""
        if self.route is Route.COMPILED:
            from cumulantnet.runtime.gaussian import loops

            pairs = np.empty((2, 0), np.int64)
            pairs = np.empty((2, loops.close_pairs(self.cov, self.inverse_std, active, CLOSE, pairs)), np.int64)
            loops.close_pairs(self.cov, self.inverse_std, active, CLOSE, pairs)
            return pairs
        width = self.cov.shape[1]
        with np.errstate(all="ignore"):
            is_close = self.squares() > CLOSE**2
        is_close &= np.tri(width, k=-1, dtype=bool)
        is_close[:, active:] = False
        first, column = np.divmod(np.flatnonzero(is_close), width)
        return np.stack([first, first - first % width + column])

    def entries(self, pairs: Any) -> Any:
        """Where the pairs lie in the flattened covariance."""
        width = self.cov.shape[1]
        return pairs[0] * width + pairs[1] % width

    def correlations(self, pairs: Array) -> Array:
        rho: Array = self.cov.ravel()[self.entries(pairs)] * self.inverse_std[pairs[0]] * self.inverse_std[pairs[1]]
        return rho

    def both_entries(self, pairs: Array) -> Array:
        """The places of (r, s) and of (s, r), as (2, pairs)."""
        width = self.cov.shape[1]
        entries: Array = pairs * width + pairs[::-1] % width
        return entries


def spreads(cov: Tensor, floor: float, precision: torch.dtype, route: Route) -> Spreads:
    if route is Route.COMPILED:
        from cumulantnet.runtime.gaussian import loops

        rows = np.empty((3, cov.shape[0] * cov.shape[1]))
        is_stretched, has_close, has_faint = loops.spreads(cov.numpy(), floor, CLOSE, _LARGEST_CORRELATION, rows)
        stretch = torch.from_numpy(rows[2]) if is_stretched else None
        return Spreads(torch.from_numpy(rows[0]), torch.from_numpy(rows[1]), stretch, has_close, has_faint)
    if route is Route.DEVICE:
        deviation = cov.diagonal(dim1=1, dim2=2).to(precision).clamp(min=0).sqrt().flatten()
        floored = deviation.clamp(min=floor)
        return Spreads(deviation, floored, _stretch(cov, floored))
    with np.errstate(all="ignore"):
        variance = cov.numpy().diagonal(0, 1, 2).astype(float).ravel()
        std = np.sqrt(np.maximum(variance, 0))
        scale = np.maximum(std, floor)
        largest = np.sqrt(np.fmax.reduce(SeriesArgument(cov.numpy(), 1 / scale, route).squares(), axis=None))
    is_stretched = bool(largest > _LARGEST_CORRELATION or (variance < -_LARGEST_CORRELATION * floor**2).any())
    stretch = _stretch(cov, torch.from_numpy(scale)) if is_stretched else None
    has_faint = bool(std[std < floor].any())
    return Spreads(torch.from_numpy(std), torch.from_numpy(scale), stretch, bool(largest > CLOSE), has_faint)


def spreads_and_cov(cov: Tensor, floor: float, precision: torch.dtype, route: Route) -> tuple[Spreads, Tensor]:
    """As `SeriesArgument` holds them. A covariance that all groups share is read once, and as a rule not copied."""
    if route is not Route.COMPILED or cov.stride(0) or len(cov) == 1:
        cov = cov.contiguous()
        return spreads(cov, floor, precision, route), cov
    shared = cov[:1].contiguous()
    std, scale, stretch, has_close, has_faint = spreads(shared, floor, precision, route)
    stretch = None if stretch is None else stretch.repeat(len(cov))
    spread = Spreads(std.repeat(len(cov)), scale.repeat(len(cov)), stretch, has_close, has_faint)
    return spread, cov.contiguous() if has_close else shared.expand_as(cov)


def _stretch(cov: Tensor, scale: Tensor) -> Tensor:
    own, other = scale.view(len(cov), -1, 1), scale.view(len(cov), 1, -1)
    rho = (other >= own) * cov.abs() / own / other
    rho.diagonal(dim1=1, dim2=2).sqrt_()  # a negative variance is stretched on both sides
    excess = rho.amax(2)
    return excess.where(excess > _LARGEST_CORRELATION, 1).flatten()


class Allowance(NamedTuple):
    """The errors that the length need not answer for."""

    closed: bool  # those of close pairs, which have a closed form
    negligible: float  # one of this share of the input's variance,
    widest: float  # which counts up to here,
    least_terms: int  # in a series of at least this length


@functools.lru_cache(maxsize=16)
def _lengths(failed: int, most: int) -> Array:
    lengths = [max(FEWEST_TERMS, failed + 1 + failed // 6)]
    while lengths[-1] < most:
        lengths.append(min(most, lengths[-1] + 1 + lengths[-1] // 6))
    return np.array(lengths, np.int64)


def own_lengths(series: SeriesArgument) -> Array | None:
    """Room for the length of each group, where a few long series would make much work for the others."""
    groups, width, _ = series.cov.shape
    is_apart = groups > 1 and groups * width > _MOST_UNITS_ALIKE and width >= _LEAST_WIDTH_APART
    return np.zeros(groups, np.int64) if is_apart else None


def series_length(
    series: SeriesArgument, found: Averages, failed: int, most: int, allowance: Allowance, own: Array | None = None
) -> int:
    """The number of terms that meets the tolerance in every group, or 0 if `most` terms do not. `failed` do not.

    By Parseval, n terms leave a unit the remainder R = variance - sum of hermite^2, and miss at most
    |rho|^(n + 1) sqrt(R_r R_s) of an off-diagonal entry. The first term less that bound gives a norm that the
    covariance has at least. Variances are divided by the group's largest, since they are squared.

    Each zero of `own` becomes the length that its group needs, if that is no more than `most`.
    """
    hermite, variance, lengths = found.hermite.numpy()[0], found.values.numpy()[1, 0], _lengths(failed, most)
    closed = CLOSE + 1e-6 if allowance.closed else math.inf  # above any rounding in `close_pairs`
    if series.route is Route.COMPILED:
        from cumulantnet.runtime.gaussian import loops

        limits = TOLERANCE, closed, allowance.negligible, allowance.widest, allowance.least_terms
        cov, own = series.cov if series.cov.strides[0] else series.cov[:1], lengths[:0] if own is None else own
        return loops.series_length(cov, series.inverse_std, hermite, variance, lengths, *limits, own)

    with np.errstate(all="ignore"):
        variance = variance.reshape(len(series.cov), -1)
        size = np.maximum(variance.max(1, keepdims=True), 1e-300)
        summed, variance = np.square(hermite[:most].reshape(most, *variance.shape)), variance / size
        summed = np.cumsum(np.divide(summed, size, out=summed), 0, out=summed)

        def remainder(terms: Any) -> Any:
            return np.maximum(variance - summed[terms - 1, np.arange(len(variance))], 0).astype(np.float32)

        squares = series.squares()
        powers = squares * squares

        def total(matrix: Array, vector: Array) -> Any:
            return np.vecdot((vector[:, None] @ matrix)[:, 0], vector)

        least = np.sqrt(total(squares, summed[0].astype(np.float32))) - np.sqrt(total(powers, remainder(1)))
        budget = TOLERANCE**2 * (np.vecdot(variance, variance) + np.maximum(least, 0) ** 2)
        noise = allowance.negligible * np.minimum(series.cov.diagonal(0, 1, 2), allowance.widest, dtype=float) / size
        if allowance.closed:
            squares[squares > closed**2] = 0

        def is_met(terms: Any) -> Any:
            """For each group, with rho^(2 terms + 2) in `powers`. Groups of one length answer together."""
            allowed = budget + np.where(terms >= allowance.least_terms, np.vecdot(noise, noise), 0)
            met = ~(total(powers, remainder(terms)) > allowed)
            return met.all(keepdims=True) if own is None else met

        chosen = np.zeros(1, np.int64) if own is None else own
        for terms in range(FEWEST_TERMS, 5) if not failed else ():  # wide layers seldom need more
            powers *= squares
            chosen[(chosen == 0) & is_met(terms)] = terms
            if chosen.all():
                return int(chosen.max())
        logarithms = np.log(squares, out=squares)

        def suffices(terms: Array) -> Any:
            exponents = (terms + 1).astype(np.float32)[:, None, None]
            # The limit keeps clear of subnormal numbers, which are slow.
            np.exp(np.maximum(np.multiply(logarithms, exponents, out=powers), -50, out=powers), out=powers)
            return is_met(terms)

        is_open = (chosen == 0) & suffices(lengths[-1:])
        low, high = np.where(is_open, 0, len(lengths) - 1), np.full(len(chosen), len(lengths) - 1)
        while (low < high).any():
            middle = (low + high) // 2
            is_enough = suffices(lengths[middle])
            low, high = np.where(is_enough, low, np.minimum(middle + 1, high)), np.where(is_enough, middle, high)
        chosen[is_open] = lengths[high[is_open]]
        return int(chosen.max()) if chosen.all() else 0
