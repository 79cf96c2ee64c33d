"""The thesis's classification tasks, and a small embedded set of digits."""

import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr
from torch import Tensor, nn

from cumulantnet._base.files import checked_path
from cumulantnet.runtime.analysis.scores import score
from cumulantnet.runtime.io import mnist as _mnist
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.sampling import sample
from cumulantnet.runtime.statistics.statistics import Statistics

__all__ = ["DataTask", "MixtureTask", "accuracy", "digits", "hills", "mnist", "xor"]

_VARIANCE = 0.05


@dataclass(frozen=True)
class MixtureTask:
    """Two classes, 0 and 1, that are mixtures of Gaussians. No classifier beats `best_accuracy`."""

    components: Statistics
    best_accuracy: float

    def classes(self, order: int = 2) -> Statistics:
        """The exact cumulants of each class, up to `order`."""
        return self.components.by_class(order)

    def sample(self, count: int, seed: int = 0) -> _mnist.Labelled:
        """Samples (count, 2) and their labels (count,)."""
        samples, groups = sample(self.components, count, seed=seed)
        return samples.numpy(), self.components.labels[groups.numpy()]


@dataclass(frozen=True)
class DataTask:
    """`train` and `test` are each samples (count, pixels) in [0, 1] and their labels (count,)."""

    train: _mnist.Labelled
    test: _mnist.Labelled


def xor() -> MixtureTask:
    """One Gaussian a quadrant, with opposite quadrants in one class (Eqs. 35-37)."""
    means = [[-0.4, 0.4], [0.4, -0.4], [0.4, 0.4], [-0.4, -0.4]]
    return _mixture_task(np.array(means), np.full(4, 1 / 4))


def hills() -> MixtureTask:
    """Four alternating hills in a row, whose classes share their mean and covariance (Eqs. 81-83)."""
    means = [[-1.5, 0.0], [0.5, 0.0], [-0.5, 0.0], [1.5, 0.0]]
    return _mixture_task(np.array(means), np.array([1, 3, 3, 1]) / 8)


def digits() -> DataTask:
    """Alpaydin and Kaynak's 1,797 digits of 8 x 8 pixels, from scikit-learn. Every fifth is held out."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    samples, labels = pixels / 16, labels.astype(np.int64)
    held_out = np.arange(len(labels)) % 5 == 4
    return DataTask((samples[~held_out], labels[~held_out]), (samples[held_out], labels[held_out]))


def mnist(data_dir: str | os.PathLike[str] | None = None) -> DataTask:
    """MNIST by LeCun, Cortes and Burges, or any set in its layout. With no folder it is downloaded."""
    folder = _mnist.downloaded_folder() if data_dir is None else Path(checked_path(data_dir, "a folder"))
    return DataTask(*_mnist.read_parts(folder))


def accuracy(model: nn.Module, samples: Tensor | ArrayLike, labels: Tensor | ArrayLike) -> float:
    """The share of samples that are classified rightly (Eqs. 41, 42 and 80)."""
    return score(model, samples, labels).accuracy


def _mixture_task(means: NDArray[np.float64], weights: NDArray[np.float64]) -> MixtureTask:
    labels = np.array([0, 0, 1, 1])
    cumulants = Cumulants(means, _VARIANCE * torch.eye(2, dtype=torch.float64).repeat(4, 1, 1), gaussian=True)
    components = Statistics(cumulants, weights, labels[:, None], labels)
    # In both tasks the best boundaries are parallel to the axes, and each cell goes to its likelier class.
    across, up = (_interval_masses(centres, weights) for centres in means.T)
    cells = weights[:, None, None] * across[:, :, None] * up[:, None, :]
    best = np.maximum(cells[labels == 0].sum(axis=0), cells[labels == 1].sum(axis=0)).sum()
    return MixtureTask(components, float(best))


def _interval_masses(centres: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """(components, intervals) along one axis, which is cut where neighbouring hills are equally high."""
    peaks = [(centre, weights[centres == centre].sum()) for centre in np.unique(centres)]
    cuts = [
        (left + right) / 2 + _VARIANCE * math.log(left_weight / right_weight) / (right - left)
        for (left, left_weight), (right, right_weight) in itertools.pairwise(peaks)
    ]
    edges = np.array([-np.inf, *cuts, np.inf])
    below: NDArray[np.float64] = ndtr((edges - centres[:, None]) / math.sqrt(_VARIANCE))
    return np.diff(below)
