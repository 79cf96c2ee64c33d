"""Products of stacks of matrices outside a kernel's stages, done as the backend does those inside."""

from typing import Any, Protocol

import torch
from torch import Tensor

from cumulantnet.runtime.backends.backends import NUMBA, Backend
from cumulantnet.runtime.base.modes import is_batched

_LEAST_WORK = 2**21  # multiplications, to repay a launch


class Multiply(Protocol):
    def __call__(self, a: Tensor, b: Tensor, plus: Tensor | None = None, /) -> Tensor:
        """a @ b + plus, on stacks of equal length."""


def multiplier(backend: Backend) -> Multiply:
    return _compiled if backend is NUMBA else _by_torch


def _by_torch(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    return torch.bmm(a, b) if plus is None else torch.baddbmm(plus, a, b)


def _compiled(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    if a.numel() * b.shape[2] < _LEAST_WORK:
        return _by_torch(a, b, plus)
    is_tracked = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    product: Tensor = _Product.apply(a, b) if is_tracked else _product(a, b)  # type: ignore[no-untyped-call]
    return product if plus is None else product.add_(plus)


def _product(a: Tensor, b: Tensor) -> Tensor:
    # These load numba, which the torch backend does without.
    from cumulantnet._support.numba_products import multiply
    from cumulantnet.runtime.backends.compiled import executor_for

    left, right = ((x if all(x.stride()) else x.contiguous()).numpy(force=True) for x in (a, b))
    product = a.new_empty(*a.shape[:2], b.shape[2])
    multiply(executor_for(left.dtype, ()), product.numpy(), left, right)
    return product


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _product(a, b)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (by_a, by_b) = ctx.saved_tensors, ctx.needs_input_grad
        multiply = _by_torch if is_batched(cotangent) else _compiled
        return multiply(cotangent, b.mT) if by_a else None, multiply(a.mT, cotangent) if by_b else None
