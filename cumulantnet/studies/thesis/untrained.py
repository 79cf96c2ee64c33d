"""Section 2.4: how well one Gaussian describes the output of an untrained network."""

import itertools

import numpy as np

from cumulantnet import plots
from cumulantnet.studies.random_networks import draw_output, grid, input_samples, predict, untrained_run
from cumulantnet.studies.reporting import KL, save_sweep, trend
from cumulantnet.studies.study import Context, Finding
from cumulantnet.studies.synthetic import network, outputs

# (depth, width): the relative KL, and by how many standard errors mean and variance are off in Table 2.
_EXAMPLES = {(1, 10): ("0.2", "0.8, 1.0"), (4, 10): ("1.0", "0.8, 1.5"), (4, 100): ("0.5", "0.3, 1.1")}


def run(context: Context) -> list[Finding]:
    sizes = list(itertools.product((1, 2, 3, 4), context.size((10, 20, 50, 100), (10, 20))))
    runs = context.sweep(untrained_run, grid(["Gaussian"], sizes), context.seeds(1000, 20))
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
