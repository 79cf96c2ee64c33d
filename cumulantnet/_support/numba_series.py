"""The summed edge, sum_j left[j, r] right[j, s] rho[r, s]^(j + 1), and its derivatives."""

from cumulantnet._support.numba_lanes import VECTOR_BYTES, lane_count, load, store, view, zero_lanes
from cumulantnet._support.numba_machine import Array, Machine, Pointer

# Two vectors at a time, since each step of the series waits for the one before.
_SERIES_BYTES = 2 * VECTOR_BYTES


def _series_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    groups, terms, m = sizes[0], sizes[1], sizes[2]
    out, rho = view(data[0], (groups, m, m)), view(data[1], (groups, m, m))
    left, right = view(data[2], (groups, terms, m)), view(data[3], (groups, terms, m))
    zero = zero_lanes(out, _SERIES_BYTES)
    for g in range(groups):
        for r in range(first, m, step):
            for s in range(0, m, lane_count(zero)):
                live, total = m - s, zero
                rho_rs = load(zero, rho, (g, r, s), live)
                for j in range(terms - 1, -1, -1):
                    total = total * rho_rs + left[g, j, r] * load(zero, right, (g, j, s), live)
                store(total * rho_rs, out, (g, r, s), live)


def series(run: Machine, out: Array, rho: Array, left: Array, right: Array) -> None:
    run.launch(_series_loop, left.shape, (out, rho, left, right), 4 * left.size * left.shape[2])


def _series_adjoint_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    groups, terms, m = sizes[0], sizes[1], sizes[2]
    d_out, rho = view(data[0], (groups, m, m)), view(data[1], (groups, m, m))
    left, right = view(data[2], (groups, terms, m)), view(data[3], (groups, terms, m))
    d_rho, d_right = view(data[4], (groups, m, m)), view(data[5], (groups, terms, m))
    zero = zero_lanes(rho, _SERIES_BYTES)
    for g in range(first, groups, step):
        for s in range(0, m, lane_count(zero)):
            for r in range(m):
                live, slope = m - s, zero
                rho_rs, power = load(zero, rho, (g, r, s), live), load(zero, d_out, (g, r, s), live)
                for j in range(terms):
                    slope += (j + 1) * left[g, j, r] * load(zero, right, (g, j, s), live) * power
                    power = power * rho_rs
                    store(load(zero, d_right, (g, j, s), live) + left[g, j, r] * power, d_right, (g, j, s), live)
                store(load(zero, d_rho, (g, r, s), live) + 0.5 * slope, d_rho, (g, r, s), live)


def series_adjoint(run: Machine, d_out: Array, rho: Array, left: Array, right: Array, *cotangents: Array) -> None:
    """Add to (d_rho, d_right). d_rho gets half; the call for the transposed series adds the other half."""
    arrays = (d_out, rho, left, right, *cotangents)
    run.launch(_series_adjoint_loop, left.shape, arrays, 10 * left.size * left.shape[2])
