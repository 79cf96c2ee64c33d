"""The figures of training by draws: `python -m benchmarks.sites [PART ...] [--data-dir DIR] [--keep DIR]`.

`--held-out` trains on 50,000 training images and scores the other 10,000. Settings are chosen that way.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.metrics import r2_score
from sklearn.model_selection import train_test_split
from torch import nn

import cumulantnet as cn

PARTS = ("pooled", "sites", "steps", "rows", "convolution", "regression")
DESCRIPTION = {"rank": 60, "components": 60, "min_group_size": 10}
TRAINING = {"lr": 4e-3, "weight_decay": 0.1, "schedule": "one_cycle", "objective": "cross_entropy"}
SITES = [(digit, digit + 1) for digit in range(0, 10, 2)]


def dense(seed: int) -> nn.Module:
    return cn.mlp([784, 400, 400, 10], nn.ReLU(), seed, bias_std=0)


def convolutional(seed: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    torch.manual_seed(seed)
    head = nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *block(1, 16), *block(16, 32), *head)
    return model.to(memory_format=torch.channels_last)


class Benchmark:
    def __init__(self, data_dir: Path | None, folder: Path, held_out: bool, seeds: Sequence[int]) -> None:
        self.data_dir, self.folder, self.held_out, self.seeds = data_dir, folder, held_out, seeds

    @functools.cached_property
    def data(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The images to train on, and those to score."""
        task = cn.tasks.mnist(self.data_dir)
        if not self.held_out:
            return [task.train, task.test]
        parts = np.split(np.random.default_rng(0).permutation(60_000), [50_000])
        return [(task.train[0][rows], task.train[1][rows]) for rows in parts]

    def stored(self, name: str, make: Callable[[], cn.Statistics]) -> cn.Statistics:
        """All statistics pass through a float32 file."""
        path = self.folder / f"{name}{'-held-out' * self.held_out}.safetensors"
        if not path.exists():
            start = time.process_time()
            make().save(path, torch.float32, confidential=True)  # some pixels are lit in only one image of a group
            print(f"making {name}: {time.process_time() - start:.0f} s")
        stats = cn.load(path)
        print(f"{name}: {stats}, {path.stat().st_size / 1e6:.2f} MB, smallest group {stats.counts.min():.0f}")
        return stats

    def estimated(self, digits: Sequence[int]) -> cn.Statistics:
        samples, labels = self.data[0]
        own = np.isin(labels, digits)
        return self.stored("".join(map(str, digits)), lambda: cn.estimate(samples[own], labels[own], **DESCRIPTION))

    def report(self, name: str, build: Callable[[int], nn.Module], train: Callable[..., object]) -> None:
        results = []
        for seed in self.seeds:
            model, start = build(seed), time.process_time()
            train(model, seed=seed)
            results.append(100 * cn.tasks.accuracy(model, *self.data[1]))
            print(f"{name}, seed {seed}: {results[-1]:.2f}% in {time.process_time() - start:.0f} s", flush=True)
        print(f"{name}: {np.mean(results):.2f}%", flush=True)

    def by_draws(self, name: str, stats: cn.Statistics) -> None:
        self.report(name, dense, functools.partial(cn.fit, stats=stats, steps=4000, spread=1.4, **TRAINING))

    def pooled(self) -> None:
        self.by_draws("one file", self.estimated(range(10)))

    def sites(self) -> None:
        parts = [self.estimated(digits) for digits in SITES]
        self.by_draws("five sites", self.stored("merged", lambda: cn.merge(parts)))

    def steps(self) -> None:
        """A network is trained anew at each step, so the last one depends on the last file alone."""
        known = self.estimated(SITES[0])
        for step, digits in enumerate(SITES[1:], 2):
            known = self.stored(f"step-{step}", functools.partial(cn.merge, [known, self.estimated(digits)]))
        self.by_draws("five steps", known)

    def rows(self) -> None:
        samples, targets = self.data[0]
        options = {"samples": samples, "targets": targets, "steps": 4000, "batch_size": 128}
        self.report("pooled rows", dense, functools.partial(cn.fit_samples, **options, **TRAINING))

    def convolution(self) -> None:
        options = {"stats": self.estimated(range(10)), "steps": 4000, "batch_size": 64, "spread": 1.25}
        self.report("convolution", convolutional, functools.partial(cn.fit, **options, **TRAINING))

    def regression(self) -> None:
        """R^2 on a held-out quarter, over five splits. Rows are tried for few steps and for many, as they overfit."""
        tasks = {
            "diabetes": (load_diabetes(return_X_y=True), 1),
            "Friedman 1": (make_friedman1(4000, 5, noise=1, random_state=0), 16),
        }
        for name, ((samples, targets), components) in tasks.items():
            scores: dict[str, list[float]] = {}
            for seed in range(5):
                x, held_x, y, held_y = train_test_split(samples, targets, random_state=seed)
                x, held_x = ((each - x.mean(0)) / x.std(0) for each in (x, held_x))
                y, held_y = ((each - y.mean()) / y.std() for each in (y, held_y))
                stats = cn.estimate(x, targets=y, components=components)
                options = {"lr": 1e-2, "schedule": "one_cycle", "batch_size": 128, "seed": seed}
                trainings = {"statistics": functools.partial(cn.fit, stats=stats, steps=1000)} | {
                    f"rows, {steps} steps": functools.partial(cn.fit_samples, samples=x, targets=y, steps=steps)
                    for steps in (30, 100, 1000)
                }
                for method, train in trainings.items():
                    model = cn.mlp([x.shape[1], 64, 64, 1], nn.ReLU(), seed, bias_std=0)
                    train(model, **options)
                    predicted = model(torch.tensor(held_x).float()).detach()
                    scores.setdefault(method, []).append(r2_score(held_y, predicted))
            print(name, "; ".join(f"{method}: {np.mean(found):.3f}" for method, found in scores.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--data-dir", type=Path, help="the IDX files; without it they are downloaded")
    parser.add_argument("--keep", type=Path, help="a folder in which statistics files are kept between runs")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print(f"{torch.get_num_threads()} threads; times are CPU seconds")
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(arguments.data_dir, arguments.keep or Path(scratch), arguments.held_out, arguments.seeds)
        for part in arguments.parts or PARTS:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
