"""Section 9.1: higher input cumulants enter the first layer, and the later layers are Gaussian."""

from typing import Any

import numpy as np

import cumulantnet as cn
from cumulantnet.studies import synthetic
from cumulantnet.studies.reporting import ACCURACY, save_sweep, trend
from cumulantnet.studies.study import Context, Finding
from cumulantnet.studies.thesis.hills import accuracy_sweep

_LOWEST = "lowest loss"


def skewed_run(seed: int, order: int) -> dict[str, Any]:
    """Hills so lopsided that skewness^2 > 2: no distribution has these cumulants and a fourth of zero."""
    means = np.array([[-2.7, 0], [0.3, 0], [2.7, 0], [-0.3, 0]])
    covariances = np.tile(0.05 * np.eye(2), (4, 1, 1))
    labels = np.array([0, 0, 1, 1])
    mixture = cn.Statistics(cn.Cumulants(means, covariances), [0.05, 0.45] * 2, labels[:, None] * 1.0, labels)
    history = cn.fit(synthetic.network(seed, 2, 10), mixture.by_class(order), truncation=2, allow_invalid=True)
    return {_LOWEST: history.loss.min()}


def run(context: Context) -> list[Finding]:
    runs = accuracy_sweep(context, "fig30", ["classes", "samples", "order 3", "order 4"])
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
