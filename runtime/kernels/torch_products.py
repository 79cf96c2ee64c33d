"""Large matrix products of compiled stages, done by torch's library where that is faster than our loop."""

from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import binding

from cumulantnet._support.numba_lanes import HAS_AVX512

Array = np.ndarray[Any, Any]

# A library needs long sides to repay its packing, and about this many multiplications to repay the call.
_LEAST_SIDE, _LEAST_WORK = 64, 2**22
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
    return bool(min(rows, depth, columns) >= _LEAST_SIDE and rows * depth * columns >= _LEAST_WORK)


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
