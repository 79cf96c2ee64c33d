"""Chapter 7: classes with the same mean and covariance."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from numpy.typing import NDArray

from cumulantnet import densities, plots, tasks
from cumulantnet.studies import synthetic
from cumulantnet.studies.reporting import ACCURACY, averaged, depth_and_width, save_sweep, trend
from cumulantnet.studies.study import Context, Finding
from cumulantnet.sweeps.results import Sweep

# method: the accuracy of one network of depth 2, and the course over depths 1 to 4
_PUBLISHED = {
    "classes": ("46.2", "chance"),
    "samples": ("91.5", "chance, then close to 98"),
    "components": ("90.5", "chance, then close to 98"),
}


def run(context: Context) -> list[Finding]:
    findings = [Finding("Best accuracy (%)", "98.0", f"{100 * tasks.hills().best_accuracy:.3f}")]
    figure, (left, right) = plots.panels(1, 2)
    synthetic.draw_regions(left, None, "hills", "input")
    components = tasks.hills().components
    draw_first_input(right, densities.mixture(components.cumulants, components.weights), components.labels)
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

    runs = accuracy_sweep(context, "fig25", list(_PUBLISHED))
    for method, (_, published) in _PUBLISHED.items():
        findings.append(
            trend(f"Accuracy (%) on {method}", published, runs.where(method=method, width=10), "depth", ACCURACY)
        )
    settings = synthetic.grid("hills", ["estimated classes"], [(2, 10)])
    estimated = context.sweep(synthetic.trained_run, settings, context.seeds(100))
    return [*findings, averaged("Accuracy (%) on estimated classes, depth 2", "chance", estimated)]


def accuracy_sweep(context: Context, name: str, methods: Sequence[str]) -> Sweep:
    """Run, tabulate and draw these methods over depth and width."""
    sizes = [(depth, 10) for depth in (1, 2, 3, 4)] + [(4, width) for width in context.size((20, 50), (20,))]
    runs = context.sweep(synthetic.trained_run, synthetic.grid("hills", methods, sizes), context.seeds(100))
    save_sweep(context, name, runs, ACCURACY)
    figure = depth_and_width(runs, ACCURACY, "method", width=10, depth=4)
    for ax in figure.axes:
        synthetic.draw_limit(ax, "hills")
    context.save_figure(name, figure)
    return runs


def draw_first_input(ax: Axes, density: densities.Density, group_labels: NDArray[Any]) -> None:
    """The samples' first coordinate against a density whose groups have these labels."""
    samples, labels = synthetic.data("hills")
    curves = {f"class {label}": density.given(group_labels == label) for label in (0, 1)}
    plots.histogram(samples[:, 0], curves, labels=synthetic.class_names(labels), ax=ax).set_xlabel("$x_1$")
