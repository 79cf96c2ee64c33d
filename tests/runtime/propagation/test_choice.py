"""`auto` waits for the compiler only where that pays, and uses what is compiled."""

import ast
import shutil
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet._base import progress
from cumulantnet._support import numba_cache
from cumulantnet.runtime.backends import kernels, readiness
from cumulantnet.runtime.propagation import choice
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.objectives import SquaredError
from cumulantnet.runtime.training import training

MODEL, X = cn.mlp([2, 4, 1], seed=0), cn.Cumulants(torch.zeros(2), torch.eye(2))


@pytest.fixture(autouse=True)
def new_process(tmp_path, monkeypatch):
    def forget():
        monkeypatch.setattr(readiness, "_is_ready", {})
        monkeypatch.setattr(choice, "_forgone", defaultdict(float))

    monkeypatch.setenv("CUMULANTNET_CACHE", str(tmp_path))
    forget()
    return forget


def test_small_work_starts_on_torch_and_large_work_on_numba():
    assert cn.plan(cn.mlp([2, 16, 16, 1], nn.ReLU(), seed=0), X, cn.Truncation(3, wide=True)).backend == "torch"
    stats = cn.tasks.xor().components
    short, long = (Evaluation(MODEL, stats, SquaredError(True), repeats=steps).backend.name for steps in (100, 100_000))
    assert (short, long) == ("torch", "numba")
    with choice.expecting_reruns():
        assert Evaluation(MODEL, stats, SquaredError(True), repeats=100).backend.name == "numba"
    assert cn.plan(cn.mlp([2, 2500, 2500, 2500, 1], seed=0), X, 3).backend == "numba"


def test_repeated_calls_end_up_on_numba_and_plans_do_not_count(monkeypatch):
    monkeypatch.setattr(choice, "_ON_A_STAGE", 0.1)
    monkeypatch.setattr(choice, "_stakes", type(choice._stakes)())
    assert {cn.plan(MODEL, X).backend for _ in range(30)} == {"torch"}
    backends = []
    for _ in range(30):
        backends.append(cn.plan(MODEL, X).backend)
        cn.propagate(MODEL, X)
    assert backends[:2] == ["torch"] * 2 and backends[-1] == "numba" and backends == sorted(backends, reverse=True)


def test_what_is_on_disk_is_used_while_it_is_there(new_process, tmp_path, monkeypatch):
    cn.propagate(MODEL, X, backend="torch")
    assert cn.plan(MODEL, X).backend == "torch"
    cn.propagate(MODEL, X, backend="numba")
    new_process()
    assert cn.plan(MODEL, X).backend == "numba"
    assert cn.plan(cn.mlp([2, 4, 1], seed=0, dtype=torch.float64), X).backend == "torch"

    shutil.rmtree(tmp_path)
    new_process()
    monkeypatch.setattr(numba_cache, "files_in_use", {str(tmp_path / "deleted.nbc")})
    cn.propagate(MODEL, X, backend="numba")
    assert cn.plan(MODEL, X).backend == "numba"
    new_process()
    assert cn.plan(MODEL, X).backend == "torch"


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()], ids=str)
def test_a_long_fit_takes_the_compiled_loop_where_calls_on_numba_would_not_pay(activation):
    model, stats = cn.mlp([2, 10, 10, 1], activation, seed=0), cn.tasks.xor().components

    def loops(steps, backend="auto"):
        run = Evaluation(model, stats, SquaredError(True), backend=backend, repeats=steps)
        return run.choice.loop_pays(run.lowered.program, steps)

    assert [loops(200), loops(2000), loops(10**6, "torch"), loops(200, "numba")] == [False, True, False, True]


def test_the_compiled_loop_vouches_for_itself_but_not_for_calls(new_process, monkeypatch):
    model, stats = cn.mlp([2, 4, 1], seed=0), cn.tasks.xor().components
    cn.fit(model, stats, 3, backend="numba")
    new_process()
    assert cn.plan(model, stats).backend == "torch"
    monkeypatch.setattr(training, "TorchTrainer", None)
    assert len(cn.fit(model, stats, 3).loss) == 3


def test_a_long_derivation_is_announced_in_a_log(monkeypatch, capsys):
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
