"""Whether `predict` keeps its word, and what it costs: `python -m benchmarks.prediction [PART ...]`."""

import argparse
import re
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

import cumulantnet as cn
from benchmarks.prediction_cases import halves, outputs_of, reference
from benchmarks.public_cases import Case

TOLERANCES = (0.05, 0.02, 0.005)
_LEVELS = [0.01, 0.05, 0.5, 0.95, 0.99]
_TIMED_SAMPLES = 2500


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


@torch.no_grad()
def plain_seconds(case: Case, tolerance: float) -> float:
    """For the 1 / tolerance^2 independent samples whose mean has that error. Long runs are scaled from a part."""
    count = min(round(tolerance**-2), _TIMED_SAMPLES)

    def sample() -> None:
        outputs = case.model(case.point + case.std * torch.randn(count, *case.point.shape[1:])).flatten(1)
        outputs.mean(0), outputs.T.cov()

    return seconds(sample, 2) / count / tolerance**2


def honesty(cases: list[Case]) -> None:
    rows, methods = [], Counter[str]()
    for seed, case in enumerate(cases):
        true = reference(case)
        cn.predict(case.model, case.noisy, 0.1)
        for tolerance in TOLERANCES:
            start = time.process_time()
            found = cn.predict(case.model, case.noisy, tolerance, seed)
            spent, plain = time.process_time() - start, plain_seconds(case, tolerance)
            error, cov_error = true.errors_of(found.mean, found.cov)
            # An exact answer is still as far from the reference as that is from the truth.
            stated = np.hypot(float(found.error), true.error)
            cov_stated = np.hypot(float(found.cov_error), 2 * case.reference_samples**-0.5)
            ratios = error / tolerance, error / stated, cov_error / cov_stated, spent / (2 * plain + 0.02)
            rows.append((*ratios, spent / plain))
            methods[re.sub(r"^[\d,]+ ", "", found.method[0])] += 1
            if max(ratios[0] / 1.5, ratios[1] / 3, ratios[3]) > 1:
                print(f"  {case.name}, noise {case.std}, at {tolerance}: {np.round(ratios, 2)} by {found.method[0]}")
    to_tolerance, to_stated, cov_to_stated, to_allowance, to_plain = np.array(rows).T
    print(f"{len(rows)} cases: {dict(methods)}")
    print(f"Within 1.5 tolerances: {np.mean(to_tolerance <= 1.5):.1%}; at worst {to_tolerance.max():.2f}")
    print(f"Within 3 stated errors: {np.mean(to_stated <= 3):.1%}; median {np.median(to_stated):.2f}")
    print(f"Covariance within 3 stated errors: {np.mean(cov_to_stated <= 3):.1%}")
    print(f"Time over twice plain sampling's plus 20 ms: at worst {to_allowance.max():.2f}")
    print(f"Time over plain sampling's at 0.005: median {np.median(to_plain[2::3]):.2f}", flush=True)


def distributions(cases: list[Case]) -> None:
    chances, quantiles = [], []
    for seed, case in enumerate(cases):
        outputs, found = outputs_of(case, 2**16, seed), cn.predict(case.model, case.noisy, 0.02, seed)
        if outputs.shape[1] > 1:
            wins = outputs.argmax(1).bincount(minlength=outputs.shape[1]) / len(outputs)
            chances.append(((found.probabilities - wins) / found.probability_error)[0, wins > 0])
        missed = found.quantile(_LEVELS)[:, 0] - outputs.quantile(torch.tensor(_LEVELS).double(), 0)
        rounding = 1e-6 * outputs.abs().amax(0)  # a saturated output has quantiles without any sampling error
        quantiles.append((missed / (found.quantile_error(_LEVELS)[:, 0] + rounding)).flatten())
    for name, ratios in (("chances", torch.cat(chances).abs()), ("quantiles", torch.cat(quantiles).abs())):
        within = [f"{(ratios <= n).double().mean():.1%} within {n}" for n in (1, 3)]
        print(f"{len(ratios)} {name}: {' and '.join(within)} stated errors", flush=True)


def savings() -> None:
    print("| Network | Method at 0.002 | Time | Over plain sampling's |\n| --- | --- | --- | --- |")
    shallow = ([2, 40, 1], [20, 64, 3], [64, 128, 10], [784, 256, 10], [784, 1024, 10])
    for widths in (*shallow, *([width] * 6 for width in (128, 256, 512)), [256] * 10):
        for activation in (nn.ReLU(), nn.Tanh()):
            model = cn.mlp(widths, activation, seed=7, weight_std=2**0.5, bias_std=0.1)
            case = Case("", model, torch.zeros(1, widths[0]), 1.0, 0)
            work = partial(cn.predict, model, case.noisy, 0.002)
            method, spent = work().method[0], seconds(work, 1 if len(widths) > 3 else 3)
            cells = f"{widths[0]}, {len(widths) - 2} x {widths[1]} {activation}", method, f"{spent:.2g} s"
            print(f"| {' | '.join(cells)} | {spent / plain_seconds(case, 0.002):.3f} |", flush=True)


def main() -> None:
    parts = {
        "first-half": lambda: honesty(halves()[0]),
        "second-half": lambda: honesty(halves()[1]),
        "distributions": lambda: distributions(halves()[1]),
        "savings": savings,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts), help=", ".join(parts))
    torch.set_num_threads(1)
    for name in parser.parse_args().parts:
        print(f"\n{name}")
        parts[name]()


if __name__ == "__main__":
    main()
