"""Theory against samples at the input of each activation, and at the output."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cumulantnet.report.by_order import MIXTURE, ORDER_NAMES, Propagated
from cumulantnet.report.subject import Array, Subject

GAUSSIAN = ORDER_NAMES[1]
MEAN_TOLERANCE = 0.1  # in standard deviations
COVARIANCE_TOLERANCE = 0.25  # of its norm
SKEWNESS_TOLERANCE, KURTOSIS_TOLERANCE = 1, 2


@dataclass(frozen=True, eq=False)
class LayerCheck:
    """Errors and shapes within the classes. The errors are keyed by the name of the description."""

    name: str
    mean_error: dict[str, float]  # in the samples' standard deviations
    covariance_error: dict[str, float]  # relative, in the Frobenius norm
    skewness: float  # of the samples: the median size over classes and units
    kurtosis: float  # likewise, of the excess kurtosis
    # (4, classes, units): mean, standard deviation, skewness and excess kurtosis
    _measured: Array = field(repr=False)
    _predicted: dict[str, Array] = field(repr=False)

    @property
    def gaussian_holds(self) -> bool:
        """Whether one Gaussian a class, at the network's input, predicts this layer's mean and covariance."""
        return self.mean_error[GAUSSIAN] <= MEAN_TOLERANCE and self.covariance_error[GAUSSIAN] <= COVARIANCE_TOLERANCE

    @property
    def _has_another_shape(self) -> bool:
        """A layer can have the predicted mean and covariance, and still be far from Gaussian."""
        return self.skewness > SKEWNESS_TOLERANCE or self.kurtosis > KURTOSIS_TOLERANCE


def check_layers(subject: Subject, predictions: Mapping[str, Propagated]) -> Iterator[LayerCheck]:
    by_class = [subject.states(index) for index in range(len(subject.class_names))]
    for position, states in enumerate(zip(*by_class, strict=True)):
        mean = torch.stack([state.mean(0) for state in states])
        cov = torch.stack([torch.atleast_2d(state.T.cov(correction=0)) for state in states])
        rounding = 1e-12 * mean.square().sum() + 1e-150  # so that a layer that is constant has no error
        spread = (cov.diagonal(dim1=1, dim2=2).sum() + rounding).sqrt()
        mean_error, covariance_error, shapes = {}, {}, {}
        for name, prediction in predictions.items():
            groups = prediction.layers[position].before
            classes = prediction.by_class(groups)
            mean_error[name] = float((classes.mean - mean).norm() / spread)
            covariance_error[name] = float((classes.cov - cov).norm() / (cov.norm() + rounding))
            if name in (GAUSSIAN, MIXTURE):
                rows = [torch.from_numpy(prediction.stats.labels == index) for index in range(len(states))]
                variances = groups.cov.diagonal(dim1=1, dim2=2)
                shapes[name] = _stacked(
                    [_shape(groups.mean[own], variances[own], prediction.stats.weights[own]) for own in rows]
                )
        measured = _stacked([_shape(state, state.new_zeros(()), state.new_ones(len(state))) for state in states])
        yield LayerCheck(
            predictions[GAUSSIAN].layers[position].name,
            mean_error,
            covariance_error,
            _typical(measured[2]),
            _typical(measured[3]),
            measured,
            shapes,
        )


def _typical(values: Array) -> float:
    """The median size, without the constant units, which have no shape."""
    finite = np.abs(values[np.isfinite(values)])
    return float(np.median(finite)) if finite.size else np.nan


def _shape(means: Tensor, variances: Tensor, weights: Tensor) -> Tensor:
    """Mean, standard deviation, skewness and excess kurtosis of each unit of a Gaussian mixture.

    Samples are the mixture whose components have no variance.
    """
    weights = weights / weights.sum()
    mean = weights @ means
    offsets = means - mean
    variance = weights @ (offsets**2 + variances)
    varying = torch.where(variance > 1e-24 * mean**2, variance, torch.nan)
    third = weights @ (offsets**3 + 3 * offsets * variances)
    fourth = weights @ (offsets**4 + 6 * offsets**2 * variances + 3 * variances**2)
    return torch.stack([mean, variance.sqrt(), third / varying**1.5, fourth / varying**2 - 3])


def _stacked(by_class: Sequence[Tensor]) -> Array:
    return np.asarray(torch.stack(list(by_class), dim=1))
