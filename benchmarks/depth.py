"""Order 3 through deep ReLU networks, beside the release, mlp_kprop and sampling: `python -m benchmarks.depth`."""

import argparse
import contextlib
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
from benchmarks.against_release import Release, checkout
from benchmarks.calls import Call, named
from benchmarks.deep_networks import reference_halves, squared_error
from benchmarks.speed import product_rate
from benchmarks.timing import Target, in_turns, peak_bytes, processor, turn

_BATCH, _SECONDS = 1024, 4.0


class Case(NamedTuple):
    width: int
    depth: int
    seeds: int
    chunks: int  # of the reference
    targets: dict[str, Target]


CASES = [
    Case(256, 32, 4, 2, {"speed": Target(3), "sampling": Target(0.5, is_limit=True)}),
    Case(
        1024, 16, 1, 16, {"error": Target(2.1e-8, True), "operations": Target(8e11, True), "memory": Target(2e3, True)}
    ),
]
# A call, with a place for its depth, and the lesser of two depths.
GROWTH = {"loss and gradient": ("deep_loss 300 {}", 3), "propagate": ("deep 256 {} 0", 10)}
_EXPONENT = Target(1.2, is_limit=True)


def operations(call: Call) -> float:
    """Counted in a run on torch, which takes no half products. A plan gives those that are no matrix products."""

    def triangular(shape: Any, other: Any = None, *_: Any, **__: Any) -> int:
        return math.prod(shape) * (other[-1] if isinstance(other, torch.Size) else shape[-1] // 3)

    solvers = dict.fromkeys((torch.ops.aten.linalg_solve_triangular, torch.ops.aten.linalg_cholesky_ex), triangular)
    arguments = call.model, call.given, call.truncation, "torch"
    with FlopCounterMode(display=False, custom_mapping=solvers) as counter:
        cn.propagate(*arguments)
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


def report(case: Case, seed: int, release: Release | None) -> Iterator[str]:
    name, halves = f"deep {case.width} {case.depth} {seed}", reference_halves(case.width, case.depth, seed, case.chunks)

    def judged(figure: float, kind: str, form: str = ".3g") -> str:
        return f"{figure:{form}}{case.targets[kind].verdict(figure) if kind in case.targets else ''}"

    def quality(mean: Tensor, variances: Tensor) -> str:
        return f"squared error {squared_error(mean, halves):.3g}, least variance {float(variances.min()):.2g}"

    call = named(name)
    mean, cov = call()

    def sample() -> Tensor:
        return call.model(torch.randn(_BATCH, case.width))

    turns = [functools.partial(turn, work, time.process_time) for work in (call, lambda: sample().sum(0))]
    ours, batch, *theirs = in_turns([*turns, *([release.prepared(name)] if release else [])], _SECONDS)
    work, error, count = operations(call), squared_error(mean, halves), _BATCH * ours / batch
    memory, planned = peak_bytes(call) / 1e6, cn.plan(call.model, call.given, call.truncation, "numba").peak_bytes / 1e6
    share = work / ours / product_rate(torch.float32, 1)
    yield f"Width {case.width}, depth {case.depth}, seed {seed}: {ours:.2f} s, {share:.0%} of the product rate"
    yield f"    ours         squared error {judged(error, 'error')}, least variance {float(cov.diagonal().min()):.2g}"
    yield f"                 {judged(work, 'operations')} operations"
    yield f"                 {judged(memory, 'memory', '.0f')} MB, planned {planned:.0f}"
    by_sampling = float(torch.cat([sample() for _ in range(4)]).var(0).mean()) / count
    yield f"    sampling     {count:,.0f} samples in our time, squared error {by_sampling:.3g}"
    yield f"                 ours is {judged(error / by_sampling, 'sampling')} of that"
    if release:
        moments = map(torch.tensor, release.moments())
        yield f"    the release  {judged(theirs[0] / ours, 'speed')} times our time, {quality(*moments)}"
    if random_networks.HAS_PEER and seed == 0:
        seconds, *moments = peer(call)
        yield f"    mlp_kprop    {seconds / ours:.3g} times our time, {quality(*moments)}"


def growth(title: str, release: Release | None) -> str:
    pattern, depth = GROWTH[title]
    times = []
    for name in map(pattern.format, (depth, 10 * depth)):
        call = named(name)
        call.warm()
        turns = [functools.partial(turn, call, time.process_time), *([release.prepared(name)] if release else [])]
        times.append(in_turns(turns, _SECONDS))
    ours, *theirs = (math.log10(deep / shallow) for shallow, deep in zip(*times, strict=True))
    text = f"Exponent of time from depth {depth} to {10 * depth}, {title}: {ours:.2f}{_EXPONENT.verdict(ours)}"
    return text + "".join(f", the release {each:.2f}" for each in theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=checkout, help="another checkout")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cn.CumulantNetWarning)
    torch.set_num_threads(1)
    print(f"{processor()}, 1 thread, in CPU time")
    print("The first run samples references, 1.2e14 operations in all, and keeps them in the cache folder.")
    with Release(arguments.release) if arguments.release else contextlib.nullcontext() as release:
        for case in CASES:
            for seed in range(case.seeds if arguments.only in f"Width {case.width}, depth {case.depth}" else 0):
                print(*report(case, seed, release), sep="\n", flush=True)
        for title in GROWTH if arguments.only in "Exponent of time in depth" else ():
            print(growth(title, release), flush=True)


if __name__ == "__main__":
    main()
