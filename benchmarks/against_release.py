"""The speed benchmark's work, timed in turns with another checkout: `python -m benchmarks.against_release DIR`."""

import argparse
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

_TURNS, _SECONDS_A_TURN = 4, 0.3


def cases() -> dict[str, Callable[[], Any]]:
    """Only public names are used, and imported late, so that this runs on either checkout."""
    import numpy as np
    import torch

    import cumulantnet as cn

    def xor(depth: int) -> Callable[[], Any]:
        stats = cn.tasks.xor().components
        return lambda: cn.fit(cn.mlp([2, *[10] * depth, 1], seed=0), stats, 2000, backend="numba")

    def gradient(widths: list[int], stats: cn.Statistics, order: int) -> Callable[[], Any]:
        model = cn.mlp(widths, seed=0)
        return lambda: torch.autograd.grad(cn.loss(model, stats, order, "numba"), list(model.parameters()))

    def wide(width: int) -> Callable[[], Any]:
        model = cn.mlp([width] * 6, torch.nn.ReLU(), 0, weight_std=1.0, bias_std=0.1, dtype=torch.float64)
        for linear in model.requires_grad_(False)[2::2]:
            linear.weight *= 2**0.5
        x = cn.Cumulants(torch.zeros(width).double(), torch.eye(width).double())
        return lambda: cn.propagate(model, x, cn.Truncation(3, wide=True), "numba").cov

    skewed = 0.3 * np.random.default_rng(0).exponential(size=(4000, 64)) - 0.3
    return {
        **{f"XOR, depth {depth}": xor(depth) for depth in (1, 4)},
        "MNIST": gradient([784, 100, 10], cn.estimate(*cn.tasks.mnist(os.environ.get("CUMULANTNET_MNIST")).train), 2),
        "Order 3 dense": gradient([64] * 5 + [4], cn.estimate(skewed, np.arange(4000) % 4, order=3), 3),
        **{f"ReLU, width {width}": wide(width) for width in (16, 64, 256)},
    }


def serve() -> None:
    """Print the names of the cases, and then the best time of each one that is asked for."""
    warnings.simplefilter("ignore")
    known = cases()
    for run in known.values():
        run()
    print(";".join(known), flush=True)
    for name in sys.stdin:
        times: list[float] = []
        while len(times) < 2 or sum(times) < _SECONDS_A_TURN:
            start = time.perf_counter()
            known[name.strip()]()
            times.append(time.perf_counter() - start)
        print(min(times), flush=True)


def _worker(checkout: Path) -> Any:
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    command = [sys.executable, "-P", "-c", f"import runpy; runpy.run_path({__file__!r})['serve']()"]
    environment = os.environ | threads | {"PYTHONPATH": str(checkout.resolve())}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def _time(worker: Any, name: str) -> float:
    print(name, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    other = parser.parse_args().checkout
    if not (other / "cumulantnet" / "__init__.py").exists():
        parser.error(f"{other} is no checkout of cumulantnet")
    with _worker(other) as theirs, _worker(Path(__file__).parents[1]) as ours:
        names, _ = (worker.stdout.readline().strip().split(";") for worker in (theirs, ours))
        for name in names:
            before, now = map(min, zip(*((_time(theirs, name), _time(ours, name)) for _ in range(_TURNS)), strict=True))
            print(
                f"{name:16} {now / before:.2f} of its time: {1e3 * now:.1f} against {1e3 * before:.1f} ms", flush=True
            )


if __name__ == "__main__":
    main()
