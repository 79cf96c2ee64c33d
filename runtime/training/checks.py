"""The check at the end of training, which sets the loss that was reached beside a measured one and a constant's."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.objectives import loss_objective
from cumulantnet.runtime.propagation.outcomes import loss_of
from cumulantnet.runtime.propagation.regression import target_variance
from cumulantnet.runtime.propagation.truncation import Exact
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY, evaluating
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.batches import Batch, DrawnBatches, checked_batch, first_parameter
from cumulantnet.runtime.training.draws import Flags

LEAST_CHECKED_STEPS = 20  # fewer exploit nothing, and would be slowed by the check
MOST_CHECKED_SAMPLES = 16384
_ROWS_AT_ONCE, _THOROUGH_BATCHES = 512, 16
_QUICK_OPERATIONS = 1e9  # a training that is shorter gets one batch of draws, so that its check stays a small part
# A failure needs this many times the predicted loss, and this share of a constant's loss on top of it.
_FACTOR, _SHARE = 2.0, 0.05
_FACTOR_FOR_A_STAND_IN = 3.0  # Gaussians reach where the data does not, and a network may be wrong there
_WHOLE_TRAINING = 500  # steps; fewer may be one instalment of many
_CLOSURE = "the closure", 'Try method="draws" (--method draws), more components or fewer layers'
_DESCRIPTION = "what the statistics leave out", "Try more components, a higher rank or a bounded activation"


def samples_to_check(check: Any, model: nn.Module, objective: str) -> Batch | None:
    if isinstance(check, bool):
        return None
    if not (isinstance(check, tuple | list) and len(check) == 2):
        raise CumulantNetError(f"check must be True, False or a pair (samples, targets), not {check!r:.60}")
    samples, targets = checked_batch(check[0], check[1], model, objective)
    rows = torch.from_numpy(np.random.default_rng(0).permutation(len(samples))[:MOST_CHECKED_SAMPLES])
    return Batch(samples[rows], targets[rows])


def is_exact(run: Evaluation, stats: Statistics, objective: str) -> bool:
    """The cross-entropy takes the logits as Gaussian, which they are only without a vertex, or for points."""
    schedule, order = run.lowered.schedule, stats.cumulants.order
    return schedule.is_exact and (objective != CROSS_ENTROPY or order == 1 or (order == 2 and not schedule.blocks))


def check_diagrams(
    run: Evaluation, stats: Statistics, objective: str, losses: NDArray[np.float64], samples: Batch | None
) -> None:
    """Against samples or draws. Higher cumulants cannot be drawn from, so both sides then leave them out."""
    model, constant = run.model, constant_loss(stats, objective)
    predicted = float(losses[-3:].max())  # the last step came after the last loss, and large steps make it swing
    if is_exact(run, stats, objective) or isinstance(run.truncation, Exact):
        return (
            _check_description(predicted, mean_loss(model, in_parts(samples), objective), constant) if samples else None
        )
    if samples:
        measured = mean_loss(model, in_parts(samples), objective)
        return _compare("the statistics", predicted, "the samples", measured, constant, _CLOSURE)
    source, factor = "the statistics", _FACTOR
    if stats.cumulants.order > 2:
        stats, source, factor = stats.truncated(2), "the means and covariances", _FACTOR_FOR_A_STAND_IN
        demand = loss_objective(objective, stats, checked=False)
        with torch.no_grad():
            predicted = float(loss_of(Evaluation(model, stats, demand, run.truncation, "torch", run.shape)).value)
    batches = 1 if len(losses) * run.plan.operations < _QUICK_OPERATIONS else _THOROUGH_BATCHES
    measured = drawn_loss(model, stats, objective, run.shape, None, batches)
    return _compare(source, predicted, "draws from them", measured, constant, _CLOSURE, factor)


def check_draws(
    model: nn.Module, stats: Statistics, objective: str, shape: Sequence[int], flags: Flags | None, samples: Batch
) -> None:
    predicted = drawn_loss(model, stats, objective, shape, flags)
    _check_description(predicted, mean_loss(model, in_parts(samples), objective), constant_loss(stats, objective))


def _check_description(predicted: float, measured: float, constant: float) -> None:
    """The predicted loss is right for the statistics. They have misled if the samples keep under half of its gain."""
    if not measured <= (predicted + constant) / 2:
        _compare("the statistics", predicted, "the samples", measured, constant, _DESCRIPTION)


def check_progress(losses: NDArray[np.float64], constant: float, unit: float) -> None:
    """A model that ends far behind a constant has failed, if its loss has risen or it has had a whole training."""
    tenth = min(len(losses) // 10, 50)
    first, last, constant = unit * losses[0], unit * np.median(losses[-tenth:]), unit * constant
    if constant > 0 and last > 1.5 * constant and (len(losses) >= _WHOLE_TRAINING or last > 2 * first):
        raise AccuracyError(
            f"training ended at a loss of {last:.3g}, from {first:.3g}, and a constant has {constant:.3g}. Try another "
            "learning rate, more steps, or inputs and targets of order one"
        )


def _compare(
    source: str,
    predicted: float,
    witness: str,
    measured: float,
    constant: float,
    blame: tuple[str, str],
    factor: float = _FACTOR,
) -> None:
    if not (measured <= factor * predicted or measured <= predicted + _SHARE * constant):  # NaN fails
        finding = f"{source} predict a loss of {predicted:.3g}, but {witness} give {measured:.3g}"
        raise AccuracyError(f"training has exploited {blame[0]}: {finding}. {blame[1]}")


def drawn_loss(
    model: nn.Module,
    stats: Statistics,
    objective: str,
    shape: Sequence[int],
    flags: Flags | None,
    batches: int = _THOROUGH_BATCHES,
) -> float:
    draws = DrawnBatches(stats, shape, first_parameter(model), _ROWS_AT_ONCE, seed=0, flags=flags)
    return mean_loss(model, draws(batches), objective)


def mean_loss(model: nn.Module, batches: Iterable[Batch], objective: str) -> float:
    """The model's own noise leaves the global generator alone, and its running statistics stay as they are."""
    total, count, like = 0.0, 0, first_parameter(model)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), evaluating(model, nn.modules.batchnorm._BatchNorm):
        for batch in batches:
            total += float(batch.to(like).loss(model, objective)) * len(batch.samples)
            count += len(batch.samples)
    return total / count


def in_parts(samples: Batch) -> Iterable[Batch]:
    return map(Batch, *(each.split(_ROWS_AT_ONCE) for each in samples))


@torch.no_grad()
def constant_loss(stats: Statistics, objective: str) -> float:
    """The least that a model can reach without its input."""
    within = target_variance(stats) if stats.joint else 0
    return constant_loss_of(stats.targets, stats.weights, objective) + within


def constant_loss_of(targets: Tensor, weights: Tensor | None, objective: str) -> float:
    """`targets` is (count, outputs), or the indices of classes."""
    if targets.ndim == 1:
        return float(torch.special.entr(targets.bincount() / len(targets)).sum())
    targets = targets.cpu().double()
    weights = torch.full_like(targets[:, 0], 1 / len(targets)) if weights is None else weights.cpu().double()
    mean = weights @ targets
    if objective == CROSS_ENTROPY:
        return float(torch.special.entr(torch.cat([mean, (1 - mean.sum()).clamp(min=0)[None]])).sum())
    return float(weights @ (targets - mean).square().sum(1))
