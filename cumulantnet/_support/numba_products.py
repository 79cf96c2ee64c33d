"""Matrix products from 10 x 10 upwards. A BLAS call costs more than a small product, and brings its own threads."""

from typing import Any, NamedTuple

import numba
from numba.core import cgutils

from cumulantnet._support.numba_executor import Array, Executor, Pointer
from cumulantnet._support.numba_lanes import (
    HAS_AVX512,
    VECTOR_BYTES,
    flush_subnormals,
    intrinsic,
    lane_count,
    load,
    prefetch,
    restore_subnormals,
    store,
    zero_lanes,
)
from cumulantnet._support.numba_tables import row_starts, run_starts
from cumulantnet._support.numba_tracing import RunningSum, fetch, inlined, named, pick, traced, vectors, when
from cumulantnet._support.numba_transposes import flip, mirror, reflect, unpack_blocks

# A tile of six rows fills the registers, and a panel of the right factor stays in the first cache.
_TILE_VECTORS = 4 if HAS_AVX512 else 2
_SIX, _VECTORS = range(6), range(_TILE_VECTORS)
_PANEL_DEPTH = 128 if HAS_AVX512 else 256
_BLOCK_ROWS = 264
_UNPACKED_COLUMNS = 256
# A right factor with more entries than this is unlikely to be in the second cache.
_CACHED_ENTRIES = 32_768
# What is computed of a product: all, the lower triangle and its mirror image, or the rows of a packed tensor.
_DENSE, _SYMMETRIC, _PACKED = 0, 1, 2


def _on_stack(_: Any, like: Any, nbytes: Any) -> Any:
    if not isinstance(nbytes, numba.types.IntegerLiteral):
        return None

    def lower(context: Any, builder: Any, *_: Any) -> Any:
        size = nbytes.literal_value * 8 // like.dtype.bitwidth
        memory = cgutils.alloca_once(builder, context.get_value_type(like.dtype), size=size)
        memory.align = 64
        return memory

    return like(like, nbytes), lower


def _tile(c: Any, a: Any, panel: Any, limits: Pointer, shape: Any, adding: Any) -> None:
    """Six rows of c (+)= a @ panel, in as few vectors as the longest needs. `limits` holds each row's start and end."""
    (out, c_at), (left, a_at, a_row, a_step), (right, b_row), (i, j, rows, depth) = c, a, panel, shape
    zero = zero_lanes(out, VECTOR_BYTES)
    width = lane_count(zero)
    # Rows past the end repeat the last one, and are not stored.
    places = [a_at + min(i + row, rows - 1) * a_row for row in _SIX]
    lengths = [limits[2 * (i + row) + 1] - j for row in _SIX]
    needed = min(max(*lengths), b_row)
    for last in _VECTORS:
        with when((needed > last * width) & (needed <= (last + 1) * width)):
            totals = [[RunningSum(zero) for _ in _VECTORS[: last + 1]] for _ in _SIX]
            for k in range(depth):
                row = [load(zero, right, k * b_row + v * width, width) for v in _VECTORS[: last + 1]]
                for place, sums in zip(places, totals, strict=True):
                    factor = left[place + k * a_step]
                    for total, vector in zip(sums, row, strict=True):
                        total += factor * vector
            starts = [c_at + limits[2 * (i + row)] + j for row in _SIX]
            entries = [
                (total, start + v * width, length - v * width)
                for sums, start, length in zip(totals, starts, lengths, strict=True)
                for v, total in enumerate(sums)
            ]
            is_full = min(*lengths) >= (last + 1) * width
            with when(is_full):
                with when(adding > 0):
                    for total, at, _ in entries:
                        total += load(zero, out, at, width)
                for total, at, _ in entries:
                    store(total, out, at, width)
            with when(is_full == 0):
                for total, at, live in entries:
                    with when(live > 0):
                        with when(adding > 0):
                            total += load(zero, out, at, live)
                        store(total, out, at, live)


def _pack(panel: Any, b: Any, k: Any, j: Any, depth: Any, live: Any) -> None:
    """Copy a block of b."""
    (out, width), (right, b_at, b_row, b_step) = panel, b
    zero, at = zero_lanes(out, VECTOR_BYTES), k * b_row + j * b_step
    with when(b_step == 1):
        is_full = live == _TILE_VECTORS * lane_count(zero)
        for p in range(depth * is_full):
            for q in (v * lane_count(zero) for v in _VECTORS):
                line = load(zero, right, b_at + at + p * b_row + q, lane_count(zero))
                store(line, out, p * width + q, lane_count(zero))
        for p in range(depth * (1 - is_full)):
            for q, lanes in vectors(zero, live):
                store(load(zero, right, b_at + at + p * b_row + q, lanes), out, p * width + q, lane_count(zero))
    with when(b_step != 1):
        # Lanes past the end are not stored, but stale ones could be subnormal, and so slow.
        for p in range(depth * (live % lane_count(zero) > 0)):
            store(zero, out, p * width + live - live % lane_count(zero), lane_count(zero))
        is_transposed = (b_row == 1) & (b_step > 1)
        with when(is_transposed):
            flip(out, 0, width, right, b_at + at, b_step, live, depth)
        for p in range(depth * (1 - is_transposed)):
            for q in range(live):
                out[p * width + q] = right[b_at + at + p * b_row + q * b_step]


def _product(
    share: Any, c: Any, a: Any, b: Any, table: Pointer, shape: Any, adding: Any, part: Any, leaps: Any
) -> None:
    """c (+)= a @ b. A matrix is (pointer, offset, row stride, column stride), and c has no column stride.

    For a packed c, `table` gives where each of its rows starts. `leaps` say how far on the next c, a and b lie.
    """
    (first, step), (rows, columns, depth) = share, shape
    (out, c_at, c_row), (left, a_at, a_row, a_step), (right, b_at, b_row, b_step) = c, a, b
    lanes = lane_count(zero_lanes(out, VECTOR_BYTES))
    width = min(_TILE_VECTORS, (columns + lanes - 1) // lanes) * lanes
    panel = (on_stack(out, _PANEL_DEPTH * _TILE_VECTORS * VECTOR_BYTES), width)
    limits = on_stack(table, 16 * (_BLOCK_ROWS + 6))
    is_symmetric, is_packed = part == _SYMMETRIC, part == _PACKED
    is_far = (b_step == 1) & (columns * depth > _CACHED_ENTRIES)
    for top in range(0, rows, _BLOCK_ROWS):
        high = min(_BLOCK_ROWS, rows - top)
        for i in range(high + 6):
            limits[2 * i], limits[2 * i + 1] = (top + i) * c_row, columns * (i < high)
        for i in range(high * is_symmetric):
            limits[2 * i + 1] = min(columns, (top + i) // lanes * lanes + lanes)
        for i in range(high * is_packed):
            limits[2 * i], limits[2 * i + 1] = table[top + i], table[top + i + 1] - table[top + i]
        pace = (6 * _PANEL_DEPTH // high + 1) * is_far
        # A thread keeps its columns of a symmetric product, since it overwrites their mirror image too.
        own = (first + top // _BLOCK_ROWS * (1 - is_symmetric)) % step
        end = columns - is_symmetric * (columns - top - high)
        for k in range(0, depth, _PANEL_DEPTH):
            deep, a_block = min(_PANEL_DEPTH, depth - k), (left, a_at + top * a_row + k * a_step, a_row, a_step)
            # While the tiles of this block are computed, each asks for a piece of the next block's matrices.
            slabs = zip(
                (out, left, right),
                ((c_at, 0), (a_at + k * a_step, a_step), (b_at + k * b_row, b_row)),
                (c_row * (1 - is_packed), a_row, 0),
                (c_at, a_at, b_at),
                leaps,
                strict=True,
            )
            tiles = ((high + 5) // 6 * ((end + width - 1) // width) * (4 - is_symmetric) + 3) // 4
            streams = []
            for pointer, (at, by_depth), by_row, origin, leap in slabs:
                deeper = (at + top * by_row + deep * by_depth, min(_PANEL_DEPTH, depth - k - deep) * by_depth)
                lower = (origin + (top + high) * by_row, min(_BLOCK_ROWS, rows - top - high) * by_row)
                start, size = pick(k + deep < depth, deeper, pick(top + high < rows, lower, (origin + leap, leap)))
                size = size * (size <= _CACHED_ENTRIES)
                streams.append((pointer, RunningSum(start), start + size, (size // tiles + 16) & -16))
            for j in range(own * width, end, step * width):
                pack(panel, b, k, j, deep, min(width, columns - j))
                ahead = b_at + k * b_row + j + step * width
                for i in range(is_symmetric * max(j - top, 0), high, 6):
                    for p in range(i // 6 * pace, min((i // 6 + 1) * pace, deep)):
                        for q in range(0, width, 8):
                            prefetch(right, ahead + p * b_row + q + 7)
                    for pointer, start, stop, piece in streams:
                        fetch(pointer, start, min(start + piece, stop))
                        start += piece
                    tile((out, c_at), a_block, panel, limits, (i, j, high, deep), adding + k)
                with when(is_symmetric & (k + deep == depth)):
                    reflect(out, c_at, c_row, top, top + high, j, j + width)


on_stack = intrinsic(prefer_literal=True)(_on_stack)
tile, pack, product = inlined(_tile), inlined(_pack), inlined(_product)


class ProductSizes(NamedTuple):
    """What a loop must know of c (+)= a @ b. Strides are in entries: to the next matrix, row and column."""

    batches: int
    rows: int
    columns: int
    depth: int
    adding: int
    part: int
    c_batch: int
    c_row: int
    a_batch: int
    a_row: int
    a_step: int
    b_batch: int
    b_row: int
    b_step: int


def product_sizes(c: Array, a: Array, b: Array, adding: bool, part: int = _DENSE) -> ProductSizes:
    (_, rows, depth), size, strides = a.shape, c.itemsize, []
    for stack in (c, a, b):
        batch, row, column = stack.strides
        strides += [batch // size if len(stack) > 1 else 0, row // size, column // size or 1]
    del strides[2]  # the rows of c are contiguous
    return ProductSizes(max(len(a), len(b)), rows, b.shape[2], depth, adding, part, *strides)


def _multiply_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    at = named(ProductSizes, sizes)
    shape, starts = (at.rows, at.columns, at.depth), tables[3]
    by_batch = (at.c_batch != 0) & (at.batches >= step)
    (start, stride), share = pick(by_batch, (first, step), (0, 1)), pick(by_batch, (0, 1), (first, step))
    modes = flush_subnormals()
    for batch in range(start, at.batches, stride):
        c = (data[0], batch * at.c_batch, at.c_row)
        a = (data[1], batch * at.a_batch, at.a_row, at.a_step)
        b = (data[2], batch * at.b_batch, at.b_row, at.b_step)
        has_next = (stride == 1) * (batch + 1 < at.batches)
        leaps = (at.c_batch * has_next, at.a_batch * has_next, at.b_batch * has_next)
        product(share, c, a, b, starts, shape, at.adding + (at.c_batch == 0) * batch, at.part, leaps)
    restore_subnormals(modes)


def _launch_product(run: Executor, arrays: tuple[Array, ...], adding: bool, part: int) -> None:
    c, a, b, _ = arrays
    sizes = product_sizes(c, a, b, adding, part)
    run.launch(traced(_multiply_loop), sizes, arrays, sizes.batches * sizes.rows * sizes.columns * sizes.depth)


def multiply(run: Executor, c: Array, a: Array, b: Array, adding: bool = False, symmetric: bool = False) -> None:
    """c (+)= a @ b over stacks of matrices. A stack of one is shared, or, as c, takes the sum.

    Of a `symmetric` result only the lower triangle is computed. It is neither added nor summed.
    """
    if not run.borrow_product(c, a, b, adding, symmetric):
        _launch_product(run, (c, a, b, c), adding, _SYMMETRIC if symmetric else _DENSE)
    elif symmetric:
        mirror(run, c)


def multiply_packed(run: Executor, out: Array, source: Array, weight: Array, starts: Array) -> None:
    """Map the last index of a packed tensor. Of row R of source @ weight.T, `out` takes starts[R] to starts[R + 1]."""
    _launch_product(run, (out[:, None], source, weight.T[None], starts), False, _PACKED)


class _ModeSizes(NamedTuple):
    groups: int
    rows: int  # of the source, each a packed tensor of so many `entries`
    entries: int
    out_rows: int
    n: int
    blocks: int  # of columns, of which so many are unpacked `at_once`, into rows that lie a `stride` apart
    at_once: int
    stride: int
    shares: int
    weight_row: int
    weight_step: int


def _mode_product_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    at = named(_ModeSizes, sizes)
    out, weight, source = data[0], (data[1], 0, at.weight_row, at.weight_step), data[2]
    scratch, starts, edges, runs = (data[3], first * at.n * at.stride, at.stride), tables[4], tables[5], tables[6]
    columns, parts = edges[at.blocks], (at.blocks + at.at_once - 1) // at.at_once
    for task in range(first, at.groups * at.rows * parts * (first < at.shares), min(step, at.shares)):
        line, low = task // parts, task % parts * at.at_once
        high, top = min(low + at.at_once, at.blocks), starts[line % at.rows]
        count = starts[line % at.rows + 1] - top
        unpack_blocks(scratch, source, line * at.entries, edges, runs, at.n, low, high)
        c = (out, (line // at.rows * at.out_rows + top) * columns + edges[low], columns)
        shape, leaps = (count, edges[high] - edges[low], at.n), (count * columns * (parts == 1), 0, 0)
        product((0, 1), c, weight, (*scratch, 1), starts, shape, 0, _DENSE, leaps)


def mode_product(run: Executor, out: Array, weight: Array, source: Array, mapped: int, remaining: int) -> None:
    """Map one more index of a packed tensor, keeping the `mapped` indices sorted.

    Row R of `source` is packed over the `remaining` indices, and is unpacked to a matrix, some columns at a time.
    The first rows of `weight` times that matrix are the rows of `out` whose tuples begin with R.
    """
    (m, n), work = weight.shape, out.size * weight.shape[1]
    starts, edges, at_once = row_starts(m, mapped), row_starts(n, remaining - 2), max(1, _UNPACKED_COLUMNS // n)
    # An odd number of cache lines, or a column would fall into few of the cache's sets.
    stride, shares = (min(at_once * n, out.shape[2]) + 15) // 32 * 32 + 16, run.threads_for(work)
    shape = len(out), len(starts) - 1, source.shape[-1], out.shape[1], n, len(edges) - 1
    sizes = _ModeSizes(*shape, at_once, stride, shares, *(step // weight.itemsize for step in weight.strides))
    arrays = out, weight, source, run.empty(shares, n, stride), starts, edges, run_starts(n, remaining)
    run.launch(traced(_mode_product_loop), sizes, arrays, work)
