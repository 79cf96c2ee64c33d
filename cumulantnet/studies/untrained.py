"""Untrained networks on the Gaussian input of Eq. 29, described with more or fewer diagrams."""

import functools
import itertools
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
