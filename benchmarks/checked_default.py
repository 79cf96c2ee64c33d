"""How often the default of `propagate` answers, how far off it is then, and what its check costs.

python -m benchmarks.checked_default [random|public] [--seeds N] [--first-seed S]
"""

import argparse
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

import cumulantnet as cn
from benchmarks.public_cases import Case, convolutional_cases, dense_cases

# Each with the scales of its weights and biases.
ACTIVATIONS: dict[str, tuple[Callable[[], nn.Module], float, float]] = {
    "ReLU": (nn.ReLU, 2**0.5, 0.1),
    "tanh": (nn.Tanh, 1.5, 0.1),
    "GELU": (nn.GELU, 2**0.5, 0.3),
    "quadratic": (lambda: cn.Quadratic(0.5), 0.75, 0.75),
}


class Outcome(NamedTuple):
    method: str
    error: float  # of the mean, in standard deviations
    cost: float  # in runs of order 2


def random_cases(activation: str, depth: int, seeds: range) -> Iterator[Case]:
    make, weight_std, bias_std = ACTIVATIONS[activation]
    for width, seed in itertools.product((8, 16, 32, 64, 128, 256), seeds):
        widths = [(width, 4)[seed % 2], *[width] * depth, (10, 1, width)[seed % 3]]
        model = cn.mlp(widths, make(), seed=seed, weight_std=weight_std, bias_std=bias_std).requires_grad_(False)
        point = 0.5 * torch.randn(1, widths[0], generator=torch.Generator().manual_seed(seed))
        yield Case(f"{activation} {widths}, seed {seed}", model, point, (1.0, 0.5)[seed // 2 % 2], 20_000)


def outcome(case: Case, reference: Callable[[], tuple[torch.Tensor, torch.Tensor]]) -> Outcome:
    plain = min(_seconds(lambda: cn.propagate(case.model, case.noisy, 2, "torch", allow_invalid=True)) for _ in "ab")
    start = time.process_time()
    try:
        out = cn.propagate(case.model, case.noisy, backend="torch")
    except cn.AccuracyError:
        return Outcome("refused", 0.0, (time.process_time() - start) / plain)
    cost, (mean, cov) = (time.process_time() - start) / plain, reference()
    method = f"order {out.truncation.order}" + (f" with {out.truncation.components}" * (out.truncation.components > 1))
    error = (
        float((out.mean[0] - mean).norm() / cov.trace().sqrt())
        if cov.ndim
        else float((out.mean - mean).abs() / cov**0.5)
    )
    return Outcome(method if out.error.any() else "exact", error, cost)


def _seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", choices=["random", "public"], nargs="?", default="random")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    if options.networks == "public":
        for case in itertools.chain(dense_cases(), convolutional_cases()):
            found = outcome(case, case.reference)
            print(f"{case.name}: {found.method}, error {found.error:.3f}, cost {found.cost:.1f}", flush=True)
        return
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for activation, depth in itertools.product(ACTIVATIONS, (1, 2, 3, 4)):
        cases = random_cases(activation, depth, seeds)
        found = [outcome(case, lambda case=case: case.antithetic(case.reference_samples, 1)) for case in cases]
        costs = [each.cost for each in found]
        print(
            f"{activation}, depth {depth}: worst error {max(each.error for each in found):.3f}, "
            f"median cost {statistics.median(costs):.1f}, most {max(costs):.0f}, "
            f"{dict(Counter(each.method for each in found))}",
            flush=True,
        )


if __name__ == "__main__":
    main()
