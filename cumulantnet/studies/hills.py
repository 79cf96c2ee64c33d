"""Chapters 7 to 9: the alternating hills, and the cumulants above the second that tell their classes apart."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

import cumulantnet as cn
from cumulantnet import densities, plots, tasks
from cumulantnet.studies import synthetic, untrained
from cumulantnet.studies.study import ACCURACY, KL, Context, Finding, averaged, depth_and_width, grid, save_sweep, trend
from cumulantnet.sweeps.results import Sweep

# method: the accuracy of one network of depth 2, and the course over depths 1 to 4
_PUBLISHED = {
    "classes": ("46.2", "chance"),
    "samples": ("91.5", "chance, then close to 98"),
    "components": ("90.5", "chance, then close to 98"),
}


def gaussian_limit(context: Context) -> list[Finding]:
    """Chapter 7: classes with the same mean and covariance."""
    findings = [Finding("Best accuracy (%)", "98.0", f"{100 * tasks.hills().best_accuracy:.3f}")]
    figure, (left, right) = plots.panels(1, 2)
    synthetic.draw_regions(left, None, "hills", "input")
    components = tasks.hills().components
    _draw_first_input(right, densities.mixture(components.cumulants, components.weights), components.labels)
    context.save_figure("fig21", figure)

    figure, axes = plots.panels(3, 2)
    free_axes = iter(axes)
    for method, (published, _) in _PUBLISHED.items():
        for depth in (2,) if method == "classes" else (2, 4):
            model, history = synthetic.example("hills", method, depth)
            if method == "classes":
                plots.training(history, ax=next(free_axes)).set_title("classes, depth 2")
            synthetic.draw_regions(next(free_axes), model, "hills", f"{method}, depth {depth}")
            if depth == 2:
                accuracy = synthetic.scores(model, "hills")[ACCURACY]
                findings.append(Finding(f"Accuracy (%) on {method}, depth 2", published, f"{accuracy:.1f}", 1))
    context.save_figure("fig22-24", figure)

    runs = _accuracy_sweep(context, "fig25", list(_PUBLISHED))
    for method, (_, published) in _PUBLISHED.items():
        findings.append(
            trend(f"Accuracy (%) on {method}", published, runs.where(method=method, width=10), "depth", ACCURACY)
        )
    estimated = synthetic.sweep(context, "hills", ["estimated classes"], [(2, 10)])
    return [*findings, averaged("Accuracy (%) on estimated classes, depth 2", "chance", estimated)]


def _accuracy_sweep(context: Context, name: str, methods: Sequence[str]) -> Sweep:
    """Run, tabulate and draw these methods over depth and width."""
    sizes = [(depth, 10) for depth in (1, 2, 3, 4)] + [(4, width) for width in context.size((20, 50), (20,))]
    runs = synthetic.sweep(context, "hills", methods, sizes)
    save_sweep(context, name, runs, ACCURACY)
    figure = depth_and_width(runs, ACCURACY, "method", width=10, depth=4)
    for ax in figure.axes:
        synthetic.draw_limit(ax, "hills")
    context.save_figure(name, figure)
    return runs


def _draw_first_input(ax: Axes, density: densities.Density, group_labels: NDArray[Any]) -> None:
    """The samples' first coordinate against a density whose groups have these labels."""
    samples, labels = synthetic.data("hills")
    curves = {f"class {label}": density.given(group_labels == label) for label in (0, 1)}
    plots.histogram(samples[:, 0], curves, labels=synthetic.class_names(labels), ax=ax).set_xlabel("$x_1$")


_DESCRIPTIONS = ("Gaussian", "Eq. 97")


def linear(context: Context) -> list[Finding]:
    """Sections 8.3 and 9.1: the third cumulant to first order in alpha (Eq. 97)."""
    return [*_linear_untrained(context), *_negative_loss(context)]


def _linear_untrained(context: Context) -> list[Finding]:
    findings = []
    figure, axes = plots.panels(1, 2)
    for seed, published in enumerate(("1.0, 0.3", "2.3, 55.6")):
        kl = untrained.draw_output(axes[seed], synthetic.network(seed, 4, 10), _DESCRIPTIONS, f"seed {seed}")
        ours = ", ".join(f"{value:.1f}" for value in kl.values())
        findings.append(Finding(f"Relative KL (%) of the Gaussian, of Eq. 97: seed {seed}", published, ours, 1))
    context.save_figure("fig26", figure)

    sizes = [(depth, 10) for depth in (1, 2, 3, 4)] + [(4, width) for width in context.size((20, 50, 100), (20,))]
    seeds = context.seeds(1000, 20)
    runs = context.sweep(untrained.untrained_run, grid(sizes, description=_DESCRIPTIONS), seeds)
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
    _draw_first_input(axes[0], densities.mixture(components.cumulants, components.weights), components.labels)
    _draw_first_input(axes[1], densities.edgeworth(classes.cumulants, classes.weights), classes.labels)
    axes[0].set_title("exact densities")
    axes[1].set_title("Edgeworth, third order")
    model, history = synthetic.example("hills", "Eq. 97", 2)
    synthetic.draw_regions(axes[2], model, "hills", "trained with Eq. 97")
    plots.training(history, ax=axes[3]).set_title("trained with Eq. 97")
    context.save_figure("fig28-29", figure)

    runs = synthetic.sweep(context, "hills", ["Eq. 97"], [(2, 10)])
    save_sweep(context, "fig29", runs, ACCURACY)
    return [averaged("Hills with Eq. 97, depth 2: accuracy (%)", "50.1; the loss goes negative", runs)]


_LOWEST = "lowest loss"


def skewed_run(seed: int, order: int) -> dict[str, Any]:
    """Hills so lopsided that skewness^2 > 2: no distribution has these cumulants and a fourth of zero."""
    means = np.array([[-2.7, 0], [0.3, 0], [2.7, 0], [-0.3, 0]])
    covariances = np.tile(0.05 * np.eye(2), (4, 1, 1))
    labels = np.array([0, 0, 1, 1])
    mixture = cn.Statistics(cn.Cumulants(means, covariances), [0.05, 0.45] * 2, labels[:, None] * 1.0, labels)
    history = cn.fit(synthetic.network(seed, 2, 10), mixture.by_class(order), truncation=2, allow_invalid=True)
    return {_LOWEST: history.loss.min()}


def first_layer(context: Context) -> list[Finding]:
    """Section 9.1: higher input cumulants enter the first layer, and the later layers are Gaussian."""
    runs = _accuracy_sweep(context, "fig30", ["classes", "samples", "order 3", "order 4"])
    third, fourth = runs.where(method="order 3"), runs.where(method="order 4")
    findings = [
        trend("Accuracy (%), order 3", "chance, then high and falling", third.where(width=10), "depth", ACCURACY),
        trend("Accuracy (%), order 3, depth 4", "recovers", third.where(depth=4), "width", ACCURACY),
        trend("Accuracy (%), order 4", "training failed", fourth.where(width=10), "depth", ACCURACY),
        trend("Accuracy (%), order 4, depth 4", "training failed", fourth.where(depth=4), "width", ACCURACY),
    ]
    seeds = context.seeds(100)
    skewed = context.sweep(skewed_run, [{"order": 3}, {"order": 4}], seeds)
    save_sweep(context, "skewed", skewed, _LOWEST)
    counts = ", ".join(str(np.sum(~(skewed.where(order=order).values(_LOWEST) >= 0))) for order in (3, 4))
    return [*findings, Finding("Lopsided hills: runs with a negative loss at order 3, 4", "", counts, seeds)]


_ERROR = "error of the variance (%)"
_METHODS = ("Eq. 97", "all diagrams, order 3", "all diagrams, order 4")


def variance_error_run(seed: int, description: str, depth: int, width: int) -> dict[str, Any]:
    """Quadrature gives the true variance."""
    model, source = synthetic.network(seed, depth, width).double(), untrained.gaussian_input()
    group = cn.Statistics(cn.Cumulants(source.mean[None], source.cov[None]), [1.0], [[0.0]])
    nodes = synthetic.quadrature(group, cn.required_orders(model)[1])
    variance = np.cov(synthetic.outputs(model, nodes.cumulants.mean), aweights=nodes.weights, ddof=0)
    predicted = untrained.predict(model, description)
    result = {_ERROR: 100 * abs(predicted.cov.item() / variance - 1)}
    if predicted.cov.item() < 0:
        return {**result, "diverged": "the variance is negative"}
    values = synthetic.outputs(model, untrained.input_samples())
    return {**result, KL: 100 * densities.relative_kl(values, densities.edgeworth(predicted))}


def all_diagrams(context: Context) -> list[Finding]:
    """Beyond the thesis: every diagram up to order 3 or 4, where the thesis keeps those linear in alpha."""
    descriptions, depths = list(untrained.DESCRIPTIONS), context.size((2, 3, 4), (2, 3))
    settings = grid([(depth, 10) for depth in depths], description=descriptions)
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

    runs = synthetic.sweep(context, "hills", _METHODS, [(2, 10)])
    save_sweep(context, "hills", runs, ACCURACY)
    return findings + [
        averaged(f"Hills, depth 2, {method}: accuracy (%)", "", runs.where(method=method)) for method in _METHODS
    ]
