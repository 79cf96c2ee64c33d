"""Atomic writes and the cache folder."""

import contextlib
import errno
import os
import re
import shutil
import signal
import stat
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from cumulantnet._base.errors import CumulantNetError

_SECONDS_FOR_A_READER = 3.0
_ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def cache_folder() -> Path:
    """Where generated kernels and downloads are kept. It may not exist, or be read-only."""
    return Path(os.environ.get("CUMULANTNET_CACHE") or platformdirs.user_cache_dir("cumulantnet"))


def checked_path(path: object, of: str = "a file") -> str:
    if not isinstance(path, str | os.PathLike):
        raise CumulantNetError(f"expected the path of {of}, not {type(path).__name__}")
    if "\0" in (name := str(os.fspath(path))):
        raise CumulantNetError(f"{name!r} is no path of {of}")
    return name


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], private: bool = False) -> Iterator[Path]:
    """Yield a scratch file that becomes `path` once the block ends well, so no reader sees half a file.

    An old file hands on its permissions, unless the new one is `private`: for its owner alone.
    A pipe, a device or a name like /dev/stdout is written to, and stays.
    """
    name = checked_path(path)
    try:
        old = status_of(name)
        descriptor = _descriptor_named(name) if old else None
        is_stream = old is not None and (descriptor is not None or not stat.S_ISREG(old.st_mode))
        target = Path(os.path.realpath(name))
        with _streamed(name, descriptor) if is_stream else _renamed(target, old, private) as scratch:
            yield scratch
    except (FileExistsError, NotADirectoryError) as error:
        raise CumulantNetError(f"cannot write {name}: a file stands where a folder is needed") from error
    except OSError as error:
        raise CumulantNetError(f"cannot write {name}: {error.strerror or error}") from error


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def status_of(path: str | os.PathLike[str]) -> os.stat_result | None:
    """Of the file that a path to be written leads to, if there is one."""
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        cause = "its links form a loop" if error.errno == errno.ELOOP else error.strerror
        raise CumulantNetError(f"cannot write {os.fspath(path)}: {cause}") from error


@contextlib.contextmanager
def _renamed(target: Path, old: os.stat_result | None, private: bool) -> Iterator[Path]:
    scratch = target.parent / f".{uuid.uuid4().hex}.part"
    with _removed_afterwards(scratch):
        target.parent.mkdir(parents=True, exist_ok=True)
        if old or private:
            scratch.touch(0o600)  # what was private is not open to others for a moment
        yield scratch
        if old and not private:
            _hand_on(old, scratch)
        scratch.replace(target)


@contextlib.contextmanager
def _removed_afterwards(scratch: Path) -> Iterator[None]:
    """Also after a signal that would end the process without running `finally`."""
    endings = [number for number in _ENDINGS if signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        endings = []

    def clean_up() -> None:
        with contextlib.suppress(OSError):
            scratch.unlink()
        for number in endings:
            signal.signal(number, signal.SIG_DFL)

    def end(number: int, _frame: object) -> None:
        clean_up()
        signal.raise_signal(number)

    try:
        for number in endings:
            signal.signal(number, end)
        yield
    finally:
        clean_up()


def _hand_on(old: os.stat_result, scratch: Path) -> None:
    """The group, the owner and the mode, as far as this user and this file system can set them."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(scratch, -1, old.st_gid)
            os.chown(scratch, old.st_uid, -1)
    with contextlib.suppress(OSError):
        scratch.chmod(stat.S_IMODE(old.st_mode))


@contextlib.contextmanager
def _streamed(name: str, descriptor: int | None) -> Iterator[Path]:
    with (
        open(_opened_for_writing(name) if descriptor is None else os.dup(descriptor), "wb") as stream,
        tempfile.TemporaryDirectory() as folder,
    ):
        scratch = Path(folder, "content")
        yield scratch
        with scratch.open("rb") as content:
            shutil.copyfileobj(content, stream)


def _opened_for_writing(name: str) -> int:
    """Opening a pipe in the usual way waits for ever if nobody reads it."""
    if not stat.S_ISFIFO(os.stat(name).st_mode):
        return os.open(name, os.O_WRONLY)
    deadline = time.monotonic() + _SECONDS_FOR_A_READER
    while time.monotonic() < deadline:
        try:
            descriptor = os.open(name, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            time.sleep(0.05)
        else:
            os.set_blocking(descriptor, True)
            return descriptor
    raise CumulantNetError(f"cannot write {name}: it is a pipe that nobody reads")


def _descriptor_named(name: str) -> int | None:
    """1 for /dev/stdout, and so on. Where that is redirected to a file, its links lead on to the file itself."""
    while True:
        folder, base = os.path.split(name)
        if re.fullmatch(rf"(/dev|/proc/{os.getpid()})/fd/\d+", os.path.join(os.path.realpath(folder), base)):
            return int(base)
        if not os.path.islink(name):
            return None
        name = os.path.join(folder, os.readlink(name))
