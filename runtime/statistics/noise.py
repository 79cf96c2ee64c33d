"""Inputs with independent Gaussian noise."""

import functools

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.cumulants import Cumulants


def noisy(inputs: Tensor | ArrayLike, std: Tensor | ArrayLike) -> Cumulants:
    """Each row of `inputs` (count, ...) with independent Gaussian noise. `std` broadcasts against `inputs`.

    The result has one group a row and remembers the shape of a sample. No dense covariance is built, unless its
    `.cov` is read. Gradients reach both arguments.
    """
    points = finite_tensor(inputs, "inputs")
    if points.ndim < 2 or not points.numel():
        raise CumulantNetError(
            f"inputs must have the shape (count, ...), not {tuple(points.shape)}: pass one input as inputs[None]"
        )
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    spread = finite_tensor(std, "std").to(points)
    if (spread < 0).any():
        raise CumulantNetError(f"std must not be negative, but holds {float(spread.detach().min()):g}")
    try:
        spread = spread.broadcast_to(points.shape)
    except RuntimeError:
        raise CumulantNetError(
            f"std of shape {tuple(spread.shape)} does not broadcast against inputs of shape {tuple(points.shape)}"
        ) from None
    noise = (spread if spread.stride(0) else spread[:1]).flatten(1)
    cumulants = Cumulants._trusted([points.flatten(1), functools.partial(_dense_cov, noise, len(points))])
    cumulants._noise = noise
    cumulants._sample_shape = tuple(points.shape[1:]) if points.ndim > 2 else None
    return cumulants


def _dense_cov(noise: Tensor, groups: int) -> Tensor:
    count, width = noise.shape
    require_memory(count * width**2 * noise.element_size(), f"the dense covariance of {width} noisy inputs")
    return noise.square().diag_embed().expand(groups, width, width)
