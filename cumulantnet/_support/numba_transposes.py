"""Transposes, in blocks of 4 x 4 that stay in registers. A matrix is a pointer, an offset and a row stride."""

from typing import Any

from cumulantnet._support.numba_executor import Array, Executor, Pointer
from cumulantnet._support.numba_lanes import VECTOR_BYTES, four_lanes, interleave, load, store, zero_lanes
from cumulantnet._support.numba_tracing import fetch, inlined, traced, vectors, when

FOUR = range(4)
STRIP_ROWS = 16  # a whole number of cache lines and of vectors, once transposed
_WIDEST_FETCHED = 256


def _flip(out: Pointer, to: Any, out_row: Any, source: Pointer, at: Any, row: Any, rows: Any, columns: Any) -> None:
    """out[j, i] = source[i, j]."""
    zero, whole_rows, whole_columns = four_lanes(out), rows - rows % 4, columns - columns % 4
    for j in range(0, whole_columns, 4):
        for i in range(0, whole_rows, 4):
            lines = [load(zero, source, at + (i + k) * row + j, 4) for k in FOUR]
            for _ in (0, 1):
                lines = [interleave(lines[k // 2], lines[k // 2 + 2], k % 2) for k in FOUR]
            for k in FOUR:
                store(lines[k], out, to + (j + k) * out_row + i, 4)
    for i in range(whole_rows, rows):
        for j in range(whole_columns):
            out[to + j * out_row + i] = source[at + i * row + j]
    for j in range(whole_columns, columns):
        for i in range(rows):
            out[to + j * out_row + i] = source[at + i * row + j]


def _reflect(matrix: Pointer, at: Any, row: Any, top: Any, bottom: Any, left: Any, right: Any) -> None:
    """Copy what a block of a square matrix has below the diagonal to its place above."""
    # A strip fills whole cache lines at once. At a width like 1024, a line would not last until its next part.
    for strip in range(max(top, left), bottom, STRIP_ROWS):
        rows, edge = min(STRIP_ROWS, bottom - strip), min(strip, right)
        flip(matrix, at + left * row + strip, row, matrix, at + strip * row + left, row, rows, edge - left)
        for i in range(strip, strip + rows * (edge < right), 4):
            end = min(i + 4, bottom)
            flip(matrix, at + edge * row + i, row, matrix, at + i * row + edge, row, end - i, min(i, right) - edge)
            for j in range(i, min(end, right)):
                for k in range(j + 1, end):
                    matrix[at + j * row + k] = matrix[at + k * row + j]


def fetch_next(pointer: Pointer, at: Any, m: Any, top: Any, bottom: Any) -> None:
    """Ask for these rows of the square matrix that follows the one `at` this place, if the cache can hold it."""
    fetch(pointer, at + (m + top) * m, at + (m + bottom) * m * (m <= _WIDEST_FETCHED))


def _flip_strip(out: Pointer, source: Pointer, at: Any, m: Any, top: Any, is_summed: Any) -> None:
    """The rows from `top` of the transpose of a square matrix, with its own added if `is_summed`."""
    rows, zero = min(STRIP_ROWS, m - top), zero_lanes(out, VECTOR_BYTES)
    for left in range(0, m, STRIP_ROWS):
        for matrices in (out, source):
            fetch_next(matrices, at, m, top + left * rows // m, top + min(left + STRIP_ROWS, m) * rows // m)
        flip(out, at + top * m + left, m, source, at + left * m + top, m, min(STRIP_ROWS, m - left), rows)
    with when(is_summed != 0):
        for i, live in vectors(zero, rows * m):
            place = at + top * m + i
            store(load(zero, out, place, live) + load(zero, source, place, live), out, place, live)


def _unpack_blocks(
    matrix: Any, packed: Pointer, at: Any, edges: Pointer, runs: Pointer, n: Any, low: Any, high: Any
) -> None:
    """Some columns of a packed tensor as the matrix [i, other indices].

    In a block of columns, between two `edges`, only the last index varies. Its rows are `runs` of the tensor, but
    for the upper half of the square on top, which is symmetric.
    """
    (out, origin, stride), zero = matrix, zero_lanes(packed, VECTOR_BYTES)
    for block in range(low, high):
        to, length = origin + edges[block] - edges[low], edges[block + 1] - edges[block]
        for j, live in vectors(zero, length):
            for i in range(j, n):
                store(load(zero, packed, at + runs[block * n + i] + j, live), out, to + i * stride + j, live)
        reflect(out, to, stride, 0, length, 0, length)


flip, reflect = inlined(_flip), inlined(_reflect)
flip_strip, unpack_blocks = inlined(_flip_strip), inlined(_unpack_blocks)


def _transpose_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    groups, m, is_summed = sizes[0], sizes[1], sizes[2]
    strips = (m + STRIP_ROWS - 1) // STRIP_ROWS
    for task in range(groups * strips * first // step, groups * strips * (first + 1) // step):
        flip_strip(data[0], data[1], task // strips * m * m, m, task % strips * STRIP_ROWS, is_summed)


def transpose(run: Executor, out: Array, source: Array, summed: bool = False) -> None:
    """out[g, r, s] = source[g, s, r], plus source[g, r, s] if `summed`."""
    run.launch(traced(_transpose_loop), (*out.shape[:2], summed), (out, source), 8 * out.size)


def _mirror_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    groups, m = sizes[0], sizes[1]
    for g in range(groups):
        for left in range(first * STRIP_ROWS, m, step * STRIP_ROWS):
            reflect(data[0], g * m * m, m, 0, m, left, left + STRIP_ROWS)


def mirror(run: Executor, matrices: Array) -> None:
    """Copy each lower triangle to the upper one."""
    run.launch(traced(_mirror_loop), matrices.shape[:2], (matrices,), 4 * matrices.size)
