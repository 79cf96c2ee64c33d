"""Small networks of ordinary kinds for the 8 x 8 digits, and their sampled references. Both are kept in the cache."""

from collections.abc import Callable
from typing import TypeVar

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from cumulantnet._base.files import cache_folder

SHAPE = (8, 8)
_TRAINING_IMAGES, _STEPS = 1500, 600
_REFERENCE_SAMPLES = 60_000

Value = TypeVar("Value")


class Encoder(nn.Module):
    """Each row of pixels is a token of 16 features; two blocks with two heads."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(8, 16), nn.Linear(16, 10)
        self.positions = nn.Parameter(0.1 * torch.randn(8, 16))
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True) for _ in range(2)))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(images) + self.positions).mean(1))


class Recurrent(nn.Module):
    """A GRU of 32 units reads the rows in turn."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.gru(images)[0][:, -1])


def pooling() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8)),
        *(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )


NETWORKS: dict[str, Callable[[], nn.Module]] = {"encoder": Encoder, "GRU": Recurrent, "max pooling": pooling}


def cached(name: str, make: Callable[[], Value]) -> Value:
    path = cache_folder() / "benchmarks" / f"{name}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path)
    return torch.load(path)


def digits() -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32).view(-1, *SHAPE), torch.tensor(labels)


def held_out(count: int) -> Tensor:
    return digits()[0][_TRAINING_IMAGES : _TRAINING_IMAGES + count]


def network(kind: str, trained: bool, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = NETWORKS[kind]()
    if trained:
        model.load_state_dict(cached(f"{kind}-{seed}", lambda: _train(model)))
    return model.eval()


def _train(model: nn.Module) -> dict[str, Tensor]:
    images, labels = digits()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for batch in torch.randint(_TRAINING_IMAGES, (_STEPS, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    return model.state_dict()


def accuracy(model: nn.Module) -> float:
    images, labels = (part[_TRAINING_IMAGES:] for part in digits())
    return float((model(images).argmax(1) == labels).float().mean())


@torch.no_grad()
def antithetic(model: nn.Module, image: Tensor, std: float, count: int, seed: int) -> tuple[Tensor, Tensor]:
    noise = std * torch.randn(count // 2, *image.shape, generator=torch.Generator().manual_seed(seed))
    outputs = torch.cat([model(image + part) for part in torch.cat([noise, -noise]).split(500)]).double()
    return outputs.mean(0), outputs.T.cov()


def reference(name: str, model: nn.Module, image: Tensor, std: float) -> tuple[Tensor, Tensor]:
    return cached(f"{name}-{std}", lambda: antithetic(model, image, std, _REFERENCE_SAMPLES, seed=0))
