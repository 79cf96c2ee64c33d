"""The summed edge, sum_j left[j, r] right[j, s] rho[r, s]^(j + 1), and its derivatives.

rho = cov inverse_std inverse_std is never stored. Between equal powers the edge is symmetric, and half is computed.
A group whose last coefficients are all zero has a shorter series.
"""

from typing import Any

from numba import types

from cumulantnet._support.numba_executor import Array, Executor, Pointer
from cumulantnet._support.numba_lanes import (
    HAS_AVX512,
    VECTOR_BYTES,
    flush_subnormals,
    lane_count,
    lane_sum,
    load,
    multiply_add,
    restore_subnormals,
    store,
    zero_lanes,
)
from cumulantnet._support.numba_tables import contribute
from cumulantnet._support.numba_tracing import RunningSum, inlined, pick, traced, vectors, when
from cumulantnet._support.numba_transposes import STRIP_ROWS, fetch_next, flip_strip, reflect

_MOST_SHARES = 64  # threads that have scratch memory in the adjoint
# Rows that go at once, since each step of a series waits for the one before. Each takes two registers.
_HEIGHT = 8 if HAS_AVX512 else 4
_ROWS = range(_HEIGHT)


def _count_terms(left: Pointer, right: Pointer, at: Any, terms: Any, m: Any) -> Any:
    zero, count = zero_lanes(left, VECTOR_BYTES), RunningSum(terms)
    for back in range(terms):
        with when(count == terms - back):
            squares, row = RunningSum(zero), at + (terms - 1 - back) * m
            for s, live in vectors(zero, m):
                for factors in (left, right):
                    squares += load(zero, factors, row + s, live) * load(zero, factors, row + s, live)
            count -= lane_sum(squares) == 0
    return count


def _horner(out: Pointer, edge: Any, group: Any, top: Any, seeds: Pointer, is_slope: Any) -> None:
    """A strip of the series, or of its derivative by the covariance times the `seeds`."""
    (cov, inverse, left, right, is_symmetric), (g, factors_at, terms, m) = edge, group
    zero, at, bottom = zero_lanes(out, VECTOR_BYTES), g * m * m, min(top + STRIP_ROWS, m)
    for r in range(top, bottom, _HEIGHT):
        for matrices in (cov, out):
            fetch_next(matrices, at, m, r, r + _HEIGHT)
        rows = [min(r + k, bottom - 1) for k in _ROWS]
        for s, live in vectors(zero, m, m + is_symmetric * (rows[-1] + 1 - m)):
            places = [at + row * m + s for row in rows]
            scales = [inverse[g * m + row] * load(zero, inverse, g * m + s, live) for row in rows]
            rhos = [scale * load(zero, cov, place, live) for scale, place in zip(scales, places, strict=True)]
            totals, power = [RunningSum(zero) for _ in _ROWS], RunningSum(zero + (1 + is_slope * (terms - 1)))
            for back in range(terms):
                j = terms - 1 - back
                column = load(zero, right, factors_at + j * m + s, live) * power
                power -= is_slope
                for total, rho, row in zip(totals, rhos, rows, strict=True):
                    total.set(multiply_add(total, rho, left[factors_at + j * m + row] * column))
            with when(is_slope == 0):
                for total, rho in zip(totals, rhos, strict=True):
                    total.set(total * rho)
            with when(is_slope != 0):  # the seeds of a symmetric edge hold both triangles
                for total, scale, place in zip(totals, scales, places, strict=True):
                    total.set(total * scale * load(zero, seeds, place, live) * (1 - 0.5 * is_symmetric))
            for total, place in zip(totals, places, strict=True):
                store(total, out, place, live)
    with when(is_symmetric != 0):
        reflect(out, at, m, top, bottom, 0, bottom)


def _column_sums(out: Pointer, edge: Any, group: Any, factors: Pointer, seeds: Pointer, scratch: Any) -> None:
    """out[j, s] += sum_r seeds[r, s] factors[j, r] rho[r, s]^(j + 1). The scratch's rows hold whole vectors."""
    (cov, inverse, *_), (g, factors_at, terms, m), (sums, sums_at, stride) = edge, group, scratch
    zero = zero_lanes(out, VECTOR_BYTES)
    width = lane_count(zero)
    for i in range(0, terms * stride, width):
        store(zero, sums, sums_at + i, width)
    for r in range(0, m, _HEIGHT):
        rows = [min(r + k, m - 1) for k in _ROWS]
        for s, live in vectors(zero, m):
            rhos, powers = [], []
            for k, row in enumerate(rows):
                place = (g * m + row) * m + s
                scale = inverse[g * m + row] * load(zero, inverse, g * m + s, live)
                rhos.append(scale * load(zero, cov, place, live))
                powers.append(RunningSum(pick(r + k < m, load(zero, seeds, place, live), zero)))
            for j in range(terms):
                total = load(zero, sums, sums_at + j * stride + s, width)
                for power, rho, row in zip(powers, rhos, rows, strict=True):
                    power.set(power * rho)
                    total = total + factors[factors_at + j * m + row] * power
                store(total, sums, sums_at + j * stride + s, width)
    for j in range(terms):
        for s, live in vectors(zero, m):
            place = factors_at + j * m + s
            total = load(zero, out, place, live) + load(zero, sums, sums_at + j * stride + s, width)
            store(total, out, place, live)


count_terms, horner, column_sums = inlined(_count_terms, types.intp), inlined(_horner), inlined(_column_sums)


def _series_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    groups, terms, m, is_symmetric, has_diagonal = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    out, cov, inverse, left, right, diagonal = data[0], data[1], data[2], data[3], data[4], data[5]
    modes = flush_subnormals()
    # Whole groups are shared out if there are enough, and else strips.
    parts = 1 + (step - 1) * (groups < 4 * step)
    for task in range(first, groups * parts, step):
        g = task // parts
        group = (g, g * terms * m, count_terms(left, right, g * terms * m, terms, m), m)
        for top in range(task % parts * STRIP_ROWS, m, parts * STRIP_ROWS):
            horner(out, (cov, inverse, left, right, is_symmetric), group, top, out, 0)
            for r in range(top, min(top + STRIP_ROWS, m) * has_diagonal):
                out[(g * m + r) * m + r] = diagonal[g * m + r]
    restore_subnormals(modes)


def series(
    run: Executor,
    out: Array,
    cov: Array,
    inverse_std: Array,
    hermite: Array,
    powers: tuple[int, int],
    diagonal: Array | None = None,
) -> None:
    """The edge between these `powers`, which if equal may have a `diagonal` in place of their own."""
    left, right = hermite[powers[0] - 1], hermite[powers[1] - 1]
    sizes = (*left.shape, powers[0] == powers[1], diagonal is not None)
    arrays = (out, cov, inverse_std, left, right, out if diagonal is None else diagonal)
    run.launch(traced(_series_loop), sizes, arrays, 4 * left.size * left.shape[2])


def _series_adjoint_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    groups, terms, m, is_symmetric, has_diagonal, stride = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]
    d_out, cov, inverse, left, right = data[0], data[1], data[2], data[3], data[4]
    d_cov, d_left, d_right, d_diagonal, sums = data[5], data[6], data[7], data[8], data[9]
    edge, scratch = (cov, inverse, left, right, is_symmetric), (sums, first * terms * stride, stride)
    modes = flush_subnormals()
    for g in range(first, groups * (first < _MOST_SHARES), min(step, _MOST_SHARES)):
        group = (g, g * terms * m, count_terms(left, right, g * terms * m, terms, m), m)
        # d_cov first holds the transposed seeds.
        for top in range(0, m, STRIP_ROWS):
            flip_strip(d_cov, d_out, g * m * m, m, top, is_symmetric)
        for r in range(m * has_diagonal):
            d_diagonal[g * m + r] += d_out[(g * m + r) * m + r]
            d_cov[(g * m + r) * m + r] = 0.0
        for side in range(2 - is_symmetric):
            out, factors, seeds = pick(side == 0, (d_left, right, d_cov), (d_right, left, d_out))
            column_sums(out, edge, group, factors, seeds, scratch)
        for top in range(0, m, STRIP_ROWS):
            horner(d_cov, edge, group, top, pick(is_symmetric != 0, d_cov, d_out), 1)
    restore_subnormals(modes)


def series_adjoint(
    run: Executor,
    d_out: Array,
    cov: Array,
    inverse_std: Array,
    hermite: Array,
    powers: tuple[int, int],
    d_diagonal: Array | None = None,
) -> None:
    """Add to the cotangents of `cov` and `hermite`, and to `d_diagonal`."""
    (_, groups, terms, m), d_hermite = hermite.shape, run.cotangent(hermite)
    stride, d_cov = m + -m % STRIP_ROWS, run.empty(*cov.shape)
    sides = [both[power - 1] for both in (hermite, d_hermite) for power in powers]
    sums = run.empty(min(groups, _MOST_SHARES), terms, stride)
    arrays = (d_out, cov, inverse_std, *sides[:2], d_cov, *sides[2:], sums if d_diagonal is None else d_diagonal, sums)
    sizes = (groups, terms, m, powers[0] == powers[1], d_diagonal is not None, stride)
    run.launch(traced(_series_adjoint_loop), sizes, arrays, 10 * cov.size * terms)
    contribute(run, cov, d_cov)
