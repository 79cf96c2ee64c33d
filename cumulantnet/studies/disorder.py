"""Appendix A.1: the higher cumulants of a random network with one hidden layer, as width and inputs grow."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet import plots
from cumulantnet.studies.study import Context, Finding, save_sweep, trend
from cumulantnet.studies.untrained import INPUT_MEAN, INPUT_VARIANCE, predict

_ALPHA, _SCALE = 0.5, 0.75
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


_SAMPLED, _EQ_125, _CORRECTED = "sampled networks", "Eqs. 123-125", "corrected"
_UNIT_PAIRS = 20_000
# (inputs, width): the mean fourth cumulant by Eq. 123, corrected, and sampled, as computed without the package.
_REFERENCES = {(25, 25): "2.12e-5, 2.76e-5, 2.65e-5", (2, 1000): "2.7e-6, 1.77e-4, 1.80e-4"}


def fourth_run(seed: int, inputs: int, width: int) -> dict[str, Any]:
    """The output's fourth cumulant in 50 networks, and its mean over the readout from pairs of random hidden units."""
    networks = (_shallow_network(50 * seed + each, inputs, width) for each in range(50))
    sampled = np.mean([output_cumulants(model)[2] for model in networks])
    generator = np.random.default_rng(seed)
    weights = generator.normal(0, _SCALE / inputs**0.5, (_UNIT_PAIRS, 2, inputs))
    mean = INPUT_MEAN * weights.sum(2) + generator.normal(0, _SCALE, (_UNIT_PAIRS, 2))
    units = cn.Cumulants(mean, INPUT_VARIANCE * weights @ weights.swapaxes(1, 2))
    fourth = cn.propagate(nn.Sequential(cn.Quadratic(_ALPHA)), units, 4, allow_invalid=True)[4].mean(0).tolist()
    alone, paired = (3 * _SCALE**4 * each for each in (fourth[0][0][0][0], fourth[0][0][1][1]))
    return {_SAMPLED: sampled, _EQ_125: alone / width, _CORRECTED: alone / width + (1 - 1 / width) * paired}


def disorder_average(context: Context) -> list[Finding]:
    """Eq. 123 keeps only the weights that meet on one hidden unit. Those on two units do not fall with the width."""
    widths = context.size((10, 25, 100, 300, 1000), (10, 25))
    lines = {f"{inputs} inputs": [(inputs, width) for width in widths] for inputs in (2, 25)}
    lines["as many inputs as units"] = [(width, width) for width in widths[:4]]
    sizes = dict.fromkeys(size for line in lines.values() for size in line)
    runs = context.sweep(fourth_run, [{"inputs": d, "width": n} for d, n in sizes], context.seeds(100, 3))
    save_sweep(context, "disorder", runs, _EQ_125, _CORRECTED, _SAMPLED)

    def summary(size: tuple[int, int], name: str, statistic: str = "mean") -> float:
        return float(runs.where(inputs=size[0], width=size[1]).summary(name)[0][statistic])

    figure, axes = plots.panels(1, 3)
    for ax, (title, line) in zip(axes, lines.items(), strict=True):
        places = [width for _, width in line]
        for name in (_EQ_125, _CORRECTED):
            ax.plot(places, [summary(size, name) for size in line], label=name)
        means, errors = ([summary(size, _SAMPLED, each) for size in line] for each in ("mean", "standard_error"))
        ax.errorbar(places, means, errors, fmt="ko", markersize=4, label=_SAMPLED)
        ax.set(xscale="log", yscale="log", xlabel="width", ylabel="mean fourth cumulant", title=title)
    axes[0].legend(fontsize="small")
    context.save_figure("disorder", figure)
    return [
        Finding(
            f"Mean fourth cumulant, {size[0]} inputs, width {size[1]}: Eq. 123, corrected, sampled",
            "falls as 1/width",
            ", ".join(f"{summary(size, name):.3g}" for name in (_EQ_125, _CORRECTED, _SAMPLED))
            + f" ± {summary(size, _SAMPLED, 'standard_error'):.1g}",
            len(runs.runs) // len(sizes),
            f"Computed independently: {reference}",
        )
        for size, reference in _REFERENCES.items()
        if size in sizes
    ]
