"""The figures of docs/decomposition.md: `python -m benchmarks.decomposition exact|sampling|polyapprox|mnist`."""

import argparse
import functools
import itertools
import math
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


def gaussian(width: int) -> tuple[cn.Cumulants, torch.Tensor]:
    """A correlated one, and a root of its covariance."""
    generator = torch.Generator().manual_seed(0)
    mean, *root = torch.randn(width + 1, width, generator=generator, dtype=torch.float64)
    root = torch.stack(root) / width**0.5
    return cn.Cumulants(mean, root @ root.T, gaussian=True), root


def exact() -> None:
    """A quadratic network of depth 2: derived cumulants against propagation, and kernels against autograd."""
    model, (around, root) = cn.mlp([3, 5, 4, 2], seed=0, dtype=torch.float64), gaussian(3)
    skewed = cn.estimate(torch.rand(20, 3, generator=torch.Generator().manual_seed(0)).double().log(), order=8)
    for name, given in {"Gaussian": around, "skewed, order 8": skewed.cumulants}.items():
        propagated = cn.propagate(model, given, "exact", "torch")
        for order in (1, 2):
            derived = cn.derive(order, depth=2).evaluate(given, model, alpha=0.5)
            print(f"{name}, order {order}: {abs(derived - propagated[order].detach().numpy()).max():.1e}")
    # These 2 d points give the exact Gaussian mean of a cubic, which every derivative of this network is.
    points, derivative = around.mean + 3**0.5 * torch.cat([root.T, -root.T]), model
    for n, kernel in enumerate(cn.decompose(model, around, 3).kernels[1:], 1):
        derivative = torch.func.jacrev(derivative)
        print(f"kernel {n}: {(kernel - torch.vmap(derivative)(points).mean(0) / math.factorial(n)).abs().max():.1e}")


@torch.no_grad()
def sampling() -> None:
    """ReLU kernels against the mean of the output times Hermite polynomials, in whitened coordinates."""
    around, root = gaussian(4)
    u = torch.randn(1_000_000, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    for depth, truncation in (1, 2), (2, 2), (2, 3):
        model = cn.mlp([4, *[32] * depth, 1], nn.ReLU(), seed=0, weight_std=2**0.5, dtype=torch.float64)
        kernels = cn.decompose(model, around, 3, truncation, draws=0).kernels
        y = torch.cat([model(around.mean + rows @ root.T) for rows in u.split(10_000)])[:, 0]
        hermite, figures = torch.stack([u**0, u, u**2 - 1, u**3 - 3 * u]).mT.contiguous(), []
        for n, kernel in enumerate(kernels):
            rows = []
            for axes in itertools.combinations_with_replacement(range(4), n):
                values = (y - y.mean() * (n > 0)) * math.prod(hermite[axes.count(i), i] for i in set(axes))
                found = functools.reduce(torch.matmul, root.T[list(axes)], kernel)[0] * math.factorial(n)
                rows.append([found - values.mean(), values.std() / len(u) ** 0.5, values.mean()])
            error, noise, size = torch.tensor(rows).norm(dim=0)
            figures.append(f"{error / size:.2%} ({noise / size:.2%})")
        print(
            f"depth {depth}, truncation {truncation}: errors of orders 0 to 3 (and of sampling): {', '.join(figures)}"
        )


@torch.no_grad()
def against_polyapprox() -> None:
    """Needs github.com/EleutherAI/polyapprox, whose quadratic fit is for the standard normal only."""
    from polyapprox.ols import ols

    standard = cn.Cumulants(torch.zeros(20).double(), torch.eye(20).double())
    for name, activation in {"relu": nn.ReLU(), "gelu": nn.GELU()}.items():
        model, (around, _) = cn.mlp([20, 64, 5], activation, seed=0, dtype=torch.float64), gaussian(20)
        parameters = [parameter.numpy() for parameter in model.parameters()]
        linear = ols(*parameters, act=name, mean=around.mean.numpy(), cov=around.cov.numpy())
        quadratic = ols(*parameters, act=name, order="quadratic")
        x = torch.randn(1000, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        first, second = cn.decompose(model, around, 1), cn.decompose(model, standard, 2)
        pairs = [(first.kernels[1], linear.beta.T), (second.kernels[2], quadratic.unpack_gamma())]
        pairs += [(first.model(x), linear(x.numpy())), (second.model(x), quadratic(x.numpy()))]
        differences = ", ".join(f"{abs(ours.numpy() - theirs).max():.1e}" for ours, theirs in pairs)
        print(f"{name}: largest differences in the two kernels, and in the two polynomials' values: {differences}")


def main() -> None:
    checks = {"exact": exact, "sampling": sampling, "polyapprox": against_polyapprox}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*checks, "mnist"])
    parser.add_argument("--data-dir", type=Path, help="the IDX files; without it they are downloaded")
    parser.add_argument("--picture", type=Path, help="where to save the kernels of the MNIST network of depth 1")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # the moments of idle weights decay to denormals, which are very slow
    checks.get(arguments.part, lambda: mnist(arguments.data_dir, arguments.picture))()


if __name__ == "__main__":
    main()
