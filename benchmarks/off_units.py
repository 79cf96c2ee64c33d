"""What it saves to skip the units that are off: `python -m benchmarks.off_units`."""

import math
import time
from unittest import mock

import torch
from torch import nn

import cumulantnet as cn
from benchmarks.timing import interleaved, processor
from cumulantnet.runtime.propagation import lowering
from cumulantnet.runtime.propagation.storage import skipping

_SECONDS = 1.5
CASES = [(512, 2), (1024, 2), (512, cn.Truncation(3, wide=True)), (128, 3)]


@torch.no_grad()
def report(width: int, truncation: int | cn.Truncation, std: float, backend: str) -> str:
    model = cn.mlp([784, width, width, width, 10], nn.ReLU(), seed=0, weight_std=2**0.5, bias_std=0.1)
    x, own_programs = cn.noisy(torch.rand(2, 784, generator=torch.Generator().manual_seed(0)), std), {}

    def sifting() -> torch.Tensor:
        return cn.propagate(model, x, truncation, backend, order=2).cov

    def keeping() -> torch.Tensor:
        never = mock.patch.object(skipping, "_LEAST_OPERATIONS", math.inf)
        with never, mock.patch.object(lowering, "_remembered", own_programs):
            return sifting()

    change = float((sifting() - keeping()).norm() / keeping().norm())
    less, more = interleaved([sifting, keeping], _SECONDS, time.process_time)
    return f"{less / more:.2f} of {1e3 * more:.0f} ms, and the covariance changes by {change:.0e}"


def main() -> None:
    torch.set_num_threads(1)
    print(f"{processor()}, 1 thread, in CPU time")
    for width, truncation in CASES:
        for std, backend in (0.02, "numba"), (0.02, "torch"), (0.3, "numba"):
            print(f"Width {width}, {truncation}, noise {std}, {backend}: {report(width, truncation, std, backend)}")


if __name__ == "__main__":
    main()
