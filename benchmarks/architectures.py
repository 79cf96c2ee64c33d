"""Attention, recurrence, pooling, gates and dropout against sampling: `python -m benchmarks.architectures`."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import cumulantnet as cn
from benchmarks.digit_networks import NETWORKS, accuracy, antithetic, held_out, network, reference
from benchmarks.random_networks import errors

NOISE = {"encoder": (0.05, 0.15), "GRU": (0.05, 0.15), "max pooling": (0.1, 0.3)}
_EXACTNESS_SAMPLES = 1_000_000

Moments = tuple[Tensor, Tensor]


@torch.no_grad()
def propagated(model: nn.Module, images: Tensor, std: float) -> list[Moments]:
    out = cn.propagate(model, cn.noisy(images, std))
    return list(zip(out.mean.double(), out.cov.double(), strict=True))


def linearised(model: nn.Module, image: Tensor, std: float) -> Moments:
    jacobian = torch.autograd.functional.jacobian(lambda x: model(x[None])[0], image).flatten(1).double()
    return model(image[None])[0].detach().double(), std**2 * jacobian @ jacobian.T


def seconds(work: Callable[[], object]) -> float:
    """The CPU time of the second run."""
    work()
    start = time.process_time()
    work()
    return time.process_time() - start


def spans(found: list[Moments], truths: list[Moments]) -> str:
    """The least and the largest error of the mean, then of the covariance."""
    table = torch.tensor([errors(*pair) for pair in zip(found, truths, strict=True)])
    return " / ".join(f"{column.min():.2g}-{column.max():.2g}" for column in table.T)


def row(kind: str, trained: bool, std: float, seed: int, images: Tensor) -> str:
    model, weights = network(kind, trained, seed), "trained" if trained else "random"
    truths = [reference(f"{kind}-{seed}-{weights}-{i}", model, image, std) for i, image in enumerate(images)]
    ours, linear = propagated(model, images, std), [linearised(model, image, std) for image in images]
    ratio = max(errors(a, true)[0] / errors(b, true)[0] for a, b, true in zip(ours, linear, truths, strict=True))
    each = seconds(lambda: propagated(model, images, std)) / len(images)
    count = int(2000 * each / seconds(lambda: antithetic(model, images[0], std, 2000, seed=1)))
    sampled = [antithetic(model, image, std, count, seed=1) for image in images]
    name = f"{kind}, {weights}" + (f" ({accuracy(model):.0%})" if trained else "")
    cells = spans(ours, truths), spans(linear, truths), f"{ratio:.2f}", f"{1000 * each:.0f}", f"{count:,}"
    return f"| {name} | {std} | {' | '.join(cells)} | {spans(sampled, truths)} |"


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
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--only", choices=[*NETWORKS, "exact"], action="append")
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen, images = options.only or [*NETWORKS, "exact"], held_out(options.images)
    if "exact" in chosen:
        exact_rows(options.seed)
    columns = "Network", "Noise", "Order 2", "Linearised", "Ratio", "ms", "Samples", "Sampled in that time"
    print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for kind in filter(chosen.__contains__, NETWORKS):
        for trained in (False, True):
            for std in NOISE[kind]:
                print(row(kind, trained, std, options.seed, images), flush=True)


if __name__ == "__main__":
    main()
