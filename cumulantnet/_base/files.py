"""Atomic writes and the cache folder."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from cumulantnet._base.errors import CumulantNetError


def cache_folder() -> Path:
    """Where generated kernels and downloads are kept. It may not exist, or be read-only."""
    return Path(os.environ.get("CUMULANTNET_CACHE") or platformdirs.user_cache_dir("cumulantnet"))


def checked_path(path: object, of: str = "a file") -> str:
    if not isinstance(path, str | os.PathLike):
        raise CumulantNetError(f"expected the path of {of}, not {type(path).__name__}")
    return str(os.fspath(path))


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch file that becomes `path` once the block ends well, so no reader sees half a file."""
    target = Path(os.path.realpath(checked_path(path)))
    scratch = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        scratch.replace(target)
    except (FileExistsError, NotADirectoryError) as error:
        raise CumulantNetError(f"cannot write {os.fspath(path)}: a file stands where a folder is needed") from error
    except OSError as error:
        raise CumulantNetError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
