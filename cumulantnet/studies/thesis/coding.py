"""Sections 5.1-5.3: XOR learnt from class covariances, and from component means."""

import itertools

from cumulantnet import plots, tasks
from cumulantnet.studies import synthetic
from cumulantnet.studies.reporting import ACCURACY, KL, KL_BY_CLASSES, averaged, save_sweep, trend
from cumulantnet.studies.study import Context, Finding

CODINGS = {"samples": "sample coding", "classes": "covariance coding", "components": "mean coding"}

# (method, depth): accuracy, then the relative KL by components and, where given, by classes
_EXAMPLES = {
    ("classes", 1): "92.6, 1.3, 3.4",
    ("classes", 4): "92.1, 10.7, 27.6",
    ("components", 1): "92.5, 1.3",
    ("components", 4): "92.0, 24,079",
}


def run(context: Context) -> list[Finding]:
    figure, axes = plots.panels(1, 3, size=(3.4, 3.3))
    for ax, (method, name) in zip(axes, CODINGS.items(), strict=True):
        synthetic.draw_regions(ax, synthetic.example("xor", method, 1)[0], "xor", name)
    context.save_figure("fig14", figure)

    sizes = list(itertools.product((1, 4), context.size((10, 20, 40, 80), (10, 20))))
    settings = synthetic.grid("xor", list(CODINGS), sizes)
    runs = context.sweep(synthetic.trained_run, settings, context.seeds(100))
    save_sweep(context, "fig11-13", runs, ACCURACY, KL, KL_BY_CLASSES)
    figure, axes = plots.panels(2, 2)
    for ax, (depth, name) in zip(axes, itertools.product((1, 4), (ACCURACY, KL)), strict=True):
        plots.sweep(runs.where(depth=depth), "width", name, by="method", ax=ax).set_title(f"depth {depth}")
        if name == ACCURACY:
            synthetic.draw_limit(ax, "xor")
    context.save_figure("fig11-13", figure)

    settings = synthetic.grid("xor", ["estimated classes"], [(1, 10)])
    estimated = context.sweep(synthetic.trained_run, settings, context.seeds(100))
    classes, components = runs.where(method="classes"), runs.where(method="components")
    return [
        *_examples(context),
        averaged("Covariance coding, depth 1: accuracy (%)", "close to 92.9", classes.where(depth=1, width=10)),
        averaged("The same from estimated covariances", "very similar", estimated),
        averaged("Covariance coding, depth 4: accuracy (%)", "84.8 (sd 6.7)", classes.where(depth=4, width=10)),
        trend("Covariance coding, depth 4, accuracy (%)", "recovers", classes.where(depth=4), "width", ACCURACY),
        averaged("Mean coding, depth 1: accuracy (%)", "close to 92.9", components.where(depth=1, width=10)),
        averaged("Mean coding, depth 4: accuracy (%)", "as on samples", components.where(depth=4, width=10)),
    ]


def _examples(context: Context) -> list[Finding]:
    figure, axes = plots.panels(3, 2)
    free_axes, findings = iter(axes), []
    for (method, depth), published in _EXAMPLES.items():
        model, _ = synthetic.example("xor", method, depth)
        scores, title = synthetic.scores(model, "xor"), f"{CODINGS[method]}, depth {depth}"
        quantity, ours = "accuracy, relative KL by components", f"{scores[ACCURACY]:.1f}, {scores[KL]:.1f}"
        if method == "classes":
            synthetic.draw_outputs(next(free_axes), model, "xor", tasks.xor().classes(), f"{title}, by classes")
            quantity, ours = f"{quantity}, by classes", f"{ours}, {scores[KL_BY_CLASSES]:.1f}"
        synthetic.draw_outputs(next(free_axes), model, "xor", tasks.xor().components, f"{title}, by components")
        findings.append(Finding(f"{title.capitalize()}: {quantity} (%)", published, ours, 1))
    context.save_figure("fig09-10-12", figure)
    return findings
