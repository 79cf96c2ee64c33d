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
from cumulantnet.runtime.training.methods import DIAGRAMS, is_exact

LEAST_CHECKED_STEPS = 20  # fewer exploit nothing, and would be slowed by the check
_LAST_STEPS = 3
_ROWS_AT_ONCE, _THOROUGH_BATCHES, MOST_CHECKED_SAMPLES = 512, 16, 16384
_QUICK_OPERATIONS = 1e9  # a training that is shorter gets one batch of draws, so that its check stays a small part
# A warning needs this many times the predicted loss, and this share of a constant network's loss on top of it.
_FACTOR, _SHARE = 2.0, 0.05
_FACTOR_FOR_A_STAND_IN = 3.0  # Gaussians reach where the data does not, and a network may be wrong there


def samples_to_check(check: Any, like: Tensor, objective: str) -> Batch | None:
    if isinstance(check, bool):
        return None
    if not (isinstance(check, tuple | list) and len(check) == 2):
        raise CumulantNetError(f"check must be True, False or a pair (samples, targets), not {check!r:.60}")
    return checked_batch(check[0], check[1], like, objective)


def check_against_draws(
    model: nn.Module,
    stats: Statistics,
    run: Evaluation[LossSlots],
    objective: str,
    losses: NDArray[np.float64],
    input_shape: Sequence[int] | None,
) -> None:
    """Higher cumulants cannot be drawn from, so both sides then take the means and covariances alone."""
    order, vertices = stats.cumulants.order, [block.vertex for block in run.lowered.schedule.blocks]
    if order == 1 or isinstance(run.rule, Exact) or (run.rule.order > 1 and is_exact(vertices, objective)):
        return
    predicted, source, factor = final_loss(losses), "the statistics", _FACTOR
    if order > 2:
        stats, source, factor = stats.truncated(2), "the means and covariances", _FACTOR_FOR_A_STAND_IN
        demand = loss_objective(objective, stats, checked=False)
        with torch.no_grad():
            predicted = float(loss_of(Evaluation(model, stats, demand, run.rule, "torch", input_shape)).value)
    is_quick = len(losses) * run.plan.operations < _QUICK_OPERATIONS
    measured = drawn_loss(model, stats, objective, input_shape, 1 if is_quick else _THOROUGH_BATCHES)
    if _is_far_above(measured, factor, predicted, stats, objective):
        _warn(f"{source} predict a loss of {predicted:.3g}, but draws from them give {measured:.3g}", DIAGRAMS)


def check_against_samples(
    model: nn.Module, stats: Statistics, objective: str, predicted: float, samples: Batch, method: str
) -> None:
    rows = torch.from_numpy(np.random.default_rng(0).permutation(len(samples.samples))[:MOST_CHECKED_SAMPLES])
    parts = (Batch(samples.samples[part], samples.targets[part]) for part in rows.split(_ROWS_AT_ONCE))
    measured = _mean_loss(model, parts, objective)
    if _is_far_above(measured, _FACTOR, predicted, stats, objective):
        _warn(f"the statistics predict a loss of {predicted:.3g}, but the samples give {measured:.3g}", method)


def final_loss(losses: NDArray[np.float64]) -> float:
    """The last step came after the last loss, and large steps make it swing."""
    return float(losses[-_LAST_STEPS:].max())


def drawn_loss(
    model: nn.Module,
    stats: Statistics,
    objective: str,
    input_shape: Sequence[int] | None = None,
    batches: int = _THOROUGH_BATCHES,
) -> float:
    """On fresh draws from the groups' means and covariances."""
    return _mean_loss(model, DrawnBatches(model, stats, input_shape, _ROWS_AT_ONCE, seed=0)(batches), objective)


def _warn(finding: str, method: str) -> None:
    if method == DIAGRAMS:
        cause, advice = "the closure", 'Try method="draws" (--method draws), more components or fewer layers'
    else:
        cause, advice = "what the statistics leave out", "Try more components, a higher rank or a bounded activation"
    warnings.warn(f"training has exploited {cause}: {finding}. {advice}", CumulantNetWarning, stacklevel=6)


def _is_far_above(measured: float, factor: float, predicted: float, stats: Statistics, objective: str) -> bool:
    """Written so that NaN counts."""
    return not (measured <= factor * predicted or measured <= predicted + _SHARE * _constant_loss(stats, objective))


def _mean_loss(model: nn.Module, batches: Iterable[Batch], objective: str) -> float:
    total, count = 0.0, 0
    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # a model's own noise leaves the global generator alone
        for batch in batches:
            total, count = total + float(batch.loss(model, objective)) * len(batch.samples), count + len(batch.samples)
    return total / count


@torch.no_grad()
def _constant_loss(stats: Statistics, objective: str) -> float:
    weights, targets = stats.weights.cpu().double(), stats.targets.cpu().double()
    mean = weights @ targets
    if objective == CROSS_ENTROPY:
        return float(torch.special.entr(torch.cat([mean, (1 - mean.sum()).clamp(min=0)[None]])).sum())
    return float(weights @ (targets - mean).square().sum(1)) + (target_variance(stats) if stats.joint else 0)
