"""The executors that sweeps start for themselves: a local pool, or a Dask cluster's."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, ProcessPoolExecutor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.workers import use_one_thread

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_MOST_WORKERS = 1024
_MOST_WORKERS_ON_WINDOWS = 61
_QUEUED_RUNS = 10_000


def open_executor(
    executor: Executor | None = None, workers: int | None = None, scheduler: str | None = None
) -> contextlib.AbstractContextManager[Executor]:
    """The caller's executor, which stays open, or one that lasts as long as the block."""
    if sum(choice is not None for choice in (executor, workers, scheduler)) > 1:
        raise CumulantNetError("give only one of executor, workers and scheduler")
    if executor is not None:
        return contextlib.nullcontext(executor)
    if scheduler is not None:
        return _dask_executor(scheduler)
    if workers is not None and not (isinstance(workers, int) and workers >= 1):
        raise CumulantNetError(f"workers must be a whole number of at least 1, not {workers!r}")
    require_at_most(workers or 1, _MOST_WORKERS, "workers", "for more, use a Dask cluster")
    return _local_pool(workers or _usable_cores())


def is_dask(executor: Executor) -> bool:
    """Its futures do not tell whether they run, and cancelling one throws its work away."""
    return "distributed" in sys.modules and isinstance(executor, sys.modules["distributed"].cfexecutor.ClientExecutor)


def room_in(executor: Executor) -> int:
    """How many runs to hand over at a time. Dask gets few more than it can start, as none can be taken back."""
    if not is_dask(executor):
        return _QUEUED_RUNS
    try:
        threads: int = sum(vars(executor)["_client"].nthreads().values())
    except (OSError, RuntimeError, AttributeError, CancelledError):
        return 1  # the cluster is gone, which the next run will report
    return 2 * max(threads, 1)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def _local_pool(workers: int) -> Iterator[Executor]:
    # A forked child can hang in the thread pools of torch and numba.
    context = multiprocessing.get_context("spawn")
    try:
        pool = ProcessPoolExecutor(workers, context, initializer=_prepare_worker)
    except ValueError:  # Windows has a limit of its own
        pool = ProcessPoolExecutor(_MOST_WORKERS_ON_WINDOWS, context, initializer=_prepare_worker)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker() -> None:
    """One thread a worker: sums then add up in one order, however many workers there are."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    use_one_thread()  # the main script is imported before this runs, and may have loaded libraries already
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker at once, with no traceback
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextlib.contextmanager
def _dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise CumulantNetError("a scheduler needs Dask: pip install 'cumulantnet[dask]'") from error
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CumulantNetError(f"cannot reach the Dask scheduler {address}: {error}") from error
    with contextlib.closing(client):
        yield client.get_executor(pure=False)
