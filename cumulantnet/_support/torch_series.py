"""The summed edge. Autograd would keep a matrix for each term; these two functions are each other's derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cumulantnet._support.gaussian_series import LEAST_SIFTED_WIDTH, LINEAR_TERMS

_CACHED_ENTRIES = 2**17  # a block of this size stays in the processor's cache through all terms
_COPY_TERMS = 12  # cutting a block out and putting it back takes as long as so many terms


def series(rho: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """sum_j left[j, r] right[j, s] rho[r, s]^(j + 1)."""
    return rho * _power_sum(rho, left, right)


def _power_sum(rho: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """sum_j left[j, r] right[j, s] rho[r, s]^j."""
    return _PowerSum.run(rho, left, right)


def _slope(rho: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The derivative of `_power_sum` by rho."""
    if left.shape[1] == 1:
        return torch.zeros_like(rho)
    counts = torch.arange(1, left.shape[1], dtype=left.dtype, device=left.device)
    return _power_sum(rho, counts[:, None] * left[:, 1:], right[:, 1:])


def _is_small(rho: Tensor, factors: Tensor) -> bool:
    """Whether all terms at once cost less than two calls for each."""
    return rho.numel() <= 2**11 and rho.numel() * factors.shape[1] <= _CACHED_ENTRIES


def _powers(rho: Tensor, terms: int) -> Tensor:
    return torch.cat([torch.ones_like(rho)[:, None], rho[:, None].expand(-1, terms - 1, -1, -1)], 1).cumprod(1)


def _horner(rho: Tensor, left: Tensor, right: Tensor) -> Tensor:
    *lower, (left_j, right_j) = zip(left[..., None].unbind(1), right[:, :, None].unbind(1), strict=True)
    total = left_j * right_j
    in_place = not torch._C._are_functorch_transforms_active()
    for left_j, right_j in reversed(lower):
        total = total.mul_(rho).addcmul_(left_j, right_j) if in_place else torch.addcmul(total * rho, left_j, right_j)
    return total


def _in_blocks(rho: Tensor, left: Tensor, right: Tensor) -> Tensor:
    groups, m, n = rho.shape
    if not rho.is_cpu or rho.numel() <= _CACHED_ENTRIES:
        return _horner(rho, left, right)
    if groups > 1:
        parts = zip(*(tensor.split(max(1, _CACHED_ENTRIES // (m * n))) for tensor in (rho, left, right)), strict=True)
        return torch.cat([_in_blocks(*part) for part in parts])
    rows = max(1, _CACHED_ENTRIES // n)
    return torch.cat([_horner(*part, right) for part in zip(rho.split(rows, 1), left.split(rows, 2), strict=True)], 1)


def _bent_units(factors: Tensor) -> Tensor:
    """(groups, count): the units that have later terms. Others fill up the groups with fewer."""
    is_bent = factors[:, LINEAR_TERMS:].abs().amax(1) != 0
    return is_bent.argsort(dim=1, descending=True, stable=True)[:, : int(is_bent.sum(1).max())]


def _by_bent_units(rho: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Only two units that both bend need more than the first terms."""
    (_, m, n), terms, rows, columns = rho.shape, left.shape[1], _bent_units(left), _bent_units(right)
    if rows.shape[1] * columns.shape[1] * (terms + _COPY_TERMS) >= m * n * (terms - LINEAR_TERMS):
        return _in_blocks(rho, left, right)
    places = rows[..., None] * n + columns[:, None]
    block = rho.flatten(1).gather(1, places.flatten(1)).view(places.shape)
    block = _in_blocks(block, left.take_along_dim(rows[:, None], 2), right.take_along_dim(columns[:, None], 2))
    first = _in_blocks(rho, left[:, :LINEAR_TERMS], right[:, :LINEAR_TERMS])
    return first.flatten(1).scatter_(1, places.flatten(1), block.flatten(1)).view(rho.shape)


def are_readable(*tensors: Tensor) -> bool:
    """Not under torch.func, nor in a vectorised Jacobian, where one tensor stands for many."""
    is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))
    return not (is_batched or torch._C._are_functorch_transforms_active())


class _OfThreeTensors(torch.autograd.Function):
    generate_vmap_rule = True

    @classmethod
    def run(cls, *inputs: Tensor) -> Tensor:
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        function: Callable[..., Tensor] = cls.apply if is_tracked else cls.forward
        return function(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)


class _PowerSum(_OfThreeTensors):
    @staticmethod
    def forward(rho: Tensor, left: Tensor, right: Tensor) -> Tensor:
        if _is_small(rho, left):
            return (left[..., None] * right[:, :, None] * _powers(rho, left.shape[1])).sum(1)
        is_large = rho.numel() >= _CACHED_ENTRIES and rho.shape[1] >= LEAST_SIFTED_WIDTH
        # A GPU would have to wait for the count of the units.
        if is_large and left.shape[1] > LINEAR_TERMS and rho.is_cpu and are_readable(rho, left, right):
            return _by_bent_units(rho, left, right)
        return _in_blocks(rho, left, right)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        rho, left, right = ctx.saved_tensors
        d_left, d_right = _RowSums.run(rho, d_out, right), _RowSums.run(rho.mT, d_out.mT, left)
        return d_out * _slope(rho, left, right), d_left, d_right

    @staticmethod
    def jvp(ctx: Any, d_rho: Tensor, d_left: Tensor, d_right: Tensor) -> Tensor:
        rho, left, right = ctx.saved_tensors
        return d_rho * _slope(rho, left, right) + _power_sum(rho, d_left, right) + _power_sum(rho, left, d_right)


class _RowSums(_OfThreeTensors):
    """sums[j, r] = sum_s weight[r, s] right[j, s] rho[r, s]^j."""

    @staticmethod
    def forward(rho: Tensor, weight: Tensor, right: Tensor) -> Tensor:
        if _is_small(rho, right):
            return (weight[:, None] * right[:, :, None] * _powers(rho, right.shape[1])).sum(3)
        sums = []
        for j, right_j in enumerate(right[:, :, None].unbind(1)):
            if j:  # in place after the first, or the small sums would pin a freed matrix each in the heap
                weight = weight.mul_(rho) if j > 1 else weight * rho
            sums.append(torch.bmm(right_j, weight.mT))
        return torch.cat(sums, 1)

    @staticmethod
    def backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor, ...]:
        rho, weight, right = ctx.saved_tensors
        d_right = _RowSums.run(rho.mT, weight.mT, d_sums)
        return weight * _slope(rho, d_sums, right), _power_sum(rho, d_sums, right), d_right

    @staticmethod
    def jvp(ctx: Any, d_rho: Tensor, d_weight: Tensor, d_right: Tensor) -> Tensor:
        rho, weight, right = ctx.saved_tensors
        counts = torch.arange(right.shape[1], dtype=right.dtype, device=right.device)
        by_rho = counts[:, None] * _RowSums.run(rho, weight * d_rho, right.roll(-1, 1)).roll(1, 1)
        return by_rho + _RowSums.run(rho, d_weight, right) + _RowSums.run(rho, weight, d_right)
