"""Whole processes in CPU time, from an empty and from a filled cache: `python -m benchmarks.cold_start`."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.against_release import HERE, ONE_THREAD, checkout
from benchmarks.timing import Target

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
cn.propagate(cn.mlp([4] * 4, seed=0), cn.Cumulants(torch.zeros(4), torch.eye(4)), 5, {backend!r})
"""


def run(arguments: list[str], cache: str, folder: Path = HERE) -> tuple[float, str]:
    """The time, and what was printed."""
    places = {"CUMULANTNET_CACHE": cache, "NUMBA_CACHE_DIR": cache, "PYTHONPATH": str(folder)}
    command, start = [sys.executable, "-P", *arguments], os.times()
    printed = subprocess.run(command, env=os.environ | ONE_THREAD | places, check=True, capture_output=True, text=True)
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system, printed.stdout


def cold(arguments: list[str], folder: Path = HERE) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        return run(arguments, cache, folder)


def first_result(release: Path | None) -> Iterator[str]:
    """Importing torch is no work of ours, and the user has done it to make a model; the target leaves it out."""
    times = []
    for folder in filter(None, (HERE, release)):
        for package in ("cumulantnet", "codegen", "diagrams", "generated", "runtime"):
            compileall.compile_dir(folder / package, quiet=1)  # as an installation does
        whole, printed = cold(["-c", FIRST_RESULT], folder)
        times.append((float(printed), whole))
    (own, whole), *others = times
    yield f"{own:.2f} s after importing torch, {whole:.1f} s with it"
    for their_own, their_whole in others:
        ratios = f"{their_own / own:.1f}x our time, {their_own:.1f} s; with the import {their_whole / whole:.1f}x"
        yield f"    the release  {ratios}{Target(8).verdict(their_own / own)}"


def fifth_order(_: Path | None) -> Iterator[str]:
    yield ", ".join(
        f"{cold(['-c', FIFTH_ORDER.format(backend=name)])[0]:.1f} s on {name}" for name in ("auto", "numba")
    )


def commands(_: Path | None) -> Iterator[str]:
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
    parser.add_argument("--release", type=checkout, help="another checkout, to set beside the first result")
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    arguments = parser.parse_args()
    for name, row in ROWS.items():
        if arguments.only in name:
            print(f"{name}:", "\n".join(row(arguments.release)), flush=True)


if __name__ == "__main__":
    main()
