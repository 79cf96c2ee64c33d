"""W S W^T for a map that is given as a function of rows, such as a convolution."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from cumulantnet.runtime.base.arrays import reused_tensor
from cumulantnet.runtime.base.modes import is_transformed

Linear = Callable[[Tensor], Tensor]
# The temporaries of such a block stay in the cache, and in memory that the process has touched before.
_BLOCK_ENTRIES, _LEAST_ROWS = 2**19, 64


def mapped_covariance(linear: Linear, cov: Tensor) -> Tensor:
    return on_columns(linear, on_rows(linear, cov))


def from_live_rows(linear: Linear, outputs: int, cov: Tensor, live: Tensor) -> Tensor:
    """As `mapped_covariance`, where the units that are not `live` (groups, n) count as constant."""
    half = reused_tensor(cov, *live.shape, outputs)
    for own, is_live, rows in zip(cov, live, half, strict=True):
        rows.index_fill_(0, (~is_live).nonzero()[:, 0], 0)
        for units in is_live.nonzero()[:, 0].split(_rows_a_block(len(own))):
            rows.index_copy_(0, units, linear(own.index_select(0, units).mul_(is_live.to(own))))
    return on_columns(linear, half)


def on_rows(linear: Linear, rows: Tensor) -> Tensor:
    """From (groups, count, n) to (groups, count, m)."""
    return _in_blocks(lambda block: linear(block.flatten(0, 1)), rows, 1)


def on_columns(linear: Linear, half: Tensor) -> Tensor:
    """From S W^T to W S W^T. All groups are transposed as one matrix, for which torch has a far quicker loop."""

    def mapped(block: Tensor) -> Tensor:
        groups, n, count = block.shape
        columns = block.contiguous().view(groups * n, count).T.contiguous().view(count * groups, n)
        return linear(columns).reshape(count, groups, -1).transpose(0, 1).flatten(0, 1)

    return _in_blocks(mapped, half, 2)


def _rows_a_block(length: int) -> int:
    return max(_LEAST_ROWS, _BLOCK_ENTRIES // length)


def _in_blocks(mapped: Linear, stack: Tensor, axis: int) -> Tensor:
    """`mapped` gives a row for each group of a block and each place on this `axis`."""
    groups, count, size = len(stack), stack.shape[axis], _rows_a_block(stack.shape[3 - axis])
    if not stack.is_cpu or groups * count <= size:
        return mapped(stack).reshape(groups, count, -1).contiguous()
    parts = (mapped(block) for some in stack.split(max(1, size // count)) for block in some.split(size, axis))
    if (first := next(parts)).requires_grad or is_transformed():
        return torch.cat([first, *parts]).reshape(groups, count, -1)
    result, start = reused_tensor(first, groups * count, first.shape[1]), 0
    for part in itertools.chain([first], parts):
        result[start : start + len(part)] = part
        start += len(part)
    return result.reshape(groups, count, -1)
