"""Untrained networks on the Gaussian input of Eq. 29, described with more or fewer diagrams."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import nn

import cumulantnet as cn
from cumulantnet import densities, plots
from cumulantnet.studies.reporting import KL
from cumulantnet.studies.synthetic import DATA_SIZE, EQ_97, network, outputs

INPUT_MEAN, INPUT_VARIANCE = 0.4, 0.05
DESCRIPTIONS: dict[str, int | cn.Truncation] = {"Gaussian": 2, "Eq. 97": EQ_97, "order 3": 3, "order 4": 4}


@functools.cache
def gaussian_input() -> cn.Cumulants:
    return cn.Cumulants(np.full(2, INPUT_MEAN), INPUT_VARIANCE * np.eye(2))


@functools.cache
def input_samples() -> NDArray[np.float64]:
    return np.random.default_rng(0).normal(INPUT_MEAN, INPUT_VARIANCE**0.5, (DATA_SIZE, 2))


def predict(model: nn.Module, description: str) -> cn.Cumulants:
    """A negative variance in a hidden layer passes, as in the thesis. One at the output has no density."""
    with torch.no_grad():
        return cn.propagate(model, gaussian_input(), DESCRIPTIONS[description], allow_invalid=True)


def untrained_run(seed: int, description: str, depth: int, width: int) -> dict[str, Any]:
    model = network(seed, depth, width)
    density = densities.edgeworth(predict(model, description))
    return {KL: 100 * densities.relative_kl(outputs(model, input_samples()), density)}


def grid(descriptions: Sequence[str], sizes: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
    """The settings of `untrained_run` for each description and each (depth, width)."""
    return [
        {"description": description, "depth": depth, "width": width}
        for description in descriptions
        for depth, width in dict.fromkeys(sizes)
    ]


def draw_output(ax: Axes, model: nn.Module, descriptions: Sequence[str], title: str) -> dict[str, float]:
    """Draw the outputs against each description's density; return the relative KL of each, in percent."""
    values = outputs(model, input_samples())
    curves = {}
    for name in descriptions:
        try:
            curves[name] = densities.edgeworth(predict(model, name))
        except cn.ValidityError:
            title += f"\n{name}: negative variance"
    plots.histogram(values, curves, ax=ax).set_title(title)
    divergences = {name: 100 * densities.relative_kl(values, curve) for name, curve in curves.items()}
    return dict.fromkeys(descriptions, np.nan) | divergences
