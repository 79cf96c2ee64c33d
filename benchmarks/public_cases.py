"""The public networks of VNN-COMP 2021, each with an input and a noise. $CUMULANTNET_NETWORKS holds the files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import matplotlib.image
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import cumulantnet as cn
from cumulantnet._base.files import cache_folder, replacing

Moments = tuple[Tensor, Tensor]
_CIFAR_MEAN, _CIFAR_STD = (0.485, 0.456, 0.406), 0.225


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    point: Tensor  # a batch of one input
    std: float
    reference_samples: int

    @property
    def noisy(self) -> cn.Cumulants:
        return cn.noisy(self.point, self.std)

    @torch.no_grad()
    def antithetic(self, count: int, seed: int) -> Moments:
        generator, outputs = torch.Generator().manual_seed(seed), []
        for start in range(0, count // 2, 125):
            noise = self.std * torch.randn(min(125, count // 2 - start), *self.point.shape[1:], generator=generator)
            outputs.append(self.model(self.point + torch.cat([noise, -noise])).flatten(1))
        samples = torch.cat(outputs).double()
        return samples.mean(0), samples.T.cov()

    def reference(self) -> Moments:
        """Kept in the cache folder."""
        path = cache_folder() / "references" / f"{self.name}-{self.std:.4f}-{self.reference_samples}.safetensors"
        if not path.exists():
            with replacing(path) as scratch:
                save_file(
                    dict(zip(("mean", "cov"), self.antithetic(self.reference_samples, 1000), strict=True)), scratch
                )
        held = load_file(path)
        return held["mean"], held["cov"]


def _folder() -> Path:
    if "CUMULANTNET_NETWORKS" not in os.environ:
        raise SystemExit("Set CUMULANTNET_NETWORKS to the folder of the ONNX files.")
    return Path(os.environ["CUMULANTNET_NETWORKS"])


def _case(name: str, file: str, point: Tensor, std: float, samples: int) -> Case:
    model = cn.load_model(_folder() / f"{file}.onnx").requires_grad_(False)
    return Case(name, model, point.float().reshape(1, *model.input_shape), std, samples)


def _digit(index: int) -> Tensor:
    return torch.as_tensor(cn.tasks.mnist(os.environ.get("CUMULANTNET_MNIST")).test[0][index])


def dense_cases() -> Iterator[Case]:
    yield _case("ACASXU 1_1", "ACASXU_run2a_1_1_batch_2000", torch.zeros(5), 0.1, 200_000)
    yield _case("ACASXU 2_9", "ACASXU_run2a_2_9_batch_2000", torch.tensor([0.3, 0.1, -0.2, 0.2, 0]), 0.05, 200_000)
    for name in ("mnist-net_256x2", "mnist-net_256x4"):
        yield _case(name, name, _digit(0), 0.3, 200_000)
    yield _case("ffnnSIGMOID", "ffnnSIGMOID__Point_6x200", _digit(1), 0.3, 200_000)


def convolutional_cases() -> Iterator[Case]:
    for name in ("cifar_base_kw", "resnet_2b", "cifar10_small"):
        for picture in ("cat", "ship"):
            pixels, std = torch.tensor(matplotlib.image.imread(_folder() / f"{picture}.jpg")) / 255, 0.1
            if name != "cifar10_small":
                pixels, std = ((pixels - torch.tensor(_CIFAR_MEAN)) / _CIFAR_STD).permute(2, 0, 1), std / _CIFAR_STD
            yield _case(f"{name}, {picture}", name, pixels, std, 60_000)
    yield _case("Convnet_maxpool", "Convnet_maxpool", _digit(0), 0.1, 60_000)
