"""Data of any size is trained on at order one, where the usual initial weights and Adam's step suit it.

The scaling then moves into the first and the last layer, so the model takes and gives the data's own numbers.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.statistics.estimation.units import pooled_moments, rescaled
from cumulantnet.runtime.statistics.objectives import evaluating
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.batches import Batch, outputs_of
from cumulantnet.runtime.training.draws import Flags

COLUMNS, COMMON, NONE = "columns", "common", "none"
_ROWS_AT_ONCE = 4096
# `fit` scales data that is this many times too large or too small, and refuses the second factor where it cannot.
_OFF, _FAR_OFF = 3, 10
_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class Spread(NamedTuple):
    """The mean and the standard deviation of each of the `inputs`, and then of each numeric target."""

    mean: Tensor
    std: Tensor
    inputs: int

    @classmethod
    def of(cls, stats: Statistics) -> "Spread":
        mean, variance = pooled_moments(stats)
        return cls._checked(mean.detach().cpu(), variance.detach().cpu(), stats.cumulants.width)

    @classmethod
    def of_rows(cls, samples: Tensor | NDArray[Any], targets: Tensor | NDArray[Any] | None = None) -> "Spread":
        means, variances = zip(*(_moments(rows) for rows in (samples, targets) if rows is not None), strict=True)
        return cls._checked(torch.cat(means), torch.cat(variances), len(means[0]))

    @classmethod
    def _checked(cls, mean: Tensor, variance: Tensor, inputs: int) -> "Spread":
        if not variance.isfinite().all():
            column = int(variance.isfinite().byte().argmin()) + 1
            name = f"input {column}" if column <= inputs else f"target {column - inputs}"
            raise CumulantNetError(f"the values of {name} are too large to square; rescale them")
        std = variance.sqrt()
        return cls(mean, torch.where(std > 1e-13 * mean.abs(), std, 0.0), inputs)  # less is rounding error

    @property
    def is_off(self) -> bool:
        """Whether the inputs or the targets are not of order one."""
        return any(_is_off(*part, _OFF) for part in self.parts())

    def parts(self) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """The inputs' means and deviations, and the targets'."""
        for part in (slice(self.inputs), slice(self.inputs, None)):
            yield self.mean.numpy()[part], self.std.numpy()[part]


@dataclass(frozen=True)
class Scaling:
    """x -> (x - offset) / unit, with an entry for each of the `inputs` and then for each numeric target."""

    kind: str  # of the inputs
    offset: Tensor
    unit: Tensor
    is_constant: Tensor
    inputs: int

    def statistics(self, stats: Statistics) -> Statistics:
        device = stats.weights.device
        return rescaled(stats, self.offset.to(device), self.unit.to(device))

    def batch(self, batch: Batch) -> Batch:
        samples = self._scaled(batch.samples.flatten(1), slice(self.inputs)).reshape(batch.samples.shape)
        has_targets = len(self.unit) > self.inputs
        return Batch(samples, self._scaled(batch.targets, slice(self.inputs, None)) if has_targets else batch.targets)

    def _scaled(self, rows: Tensor, columns: slice) -> Tensor:
        offset, unit = self.offset[columns].to(rows.device), self.unit[columns].to(rows.device)
        return (rows - offset).div_(unit).to(torch.promote_types(rows.dtype, torch.float32))

    def inverse(self) -> "Scaling":
        nowhere = torch.zeros_like(self.is_constant)
        return Scaling(self.kind, -self.offset / self.unit, 1 / self.unit, nowhere, self.inputs)

    @torch.no_grad()
    def move_into(self, first: Any, last: Any) -> None:
        """From a model of scaled data to one of the data itself. Either linear layer may be None."""
        if first is not None:
            first.weight.copy_(first.weight.cpu().double() / self.unit[: self.inputs])
            first.bias.copy_(first.bias.cpu().double() - first.weight.cpu().double() @ self.offset[: self.inputs])
        if last is not None and len(self.unit) > self.inputs:
            # A constant target is its mean, whatever training has left in its weights.
            unit = torch.where(self.is_constant, 0, self.unit)[self.inputs :]
            last.weight.copy_(last.weight.cpu().double() * unit[:, None])
            last.bias.copy_(last.bias.cpu().double() * unit + self.offset[self.inputs :])


def choose_scaling(spread: Spread, kind: str | None = None, flags: Flags | None = None) -> Scaling:
    """Targets are scaled column by column. `flags` become 0 and 1, so that rare ones are not blown up."""
    offset, unit, inputs = spread.mean.clone(), spread.std.clone(), spread.inputs
    mean, std = next(spread.parts())
    if is_chosen := kind is None:
        is_order_one = np.abs(mean).max() <= 1 and 0.2 <= std.max() <= 2 and not _are_unlike(std)
        kind = NONE if is_order_one else COMMON if _are_pixels(std) else COLUMNS
    if kind == NONE:
        offset[:inputs], unit[:inputs] = 0, 1
    elif kind == COMMON:
        unit[:inputs] = unit[:inputs].max()
    if flags and (is_chosen or kind != NONE):
        offset[flags.columns], unit[flags.columns] = flags.low, flags.high - flags.low
    return Scaling(kind, offset, torch.where(unit > 0, unit, offset.abs().clamp(min=1)), spread.std == 0, inputs)


def _are_pixels(std: NDArray[np.float64]) -> bool:
    """Many columns of one size, among which a rare one must not be blown up."""
    return len(std) > 32 and bool(std.max() <= 4 * np.quantile(std, 0.75))


def _are_unlike(std: NDArray[np.float64], factor: float = _OFF) -> bool:
    return bool(((std > 0) & (3 * factor**2 * std < std.max())).any()) and not _are_pixels(std)


def _is_off(mean: NDArray[np.float64], std: NDArray[np.float64], factor: float) -> bool:
    if not len(mean):
        return False
    return bool(max(np.abs(mean).max(), std.max()) > factor or 0 < std.max() < 0.3 / factor or _are_unlike(std, factor))


def _moments(rows: Tensor | NDArray[Any]) -> tuple[Tensor, Tensor]:
    chunks = finite_tensor(rows, "samples").flatten(1).split(_ROWS_AT_ONCE)
    first = chunks[0][0].cpu().double()
    mean = first + sum((chunk.cpu() - first).sum(0) for chunk in chunks) / len(rows)
    return mean, sum(((chunk.cpu() - mean).square().sum(0) for chunk in chunks), torch.zeros(())) / len(rows)


@dataclass(frozen=True)
class ScaledEnds:
    """A model's first and last linear layer, which hold weights for scaled data while it is trained."""

    scaling: Scaling
    first: nn.Module | None
    last: nn.Module | None
    loss_unit: float  # of the squared error

    @contextlib.contextmanager
    def unscaled(self) -> Iterator[None]:
        """Within the block, the model takes the data's own units."""
        ends = [parameter for layer in (self.first, self.last) if layer is not None for parameter in layer.parameters()]
        scaled = [parameter.detach().clone() for parameter in ends]
        self.scaling.move_into(self.first, self.last)
        try:
            yield
        finally:
            for parameter, value in zip(ends, scaled, strict=True):
                parameter.detach().copy_(value)


def scale_ends(
    model: nn.Module, spread: Spread, flags: Flags | None, samples: Tensor, is_trained: bool
) -> ScaledEnds | None:
    """Make the model take scaled data like these `samples`, or refuse.

    Weights that suit the data's units are converted, so the model stays the same function. Others are taken to be
    initial weights, which were drawn for data of order one.
    """
    inputs, targets = spread.parts()
    are_off = _is_off(*inputs, _OFF), _is_off(*targets, _OFF)
    calls, outputs = _calls(model, samples)
    if not calls:
        return None
    (first, seen, fields), (last, _, result) = calls[0], calls[-1]
    sees_the_data, gives_the_output = _are_equal(seen, samples), _are_equal(result, outputs)
    takes_inputs = sees_the_data and _can_hold_units(model, first, calls, samples)
    takes_targets = gives_the_output and _can_hold_units(model, last, calls, samples)
    if not is_trained:
        is_normalised = any(isinstance(layer, _NORMS) for layer in model.modules())
        if sees_the_data and not (takes_inputs or is_normalised) and _is_off(*inputs, _FAR_OFF):
            raise _refusal("inputs", inputs, "start")
        if not takes_targets and _is_off(*targets, _FAR_OFF):
            scales_its_output = 0.03 < float(outputs.std(0).max()) / (targets[1].max() or 1) < 30
            if gives_the_output or not scales_its_output:
                raise _refusal("targets", targets, "end")
    ends = first if are_off[0] and takes_inputs else None, last if are_off[1] and takes_targets else None
    if ends == (None, None):
        return None
    scaling, loss_unit = _scaling_of_ends(spread, flags, *(end is not None for end in ends))
    if (scaling.offset / scaling.unit).abs().max() * torch.finfo(samples.dtype).eps > 1e-3:
        raise CumulantNetError(
            f"a column's mean is too large beside its spread for {samples.dtype}: centre it, or use model.double()"
        )
    first_suits = is_trained or ends[0] is None or (fields.square().mean() < _OFF**2 and fields.std(0).mean() > 0.1)
    misses = ends[1] is not None and (outputs.cpu() - spread.mean[spread.inputs :]).square().mean() > 25 * loss_unit
    last_suits = is_trained or (first_suits and not misses)
    scaling.inverse().move_into(ends[0] if first_suits else None, ends[1] if last_suits else None)
    return ScaledEnds(scaling, *ends, loss_unit)


def _scaling_of_ends(spread: Spread, flags: Flags | None, of_inputs: bool, of_targets: bool) -> tuple[Scaling, float]:
    """The targets share one unit, so that the objective stays the sum of their squared errors."""
    scaling = choose_scaling(spread, None, flags) if of_inputs else choose_scaling(spread, NONE)
    offset, unit, own = scaling.offset, scaling.unit, slice(spread.inputs, None)
    if not of_targets:
        offset[own], unit[own] = 0, 1
        return dataclasses.replace(scaling, is_constant=torch.zeros_like(scaling.is_constant)), 1
    if _are_unlike(std := spread.std[own].numpy()):
        raise CumulantNetError(
            f"the targets' spreads run from {std[std > 0].min():.2g} to {std.max():.2g}, so the sum of their squared "
            "errors ignores the small ones: standardise them, use CumulantRegressor, or pass scale=False"
        )
    offset[own], unit[own] = spread.mean[own], float(std.max()) or unit[own].max()
    return scaling, float(unit[-1]) ** 2


def _refusal(what: str, part: tuple[NDArray[np.float64], NDArray[np.float64]], end: str) -> CumulantNetError:
    mean, std = part
    return CumulantNetError(
        f"the {what} are far from order one, with means up to {np.abs(mean).max():.2g} and spreads from "
        f"{std.min():.2g} to {std.max():.2g}, and would train badly. Standardise them, {end} the model with an "
        "nn.Linear that has a bias and that no branch passes by, or pass scale=False"
    )


class _Call(NamedTuple):
    layer: nn.Module
    given: Any
    result: Any


@torch.no_grad()
def _calls(model: nn.Module, samples: Tensor) -> tuple[list[_Call], Tensor]:
    """Of the layers with trainable parameters of their own, in the order of the forward pass; and the output."""
    calls = []

    def note(layer: nn.Module, given: tuple[Any, ...], result: Any) -> None:
        # Copies, since the next layer may work in place.
        calls.append(
            _Call(layer, *(x.clone() if isinstance(x, Tensor) else x for x in (next(iter(given), None), result)))
        )

    with contextlib.ExitStack() as hooks, evaluating(model):
        for layer in model.modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(note))
        return calls, outputs_of(model, samples.clone())


def _are_equal(one: Any, other: Tensor) -> bool:
    is_alike = isinstance(one, Tensor) and one.numel() == other.numel()
    return is_alike and torch.allclose(one.flatten().to(other), other.flatten(), 0, 0, equal_nan=True)


@torch.no_grad()
def _can_hold_units(model: nn.Module, layer: nn.Module, calls: list[_Call], samples: Tensor) -> bool:
    """Whether this is a plain linear layer of whole rows, which is used once and which no branch passes by."""
    own = [call for call in calls if call.layer is layer]
    if type(layer) is not nn.Linear or len(own) > 1 or own[0].result.numel() != len(samples) * layer.out_features:
        return False
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    if uses.count(id(layer.weight)) != 1 or uses.count(id(layer.bias)) != 1:
        return False
    with layer.register_forward_hook(lambda _, __, result: torch.ones_like(result)), evaluating(model):
        outputs = outputs_of(model, samples.clone())
    return torch.allclose(outputs, outputs[:1], 1e-4, 1e-6)
