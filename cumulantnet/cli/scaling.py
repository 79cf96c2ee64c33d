"""Inputs of any size are trained on at order one, where the initialisation and Adam's step suit them.

The scaling then moves into the first layer, so the saved model takes the file's own numbers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli.training_settings import Scale
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.estimation.units import rescaled
from cumulantnet.runtime.statistics.statistics import Statistics

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Scaling:
    """x -> (x - offset) / unit, both (inputs,)."""

    kind: Scale
    offset: Tensor
    unit: Tensor

    def samples(self, samples: NDArray[Any]) -> NDArray[np.float64]:
        require_memory(8 * samples.size, "scaling the samples", "Run `estimate` and train on its file.")
        scaled: NDArray[np.float64] = samples - self.offset.numpy()
        scaled /= self.unit.numpy()
        return scaled

    def statistics(self, stats: Statistics) -> Statistics:
        return rescaled(stats, self.offset, self.unit)

    def move_into(self, model: nn.Sequential) -> None:
        """The model becomes float64, since its first bias now cancels an offset that may be large."""
        weight, bias = model.double()[0].parameters()
        with torch.no_grad():
            weight.div_(self.unit)
            bias.sub_(weight @ self.offset)


def choose_scaling(data: NDArray[Any] | Statistics, kind: Scale | None) -> Scaling | None:
    if kind is Scale.NONE:
        return None
    mean, variance = _moments_of_statistics(data) if isinstance(data, Statistics) else _moments_of_samples(data)
    if not variance.isfinite().all():
        column = int(variance.isfinite().byte().argmin()) + 1
        raise CumulantNetError(f"the values of input {column} are too large to square; rescale them")
    # A constant column's spread is rounding error.
    std = torch.where(variance.sqrt() > 1e-13 * mean.abs(), variance.sqrt(), 0.0)
    if kind is None:
        if mean.abs().max() <= 1 and 0.2 <= std.max() <= 2:
            return None
        # Many columns of one size are pixels or the like, where a rare pixel must not be blown up.
        shares_a_unit = len(std) > 32 and std.max() <= 4 * std.quantile(0.75)
        kind = Scale.COMMON if shares_a_unit else Scale.COLUMNS
    unit = std if kind is Scale.COLUMNS else std.max().expand_as(std)
    return Scaling(kind, mean, torch.where(unit > 0, unit, mean.abs().clamp(min=1)))


def _moments_of_samples(samples: NDArray[Any]) -> tuple[Tensor, Tensor]:
    first = samples[0].astype(np.float64)
    chunks = np.array_split(samples, len(samples) // _ROWS_AT_ONCE + 1)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = first + sum((chunk - first).sum(axis=0) for chunk in chunks) / len(samples)
        variance = sum(np.square(chunk - mean).sum(axis=0) for chunk in chunks) / len(samples)
    return torch.from_numpy(mean), torch.from_numpy(variance)


def _moments_of_statistics(stats: Statistics) -> tuple[Tensor, Tensor]:
    weights, means = stats.weights.double(), stats.cumulants.mean.double()
    mean = weights @ means
    variances = (means - mean).square()
    if stats.cumulants.order > 1 and (reduced := stats.subspace):
        variances += ((reduced.basis @ reduced.cumulants.cov) * reduced.basis).sum(-1) + reduced.residual.diagonal()
    elif stats.cumulants.order > 1:
        variances += stats.cumulants.cov.diagonal(dim1=-2, dim2=-1)
    return mean, (weights @ variances).clamp(min=0)
