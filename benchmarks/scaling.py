"""Measured time and memory against the plan: `python -m benchmarks.scaling`."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

import cumulantnet as cn
from benchmarks.timing import peak_bytes

WIDE = cn.Truncation(3, wide=True)


@dataclass(frozen=True)
class Case:
    truncation: Any
    width: int
    groups: int = 1
    depth: int = 2
    gradient: bool = True
    backend: str = "numba"

    def __str__(self) -> str:
        rule = "ReLU, 3 wide" if self.truncation == WIDE else f"order {self.truncation}"
        task = "loss and gradient" if self.gradient else "loss"
        return f"{rule}, width {self.width}, {self.groups} groups, depth {self.depth}, {task}, {self.backend}"

    def build(self) -> tuple[Callable[[], None], Any]:
        """The work and its plan."""
        activation = nn.ReLU() if self.truncation == WIDE else cn.Quadratic(0.05)
        inputs = self.width if self.truncation == WIDE else 8
        model = cn.mlp([inputs, *[self.width] * self.depth, 1], activation, 0).requires_grad_(self.gradient)
        x = cn.Cumulants(torch.zeros(self.groups, inputs), torch.eye(inputs).repeat(self.groups, 1, 1))
        stats = cn.Statistics(x, torch.ones(self.groups), torch.zeros(self.groups))

        def work() -> None:
            value = cn.loss(model, stats, self.truncation, self.backend, allow_invalid=True)
            if self.gradient:
                torch.autograd.grad(value, list(model.parameters()))

        return work, cn.plan(model, stats, self.truncation, self.backend)


LARGE_PLANS = [
    Case(2, 600, groups=30, depth=3),
    Case(3, 150, groups=4, depth=3),
    Case(3, 200, groups=4, depth=3, gradient=False),
    Case(4, 60, groups=2, depth=3),
    Case(WIDE, 1024, depth=4),
    Case(WIDE, 1024, groups=2, depth=4, gradient=False),
    Case(2, 600, groups=30, depth=3, backend="torch"),
    Case(2, 400, groups=30, depth=8, backend="torch"),
    Case(2, 600, groups=30, depth=3, gradient=False, backend="torch"),
    Case(3, 150, groups=4, depth=3, backend="torch"),
    Case(3, 200, groups=4, depth=3, gradient=False, backend="torch"),
    Case(4, 40, groups=2, depth=3, backend="torch"),
    Case(4, 70, groups=2, depth=3, gradient=False, backend="torch"),
    Case(WIDE, 1024, depth=4, backend="torch"),
    Case(WIDE, 1024, depth=4, gradient=False, backend="torch"),
]
TENFOLD = [
    ("width", Case(2, 200, groups=4)),
    ("width", Case(3, 36, groups=2, depth=3)),
    ("width", Case(WIDE, 150, depth=4)),
    ("groups", Case(2, 300, groups=8)),
    ("depth", Case(2, 300, groups=8, depth=3)),
    ("depth", Case(WIDE, 300, depth=3)),
]


def peak_ratio(case: Case) -> float:
    """Measured over planned peak of a first call, index tables included. A small run compiles beforehand."""
    replace(case, width=4, backend=case.build()[1].backend).build()[0]()
    work, plan = case.build()
    return float(peak_bytes(work) / plan.peak_bytes)


def measure(case: Case) -> tuple[float, ...]:
    work, plan = case.build()
    replace(case, width=4, backend=plan.backend).build()[0]()
    memory, times = peak_bytes(work), []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times), plan.operations, memory, plan.peak_bytes


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", cn.CumulantNetWarning)
    for case in LARGE_PLANS:
        print(
            f"{case!s:70} plan {case.build()[1].peak_bytes / 1e6:5.0f} MB, measured / plan {peak_ratio(case):.2f}",
            flush=True,
        )
    print("\nExponents for a tenfold size: time (plan), memory (plan)")
    for size, case in TENFOLD:
        small, large = measure(case), measure(replace(case, **{size: 10 * getattr(case, size)}))
        exponents = [math.log10(b / a) for a, b in zip(small, large, strict=True)]
        print(f"{size:7} {case!s:70}", "{:.2f} ({:.2f}), {:.2f} ({:.2f})".format(*exponents), flush=True)


if __name__ == "__main__":
    main()
