"""Chapter 3: the Gaussian description of networks that were trained on samples of XOR."""

import itertools

from torch import nn

import cumulantnet as cn
from cumulantnet import plots, tasks
from cumulantnet.studies import synthetic
from cumulantnet.studies.reporting import ACCURACY, KL, save_sweep, trend
from cumulantnet.studies.study import Context, Finding

# (depth, width): accuracy and relative KL
_EXAMPLES = {(1, 10): "91.3, 1.3", (4, 10): "91.6, 4.7", (4, 100): "91.1, 3.6"}


def run(context: Context) -> list[Finding]:
    findings = [Finding("Best accuracy (%)", "92.9", f"{100 * tasks.xor().best_accuracy:.3f}")]
    figure, axes = plots.panels(2, 2)
    synthetic.draw_regions(axes[0], None, "xor", "input")
    for ax, ((depth, width), published) in zip(axes[1:], _EXAMPLES.items(), strict=True):
        model, _ = synthetic.example("xor", "samples", depth, width)
        size, scores = f"depth {depth}, width {width}", synthetic.scores(model, "xor")
        synthetic.draw_outputs(ax, model, "xor", tasks.xor().components, size)
        ours = f"{scores[ACCURACY]:.1f}, {scores[KL]:.1f}"
        findings.append(Finding(f"Accuracy, relative KL (%), {size}", published, ours, 1))
        if depth == 1:
            _draw_components(context, model)
    context.save_figure("fig05-07", figure)

    sizes = list(itertools.product((1, 2, 3, 4), context.size((10, 20, 50, 100), (10, 20))))
    runs = context.sweep(synthetic.trained_run, synthetic.grid("xor", ["samples"], sizes), context.seeds(100))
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
