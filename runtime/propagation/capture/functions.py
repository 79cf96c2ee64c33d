"""The small torch functions of a Program as stages for a recorder, by the names of their calls."""

from collections.abc import Callable

import numpy as np
import torch

from cumulantnet._support.interface import Shape
from cumulantnet._support.numba_executor import Array, Pointer
from cumulantnet._support.numba_tables import gather, places, scatter
from cumulantnet.runtime.backends.recorder import Recorder, UnrecordableError
from cumulantnet.runtime.propagation.validity import tolerance


def _add_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    out, left, right = data[0], data[1], data[2]
    for i in range(sizes[0]):
        out[i] = left[i] + right[i]


def accumulate(run: Recorder, total: Array, part: Array) -> None:
    run.launch(_add_loop, [part.size], [total, total, part])


def _add(run: Recorder, shape: Shape, left: Array, right: Array) -> Array:
    if not left.shape == right.shape == shape:
        raise UnrecordableError
    out = run.empty(*shape)
    run.launch(_add_loop, [out.size], [out, left, right])

    def adjoint(_: object) -> None:
        for part in filter(run.wants, (left, right)):
            accumulate(run, run.cotangent(part), run.cotangent(out))

    run.remember(adjoint, (left, right), (out,))
    return out


def _level_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    level, trace, pairings, least = data[0], data[1], data[2], data[3][0]
    for g in range(sizes[0]):
        level[g] = trace[g] / (least if pairings[g] < least else pairings[g])


def _level_adjoint_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    d_trace, d_pairings, d_level, level, pairings, least = data[0], data[1], data[2], data[3], data[4], data[5][0]
    for g in range(sizes[0]):
        slope = d_level[g] / (least if pairings[g] < least else pairings[g])
        d_trace[g] += slope
        if pairings[g] >= least:
            d_pairings[g] -= slope * level[g]


def _level(run: Recorder, shape: Shape, trace: Array, pairings: Array) -> Array:
    level, least = run.empty(*shape), np.array([float(np.finfo(run.dtype).tiny) ** 0.75], run.dtype)
    run.launch(_level_loop, [level.size], [level, trace, pairings, least])

    def adjoint(_: object) -> None:
        cotangents = map(run.cotangent, (trace, pairings, level))
        run.launch(_level_adjoint_loop, [level.size], [*cotangents, level, pairings, least])

    run.remember(adjoint, (trace, pairings), (level,))
    return level


def _margin_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    rows, summed, m, cov, shares = sizes[0], sizes[1], sizes[2], data[1], data[2]
    least, most, poison = np.inf, 0.0, 0.0
    for row in range(rows):
        for r in range(m):
            variance = 0.0
            for g in range(summed):
                variance += shares[g] * cov[((row + g) * m + r) * m + r]
            least, most, poison = min(least, variance), max(most, abs(variance)), poison + 0 * variance
    data[0][0] = least + data[3][0] * most + poison  # min and max may drop a NaN


def _check(run: Recorder, shape: Shape, cov: Array, shares: Array | None = None) -> Array:
    margin, (groups, m, _) = run.empty(), cov.shape
    share = np.array([tolerance(torch.float64 if run.dtype == np.float64 else torch.float32)], run.dtype)
    sizes, shares = ((groups, 1, m), np.ones(1, run.dtype)) if shares is None else ((1, groups, m), shares)
    run.launch(_margin_loop, sizes, [margin, cov, shares, share])
    return margin


def _picked(run: Recorder, shape: Shape, source: Array, table: Array) -> Array:
    out = run.empty(*shape)
    gather(run, out, source, table)
    run.remember(lambda _: scatter(run, run.cotangent(source), run.cotangent(out), table), (source,), (out,))
    return out


def _diagonal(run: Recorder, shape: Shape, matrices: Array) -> Array:
    return _picked(run, shape, matrices, places(shape[1], "r", "r r"))


def _expand(run: Recorder, shape: Shape, shared: Array) -> Array:
    return _picked(run, shape, shared, np.tile(np.arange(shared.size, dtype=np.intp), shape[0]))


# Each takes the shape of its result and then its inputs.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": _add,
    "close pairs": _add,
    "level": _level,
    "check": _check,
    "diagonal": _diagonal,
    "expand": _expand,
}
