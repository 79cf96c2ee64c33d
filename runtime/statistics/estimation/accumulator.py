"""Cumulants by class from data that arrives in pieces, or is spread over machines."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base import memory
from cumulantnet.runtime.statistics.cumulants import Cumulants, PackedStorage
from cumulantnet.runtime.statistics.estimation.chunks import Chunk, ChunkSource, chunk_rows
from cumulantnet.runtime.statistics.estimation.clustering import FittedMixture
from cumulantnet.runtime.statistics.estimation.group_sizes import warn_of_small_groups
from cumulantnet.runtime.statistics.estimation.power_sums import Floats, PowerSums
from cumulantnet.runtime.statistics.moments import checked_order, k_statistics, series_bytes, working_bytes
from cumulantnet.runtime.statistics.packing import packed_size, unpack
from cumulantnet.runtime.statistics.statistics import Statistics

Group = tuple[Any, int]  # a label, and the number of a component of that class


class Accumulator:
    """Running sums from which the cumulants of each class follow, up to `order`.

    Its size does not grow with the samples. It pickles, and merging the accumulators of shards gives the
    result of one pass over all the data, to rounding.
    """

    def __init__(self, order: int = 2) -> None:
        self._order = checked_order(order)
        self._width: int | None = None
        self._groups: dict[Group, PowerSums] = {}

    @property
    def order(self) -> int:
        return self._order

    @property
    def count(self) -> int:
        """The number of samples so far."""
        return round(sum(sums.weight for sums in self._groups.values()))

    def update(self, samples: Any, labels: Any = None) -> Accumulator:
        """Add samples in any form that `estimate` takes, and return self. A refused call adds none."""
        source = ChunkSource(samples, labels)
        if not self._groups:
            require_room(source.width, self._order, source.classes)
        chunks = iter(source)
        ahead = list(itertools.islice(chunks, 2))
        apart = self if len(ahead) < 2 else Accumulator(self._order)  # a later chunk may yet be refused
        for chunk in itertools.chain(ahead, chunks):
            apart._add(chunk)
        return self if apart is self else self.merge(apart)

    def merge(self, other: Accumulator) -> Accumulator:
        """Add the samples that `other` has seen, and return self. `other` is left as it is."""
        if not isinstance(other, Accumulator) or other._order != self._order:
            raise CumulantNetError(f"an accumulator of order {self._order} cannot merge with {other!r:.80}")
        if other._width is not None:
            self._admit(other._width, other._groups)
        for group, sums in other._groups.items():
            if group not in self._groups:
                self._groups[group] = PowerSums(sums.centre, self._order)
            self._groups[group].merge(sums)
        return self

    def statistics(self, *, unbiased: bool = False) -> Statistics:
        """Plug-in cumulants by class, or k-statistics if `unbiased`. More samples may be added afterwards."""
        stats = self._statistics(unbiased)
        warn_of_small_groups(stats)
        return stats

    def _statistics(self, unbiased: bool) -> Statistics:
        if self._width is None:
            raise CumulantNetError("there are no samples")
        groups = sorted(self._groups)
        if unbiased:
            self._require_k_statistics()
        classes, index = np.unique([0 if label is None else label for label, _ in groups], return_inverse=True)
        counts = torch.tensor([self._groups[group].weight for group in groups], dtype=torch.float64)
        cumulants = self._cumulants(self._width, groups, unbiased)
        stats = Statistics(cumulants, counts / counts.sum(), None, classes[index], count=self.count)
        stats._unbiased = unbiased
        return stats

    def __repr__(self) -> str:
        classes = len({label for label, _ in self._groups})
        return f"Accumulator(order={self._order}, width={self._width}, classes={classes}, count={self.count})"

    def _add(self, chunk: Chunk, mixtures: Mapping[Any, FittedMixture] | None = None) -> None:
        """A class that has a mixture shares each of its samples out among the components."""
        mixtures = mixtures or {}
        classes = dict(chunk.classes())
        shares = {label: mixtures[label].shares(rows) for label, rows in classes.items() if label in mixtures}
        groups = [(label, 0) for label in classes if label not in shares]
        for label, table in shares.items():
            groups += [(label, int(component)) for component in np.flatnonzero(table.any(0))]
        self._admit(chunk.samples.shape[1], groups)
        for label, component in groups:
            if label in shares:
                weights = shares[label][:, component]
                self._add_to((label, component), classes[label][weights > 0], weights[weights > 0])
            else:
                self._add_to((label, component), classes[label], None)

    def _add_to(self, group: Group, samples: Floats, weights: Floats | None) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # an overflow is refused when the result is read
            if group not in self._groups:
                self._groups[group] = PowerSums.around(samples, self._order)
            self._groups[group].add(samples, weights)

    def _admit(self, width: int, groups: Iterable[Group]) -> None:
        """Every refusal comes from here, before anything has changed."""
        if self._width not in (None, width):
            raise CumulantNetError(f"these samples have {width} inputs, but the earlier ones have {self._width}")
        if new := set(groups) - self._groups.keys():
            labels = [label for label, _ in (*self._groups, *new)]
            if len({label is None for label in labels}) > 1:
                raise CumulantNetError("samples with labels and samples without cannot be accumulated together")
            if len({isinstance(label, str) for label in labels}) > 1:
                raise CumulantNetError("labels mix text with other values, so they cannot be sorted")
            require_room(width, self._order, len(labels), held=len(self._groups))
        self._width = width

    def _require_k_statistics(self) -> None:
        require_unbiased_order(self._order)
        for (label, _), sums in self._groups.items():
            if sums.weight < self._order:
                whose = "the data" if label is None else f"class {label!r}"
                raise CumulantNetError(
                    f"unbiased estimates of order {self._order} need at least {self._order} samples a class, "
                    f"but {whose} has {sums.weight:.0f}"
                )

    def _cumulants(self, width: int, groups: list[Group], unbiased: bool) -> Cumulants:
        shapes = [(width, width) if n == 2 else (packed_size(width, n),) for n in range(1, self._order + 1)]
        forms = [torch.empty(len(groups), *shape, dtype=torch.float64) for shape in shapes]
        for row, sums in enumerate(self._groups[group] for group in groups):
            series = k_statistics(sums.cumulants(), sums.weight) if unbiased else sums.cumulants()
            for order, form in enumerate(forms, 1):
                form[row] = unpack(series[order], width, 2) if order == 2 else series[order]
            if not all(cumulant.isfinite().all() for cumulant in series):
                raise CumulantNetError(f"the samples' powers of order {self._order} overflow float64: scale them down")
        return Cumulants.stored(PackedStorage(tuple(forms), is_private=True))


def require_unbiased_order(order: int) -> None:
    if order > 4:
        raise CumulantNetError(f"unbiased estimates (k-statistics) go up to order 4, not {order}")


def footprint(width: int, order: int, groups: int, copies: int = 1) -> int:
    """Peak bytes of an estimate: `copies` sets of sums, the result, and working space."""
    result = series_bytes(width, order) + (8 * width**2 if order > 1 else 0)
    chunks = 5 * 8 * width * chunk_rows(width)
    return groups * (copies * series_bytes(width, order) + result) + working_bytes(width, order) + chunks


def require_room(width: int, order: int, groups: int, *, held: int = 0, copies: int = 1) -> None:
    """Refuse an estimate that cannot fit, with the rank that would. `held` groups have their sums."""
    needed = footprint(width, order, groups, copies) - held * series_bytes(width, order)
    if memory.fits(needed):
        return
    room = memory.available_memory() // 2  # training needs the other half
    rank = bisect.bisect_right(range(1, width), room, key=lambda rank: footprint(rank, order, groups, copies))
    if rank and footprint(width, 2, 1) < room:
        advice = f"Keep the cumulants in a principal subspace: rank={rank} (--rank {rank}) or lower would fit."
    else:
        advice = "No rank would fit either: use fewer inputs, classes or components."
    what = f"estimating order {order} on {width} inputs for {groups} group{'s' * (groups != 1)}"
    memory.require_memory(needed, what, advice)
