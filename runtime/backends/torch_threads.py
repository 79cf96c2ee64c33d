"""Runs compiled loops on torch's own OpenMP threads.

After each torch operation those threads spin for some milliseconds, so other threads would find no free core.
"""

import array
import ctypes
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from cumulantnet._support.numba_cache import c_function

_IMPORTING_PROCESS = os.getpid()


@cache
def _openmp() -> tuple[Any, ...]:
    """The function that starts a team, and the addresses of a thread's two queries. Empty if torch has none."""
    try:
        library = ctypes.CDLL(torch._C.__file__)  # its symbols include those of the libraries that it links
        start, number, count = library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads
    except (OSError, AttributeError):
        return ()
    start.argtypes, start.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return start, _address(number), _address(count)


def is_usable() -> bool:
    return bool(_openmp()) and os.getpid() == _IMPORTING_PROCESS  # a team does not survive a fork


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _call_share(_: Any, job: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        word = ir.IntType(64)
        number, count, loop, *pointers = (builder.load(builder.gep(values[0], [word(i)])) for i in range(6))
        query, kind = ir.FunctionType(ir.IntType(32), []), ir.FunctionType(ir.VoidType(), [word] * 5)
        answers = [builder.call(builder.inttoptr(address, query.as_pointer()), []) for address in (number, count)]
        first, step = (builder.sext(answer, word) for answer in answers)
        builder.call(builder.inttoptr(loop, kind.as_pointer()), [first, step, *pointers])
        return context.get_dummy_value()

    return types.none(job), lower


call_share = intrinsic(_call_share)


def _take_share(job: Any) -> None:
    call_share(job)


@cache
def _member() -> Any:
    """What each thread runs. It is compiled, since Ctrl-C in a Python callback would skip a share unnoticed."""
    return c_function(_take_share, types.void(types.CPointer(types.int64)), {})


def share(function: Any, threads: int, pointers: Sequence[int]) -> None:
    """Run a loop on up to `threads` threads."""
    start, number, count = _openmp()
    job = array.array("q", [number, count, _address(function), *pointers])
    start(_member().address, job.buffer_info()[0], threads, 0)
