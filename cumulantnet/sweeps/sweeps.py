"""Run a function over settings and seeds, on any executor, and keep every finished run."""

import inspect
import itertools
import math
import operator
import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed, wait
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from cumulantnet._base.errors import CumulantNetError, DivergenceError, ValidityError
from cumulantnet.sweeps.executors import open_executor
from cumulantnet.sweeps.results import Run, Sweep, plain
from cumulantnet.sweeps.store import RunStore

__all__ = ["sweep"]

Experiment = Callable[..., Mapping[str, Any]]
Settings = Mapping[str, Any]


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
    jobs = list(itertools.product(_settings_list(function, settings), _seed_list(seeds)))
    opening = open_executor(executor, workers, scheduler)
    stored = None if store is None else RunStore(store, function)
    runs = {index: run for index, job in enumerate(jobs) if stored and (run := stored.find(*job))}
    if len(runs) == len(jobs):
        return Sweep(tuple(runs.values()))
    if executor is None and scheduler is None:
        _require_importable(function)

    pending: dict[Future[Run], int] = {}

    def keep(future: Future[Run]) -> None:
        run = runs[pending[future]] = future.result()
        if stored:
            stored.add(run)
        del pending[future]

    with opening as pool, _progress_bar(progress) as bar:
        name = escape(getattr(function, "__name__", "sweep"))
        task = bar.add_task(name, total=len(jobs), completed=len(runs))
        try:
            for index, job in enumerate(jobs):
                if index not in runs:
                    pending[pool.submit(_attempt, function, *job)] = index
            for future in as_completed(pending):
                keep(future)
                bar.advance(task)
        except BrokenExecutor as error:
            raise CumulantNetError(
                "a worker died: it ran out of memory, was killed, or could not import the function "
                '(a script needs `if __name__ == "__main__":`)' + ("; the finished runs are stored" if stored else "")
            ) from error
        except Exception:
            # Runs under way are worth keeping. Ctrl-C does not wait for them.
            wait([future for future in pending if not future.cancel()])
            raise
        finally:
            for future in [future for future in pending if not future.cancel()]:
                if future.done() and future.exception() is None:
                    keep(future)
    return Sweep(tuple(runs[index] for index in range(len(jobs))))


def _progress_bar(shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not (shown and console.is_terminal))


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
        listed = [dict(zip(settings, values, strict=True)) for values in itertools.product(*settings.values())]
    else:
        listed = list(settings)  # type: ignore[arg-type]
    checked: list[Settings] = plain(listed, "settings")
    if not checked:
        raise CumulantNetError("there are no settings to run; pass [{}] to vary only the seed")
    for position, setting in enumerate(checked):
        try:
            inspect.signature(function).bind(seed=0, **setting)
        except TypeError as error:
            raise CumulantNetError(f"cannot call the function with a seed and {setting}: {error}") from error
        if setting in checked[:position]:
            raise CumulantNetError(f"the setting {setting} is listed twice")
    return checked


def _seed_list(seeds: int | Iterable[int]) -> list[int]:
    try:
        listed = [operator.index(seed) for seed in (seeds if isinstance(seeds, Iterable) else range(seeds))]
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
