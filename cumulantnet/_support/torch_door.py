"""What `layer` needs around the stages: dense tensors with any batch axes, and the vertices of an activation."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cumulantnet._support.panels import LEAST_VARIANCE, SERIES_TERMS, gaussian_rule, hermite_and_vertices, panel_edges
from cumulantnet._support.shapes import batch_shape, layouts
from cumulantnet._support.torch_tables import gather


def admit(
    weight: Tensor, bias: Tensor, cumulants: Sequence[Tensor], order: int
) -> tuple[tuple[int, ...], list[Tensor]]:
    """The batch shape, and the cumulants with one axis of groups, packed from order 3 on."""
    batch = batch_shape([tensor.shape for tensor in (weight, bias, *cumulants)], order)
    grouped = [x.reshape(math.prod(batch), *x.shape[len(batch) :]).to(weight.dtype) for x in cumulants]
    return batch, [x if n < 3 else gather(x, x.shape[-1], *layouts(n)[::-1]) for n, x in enumerate(grouped, 1)]


def release(batch: tuple[int, ...], cumulants: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Dense cumulants with the batch axes restored."""
    width = cumulants[0].shape[-1]
    dense = [y if n < 3 else gather(y, width, *layouts(n)) for n, y in enumerate(cumulants, 1)]
    return tuple(y.reshape(*batch, *y.shape[1:]) for y in dense)


def panel_vertices(
    phi: Callable[[Tensor], Tensor],
    kinks: Sequence[float],
    mean: Tensor,
    cov: Tensor,
    counts: tuple[int, int, int],
) -> tuple[Tensor, ...]:
    """E[phi], the vertices and Hermite coefficients of the powers of phi - E[phi], and 1 / std."""
    powers, legs, series_powers = counts
    mu, std = mean.double(), cov.diagonal(dim1=1, dim2=2).double().clamp(min=LEAST_VARIANCE).sqrt()
    scale = std.detach()
    x, measure = rule = gaussian_rule(torch, panel_edges(torch, kinks, mu.detach(), scale).sort().values)
    values = phi(mu[..., None] + std[..., None] * x)
    shift = (values * measure).sum(-1).detach()
    h, vertices = hermite_and_vertices(torch, rule, values - shift[..., None], std, powers, legs, SERIES_TERMS)
    # The kernel takes the scale as a constant, so the coefficients carry its derivative.
    lines = torch.arange(1, SERIES_TERMS + 1, device=mu.device)[:, None]
    hermite = h[:series_powers] * (scale / std)[:, None] ** lines
    return tuple(tensor.to(mean.dtype) for tensor in (shift, vertices, hermite, 1 / scale))
