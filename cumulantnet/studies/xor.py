"""Chapters 3 to 5: XOR, learnt from samples, from class covariances and from component means."""

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet import densities, plots, tasks
from cumulantnet.studies import synthetic
from cumulantnet.studies.study import ACCURACY, KL, KL_BY_CLASSES, Context, Finding, averaged, save_sweep, trend

# (depth, width): accuracy and relative KL
_ON_SAMPLES = {(1, 10): "91.3, 1.3", (4, 10): "91.6, 4.7", (4, 100): "91.1, 3.6"}


def on_samples(context: Context) -> list[Finding]:
    """Chapter 3: the Gaussian description of networks that were trained on samples of XOR."""
    findings = [Finding("Best accuracy (%)", "92.9", f"{100 * tasks.xor().best_accuracy:.3f}")]
    figure, axes = plots.panels(2, 2)
    synthetic.draw_regions(axes[0], None, "xor", "input")
    for ax, ((depth, width), published) in zip(axes[1:], _ON_SAMPLES.items(), strict=True):
        model, _ = synthetic.example("xor", "samples", depth, width)
        size, scores = f"depth {depth}, width {width}", synthetic.scores(model, "xor")
        synthetic.draw_outputs(ax, model, "xor", tasks.xor().components, size)
        ours = f"{scores[ACCURACY]:.1f}, {scores[KL]:.1f}"
        findings.append(Finding(f"Accuracy, relative KL (%), {size}", published, ours, 1))
        if depth == 1:
            _draw_components(context, model)
    context.save_figure("fig05-07", figure)

    sizes = list(itertools.product((1, 2, 3, 4), context.size((10, 20, 50, 100), (10, 20))))
    runs = synthetic.sweep(context, "xor", ["samples"], sizes)
    save_sweep(context, "fig08", runs, ACCURACY, KL)
    figure, (left, right) = plots.panels(1, 2)
    synthetic.draw_limit(plots.sweep(runs, "width", ACCURACY, by="depth", ax=left), "xor")
    plots.sweep(runs, "width", KL, by="depth", ax=right)
    context.save_figure("fig08", figure)
    return [
        *findings,
        trend("Accuracy (%), width 10", "alike", runs.where(width=10), "depth", ACCURACY),
        trend("Accuracy (%), depth 4", "alike", runs.where(depth=4), "width", ACCURACY),
        trend("Relative KL (%), width 10", "grows", runs.where(width=10), "depth", KL),
        trend("Relative KL (%), depth 4", "grows to a plateau", runs.where(depth=4), "width", KL),
    ]


def _draw_components(context: Context, model: nn.Module) -> None:
    components = tasks.xor().components
    samples, groups = cn.sample(components, synthetic.DATA_SIZE)
    density = synthetic.output_density(model, components)
    figure, axes = plots.panels(2, 2)
    for group, ax in enumerate(axes):
        plots.histogram(synthetic.outputs(model, samples[groups == group]), density.given([group]), bins=50, ax=ax)
        ax.set_title(f"component {group + 1}, class {components.labels[group]}")
    context.save_figure("fig33", figure)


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


def loss_variance(context: Context) -> list[Finding]:
    """Section 4.2: Eq. 68 against the loss on many independent data sets."""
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


_CODINGS = {"samples": "sample coding", "classes": "covariance coding", "components": "mean coding"}

# (method, depth): accuracy, then the relative KL by components and, where given, by classes
_ON_STATISTICS = {
    ("classes", 1): "92.6, 1.3, 3.4",
    ("classes", 4): "92.1, 10.7, 27.6",
    ("components", 1): "92.5, 1.3",
    ("components", 4): "92.0, 24,079",
}


def coding(context: Context) -> list[Finding]:
    """Sections 5.1-5.3: XOR learnt from class covariances, and from component means."""
    figure, axes = plots.panels(1, 3, size=(3.4, 3.3))
    for ax, (method, name) in zip(axes, _CODINGS.items(), strict=True):
        synthetic.draw_regions(ax, synthetic.example("xor", method, 1)[0], "xor", name)
    context.save_figure("fig14", figure)

    sizes = list(itertools.product((1, 4), context.size((10, 20, 40, 80), (10, 20))))
    runs = synthetic.sweep(context, "xor", list(_CODINGS), sizes)
    save_sweep(context, "fig11-13", runs, ACCURACY, KL, KL_BY_CLASSES)
    figure, axes = plots.panels(2, 2)
    for ax, (depth, name) in zip(axes, itertools.product((1, 4), (ACCURACY, KL)), strict=True):
        plots.sweep(runs.where(depth=depth), "width", name, by="method", ax=ax).set_title(f"depth {depth}")
        if name == ACCURACY:
            synthetic.draw_limit(ax, "xor")
    context.save_figure("fig11-13", figure)

    estimated = synthetic.sweep(context, "xor", ["estimated classes"], [(1, 10)])
    classes, components = runs.where(method="classes"), runs.where(method="components")
    return [
        *_coding_examples(context),
        averaged("Covariance coding, depth 1: accuracy (%)", "close to 92.9", classes.where(depth=1, width=10)),
        averaged("The same from estimated covariances", "very similar", estimated),
        averaged("Covariance coding, depth 4: accuracy (%)", "84.8 (sd 6.7)", classes.where(depth=4, width=10)),
        trend("Covariance coding, depth 4, accuracy (%)", "recovers", classes.where(depth=4), "width", ACCURACY),
        averaged("Mean coding, depth 1: accuracy (%)", "close to 92.9", components.where(depth=1, width=10)),
        averaged("Mean coding, depth 4: accuracy (%)", "as on samples", components.where(depth=4, width=10)),
    ]


def _coding_examples(context: Context) -> list[Finding]:
    figure, axes = plots.panels(3, 2)
    free_axes, findings = iter(axes), []
    for (method, depth), published in _ON_STATISTICS.items():
        model, _ = synthetic.example("xor", method, depth)
        scores, title = synthetic.scores(model, "xor"), f"{_CODINGS[method]}, depth {depth}"
        quantity, ours = "accuracy, relative KL by components", f"{scores[ACCURACY]:.1f}, {scores[KL]:.1f}"
        if method == "classes":
            synthetic.draw_outputs(next(free_axes), model, "xor", tasks.xor().classes(), f"{title}, by classes")
            quantity, ours = f"{quantity}, by classes", f"{ours}, {scores[KL_BY_CLASSES]:.1f}"
        synthetic.draw_outputs(next(free_axes), model, "xor", tasks.xor().components, f"{title}, by components")
        findings.append(Finding(f"{title.capitalize()}: {quantity} (%)", published, ours, 1))
    context.save_figure("fig09-10-12", figure)
    return findings


_MOVED = "distance after the switch / distance before"
_SWITCHES = {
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


def switching(context: Context) -> list[Finding]:
    """Section 5.3: is the solution of one coding also a solution of another?

    Adam starts afresh at the switch, and its first steps have full size even at a minimum. So the peak in the
    change of parameters says little here. The findings give the net distance moved after the switch, beside
    that of a network that goes on with the same coding.
    """
    figure, axes = plots.panels(3, 2, size=(4.8, 2.8))
    for ax, pair in zip(axes, _SWITCHES, strict=True):
        model = synthetic.network(0, 1, 10)
        plots.training(*(synthetic.train(model, "xor", method, 0, snapshot_every=10) for method in pair), ax=ax)
        ax.set_title(", then ".join(_CODINGS[method] for method in pair))
    context.save_figure("fig15", figure)

    settings = [{"first": first, "second": second} for first, second in itertools.product(_CODINGS, _CODINGS)]
    seeds = context.seeds(100)
    runs = context.sweep(switch_run, settings, seeds)
    save_sweep(context, "fig15", runs, _MOVED)
    findings = []
    for (first, second), published in _SWITCHES.items():
        moved, unswitched = (
            np.nanmedian(runs.where(first=start, second=second).values(_MOVED)) for start in (first, second)
        )
        quantity = f"{_CODINGS[first].capitalize()}, then {_CODINGS[second]}: median {_MOVED}"
        findings.append(Finding(quantity, published, f"{moved:.2f} ({unswitched:.2f} with no switch)", seeds))

    model, _ = synthetic.example("xor", "samples", 1)
    components = tasks.xor().components
    losses = f"{densities.mean_field_loss(model, components).item():.3f}, {cn.loss(model, components).item():.3f}"
    return [*findings, Finding("Trained on samples: mean-field loss (Eq. 78), true loss", "", losses, 1)]
