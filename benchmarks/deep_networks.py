"""Deep ReLU networks with He's weights and no biases, and a reference for their last layer's mean in two halves."""

import math

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from cumulantnet._base.files import cache_folder, replacing

CHUNK = 204_800  # samples


def deep_network(width: int, depth: int, seed: int) -> nn.Sequential:
    generator, layers = torch.Generator().manual_seed(seed), []
    for _ in range(depth):
        linear = nn.Linear(width, width, bias=False).requires_grad_(False)
        linear.weight.copy_(torch.randn(width, width, generator=generator) * math.sqrt(2 / width))
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers)


def _sampled_mean(model: nn.Sequential, seed: int) -> Tensor:
    """The network is homogeneous, so directions at the mean radius give its mean. They come in orthogonal frames."""
    width, generator = model[0].in_features, torch.Generator().manual_seed(seed)
    radius = math.sqrt(2) * math.exp(math.lgamma((width + 1) / 2) - math.lgamma(width / 2))
    total, frames = torch.zeros(width, dtype=torch.float64), CHUNK // (2 * width)
    weights = [linear.weight.to_mkldnn() for linear in model[2::2]]
    for _ in range(frames):
        frame = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q.mT
        z = model[0](radius * frame)
        y = torch.cat([z, -z]).relu_().to_mkldnn()  # oneDNN uses AVX-512 on every processor that has it
        for weight in weights:
            y = nn.functional.linear(y, weight).relu_()
        total += y.to_dense().sum(0)
    return total / (2 * width * frames)


def reference_halves(width: int, depth: int, seed: int, chunks: int) -> Tensor:
    """Two independent estimates, each from half of the chunks. Each chunk is kept in the cache folder."""
    model, means = deep_network(width, depth, seed), []
    for chunk in range(chunks):
        path = cache_folder() / "references" / f"deep-{width}-{depth}-{seed}-{chunk}.safetensors"
        if not path.exists():
            mean = _sampled_mean(model, 1000 * (seed + 1) + chunk)
            with replacing(path) as scratch:
                save_file({"mean": mean}, scratch)
        means.append(load_file(path)["mean"])
    return torch.stack(means).unflatten(0, (-1, 2)).mean(0)


def squared_error(mean: Tensor, halves: Tensor) -> float:
    """The errors of the halves are independent, so they drop out of this product on average."""
    return float((mean.double() - halves).prod(0).mean())
