"""Error against time for orders 2 and 3, mixtures and sampling on the dense public networks.

python -m benchmarks.mixtures [--plot FILE]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import cumulantnet as cn
from benchmarks.prediction_cases import public_dense, reference
from benchmarks.public_cases import Case, Moments
from cumulantnet.plots import panels

_REPEATS = 4


class Point(NamedTuple):
    seconds: float
    mean_error: float
    cov_error: float


def measured(case: Case, runs: list[Callable[[], Moments]]) -> Point:
    """The least CPU time of the runs, and the root mean square of their errors."""
    true, seconds, errors = reference(case), [], []
    for run in runs:
        start = time.process_time()
        errors.append(true.errors_of(*run()))
        seconds.append(time.process_time() - start)
    return Point(min(seconds), *np.sqrt(np.square(errors).mean(0)))


def expansion(case: Case, order: int, components: int) -> Point:
    def run() -> Moments:
        truncation = cn.Truncation(order, wide=order > 2, components=components)
        out = cn.propagate(case.model, case.noisy, truncation, "torch", allow_invalid=True)
        return out.mean, out.cov

    return measured(case, [run] * (2 if components == 1 else 1))


def prediction(case: Case, tolerance: float, seed: int) -> Moments:
    found = cn.predict(case.model, case.noisy, tolerance, seed)
    return found.mean, found.cov


def curves(case: Case) -> dict[str, dict[float, Point]]:
    counts, seeds = (1, 3, 9, 27, 81, 243) if case.point.numel() < 10 else (1, 3, 9, 27), range(_REPEATS)
    return {
        "order 2": {count: expansion(case, 2, count) for count in counts},
        "order 3": {count: expansion(case, 3, count) for count in counts[:-1]},
        "antithetic sampling": {
            n: measured(case, [partial(case.antithetic, n, seed) for seed in seeds]) for n in (250, 2000, 16000)
        },
        "predict": {t: measured(case, [partial(prediction, case, t, seed) for seed in seeds]) for t in (0.05, 0.01)},
    }


def plot(results: dict[str, dict[str, dict[float, Point]]], path: str) -> None:
    figure, axes = panels(2, 3, size=(3.6, 2.9))
    for panel, (name, lines) in zip(axes, results.items(), strict=False):
        for (label, line), marker in zip(lines.items(), "os^D", strict=True):
            panel.loglog(*list(zip(*line.values(), strict=True))[:2], marker=marker, markersize=4, label=label)
            for count, point in line.items() if label.startswith("order") else ():
                panel.annotate(str(count), point[:2], (3, 3), textcoords="offset points", fontsize=7)
        panel.set(title=name, xlabel="CPU seconds", ylabel="error of the mean")
    axes[-1].axis("off")
    axes[-1].legend(*axes[0].get_legend_handles_labels(), loc="center", title="Numbers count the components")
    figure.savefig(path, dpi=100)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="mixtures.png")
    path, results = parser.parse_args().plot, {}
    warnings.simplefilter("ignore", cn.CumulantNetWarning)
    print("| Network | Method | Components, samples or tolerance: errors, time |\n| --- | --- | --- |")
    for case in public_dense():
        results[case.name] = curves(case)
        for label, line in results[case.name].items():
            cells = [f"{key}: {p.mean_error:.3g} / {p.cov_error:.3g}, {p.seconds:.2g} s" for key, p in line.items()]
            print(f"| {case.name} | {label} | {'; '.join(cells)} |", flush=True)
    plot(results, path)


if __name__ == "__main__":
    main()
