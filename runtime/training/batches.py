"""Batches of samples or of draws, and a model's loss on one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import as_operand
from cumulantnet.runtime.frontend.network import sample_shape
from cumulantnet.runtime.statistics.draws import Draws
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY, require_probabilities, sample_losses
from cumulantnet.runtime.statistics.statistics import Statistics


class Batch(NamedTuple):
    samples: Tensor
    targets: Tensor  # (count, outputs); or, for cross-entropy, the (count,) indices of classes

    def loss(self, model: nn.Module, objective: str) -> Tensor:
        try:
            outputs = model(self.samples).reshape(len(self.samples), -1)
        except (RuntimeError, ValueError) as error:
            shape = tuple(self.samples.shape[1:])
            raise CumulantNetError(f"the model cannot take samples of shape {shape}: {error}") from error
        targets = self.targets
        if targets.ndim == 1:
            try:
                targets = nn.functional.one_hot(targets, max(outputs.shape[1], 2)).to(outputs)
            except RuntimeError:
                found = f"{outputs.shape[1]} outputs, but the targets name the class {int(targets.max())}"
                raise CumulantNetError(f"the model has {found}, counted from 0") from None
        return sample_losses(outputs, targets, objective).sum() / len(outputs)


def checked_batch(samples: Tensor | ArrayLike, targets: Tensor | ArrayLike, like: Tensor, objective: str) -> Batch:
    x, t = finite_tensor(samples, "samples").detach().to(like), finite_tensor(targets, "targets").detach()
    if x.ndim < 2 or t.ndim not in (1, 2) or len(x) != len(t) or not x.numel():
        shapes = f"{tuple(x.shape)} and {tuple(t.shape)}"
        raise CumulantNetError(f"expected samples (count, ...) and targets (count, outputs), not {shapes}")
    if objective == CROSS_ENTROPY:
        if t.ndim == 1 and torch.equal(t, t.abs().round()):
            return Batch(x, t.to(like.device, torch.long))
        require_probabilities(t.reshape(len(t), -1))
    return Batch(x, t.reshape(len(t), -1).to(like))


class Batches:
    """Shuffled epochs, one after another, so that every batch is full."""

    def __init__(self, samples: Tensor, targets: Tensor, size: int, seed: int) -> None:
        self.samples, self.targets, self.size = samples, targets, min(size, len(samples))
        self._random, self._waiting = np.random.default_rng(seed), np.empty(0, np.int64)

    def rows(self, steps: int) -> NDArray[np.int64]:
        count = steps * self.size
        epochs = -(-max(count - len(self._waiting), 0) // len(self.samples))
        if epochs:
            self._waiting = np.concatenate(
                [self._waiting, *(self._random.permutation(len(self.samples)) for _ in range(epochs))]
            )
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken.reshape(steps, self.size)

    def __call__(self, steps: int) -> Iterator[Batch]:
        chosen = torch.from_numpy(self.rows(steps)).to(self.samples.device)
        return (Batch(self.samples[rows], self.targets[rows]) for rows in chosen)


class DrawnBatches:
    """Fresh rows from the groups' means and covariances, in the shape that the model takes."""

    def __init__(
        self,
        model: nn.Module,
        stats: Statistics,
        input_shape: Sequence[int] | None,
        size: int,
        seed: int,
        spread: float = 1.0,
    ) -> None:
        like = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
        require_memory(32 * size * (stats._whole.width + stats._outputs), f"a batch of {size:,}", "Lower batch_size.")
        self._stats, self._size = stats, size
        self._shape = sample_shape(model, stats.cumulants.width, input_shape)
        self._draws = Draws(stats._whole, stats.weights, like, seed, spread)
        self._classes, own = stats._class_index.to(like.device), stats._own_targets
        self._targets = None if own is None else as_operand(own.detach(), like)

    def __call__(self, steps: int) -> Iterator[Batch]:
        inputs = self._stats.cumulants.width
        for _ in range(steps):
            rows, groups = self._draws.take(self._size)
            if self._stats.joint:
                targets = rows[:, inputs:]
            elif self._targets is None:
                targets = self._stats._coded(self._classes[groups], rows.dtype)
            else:
                targets = self._targets[groups]
            # A copy, since a first layer may work in place.
            yield Batch(rows[:, :inputs].reshape(-1, *self._shape).clone(), targets)
