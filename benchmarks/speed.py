"""Generated kernels against eager PyTorch, the peer mlp_kprop and sampling: `python -m benchmarks.speed`."""

import argparse
import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

import cumulantnet as cn
from benchmarks import baseline, random_networks
from benchmarks.timing import interleaved, peak_bytes
from cumulantnet._support.numba_machine import Machine
from cumulantnet._support.numba_products import multiply

WIDE = cn.Truncation(3, wide=True)


@dataclass(frozen=True)
class Case:
    name: str
    target: float
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    # Raises if the two results disagree, and else says how close they are.
    compare: Callable[[Any, Any], str]
    operations: int
    dtype: torch.dtype = torch.float32


def layers_of(model: nn.Sequential) -> baseline.Layers:
    return [(linear.weight, linear.bias) for linear in model[::2]]


def agreement(ours: list[Tensor], theirs: list[Tensor]) -> str:
    worst = max(float((a - b).norm() / b.norm()) for a, b in zip(ours, theirs, strict=True))
    assert worst < 1e-3, f"the two sides differ by {worst:.1e}"
    return f"differ by {worst:.0e}"


def xor(depth: int, target: float) -> Case:
    stats, start = cn.tasks.xor().components, cn.mlp([2, *[10] * depth, 1], seed=0)
    data = [tensor.float() for tensor in (*stats.cumulants, stats.weights, stats.targets)]
    model = copy.deepcopy(start)

    def from_the_start(train: Callable[[], Any]) -> Callable[[], list[Tensor]]:
        def run() -> list[Tensor]:
            for parameter, initial in zip(model.parameters(), start.parameters(), strict=True):
                parameter.data.copy_(initial)
            return [torch.as_tensor(train())]

        return run

    ours = from_the_start(lambda: cn.fit(model, stats, steps=2000, backend="numba").loss)
    theirs = from_the_start(lambda: baseline.fit(layers_of(model), *data, 0.5, 2000))
    return Case(
        f"XOR, 2000 steps, depth {depth}",
        target,
        ours,
        theirs,
        agreement,
        2000 * cn.plan(model, stats, 2, "numba").operations,
    )


def loss_and_gradient(name: str, target: float, model: nn.Sequential, stats: cn.Statistics, order: int) -> Case:
    cumulants = [tensor.float() for tensor in stats.cumulants]
    weights, targets = stats.weights.float(), stats.targets.float()
    propagate = baseline.second_order if order == 2 else baseline.third_order

    def with_gradient(value: Tensor) -> list[Tensor]:
        return [value.detach(), *torch.autograd.grad(value, list(model.parameters()))]

    return Case(
        name,
        target,
        lambda: with_gradient(cn.loss(model, stats, order, "numba")),
        lambda: with_gradient(baseline.loss(*propagate(layers_of(model), *cumulants, 0.5)[:2], weights, targets)),
        agreement,
        cn.plan(model, stats, order, "numba").operations,
    )


def mnist(data_dir: str) -> Case:
    stats = cn.estimate(*cn.tasks.mnist(data_dir).train)
    return loss_and_gradient("MNIST, Gaussian, 784-100-10", 3.5, cn.mlp([784, 100, 10], seed=0), stats, 2)


def dense_third_order() -> Case:
    samples = 0.3 * np.random.default_rng(0).exponential(size=(4000, 64)) - 0.3
    stats = cn.estimate(samples, np.arange(4000) % 4, order=3)
    return loss_and_gradient("Order 3 dense, 4 x 64", 6, cn.mlp([64] * 5 + [4], seed=0), stats, 3)


def wide(width: int, target: float) -> Case:
    model, true = random_networks.random_network("relu", width, 0), random_networks.reference("relu", width, 0)

    def compare(ours: Any, theirs: Any) -> str:
        (mean, cov), (peer_mean, peer_cov) = (random_networks.errors(found, true) for found in (ours, theirs))
        assert max(mean / peer_mean, cov / peer_cov) < 2, "our error is far above the peer's"
        return f"errors: mean {mean:.2g} vs {peer_mean:.2g}, covariance {cov:.2g} vs {peer_cov:.2g}"

    operations = cn.plan(model, random_networks.standard_input(width), WIDE, "numba").operations
    sides = random_networks.ours(model, WIDE), random_networks.peer(model, "relu")
    return Case(f"ReLU, order 3 wide, width {width}", target, *sides, compare, operations, torch.float64)


def cases(data_dir: str | None) -> Iterator[Case]:
    yield from (xor(1, 100), xor(4, 50))
    if data_dir:
        yield mnist(data_dir)
    else:
        print("MNIST is left out: give --data-dir or set CUMULANTNET_MNIST.")
    yield dense_third_order()
    if random_networks.HAS_PEER:
        yield from (wide(width, target) for width, target in ((16, 10), (64, 5), (256, 2)))
    else:
        print("mlp_kprop is left out: it cannot be imported.")


@functools.cache
def product_rate(dtype: torch.dtype, threads: int) -> float:
    """The best rate of torch, NumPy and our own loop on a product of 1024 x 1024 matrices."""
    a, b, c = torch.randn(3, 1, 1024, 1024, dtype=dtype)
    arrays = [tensor.numpy() for tensor in (c, a, b)]
    machine = Machine(arrays[0].dtype, threads=threads)
    sides = (lambda: a @ b, lambda: arrays[1] @ arrays[2], lambda: multiply(machine, *arrays))
    rates = [2 * 1024**3 / interleaved([side], 0.3)[0] for side in sides]
    names = ("torch", "NumPy", "ours")
    listed = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in zip(names, rates, strict=True))
    print(f"  ({dtype} products in GFLOP/s: {listed})")
    return max(rates)


def report(case: Case, threads: int, seconds: float) -> None:
    closeness, rate = case.compare(case.ours(), case.theirs()), product_rate(case.dtype, threads)
    ours, theirs = interleaved([case.ours, case.theirs], seconds)
    memory = " vs ".join(f"{peak_bytes(side) / 1e6:.0f}" for side in (case.ours, case.theirs))
    print(
        f"{case.name:32} {theirs / ours:6.1f}x (target {case.target:g}x)  {1e3 * ours:.1f} vs {1e3 * theirs:.1f} ms  "
        f"{memory} MB  {case.operations / ours / rate:.0%} of the product rate  {closeness}",
        flush=True,
    )


def against_sampling(seconds: float) -> None:
    """The mean of n samples is off by 1 / sqrt(n) output standard deviations, in root mean square."""
    model, true = random_networks.random_network("relu", 256, 0), random_networks.reference("relu", 256, 0)
    single, batch = copy.deepcopy(model).float(), 1024
    sides = {"ours": random_networks.ours(model, WIDE)}
    if random_networks.HAS_PEER:
        sides["mlp_kprop"] = random_networks.peer(model, "relu")
    *times, per_batch = interleaved([*sides.values(), lambda: single(torch.randn(batch, 256)).sum(0)], seconds)
    print("Against sampling in the same time (our target: 17x)")
    for (name, side), time in zip(sides.items(), times, strict=True):
        error, count = random_networks.errors(side(), true)[0], batch * time / per_batch
        print(f"Width 256, {name}: mean {count**-0.5 / error:.1f}x closer than {count:,.0f} samples")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default=os.environ.get("CUMULANTNET_MNIST"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each case")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cn.CumulantNetWarning)
    print("The first run samples references for some minutes, and keeps them in the cache folder.")
    chosen = [case for case in cases(arguments.data_dir) if arguments.only in case.name]
    for threads in arguments.threads:
        print(f"\n{threads} thread{'s' * (threads > 1)}")
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # our kernels obey the lower of the two
        with threadpool_limits(threads):
            for case in chosen:
                report(case, threads, arguments.seconds)
            if not arguments.only:
                against_sampling(arguments.seconds)


if __name__ == "__main__":
    main()
