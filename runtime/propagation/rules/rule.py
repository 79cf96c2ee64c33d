"""What a rule takes and gives, and what the rules on whole cumulants share.

Whole cumulants have one axis of groups, and are packed from order 3 on.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._support.interface import Shape
from cumulantnet.runtime.propagation.program import Value
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.state import LoweredMap, State
from cumulantnet.runtime.propagation.storage.whole import whole_state
from cumulantnet.runtime.statistics.packing import packed_size


class RuleResult(NamedTuple):
    state: State  # after the vertex
    entering_cov: Value | None = None  # the dense covariance before it, where that was formed


# Takes the state before the block's linear map, so that it can ask that map for only what it reads.
VertexRule = Callable[[Block, State, LoweredMap], RuleResult]


class VertexCost(NamedTuple):
    """For one group."""

    operations: int  # multiplications and additions outside of matrix products
    products: int = 0  # those inside them
    entries: int = 0  # of the temporaries that are alive at once
    saved: int = 0  # of those that a gradient keeps besides


def whole_shapes(block: Block, groups: int) -> list[Shape]:
    width = block.vertex.outputs + block.vertex.bypass
    return [(groups, *([width] * n if n < 3 else [packed_size(width, n)])) for n in range(1, block.order + 1)]


def on_whole_cumulants(
    block: Block,
    linear: LoweredMap,
    name: str,
    function: Callable[..., Sequence[Tensor]],
    entering: Sequence[Value],
    cost: VertexCost,
) -> RuleResult:
    """A rule that is one torch function of the cumulants that enter the vertex."""
    groups, noise = entering[0].shape[0], block.vertex.noise
    learns_noise = noise is not None and noise.requires_grad
    is_tracked = learns_noise or any(value.tracked for value in entering)
    outputs = linear.builder.compute_many(
        name,
        lambda *cumulants: tuple(function(*cumulants)[: block.order]),
        *entering,
        shapes=whole_shapes(block, groups),
        operations=groups * cost.operations,
        products=groups * cost.products,
        scratch=groups * (cost.entries + cost.saved * is_tracked),
        tracked=learns_noise,
    )
    return RuleResult(whole_state(outputs), entering[1] if len(entering) > 1 else None)


def gaussian_part(block: Block, state: State, linear: LoweredMap) -> list[Value]:
    """The mean and covariance, which is all that a closure takes and gives."""
    if block.order > 2:
        name = block.vertex.name
        raise CumulantNetError(f"{name} is closed at order 2, and gives no order {block.order}: use truncation=2")
    return state.whole(linear, 2)


def linearised(slope: Tensor, cov: Tensor) -> Tensor:
    """The first units through one matrix a row: `slope` is (groups, rows, length, length)."""
    shape, units = slope.shape[1:3], math.prod(slope.shape[1:3])
    for _ in range(2):
        mapped = slope.to(cov.dtype) @ cov[:, :units].unflatten(1, shape)
        cov = torch.cat([mapped.flatten(1, 2), cov[:, units:]], 1).mT
    return (cov + cov.mT) / 2


def with_own(new_mean: Tensor, own: Tensor, mean: Tensor, new_cov: Tensor) -> tuple[Tensor, Tensor]:
    """The new state, with each row's `own` covariance put in."""
    row_blocks(new_cov, *own.shape[1:3]).copy_(own)
    first = new_mean.flatten(1).to(mean.dtype)
    return torch.cat([first, mean[:, first.shape[1] :]], 1), new_cov


def row_blocks(cov: Tensor, rows: int, length: int) -> Tensor:
    """(groups, rows, length, length): a view of each row's own covariance."""
    block = cov[:, : rows * length, : rows * length].unflatten(2, (rows, length)).unflatten(1, (rows, length))
    return torch.diagonal(block, dim1=1, dim2=3).permute(0, 3, 1, 2)
