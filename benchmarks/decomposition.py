"""The figures of docs/decomposition.md: `python -m benchmarks.decomposition [--data-dir DIR] [--picture FILE]`."""

import argparse
import time
from pathlib import Path

import torch
from torch import nn

import cumulantnet as cn
from cumulantnet import tasks

DRAWS = 20_000


def trained(task: tasks.DataTask, depth: int) -> nn.Module:
    """Cross-entropy on the images: 3,000 batches of 128, AdamW, one cycle."""
    model = cn.mlp([784, *[256] * depth, 10], nn.ReLU(), seed=0, bias_std=0)
    images, labels = torch.as_tensor(task.train[0]).float(), torch.as_tensor(task.train[1]).long()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=3000)
    for batch in torch.randint(len(images), (3000, 128), generator=torch.Generator().manual_seed(0)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
        schedule.step()
    return model


@torch.no_grad()
def explained_on(samples: torch.Tensor, model: nn.Module, polynomial: nn.Module) -> float:
    outputs = model(samples)
    return 1 - float((outputs - polynomial(samples)).square().mean(0).sum() / outputs.var(0).sum())


def mnist(data_dir: Path | None, picture: Path | None) -> None:
    task = tasks.mnist(data_dir)
    stats = cn.estimate(task.train[0])
    draws, images = torch.as_tensor(cn.sample(stats, DRAWS, seed=0)[0]).float(), torch.as_tensor(task.test[0]).float()
    for depth in (1, 2):
        model = trained(task, depth)
        print(f"depth {depth}: the network's accuracy is {tasks.accuracy(model, *task.test):.2%}")
        for order in (1, 2, 3):
            start = time.process_time()
            parts = cn.decompose(model, stats.cumulants, order, rank=30)
            seconds = time.process_time() - start
            print(
                f"  up to order {order}, in {seconds:.1f} s of CPU: explains {sum(parts.explained):.1%} "
                f"(error {parts.explained_error:.1%}); "
                f"on draws {explained_on(draws, model, parts.model):.1%}, "
                f"on the test images {explained_on(images, model, parts.model):.1%}; "
                f"accuracy {tasks.accuracy(parts.model, *task.test):.2%}"
            )
        if picture and depth == 1:
            parts.figure(list("0123456789")).savefig(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="the IDX files; without it they are downloaded")
    parser.add_argument("--picture", type=Path, help="where to save the kernels of the network of depth 1")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # the moments of idle weights decay to denormals, which are very slow
    mnist(arguments.data_dir, arguments.picture)


if __name__ == "__main__":
    main()
