"""Inputs with independent Gaussian noise."""

from collections.abc import Iterable

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.base.names import checked_names, entry_names, matched
from cumulantnet.runtime.statistics.cumulants import Cumulants, DiagonalStorage


def noisy(inputs: Tensor | ArrayLike, std: Tensor | ArrayLike, *, names: Iterable[str] | None = None) -> Cumulants:
    """Each row of `inputs` (count, ...) with independent Gaussian noise. `std` broadcasts against `inputs`.

    The result has one group a row and remembers the shape of a sample. No dense covariance is built, unless its
    `.cov` is read. Gradients reach both arguments. `names` are those of the columns, by default a data frame's;
    a series or data frame as `std` is matched to them.
    """
    points = finite_tensor(inputs, "inputs")
    if points.ndim < 2 or not points.numel():
        raise CumulantNetError(
            f"inputs must have the shape (count, ...), not {tuple(points.shape)}: pass one input as inputs[None]"
        )
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    names = checked_names(entry_names(inputs) if names is None else names, "names", points[0].numel(), "inputs")
    spread = finite_tensor(std, "std").to(points)
    if columns := matched(names, entry_names(std), sides=("inputs", "std")):
        spread = spread[..., columns]
    if (spread < 0).any():
        raise CumulantNetError(f"std must not be negative, but holds {float(spread.detach().min()):g}")
    try:
        spread = spread.broadcast_to(points.shape)
    except RuntimeError:
        raise CumulantNetError(
            f"std of shape {tuple(spread.shape)} does not broadcast against inputs of shape {tuple(points.shape)}"
        ) from None
    noise = (spread if spread.stride(0) else spread[:1]).flatten(1)
    sample_shape = tuple(points.shape[1:]) if points.ndim > 2 else None
    cumulants = Cumulants.stored(DiagonalStorage(points.flatten(1), noise))
    return cumulants.replace(names=names, sample_shape=sample_shape, is_gaussian=True)
