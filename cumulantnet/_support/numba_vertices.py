"""Vertex values of any activation, by Gauss-Legendre panels that break at its kinks."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cumulantnet._support.numba_machine import Array, Machine

# The summed edge is cut here: at correlations near 1 that leaves about 1e-4 for ReLU.
SERIES_TERMS = 128


def _gaussian_rule(kinks: Sequence[float], mu: Array, std: Array) -> tuple[Array, Array]:
    """Nodes and weights for each unit. Panels are even in standard deviations, and finer where activations bend."""
    bends = np.clip((np.array([*kinks, *range(-8, 9)]) - mu[..., None]) / std[..., None], -12, 12)
    edges = np.sort(np.concatenate([np.broadcast_to(np.linspace(-12, 12, 49), (*mu.shape, 49)), bends], -1))
    (nodes, weights), spans = np.polynomial.legendre.leggauss(12), np.diff(edges)[..., None] / 2
    x = (edges[..., :-1, None] + spans * (nodes + 1)).reshape(*mu.shape, -1)
    return x, (spans * weights).reshape(x.shape) * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def gaussian_vertices(
    run: Machine,
    phi: Callable[[Array], Array],
    kinks: Sequence[float],
    mean: Array,
    cov: Array,
    counts: tuple[int, int, int],
) -> tuple[Array, ...]:
    """E[phi], the vertices and Hermite coefficients of the powers of phi - E[phi], and 1 / std."""
    powers, legs, series_powers = counts
    std = np.sqrt(np.maximum(np.einsum("grr->gr", cov).astype(float), 1e-12))
    x, measure = _gaussian_rule(kinks, mean.astype(float), std)
    values = phi(mean[..., None] + std[..., None] * x)
    shift = (values * measure).sum(-1)
    centred = np.stack([(values - shift[..., None]) ** p for p in range(1, powers + 1)])
    earlier, found = np.zeros_like(x), []
    for j in range(max(SERIES_TERMS, legs) + 3):
        found.append(np.einsum("pgrx,grx->pgr", centred, measure))
        earlier, measure = measure, (x * measure - math.sqrt(j) * earlier) / math.sqrt(j + 1)
    v = np.stack([found[k] * math.sqrt(math.factorial(k)) / std**k for k in range(legs + 3)], 1)
    h = np.stack(found[1:], 2)[:series_powers]
    outputs = tuple(np.ascontiguousarray(a, run.dtype) for a in (shift, v[:, :-2], h[:, :, :-2], 1 / std))

    def adjoint(run: Machine) -> None:
        # By the mean a vertex gains one leg; by the variance it gains two, and is halved.
        d_v, d_h = map(run.cotangent, outputs[1:3])
        j = np.arange(1, d_h.shape[2] + 1)[:, None]
        by_mean = (d_h * np.sqrt(j + 1) * h[:, :, 1:-1]).sum((0, 2)) / std
        by_variance = (d_h * np.sqrt((j + 1) * (j + 2)) * h[:, :, 2:]).sum((0, 2)) / std**2
        run.cotangent(mean)[...] += (d_v * v[:, 1:-1]).sum((0, 1)) + by_mean
        d_variance = np.einsum("grr->gr", run.cotangent(cov))
        d_variance += ((d_v * v[:, 2:]).sum((0, 1)) + by_variance) / 2

    run.remember(adjoint, (mean, cov), outputs)
    return outputs
