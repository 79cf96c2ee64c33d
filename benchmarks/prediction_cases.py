"""Networks, inputs and noises on which `predict` is judged, with quasi-random references that are kept in the cache."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from sklearn import datasets
from torch import Tensor, nn

import cumulantnet as cn
from benchmarks.digit_networks import cached, held_out, network
from benchmarks.public_cases import Case, convolutional_cases, dense_cases

_SCRAMBLES, _ROWS_AT_ONCE = 8, 2048
_ACTIVATIONS = {"relu": nn.ReLU(), "tanh": nn.Tanh(), "gelu": nn.GELU(), "sigmoid": nn.Sigmoid()}
_TRAINED = {
    "digits": [("relu", [48]), ("relu", [64] * 2), ("relu", [32] * 4), ("tanh", [48] * 3), ("gelu", [64] * 2)],
    "cancer": [("relu", [32] * 3), ("sigmoid", [32] * 2)],
    "diabetes": [("relu", [48] * 2), ("tanh", [32] * 2)],
    "moons": [("relu", [24] * 3), ("tanh", [16] * 2)],
}


class Reference(NamedTuple):
    mean: Tensor
    cov: Tensor
    error: float  # of the mean, in standard deviations

    def errors_of(self, mean: Tensor, cov: Tensor) -> tuple[float, float]:
        """As in `compare`, a constant output has no scale, and its errors are absolute."""
        mean_error = (mean.flatten() - self.mean).norm() / (self.cov.trace().sqrt() or 1)
        return float(mean_error), float((cov - self.cov).norm() / (self.cov.norm() or 1))


@torch.no_grad()
def outputs_of(case: Case, count: int, seed: int) -> Tensor:
    """From torch's scrambled Sobol points. It shares no code with `predict`."""
    engine, parts = torch.quasirandom.SobolEngine(case.point.numel(), scramble=True, seed=seed), []
    for _ in range(count // _ROWS_AT_ONCE):
        normals = (2 * engine.draw(_ROWS_AT_ONCE) - 1).clamp(-1 + 1e-7, 1 - 1e-7).erfinv() * 2**0.5
        parts.append(case.model(case.point + case.std * normals.view(-1, *case.point.shape[1:])).flatten(1))
    return torch.cat(parts).double()


def reference(case: Case) -> Reference:
    def sample() -> list[Tensor]:
        outputs = torch.stack([outputs_of(case, case.reference_samples // _SCRAMBLES, s) for s in range(_SCRAMBLES)])
        cov = torch.atleast_2d(outputs.flatten(0, 1).T.cov())
        return [outputs.mean((0, 1)), cov, (outputs.mean(1).var(0).sum() / _SCRAMBLES / cov.trace()).sqrt()]

    mean, cov, error = cached(f"sobol-{case.name}-{case.std:.4f}-{case.reference_samples}", sample)
    return Reference(mean, cov, float(error.nan_to_num(0)))


def public_dense() -> Iterator[Case]:
    for case in dense_cases():
        yield dataclasses.replace(case, reference_samples=2**20 if case.point.numel() < 10 else 2**18)


def _public() -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    for case in public_dense():
        yield case
        if case.point.numel() > 10:
            yield dataclasses.replace(case, std=0.1, reference_samples=2**17)
            continue
        for index, std in enumerate((0.01, 0.03, 0.05, 0.1, 0.2)):
            point = torch.rand(case.point.shape, generator=generator) - 0.5
            yield Case(f"{case.name}, input {index}", case.model, point, std, 2**19)
    for case in itertools.islice(convolutional_cases(), 2):
        yield dataclasses.replace(case, reference_samples=2**17)


def _table(name: str) -> tuple[Tensor, Tensor]:
    """Standardised inputs, and classes or one standardised target."""
    loaders = {"digits": datasets.load_digits, "cancer": datasets.load_breast_cancer}
    if name == "moons":
        x, y = datasets.make_moons(600, noise=0.15, random_state=0)
    else:
        x, y = loaders.get(name, datasets.load_diabetes)(return_X_y=True)
    x = x / 4 if name == "digits" else (x - x.mean(0)) / x.std(0)
    return torch.tensor(x).float(), torch.tensor(y if name != "diabetes" else (y - y.mean()) / y.std())


def _train(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    with torch.enable_grad():
        for _ in range(200):
            optimiser.zero_grad()
            out = model(x)
            (((out[:, 0] - y) ** 2).mean() if y.is_floating_point() else nn.functional.cross_entropy(out, y)).backward()
            optimiser.step()
    return model.state_dict()


def _trained() -> Iterator[Case]:
    for table, shapes in _TRAINED.items():
        x, y = _table(table)
        for activation, hidden in shapes:
            name, outputs = f"{table}, {activation} {hidden}", 1 if y.is_floating_point() else int(y.max()) + 1
            model = cn.mlp([x.shape[1], *hidden, outputs], _ACTIVATIONS[activation], seed=0, bias_std=0.1)
            model.load_state_dict(cached(name, lambda: _train(model, x[4:], y[4:])))  # noqa: B023
            for row, std in enumerate((0.1, 0.2, 1.0, 0.5)):
                yield Case(f"{name}, row {row}", model.requires_grad_(False), x[row, None], std, 2**19)
    for index, image in enumerate(held_out(2)):
        yield Case(f"digits, pooling, image {index}", network("max pooling", True, 0), image[None], 0.2, 2**18)


def _random() -> Iterator[Case]:
    shapes = itertools.product(("relu", "tanh", "gelu"), ((48, 2), (48, 4), (64, 6), (96, 3)), range(2))
    for activation, (width, depth), seed in shapes:
        spreads = {"weight_std": 1.4, "bias_std": 0.5 * (depth % 4 > 0)}
        model = cn.mlp([*[width] * (depth + 1), 8], _ACTIVATIONS[activation], seed, **spreads).requires_grad_(False)
        yield Case(f"random {activation} {depth} x {width}, seed {seed}", model, torch.zeros(1, width), 1.0, 2**20)


def halves() -> tuple[list[Case], list[Case]]:
    """The constants of `predict` were chosen on the first."""
    cases = [*_public(), *_trained(), *_random()]
    return cases[0::2], cases[1::2]
