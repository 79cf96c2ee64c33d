"""What `layer` needs around the stages: dense arrays with any batch axes, and the vertices of an activation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet._support.gaussian_vertices import MODULE_TERMS, Request, dress
from cumulantnet._support.numba_executor import Array, Executor
from cumulantnet._support.numba_tables import gather, places, scatter
from cumulantnet._support.shapes import batch_shape, layouts


def admit(weight: Array, bias: Array, cumulants: Sequence[Array], order: int) -> tuple[tuple[int, ...], list[Array]]:
    """The batch shape, and contiguous [weight, bias, *cumulants] of one dtype with one axis of groups."""
    arrays = [np.asarray(values) for values in (weight, bias, *cumulants)]
    batch = batch_shape([values.shape for values in arrays], order)
    dtype = np.float32 if all(values.dtype == np.float32 for values in arrays) else np.float64
    arrays[2:] = [x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in arrays[2:]]
    # Views, because the executor tells arrays apart by identity.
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


def layer_vertices(
    run: Executor, function: Integrand, mean: Array, cov: Array, counts: tuple[int, int, int]
) -> tuple[Array, ...]:
    """What `activate` takes after its slices, and what its series misses of the covariance."""
    is_tracked = run.wants(mean) or run.wants(cov)
    dressing = dress(Request([(function, mean.shape[1])], *counts, is_tracked, shortest=MODULE_TERMS), np, mean, cov)
    outputs, entries = (*dressing.hand_out(run.dtype), run.zeros(*cov.shape)), dressing.entries()
    outputs[-1].put(entries, dressing.corrections[0])

    def adjoint(run: Executor) -> None:
        d_mean, d_variance = dressing.pull_back(*map(run.cotangent, outputs[1:3]))
        if entries.size:
            slopes = dressing.corrections[1:] * run.cotangent(outputs[-1]).take(entries).sum(0)
            np.add.at(d_mean.reshape(-1), dressing.pairs, slopes[:2])
            np.add.at(d_variance.reshape(-1), dressing.pairs, slopes[2:4])
            run.cotangent(cov).reshape(-1)[entries] += slopes[4]
        run.cotangent(mean)[...] += d_mean
        np.einsum("grr->gr", run.cotangent(cov))[...] += d_variance

    run.remember(adjoint, (mean, cov), outputs)
    return outputs


def corrected(run: Executor, cumulants: Sequence[Array], correction: Array) -> tuple[Array, ...]:
    if len(cumulants) < 2:
        return tuple(cumulants)
    mean, cov, *higher = cumulants
    total = cov + correction

    def adjoint(run: Executor) -> None:
        for part in (cov, correction):
            run.cotangent(part)[...] += run.cotangent(total)

    run.remember(adjoint, (cov, correction), (total,))
    return mean, total, *higher
