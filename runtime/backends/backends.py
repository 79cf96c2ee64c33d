"""A backend runs the stages of kernels on tensors, inside autograd. Both have the same stages and storage."""

import os
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._support.interface import Stage
from cumulantnet.runtime.backends.kernels import numba_stage
from cumulantnet.runtime.base.modes import is_batched, is_transformed

_IS_JIT_OFF = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")
_LEAST_WORK = 2**21  # multiplications of a product outside a stage, to repay a launch


@cache
def _executor() -> ModuleType:
    from cumulantnet.runtime.backends import executor  # loads numba, which the torch backend does without

    return executor


class UncapturableError(Exception):
    """The work has to run call by call."""


class Backend(Protocol):
    name: str

    def call(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]: ...


class TorchBackend:
    name = "torch"

    def call(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return stage.function(*inputs)


class NumbaBackend:
    name = "numba"

    def call(self, stage: Stage, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _executor().call_compiled(numba_stage(stage), stage.function, inputs)  # type: ignore[no-any-return]

    def obstacle(self, like: Tensor) -> str | None:
        """Why it cannot work on such tensors."""
        if not like.is_cpu or like.dtype not in (torch.float32, torch.float64):
            return f"needs float32 or float64 on the CPU, not {like.dtype} on {like.device}"
        if is_transformed():
            return 'does not support torch.func or forward mode: use backend="torch"'
        return "needs compilation, which NUMBA_DISABLE_JIT turns off" if _IS_JIT_OFF else None


TORCH, NUMBA = TorchBackend(), NumbaBackend()
_NAMES = ("auto", TORCH.name, NUMBA.name)


def check_backend(name: str) -> None:
    if name not in _NAMES:
        raise CumulantNetError(f"backend must be one of {', '.join(_NAMES)}, not {name!r}")


class Multiply(Protocol):
    def __call__(self, a: Tensor, b: Tensor, plus: Tensor | None = None, /) -> Tensor:
        """a @ b + plus, on stacks of equal length."""


def multiplier(backend: Backend) -> Multiply:
    """For products outside a kernel's stages, done as the backend does those inside."""
    return _by_numba if backend is NUMBA else _by_torch


def _by_torch(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    return torch.bmm(a, b) if plus is None else torch.baddbmm(plus, a, b)


def _by_numba(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    if a.numel() * b.shape[2] < _LEAST_WORK:
        return _by_torch(a, b, plus)
    is_tracked = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    product: Tensor = _Product.apply(a, b) if is_tracked else _product(a, b)  # type: ignore[no-untyped-call]
    return product if plus is None else product.add_(plus)


def _product(a: Tensor, b: Tensor) -> Tensor:
    from cumulantnet._support.numba_products import multiply  # loads numba

    left, right = ((x if all(x.stride()) else x.contiguous()).numpy(force=True) for x in (a, b))
    product = a.new_empty(*a.shape[:2], b.shape[2])
    multiply(_executor().executor_for(left.dtype, ()), product.numpy(), left, right)
    return product


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _product(a, b)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (by_a, by_b) = ctx.saved_tensors, ctx.needs_input_grad
        multiply = _by_torch if is_batched(cotangent) else _by_numba
        return multiply(cotangent, b.mT) if by_a else None, multiply(a.mT, cotangent) if by_b else None
