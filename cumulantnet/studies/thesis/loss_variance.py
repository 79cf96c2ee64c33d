"""Section 4.2: Eq. 68 against the loss on many independent data sets."""

import functools
from typing import Any

import numpy as np
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet import densities, plots, tasks
from cumulantnet.studies import synthetic
from cumulantnet.studies.reporting import save_sweep
from cumulantnet.studies.study import Context, Finding

_VARIANCE = "variance of the loss"
_REPEATS = 100


@functools.cache
def _model(trained: bool) -> nn.Module:
    """At depth 1 the components' output cumulants are exact."""
    return synthetic.example("xor", "samples", 1)[0] if trained else synthetic.network(0, 1, 10)


def variance_run(seed: int, trained: bool, labels: str, samples: int) -> dict[str, Any]:
    needed = _REPEATS * samples
    points, classes = tasks.xor().sample(2 * needed, seed=1 + seed)  # 0 made the training set
    errors = (synthetic.outputs(_model(trained), points) - classes) ** 2
    if labels == "fixed counts":
        data_sets = np.hstack([errors[classes == k][: needed // 2].reshape(_REPEATS, -1) for k in (0, 1)])
    else:
        data_sets = errors[:needed].reshape(_REPEATS, -1)
    return {_VARIANCE: data_sets.mean(1).var(ddof=1)}


def run(context: Context) -> list[Finding]:
    sizes, kinds = (10, 100, 1000), ("fixed counts", "random labels")
    settings = [
        {"trained": trained, "labels": labels, "samples": size}
        for trained in (False, True)
        for labels in kinds
        for size in sizes
    ]
    runs = context.sweep(variance_run, settings, context.seeds(100, 10))
    save_sweep(context, "variance", runs, _VARIANCE)
    components = tasks.xor().components
    figure, axes = plots.panels(1, 2)
    findings = []
    for ax, trained, state in zip(axes, (False, True), ("untrained", "trained"), strict=True):
        plots.sweep(runs.where(trained=trained), "samples", _VARIANCE, by="labels", ax=ax)
        ax.set(xscale="log", yscale="log", title=f"{state}; theory dotted")
        with torch.no_grad():
            outputs = cn.propagate(_model(trained), components.cumulants, truncation=4, allow_invalid=True)
        for labels in kinds:
            theory = [
                densities.loss_variance(outputs, components, size, random_labels=labels == "random labels")
                for size in sizes
            ]
            ax.plot(sizes, theory, color="black", linestyle=":", zorder=3)
            rows = runs.where(trained=trained, labels=labels).summary(_VARIANCE)
            ratios = ", ".join(
                f"{row['mean'] / predicted:.2f} ± {row['standard_error'] / predicted:.2f}"
                for row, predicted in zip(rows, theory, strict=True)
            )
            quantity = f"Measured / predicted variance at 10, 100, 1000 samples: {state}, {labels}"
            published = "1" if labels == "fixed counts" else ""
            findings.append(Finding(quantity, published, ratios, rows[0]["seeds"], f"{_REPEATS} data sets a seed"))
    context.save_figure("variance", figure)
    return findings
