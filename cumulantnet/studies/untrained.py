"""Untrained networks on the Gaussian input of Eq. 29, described with more or fewer diagrams."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import nn

import cumulantnet as cn
from cumulantnet import densities, plots
from cumulantnet.studies.study import KL, Context, Finding, grid, save_sweep, trend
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


# (depth, width): the relative KL, and by how many standard errors mean and variance are off in Table 2.
_EXAMPLES = {(1, 10): ("0.2", "0.8, 1.0"), (4, 10): ("1.0", "0.8, 1.5"), (4, 100): ("0.5", "0.3, 1.1")}


def gaussian_outputs(context: Context) -> list[Finding]:
    """Section 2.4: how well one Gaussian describes the output of an untrained network."""
    sizes = list(itertools.product((1, 2, 3, 4), context.size((10, 20, 50, 100), (10, 20))))
    runs = context.sweep(untrained_run, grid(sizes, description=["Gaussian"]), context.seeds(1000, 20))
    save_sweep(context, "fig04", runs, KL)
    figure, (left, right) = plots.panels(1, 2)
    plots.sweep(runs, "depth", KL, by="width", ax=left)
    plots.sweep(runs, "width", KL, by="depth", ax=right)
    context.save_figure("fig04", figure)
    return [
        *_examples(context),
        trend("Relative KL (%), width 10", "grows", runs.where(width=10), "depth", KL),
        trend("Relative KL (%), depth 4", "falls to a plateau", runs.where(depth=4), "width", KL),
    ]


def _examples(context: Context) -> list[Finding]:
    figure, axes = plots.panels(2, 2)
    samples = input_samples()
    axes[0].scatter(samples[:1000, 0], samples[:1000, 1], s=4)
    axes[0].set(xlabel="$x_1$", ylabel="$x_2$", title="input")
    findings, table = [], []
    for ax, ((depth, width), (published_kl, published_errors)) in zip(axes[1:], _EXAMPLES.items(), strict=True):
        model, size = network(0, depth, width), f"depth {depth}, width {width}"
        kl = draw_output(ax, model, ["Gaussian"], size)["Gaussian"]
        theory, values = predict(model, "Gaussian"), outputs(model, samples)
        deviations = []
        for order, terms in ((1, values), (2, (values - values.mean()) ** 2)):
            predicted, error = theory[order].item(), terms.std() / np.sqrt(len(terms))
            deviations.append(f"{abs(predicted - terms.mean()) / error:.1f}")
            measured = {"theory": predicted, "samples": terms.mean(), "standard_error": error}
            table.append({"depth": depth, "width": width, "order": order, **measured})
        findings += [
            Finding(f"Relative KL (%), {size}", published_kl, f"{kl:.1f}", 1),
            Finding(f"Mean, variance: standard errors off, {size}", published_errors, ", ".join(deviations), 1),
        ]
    context.save_figure("fig02-03", figure)
    context.save_table("table2", table)
    return findings


_ALPHA = 0.5
_SKEWNESS, _KURTOSIS = "|skewness|", "excess kurtosis"


def _shallow_network(seed: int, inputs: int, width: int) -> nn.Sequential:
    return cn.mlp([inputs, width, 1], cn.Quadratic(_ALPHA), seed, dtype=torch.float64)


def output_cumulants(model: nn.Sequential) -> list[float]:
    """Orders 2 to 4 at depth 1: Eq. 20 summed against the readout, so that no tensor of order 4 is built."""
    weight, bias, readout, _ = (parameter.detach().numpy() for parameter in model.parameters())
    mean = weight.sum(1) * INPUT_MEAN + bias
    scaled = weight * INPUT_VARIANCE**0.5
    link = scaled.T @ (2 * _ALPHA * readout.T * scaled)
    end = scaled.T @ (readout[0] * (1 + 2 * _ALPHA * mean))
    square = link @ link
    rings = (np.trace(square), np.vdot(square, link), np.vdot(square, square))
    chains = (end @ end, end @ link @ end, end @ square @ end)
    return [math.factorial(n) / 2 * (ring / n + chain) for n, ring, chain in zip((2, 3, 4), rings, chains, strict=True)]


def width_run(seed: int, inputs: str, width: int) -> dict[str, Any]:
    variance, third, fourth = output_cumulants(_shallow_network(seed, 2 if inputs == "2 inputs" else width, width))
    return {_SKEWNESS: abs(third) / variance**1.5, _KURTOSIS: fourth / variance**2}


def higher_cumulants(context: Context) -> list[Finding]:
    """Appendix A.1: higher cumulants fall with the width only if the inputs grow with it."""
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

    model, published = _shallow_network(0, 2, 10), "falls as 1/width"
    by_diagrams = predict(model, "order 4")
    difference = max(abs(by_diagrams[n].item() / value - 1) for n, value in enumerate(output_cumulants(model), 2))
    return [
        *(
            trend(f"Excess kurtosis, {name}", published, runs.where(inputs=name), "width", _KURTOSIS, "median")
            for name in widths
        ),
        Finding("Eq. 20 against the diagrams, orders 2 to 4: relative difference", "", f"{difference:.0e}", 1),
    ]
