"""Our calls beside eager PyTorch, the peer mlp_kprop and sampling: `python -m benchmarks.speed`."""

import argparse
import copy
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

import cumulantnet as cn
from benchmarks import baseline, random_networks
from benchmarks.calls import CALLS, Call
from benchmarks.timing import in_turns, interleaved, peak_bytes, processor, turn
from cumulantnet._support.numba_executor import Executor
from cumulantnet._support.numba_products import multiply

_BATCH = 1024
# From our time and a rival's, the text of their comparison.
Judge = Callable[[float, float], str]


class Rival(NamedTuple):
    work: Callable[[], Any]
    judge: Judge


def _ratio(*remarks: str) -> Judge:
    return lambda ours, theirs: ", ".join([f"{theirs / ours:.2f}x our time", f"{1e3 * theirs:,.1f} ms", *remarks])


def uncompiled(call: Call) -> Rival:
    """`propagate` or `loss` in each pass, in place of `compile`."""
    return Rival(call._replace(compiled=None), _ratio())


def eager(call: Call) -> Rival:
    layers = [(linear.weight, linear.bias) for linear in call.model[::2]]
    stats = copy.deepcopy(call.given)  # a covariance that has been handed out is hashed at each of our calls
    *cumulants, weights, targets = (x.float() for x in (*stats.cumulants, stats.weights, stats.targets))
    propagate = baseline.second_order if call.truncation == 2 else baseline.third_order

    def work() -> list[Tensor]:
        if call.steps:
            return call.training(lambda *_: baseline.fit(layers, *cumulants, weights, targets, 0.5, call.steps))
        return call.with_gradient(baseline.loss(*propagate(layers, *cumulants, 0.5)[:2], weights, targets))

    worst = max(float((a - b).norm() / b.norm()) for a, b in zip(call(), work(), strict=True))
    assert worst < 1e-3, f"the two sides differ by {worst:.1e}"
    return Rival(work, _ratio(f"{peak_bytes(work) / 1e6:.0f} MB, results differ by {worst:.0e}"))


def draws(call: Call) -> Rival:
    """As many steps, on batches drawn from the statistics."""

    def fit(model: nn.Sequential, *arguments: Any) -> Any:
        return cn.fit(model, *arguments, method="draws", check=False).loss

    return Rival(lambda: call.training(fit), _ratio())


def _errors(call: Call, found: Any) -> tuple[float, float]:
    return random_networks.errors(found, random_networks.reference("relu", call.given.width, 0))


def mlp_kprop(call: Call) -> Rival:
    work = random_networks.peer(call.model, "relu")
    (mean, cov), (peer_mean, peer_cov) = _errors(call, call()), _errors(call, work())
    assert max(mean / peer_mean, cov / peer_cov) < 2, "our error is far above the peer's"
    errors = f"errors of mean and covariance {peer_mean:.2g} and {peer_cov:.2g}, ours {mean:.2g} and {cov:.2g}"
    return Rival(work, _ratio(f"{peak_bytes(work) / 1e6:.0f} MB, {errors}"))


def sampling(call: Call) -> Rival:
    """In float32, with its random numbers. The mean of n samples is off by 1 / sqrt(n) standard deviations."""
    single, inputs = copy.deepcopy(call.model).float(), call.given.batch_shape.numel()
    error = _errors(call, call())[0] if inputs == 1 else None

    def judge(ours: float, batch: float) -> str:
        count = _BATCH * ours / batch / inputs
        if error is None:
            return f"{count:,.0f} samples an input in our time"
        return f"{count**-0.5 / error:.1f}x our error of the mean, from {count:,.0f} samples in our time"

    return Rival(lambda: single(torch.randn(_BATCH, call.given.width)).sum(0), judge)


def forward(call: Call) -> Rival:
    """The network alone, on samples that are drawn already."""
    samples = torch.randn(_BATCH, call.given.width)

    def judge(ours: float, batch: float) -> str:
        count = _BATCH * ours / batch / call.given.batch_shape.numel()
        return f"{count:,.0f} passes an input in our time"

    return Rival(lambda: call.model(samples), judge)


_PEER = [mlp_kprop] if random_networks.HAS_PEER else []
RIVALS: dict[str, list[Callable[[Call], Rival]]] = {
    "XOR, 2000 steps, depth 1": [eager],
    "XOR, 2000 steps, depth 4": [eager],
    "XOR, 2000 steps, tanh": [draws],
    "XOR, 2000 steps, ReLU": [draws],
    "XOR, one step of a loop": [uncompiled],
    "MNIST, Gaussian, 784-100-10": [eager],
    "MNIST, 100 noisy images": [forward, sampling],
    "MNIST, mixtures, 1200 steps": [draws],
    "Order 3 dense, 4 x 64": [eager],
    **{f"ReLU, order 3 wide, width {width}": [*_PEER, sampling] for width in (16, 64, 256)},
}


def clock_for(threads: int) -> Callable[[], float]:
    return time.process_time if threads == 1 else time.perf_counter


@functools.cache
def product_rate(dtype: torch.dtype, threads: int) -> float:
    """The best rate of torch, NumPy and our own loop on a product of 1024 x 1024 matrices."""
    a, b, c = torch.randn(3, 1, 1024, 1024, dtype=dtype)
    arrays = [tensor.numpy() for tensor in (c, a, b)]
    machine = Executor(arrays[0].dtype, threads=threads)
    sides = (lambda: a @ b, lambda: arrays[1] @ arrays[2], lambda: multiply(machine, *arrays))
    rates = [2 * 1024**3 / interleaved([side], 0.3, clock_for(threads))[0] for side in sides]
    names = ("torch", "NumPy", "ours")
    listed = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in zip(names, rates, strict=True))
    print(f"  ({dtype} products in GFLOP/s: {listed})")
    return max(rates)


def report(name: str, threads: int, seconds: float) -> Iterator[str]:
    call = CALLS[name]()
    call.warm()
    rate = product_rate(call.model[0].weight.dtype, threads)
    rivals = {make.__name__: make(call) for make in RIVALS[name]}
    works = [call, *(rival.work for rival in rivals.values())]
    ours, *others = in_turns([functools.partial(turn, work, clock_for(threads)) for work in works], seconds)
    memory, share = peak_bytes(call.short) / 1e6, call.operations / ours / rate
    yield f"{name}: {1e3 * ours:,.2f} ms, {memory:.0f} MB, {share:.1%} of the product rate"
    for (label, rival), theirs in zip(rivals.items(), others, strict=True):
        yield f"    {label:12} {rival.judge(ours, theirs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default=os.environ.get("CUMULANTNET_MNIST"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each side of a case")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    arguments = parser.parse_args()
    names = [name for name in CALLS if arguments.only in name and (arguments.data_dir or "MNIST" not in name)]
    print(f"{processor()}, torch {torch.__version__}")
    print("The first run samples references for some minutes, and keeps them in the cache folder.")
    if arguments.data_dir:
        os.environ["CUMULANTNET_MNIST"] = arguments.data_dir
    else:
        print("MNIST is left out: give --data-dir or set CUMULANTNET_MNIST.")
    if not random_networks.HAS_PEER:
        print("mlp_kprop is left out: it cannot be imported.")
    for threads in arguments.threads if names else ():
        print(f"\n{threads} threads" if threads > 1 else "\n1 thread, in CPU time")
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # our kernels obey the lower of the two
        with threadpool_limits(threads):
            for name in names:
                print(*report(name, threads, arguments.seconds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
