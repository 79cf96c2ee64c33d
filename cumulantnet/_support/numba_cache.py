"""Compiles with numba, and keeps the machine code on disk.

numba's own cache writes an index and numbered data files with no lock and no check, so it can serve another
signature's code. Here a signature has one file, which is replaced in one step and sealed together with its key.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import marshal
import pickle
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import llvmlite
import numba
from numba.core import caching, ccallback, compiler_lock, serialize


@functools.lru_cache(maxsize=256)
def _file_digest(path: Path, modified: int) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


@functools.cache
def _support_digest() -> bytes:
    """Of the support code that may be compiled into a loop. A module that works alone holds its own."""
    files = sorted(Path(__file__).parent.glob("numba_*.py")) if __package__ == "cumulantnet._support" else []
    return b"".join(_file_digest(path, 0) for path in files)


def _code(function: Callable[..., Any]) -> bytes:
    """With the numbers and compiled functions it names. Later formats of marshal vary with reference counts."""
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    called = (getattr(x, "py_func", function) for x in named)
    own = marshal.dumps(function.__code__, 2) + repr([x for x in named if isinstance(x, int | float)]).encode()
    return own + b"".join(_code(other) for other in called if other is not function)


def _origin(function: Callable[..., Any], options: dict[str, Any]) -> bytes:
    """All that machine code depends on, but for the signature and the processor."""
    file = Path(function.__code__.co_filename)
    settings = sorted((name, sorted(value) if isinstance(value, set) else value) for name, value in options.items())
    names = repr((function.__module__, numba.__version__, llvmlite.__version__, settings)).encode()
    # The code too, since the file may have changed after it was imported.
    return names + _code(function) + _file_digest(file, file.stat().st_mtime_ns) + _support_digest()


class SealedCache:
    """Takes the place of numba's cache. What cannot be read, trusted or written is compiled again."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.cache_path: str | None = None
        with contextlib.suppress(RuntimeError, OSError):  # no source file, or no folder to write to
            self._format, self._origin = caching.CompileResultCacheImpl(function), _origin(function, options)
            self.cache_path = self._format.locator.get_cache_path()

    def _path(self, signature: Any, codegen: Any) -> Path:
        key = hashlib.sha256(repr((signature, codegen.magic_tuple())).encode()).hexdigest()[:32]
        return Path(str(self.cache_path), f"{self._format.filename_base}.{key}.nbc")

    def _seal(self, path: Path, code: bytes) -> bytes:
        return hashlib.sha256(self._origin + path.name.encode() + code).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if self.cache_path:
            with contextlib.suppress(Exception):
                path = self._path(signature, context.codegen())
                content = path.read_bytes()
                if content[:32] == self._seal(path, content[32:]):
                    return self._format.rebuild(context, pickle.loads(content[32:]))
        _notice.start()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self.cache_path or not self._format.check_cachable(result):
            return
        scratch = Path(self.cache_path, f"{uuid.uuid4().hex}.part")
        with contextlib.suppress(Exception):
            path, code = self._path(signature, result.codegen), serialize.dumps(self._format.reduce(result))
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_bytes(self._seal(path, code) + code)
            scratch.replace(path)
        with contextlib.suppress(OSError):
            scratch.unlink()


class _Notice:
    """Says once on standard error that compiling is under way, when it has taken some seconds in all."""

    def __init__(self) -> None:
        self.patience, self._given = 5.0, False
        self._timer: threading.Timer | None = None

    def start(self) -> None:
        if not (self._timer or self._given):
            self._timer, self._since = threading.Timer(self.patience, self._give), time.monotonic()
            self._timer.daemon = True
            self._timer.start()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer, self.patience = None, self.patience - (time.monotonic() - self._since)

    def _give(self) -> None:
        self._given = True
        print("Compiling kernels with numba. Later runs find them on disk.", file=sys.stderr, flush=True)


_notice = _Notice()


@contextlib.contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Python drops an exception that is raised in one of LLVM's callbacks or in a destructor, so Ctrl-C waits there."""
    handler, waiting = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        waiting.append(number)
        places = [(f.f_globals.get("__name__", ""), f.f_code.co_name) for f, _ in traceback.walk_stack(frame)]
        if not any(module.startswith("llvmlite.binding") or name == "__del__" for module, name in places):
            handler(number, frame)
            waiting.clear()  # the user's own handler may go on

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        waiting.clear()
        raise
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(waiting[0], None)


def with_sealed_cache(compiler: Any, function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Give one of numba's dispatchers or C functions our cache, and a `compile` that Ctrl-C stops."""
    compile_plainly = compiler.compile

    def compile_with_care(*signature: Any) -> Any:
        with _keeping_interrupts(), compiler_lock.global_compiler_lock:
            try:
                return compile_plainly(*signature)
            finally:
                _notice.stop()

    compiler._cache, compiler.compile = SealedCache(function, options), compile_with_care
    return compiler


def c_function(
    function: Callable[..., Any], signature: Any, options: dict[str, Any], origin: Callable[..., Any] | None = None
) -> Any:
    """As `numba.cfunc`. A function that stands for another, its `origin`, is cached under that one."""
    made = ccallback.CFunc(function, (signature.args, signature.return_type), {}, dict(options))
    with_sealed_cache(made, origin or function, options).compile()
    return made
