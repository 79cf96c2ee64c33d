"""The vertices of a torch module that works alone. Autograd gives their derivatives."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cumulantnet._support.panels import LEAST_VARIANCE, SERIES_TERMS, gaussian_rule, hermite_and_vertices, panel_edges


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
