"""Appendix A.1: higher cumulants fall with the width only if the inputs grow with it."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet import plots
from cumulantnet.studies import random_networks
from cumulantnet.studies.reporting import save_sweep, trend
from cumulantnet.studies.study import Context, Finding

_ALPHA = 0.5
_SKEWNESS, _KURTOSIS = "|skewness|", "excess kurtosis"


def _network(seed: int, inputs: int, width: int) -> nn.Sequential:
    return cn.mlp([inputs, width, 1], cn.Quadratic(_ALPHA), seed, dtype=torch.float64)


def output_cumulants(model: nn.Sequential) -> list[float]:
    """Orders 2 to 4 at depth 1: Eq. 20 summed against the readout, so that no tensor of order 4 is built."""
    weight, bias, readout, _ = (parameter.detach().numpy() for parameter in model.parameters())
    mean = weight.sum(1) * random_networks.INPUT_MEAN + bias
    scaled = weight * random_networks.INPUT_VARIANCE**0.5
    link = scaled.T @ (2 * _ALPHA * readout.T * scaled)
    end = scaled.T @ (readout[0] * (1 + 2 * _ALPHA * mean))
    square = link @ link
    rings = (np.trace(square), np.vdot(square, link), np.vdot(square, square))
    chains = (end @ end, end @ link @ end, end @ square @ end)
    return [math.factorial(n) / 2 * (ring / n + chain) for n, ring, chain in zip((2, 3, 4), rings, chains, strict=True)]


def width_run(seed: int, inputs: str, width: int) -> dict[str, Any]:
    variance, third, fourth = output_cumulants(_network(seed, 2 if inputs == "2 inputs" else width, width))
    return {_SKEWNESS: abs(third) / variance**1.5, _KURTOSIS: fourth / variance**2}


def run(context: Context) -> list[Finding]:
    widths = {
        "2 inputs": (10, 100, 1000, 10_000),
        "as many inputs as units": context.size((10, 30, 100, 300), (10, 30, 100)),
    }
    settings = [{"inputs": inputs, "width": width} for inputs, values in widths.items() for width in values]
    runs = context.sweep(width_run, settings, context.seeds(1000, 20))
    save_sweep(context, "width", runs, _SKEWNESS, _KURTOSIS)
    figure, axes = plots.panels(1, 2)
    for ax, name in zip(axes, (_SKEWNESS, _KURTOSIS), strict=True):
        plots.sweep(runs, "width", name, by="inputs", ax=ax).set(xscale="log", yscale="log")
    context.save_figure("width", figure)

    model = _network(0, 2, 10)
    by_diagrams = random_networks.predict(model, "order 4")
    difference = max(abs(by_diagrams[n].item() / value - 1) for n, value in enumerate(output_cumulants(model), 2))
    return [
        *(
            trend(
                f"Excess kurtosis, {inputs}",
                "falls as 1/width",
                runs.where(inputs=inputs),
                "width",
                _KURTOSIS,
                "median",
            )
            for inputs in widths
        ),
        Finding("Eq. 20 against the diagrams, orders 2 to 4: relative difference", "", f"{difference:.0e}", 1),
    ]
