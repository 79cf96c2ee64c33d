"""Products of stacks of matrices outside a kernel's stages, by the library that is fastest on this machine."""

from typing import Any, Protocol

import torch
from torch import Tensor

from cumulantnet.runtime.base.modes import is_batched
from cumulantnet.runtime.kernels.backends import NUMBA, Backend


class Multiply(Protocol):
    def __call__(self, a: Tensor, b: Tensor, plus: Tensor | None = None, /) -> Tensor:
        """a @ b + plus, on stacks of equal length."""


def multiplier(backend: Backend) -> Multiply:
    if backend is NUMBA:
        from cumulantnet.runtime.kernels import torch_products  # loads numba, which the torch backend does without

        if not torch_products.is_faster():
            return _by_our_loop
    return _by_torch


def _by_torch(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    return torch.bmm(a, b) if plus is None else torch.baddbmm(plus, a, b)


def _by_our_loop(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    if not a.numel() or not b.numel():
        return _by_torch(a, b, plus)
    product: Tensor = _Product.apply(a, b)  # type: ignore[no-untyped-call]
    return product if plus is None else product + plus


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        from cumulantnet._support.numba_products import multiply
        from cumulantnet.runtime.kernels.compiled import TorchMachine

        ctx.save_for_backward(a, b)
        left, right = ((x if all(x.stride()) else x.contiguous()).numpy(force=True) for x in (a, b))
        machine = TorchMachine(left.dtype, (), torch.get_num_threads())
        product = machine.empty(*left.shape[:2], right.shape[2])
        multiply(machine, product, left, right)
        return torch.from_numpy(product)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (by_a, by_b) = ctx.saved_tensors, ctx.needs_input_grad
        multiply = _by_torch if is_batched(cotangent) else _by_our_loop
        return multiply(cotangent, b.mT) if by_a else None, multiply(a.mT, cotangent) if by_b else None
