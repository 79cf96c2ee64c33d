"""An endless supply of fresh batches from Gaussian groups, for training. No covariance is lifted from its subspace."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.draws import covariance_factor
from cumulantnet.runtime.statistics.estimation.units import pooled_moments
from cumulantnet.runtime.statistics.statistics import Statistics

# Each group costs one matrix product a block, so a block holds many batches.
_BLOCK_ENTRIES, _BLOCK_ROWS, _ROWS_A_GROUP = 2**22, 2**14, 2**9
_RARE = 0.005


class Flags(NamedTuple):
    """The columns that take only two values, such as 0 and 1, with the lower and the higher value of each."""

    columns: Tensor
    low: Tensor
    high: Tensor


def flags_of(stats: Statistics, samples: NDArray[Any] | None = None) -> Flags | None:
    """A column with the values a and b has the variance (m - a)(b - m) in every group, where its mean is m.

    The values are looked for at 0 and 1, at the extremes of `samples`, and by a fit over many groups.
    None if every flag is as rare as a pixel at the rim of images, or the statistics come from no rows.
    """
    whole = stats.whole
    if stats.count is None or whole.order < 2:
        return None
    mean, variance = (each.detach().cpu().numpy() for each in pooled_moments(stats))
    means, variances = mean[None], variance[None]  # a subspace keeps only those of all the rows
    if not whole.subspace:
        means = whole.mean.detach().cpu().double().numpy()
        variances = whole.packed(2).detach().diagonal(dim1=1, dim2=2).cpu().double().numpy()
    guesses: list[tuple[Any, Any, float]] = [(0.0, 1.0, 1e-3)]
    if samples is not None:
        targets = 0, whole.width - samples.shape[1]
        least, most = (np.pad(each.astype(float), targets) for each in (samples.min(0), samples.max(0)))
        guesses.append((least, most, 1e-3))
    if len(means) > 3:  # fewer would fit by chance
        least, most = _fitted_values(means - mean, variances) + mean
        guesses.append((least, most, 1e-5))
    low, high = np.full((2, whole.width), np.nan)
    for a, b, tolerance in reversed(guesses):
        fits = np.abs(variances - (means - a) * (b - means)).max(0) < tolerance * variance
        low, high = np.where(fits, a, low), np.where(fits, b, high)
    if not (variance > _RARE * (high - low) ** 2).any():
        return None
    columns = np.flatnonzero(low < high)
    return Flags(*map(torch.from_numpy, (columns, low[columns], high[columns])))


def _fitted_values(means: NDArray[np.float64], variances: NDArray[np.float64]) -> NDArray[np.float64]:
    """(2, width): a and b from the line E[x^2] = (a + b) m - a b through the groups, or NaN."""
    squares, centred = variances + means**2, means - means.mean(0)
    with np.errstate(all="ignore"):
        middle = (centred * squares).sum(0) / np.square(centred).sum(0) / 2
        half = np.sqrt(middle**2 + (squares - 2 * middle * means).mean(0))
    return np.stack([middle - half, middle + half])


class Draws:
    """Rows from the mixture of the groups' means and covariances, in the type and on the device of `like`.

    `spread` multiplies each row's Gaussian noise. `flags` take only their own two values, unless there is a subspace.
    """

    def __init__(
        self,
        cumulants: Cumulants,
        weights: Tensor,
        like: Tensor,
        seed: int,
        spread: float = 1.0,
        flags: Flags | None = None,
    ) -> None:
        subspace = cumulants.subspace
        held = subspace.cumulants if subspace else cumulants
        self._weights = weights.detach().cpu().double().numpy()
        self._weights = self._weights / self._weights.sum()
        self._random = np.random.default_rng(seed)
        self._normal = torch.Generator().manual_seed(int(self._random.integers(2**63)))
        self._means = held.mean.detach().to(like)
        self._factors: list[Tensor] = []
        self._flags = None if subspace else flags
        self._flag_factors: tuple[Any, ...] = ()
        self._deviations = None  # of independent inputs
        if held.noise_std is not None and held.order > 1:
            self._deviations = (spread * held.noise_std.detach()).to(like).expand_as(self._means)
        elif held.order > 1:
            require_memory(self._means.nbytes * held.width, f"drawing from {len(weights)} groups", "Use a lower rank.")
            covs = held.packed(2).detach().unbind()
            if self._flags:
                self._flag_factors, covs = zip(*(_given_flags(cov, self._flags.columns) for cov in covs), strict=True)
            self._factors = [(spread * covariance_factor(cov)).to(like) for cov in covs]
        self._frame, self._residual = None, None
        if subspace:
            self._frame = subspace.centre.detach().to(like), subspace.basis.detach().T.to(like)
            self._residual = (spread * covariance_factor(subspace.residual)).to(like) if held.order > 1 else None
        self._block = min(_BLOCK_ROWS, _BLOCK_ENTRIES // held.width, _ROWS_A_GROUP * len(weights))
        self._rows, self._groups = self._means[:0], torch.empty(0, dtype=torch.long, device=like.device)

    def take(self, count: int) -> tuple[Tensor, Tensor]:
        """(count, width) new rows, and the (count,) group of each."""
        if len(self._rows) < count:
            self._refill(max(count, self._block))
        rows, groups = self._rows[:count], self._groups[:count]
        self._rows, self._groups = self._rows[count:], self._groups[count:]
        if self._frame:
            rows = torch.addmm(self._frame[0], rows, self._frame[1])
        if self._residual is not None:
            rows.addmm_(self._noise(count, len(self._residual)), self._residual)
        return rows, groups

    def _refill(self, count: int) -> None:
        sizes = self._random.multinomial(count, self._weights)
        groups = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)).to(self._means.device)
        rows = self._means[groups]
        if self._deviations is not None:
            rows.addcmul_(self._noise(count, rows.shape[1]), self._deviations[groups])
        for part, of_flags in zip(rows.split(sizes.tolist()), self._flag_factors, strict=False):
            if len(part):
                part.copy_(torch.from_numpy(self._with_flags(part[0].cpu().double().numpy(), of_flags, len(part))))
        for part, factor in zip(rows.split(sizes.tolist()), self._factors, strict=False):
            if len(part):
                part.addmm_(self._noise(len(part), len(factor)), factor)
        order = torch.from_numpy(self._random.permutation(count)).to(groups)
        self._rows, self._groups = rows[order], groups[order]

    def _with_flags(self, mean: NDArray[np.float64], slopes: NDArray[np.float64], count: int) -> NDArray[np.float64]:
        """Each flag is drawn with its linear regression on the earlier ones as its mean, which keeps the covariance."""
        assert self._flags
        columns, low, high = (each.numpy() for each in self._flags)
        values, surprises = np.empty((2, len(columns), count))
        thresholds = self._random.uniform(low, high, (count, len(columns))).T
        for at, column in enumerate(columns):
            expected = mean[column] + slopes[:at, column] @ surprises[:at]
            values[at] = np.where(thresholds[at] < expected, high[at], low[at])
            surprises[at] = values[at] - expected
        rows: NDArray[np.float64] = mean + surprises.T @ slopes
        rows[:, columns] = values.T
        return rows

    def _noise(self, count: int, width: int) -> Tensor:
        """Drawn on the CPU in float32, which is fastest, so that a seed gives the same rows in every type."""
        return torch.randn(count, width, generator=self._normal, dtype=torch.float32, device="cpu").to(self._means)


def _given_flags(cov: Tensor, columns: Tensor) -> tuple[NDArray[np.float64], Tensor]:
    """The (flags, width) slopes on what is new in each flag, and the covariance that the flags leave."""
    rest = cov.cpu().double().numpy().copy()
    slopes, variances = np.zeros((len(columns), len(rest))), rest.diagonal().copy()
    for at, column in enumerate(columns.tolist()):
        # The last level of a one-hot group follows from the others.
        if rest[column, column] > 1e-4 * variances[column] + 1e-9 * variances[columns].max():
            slopes[at] = rest[column] / rest[column, column]
            rest -= np.outer(slopes[at], rest[column])
    rest[columns.numpy()], rest[:, columns.numpy()] = 0, 0
    return slopes, torch.from_numpy(rest).to(cov.dtype)
