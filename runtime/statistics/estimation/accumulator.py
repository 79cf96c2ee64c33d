"""Cumulants by class from data that arrives in pieces, or is spread over machines."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.pickling import public
from cumulantnet._base.progress import progress
from cumulantnet.runtime.base import memory
from cumulantnet.runtime.base.names import Names, matched
from cumulantnet.runtime.statistics.cumulants import Cumulants, PackedStorage
from cumulantnet.runtime.statistics.disclosure import Extremes, Provenance
from cumulantnet.runtime.statistics.estimation.chunks import (
    Chunk,
    ChunkSource,
    ColumnSurvey,
    chunk_rows,
    gathered,
    gathered_rows,
)
from cumulantnet.runtime.statistics.estimation.clustering import FittedMixture
from cumulantnet.runtime.statistics.estimation.power_sums import PowerSums
from cumulantnet.runtime.statistics.labels import check_classes
from cumulantnet.runtime.statistics.moments import checked_order, k_statistics, series_bytes, working_bytes
from cumulantnet.runtime.statistics.packing import packed_size, unpack
from cumulantnet.runtime.statistics.statistics import Statistics

Group = tuple[Any, int]  # a label, and the number of a component of that class


@public(PowerSums)
class Accumulator:
    """Running sums from which the cumulants of each class follow, up to `order`.

    Its size does not grow with the samples. It pickles, and merging the accumulators of shards gives the
    result of one pass over all the data, to rounding. Named columns are put in the order in which they first came.
    """

    def __init__(self, order: int = 2) -> None:
        self._order = checked_order(order)
        self._width: int | None = None
        self._names: Names | None = None
        self._digest = ""
        self._groups: dict[Group, PowerSums] = {}
        self._extremes: dict[Group, Extremes] = {}

    @property
    def order(self) -> int:
        return self._order

    @property
    def count(self) -> int:
        """The number of samples so far."""
        return round(sum(sums.weight for sums in self._groups.values()))

    def update(self, samples: Any, labels: Any = None) -> Accumulator:
        """Add samples in any form that `estimate` takes, and return self. A refused call adds none."""
        source, survey = ChunkSource(samples, labels), ColumnSurvey()
        if not self._groups:
            require_sums_fit(source.width, self._order, len(source.class_rows))
        columns = matched(self._names, source.input_names, sides=("the accumulator", "the new data"))
        chunks = gathered(survey.seeing(source))
        ahead = list(itertools.islice(chunks, 2))
        apart = self if len(ahead) < 2 else Accumulator(self._order)  # a later chunk may yet be refused
        for chunk in itertools.chain(ahead, chunks):
            apart.add(Chunk(chunk.samples[:, columns], chunk.labels) if columns else chunk)
        if apart is not self:
            self.merge(apart)
        self._names, self._digest = self._names or source.input_names, survey.digest(self._digest)
        return self

    def merge(self, other: Accumulator) -> Accumulator:
        """Add the samples that `other` has seen, and return self. `other` is left as it is."""
        if not isinstance(other, Accumulator) or other._order != self._order:
            raise CumulantNetError(f"an accumulator of order {self._order} cannot merge with {other!r:.80}")
        if other is self:
            raise CumulantNetError("an accumulator cannot merge with itself: its rows would count twice")
        columns = matched(self._names, other._names, sides=("this accumulator", "the other"))
        if other._width is not None:
            self._admit(other._width, other._groups)
        for group, sums in other._groups.items():
            extremes = other._extremes[group]
            if columns:
                sums, extremes = sums.selected(columns), extremes.renumbered(np.argsort(columns))
            if group in self._groups:
                extremes = extremes.joined(self._extremes[group], may_share_rows=False)
            else:
                self._groups[group] = PowerSums(sums.centre, self._order)
            self._groups[group].merge(sums)
            self._extremes[group] = extremes
        self._names = self._names or other._names
        if other._digest:
            self._digest = ColumnSurvey().digest(self._digest + other._digest) if self._digest else other._digest
        return self

    def statistics(self, *, unbiased: bool = False, class_names: Iterable[str] | None = None) -> Statistics:
        """Plug-in cumulants by class, or k-statistics if `unbiased`. More samples may be added afterwards."""
        if class_names is None:
            check_classes(self.class_rows())
        cumulants, weights, labels, extremes = self.groups(unbiased)
        about: dict[str, Any] = {"class_names": class_names, "input_names": self._names, "count": self.count}
        stats = Statistics(cumulants, weights, None, labels, **about)
        stats.provenance = Provenance((self._digest,), unbiased, extremes=extremes)
        return stats

    def class_rows(self) -> dict[Any, int]:
        rows: dict[Any, float] = {}
        for (label, _), sums in self._groups.items():
            rows[label] = rows.get(label, 0) + sums.weight
        return {label: round(count) for label, count in rows.items()}

    def groups(self, unbiased: bool) -> tuple[Cumulants, torch.Tensor, NDArray[Any], tuple[Extremes, ...]]:
        """The sorted groups' cumulants, weights, labels and extremes."""
        if self._width is None:
            raise CumulantNetError("there are no samples")
        groups = sorted(self._groups)
        if unbiased:
            self._require_k_statistics()
        labels = np.array([0 if label is None else label for label, _ in groups])
        counts = torch.tensor([self._groups[group].weight for group in groups], dtype=torch.float64)
        extremes = tuple(self._extremes[group] for group in groups)
        return self._cumulants(self._width, groups, unbiased), counts / counts.sum(), labels, extremes

    def __repr__(self) -> str:
        classes = len({label for label, _ in self._groups})
        return f"Accumulator(order={self._order}, width={self._width}, classes={classes}, count={self.count})"

    def add(self, chunk: Chunk, mixtures: Mapping[Any, FittedMixture] | None = None, width: int | None = None) -> None:
        """A class that has a mixture shares each of its samples out among the components.

        With a `width`, only so many columns are summed, and the extremes are those of the further ones.
        """
        mixtures, classes = mixtures or {}, dict(chunk.classes())
        shares = {label: mixtures[label].shares(x[:, :width]) for label, x in classes.items() if label in mixtures}
        groups = [(label, 0) for label in classes if label not in shares]
        for label, table in shares.items():
            groups += [(label, int(component)) for component in np.flatnonzero(table.any(0))]
        self._admit(width or chunk.samples.shape[1], groups)
        homes = {label: table.argmax(1) for label, table in shares.items()}
        for group in groups:
            (label, component), rows, weights, is_home = group, classes[group[0]], None, None
            if label in shares:
                members = np.flatnonzero(shares[label][:, component])
                rows, weights, is_home = (
                    rows[members],
                    shares[label][members, component],
                    homes[label][members] == component,
                )
            summed, watched = rows[:, :width], rows[:, width:]
            with np.errstate(over="ignore", invalid="ignore"):  # an overflow is refused when the result is read
                if group not in self._groups:
                    self._groups[group] = PowerSums.around(summed, self._order)
                    self._extremes[group] = Extremes.empty(watched.shape[1])
                self._groups[group].add(summed, weights)
            self._extremes[group] = self._extremes[group].with_rows(watched, is_home)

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
            require_sums_fit(width, self._order, len(labels), held=len(self._groups))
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
        tensors = [torch.empty(len(groups), *shape, dtype=torch.float64) for shape in shapes]
        with progress("Converting sums to cumulants", len(groups)) as task:
            for row, sums in enumerate(self._groups[group] for group in groups):
                series = k_statistics(sums.cumulants(), sums.weight) if unbiased else sums.cumulants()
                for order, tensor in enumerate(tensors, 1):
                    tensor[row] = unpack(series[order], width, 2) if order == 2 else series[order]
                if not all(cumulant.isfinite().all() for cumulant in series):
                    raise CumulantNetError(
                        f"the samples' powers of order {self._order} overflow float64: scale them down"
                    )
                task.advance()
        return Cumulants.stored(PackedStorage(tuple(tensors), is_private=True))


def require_unbiased_order(order: int) -> None:
    if order > 4:
        raise CumulantNetError(f"unbiased estimates (k-statistics) go up to order 4, not {order}")


def peak_bytes(width: int, order: int, groups: int, copies: int = 1) -> int:
    """Peak bytes of an estimate: `copies` sets of sums, the result, and working space."""
    result = series_bytes(width, order) + (8 * width**2 if order > 1 else 0)
    chunks = 5 * 8 * width * max(chunk_rows(width), gathered_rows(width, groups))
    return groups * (copies * series_bytes(width, order) + result) + working_bytes(width, order) + chunks


def require_sums_fit(width: int, order: int, groups: int, *, held: int = 0, copies: int = 1) -> None:
    """Refuse an estimate that cannot fit, with the rank that would. `held` groups have their sums."""
    needed = peak_bytes(width, order, groups, copies) - held * series_bytes(width, order)
    if memory.fits(needed):
        return
    budget = memory.available_memory() // 2  # training needs the other half
    rank = bisect.bisect_right(range(1, width), budget, key=lambda rank: peak_bytes(rank, order, groups, copies))
    if rank and peak_bytes(width, 2, 1) < budget:
        advice = f"Keep the cumulants in a principal subspace: rank={rank} (--rank {rank}) or lower would fit."
    else:
        advice = "No rank would fit either: use fewer inputs, classes or components."
    what = f"estimating order {order} on {width} inputs for {groups} group{'s' * (groups != 1)}"
    memory.require_memory(needed, what, advice)
