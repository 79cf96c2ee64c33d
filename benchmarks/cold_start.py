"""Whole processes in CPU time, from an empty and from a filled cache: `python -m benchmarks.cold_start`."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
FIRST_RESULT = """
import time, torch
start = time.process_time()
import cumulantnet as cn
model, x = cn.mlp([16] * 5 + [2], torch.nn.ReLU(), seed=0), cn.Cumulants(torch.zeros(16), torch.eye(16))
cn.propagate(model, x, 2).mean, cn.propagate(model, x, cn.Truncation(3, wide=True)).mean
print(time.process_time() - start)
"""
FIFTH_ORDER = """
import torch, cumulantnet as cn
model, x = cn.mlp([4] * 4, seed=0), cn.Cumulants(torch.zeros(4), torch.eye(4))
cn.propagate(model, x, 5, {backend!r}, allow_invalid=True)
"""


def run(arguments: list[str], cache: str) -> tuple[float, str]:
    """The time, and what was printed."""
    places = {"CUMULANTNET_CACHE": cache, "NUMBA_CACHE_DIR": cache, "PYTHONPATH": str(ROOT)}
    command, start = [sys.executable, "-P", *arguments], os.times()
    printed = subprocess.run(command, env=os.environ | ONE_THREAD | places, check=True, capture_output=True, text=True)
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system, printed.stdout


def cold(arguments: list[str]) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        return run(arguments, cache)


def first_result() -> Iterator[str]:
    """Importing torch is timed apart, since the user has done it to make a model."""
    for package in ("cumulantnet", "codegen", "diagrams", "generated", "runtime"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as an installation does
    whole, printed = cold(["-c", FIRST_RESULT])
    yield f"{float(printed):.2f} s after importing torch, {whole:.1f} s with it"


def fifth_order() -> Iterator[str]:
    yield ", ".join(
        f"{cold(['-c', FIFTH_ORDER.format(backend=name)])[0]:.1f} s on {name}" for name in ("auto", "numba")
    )


def commands() -> Iterator[str]:
    train = ["-m", "cumulantnet", "train", "xor"]
    warm = {
        "train xor": train,
        "import torch, numba": ["-c", "import torch, numba"],
        "--help": ["-m", "cumulantnet", "--help"],
        "derive --order 2": ["-m", "cumulantnet", "derive", "--order", "2"],
    }
    with tempfile.TemporaryDirectory() as cache:
        yield f"train xor takes {run(train, cache)[0]:.1f} s with an empty cache. With a filled one:"
        for name, arguments in warm.items():
            yield f"    {name:20} {min(run(arguments, cache)[0] for _ in range(2)):5.1f} s"


ROWS = {
    "First result, ReLU at orders 2 and 3": first_result,
    "First result, quadratic at order 5": fifth_order,
    "Commands": commands,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    arguments = parser.parse_args()
    for name, row in ROWS.items():
        if arguments.only in name:
            print(f"{name}:", "\n".join(row()), flush=True)


if __name__ == "__main__":
    main()
