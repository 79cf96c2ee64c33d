"""Interleaved timing, peak memory, and the name of the processor."""

import contextlib
import ctypes
import gc
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from cumulantnet.runtime.base.arrays import release_arrays

_SECONDS_A_TURN, _LONG_RUN = 0.1, 1.0


def processor() -> str:
    with contextlib.suppress(OSError, KeyError):
        rows = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in rows}
        vectors = "with" if "avx512f" in fields["flags"].split() else "without"
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}, {vectors} AVX-512)"
    return platform.processor() or platform.machine()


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


def turn(work: Callable[[], object], clock: Callable[[], float]) -> float:
    """The best time of a few runs, or that of one long run."""
    times: list[float] = []
    while sum(times) < (_SECONDS_A_TURN if len(times) > 1 else _LONG_RUN):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def in_turns(turns: Sequence[Callable[[], float]], seconds: float) -> list[float]:
    """As `interleaved`, for sides that time themselves. Each has `seconds`, so a slow one costs no other its turns."""
    best, left = [float("inf")] * len(turns), [seconds] * len(turns)
    while due := [i for i, own in enumerate(left) if own >= 0]:
        for i in due:
            start = time.perf_counter()
            best[i] = min(best[i], turns[i]())
            left[i] -= time.perf_counter() - start
    return best


def _status(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def peak_bytes(work: Callable[[], object]) -> float:
    """How far the resident memory rises during `work`. It needs Linux and glibc, and is NaN elsewhere."""
    gc.collect()
    release_arrays()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return float("nan")
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before
