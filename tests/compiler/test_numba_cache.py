"""Compiled code on disk is right or is not used, and compiling can be stopped."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numba
import numpy as np
import pytest
from llvmlite.binding import ExecutionEngine

from cumulantnet._support import numba_cache
from cumulantnet._support.numba_executor import Executor

SOURCE = """
from cumulantnet._base.jit import compiled

@compiled
def twice(x):
    return 2 * x

def loop(first, step, sizes, data, tables):
    data[0][0] = 2 * data[0][0]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the loops anew, as another process would."""
    (tmp_path / "loops.py").write_text(SOURCE)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def load():
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("loops", tmp_path / "loops.py"))
        monkeypatch.setitem(sys.modules, "loops", module)
        exec(compile((tmp_path / "loops.py").read_text(), module.__file__, "exec"), vars(module))
        return module

    return load


def hand_written(module, dtype, factor=2):
    """Checks the result, and gives the number of hits in the cache."""
    assert module.twice(dtype(3)) == 3 * factor
    return len(module.twice.stats.cache_hits)


def generated(module, dtype, factor=2):
    pointer, index = numba.types.CPointer, numba.types.intp
    signature = numba.void(index, index, pointer(index), pointer(pointer(numba.from_dtype(dtype))), pointer(index))
    function, values = numba_cache.c_function(module.loop, signature, {}), np.full(2, 3, dtype)
    data = np.array([values.ctypes.data])
    function.ctypes(0, 1, None, data.ctypes.data_as(function.ctypes.argtypes[3]), None)
    assert values.tolist() == [3 * factor, 3]
    return function.cache_hits


each_kind = pytest.mark.parametrize("hits", [hand_written, generated])


def zeroed_code(content):
    start = max(content.find(b"\x7fELF"), 0) + 64
    return content[:start] + bytes(512) + content[start + 512 :]


@each_kind
def test_damaged_code_is_compiled_again(hits, load, tmp_path):
    assert [hits(load(), np.float64) for _ in range(2)] == [0, 1]
    (file,) = tmp_path.rglob("*.nbc")
    for damage in (zeroed_code, lambda content: content[:60], lambda content: b""):
        file.write_bytes(damage(file.read_bytes()))
        assert [hits(load(), np.float64) for _ in range(2)] == [0, 1]


@each_kind
def test_the_code_of_another_precision_is_never_run(hits, load, tmp_path):
    hits(load(), np.float32)
    hits(load(), np.float64)
    first, second = tmp_path.rglob("*.nbc")
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert (hits(load(), np.float32), hits(load(), np.float64)) == (0, 0)


@each_kind
def test_a_failed_write_does_not_revive_old_code(hits, load, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    hits(load(), np.float64)
    (tmp_path / "loops.py").write_text(SOURCE.replace("2 *", "5 *"))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full_disk)
        hits(load(), np.float64, factor=5)
    assert [hits(load(), np.float64, factor=5) for _ in range(2)] == [0, 1]
    assert not list(tmp_path.rglob("*.part"))


def test_the_machine_launches_sealed_code(load, tmp_path):
    values = np.full(1, 3.0)
    Executor(values.dtype).launch(load().loop, [1], [values], 0)
    assert values == 6 and len(list(tmp_path.rglob("*.nbc"))) == 1 and not list(tmp_path.rglob("*.nbi"))


@each_kind
@pytest.mark.filterwarnings("error")
def test_ctrl_c_inside_llvm_is_not_lost(hits, load, monkeypatch):
    original, before = ExecutionEngine._find_module_ptr, signal.signal(signal.SIGINT, signal.default_int_handler)

    def pressing_ctrl_c(*arguments):
        monkeypatch.setattr(ExecutionEngine, "_find_module_ptr", original)
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(ExecutionEngine, "_find_module_ptr", pressing_ctrl_c)
    try:
        with pytest.raises(KeyboardInterrupt):
            hits(load(), np.float64)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    hits(load(), np.float64)


def test_only_long_compiling_is_announced_and_only_once(load, monkeypatch, capsys):
    def announced(patience, *dtypes):
        monkeypatch.setattr(numba_cache, "_notice", numba_cache._Notice())
        numba_cache._notice.patience = patience
        for dtype in dtypes:
            hand_written(load(), dtype)
        return capsys.readouterr().err.count("Compiling")

    assert announced(1000, np.float32) == 0
    assert announced(0, np.float32) == 0  # found on disk
    assert announced(0, np.float64, np.int64) == 1


def test_processes_that_race_and_die_leave_right_code(load, tmp_path):
    job = "import loops, numpy as np; print(loops.twice(np.{}(3)))"
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    racing = [
        subprocess.Popen([sys.executable, "-c", job.format(name)], cwd=tmp_path, env=environment, stdout=-1, text=True)
        for name in ("float32", "float64") * 2
    ]
    while not list(tmp_path.rglob("*.nbc")) and racing[0].poll() is None:
        time.sleep(0.01)
    for process in racing[2:]:
        process.kill()
    assert [process.communicate()[0] for process in racing][:2] == ["6.0\n"] * 2
    assert (hand_written(load(), np.float32), hand_written(load(), np.float64)) == (1, 1)
