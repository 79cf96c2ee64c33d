"""The network's linear and quadratic kernels, and how much of the network they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.report.subject import Subject
from cumulantnet.runtime.analysis.decomposition import Decomposition, decompose
from cumulantnet.runtime.analysis.kernel_pictures import image_address, image_shape
from cumulantnet.runtime.statistics.cumulants import Cumulants

_MODES = _TERMS = 3


class Fit(NamedTuple):
    """How well a polynomial stands for the network."""

    explained: float
    explained_on_samples: float
    accuracy: float


@dataclass(frozen=True)
class Kernels:
    parts: Decomposition
    fits: list[Fit]  # of the linear and of the quadratic part
    own_outputs: list[int]


class ClassKernels(NamedTuple):
    """One class: its pictures with their eigenvalues, or else its largest linear and quadratic terms."""

    name: str
    pictures: Sequence[tuple[float, str]] = ()
    terms: Sequence[list[tuple[float, list[str]]]] = ()


def kernels(subject: Subject, seed: int) -> Kernels | str:
    """Or the reason why there are none."""
    samples = torch.from_numpy(subject.samples)
    around = Cumulants.from_packed([samples.mean(0), torch.atleast_2d(samples.T.cov(correction=0))])
    try:
        parts = decompose(subject.model, around, input_shape=subject.input_shape, seed=seed)
    except CumulantNetError as error:
        return str(error).rstrip(".")
    outputs, targets = subject.outputs(), subject.targets[subject.classes]
    fits = []
    for order in (1, 2):
        fitted = parts.truncated(order).model.double()(samples)
        unexplained = (outputs - fitted).square().mean(0).sum() / outputs.var(0, correction=0).sum()
        accuracy = subject.is_right(fitted, targets).double().mean()
        fits.append(Fit(sum(parts.explained[: order + 1]), 1 - float(unexplained), float(accuracy)))
    return Kernels(parts, fits, subject.own_outputs)


def rows(found: Kernels | str, input_names: Sequence[str], class_names: Sequence[str]) -> list[ClassKernels]:
    if isinstance(found, str):
        return []
    parts, classes = found.parts, list(zip(class_names, found.own_outputs, strict=True))
    if len(parts.kernels[0]) == 1:  # one output stands for the second of two classes
        classes = classes[-1:]
    linear = parts._linear_effects()
    if shape := image_shape(parts._input_shape):
        values, vectors = parts.modes(_MODES)
        pictured = [
            [(0.0, linear[unit]), *zip(values[unit].tolist(), vectors[unit], strict=True)] for _, unit in classes
        ]
        return [
            ClassKernels(name, [(value, image_address(vector, shape)) for value, vector in pictures])
            for (name, _), pictures in zip(classes, pictured, strict=True)
        ]
    std = parts._cov.diagonal().sqrt()
    names = input_names or [f"input {number + 1}" for number in range(len(std))]
    # Each product of two different inputs occurs twice in the kernel.
    scale = (std * std[:, None]).triu() * (2 - torch.eye(len(std)))
    return [
        ClassKernels(name, terms=[_largest(linear[unit], names), _largest(parts.kernels[2][unit] * scale, names)])
        for name, unit in classes
    ]


def _largest(coefficients: Tensor, names: Sequence[str]) -> list[tuple[float, list[str]]]:
    sizes, positions = coefficients.abs().flatten().topk(min(_TERMS, coefficients.numel()))
    places = torch.stack(torch.unravel_index(positions[sizes > 0], coefficients.shape), 1).tolist()
    return [(float(coefficients[*place]), [names[each] for each in place]) for place in places]
