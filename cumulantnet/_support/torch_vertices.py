"""Vertex values of any activation, by Gauss-Legendre panels that break at its kinks."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# The summed edge is cut here: at correlations near 1 that leaves about 1e-4 for ReLU.
SERIES_TERMS = 128
_NODES = 12


def gaussian_vertices(
    phi: Callable[[Tensor], Tensor],
    kinks: Sequence[float],
    mean: Tensor,
    cov: Tensor,
    counts: tuple[int, int, int],
) -> tuple[Tensor, ...]:
    """E[phi], the vertices and Hermite coefficients of the powers of phi - E[phi], and 1 / std."""
    powers, legs, series_powers = counts
    mu = mean.double()[..., None]
    std = cov.diagonal(dim1=1, dim2=2).double().clamp(min=1e-12).sqrt()[..., None]
    # Panels are even in the Gaussian's own units, and finer where activations bend.
    bends = (mu.new_tensor([*kinks, *range(-8, 9)]) - mu) / std
    even = torch.linspace(-12, 12, 49, dtype=mu.dtype, device=mu.device).expand(*mean.shape, -1)
    edges = torch.cat([even, bends.detach().clamp(-12, 12)], -1).sort().values
    k = torch.arange(1, _NODES, dtype=mu.dtype, device=mu.device)
    nodes, vectors = torch.linalg.eigh(torch.diag(k / (4 * k * k - 1).sqrt(), -1))
    spans = edges.diff()[..., None]
    x = (edges[..., :-1, None] + spans * (nodes + 1) / 2).flatten(-2)
    measure = (spans * vectors[0] ** 2).flatten(-2) * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    values = phi(mu + std * x)
    shift = (values * measure).sum(-1, keepdim=True).detach()
    centred = torch.stack([(values - shift) ** p for p in range(1, powers + 1)])
    earlier, coefficients = torch.zeros_like(x), []
    for j in range(max(SERIES_TERMS, legs) + 1):
        coefficients.append(torch.einsum("pgrx,grx->pgr", centred, measure))
        earlier, measure = measure, (x * measure - math.sqrt(j) * earlier) / math.sqrt(j + 1)
    std = std[..., 0]
    vertices = torch.stack([coefficients[j] * math.sqrt(math.factorial(j)) / std**j for j in range(legs + 1)], 1)
    scale = std.detach()
    hermite = torch.stack([h * (scale / std) ** j for j, h in enumerate(coefficients)][1:], 2)[:series_powers]
    return tuple(tensor.to(mean.dtype) for tensor in (shift[..., 0], vertices, hermite, 1 / scale))
