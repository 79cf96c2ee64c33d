"""The units of the columns, on which principal directions and fitted mixtures depend."""

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.statistics.cumulants import Cumulants, Subspace
from cumulantnet.runtime.statistics.disclosure import Floats
from cumulantnet.runtime.statistics.packing import index_tuples
from cumulantnet.runtime.statistics.statistics import Statistics

MOST_TABLE_COLUMNS = 32  # so few are never taken for pixels


def share_a_scale(low: Floats, high: Floats, mean: Floats, std: Floats) -> bool:
    """Whether columns with these ranges are pixels or the like, of which a rare one must not be blown up.

    Most of them reach the same full range, and each that stays far below it is mostly at one end of its own.
    """
    spans = high - low
    if (spans > 0).sum() <= MOST_TABLE_COLUMNS:
        return False
    is_sparse = np.minimum(mean - low, high - mean) <= std / 2
    is_fitting = (2 * spans >= spans.max()) | is_sparse | (spans == 0)
    return bool(np.median(spans[spans > 0]) >= 0.9 * spans.max() and is_fitting.all())


def standard_units(mean: Floats, std: Floats) -> Floats:
    """The standard deviations, but for constant columns, whose spread is rounding error."""
    return np.where(std > 1e-13 * np.abs(mean), std, np.maximum(np.abs(mean), 1))


def rescaled(stats: Statistics, offset: Tensor, unit: Tensor) -> Statistics:
    """The statistics of (x - offset) / unit. Both have an entry for each input, and then for each numeric target."""
    whole = stats.whole
    if reduced := whole.subspace:
        centre, basis = (reduced.centre - offset) / unit, reduced.basis / unit[:, None]
        residual = reduced.residual / _products(unit, 2)
        return stats.described_by(Subspace(centre, basis, reduced.cumulants, residual).lifted())
    higher = [whole.packed(order) / _products(unit, order) for order in range(2, whole.order + 1)]
    return stats.described_by(Cumulants.from_packed([(whole.mean - offset) / unit, *higher]))


def pooled_moments(stats: Statistics) -> tuple[Tensor, Tensor]:
    """The mean and the variance over all groups of each input, and then of each numeric target."""
    whole = stats.whole
    weights, means = stats.weights.double(), whole.mean.double()
    mean = weights @ means
    variance = weights @ (means - mean).square()
    if whole.order > 1 and (reduced := whole.subspace):
        basis, within = reduced.basis.double(), torch.tensordot(weights, reduced.cumulants.packed(2).double(), 1)
        variance += ((basis @ within) * basis).sum(-1) + reduced.residual.diagonal()
    elif whole.order > 1:
        variance += weights @ whole.packed(2).diagonal(dim1=-2, dim2=-1).double()
    return mean, variance.clamp(min=0)


def _products(unit: Tensor, order: int) -> Tensor:
    """The unit of each entry of a cumulant, as it is stored."""
    if order == 2:
        return torch.outer(unit, unit)
    return torch.from_numpy(unit.numpy()[index_tuples(len(unit), order)].prod(axis=1))
