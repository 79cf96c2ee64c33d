"""`auto` waits for the compiler only where that pays, and depends on the call alone."""

import ast
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet._base import progress
from cumulantnet.runtime.backends import kernels
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.objectives import SquaredError

MODEL, X = cn.mlp([2, 4, 1], seed=0), cn.Cumulants(torch.zeros(2), torch.eye(2))
SEEDED_FITS = """
import hashlib, cumulantnet as cn
for steps in (30, 5000):
    model = cn.mlp([2, 6, 1], seed=0)
    history = cn.fit(model, cn.tasks.xor().components, steps, check=False)
    print(hashlib.sha256(history.loss.tobytes() + model[0].weight.numpy(force=True).tobytes()).hexdigest())
"""


def backend_for(model, steps):
    return Evaluation(model, cn.tasks.xor().components, SquaredError(True), repeats=steps).backend.name


def test_small_work_starts_on_torch_and_large_work_on_numba():
    assert cn.plan(cn.mlp([2, 16, 16, 1], nn.ReLU(), seed=0), X, cn.Truncation(3, wide=True)).backend == "torch"
    assert cn.plan(cn.mlp([2, 2500, 2500, 2500, 1], seed=0), X, 3).backend == "numba"


@pytest.mark.parametrize("activation", [cn.Quadratic(0.5), nn.ReLU(), nn.Tanh()], ids=str)
def test_a_long_fit_takes_numba_and_a_short_one_does_not(activation):
    model = cn.mlp([2, 10, 10, 1], activation, seed=0)
    assert [backend_for(model, steps) for steps in (200, 2000)] == ["torch", "numba"]


def test_neither_repeated_calls_nor_compiled_code_change_the_choice():
    first = cn.propagate(MODEL, X, 2)
    cn.propagate(MODEL, X, 2, "numba")
    for _ in range(30):
        assert all(map(torch.equal, cn.propagate(MODEL, X, 2), first))
    assert cn.plan(MODEL, X, 2).backend == "torch"


def test_a_seeded_fit_gives_the_same_bits_with_an_empty_and_a_warm_cache(tmp_path):
    assert [backend_for(cn.mlp([2, 6, 1]), steps) for steps in (30, 5000)] == ["torch", "numba"]
    caches = dict.fromkeys(("CUMULANTNET_CACHE", "NUMBA_CACHE_DIR"), str(tmp_path))
    command = [sys.executable, "-c", SEEDED_FITS]
    cold, warm = (subprocess.check_output(command, env=os.environ | caches, text=True) for _ in range(2))
    assert cold == warm and len(cold.split()) == 2 and any(tmp_path.rglob("*.nbc"))


def test_a_long_derivation_is_announced_in_a_log(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("CUMULANTNET_CACHE", str(tmp_path))
    heard, deadline = [], time.monotonic() + 10

    def derive(*_):
        while not any(heard) and time.monotonic() < deadline:
            time.sleep(0.01)
            heard.append(capsys.readouterr().err)
        return ""

    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_LINE", 0.01)
    monkeypatch.setattr(kernels, "_compiler", lambda: SimpleNamespace(runtime_source=derive))
    kernels.kernel_module.__wrapped__(SimpleNamespace(name="slow"), "torch")
    assert "Deriving a kernel" in "".join(heard)


def test_the_digest_covers_all_that_the_compiler_imports(monkeypatch):
    package, read = Path(cn.__file__).parent, []
    original = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or original(path))
    kernels.compiler_digest.__wrapped__()
    covered = {path.relative_to(package).parts[0] for path in read}
    imports = (
        node for path in read for node in ast.walk(ast.parse(original(path))) if isinstance(node, ast.ImportFrom)
    )
    used = {node.module.split(".")[1] for node in imports if node.module.startswith("cumulantnet.")}
    assert {"codegen", "diagrams", "_base"} <= used & covered and used - {"runtime"} <= covered
