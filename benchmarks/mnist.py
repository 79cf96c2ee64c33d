"""The figures for docs/mnist.md: `python -m benchmarks.mnist [headline|table|relu ...] [--data-dir DIR]`."""

import argparse
import functools
import itertools
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet import tasks
from cumulantnet.runtime.analysis.scores import score

SEEDS = range(3)
# The order, the rank and the components a class.
DESCRIPTIONS = {
    "Gaussian": (2, None, 1),
    "order 4": (4, 50, 1),
    "16 components": (2, 50, 16),
    "8 components": (2, 50, 8),
}


def clock() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def since(start: np.ndarray) -> str:
    wall, cpu = clock() - start
    return f"{wall:.1f} s ({cpu:.1f} s of CPU)"


class Benchmark:
    def __init__(self, data_dir: Path | None) -> None:
        self.task = tasks.mnist(data_dir)
        self.statistics = functools.cache(self._estimate)

    def _estimate(self, description: str) -> cn.Statistics:
        start = clock()
        stats = cn.estimate(*self.task.train, *DESCRIPTIONS[description])
        print(f"estimating {description}: {since(start)}")
        return stats

    def train(self, description: str, model: nn.Module, seed: int, steps: int, lr: float) -> float:
        """Returns the test accuracy in percent."""
        if description == "samples":
            samples, labels = self.task.train
            cn.fit_samples(model, samples, torch.eye(10)[labels], steps, lr, batch_size=100, seed=seed)
        else:
            cn.fit(model, self.statistics(description), steps, lr, method="diagrams")
        return 100 * tasks.accuracy(model, *self.task.test)

    def row(self, description: str, depth: int, activation: nn.Module, lr: float, bias_std: float = 0.75) -> None:
        if description != "samples":
            self.statistics(description)
        start = clock()
        widths = [784, *[100] * depth, 10]
        models = {seed: cn.mlp(widths, activation, seed, bias_std=bias_std) for seed in SEEDS}
        results = [self.train(description, model, seed, 1200, lr) for seed, model in models.items()]
        each = ", ".join(f"{result:.2f}" for result in results)
        print(f"{description}, {activation}, depth {depth}: {np.mean(results):.2f}% ({each}), {since(start)}")

    def headline(self) -> None:
        """Run this first for its time to include estimation, and for the peak memory to be its own."""
        start = clock()
        model = cn.mlp([784, 250, 10], seed=0)
        accuracy = self.train("order 4", model, 0, 4000, 3e-3)
        predicted, measured = (
            cn.loss(model, self.statistics("order 4")).item(),
            score(model, *self.task.train).loss,
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"order 4, width 250, 4000 steps: {accuracy:.2f}% in {since(start)}, at most {peak / 1e9:.2f} GB")
        print(f"predicted loss {predicted:.4f}, on the samples {measured:.4f} ({predicted / measured - 1:+.2%})")

    def table(self) -> None:
        for depth, description in itertools.product((1, 2), ["Gaussian", "order 4", "16 components", "samples"]):
            self.row(description, depth, cn.Quadratic(0.5), 1e-3)

    def relu(self) -> None:
        self.row("8 components", 2, nn.ReLU(), 3e-3, bias_std=0)


def main() -> None:
    known = ["headline", "table", "relu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--data-dir", type=Path, help="the IDX files; without it they are downloaded")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    benchmark = Benchmark(arguments.data_dir)
    print(f"{torch.get_num_threads()} threads")
    for part in arguments.parts or known:
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()
