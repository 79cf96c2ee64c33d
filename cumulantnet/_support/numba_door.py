"""What `layer` needs around the stages: dense arrays with any batch axes, and the vertices of an activation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cumulantnet._support.numba_executor import Array, Executor
from cumulantnet._support.numba_tables import gather, places, scatter
from cumulantnet._support.panels import LEAST_VARIANCE, SERIES_TERMS, gaussian_rule, hermite_and_vertices, panel_edges
from cumulantnet._support.shapes import batch_shape, layouts


def admit(weight: Array, bias: Array, cumulants: Sequence[Array], order: int) -> tuple[tuple[int, ...], list[Array]]:
    """The batch shape, and contiguous [weight, bias, *cumulants] of one dtype with one axis of groups."""
    arrays = [np.asarray(values) for values in (weight, bias, *cumulants)]
    batch = batch_shape([values.shape for values in arrays], order)
    dtype = np.float32 if all(values.dtype == np.float32 for values in arrays) else np.float64
    arrays[2:] = [x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in arrays[2:]]
    # Views, because the machine tells arrays apart by identity.
    return batch, [np.ascontiguousarray(values, dtype).view() for values in arrays]


def scalars(run: Executor, couplings: Sequence[Any], count: int) -> list[Array]:
    if len(couplings) != count:
        raise ValueError(f"expected {count} couplings, got {len(couplings)}")
    return [np.array(float(value), run.dtype) for value in couplings]


def relayout(run: Executor, source: Array, width: int, order: int, packed: bool) -> Array:
    """Pack or unpack a cumulant of order 3 or more."""
    if order < 3:
        return source
    table = places(width, *layouts(order)[:: -1 if packed else 1])
    out = run.empty(len(source), *table.shape)
    gather(run, out, source, table)
    run.remember(lambda run: scatter(run, run.cotangent(source), run.cotangent(out), table), (source,), (out,))
    return out


def derivatives(
    run: Executor,
    batch: tuple[int, ...],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    seeds: Sequence[Array],
) -> tuple[Array, Array, tuple[Array, ...]]:
    """The cotangents of weight, bias and cumulants; the last are symmetric, like the cumulants."""
    shapes = [(*batch, *out.shape[1:]) for out in outputs]
    if [np.shape(seed) for seed in seeds] != shapes:
        raise ValueError(f"expected cotangents of the shapes {shapes}, got {[np.shape(seed) for seed in seeds]}")
    pairs = [(y, np.array(d, run.dtype, order="C").reshape(y.shape)) for y, d in zip(outputs, seeds, strict=True)]
    d_weight, d_bias, *d_cumulants = run.pull_back(pairs, inputs)
    for i, d_x in enumerate(d_cumulants):
        for axis in range(2, d_x.ndim):
            d_x = sum(d_x.swapaxes(other, axis) for other in range(1, axis + 1)) / np.asarray(axis, run.dtype)
        d_cumulants[i] = d_x.reshape(*batch, *d_x.shape[1:])
    return d_weight, d_bias, tuple(d_cumulants)


def panel_vertices_with_adjoint(
    run: Executor,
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

    def adjoint(run: Executor) -> None:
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
