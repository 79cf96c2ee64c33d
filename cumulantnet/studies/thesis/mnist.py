"""Chapter 6: MNIST learnt from class means and covariances, and the gap to learning from samples."""

import numpy as np

import cumulantnet as cn
from cumulantnet import plots
from cumulantnet.studies import images
from cumulantnet.studies.reporting import ACCURACY, averaged, depth_and_width, save_sweep, trend
from cumulantnet.studies.study import Context, Finding

_METHODS = ("samples", "classes")


def run(context: Context) -> list[Finding]:
    _draw_images(context)
    width, widths = context.size((100, (25, 50, 250)), (20, (10, 30)))
    sizes = [(depth, width) for depth in (1, 2, 3, 4)] + [(1, other) for other in widths]
    runs = images.image_sweep(context, _METHODS, sizes)
    save_sweep(context, "fig19", runs, ACCURACY)
    context.save_figure("fig19", depth_and_width(runs, ACCURACY, "method", width=width, depth=1))

    figure, axes = plots.panels(1, 2)
    findings, name = [], images.data_name(context)
    for ax, x, (key, value) in zip(axes, ("depth", "width"), (("width", width), ("depth", 1)), strict=True):
        means = []
        for method in _METHODS:
            chosen = runs.where(method=method, **{key: value})
            findings.append(trend(f"{name}, {key} {value}, accuracy (%) on {method}", "grows", chosen, x, ACCURACY))
            rows = sorted(chosen.summary(ACCURACY), key=lambda row: (row["depth"], row["width"]))
            places, seeds = [row[x] for row in rows], rows[0]["seeds"]
            spread = np.array([row["sd"] for row in rows])
            ax.errorbar(places, spread, spread / np.sqrt(2 * max(seeds - 1, 1)), marker="o", capsize=3, label=method)
            means.append(np.array([row["mean"] for row in rows]))
        ax.set(xlabel=x, ylabel="standard deviation (points)", title=f"{key} {value}", xticks=places)
        ax.legend(fontsize="small")
        gaps = ", ".join(f"{gap:.1f}" for gap in means[0] - means[1])
        findings.append(Finding(f"The gap (points) over the same {x}s", "4 to 5", gaps, seeds))
    context.save_figure("fig20", figure)
    largest = max(row["sd"] for row in runs.summary(ACCURACY))
    best = images.image_sweep(context, ["samples"], [(4, widths[-1])])
    return [
        *findings,
        Finding("Largest standard deviation (points)", "below 0.5", f"{largest:.2f}", seeds),
        averaged(f"{name}, depth 4, width {widths[-1]}, on samples: accuracy (%)", "97.0", best),
    ]


def _draw_images(context: Context) -> None:
    samples, labels = images.training_set(context)
    stats = cn.estimate(samples, labels)
    classes, first = np.unique(labels, return_index=True)
    drawn, groups = cn.sample(stats, 50 * len(classes))
    shown = min(3, len(classes) - 1)
    rows = {
        "examples": samples[first],
        "class means": stats.cumulants.mean.numpy(),
        f"Gaussian {shown}": drawn[groups == shown][: len(classes)].numpy(),
        f"real {shown}": samples[labels == shown][: len(classes)],
    }
    context.save_figure("fig16-18", images.gallery(rows))
