"""The matrix product of a replay. Without Python around it, a 10 x 10 product would mostly be planning its blocks."""

from cumulantnet._support.numba_executor import Array, Executor, Pointer
from cumulantnet._support.numba_lanes import VECTOR_BYTES, lane_count, load, store, zero_lanes
from cumulantnet._support.numba_products import on_stack
from cumulantnet._support.numba_tracing import RunningSum, traced, vectors, when

# Past these sizes of one product, the wide tiles of the general loop repay its planning.
_MOST_DEPTH, _MOST_WORK = 128, 2**13
_TILE = range(4)


def is_small(a: Array, b: Array) -> bool:
    (_, rows, depth), columns = a.shape, b.shape[2]
    return bool(depth <= _MOST_DEPTH and rows * depth * columns <= _MOST_WORK)


def _small_product_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    c, a, b = data[0], data[1], data[2]
    batches, rows, columns, depth, adding = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    c_batch, c_row, a_batch, a_row, a_step = sizes[5], sizes[6], sizes[8], sizes[9], sizes[10]
    b_batch, b_row, b_step = sizes[11], sizes[12], sizes[13]
    zero, panel = zero_lanes(c, VECTOR_BYTES), on_stack(c, _MOST_DEPTH * VECTOR_BYTES)
    width = lane_count(zero)
    for j, live in vectors(zero, columns):
        for batch in range(batches):
            with when((batch == 0) + (b_batch != 0) > 0):
                b_at = batch * b_batch + j * b_step
                for k in range(depth):  # unused lanes are cleared, since stale ones could be subnormal, and so slow
                    store(load(zero, b, b_at + k * b_row, live * (b_step == 1)), panel, k * width, width)
                for k in range(depth * (b_step != 1)):
                    for q in range(min(live, width)):
                        panel[k * width + q] = b[b_at + k * b_row + q * b_step]
            for i in range(0, rows, len(_TILE)):
                # Rows past the end repeat the last one, and are not stored.
                places = [batch * a_batch + min(i + row, rows - 1) * a_row for row in _TILE]
                totals = [RunningSum(zero) for _ in _TILE]
                for k in range(depth):
                    line = load(zero, panel, k * width, width)
                    for place, total in zip(places, totals, strict=True):
                        total += a[place + k * a_step] * line
                for row, total in enumerate(totals):
                    with when(i + row < rows):
                        at = batch * c_batch + (i + row) * c_row + j
                        with when(adding + (c_batch == 0) * batch > 0):
                            total += load(zero, c, at, live)
                        store(total, c, at, live)


def multiply(run: Executor, c: Array, a: Array, b: Array, adding: bool) -> None:
    """As `numba_products.multiply`, for matrices that are small."""
    sizes = [max(len(a), len(b)), a.shape[1], b.shape[2], a.shape[2], adding]
    for stack in (c, a, b):
        batch, row, column = (stride // c.itemsize for stride in stack.strides)
        sizes += [batch * (len(stack) > 1), row, column]
    run.launch(traced(_small_product_loop), sizes, (c, a, b), 0)
