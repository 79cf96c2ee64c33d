"""Beyond the thesis: every diagram up to order 3 or 4, where the thesis keeps those linear in alpha."""

from typing import Any

import numpy as np

import cumulantnet as cn
from cumulantnet import densities, plots
from cumulantnet.studies import random_networks, synthetic
from cumulantnet.studies.reporting import ACCURACY, KL, averaged, save_sweep, trend
from cumulantnet.studies.study import Context, Finding

_ERROR = "error of the variance (%)"
_METHODS = ("Eq. 97", "all diagrams, order 3", "all diagrams, order 4")


def variance_error_run(seed: int, description: str, depth: int, width: int) -> dict[str, Any]:
    """Quadrature gives the true variance."""
    model, source = synthetic.network(seed, depth, width).double(), random_networks.gaussian_input()
    group = cn.Statistics(cn.Cumulants(source.mean[None], source.cov[None]), [1.0], [[0.0]])
    nodes = synthetic.quadrature(group, cn.required_orders(model)[1])
    variance = np.cov(synthetic.outputs(model, nodes.cumulants.mean), aweights=nodes.weights, ddof=0)
    predicted = random_networks.predict(model, description)
    result = {_ERROR: 100 * abs(predicted.cov.item() / variance - 1)}
    if predicted.cov.item() < 0:
        return {**result, "diverged": "the variance is negative"}
    values = synthetic.outputs(model, random_networks.input_samples())
    return {**result, KL: 100 * densities.relative_kl(values, densities.edgeworth(predicted))}


def run(context: Context) -> list[Finding]:
    descriptions, depths = list(random_networks.DESCRIPTIONS), context.size((2, 3, 4), (2, 3))
    settings = random_networks.grid(descriptions, [(depth, 10) for depth in depths])
    runs = context.sweep(variance_error_run, settings, context.seeds(1000, 10))
    save_sweep(context, "untrained", runs, _ERROR, KL)
    figure, axes = plots.panels(1, 2)
    findings = []
    for ax, name in zip(axes, (_ERROR, KL), strict=True):
        for description in descriptions:
            chosen = runs.where(description=description)
            findings.append(trend(f"Untrained, {description}: {name}", "", chosen, "depth", name, "median"))
            ax.plot(depths, [row["median"] for row in chosen.summary(name)], "o-", label=description)
        ax.set(xlabel="depth", ylabel=f"median {name}", xticks=depths)
        ax.legend(fontsize="small")
    context.save_figure("untrained", figure)

    settings = synthetic.grid("hills", _METHODS, [(2, 10)])
    runs = context.sweep(synthetic.trained_run, settings, context.seeds(100))
    save_sweep(context, "hills", runs, ACCURACY)
    return findings + [
        averaged(f"Hills, depth 2, {method}: accuracy (%)", "", runs.where(method=method)) for method in _METHODS
    ]
