"""Median accuracies and divergences, against values that were reproduced without diagrams or this package."""

import numpy as np
from numpy.typing import NDArray

from cumulantnet.studies import synthetic, untrained
from cumulantnet.studies.study import ACCURACY, KL, KL_BY_CLASSES, Context, Finding, grid, save_sweep

_METHODS = ("samples", "classes", "components", "order 3", "order 4", "Eq. 97", "exact")
# Test accuracy in percent at width 10: medians of 20 seeds.
_REFERENCE = {
    ("xor", 1): ("92.5", "92.8", "92.8"),
    ("xor", 4): ("91.3", "85 (sd 6.7)", "91.6"),
    ("hills", 1): ("chance",) * 7,
    ("hills", 2): ("91.5", "chance", "91.2", "95.9", "95.9", "loss < 0", "91.1"),
    ("hills", 4): ("97.7", "chance", "97.7", "80 (sd 14)", "89 (sd 14)", "loss < 0", "97.9"),
}
_UNTRAINED_KL = {(1, 10): "0.4", (4, 10): "1.8", (4, 100): "1.7"}


def run(context: Context) -> list[Finding]:
    seeds = context.seeds(20)
    cells = [
        ({"task": task, "method": method, "depth": depth, "width": 10}, reference)
        for (task, depth), row in _REFERENCE.items()
        for method, reference in zip(_METHODS, row, strict=False)
    ]
    runs = context.sweep(synthetic.trained_run, [setting for setting, _ in cells], seeds)
    save_sweep(context, "accuracy", runs, ACCURACY)
    findings = []
    for setting, reference in cells:
        cell = runs.where(**setting)
        ours = _median(cell.values(ACCURACY))
        if negative := sum("negative" in run.diverged for run in cell.runs):
            ours += f", loss < 0 in {negative}"
        if overflowed := cell.diverged - negative:
            ours += f", overflow in {overflowed}"
        findings.append(
            Finding("Accuracy (%): {task}, depth {depth}, {method}".format(**setting), reference, ours, seeds)
        )

    for name, method, reference in ((KL, "components", "1.4"), (KL_BY_CLASSES, "classes", "3.6")):
        values = runs.where(task="xor", depth=1, method=method).values(name)
        findings.append(Finding(f"Relative KL (%): xor, depth 1, by {method}", reference, _median(values), seeds))
    seeds = context.seeds(1000, 20)
    runs = context.sweep(untrained.untrained_run, grid(_UNTRAINED_KL, description=["Gaussian"]), seeds)
    for (depth, width), reference in _UNTRAINED_KL.items():
        ours = _median(runs.where(depth=depth, width=width).values(KL))
        findings.append(Finding(f"Relative KL (%): untrained, depth {depth}, width {width}", reference, ours, seeds))
    return findings


def _median(values: NDArray[np.float64]) -> str:
    """With its standard error, by the bootstrap."""
    resampled = np.random.default_rng(0).choice(values, (1000, len(values)))
    return f"{np.nanmedian(values):.2f} ± {np.nanmedian(resampled, axis=1).std():.2f}"
