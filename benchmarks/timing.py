"""Interleaved timing, and peak memory."""

import ctypes
import gc
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from cumulantnet.runtime.kernels import buffers


def interleaved(
    sides: Sequence[Callable[[], object]], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """The best warm time of each side. They take turns, so that a busy machine slows both."""
    for side in sides:
        side()
    best, rounds, end = [float("inf")] * len(sides), 0, time.perf_counter() + seconds
    while rounds < 3 or time.perf_counter() < end:
        for i, side in enumerate(sides):
            # Two runs a turn: the first refills the caches that the other side has emptied.
            for _ in range(2):
                start = clock()
                side()
                best[i] = min(best[i], clock() - start)
        rounds += 1
    return best


def _status(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def peak_bytes(work: Callable[[], object]) -> float:
    """How far the resident memory rises during `work`. It needs Linux and glibc, and is NaN elsewhere."""
    gc.collect()
    buffers.release()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return float("nan")
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before
