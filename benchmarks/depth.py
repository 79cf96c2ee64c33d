"""Order 3 through deep ReLU networks, beside mlp_kprop and sampling: `python -m benchmarks.depth`."""

import argparse
import functools
import math
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import cumulantnet as cn
from benchmarks import random_networks
from benchmarks.calls import Call, named
from benchmarks.deep_networks import reference_halves, squared_error
from benchmarks.speed import product_rate
from benchmarks.timing import in_turns, peak_bytes, processor, turn

_BATCH, _SECONDS = 1024, 4.0


class Case(NamedTuple):
    width: int
    depth: int
    seeds: int
    chunks: int  # of the reference


CASES = [Case(256, 32, 4, 2), Case(1024, 16, 1, 40)]
# A call, with a place for its depth, and the lesser of two depths.
GROWTH = {"loss and gradient": ("deep_loss 300 {}", 3), "propagate": ("deep 256 {} 0", 10)}


def operations(call: Call) -> float:
    """Matrix products are counted in a run on torch. A plan gives the other operations."""

    def triangular(shape: Any, other: Any = None, *_: Any, **__: Any) -> int:
        return math.prod(shape) * (other[-1] if isinstance(other, torch.Size) else shape[-1] // 3)

    solvers = dict.fromkeys((torch.ops.aten.linalg_solve_triangular, torch.ops.aten.linalg_cholesky_ex), triangular)
    arguments = call.model, call.given, call.truncation, "torch"
    with FlopCounterMode(display=False, custom_mapping=solvers) as counter:
        cn.propagate(*arguments, allow_invalid=True)
    return counter.get_total_flops() + sum(step.operations for step in cn.plan(*arguments).steps if not step.is_product)


def peer(call: Call) -> tuple[float, Tensor, Tensor]:
    """It ends in a linear layer, which is the identity here."""
    width = call.given.width
    identity = nn.Linear(width, width, bias=False).requires_grad_(False)
    nn.init.eye_(identity.weight)
    work = random_networks.peer(nn.Sequential(*call.model, identity), "relu", [2.0] * (len(call.model) // 2) + [1.0])
    start = time.process_time()
    mean, cov = work()
    return time.process_time() - start, mean, cov.diagonal()


def report(case: Case, seed: int) -> Iterator[str]:
    name, halves = f"deep {case.width} {case.depth} {seed}", reference_halves(case.width, case.depth, seed, case.chunks)

    def quality(mean: Tensor, variances: Tensor) -> str:
        return f"squared error {squared_error(mean, halves):.3g}, least variance {float(variances.min()):.2g}"

    call = named(name)
    mean, cov = call()

    def sample() -> Tensor:
        return call.model(torch.randn(_BATCH, case.width))

    turns = [functools.partial(turn, work, time.process_time) for work in (call, lambda: sample().sum(0))]
    ours, batch = in_turns(turns, _SECONDS)
    work, error, count = operations(call), squared_error(mean, halves), _BATCH * ours / batch
    memory, planned = peak_bytes(call) / 1e6, cn.plan(call.model, call.given, call.truncation, "numba").peak_bytes / 1e6
    share = work / ours / product_rate(torch.float32, 1)
    yield f"Width {case.width}, depth {case.depth}, seed {seed}: {ours:.2f} s, {share:.0%} of the product rate"
    yield f"    ours         squared error {error:.3g}, least variance {float(cov.diagonal().min()):.2g}"
    yield f"                 {work:.3g} operations"
    yield f"                 {memory:.0f} MB, planned {planned:.0f}"
    by_sampling = float(torch.cat([sample() for _ in range(4)]).var(0).mean()) / count
    yield f"    sampling     {count:,.0f} samples in our time, squared error {by_sampling:.3g}"
    yield f"                 ours is {error / by_sampling:.3g} of that"
    if random_networks.HAS_PEER and seed == 0:
        seconds, *moments = peer(call)
        yield f"    mlp_kprop    {seconds / ours:.3g} times our time, {quality(*moments)}"


def growth(title: str) -> str:
    pattern, depth = GROWTH[title]
    times = []
    for name in map(pattern.format, (depth, 10 * depth)):
        call = named(name)
        call.warm()
        times += in_turns([functools.partial(turn, call, time.process_time)], _SECONDS)
    return f"Exponent of time from depth {depth} to {10 * depth}, {title}: {math.log10(times[1] / times[0]):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cn.CumulantNetWarning)
    torch.set_num_threads(1)
    print(f"{processor()}, 1 thread, in CPU time")
    print("The first run samples references, 2.8e14 operations in all, and keeps them in the cache folder.")
    for case in CASES:
        for seed in range(case.seeds if arguments.only in f"Width {case.width}, depth {case.depth}" else 0):
            print(*report(case, seed), sep="\n", flush=True)
    for title in GROWTH if arguments.only in "Exponent of time in depth" else ():
        print(growth(title), flush=True)


if __name__ == "__main__":
    main()
