"""Which work numba can do at once, because this process or an earlier one has compiled it. numba is not loaded."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Set
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import cache_folder, write_atomically
from cumulantnet.runtime.backends.kernels import compiler_digest


class Compilation(NamedTuple):
    """Loops that are compiled together, such as those of one stage."""

    name: str
    dtype: str


_is_ready: dict[Compilation, bool] = {}


@cache
def _installation() -> str:
    return repr((__file__, sys.version, importlib.metadata.version("numba"), os.environ.get("NUMBA_CACHE_DIR")))


def _receipt(compilation: Compilation) -> Path:
    """It lists files of machine code, which numba keeps elsewhere and which may have been deleted."""
    key = hashlib.sha256(repr((_installation(), compilation)).encode()).hexdigest()[:32]
    return cache_folder() / "kernels" / compiler_digest() / "receipts" / f"{key}.json"


def is_ready(compilation: Compilation) -> bool:
    if compilation not in _is_ready:
        _is_ready[compilation] = False
        with contextlib.suppress(OSError, ValueError, TypeError):
            files = json.loads(_receipt(compilation).read_bytes())
            _is_ready[compilation] = bool(files) and all(Path(file).is_file() for file in files)
    return _is_ready[compilation]


def note_ready(compilations: Set[Compilation]) -> None:
    """After they have run on numba."""
    for compilation in compilations:
        if not is_ready(compilation):
            from cumulantnet._support.numba_cache import files_in_use

            _is_ready[compilation] = True
            with contextlib.suppress(CumulantNetError):
                write_atomically(_receipt(compilation), json.dumps(sorted(files_in_use)))
