"""The vertices of a numba module that works alone, and their derivatives."""

from collections.abc import Callable, Sequence

import numpy as np

from cumulantnet._support.numba_machine import Array, Machine
from cumulantnet._support.panels import LEAST_VARIANCE, SERIES_TERMS, gaussian_rule, hermite_and_vertices, panel_edges


def panel_vertices_with_adjoint(
    run: Machine,
    phi: Callable[[Array], Array],
    kinks: Sequence[float],
    mean: Array,
    cov: Array,
    counts: tuple[int, int, int],
) -> tuple[Array, ...]:
    """E[phi], the vertices and Hermite coefficients of the powers of phi - E[phi], and 1 / std."""
    powers, legs, series_powers = counts
    mu, std = mean.astype(float), np.sqrt(np.maximum(np.einsum("grr->gr", cov).astype(float), LEAST_VARIANCE))
    x, measure = rule = gaussian_rule(np, np.sort(panel_edges(np, kinks, mu, std)))
    values = phi(mu[..., None] + std[..., None] * x)
    shift = (values * measure).sum(-1)
    h, v = hermite_and_vertices(np, rule, values - shift[..., None], std, powers, legs + 2, SERIES_TERMS + 2)
    h = h[:series_powers]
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
