"""Sections 8.3 and 9.1: the third cumulant to first order in alpha (Eq. 97)."""

import numpy as np

from cumulantnet import densities, plots, tasks
from cumulantnet.studies import random_networks, synthetic
from cumulantnet.studies.reporting import ACCURACY, KL, averaged, depth_and_width, save_sweep, trend
from cumulantnet.studies.study import Context, Finding
from cumulantnet.studies.thesis.hills import draw_first_input

_DESCRIPTIONS = ("Gaussian", "Eq. 97")


def run(context: Context) -> list[Finding]:
    return [*_untrained(context), *_negative_loss(context)]


def _untrained(context: Context) -> list[Finding]:
    findings = []
    figure, axes = plots.panels(1, 2)
    for seed, published in enumerate(("1.0, 0.3", "2.3, 55.6")):
        kl = random_networks.draw_output(axes[seed], synthetic.network(seed, 4, 10), _DESCRIPTIONS, f"seed {seed}")
        ours = ", ".join(f"{value:.1f}" for value in kl.values())
        findings.append(Finding(f"Relative KL (%) of the Gaussian, of Eq. 97: seed {seed}", published, ours, 1))
    context.save_figure("fig26", figure)

    sizes = [(depth, 10) for depth in (1, 2, 3, 4)] + [(4, width) for width in context.size((20, 50, 100), (20,))]
    seeds = context.seeds(1000, 20)
    runs = context.sweep(random_networks.untrained_run, random_networks.grid(_DESCRIPTIONS, sizes), seeds)
    save_sweep(context, "fig27", runs, KL)
    context.save_figure("fig27", depth_and_width(runs, KL, "description", width=10, depth=4))
    gaussian, linear = (runs.where(description=name, width=10) for name in _DESCRIPTIONS)
    wins = (linear.values(KL) < gaussian.values(KL)).reshape(-1, seeds)
    shares = ", ".join(f"{100 * share:.0f}" for share in np.mean(wins, 1))
    return [
        *findings,
        trend("Relative KL (%) of Eq. 97", "far above the Gaussian's", linear, "depth", KL),
        Finding("Networks (%) where Eq. 97 beats the Gaussian, depth 1, 2, 3, 4", "some", shares, seeds),
    ]


def _negative_loss(context: Context) -> list[Finding]:
    figure, axes = plots.panels(2, 2)
    components, classes = tasks.hills().components, tasks.hills().classes(3)
    draw_first_input(axes[0], densities.mixture(components.cumulants, components.weights), components.labels)
    draw_first_input(axes[1], densities.edgeworth(classes.cumulants, classes.weights), classes.labels)
    axes[0].set_title("exact densities")
    axes[1].set_title("Edgeworth, third order")
    model, history = synthetic.example("hills", "Eq. 97", 2)
    synthetic.draw_regions(axes[2], model, "hills", "trained with Eq. 97")
    plots.training(history, ax=axes[3]).set_title("trained with Eq. 97")
    context.save_figure("fig28-29", figure)

    runs = context.sweep(synthetic.trained_run, synthetic.grid("hills", ["Eq. 97"], [(2, 10)]), context.seeds(100))
    save_sweep(context, "fig29", runs, ACCURACY)
    return [averaged("Hills with Eq. 97, depth 2: accuracy (%)", "50.1; the loss goes negative", runs)]
