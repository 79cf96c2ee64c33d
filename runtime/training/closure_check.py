"""Training finds the errors of any closure. This sets the loss that it reached beside a measured one."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.propagation.cross_entropy import loss_objective
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.objectives import LossSlots
from cumulantnet.runtime.propagation.outcomes import loss_of
from cumulantnet.runtime.propagation.regression import target_variance
from cumulantnet.runtime.propagation.truncation import Exact
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.batches import Batch, DrawnBatches, checked_batch
from cumulantnet.runtime.training.methods import is_exact

_LEAST_CHECKED_STEPS = 20  # fewer exploit nothing, and would be slowed by the check
_DRAWS_AT_ONCE, _SAMPLES_AT_ONCE, _MOST_SAMPLES = 1024, 2048, 16384
_CONFIRMING_BATCHES = 8
# A warning needs this many times the predicted loss, and this share of a constant network's loss on top of it.
_FACTOR, _SHARE = 2.0, 0.05


def samples_to_check(check: Any, like: Tensor, objective: str) -> Batch | None:
    if isinstance(check, bool):
        return None
    if not (isinstance(check, tuple | list) and len(check) == 2):
        raise CumulantNetError(f"check must be True, False or a pair (samples, targets), not {check!r:.60}")
    return checked_batch(check[0], check[1], like, objective)


@torch.no_grad()
def check_closure(
    model: nn.Module,
    stats: Statistics,
    run: Evaluation[LossSlots],
    objective: str,
    losses: NDArray[np.float64],
    samples: Batch | None,
    input_shape: Sequence[int] | None,
) -> None:
    """Higher cumulants cannot be drawn from. Without samples, both sides then take means and covariances alone."""
    if len(losses) < _LEAST_CHECKED_STEPS:
        return
    predicted, order = float(losses[-1]), stats.cumulants.order
    if samples:
        measured, source, witness = _sampled_loss(model, samples, objective), "the statistics", "the samples"
    else:
        vertices = [block.vertex for block in run.lowered.schedule.blocks]
        if order == 1 or isinstance(run.rule, Exact) or (run.rule.order > 1 and is_exact(vertices, objective)):
            return
        source, witness = "the statistics" if order == 2 else "the means and covariances", "draws from them"
        if order > 2:
            stats = stats.truncated(2)
            demand = loss_objective(objective, stats, checked=False)
            run = Evaluation(model, stats, demand, run.rule, "torch", input_shape)
            predicted = float(loss_of(run).value)
        measured = drawn_loss(model, stats, objective, input_shape)
    if not _is_far_above(measured, predicted, stats, objective):
        return
    run.refresh()  # the last step came after the last loss
    predicted = float(loss_of(run).value)
    measured = measured if samples else drawn_loss(model, stats, objective, input_shape, _CONFIRMING_BATCHES)
    if _is_far_above(measured, predicted, stats, objective):
        warnings.warn(
            f"training has exploited the closure: {source} predict a loss of {predicted:.3g}, but {witness} give "
            f'{measured:.3g}. Train with method="draws" (--method draws), more components or fewer layers',
            CumulantNetWarning,
            stacklevel=6,
        )


def drawn_loss(
    model: nn.Module, stats: Statistics, objective: str, input_shape: Sequence[int] | None = None, batches: int = 1
) -> float:
    """On fresh draws from the groups' means and covariances."""
    return _mean_loss(model, DrawnBatches(model, stats, input_shape, _DRAWS_AT_ONCE, seed=0)(batches), objective)


def _sampled_loss(model: nn.Module, samples: Batch, objective: str) -> float:
    rows = torch.from_numpy(np.random.default_rng(0).permutation(len(samples.samples))[:_MOST_SAMPLES])
    parts = (Batch(samples.samples[part], samples.targets[part]) for part in rows.split(_SAMPLES_AT_ONCE))
    return _mean_loss(model, parts, objective)


def _is_far_above(measured: float, predicted: float, stats: Statistics, objective: str) -> bool:
    """Written so that NaN counts."""
    return not (
        measured <= _FACTOR * predicted or measured <= predicted + _SHARE * _loss_of_a_constant(stats, objective)
    )


def _mean_loss(model: nn.Module, batches: Iterable[Batch], objective: str) -> float:
    total, count = 0.0, 0
    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # a model's own noise leaves the global generator alone
        for batch in batches:
            total, count = total + float(batch.loss(model, objective)) * len(batch.samples), count + len(batch.samples)
    return total / count


def _loss_of_a_constant(stats: Statistics, objective: str) -> float:
    weights, targets = stats.weights.cpu().double(), stats.targets.cpu().double()
    mean = weights @ targets
    if objective == CROSS_ENTROPY:
        return float(torch.special.entr(torch.cat([mean, (1 - mean.sum()).clamp(min=0)[None]])).sum())
    return float(weights @ (targets - mean).square().sum(1)) + (target_variance(stats) if stats.joint else 0)
