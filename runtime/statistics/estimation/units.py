"""Statistics under a change of units, on which principal directions and fitted mixtures depend."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cumulantnet.runtime.statistics.cumulants import Cumulants, Subspace
from cumulantnet.runtime.statistics.estimation.chunks import Chunk, ChunkSource
from cumulantnet.runtime.statistics.estimation.estimation import estimate
from cumulantnet.runtime.statistics.estimation.targets import source_of
from cumulantnet.runtime.statistics.packing import index_tuples
from cumulantnet.runtime.statistics.statistics import Statistics


def rescaled(stats: Statistics, offset: Tensor, unit: Tensor) -> Statistics:
    """The statistics of (x - offset) / unit. Both have an entry for each input, and then for each numeric target."""
    whole = stats.whole
    if reduced := whole.subspace:
        centre, basis = (reduced.centre - offset) / unit, reduced.basis / unit[:, None]
        return stats._with(Subspace(centre, basis, reduced.cumulants, reduced.residual / _products(unit, 2)).lifted())
    higher = [whole.packed(order) / _products(unit, order) for order in range(2, whole.order + 1)]
    return stats._with(Cumulants.from_packed([(whole.mean - offset) / unit, *higher]))


def pooled_moments(stats: Statistics) -> tuple[Tensor, Tensor]:
    """The mean and the variance over all groups of each input, and then of each numeric target."""
    whole = stats.whole
    weights, means = stats.weights.double(), whole.mean.double()
    mean = weights @ means
    variance = weights @ (means - mean).square()
    if whole.order > 1 and (reduced := whole.subspace):
        basis, within = reduced.basis.double(), torch.tensordot(weights, reduced.cumulants.cov.double(), 1)
        variance += ((basis @ within) * basis).sum(-1) + reduced.residual.diagonal()
    elif whole.order > 1:
        variance += weights @ whole.cov.diagonal(dim1=-2, dim2=-1).double()
    return mean, variance.clamp(min=0)


def estimate_in_units(
    unit: Tensor | None, samples: Any, labels: Any, targets: Any = None, **options: Any
) -> Statistics:
    """As `estimate`, but the subspace and the mixtures are fitted to samples / unit."""
    if unit is None:
        return estimate(samples, labels, targets=targets, **options)
    source = source_of(samples, labels, targets)
    unit = torch.cat([unit, unit.new_ones(source.targets)])
    return rescaled(estimate(_Divided(source, unit), **options), torch.zeros_like(unit), 1 / unit)


class _Divided(ChunkSource):
    """Chunk by chunk, since the samples may not fit in memory."""

    def __init__(self, source: ChunkSource, unit: Tensor) -> None:
        self.width, self.classes, self.targets = source.width, source.classes, source.targets
        self.repeatable, self._source, self._unit = source.repeatable, source, unit.numpy()

    def _pieces(self) -> Iterator[Chunk]:
        return (Chunk(piece.samples / self._unit, piece.labels) for piece in self._source._pieces())


def _products(unit: Tensor, order: int) -> Tensor:
    """The unit of each entry of a cumulant, as it is stored."""
    if order == 2:
        return torch.outer(unit, unit)
    return torch.from_numpy(unit.numpy()[index_tuples(len(unit), order)].prod(axis=1))
