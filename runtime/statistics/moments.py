"""Moments and cumulants into each other, on packed tensors with any leading axes.

A series is a list that holds order n at index n, all of them packed. Index 0 has a last axis of length 1.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.statistics.packing import index_tuples, insertions, multiplicities, packed_size

# A dense cumulant and its batch axes must fit in the 64 axes that numpy and torch allow.
_HIGHEST_ORDER = 60
_BLOCK_ENTRIES = 2**20


def checked_order(order: Any) -> int:
    if whole_number(order, "order") > _HIGHEST_ORDER:
        raise CumulantNetError(f"order {order} is too high: a tensor can have an order of at most {_HIGHEST_ORDER}")
    return int(order)


def series_bytes(width: int, order: int) -> int:
    """The size of orders 0 to `order` together, in float64."""
    return 8 * packed_size(width + 1, order)


def working_bytes(width: int, order: int) -> int:
    """A bound on the index tables and intermediates that this module's functions need for one series."""
    return (3 * order + 8) * series_bytes(width, order)


def symmetric_product(left: Tensor, left_order: int, right: Tensor, right_order: int, width: int) -> Tensor:
    """The outer product, averaged over all permutations of its indices.

    An entry times its multiplicity is a coefficient of the polynomial T(t, ..., t), and polynomials multiply.
    """
    if right_order > left_order:
        return symmetric_product(right, right_order, left, left_order, width)
    if right_order == 0:
        return left * right
    order = left_order + right_order
    left, right = (
        left * _multiplicities(left, width, left_order),
        right * _multiplicities(right, width, right_order),
    )
    batch = torch.broadcast_shapes(left.shape[:-1], right.shape[:-1])
    product = left.new_zeros(*batch, packed_size(width, order))
    tables = [insertions(width, lower) for lower in range(left_order, order)]
    first, *others = index_tuples(width, right_order).T
    rows = max(1, _BLOCK_ENTRIES // (math.prod(batch) * right.shape[-1]))
    for start in range(0, left.shape[-1], rows):
        positions = tables[0][start : start + rows].take(first, axis=1)
        for table, index in zip(tables[1:], others, strict=True):
            positions = table[positions, index]
        terms = left[..., start : start + rows, None] * right[..., None, :]
        product.index_add_(-1, torch.as_tensor(positions.ravel(), device=left.device), terms.flatten(-2))
    return product / _multiplicities(product, width, order)


def shifted_moments(moments: Sequence[Tensor], shift: Tensor) -> list[Tensor]:
    """The moments (or power sums) of x + shift from those of x: the binomial theorem by Horner's rule."""
    shifted = []
    for order in range(len(moments)):
        total = moments[0]
        for lower in range(order):
            step = shift * ((lower + 1) / (order - lower))
            total = moments[lower + 1] + symmetric_product(total, lower, step, 1, shift.shape[-1])
        shifted.append(total)
    return shifted


def moments_from_cumulants(cumulants: Sequence[Tensor], highest: int) -> list[Tensor]:
    """m_n = sum_k C(n - 1, k - 1) Sym(kappa_k m_(n-k)). Cumulants beyond the series count as zero."""
    moments = [torch.ones_like(cumulants[1][..., :1])]
    for order in range(1, highest + 1):
        first, *others = range(1, min(order + 1, len(cumulants)))
        terms = (_recursion_term(cumulants, moments, order, legs) for legs in others)
        moments.append(sum(terms, _recursion_term(cumulants, moments, order, first)))
    return moments


def cumulants_from_central_moments(moments: Sequence[Tensor]) -> list[Tensor]:
    """The same recursion, solved for kappa_n. The mean is zero, which removes its first and last terms."""
    cumulants = [torch.zeros_like(moments[0]), torch.zeros_like(moments[1])]
    for order in range(2, len(moments)):
        terms = (_recursion_term(cumulants, moments, order, legs) for legs in range(2, order - 1))
        cumulants.append(moments[order] - sum(terms))
    return cumulants


def k_statistics(cumulants: Sequence[Tensor], count: float) -> list[Tensor]:
    """Fisher's unbiased estimates to order 4, from the plug-in cumulants of `count` samples."""
    n, unbiased = count, list(cumulants)
    if len(cumulants) > 2:
        unbiased[2] = cumulants[2] * (n / (n - 1))
    if len(cumulants) > 3:
        unbiased[3] = cumulants[3] * (n**2 / ((n - 1) * (n - 2)))
    if len(cumulants) > 4:
        pairs = symmetric_product(cumulants[2], 2, cumulants[2], 2, cumulants[1].shape[-1])
        unbiased[4] = ((n + 1) * cumulants[4] + 6 * pairs) * (n**2 / ((n - 1) * (n - 2) * (n - 3)))
    return unbiased


def _recursion_term(cumulants: Sequence[Tensor], moments: Sequence[Tensor], order: int, legs: int) -> Tensor:
    product = symmetric_product(cumulants[legs], legs, moments[order - legs], order - legs, cumulants[1].shape[-1])
    return float(math.comb(order - 1, legs - 1)) * product


def _multiplicities(like: Tensor, width: int, order: int) -> Tensor:
    return torch.as_tensor(multiplicities(width, order), dtype=like.dtype, device=like.device)
