"""Attention, recurrence, pooling, gates and dropout against sampling: `python -m benchmarks.architectures`."""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

import cumulantnet as cn
from benchmarks.digit_networks import NETWORKS, accuracy, antithetic, held_out, network, reference
from benchmarks.random_networks import Moments, errors

NOISE = {"encoder": (0.05, 0.15), "GRU": (0.05, 0.15), "max pooling": (0.1, 0.3)}
_COMPONENTS = 9  # for a second row of each trained network, at its larger noise
_EXACTNESS_SAMPLES = 1_000_000

Result = TypeVar("Result")


@torch.no_grad()
def propagated(model: nn.Module, images: Tensor, std: float, components: int = 1) -> list[Moments]:
    out = cn.propagate(model, cn.noisy(images, std), cn.Truncation(2, components=components))
    return list(zip(out.mean.double(), out.cov.double(), strict=True))


def linearised(model: nn.Module, image: Tensor, std: float) -> Moments:
    jacobian = torch.autograd.functional.jacobian(lambda x: model(x[None])[0], image).flatten(1).double()
    return model(image[None])[0].detach().double(), std**2 * jacobian @ jacobian.T


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def measured(kind: str, trained: bool, std: float, components: int, seed: int, images: Tensor) -> Iterator[list[float]]:
    """For each image: both errors of propagation, linearisation and sampling; then seconds, and samples."""
    model, name = network(kind, trained, seed), f"{kind}-{seed}-{'trained' if trained else 'random'}"
    propagated(model, images[:1], std)  # so that nothing is compiled or imported in the timed run
    ours, seconds = timed(lambda: propagated(model, images, std, components))
    _, of_samples = timed(lambda: antithetic(model, images[0], std, 4000, seed=1))
    count = int(4000 * seconds / len(images) / of_samples)
    for i, (image, found) in enumerate(zip(images, ours, strict=True)):
        true = reference(f"{name}-{i}", model, image, std)
        sides = found, linearised(model, image, std), antithetic(model, image, std, count, seed=1 + i)
        yield [*(error for side in sides for error in errors(side, true)), seconds / len(images), count]


def row(kind: str, trained: bool, std: float, components: int, seeds: list[int], images: Tensor) -> str:
    table = torch.tensor([case for seed in seeds for case in measured(kind, trained, std, components, seed, images)])
    middle, worst = table.quantile(0.5, 0), table.amax(0)
    name = f"{kind}, {'trained' if trained else 'random'}" + f", {components} components" * (components > 1)
    ours, linear, sampled = (f"{middle[n]:.2g} / {middle[n + 1]:.2g}" for n in (0, 2, 4))
    largest = f"{(table[:, 0] / table[:, 2]).max():.2f} / {worst[1]:.2f}"
    return f"| {name} | {std} | {ours} | {largest} | {linear} | {1000 * middle[6]:.0f} | {sampled} ({middle[7]:,.0f}) |"


class Gated(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 10)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x))


def exact_rows(seed: int) -> None:
    torch.manual_seed(seed)
    blocks = {"bilinear": nn.Identity(), "GLU": nn.Sigmoid(), "SwiGLU": nn.SiLU(), "ReGLU": nn.ReLU()}
    models: dict[str, nn.Module] = {name: Gated(activation) for name, activation in blocks.items()}
    models["ReLU, then dropout"] = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 10))
    print("| Block | Error | Standard error of the samples |\n| --- | --- | --- |")
    for name, model in models.items():
        x, batches = torch.randn(1, 16), 20
        with torch.no_grad():
            outputs = [model(x + torch.randn(_EXACTNESS_SAMPLES // batches, 16)).double() for _ in range(batches)]
        whole = torch.cat(outputs)
        true = whole.mean(0), whole.T.cov()
        scatter = torch.tensor([errors((part.mean(0), part.T.cov()), true) for part in outputs])
        noise = (scatter.square().mean(0) / (batches - 1)).sqrt()
        found = errors(propagated(model, x, 1.0)[0], true)
        print(f"| {name} | {found[0]:.4f} / {found[1]:.4f} | {noise[0]:.4f} / {noise[1]:.4f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--only", choices=[*NETWORKS, "exact"], action="append")
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen, images = options.only or [*NETWORKS, "exact"], held_out(options.images)
    if "exact" in chosen:
        exact_rows(options.seeds[0])
    columns = "Network", "Noise", "Order 2", "Worst", "Linearised", "ms", "Sampled in that time"
    print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    kinds = [kind for kind in NETWORKS if kind in chosen]
    for kind in kinds:
        settings = [(trained, std, 1) for trained in (False, True) for std in NOISE[kind]]
        for setting in [*settings, (True, NOISE[kind][-1], _COMPONENTS)]:
            print(row(kind, *setting, options.seeds, images), flush=True)
    for kind in kinds:
        print(f"Accuracy, {kind}:", *(f"{accuracy(network(kind, True, seed)):.0%}" for seed in options.seeds))


if __name__ == "__main__":
    main()
