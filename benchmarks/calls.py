"""The work that the speed benchmark times."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import cumulantnet as cn
from benchmarks.deep_networks import deep_network
from benchmarks.random_networks import random_network, standard_input

_NOISE = 0.1
_FEW_STEPS = 30
_DIAGRAMS: dict[str, Any] = {"method": "diagrams", "check": False}


class Call(NamedTuple):
    """`propagate` of Cumulants. Of Statistics, the loss with its gradient, or so many `steps` of `fit`."""

    model: nn.Sequential
    given: Any
    truncation: Any = 2
    steps: int = 0
    lr: float = 1e-3
    compiled: nn.Module | None = None  # gives the loss in place of `loss`

    def __call__(self) -> list[Tensor]:
        if self.steps:
            return self.training(lambda *arguments: cn.fit(*arguments, self.truncation, "numba", **_DIAGRAMS).loss)
        if self.compiled:
            return self.with_gradient(self.compiled(self.given))
        if isinstance(self.given, cn.Statistics):
            return self.with_gradient(cn.loss(self.model, self.given, self.truncation, "numba"))
        out = cn.propagate(self.model, self.given, self.truncation, "numba", allow_invalid=True)
        return [out.mean, out.cov]

    def training(self, fit: Callable[[nn.Sequential, Any, int, float], Any]) -> list[Tensor]:
        """The losses. The model gets its first weights back."""
        start = [parameter.detach().clone() for parameter in self.model.parameters()]
        losses = fit(self.model, self.given, self.steps, self.lr)
        for parameter, initial in zip(self.model.parameters(), start, strict=True):
            parameter.data.copy_(initial)
        return [torch.as_tensor(losses)]

    def with_gradient(self, value: Tensor) -> list[Tensor]:
        return [value.detach(), *torch.autograd.grad(value, list(self.model.parameters()))]

    @property
    def short(self) -> "Call":
        """It compiles as much, and takes as much memory."""
        return self._replace(steps=min(self.steps, _FEW_STEPS))

    def warm(self) -> None:
        self.short()

    @property
    def operations(self) -> int:
        return max(self.steps, 1) * cn.plan(self.model, self.given, self.truncation, "numba").operations


@functools.cache
def _mnist() -> tuple[np.ndarray, np.ndarray]:
    return cn.tasks.mnist(os.environ["CUMULANTNET_MNIST"]).train


def xor(depth: int, activation: nn.Module) -> Call:
    return Call(cn.mlp([2, *[10] * depth, 1], activation, seed=0), cn.tasks.xor().components, steps=2000)


def xor_step() -> Call:
    call = xor(2, nn.ReLU())
    return call._replace(steps=0, compiled=cn.compile(call.model, call.given, 2))


def mnist_gaussian() -> Call:
    return Call(cn.mlp([784, 100, 10], seed=0), cn.estimate(*_mnist()))


def mnist_mixtures() -> Call:
    model = cn.mlp([784, 100, 100, 10], nn.ReLU(), seed=0, bias_std=0)
    return Call(model, cn.estimate(*_mnist(), 2, 50, 8), steps=1200, lr=3e-3)


def noisy_images() -> Call:
    model = cn.mlp([784, 256, 256, 10], nn.ReLU(), seed=0).requires_grad_(False)
    x = torch.tensor(_mnist()[0][:100], dtype=torch.float32)
    return Call(model, cn.noisy(x, _NOISE))


def dense_third_order() -> Call:
    samples = 0.3 * np.random.default_rng(0).exponential(size=(4000, 64)) - 0.3
    return Call(cn.mlp([64] * 5 + [4], seed=0), cn.estimate(samples, np.arange(4000) % 4, order=3), 3)


def wide(width: int) -> Call:
    return Call(random_network("relu", width, 0), standard_input(width), cn.Truncation(3, wide=True))


def deep(width: int, depth: int, seed: int) -> Call:
    x = cn.Cumulants(torch.zeros(width), torch.eye(width))
    return Call(deep_network(width, depth, seed), x, cn.Truncation(3, wide=True))


def deep_loss(width: int, depth: int) -> Call:
    x = cn.Cumulants(torch.zeros(1, width), torch.eye(width)[None])
    stats = cn.Statistics(x, torch.ones(1), torch.zeros(1))
    return Call(cn.mlp([*[width] * (depth + 1), 1], nn.ReLU(), 0), stats, cn.Truncation(3, wide=True))


CALLS: dict[str, Callable[[], Call]] = {
    "XOR, 2000 steps, depth 1": lambda: xor(1, cn.Quadratic(0.5)),
    "XOR, 2000 steps, depth 4": lambda: xor(4, cn.Quadratic(0.5)),
    "XOR, 2000 steps, tanh": lambda: xor(2, nn.Tanh()),
    "XOR, 2000 steps, ReLU": lambda: xor(2, nn.ReLU()),
    "XOR, one step of a loop": xor_step,
    "MNIST, Gaussian, 784-100-10": mnist_gaussian,
    "MNIST, 100 noisy images": noisy_images,
    "MNIST, mixtures, 1200 steps": mnist_mixtures,
    "Order 3 dense, 4 x 64": dense_third_order,
    **{f"ReLU, order 3 wide, width {width}": functools.partial(wide, width) for width in (16, 64, 256)},
}


def named(name: str) -> Call:
    """One of CALLS, or a deep one with its sizes, such as "deep 256 32 0"."""
    if name in CALLS:
        return CALLS[name]()
    kind, *sizes = name.split()
    return {"deep": deep, "deep_loss": deep_loss}[kind](*map(int, sizes))
