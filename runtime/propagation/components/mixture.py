"""Gaussian components with their shares, and how far a vertex is from linear over each."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet.runtime.frontend.network import Activation

# An even grid, in standard deviations, serves kinks better than Gauss's nodes do. It only steers the splits.
GRID_POINTS, _GRID_REACH = 25, 4.5


class Mixture(NamedTuple):
    shares: Tensor  # (groups, components). They follow from discrete choices alone, and have no gradient.
    mean: Tensor  # (groups, components, width)
    cov: Tensor  # (groups, components, width, width)

    @property
    def variance(self) -> Tensor:
        return self.cov.diagonal(dim1=-2, dim2=-1)


# From the means and variances of the units, the variance of each that no straight line explains.
Bend = Callable[[Tensor, Tensor], Tensor]


def take(tensor: Tensor, components: Tensor) -> Tensor:
    """These (groups, count) components of each group."""
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], components]


def tie_breakers(like: Tensor) -> Tensor:
    """Factors near 1 along the last axis. Mirror images tie exactly, and rounding must not choose between them."""
    golden_ratio = (1 + 5**0.5) / 2
    return 1 + torch.arange(like.shape[-1], device=like.device).to(like) * golden_ratio % 1 / 50


def root(variance: Tensor) -> Tensor:
    """Never zero, so that it has a gradient and can divide."""
    return variance.clamp(min=torch.finfo(variance.dtype).tiny ** 0.5).sqrt()


def activation_remainder(activation: Activation, mean: Tensor, variance: Tensor) -> Tensor:
    nodes = torch.linspace(-_GRID_REACH, _GRID_REACH, GRID_POINTS, dtype=mean.dtype, device=mean.device)
    weights = (-nodes.square() / 2).softmax(0)
    values = activation(mean[..., None, :] + nodes[:, None] * root(variance)[..., None, :])
    values = values - (weights @ values)[..., None, :]
    rise = (weights * nodes) @ values / (weights @ nodes.square())
    return weights @ (values - nodes[:, None] * rise[..., None, :]).square()


def joint_remainder(kept: int, mean: Tensor, variance: Tensor) -> Tensor:
    """A vertex of several units is taken to bend each of them as a square does. The last `kept` pass it by."""
    is_read = torch.arange(mean.shape[-1], device=mean.device) < mean.shape[-1] - kept
    return variance.square() * is_read
