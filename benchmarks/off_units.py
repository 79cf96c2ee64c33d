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


def dense(width: int, count: int = 2) -> tuple[nn.Module, torch.Tensor]:
    model = cn.mlp([784, width, width, width, 10], nn.ReLU(), seed=0, weight_std=2**0.5, bias_std=0.1)
    return model, torch.rand(count, 784)


def convolutional(channels: int) -> tuple[nn.Module, torch.Tensor]:
    layers = [layer for n in (3, *[channels] * 4) for layer in (nn.Conv2d(n, channels, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * channels, 10)), torch.rand(1, 3, 8, 8)


@torch.no_grad()
def report(model: nn.Module, images: torch.Tensor, truncation: int | cn.Truncation, std: float, backend: str) -> str:
    x, own_programs = cn.noisy(images, std), {}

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
    torch.manual_seed(0)
    cases = {
        "Order 2, width 256, 100 images": (*dense(256, 100), 2),
        "Order 2, width 1024": (*dense(1024), 2),
        "Order 3 wide, width 512": (*dense(512), cn.Truncation(3, wide=True)),
        "Order 3, width 128": (*dense(128), 3),
        "Order 2, 32 channels": (*convolutional(32), 2),
    }
    for name, case in cases.items():
        for std, backend in (0.02, "numba"), (0.02, "torch"), (0.3, "numba"):
            print(f"{name}, noise {std}, {backend}: {report(*case, std, backend)}")


if __name__ == "__main__":
    main()
