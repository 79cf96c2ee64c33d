"""Run a function over settings and seeds, on any executor, and keep every finished run."""

import contextlib
import inspect
import itertools
import math
import operator
import os
import pickle
import queue
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from cumulantnet._base import progress as display
from cumulantnet._base.errors import CumulantNetError, DivergenceError, ValidityError
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.workers import ExecutorError, result_of, submit
from cumulantnet.sweeps.executors import is_dask, open_executor, room_in
from cumulantnet.sweeps.results import Run, Sweep, plain
from cumulantnet.sweeps.store import RunStore

__all__ = ["sweep"]

Experiment = Callable[..., Mapping[str, Any]]
Settings = Mapping[str, Any]
Item = TypeVar("Item")

_MOST_RUNS = 1_000_000


def sweep(
    function: Experiment,
    settings: Iterable[Settings] | Mapping[str, Iterable[Any]],
    seeds: int | Iterable[int],
    *,
    store: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Sweep:
    """Call `function(seed=seed, **setting)`, which returns a dict, for every setting and seed.

    `settings` is a list of dicts, or one dict of lists for all their combinations. `seeds` is a count or the
    seeds themselves. With `store`, a folder, each run is written as it ends and is not made twice.

    The runs go to `executor`, to the Dask cluster at `scheduler`, or to a local pool of `workers` processes.
    A run has diverged if it raises `DivergenceError` or `ValidityError`, returns a number that is not finite,
    or gives a reason under the key "diverged". Any other error stops the sweep.
    """
    all_settings, all_seeds = _settings_list(function, settings), _seed_list(seeds)
    require_at_most(len(all_settings) * len(all_seeds), _MOST_RUNS, "the number of settings times seeds")
    jobs = list(itertools.product(all_settings, all_seeds))
    opening = open_executor(executor, workers, scheduler)
    stored = None if store is None else RunStore(store, function)
    runs = {index: run for index, job in enumerate(jobs) if stored and (run := stored.find(*job))}
    if len(runs) == len(jobs):
        return Sweep(tuple(runs.values()))
    if executor is None and scheduler is None:
        _require_importable(function)

    name = getattr(function, "__name__", "sweep")
    with opening as pool, display.progress(name, len(jobs), shown=progress) as task:

        def keep(index: int, run: Run) -> None:
            runs[index] = run
            if stored:
                stored.add(run)
            task.done = len(runs)

        try:
            _run_all(pool, function, {index: job for index, job in enumerate(jobs) if index not in runs}, keep)
        except ExecutorError as error:
            raise CumulantNetError(f"{error}{'; the finished runs are stored' if stored else ''}") from error.__cause__
    return Sweep(tuple(runs[index] for index in range(len(jobs))))


def _run_all(
    pool: Executor, function: Experiment, jobs: Mapping[int, tuple[Settings, int]], keep: Callable[[int, Run], None]
) -> None:
    """After a failure no run starts, and those under way are waited for and kept. Ctrl-C does not wait."""
    waiting = iter(jobs.items())
    pending: dict[Future[Run], int] = {}
    ended: queue.SimpleQueue[Future[Run]] = queue.SimpleQueue()
    failure: Exception | None = None
    room, asked = 0, -math.inf
    try:
        while True:
            try:
                if failure is None:
                    if time.monotonic() > asked + 1:  # a cluster may grow
                        room, asked = room_in(pool), time.monotonic()
                    for index, job in itertools.islice(waiting, max(0, room - len(pending))):
                        future = submit(pool, _attempt, function, *job)
                        pending[future] = index
                        future.add_done_callback(ended.put)
                if not pending:
                    break
                with contextlib.suppress(queue.Empty):
                    future = ended.get(timeout=1)
                    keep(pending.pop(future), result_of(future))
            except Exception as error:
                if failure is None and not is_dask(pool):
                    for future in pending:
                        future.cancel()
                failure = failure or error
    finally:
        for future, index in pending.items():
            if not future.cancel() and future.done() and future.exception() is None:
                keep(index, future.result())
    if failure:
        raise failure


def _attempt(function: Experiment, settings: Settings, seed: int) -> Run:
    try:
        returned = function(seed=seed, **settings)
    except (DivergenceError, ValidityError) as error:
        return Run(settings, seed, {}, f"{type(error).__name__}: {error}")
    except Exception as error:
        error.add_note(f"in the run with seed {seed} and {settings}")
        raise
    if not isinstance(returned, Mapping):
        raise CumulantNetError(f"a sweep's function must return a dict, not {type(returned).__name__}")
    result = plain(dict(returned), "the result of a run")
    reason = result.pop("diverged", None)
    not_finite = [name for name, value in result.items() if not _is_finite(value)]
    return Run(settings, seed, result, str(reason or (f"not finite: {not_finite[0]}" if not_finite else "")))


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _settings_list(function: Experiment, settings: Iterable[Settings] | Mapping[str, Iterable[Any]]) -> list[Settings]:
    if isinstance(settings, Mapping):
        for name, values in settings.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise CumulantNetError(f"the setting {name!r} needs a list of values, such as [{values!r}]")
        choices = [_listed(values, f"values of the setting {name!r}") for name, values in settings.items()]
        require_at_most(math.prod(map(len, choices)), _MOST_RUNS, "the number of combinations of settings")
        listed: list[Any] = [dict(zip(settings, values, strict=True)) for values in itertools.product(*choices)]
    elif isinstance(settings, Iterable):
        listed = _listed(settings, "settings")
    else:
        raise CumulantNetError(f"settings must be a list of dicts or a dict of lists, not {settings!r}")
    checked: list[Settings] = plain(listed, "settings")
    if not checked:
        raise CumulantNetError("there are no settings to run; pass [{}] to vary only the seed")
    if not callable(function):
        raise CumulantNetError(f"a sweep needs a function, not {function!r}")
    signature, seen = inspect.signature(function), set()
    for setting in checked:
        try:
            signature.bind(seed=0, **setting)
        except TypeError as error:
            raise CumulantNetError(f"cannot call the function with a seed and {setting}: {error}") from error
        if (key := _hashable(setting)) in seen:
            raise CumulantNetError(f"the setting {setting} is listed twice")
        seen.add(key)
    return checked


def _hashable(value: Any) -> Any:
    """Equal for equal values, such as 1 and 1.0, or dicts in another order."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _listed(items: Iterable[Item], what: str) -> list[Item]:
    listed = list(itertools.islice(items, _MOST_RUNS + 1))  # an iterator may have no end
    if len(listed) > _MOST_RUNS:
        raise CumulantNetError(f"the number of {what} is above the limit of {_MOST_RUNS:,}")
    return listed


def _seed_list(seeds: int | Iterable[int]) -> list[int]:
    try:
        listed = list(map(operator.index, _listed(seeds if isinstance(seeds, Iterable) else range(seeds), "seeds")))
    except TypeError as error:
        raise CumulantNetError(f"seeds must be a count or whole numbers: {error}") from error
    if not listed or len(set(listed)) < len(listed):
        raise CumulantNetError("a sweep needs at least one seed, and no seed twice")
    return listed


def _require_importable(function: Experiment) -> None:
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CumulantNetError(
            f"worker processes need a function that is defined at the top of a module: {error}"
        ) from error
