"""numba compilation for hand-written loops."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from cumulantnet._support.numba_cache import with_sealed_cache

Function = TypeVar("Function", bound=Callable[..., Any])

# Without nnan and ninf, under which isfinite(nan) would be true.
_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy", "nogil": True}


def compiled(function: Function) -> Function:
    """Compile on first call, and keep the result on disk where a folder is writable."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    if dispatcher is function:  # NUMBA_DISABLE_JIT
        return function
    return cast(Function, with_sealed_cache(dispatcher, function, _OPTIONS))
