"""Statistics under a change of units, on which principal directions and fitted mixtures depend."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cumulantnet.runtime.estimation.chunks import Chunk, Source
from cumulantnet.runtime.estimation.estimation import estimate
from cumulantnet.runtime.statistics.cumulants import Cumulants, Subspace
from cumulantnet.runtime.statistics.packing import index_tuples
from cumulantnet.runtime.statistics.statistics import Statistics


def rescaled(stats: Statistics, offset: Tensor, unit: Tensor) -> Statistics:
    """The statistics of (x - offset) / unit, both (inputs,)."""
    if reduced := stats.subspace:
        cumulants = Subspace(
            (reduced.centre - offset) / unit,
            reduced.basis / unit[:, None],
            reduced.cumulants,
            reduced.residual / _products(unit, 2),
        )._lifted()
    else:
        orders = range(2, stats.cumulants.order + 1)
        higher = [stats.cumulants._packed(order) / _products(unit, order) for order in orders]
        cumulants = Cumulants._trusted([(stats.cumulants.mean - offset) / unit, *higher])
    return Statistics(
        cumulants,
        stats.weights,
        stats.targets,
        stats.labels,
        class_names=stats.class_names,
        input_names=stats.input_names,
    )


def estimate_in_units(unit: Tensor | None, samples: Any, labels: Any, **options: Any) -> Statistics:
    """As `estimate`, but the subspace and the mixtures are fitted to samples / unit."""
    if unit is None:
        return estimate(samples, labels, **options)
    return rescaled(estimate(_Divided(samples, labels, unit), **options), torch.zeros_like(unit), 1 / unit)


class _Divided(Source):
    """Chunk by chunk, since the samples may not fit in memory."""

    def __init__(self, samples: Any, labels: Any, unit: Tensor) -> None:
        super().__init__(samples, labels)
        self._unit = unit.numpy()

    def _pieces(self) -> Iterator[Chunk]:
        return (Chunk(piece.samples / self._unit, piece.labels) for piece in super()._pieces())


def _products(unit: Tensor, order: int) -> Tensor:
    """The unit of each entry of a cumulant, as it is stored."""
    if order == 2:
        return torch.outer(unit, unit)
    return torch.from_numpy(unit.numpy()[index_tuples(len(unit), order)].prod(axis=1))
