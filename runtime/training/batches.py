"""Batches of samples or of draws, and a model's loss on one."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import as_operand
from cumulantnet.runtime.base.names import column_names, matched
from cumulantnet.runtime.networks.invertible import require_flow
from cumulantnet.runtime.statistics.objectives import (
    CROSS_ENTROPY,
    LIKELIHOOD,
    in_own_terms,
    names_of,
    require_probabilities,
    sample_losses,
)
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.draws import Draws, Flags


class Batch(NamedTuple):
    samples: Tensor
    targets: Tensor  # (count, outputs); or, for cross-entropy, the (count,) indices of classes

    @property
    def has_classes(self) -> bool:
        return self.targets.ndim == 1 or bool(((self.targets == 0) | (self.targets == 1)).all())

    def to(self, like: Tensor) -> "Batch":
        return Batch(self.samples.to(like), self.targets.to(like.device if self.targets.ndim == 1 else like))

    def loss(self, model: nn.Module, objective: str) -> Tensor:
        outputs, targets = outputs_of(model, self.samples), self.targets
        if targets.ndim == 1:
            try:
                targets = nn.functional.one_hot(targets, max(outputs.shape[1], 2)).to(outputs)
            except RuntimeError:
                found = f"{outputs.shape[1]} outputs, but the targets name the class {int(targets.max())}"
                raise CumulantNetError(f"the model has {found}, counted from 0") from None
        return in_own_terms(objective, model, sample_losses(outputs, targets, objective).sum() / len(outputs))


def outputs_of(model: nn.Module, samples: Tensor) -> Tensor:
    try:
        outputs: Tensor = model(samples)
        return outputs.reshape(len(samples), -1)
    except (RuntimeError, ValueError) as error:
        raise CumulantNetError(f"the model cannot take samples of shape {tuple(samples.shape[1:])}: {error}") from error


def first_parameter(model: nn.Module) -> Tensor:
    return next(parameter for parameter in model.parameters() if parameter.is_floating_point())


def checked_batch(
    samples: Tensor | ArrayLike, targets: Tensor | ArrayLike | None, model: nn.Module, objective: str
) -> Batch:
    """In the data's own precision. The columns of data frames are put in the model's order."""
    if (targets is None) != (objective == LIKELIHOOD):
        raise CumulantNetError(f'the objective "{LIKELIHOOD}", which is for flows, takes no targets; the others do')
    x = finite_tensor(samples, "samples").detach()
    if targets is None:
        if x.ndim != 2 or not len(x):
            raise CumulantNetError(f"expected rows (count, width), not a tensor of {tuple(x.shape)}")
        require_flow(model, x.shape[1])
        return Batch(x[:, matched(names_of(model)[0], column_names(samples)) or slice(None)], torch.zeros_like(x))
    t = finite_tensor(targets, "targets").detach()
    if x.ndim < 2 or t.ndim not in (1, 2) or len(x) != len(t) or not x.numel():
        shapes = f"{tuple(x.shape)} and {tuple(t.shape)}"
        raise CumulantNetError(f"expected samples (count, ...) and targets (count, outputs), not {shapes}")
    input_names, _, target_names = names_of(model)
    x = x[:, matched(input_names, column_names(samples)) or slice(None)]
    if objective == CROSS_ENTROPY:
        if t.ndim == 1 and torch.equal(t, t.abs().round()):
            return Batch(x, t.long())
        require_probabilities(t.reshape(len(t), -1))
    return Batch(x, t.reshape(len(t), -1)[:, matched(target_names, column_names(targets), "target") or slice(None)])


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
    """Fresh rows of this `shape` from the groups' means and covariances. `relabel(rows, targets)` gives new targets."""

    relabel: Callable[[Tensor, Tensor], Tensor] | None = None

    def __init__(
        self,
        stats: Statistics,
        shape: Sequence[int],
        like: Tensor,
        size: int,
        seed: int,
        spread: float = 1.0,
        flags: Flags | None = None,
    ) -> None:
        require_memory(32 * size * (stats.whole.width + stats.outputs), f"a batch of {size:,}", "Lower batch_size.")
        self._stats, self._shape, self._size = stats, shape, size
        self._draws = Draws(stats.whole, stats.weights, like, seed, spread, flags)
        self._classes, own = stats.class_index.to(like.device), stats.own_targets
        self._targets = None if own is None else as_operand(own.detach(), like)

    def __call__(self, steps: int) -> Iterator[Batch]:
        inputs = self._stats.cumulants.width
        for _ in range(steps):
            rows, groups = self._draws.take(self._size)
            if self._stats.joint:
                targets = rows[:, inputs:]
            elif self._targets is None:
                targets = self._stats.coded(self._classes[groups], rows.dtype)
            else:
                targets = self._targets[groups]
            # A copy, since a first layer may work in place.
            samples = rows[:, :inputs].reshape(-1, *self._shape).clone()
            yield Batch(samples, self.relabel(rows, targets) if self.relabel else targets)
