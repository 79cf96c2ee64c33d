"""Runs numba stages on tensors, inside autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.numba_executor import Executor
from cumulantnet.runtime.backends import buffers, torch_products, torch_threads
from cumulantnet.runtime.base.modes import is_batched, is_last_backward

StageFunction = Callable[..., tuple[Any, ...]]


def call_compiled(function: StageFunction, twin: StageFunction, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Run a numba stage inside autograd. `twin`, the same stage in torch, serves for second and batched derivatives."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return tuple(_CompiledStage.apply(function, twin, *inputs))  # type: ignore[no-untyped-call]
    arrays = list(map(as_array, inputs))
    return tuple(map(torch.from_numpy, function(executor_for(arrays[0].dtype, ()), *arrays)))


def as_array(tensor: Tensor) -> np.ndarray[Any, Any]:
    """A contiguous view. Compiled loops check no strides."""
    array = tensor.numpy(force=True)
    if tensor.is_contiguous():
        return array
    copy = buffers.empty(array.shape, array.dtype)
    torch.from_numpy(copy).copy_(tensor.detach())
    return copy


def _copy(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    copy = buffers.empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy


class TorchExecutor(Executor):
    """Reuses large arrays, and runs on torch's threads."""

    if torch_threads.is_usable():
        least_shared_work = 1_000_000  # those threads are mostly awake

    def empty(self, *shape: int) -> np.ndarray[Any, Any]:
        return buffers.empty(shape, self.dtype)

    def share(self, function: Any, threads: int, pointers: Sequence[int]) -> None:
        (torch_threads.share if torch_threads.is_usable() else super().share)(function, threads, pointers)


class _BorrowingExecutor(TorchExecutor):
    """Leaves large products to torch. They are no launches, so an executor that records its loops must not."""

    def borrow_product(self, c: Any, a: Any, b: Any, adding: bool, symmetric: bool) -> bool:
        if not (torch_products.is_large(a, b, symmetric) and torch_products.is_faster()):
            return False
        if torch.get_num_threads() > 1 and not torch_threads.is_usable():
            return False  # after a fork, torch would wait for its threads for ever
        torch_products.multiply(c, a, b, adding, symmetric)
        return True


def executor_for(dtype: np.dtype[Any], watched: Sequence[Any]) -> TorchExecutor:
    return _BorrowingExecutor(dtype, watched, torch.get_num_threads())


class _CompiledStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: StageFunction, twin: StageFunction, *inputs: Tensor) -> tuple[Tensor, ...]:
        arrays = list(map(as_array, inputs))
        ctx.watched = [array for array, wanted in zip(arrays, ctx.needs_input_grad[2:], strict=True) if wanted]
        ctx.executor, ctx.twin = executor_for(arrays[0].dtype, ctx.watched), twin
        ctx.outputs = function(ctx.executor, *arrays)
        ctx.save_for_backward(*inputs)
        return tuple(map(torch.from_numpy, ctx.outputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or any(map(is_batched, cotangents)):
            found = iter(pull_back_in_torch(ctx.twin, inputs, wanted, cotangents))
        else:
            # A stage may add to the cotangent of an output that it also reads, so several outputs get copies.
            arrays = [_copy(as_array(d)) if len(cotangents) > 1 else as_array(d) for d in cotangents]
            seeded = list(zip(ctx.outputs, arrays, strict=True))
            found = map(torch.from_numpy, ctx.executor.pull_back(seeded, ctx.watched))
        if is_last_backward():  # or a list of losses would keep the arrays of every step
            ctx.executor = ctx.outputs = ctx.watched = None
        return None, None, *(next(found) if flag else None for flag in wanted)


def pull_back_in_torch(
    stage: StageFunction, inputs: Sequence[Tensor], wanted: Sequence[bool], cotangents: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    with torch.enable_grad():
        # Views cut the paths between inputs, which the graph outside already counts.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        pairs = [(y, d) for y, d in zip(stage(*inputs), cotangents, strict=True) if y.requires_grad]
    variables = [tensor for tensor, flag in zip(inputs, wanted, strict=True) if flag]
    outputs, seeds = [y for y, _ in pairs], [d for _, d in pairs]
    return torch.autograd.grad(outputs, variables, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True)
