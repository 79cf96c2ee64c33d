"""Large matrix products of compiled stages, done by torch's library where that is faster than our loop."""

import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import binding

from cumulantnet._support.numba_executor import Pointer, native
from cumulantnet._support.numba_lanes import HAS_AVX512, flush_subnormals, restore_subnormals
from cumulantnet.runtime.backends import torch_threads

Array = np.ndarray[Any, Any]

# A library needs long sides to repay its packing, and about this many multiplications to repay the call.
_LEAST_SIDE, _LEAST_WORK = 64, 2**22
# Ours never repacks the left factor, which wins where so few columns reuse its rows.
_MOST_NARROW = 128
# A symmetric product goes in strips that end at the diagonal. Fewer strips would waste what the library gains.
_STRIP_ROWS, _FEWEST_STRIPS = 128, 4


@cache
def is_faster() -> bool:
    """MKL uses AVX-512 on Intel's processors alone. A rule, since timing would let the rounding vary between runs."""
    return not (HAS_AVX512 and binding.get_host_cpu_name().startswith("znver"))


def is_large(a: Array, b: Array, symmetric: bool) -> bool:
    (_, rows, depth), columns = a.shape, b.shape[2]
    if symmetric and rows < _FEWEST_STRIPS * _STRIP_ROWS:
        return False
    if columns <= _MOST_NARROW and a.strides[2] == a.itemsize:
        return False
    return bool(min(rows, depth, columns) >= _LEAST_SIDE and rows * depth * columns >= _LEAST_WORK)


def _modes_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    """Flush subnormal numbers and note the modes in `sizes[first]`, or else restore what is noted there."""
    if sizes[first] < 0:
        sizes[first] = flush_subnormals()
    else:
        restore_subnormals(sizes[first])


@contextmanager
def _without_subnormals() -> Iterator[None]:
    """On all of torch's threads. The covariances of nearly dead units would slow a product down five times."""
    threads, toggle = torch.get_num_threads(), native(_modes_loop, np.dtype(float))
    modes = array.array("q", [-1] * threads)
    pointers = [modes.buffer_info()[0]] * 3

    def toggle_all() -> None:
        if threads > 1 and torch_threads.is_usable():
            torch_threads.share(toggle, threads, pointers)
        else:
            toggle(0, 1, *pointers)

    try:
        toggle_all()
        yield
    finally:
        if modes[0] >= 0:
            toggle_all()


@_without_subnormals()
def multiply(c: Array, a: Array, b: Array, adding: bool, symmetric: bool) -> None:
    """As `numba_products.multiply`, but a `symmetric` result is not mirrored."""
    for i in range(max(len(a), len(b))):
        out, left, right = (torch.from_numpy(stack[i % len(stack)]) for stack in (c, a, b))
        if not symmetric:
            out.addmm_(left, right, beta=int(adding or i >= len(c)))
            continue
        for top in range(0, len(out), _STRIP_ROWS):
            end = top + _STRIP_ROWS
            out[top:end, :end].addmm_(left[top:end], right[:, :end], beta=0)
