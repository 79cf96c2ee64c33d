"""Densities of one output unit, built from its cumulants, and what follows from them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.polynomial import hermite_e
from numpy.typing import ArrayLike, NDArray
from scipy import special

from cumulantnet._base.errors import CumulantNetError, ValidityError
from cumulantnet._base.pickling import public
from cumulantnet.runtime.base.checks import checked_weights, whole_number
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics

Array = NDArray[np.float64]

_REACH = 40.0  # standard deviations beyond which a Gaussian underflows
_POINT_WIDTH = 1e-150  # stands in for the standard deviation of a point mass
MOST_BINS = 1_000_000
_THRESHOLD = 0.5  # Eq. 41


def as_array(values: ArrayLike | torch.Tensor, what: str) -> Array:
    try:
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu().double().numpy()
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise CumulantNetError(f"{what} must be numbers: {error}") from error


def finite_vector(values: ArrayLike | torch.Tensor, what: str) -> Array:
    """Values of shape (count,) or (count, 1), as (count,)."""
    array = as_array(values, what)
    if array.ndim == 0 or array.size == 0 or array.size != len(array):
        raise CumulantNetError(f"{what} must have the shape (count,) or (count, 1), not {array.shape}")
    if not np.isfinite(array).all():
        raise CumulantNetError(f"{what} must be finite")
    return array.reshape(-1)


def _normal(x: Array) -> Array:
    return np.asarray(np.exp(-x * x / 2) / np.sqrt(2 * np.pi))


@dataclass(frozen=True, eq=False)
class _Hill:
    """N(mean, std^2) times max(0, sum_n series[n] He_n), normalised: Eqs. 98 and 99."""

    mean: float
    std: float
    series: Array

    def pdf(self, points: Array) -> Array:
        x = self._standardised(points)
        return _normal(x) * np.maximum(hermite_e.hermeval(x, self.series), 0) / (self.std * self._total())

    def mass(self, lower: Array, upper: Array) -> Array:
        return self._clipped_integral(self._standardised(lower), self._standardised(upper)) / self._total()

    def _standardised(self, points: Array) -> Array:
        return np.clip((points - self.mean) / self.std, -_REACH, _REACH)

    def _total(self) -> float:
        return float(self._clipped_integral(np.array(-_REACH), np.array(_REACH)))

    def _clipped_integral(self, lower: Array, upper: Array) -> Array:
        # A cut where the sign does not change is harmless, so complex roots need no sorting out.
        roots = hermite_e.hermeroots(hermite_e.hermetrim(self.series, 1e-30)).real
        cuts = np.unique(np.clip([-_REACH, 0, _REACH, *roots], -_REACH, _REACH))
        left, right = cuts[:-1], cuts[1:]
        a, b = np.clip(lower[..., None], left, right), np.clip(upper[..., None], left, right)
        # Each tail is measured from its own end, where the distribution function keeps its digits.
        pieces = np.where(left < 0, special.ndtr(b) - special.ndtr(a), special.ndtr(-a) - special.ndtr(-b))
        if len(self.series) > 1:  # the integral of N He_n is -N He_(n-1)
            pieces += _normal(a) * hermite_e.hermeval(a, self.series[1:])
            pieces -= _normal(b) * hermite_e.hermeval(b, self.series[1:])
        return np.asarray(np.maximum(pieces, 0).sum(-1))


@public(_Hill, module="cumulantnet.densities")
@dataclass(frozen=True, eq=False)
class Density:
    """The distribution of one output unit: a weighted sum with one term for each group.

    Made by `gaussian`, `mixture` and `edgeworth`.
    """

    weights: Array
    _hills: tuple[_Hill, ...]

    def __repr__(self) -> str:
        return f"Density(weights={np.round(self.weights, 4).tolist()})"

    def pdf(self, points: ArrayLike | torch.Tensor) -> Array:
        at = as_array(points, "points")
        return np.tensordot(self.weights, [hill.pdf(at) for hill in self._hills], 1)

    def cdf(self, points: ArrayLike | torch.Tensor) -> Array:
        return self._mass(np.array(-np.inf), as_array(points, "points"))

    def given(self, groups: ArrayLike | torch.Tensor) -> "Density":
        """The density within some groups, such as one class's components: indices or a boolean mask."""
        try:
            chosen = np.atleast_1d(np.arange(len(self._hills))[np.asarray(groups)])
        except IndexError as error:
            raise CumulantNetError(f"cannot choose these of {len(self._hills)} groups: {error}") from error
        weights = self.weights[chosen]
        if not weights.sum() > 0:
            raise CumulantNetError("the chosen groups have no weight")
        return replace(self, weights=weights / weights.sum(), _hills=tuple(self._hills[i] for i in chosen))

    def _mass(self, lower: Array, upper: Array) -> Array:
        return np.tensordot(self.weights, [hill.mass(lower, upper) for hill in self._hills], 1)


def _marginal(cumulants: Cumulants, order: int, output: int) -> Array:
    """One cumulant of one unit for each group; zero if that order is not held."""
    if order > cumulants.order:
        return np.zeros(cumulants.batch_shape).reshape(-1)
    entries = cumulants[order]
    for _ in range(order):
        entries = entries[..., output]
    return finite_vector(entries.reshape(-1), "the cumulants")


def _group_weights(weights: ArrayLike | torch.Tensor | None, groups: int) -> Array:
    if weights is None and groups > 1:
        raise CumulantNetError(f"the cumulants hold {groups} groups: use mixture or edgeworth with weights")
    shares = as_array(checked_weights([1.0] if weights is None else weights, groups), "weights")
    return np.asarray(shares / shares.sum())


def _require_cumulants(cumulants: object) -> None:
    if not isinstance(cumulants, Cumulants):
        raise CumulantNetError(f"expected Cumulants, as propagate returns, not {type(cumulants).__name__}")


def _density(cumulants: Cumulants, weights: ArrayLike | torch.Tensor | None, output: int, top: int) -> Density:
    _require_cumulants(cumulants)
    if not isinstance(output, int | np.integer) or not 0 <= output < cumulants.width:
        raise CumulantNetError(f"output must be one of 0 to {cumulants.width - 1}, not {output!r}")
    orders = min(top, cumulants.order)
    hills = []
    for mean, variance, *higher in np.transpose(
        [_marginal(cumulants, order, output) for order in range(1, max(orders, 2) + 1)]
    ):
        if variance < 0:
            raise ValidityError(f"output {output} has the variance {variance:.3g}, and so no density")
        series = [1.0]
        if higher and variance > 0:
            skewness = higher[0] / variance**1.5
            series += [0, 0, skewness / 6]
            if orders == 4:
                series += [higher[1] / variance**2 / 24, 0, skewness**2 / 72]
        hills.append(_Hill(mean, max(np.sqrt(variance), _POINT_WIDTH), np.array(series)))
    return Density(_group_weights(weights, len(hills)), tuple(hills))


def gaussian(cumulants: Cumulants, *, output: int = 0) -> Density:
    """The Gaussian with the mean and variance of one unit, for cumulants of a single group."""
    return _density(cumulants, None, output, top=2)


def mixture(cumulants: Cumulants, weights: ArrayLike | torch.Tensor, *, output: int = 0) -> Density:
    """One Gaussian for each group, weighted (Eqs. 43-46)."""
    return _density(cumulants, weights, output, top=2)


def edgeworth(cumulants: Cumulants, weights: ArrayLike | torch.Tensor | None = None, *, output: int = 0) -> Density:
    """Each group's Gaussian, corrected by orders 3 and 4 as far as they are held (Eqs. 98-99).

    Negative parts are cut off, and each group is normalised again.
    """
    return _density(cumulants, weights, output, top=4)


def relative_kl(samples: ArrayLike | torch.Tensor, density: Density, *, bins: int = 100, floor: float = 1e-12) -> float:
    """The divergence of a density from the samples' histogram, over the histogram's entropy (Eq. 32).

    The bins span the samples. A bin to which the density gives less mass than `floor` counts as `floor`,
    so that one sample where a clipped density is zero does not make the result infinite.
    """
    values = finite_vector(samples, "samples")
    bins = whole_number(bins, "bins", 2, MOST_BINS)
    if values.min() == values.max():
        raise CumulantNetError("all samples are equal, so their histogram has no entropy")
    counts, edges = np.histogram(values, np.linspace(values.min(), values.max(), bins + 1))
    observed = counts / len(values)
    predicted = np.maximum(density._mass(edges[:-1], edges[1:]), floor)
    return float(special.rel_entr(observed, predicted).sum() / special.entr(observed).sum())


def output_targets(outputs: Cumulants, stats: Statistics) -> Array:
    """The targets, (groups, outputs), once they are known to belong to these output cumulants."""
    _require_cumulants(outputs)
    if stats.joint:
        raise CumulantNetError("this needs one target a group, and in a regression the targets vary within each")
    targets = as_array(stats.targets, "targets")
    if targets.shape != (*outputs.batch_shape, outputs.width):
        raise CumulantNetError(
            f"the targets have the shape {targets.shape}, but the output means {tuple(outputs.mean.shape)}: "
            "pass propagate(model, stats.cumulants)"
        )
    return targets


def predicted_accuracy(outputs: Cumulants, stats: Statistics, *, edgeworth: bool = False) -> float:
    """The share of inputs that get the right class, from the output cumulants of each group.

    One output is cut at 0.5 (Eq. 41). Among several the largest wins (Eq. 80): they are taken as jointly
    Gaussian, and the integral is by Sobol points, to about 1e-3.
    """
    targets = output_targets(outputs, stats)
    if outputs.width == 1:
        density = _density(outputs, stats.weights, 0, top=4 if edgeworth else 2)
        below = np.array([hill.mass(np.array(-np.inf), np.array(_THRESHOLD)) for hill in density._hills])
        return float(density.weights @ np.where(targets[:, 0] < _THRESHOLD, below, 1 - below))
    if edgeworth:
        raise CumulantNetError(f"an Edgeworth density describes one output, and there are {outputs.width}")
    return float(_group_weights(stats.weights, len(targets)) @ _chances_of_winning(outputs, targets.argmax(1)))


def _chances_of_winning(outputs: Cumulants, winners: NDArray[np.intp]) -> Array:
    """For each group, the probability that its own unit has the largest output."""
    means = as_array(outputs.mean, "the means")
    covariances = np.zeros((*means.shape, outputs.width))
    if outputs.order > 1:
        covariances = as_array(outputs.cov, "the covariances")
    if not (np.isfinite(means).all() and np.isfinite(covariances).all()):
        raise CumulantNetError("the cumulants must be finite")
    variances, axes = np.linalg.eigh(covariances)
    if (variances[:, 0] < -1e-4 * np.abs(variances).max(1)).any():
        raise ValidityError(f"an output covariance has the eigenvalue {variances.min():.3g}, and so no density")
    uniform = torch.quasirandom.SobolEngine(outputs.width, scramble=True, seed=0).draw(2**15, dtype=torch.float64)
    normal = special.ndtri(uniform.numpy().clip(1e-12, 1 - 1e-12))
    factors = axes * np.sqrt(variances.clip(0))[:, None, :]
    return np.array(
        [
            np.mean((mean + normal @ factor.T).argmax(1) == winner)
            for mean, factor, winner in zip(means, factors, winners, strict=True)
        ]
    )
