"""Inputs and targets of any size are trained on at order one, where the initialisation and Adam's step suit them.

The scaling then moves into the first and the last layer, so the model takes and gives the data's own numbers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.estimation.units import pooled_moments, rescaled
from cumulantnet.runtime.statistics.statistics import Statistics

COLUMNS, COMMON, NONE = "columns", "common", "none"
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Scaling:
    """x -> (x - offset) / unit, with an entry for each of the `inputs` and then for each numeric target."""

    kind: str  # of the inputs; targets are always scaled column by column
    offset: Tensor
    unit: Tensor
    inputs: int

    def samples(self, samples: NDArray[Any]) -> NDArray[np.float64]:
        require_memory(8 * samples.size, "scaling the samples", "Run `estimate` and train on its file.")
        return self._scaled(samples, slice(self.inputs))

    def targets(self, targets: NDArray[Any]) -> NDArray[np.float64]:
        return self._scaled(targets, slice(self.inputs, None))

    def statistics(self, stats: Statistics) -> Statistics:
        return rescaled(stats, self.offset, self.unit)

    def unscaled(self, stats: Statistics) -> Statistics:
        return rescaled(stats, -self.offset / self.unit, 1 / self.unit)

    @torch.no_grad()
    def move_into(self, model: nn.Sequential) -> None:
        """The model becomes float64, since its first bias now cancels an offset that may be large."""
        weight, bias = model.double()[0].parameters()
        weight.div_(self.unit[: self.inputs])
        bias.sub_(weight @ self.offset[: self.inputs])
        if len(unit := self.unit[self.inputs :]):
            weight, bias = model[-1].parameters()
            weight.mul_(unit[:, None])
            bias.mul_(unit).add_(self.offset[self.inputs :])

    def _scaled(self, rows: NDArray[Any], columns: slice) -> NDArray[np.float64]:
        scaled: NDArray[np.float64] = rows - self.offset[columns].numpy()
        scaled /= self.unit[columns].numpy()
        return scaled


def choose_scaling(
    data: NDArray[Any] | Statistics, kind: str | None, targets: NDArray[Any] | None = None
) -> Scaling | None:
    """`targets` goes with an array of samples."""
    if kind == NONE:
        return None
    if isinstance(data, Statistics):
        (mean, variance), inputs = pooled_moments(data), data.cumulants.width
    else:
        means, variances = zip(*(_moments(rows) for rows in (data, targets) if rows is not None), strict=True)
        mean, variance, inputs = torch.cat(means), torch.cat(variances), data.shape[1]
    if not variance.isfinite().all():
        column = int(variance.isfinite().byte().argmin()) + 1
        name = f"input {column}" if column <= inputs else f"target {column - inputs}"
        raise CumulantNetError(f"the values of {name} are too large to square; rescale them")
    # A constant column's spread is rounding error.
    unit = torch.where(variance.sqrt() > 1e-13 * mean.abs(), variance.sqrt(), 0.0)
    kind = kind or _suited_kind(mean[:inputs], unit[:inputs])
    if kind == NONE and inputs == len(mean):
        return None
    if kind == NONE:
        mean[:inputs], unit[:inputs] = 0, 1
    elif kind == COMMON:
        unit[:inputs] = unit[:inputs].max()
    return Scaling(kind, mean, torch.where(unit > 0, unit, mean.abs().clamp(min=1)), inputs)


def column_units(samples: NDArray[Any]) -> Tensor | None:
    """The units in which to find directions and mixtures, where the columns' own are unlike."""
    scaling = choose_scaling(samples, None)
    return scaling.unit if scaling and scaling.kind == COLUMNS else None


def _suited_kind(mean: Tensor, std: Tensor) -> str:
    if mean.abs().max() <= 1 and 0.2 <= std.max() <= 2:
        return NONE
    # Many columns of one size are pixels or the like, where a rare pixel must not be blown up.
    return COMMON if len(std) > 32 and std.max() <= 4 * std.quantile(0.75) else COLUMNS


def _moments(samples: NDArray[Any]) -> tuple[Tensor, Tensor]:
    first = samples[0].astype(np.float64)
    chunks = np.array_split(samples, len(samples) // _ROWS_AT_ONCE + 1)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = first + sum((chunk - first).sum(axis=0) for chunk in chunks) / len(samples)
        variance = sum(np.square(chunk - mean).sum(axis=0) for chunk in chunks) / len(samples)
    return torch.from_numpy(mean), torch.from_numpy(variance)
