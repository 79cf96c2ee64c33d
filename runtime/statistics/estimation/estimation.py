"""From samples to statistics: up to three passes, for the subspace, the mixtures and the cumulants."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

import numpy as np

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.progress import progress, tracked
from cumulantnet._base.workers import result_of, submit
from cumulantnet.runtime.base.checks import finite_tensor, whole_number
from cumulantnet.runtime.base.memory import available_memory, require_memory
from cumulantnet.runtime.base.names import Names, checked_names, entry_names, matched
from cumulantnet.runtime.statistics.disclosure import LEAST_ROWS, Floats, Provenance
from cumulantnet.runtime.statistics.estimation.accumulator import (
    Accumulator,
    peak_bytes,
    require_sums_fit,
    require_unbiased_order,
)
from cumulantnet.runtime.statistics.estimation.chunks import (
    Chunk,
    ChunkSource,
    ColumnSurvey,
    chunk_rows,
    gathered,
    rechunked,
)
from cumulantnet.runtime.statistics.estimation.clustering import FittedMixture, fit_mixture, subsample_rows, subsamples
from cumulantnet.runtime.statistics.estimation.joining import joined, require_classes_of
from cumulantnet.runtime.statistics.estimation.subspaces import Frame, principal_frame
from cumulantnet.runtime.statistics.estimation.units import pooled_moments, share_a_scale, standard_units
from cumulantnet.runtime.statistics.labels import check_classes
from cumulantnet.runtime.statistics.moments import checked_order, series_bytes
from cumulantnet.runtime.statistics.packing import Indices
from cumulantnet.runtime.statistics.statistics import Statistics

Task = TypeVar("Task")
Result = TypeVar("Result")
# From the mean and the standard deviation of each column to the unit of each input.
UnitFor = Callable[[Floats, Floats], Floats]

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
    units: Any = None,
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

    Directions and mixtures are found in the inputs over their `units`, by default standardised unless they share
    a scale as pixels do. The result is in the data's own units.

    Components of fewer than 10 rows, or than `min_group_size`, join their nearest neighbours. If `min_group_size`
    is given, a smaller class is refused.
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
    has_targets = targets is not None and targets is not False
    if has_targets and labels is not None:
        raise CumulantNetError("give labels to tell classes apart or targets for regression, not both")
    source = ChunkSource(samples, targets if has_targets and targets is not True else labels, has_targets=has_targets)
    if (class_names if has_targets else target_names) is not None:
        raise CumulantNetError("class_names go with labels, and target_names with targets")
    if class_names is None and not source.is_stream:
        check_classes(source.class_rows)
    input_names, input_order = _named(source.input_names, input_names, "input_names", source.inputs, "inputs")
    target_names, target_order = _named(source.target_names, target_names, "target_names", source.targets, "targets")
    given_unit = None if units is None else _checked_units(units, input_names, source.inputs)
    _require_feasible(source, order, rank, components, sharded=executor is not None)

    survey = ColumnSurvey(source.inputs)
    passes: Iterator[Iterable[Chunk]] = itertools.chain([survey.seeing(source)], itertools.repeat(source))

    def unit_for(mean: Floats, std: Floats) -> Floats:
        mean, std = mean[: source.inputs], std[: source.inputs]
        if given_unit is not None:
            return given_unit
        return np.ones_like(std) if share_a_scale(survey.low, survey.high, mean, std) else standard_units(mean, std)

    frame, watched, mixtures = None, np.arange(source.width), {}
    if rank is not None:
        frame, watched = _frame(next(passes), source.width, rank, unit_for, unbiased, executor)
    width = rank + source.targets if rank else source.width
    if components > 1:
        chunks = _projected(next(passes), frame, watched[:0]) if frame else next(passes)
        mixtures = _mixtures(
            chunks, width, components, seed, (lambda *_: np.ones(rank)) if rank else unit_for, executor
        )
    chunks = _projected(next(passes), frame, watched) if frame else next(passes)
    shard_bytes = len(source.class_rows) * components * series_bytes(width, order)
    total = _accumulated(chunks, order, mixtures, width if frame else None, executor, shard_bytes)
    if not total.count and (frame or components > 1):
        raise CumulantNetError("there are no samples: with rank or components a stream must start anew on each pass")
    if class_names is None and source.is_stream:
        check_classes(total.class_rows())

    cumulants, weights, group_labels, extremes = total.groups(unbiased)
    cumulants = frame.lifted(cumulants) if frame else cumulants
    about: dict[str, Any] = {"input_names": input_names, "count": total.count}
    if has_targets:
        stats = Statistics.for_regression(cumulants, weights, source.targets, target_names, **about)
    else:
        stats = Statistics(cumulants, weights, None, group_labels, class_names=class_names, **about)
    if given_unit is None:
        mean, variance = (moment.numpy()[: source.inputs] for moment in pooled_moments(stats))
        shares_scale = share_a_scale(survey.low, survey.high, mean, np.sqrt(variance))
    else:
        shares_scale = bool((given_unit == given_unit[0]).all())
    extremes = tuple(own.renumbered(watched) for own in extremes)
    stats.provenance = Provenance((survey.digest(),), unbiased, shares_scale, source.sample_shape, extremes=extremes)
    if least is not None:
        require_classes_of(stats, least)
    if least != 1:
        stats = joined(stats, least_rows=least or LEAST_ROWS)
    return stats.aligned(input_order, target_names=target_order)


def _named(own: Names | None, given: Any, argument: str, count: int, things: str) -> tuple[Names | None, Names | None]:
    """The names of the columns as they are read, and the order that is asked for. Other names rename them."""
    given = checked_names(given, argument, count, things)
    return (own, given) if own and (given is None or sorted(given) == sorted(own)) else (given, None)


def _checked_units(units: Any, names: Names | None, inputs: int) -> Floats:
    unit = finite_tensor(units, "units").detach().cpu().double().numpy().ravel()
    columns = matched(names, entry_names(units), sides=("the data", "units"))
    if len(unit) not in (1, inputs) or (unit <= 0).any():
        raise CumulantNetError(f"units must be one positive number, or one for each of the {inputs} inputs")
    return unit[columns] if columns else np.broadcast_to(unit, inputs)


def _require_feasible(source: ChunkSource, order: int, rank: int | None, components: int, sharded: bool) -> None:
    """Refuse before the first pass what a later one could not do."""
    if rank is not None and rank > source.inputs:
        raise CumulantNetError(f"rank {rank} is more than the {source.inputs} inputs")
    copies = 1 + _PENDING_COPIES * sharded
    if rank is not None:
        what = f"finding the principal directions of {source.width} inputs"
        require_memory(peak_bytes(source.width, 2, 1, copies), what, "Use fewer inputs.")
    width = rank + source.targets if rank else source.width
    require_sums_fit(width, order, len(source.class_rows) * components, copies=copies)
    if components > 1:
        subsample_bytes = 8 * width * subsample_rows(width, components)
        what = f"fitting {components} components to each of {len(source.class_rows)} classes"
        require_memory((len(source.class_rows) + 6) * subsample_bytes, what, "Use a lower rank or fewer components.")
    if not source.repeatable and (rank is not None or components > 1):
        raise CumulantNetError(
            "rank and components need more than one pass over the samples, but an iterator gives only one: "
            "pass an array, a DataLoader or another iterable that can start anew"
        )


def _frame(
    chunks: Iterable[Chunk], width: int, rank: int, unit_for: UnitFor, unbiased: bool, executor: Executor | None
) -> tuple[Frame, Indices]:
    """Also the columns in which the result would show a single row that differs from its group.

    They are those that are nearly constant over all rows, and those whose residual is less than such a row's part of
    the variance of the smallest group.
    """
    pooled = (Chunk(chunk.samples, None) for chunk in chunks)
    cumulants, _, _, (extremes,) = _accumulated(pooled, 2, {}, None, executor, series_bytes(width, 2)).groups(unbiased)
    mean, cov = (cumulant[0].numpy() for cumulant in cumulants)
    with progress("Finding the principal directions"):
        frame = principal_frame(mean, cov, rank, unit_for(mean, np.sqrt(cov.diagonal().clip(0))))
    held = np.flatnonzero(LEAST_ROWS * frame.residual.diagonal() < cov.diagonal())
    return frame, np.union1d(held, extremes.columns)


def _projected(chunks: Iterable[Chunk], frame: Frame, watched: Indices) -> Iterator[Chunk]:
    """The `watched` columns follow the coordinates."""
    pieces = (Chunk(np.hstack([(x - frame.centre) @ frame.projection, x[:, watched]]), labels) for x, labels in chunks)
    return rechunked(pieces, chunk_rows(frame.basis.shape[1] + len(watched)))


def _mixtures(
    chunks: Iterable[Chunk], width: int, components: int, seed: int, unit_for: UnitFor, executor: Executor | None
) -> dict[Any, FittedMixture]:
    classes = subsamples(gathered(chunks), subsample_rows(width, components), seed)
    if not classes:
        return {}
    count = sum(map(len, classes.values()))
    mean = np.sum([rows.sum(0) for rows in classes.values()], 0) / count
    unit = unit_for(mean, np.sqrt(sum(np.square(rows - mean).sum(0) for rows in classes.values()) / count))
    fit = functools.partial(fit_mixture, components=components, seed=seed, unit=unit)
    fitted = map(fit, classes.values()) if executor is None else _in_order(executor, fit, classes.values())
    return {
        label: mixture for label, mixture in zip(tracked(classes, "Fitting mixtures"), fitted, strict=True) if mixture
    }


def _accumulated(
    chunks: Iterable[Chunk],
    order: int,
    mixtures: Mapping[Any, FittedMixture],
    width: int | None,
    executor: Executor | None,
    shard_bytes: int,
) -> Accumulator:
    total = Accumulator(order)
    if executor is None:
        for chunk in tracked(gathered(chunks), "Summing chunks of samples"):
            total.add(chunk, mixtures, width)
    else:
        pending = min(_MOST_PENDING, available_memory() // (4 * _PENDING_COPIES * max(shard_bytes, 1)))
        summed = functools.partial(_shard, order, mixtures, width)
        for shard in tracked(_in_order(executor, summed, gathered(chunks), pending), "Summing chunks of samples"):
            total.merge(shard)
    return total


def _shard(order: int, mixtures: Mapping[Any, FittedMixture], width: int | None, chunk: Chunk) -> Accumulator:
    accumulator = Accumulator(order)
    accumulator.add(chunk, mixtures, width)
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
