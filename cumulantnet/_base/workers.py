"""Handing work to any executor: a pool that forks, or a cluster that fails."""

import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from typing import Any, TypeVar

from cumulantnet._base.errors import CumulantNetError

Result = TypeVar("Result")

_DEATH = (
    "a worker died: it ran out of memory, was killed, or could not import the function "
    '(a script needs `if __name__ == "__main__":`)'
)
_CLOSED = "the executor or its cluster was closed, or the connection to it was lost"


class ExecutorError(CumulantNetError):
    """The executor failed, and not the function that it was given."""


def submit(executor: Executor, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    try:
        return executor.submit(_call, function, *arguments)
    except BrokenExecutor as error:
        raise ExecutorError(_DEATH) from error
    except Exception as error:
        raise ExecutorError(f"the executor or its cluster takes no work: {error}") from error


def result_of(future: Future[Result]) -> Result:
    try:
        return future.result()
    except CancelledError as error:
        raise ExecutorError(_CLOSED) from error
    except Exception as error:
        dask = sys.modules.get("distributed")
        if isinstance(error, BrokenExecutor) or (dask and isinstance(error, dask.KilledWorker)):
            raise ExecutorError(_DEATH) from error
        raise


def use_one_thread() -> None:
    """For the libraries that this process has loaded."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def _call(function: Callable[..., Result], *arguments: Any) -> Result:
    if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) == "fork":
        _leave_inherited_threads(os.getpid())
    return function(*arguments)


@functools.cache
def _leave_inherited_threads(_process: int) -> None:
    """A fork copies OpenMP's record of its threads but not the threads, and would wait for them for ever."""
    use_one_thread()
