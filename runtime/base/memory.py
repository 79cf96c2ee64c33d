"""Refuse an allocation before it is made: the system would kill the process without a word."""

import contextlib
from decimal import Decimal
from pathlib import Path

import psutil

from cumulantnet._base.errors import CumulantNetError

# Asking the system costs more than a small kernel does, so requests below this size always pass.
_ALWAYS_FITS = 32 * 2**20
_UNITS = ("bytes", "kB", "MB", "GB", "TB", "PB", "EB")
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For versions 2 and 1 of cgroups: the mount, the limit, the usage, and the part of the usage that is cache.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def format_bytes(nbytes: float) -> str:
    """A size in decimal units, such as "1.5 TB"."""
    size = Decimal(int(nbytes))  # sizes of high orders overflow a float
    for unit in _UNITS:
        if size < Decimal("999.5"):
            return f"{float(size):.3g} {unit}"
        size /= 1000
    return f"{Decimal(int(nbytes)):.1e} bytes"


def available_memory() -> int:
    """The bytes that this process can still allocate, on the machine, inside its container and under its ulimit."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headrooms(), *_ulimit_headrooms()]))


def fits(nbytes: float) -> bool:
    return nbytes <= _ALWAYS_FITS or nbytes <= available_memory()


def require_memory(nbytes: float, what: str, advice: str = "") -> None:
    """Raise "`what` needs 1.5 TB, but 20 GB of memory is available. `advice`" unless the bytes fit."""
    if not fits(nbytes):
        free = format_bytes(available_memory())
        raise CumulantNetError(
            f"{what} needs {format_bytes(nbytes)}, but {free} of memory is available. {advice}".rstrip()
        )


def _ulimit_headrooms() -> list[int]:
    """What is left under `ulimit -v` and `ulimit -d`, on the systems that enforce them."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return []
    process = psutil.Process()
    limits = {"vms": process.rlimit(psutil.RLIMIT_AS)[0], "data": process.rlimit(psutil.RLIMIT_DATA)[0]}
    return [
        most - getattr(process.memory_info(), kind) for kind, most in limits.items() if most != psutil.RLIM_INFINITY
    ]


def _cgroup_headrooms() -> list[int]:
    """What is left under each limit on this process's control groups and their ancestors."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                member = Path(group.lstrip("/"))
                groups |= {member, *member.parents}
    headrooms = []
    for mount, limit_file, usage_file, cache_keys in _CGROUP_FILES:
        for folder in (_CGROUPS / mount / group for group in groups):
            with contextlib.suppress(OSError, ValueError):  # no such group, or the limit is "max"
                headroom = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
                counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                headrooms.append(headroom + sum(int(counters.get(key, 0)) for key in cache_keys))
    return headrooms
