"""Matrix products from 10 x 10 upwards. A BLAS call costs more than a small product, and brings its own threads."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from cumulantnet._support.numba_lanes import HAS_AVX512, intrinsic, lane_count, load, store, zero_lanes
from cumulantnet._support.numba_machine import JIT_OPTIONS, Array, Machine, Pointer

# Six rows of a tile fill the registers, and a panel of the right factor stays in the first cache.
_TILE_BYTES = 256 if HAS_AVX512 else 64
_PANEL_DEPTH = 128
_BLOCK_ROWS = 264
# A right factor with more entries than this is unlikely to be in the second cache.
_CACHED_ENTRIES = 32_768


def _new_panel(_: Any, like: Any) -> Any:
    def lower(context: Any, builder: Any, *_: Any) -> Any:
        size = _PANEL_DEPTH * _TILE_BYTES * 8 // like.dtype.bitwidth
        panel = cgutils.alloca_once(builder, context.get_value_type(like.dtype), size=size)
        panel.align = 64
        return panel

    return like(like), lower


def _prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Ask for `pointer[index]` in the second cache. An address beyond the array does no harm."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address, word = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, word(0), word(2), word(1)])
        return context.get_dummy_value()

    return numba.types.none(pointer, index), lower


def _tiles(zero: Any, panel: Pointer, c: Any, a: Any, ahead: Any, shape: Any, adding: bool) -> None:
    """c (+)= a @ panel, six rows at a time. A matrix is (pointer, offset, row stride, column stride).

    Meanwhile it fetches the next panel, `ahead` = (pointer, offset, row stride, rows for each tile).
    """
    (out, c_at, c_row, _), (left, a_at, a_row, a_step), (rows, live, depth) = c, a, shape
    (right, b_at, b_row, pace), width, fetched = ahead, lane_count(zero), 0
    for i in range(0, rows, 6):
        for p in range(fetched, min(fetched + pace, depth)):
            for q in range(0, width, 8):
                prefetch(right, b_at + p * b_row + q + 7)
        fetched += pace
        # Rows past the end repeat the last one, and are not stored.
        last = rows - 1 - i
        a0 = a_at + i * a_row
        a1, a2, a3 = a0 + min(1, last) * a_row, a0 + min(2, last) * a_row, a0 + min(3, last) * a_row
        a4, a5 = a0 + min(4, last) * a_row, a0 + min(5, last) * a_row
        c0 = c1 = c2 = c3 = c4 = c5 = zero
        for k in range(depth):
            row, shift = load(zero, panel, k * width, width), k * a_step
            c0 += left[a0 + shift] * row
            c1 += left[a1 + shift] * row
            c2 += left[a2 + shift] * row
            c3 += left[a3 + shift] * row
            c4 += left[a4 + shift] * row
            c5 += left[a5 + shift] * row
        for j in range(min(6, last + 1)):
            at = c_at + (i + j) * c_row
            store(c0 + load(zero, out, at, live) if adding else c0, out, at, live)
            c0, c1, c2, c3, c4 = c1, c2, c3, c4, c5


def _blocks(zero: Any, share: Any, c: Any, a: Any, b: Any, table: Pointer, shape: Any, adding: bool) -> None:
    """c (+)= a @ b. Where b's column stride is 0, `table` gives the place of each of its entries."""
    (first, step), (rows, columns, depth), (right, b_at, b_row, b_step) = share, shape, b
    width, panel = lane_count(zero), new_panel(right)
    is_far = b_step == 1 and columns * depth > _CACHED_ENTRIES
    for i in range(0, rows, _BLOCK_ROWS):
        high = min(_BLOCK_ROWS, rows - i)
        pace = 6 * _PANEL_DEPTH // high + 1 if is_far else 0
        for k in range(0, depth, _PANEL_DEPTH):
            deep = min(_PANEL_DEPTH, depth - k)
            for j in range(0, columns, width):
                if step > 1 and (i // _BLOCK_ROWS + j // width) % step != first:
                    continue
                live = min(width, columns - j)
                for p in range(deep):
                    at = (k + p) * b_row + j * b_step
                    store(load(zero, right, b_at + at, live if b_step == 1 else 0), panel, p * width, width)
                    if b_step == 0:
                        for q in range(live):
                            panel[p * width + q] = right[b_at + table[at + j + q]]
                    elif b_step != 1:
                        for q in range(live):
                            panel[p * width + q] = right[b_at + at + q * b_step]
                c_block = (c[0], c[1] + i * c[2] + j, c[2], 1)
                a_block = (a[0], a[1] + i * a[2] + k * a[3], a[2], a[3])
                ahead = (right, b_at + k * b_row + j + step * width, b_row, pace)
                tiles(zero, panel, c_block, a_block, ahead, (high, live, deep), adding or k > 0)


def _product(share: Any, c: Any, a: Any, b: Any, table: Pointer, shape: Any, adding: bool) -> None:
    narrow = zero_lanes(c[0], 64)
    if shape[1] <= lane_count(narrow) or not HAS_AVX512:
        blocks(narrow, share, c, a, b, table, shape, adding)
    else:
        blocks(zero_lanes(c[0], _TILE_BYTES), share, c, a, b, table, shape, adding)


new_panel, prefetch = intrinsic(_new_panel), intrinsic(_prefetch)
_njit: Any = numba.njit
tiles, blocks, product = map(_njit(no_cpython_wrapper=True, **JIT_OPTIONS), (_tiles, _blocks, _product))


def _multiply_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    batches, shape, c_batch = sizes[0], (sizes[1], sizes[2], sizes[3]), sizes[5]
    by_batch = c_batch != 0 and batches >= step
    for batch in range(first if by_batch else 0, batches, step if by_batch else 1):
        c = (data[0], batch * c_batch, sizes[6], sizes[7])
        a = (data[1], batch * sizes[8], sizes[9], sizes[10])
        b = (data[2], batch * sizes[11], sizes[12], sizes[13])
        adding = sizes[4] != 0 or (c_batch == 0 and batch > 0)
        product((0, 1) if by_batch else (first, step), c, a, b, tables[0], shape, adding)


def multiply(run: Machine, c: Array, a: Array, b: Array, adding: bool = False) -> None:
    """c (+)= a @ b over stacks of matrices. A stack of one is shared, or, as c, takes the sum."""
    (_, rows, depth), columns, size = a.shape, c.shape[2], c.itemsize
    batches = max(len(a), len(b))
    sizes = [batches, rows, columns, depth, adding]
    for stack in (c, a, b):
        batch, row, column = stack.strides
        sizes += [batch // size if len(stack) > 1 else 0, row // size, column // size or 1]
    run.launch(_multiply_loop, sizes, (c, a, b), batches * rows * columns * depth)


def _descend_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    groups, rows, entries, out_rows, depth, columns = (
        sizes[0],
        sizes[1],
        sizes[2],
        sizes[3],
        sizes[4],
        sizes[5],
    )
    weight, by_row = (data[1], 0, sizes[6], sizes[7]), groups * rows >= step
    for g in range(groups):
        done = g * out_rows
        for row in range(rows):
            count = tables[4][row]
            if not by_row or (g * rows + row) % step == first:
                c = (data[0], done * columns, columns, 1)
                b = (data[2], (g * rows + row) * entries, columns, 0)
                product(
                    (0, 1) if by_row else (first, step),
                    c,
                    weight,
                    b,
                    tables[3],
                    (count, columns, depth),
                    False,
                )
            done += count


def descend(run: Machine, out: Array, weight: Array, source: Array, spread: Array, counts: Array) -> None:
    """Map one more index of a packed tensor, keeping the mapped indices sorted.

    Row R of `source` is packed over the indices still to be mapped, and `spread` lays it out as a matrix. The
    first `counts[R]` rows of `weight` times that matrix are the next rows of `out`.
    """
    strides = [stride // weight.itemsize for stride in weight.strides]
    sizes = [len(out), len(counts), source.shape[-1], out.shape[1], *spread.shape, *strides]
    run.launch(_descend_loop, sizes, (out, weight, source, spread, counts), out.size * len(spread))
