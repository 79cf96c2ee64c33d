"""Section 5.3: is the solution of one coding also a solution of another?

Adam starts afresh at the switch, and its first steps have full size even at a minimum. So the peak in the
change of parameters says little here. The findings give the net distance moved after the switch, beside
that of a network that goes on with the same coding.
"""

import itertools
from typing import Any

import numpy as np
import torch

import cumulantnet as cn
from cumulantnet import densities, plots, tasks
from cumulantnet.studies import synthetic
from cumulantnet.studies.reporting import save_sweep
from cumulantnet.studies.study import Context, Finding
from cumulantnet.studies.thesis.coding import CODINGS

_MOVED = "distance after the switch / distance before"
_PUBLISHED = {
    ("components", "classes"): "trained anew",
    ("classes", "components"): "trained anew",
    ("classes", "samples"): "slightly adapted",
    ("samples", "classes"): "trained anew",
    ("components", "samples"): "slight changes",
    ("samples", "components"): "adapted noticeably",
}


def switch_run(seed: int, first: str, second: str) -> dict[str, Any]:
    model = synthetic.network(seed, 1, 10)
    distances = []
    for method in (first, second):
        start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        synthetic.train(model, "xor", method, seed)
        distances.append(torch.dist(torch.nn.utils.parameters_to_vector(model.parameters()), start).item())
    return {_MOVED: distances[1] / distances[0]}


def run(context: Context) -> list[Finding]:
    figure, axes = plots.panels(3, 2, size=(4.8, 2.8))
    for ax, pair in zip(axes, _PUBLISHED, strict=True):
        model = synthetic.network(0, 1, 10)
        plots.training(*(synthetic.train(model, "xor", method, 0, snapshot_every=10) for method in pair), ax=ax)
        ax.set_title(", then ".join(CODINGS[method] for method in pair))
    context.save_figure("fig15", figure)

    settings = [{"first": first, "second": second} for first, second in itertools.product(CODINGS, CODINGS)]
    seeds = context.seeds(100)
    runs = context.sweep(switch_run, settings, seeds)
    save_sweep(context, "fig15", runs, _MOVED)
    findings = []
    for (first, second), published in _PUBLISHED.items():
        moved, unswitched = (
            np.nanmedian(runs.where(first=start, second=second).values(_MOVED)) for start in (first, second)
        )
        quantity = f"{CODINGS[first].capitalize()}, then {CODINGS[second]}: median {_MOVED}"
        findings.append(Finding(quantity, published, f"{moved:.2f} ({unswitched:.2f} with no switch)", seeds))

    model, _ = synthetic.example("xor", "samples", 1)
    components = tasks.xor().components
    losses = f"{densities.mean_field_loss(model, components).item():.3f}, {cn.loss(model, components).item():.3f}"
    return [*findings, Finding("Trained on samples: mean-field loss (Eq. 78), true loss", "", losses, 1)]
