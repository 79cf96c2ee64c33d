"""From samples to statistics: up to three passes, for the subspace, the mixtures and the cumulants."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

import numpy as np
import torch

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.progress import tracked
from cumulantnet._base.workers import result_of, submit
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.memory import available_memory, require_memory
from cumulantnet.runtime.base.names import column_names
from cumulantnet.runtime.statistics.cumulants import Subspace
from cumulantnet.runtime.statistics.estimation.accumulator import (
    Accumulator,
    footprint,
    require_room,
    require_unbiased_order,
)
from cumulantnet.runtime.statistics.estimation.chunks import Chunk, ChunkSource, chunk_rows, rechunked
from cumulantnet.runtime.statistics.estimation.clustering import FittedMixture, fit_mixture, subsample_rows, subsamples
from cumulantnet.runtime.statistics.estimation.group_sizes import warn_of_small_groups, with_groups_of_at_least
from cumulantnet.runtime.statistics.estimation.power_sums import Floats
from cumulantnet.runtime.statistics.estimation.targets import source_of
from cumulantnet.runtime.statistics.labels import warn_of_measurements
from cumulantnet.runtime.statistics.moments import checked_order, series_bytes
from cumulantnet.runtime.statistics.statistics import Statistics

Task = TypeVar("Task")
Result = TypeVar("Result")

_MOST_COMPONENTS = 1000
_MOST_PENDING = 16
_PENDING_COPIES = 2  # a shard's sums exist as an object and as a message


def estimate(
    samples: Any,
    labels: Any = None,
    order: int = 2,
    rank: int | None = None,
    components: int = 1,
    *,
    targets: Any = None,
    min_group_size: int | None = None,
    unbiased: bool = False,
    seed: int = 0,
    executor: Executor | None = None,
    class_names: Iterable[str] | None = None,
    input_names: Iterable[str] | None = None,
    target_names: Iterable[str] | None = None,
) -> Statistics:
    """The plug-in cumulants of each class up to `order`, in float64 and in memory that is flat in the count.

    `samples` is a (count, ...) array, tensor or memory map with one label a row, or a DataLoader or other
    iterable of (samples, labels) batches. Without labels all samples form one group. For regression,
    `targets` takes the place of labels: (count,) or (count, outputs) numbers, or True if the batches carry them.

    With `rank`, each group's cumulants live in that many principal directions of all the data, and one
    Gaussian describes the rest. With `components`, each class is split by a Gaussian mixture, fitted under
    `seed`. `unbiased` gives k-statistics, which are not safe to train on. An `executor` works on the chunks
    in parallel; its number of workers does not change the result.

    A group of one or two rows gives them away, and warns. With `min_group_size`, smaller components join their
    nearest neighbours instead, and a smaller class is refused.
    """
    order, components = checked_order(order), whole_number(components, "components")
    require_at_most(components, _MOST_COMPONENTS, "components", "it counts the Gaussians of each class")
    rank = None if rank is None else whole_number(rank, "rank")
    least = None if min_group_size is None else whole_number(min_group_size, "min_group_size")
    seed = whole_number(seed, "seed", 0)
    if unbiased:
        require_unbiased_order(order)
        if components > 1:
            raise CumulantNetError("unbiased estimates exist for classes, not for fitted components")
    if executor is not None and not isinstance(executor, Executor):
        raise CumulantNetError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}; "
            "for a Dask client pass client.get_executor()"
        )
    source = source_of(samples, labels, targets)
    if (target_names if not source.targets else class_names) is not None:
        raise CumulantNetError("class_names go with labels, and target_names with targets")
    _require_feasible(source, order, rank, components, sharded=executor is not None)

    frame = None if rank is None else _principal_frame(source, rank, unbiased, executor)

    def chunks() -> Iterable[Chunk]:
        return source if frame is None else _projected(source, *frame[:2])

    width = rank + source.targets if rank else source.width
    mixtures = _mixtures(chunks(), width, components, seed, source.targets, executor) if components > 1 else {}
    shard_bytes = source.classes * components * series_bytes(width, order)
    accumulator = _accumulated(chunks(), order, mixtures, executor, shard_bytes)
    if not accumulator.count and (frame or components > 1):
        raise CumulantNetError("there are no samples: with rank or components a stream must start anew on each pass")
    groups = accumulator._statistics(unbiased)
    cumulants = groups.cumulants
    if frame is not None:
        centre, basis, residual = map(torch.from_numpy, frame)
        cumulants = Subspace(centre, basis, cumulants, residual).lifted()
    about: dict[str, Any] = {
        "input_names": column_names(samples) if input_names is None else input_names,
        "count": groups.count,
    }
    if source.targets:
        names = column_names(targets) if target_names is None else target_names
        stats = Statistics._for_regression(cumulants, groups.weights, source.targets, names, **about)
    else:
        stats = Statistics(cumulants, groups.weights, None, groups.labels, class_names=class_names, **about)
    stats._unbiased = unbiased
    if class_names is None and stats.counts is not None:
        warn_of_measurements(stats.labels, stats.counts.tolist())
    if least is None:
        warn_of_small_groups(stats)
    return with_groups_of_at_least(stats, least) if least and least > 1 else stats


def _require_feasible(source: ChunkSource, order: int, rank: int | None, components: int, sharded: bool) -> None:
    """Refuse before the first pass what a later one could not do."""
    if rank is not None and rank > source.width - source.targets:
        raise CumulantNetError(f"rank {rank} is more than the {source.width - source.targets} inputs")
    copies = 1 + _PENDING_COPIES * sharded
    if rank is not None:
        what = f"finding the principal directions of {source.width} inputs"
        require_memory(footprint(source.width, 2, 1, copies), what, "Use fewer inputs.")
    width = rank + source.targets if rank else source.width
    require_room(width, order, source.classes * components, copies=copies)
    if components > 1:
        subsample_bytes = 8 * width * subsample_rows(width, components)
        what = f"fitting {components} components to each of {source.classes} classes"
        require_memory((source.classes + 6) * subsample_bytes, what, "Use a lower rank or fewer components.")
    if not source.repeatable and (rank is not None or components > 1):
        raise CumulantNetError(
            "rank and components need more than one pass over the samples, but an iterator gives only one: "
            "pass an array, a DataLoader or another iterable that can start anew"
        )


def _principal_frame(
    source: ChunkSource, rank: int, unbiased: bool, executor: Executor | None
) -> tuple[Floats, Floats, Floats]:
    pooled = (Chunk(chunk.samples, None) for chunk in source)
    accumulator = _accumulated(pooled, 2, {}, executor, series_bytes(source.width, 2))
    mean, cov = (cumulant[0].numpy() for cumulant in accumulator._statistics(unbiased).cumulants)
    return mean, *principal_directions(cov, rank, source.targets)


def principal_directions(cov: Floats, rank: int, targets: int) -> tuple[Floats, Floats]:
    """The inputs' strongest directions, and the covariance that is left outside them. Targets pass unchanged."""
    inputs = len(cov) - targets
    variances, directions = np.linalg.eigh(cov[:inputs, :inputs])
    basis = directions[:, ::-1][:, :rank]
    # An eigenvector's sign is up to the linear algebra library: make its largest entry positive.
    basis = np.ascontiguousarray(basis * np.sign(basis[np.abs(basis).argmax(0), np.arange(rank)]))
    factor = directions[:, :-rank] * np.sqrt(variances[:-rank].clip(0))
    basis = np.pad(basis, (0, targets))
    basis[inputs:, rank:] = np.eye(targets)
    return basis, np.pad(factor @ factor.T, (0, targets))


def _projected(source: ChunkSource, centre: Floats, basis: Floats) -> Iterator[Chunk]:
    pieces = (Chunk((chunk.samples - centre) @ basis, chunk.labels) for chunk in source)
    return rechunked(pieces, chunk_rows(basis.shape[1]))


def _mixtures(
    chunks: Iterable[Chunk], width: int, components: int, seed: int, targets: int, executor: Executor | None
) -> dict[Any, FittedMixture]:
    classes = subsamples(chunks, subsample_rows(width, components), seed)
    fit = functools.partial(fit_mixture, components=components, seed=seed, targets=targets)
    fitted = map(fit, classes.values()) if executor is None else _in_order(executor, fit, classes.values())
    return {
        label: mixture for label, mixture in zip(tracked(classes, "Fitting mixtures"), fitted, strict=True) if mixture
    }


def _accumulated(
    chunks: Iterable[Chunk],
    order: int,
    mixtures: Mapping[Any, FittedMixture],
    executor: Executor | None,
    shard_bytes: int,
) -> Accumulator:
    total = Accumulator(order)
    if executor is None:
        for chunk in tracked(chunks, "Summing chunks of samples"):
            total._add(chunk, mixtures)
    else:
        pending = min(_MOST_PENDING, available_memory() // (4 * _PENDING_COPIES * max(shard_bytes, 1)))
        summed = functools.partial(_shard, order, mixtures)
        for shard in tracked(_in_order(executor, summed, chunks, pending), "Summing chunks of samples"):
            total.merge(shard)
    return total


def _shard(order: int, mixtures: Mapping[Any, FittedMixture], chunk: Chunk) -> Accumulator:
    accumulator = Accumulator(order)
    accumulator._add(chunk, mixtures)
    return accumulator


def _in_order(
    executor: Executor,
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    most_pending: int = _MOST_PENDING,
) -> Iterator[Result]:
    """Like `executor.map`, which would read the whole stream into memory first."""
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for task in tasks:
            pending.append(submit(executor, function, task))
            if len(pending) >= most_pending:
                yield result_of(pending.popleft())
        while pending:
            yield result_of(pending.popleft())
    finally:
        for future in pending:
            future.cancel()
