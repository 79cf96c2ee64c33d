"""Large arrays whose memory is used again once they are freed."""

import math
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SMALLEST, _LARGEST, _MOST_IDLE = 2**16, 2**25, 2**28
_ALIGNMENT, _SIZE_BITS = 64, 3
_DTYPES = {torch.float32: "float32", torch.float64: "float64"}
_idle: dict[int, list[memoryview]] = {}
# An array may die on any thread, even inside `reused_array`, so it only queues its memory here.
_returned: deque[memoryview] = deque()
_lock = threading.Lock()
_idle_bytes = 0


def reused_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A fresh large array costs a page fault every 4 kB, which is a third of a step."""
    global _idle_bytes
    count = math.prod(shape)
    # Few sizes, so that arrays whose shape changes from call to call find memory too.
    step = 2 ** max((count * dtype.itemsize).bit_length() - _SIZE_BITS, 0)
    nbytes = -(-count * dtype.itemsize // step) * step
    # The lock is never waited for: after a fork it may be held for ever.
    if not _SMALLEST <= nbytes <= _LARGEST or not _lock.acquire(blocking=False):
        return np.empty(shape, dtype)
    try:
        while _returned:
            returned = _returned.popleft()
            _idle.setdefault(len(returned), []).append(returned)
        memory = _idle[nbytes].pop() if _idle.get(nbytes) else None
        if memory is not None:
            _idle_bytes -= nbytes
        elif _idle_bytes > _MOST_IDLE // 2:
            release_arrays()
    finally:
        _lock.release()
    if memory is None:
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        memory = raw[-raw.ctypes.data % _ALIGNMENT :][:nbytes].data
    flat = np.frombuffer(memory, dtype, count)
    weakref.finalize(flat, _take_back, memory).atexit = False  # every view keeps `flat` alive
    return flat.reshape(shape)


def reused_tensor(like: Tensor, *shape: int) -> Tensor:
    """As `like.new_empty`."""
    if not like.is_cpu or like.dtype not in _DTYPES:
        return like.new_empty(shape)
    return torch.from_numpy(reused_array(shape, np.dtype(_DTYPES[like.dtype])))


def _take_back(memory: memoryview) -> None:
    global _idle_bytes
    if _idle_bytes + len(memory) <= _MOST_IDLE:
        _idle_bytes += len(memory)
        _returned.append(memory)


def release_arrays() -> None:
    """Give all idle memory back."""
    global _idle_bytes
    _returned.clear()
    _idle.clear()
    _idle_bytes = 0
