"""How far to trust what Gaussians say about a table, beyond a linear model.

The best linear model is nearly the same for the rows as for their statistics. A network also learns the shapes of
the Gaussians, which skewed or discrete columns do not have. So the label of each draw is moved toward the linear
model's chances, by a share: the shrinkage.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cumulantnet._base.progress import progress
from cumulantnet.runtime.networks.models import mlp
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY, as_logits, sample_losses
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.batches import Batch, DrawnBatches
from cumulantnet.runtime.training.descent import Descent
from cumulantnet.runtime.training.draws import flags_of
from cumulantnet.runtime.training.scaling import Spread, choose_scaling
from cumulantnet.runtime.training.trainers import on_batches

SHARES = (0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1)
PILOT_STEPS = 500
_LINEAR_ROWS, _LINEAR_ENTRIES, _SCORED_ROWS = 2**15, 2**24, 2**13
_LEAST_HELD_OUT, _MOST_HELD_OUT = 50, 5000


def linear_chances(stats: Statistics, seed: int) -> Callable[[Tensor], Tensor]:
    """Logistic regression on draws, as a function from (count, width) rows to targets in the statistics' coding.

    A standard normal prior on the weights of standardised columns counts as it would against the real rows.
    """
    width, spread = stats.cumulants.width, Spread.of(stats)
    centre, unit = spread.mean.float(), torch.where(spread.std > 0, spread.std, torch.inf).float()
    rows, targets = next(_draws(stats, min(_LINEAR_ROWS, _LINEAR_ENTRIES // width), seed)(1))
    rows = (rows - centre) / unit
    weight, bias = torch.zeros(width, stats.outputs, requires_grad=True), torch.zeros(stats.outputs, requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=100, tolerance_change=1e-6, line_search_fn="strong_wolfe")

    def closure() -> Any:
        optimiser.zero_grad()
        prior = weight.square().sum() / (2 * (stats.count or len(rows)))
        (value := sample_losses(rows @ weight + bias, targets, CROSS_ENTROPY).mean() + prior).backward()
        return value

    optimiser.step(closure)

    @torch.no_grad()
    def chances(samples: Tensor) -> Tensor:
        logits = ((samples - centre.to(samples)) / unit.to(samples)) @ weight.to(samples) + bias.to(samples)
        return as_logits(logits).softmax(1)[:, -stats.outputs :]

    return chances


def shrinkage_from_statistics(stats: Statistics, linear: Callable[[Tensor], Tensor], steps: int, seed: int) -> float:
    """Without rows, only a gain over the linear model that is far beyond the usual false ones is believed."""
    losses = _losses(stats, linear, next(_draws(stats, _SCORED_ROWS, seed + 1)(1)), steps, seed) / _SCORED_ROWS
    gain = math.log((losses[-1] + 0.01) / (losses[0] + 0.01))
    # Wrong shapes give a false gain at any number of rows, and noise in the covariances adds to it.
    dimensions = stats.subspace.rank if stats.subspace else stats.cumulants.width
    false_gain = 0.25 + 1.5 * dimensions / math.sqrt(stats.count or math.inf)
    return round(min(max(0.75 - 2 * (gain - false_gain), 0), 0.8), 2)


def held_out_losses(
    describe: Callable[[NDArray[np.bool_]], Statistics],
    samples: NDArray[Any],
    classes: NDArray[np.intp],
    steps: int,
    seed: int,
) -> NDArray[np.float64] | None:
    """For each of `SHARES`, the summed cross-entropy of a fifth of the rows. None if those are too few to tell.

    `describe(chosen)` gives the statistics of the other rows, and `classes` each row's index among their classes.
    """
    shuffled = np.random.default_rng(seed).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    places = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    held = by_class[places % (every := max(5, len(classes) // _MOST_HELD_OUT)) == every - 1]
    if len(held) < _LEAST_HELD_OUT:
        return None
    stats = describe(~np.isin(np.arange(len(classes)), held))
    scaling = choose_scaling(Spread.of(stats), None, flags_of(stats, samples))
    stats, rows = scaling.statistics(stats), torch.from_numpy(np.array(samples[held], np.float64))
    batch = scaling.batch(Batch(rows, stats.coded(torch.from_numpy(classes[held]))))
    return _losses(stats, linear_chances(stats, seed), Batch(*(each.float() for each in batch)), steps, seed)


def best_shrinkage(losses: NDArray[np.float64]) -> float:
    return SHARES[int(losses.argmin())]


def _losses(
    stats: Statistics, linear: Callable[[Tensor], Tensor], batch: Batch, steps: int, seed: int
) -> NDArray[np.float64]:
    """Of the mixtures of a small pilot network's chances and the linear model's."""
    pilot = mlp([stats.cumulants.width, 64, 64, stats.outputs], nn.ReLU(), seed % 2**64, bias_std=0).float()
    descent = Descent(min(steps, PILOT_STEPS), 1e-2, 0.01, "one_cycle", None)
    with progress("Choosing the shrinkage"):
        trainer = on_batches(pilot, CROSS_ENTROPY, list(pilot.parameters()), descent, _draws(stats, 128, seed))
        trainer.advance(descent.steps, is_last=False)

    def of_the_truth(chances: Tensor) -> Tensor:
        right = (chances * batch.targets).sum(1)
        return (right + ((1 - chances) * (1 - batch.targets))[:, 0] if stats.outputs == 1 else right).double()

    with torch.no_grad():
        curved = of_the_truth(as_logits(pilot(batch.samples)).softmax(1)[:, -stats.outputs :])
    straight = of_the_truth(linear(batch.samples))
    return np.array([-curved.lerp(straight, share).nan_to_num(0).clamp(min=1e-12).log().sum() for share in SHARES])


def _draws(stats: Statistics, size: int, seed: int) -> DrawnBatches:
    like = torch.zeros((), dtype=torch.float32, device="cpu")
    return DrawnBatches(stats, (stats.cumulants.width,), like, size, seed, flags=flags_of(stats))
