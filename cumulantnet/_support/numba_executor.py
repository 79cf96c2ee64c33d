"""Runs compiled loops, and their adjoints in reverse.

Every loop is a C function `(first, step, sizes, data, tables)`. Of `step` threads, thread `first` does its share;
`data` and `tables` are one list of addresses, read as floats or as indices. No loop allocates or checks bounds.
"""

from __future__ import annotations

import array
import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import config
from numpy.typing import NDArray

from cumulantnet._support.numba_cache import c_function
from cumulantnet._support.numba_lanes import FAST_MATH
from cumulantnet._support.numba_tracing import for_numba

Array = NDArray[Any]
Pointer = Any

JIT_OPTIONS: dict[str, Any] = {"fastmath": set(FAST_MATH), "error_model": "numpy", "_nrt": False}
_LOOP = ctypes.CFUNCTYPE(None, ctypes.c_ssize_t, ctypes.c_ssize_t, *[ctypes.c_void_p] * 3)
_compiled: dict[tuple[Any, ...], Any] = {}


def _identity(loop: Callable[..., None]) -> tuple[Any, ...]:
    return loop.__name__, loop.__code__.co_code, loop.__code__.co_consts, loop.__code__.co_names


@functools.cache
def native(loop: Callable[..., None], dtype: np.dtype[Any]) -> Any:
    """The loop as a C function. Loops with equal code share one compilation."""
    key = (*_identity(loop), dtype)
    if key not in _compiled:
        data, tables = (types.CPointer(types.CPointer(kind)) for kind in (numba.from_dtype(dtype), types.intp))
        signature = types.void(types.intp, types.intp, types.CPointer(types.intp), data, tables)
        _compiled[key] = c_function(for_numba(loop), signature, JIT_OPTIONS, origin=loop)
    return _LOOP(_compiled[key].address)


def thread_limit() -> int:
    """The number of threads that NUMBA_NUM_THREADS, OMP_NUM_THREADS and `numba.set_num_threads` allow."""
    # Asking numba starts its threading layer, which changes torch's thread count; so ask only if it runs.
    running = getattr(numba.np.ufunc.parallel, "_is_initialized", False)
    limit = numba.get_num_threads() if running else vars(config)["NUMBA_NUM_THREADS"]
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return int(min(limit, int(stated) or limit) if stated.isdecimal() else limit)


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """One pool a process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), f"cumulants-{process}")


def addresses(arrays: Sequence[Array]) -> list[int]:
    """Each `array.ctypes.data`, read from the first field of NumPy's struct, which is six times faster."""
    read, header = ctypes.c_ssize_t.from_address, object.__basicsize__
    return [read(id(values) + header).value for values in arrays]


class Executor:
    """Allocates arrays, launches loops, and keeps what the derivatives by the `watched` arrays need."""

    # Below about 0.2 ms of work, waking another thread costs more than it saves.
    least_shared_work = 8_000_000

    def __init__(self, dtype: np.dtype[Any], watched: Sequence[Array] = (), threads: int | None = None) -> None:
        self.dtype, self._threads = dtype, threads
        self._watched = {id(values): values for values in watched}
        self._adjoints: list[Callable[[Executor], None]] = []
        self._cotangents: dict[int, Array] = {}

    def empty(self, *shape: int) -> Array:
        return np.empty(shape, self.dtype)

    def zeros(self, *shape: int) -> Array:
        values = self.empty(*shape)
        values.fill(0)
        return values

    def launch(self, loop: Callable[..., None], sizes: Sequence[int], arrays: Sequence[Array], work: int) -> None:
        """Run a loop. `work` is about its number of operations, or 0 if threads cannot share it."""
        function = native(loop, self.dtype)
        block = array.array("q", [*sizes, *addresses(arrays)])
        start = block.buffer_info()[0]
        pointers = (start, start + 8 * len(sizes), start + 8 * len(sizes))
        if (threads := self.threads_for(work)) == 1:
            function(0, 1, *pointers)
        else:
            self.share(function, threads, pointers)

    def threads_for(self, work: int) -> int:
        is_alone = work < self.least_shared_work or self._threads == 1
        return 1 if is_alone else min(thread_limit(), self._threads or os.cpu_count() or 1)

    def share(self, function: Any, threads: int, pointers: Sequence[int]) -> None:
        others = [_workers(os.getpid()).submit(function, i, threads, *pointers) for i in range(1, threads)]
        try:
            function(0, threads, *pointers)
        finally:
            wait(others)  # even after Ctrl-C, or they would write to freed arrays

    def borrow_product(self, c: Array, a: Array, b: Array, adding: bool, symmetric: bool) -> bool:
        """An executor with a faster library does the work of `multiply` here, but for the mirror image, and says so."""
        return False

    def wants(self, values: Array) -> bool:
        return id(values) in self._watched

    def remember(self, adjoint: Callable[[Executor], None], inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if self._watched and any(map(self.wants, inputs)):
            self._watched.update((id(values), values) for values in outputs)
            self._adjoints.append(adjoint)

    def cotangent(self, values: Array) -> Array:
        """The derivative of the result by `values`, as far as it has been summed."""
        if id(values) not in self._cotangents:
            self._cotangents[id(values)] = self.zeros(*values.shape)
        return self._cotangents[id(values)]

    def adopt(self, values: Array, cotangent: Array) -> bool:
        """Take this array as the cotangent of `values`, unless they have one."""
        return self._cotangents.setdefault(id(values), cotangent) is cotangent

    def pull_back(self, seeds: Sequence[tuple[Array, Array]], inputs: Sequence[Array]) -> list[Array]:
        """The cotangents of `inputs`, given (array, cotangent) pairs."""
        self._cotangents = {id(values): cotangent for values, cotangent in seeds}
        for adjoint in reversed(self._adjoints):
            adjoint(self)
        found = [self.cotangent(values) for values in inputs]
        self._cotangents = {}
        return found
