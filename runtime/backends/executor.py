"""Runs numba stages on tensors, inside autograd: with reused arrays, torch's threads and its large products."""

import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import binding
from torch import Tensor

from cumulantnet._support.numba_executor import Array, Executor, Pointer, native
from cumulantnet._support.numba_lanes import HAS_AVX512, flush_subnormals, restore_subnormals
from cumulantnet._support.torch_contractions import FEWEST_STRIPS, STRIP_ROWS
from cumulantnet.runtime.backends import torch_threads
from cumulantnet.runtime.base.arrays import reused_array
from cumulantnet.runtime.base.modes import is_batched, is_last_backward

# A library needs long sides to repay its packing, and about this many multiplications to repay the call.
_LEAST_SIDE, _LEAST_WORK = 64, 2**22
# Ours never repacks the left factor, which wins where so few columns reuse its rows.
_MOST_NARROW = 128


@cache
def is_torch_faster() -> bool:
    """MKL uses AVX-512 on Intel's processors alone. A rule, since timing would let the rounding vary between runs."""
    return not (HAS_AVX512 and binding.get_host_cpu_name().startswith("znver"))


def is_large_product(a: Array, b: Array, symmetric: bool) -> bool:
    (_, rows, depth), columns = a.shape, b.shape[2]
    if symmetric and rows < FEWEST_STRIPS * STRIP_ROWS:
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
def _multiply_in_torch(c: Array, a: Array, b: Array, adding: bool, symmetric: bool) -> None:
    """As `numba_products.multiply`, but a `symmetric` result is not mirrored."""
    for i in range(max(len(a), len(b))):
        out, left, right = (torch.from_numpy(stack[i % len(stack)]) for stack in (c, a, b))
        if not symmetric:
            out.addmm_(left, right, beta=int(adding or i >= len(c)))
            continue
        for top in range(0, len(out), STRIP_ROWS):
            end = top + STRIP_ROWS
            out[top:end, :end].addmm_(left[top:end], right[:, :end], beta=0)


StageFunction = Callable[..., tuple[Any, ...]]


def call_compiled(function: StageFunction, in_torch: StageFunction, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Run a numba stage inside autograd. The same stage `in_torch` serves for second and batched derivatives."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return tuple(_CompiledStage.apply(function, in_torch, *inputs))  # type: ignore[no-untyped-call]
    arrays = list(map(_as_array, inputs))
    return tuple(map(torch.from_numpy, function(executor_for(arrays[0].dtype, ()), *arrays)))


def _as_array(tensor: Tensor) -> Array:
    """A contiguous view. Compiled loops check no strides."""
    array = tensor.numpy(force=True)
    if tensor.is_contiguous():
        return array
    copy = reused_array(array.shape, array.dtype)
    torch.from_numpy(copy).copy_(tensor.detach())
    return copy


def _copy(array: Array) -> Array:
    copy = reused_array(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy


class TorchExecutor(Executor):
    """Reuses large arrays, runs on torch's threads, and leaves large products to torch."""

    if torch_threads.is_usable():
        least_shared_work = 1_000_000  # those threads are mostly awake

    def empty(self, *shape: int) -> Array:
        return reused_array(shape, self.dtype)

    def share(self, function: Any, threads: int, pointers: Sequence[int]) -> None:
        (torch_threads.share if torch_threads.is_usable() else super().share)(function, threads, pointers)

    def borrow_product(self, c: Any, a: Any, b: Any, adding: bool, symmetric: bool) -> bool:
        if not (is_large_product(a, b, symmetric) and is_torch_faster()):
            return False
        if torch.get_num_threads() > 1 and not torch_threads.is_usable():
            return False  # after a fork, torch would wait for its threads for ever
        _multiply_in_torch(c, a, b, adding, symmetric)
        return True


def executor_for(dtype: np.dtype[Any], watched: Sequence[Any]) -> TorchExecutor:
    return TorchExecutor(dtype, watched, torch.get_num_threads())


class _CompiledStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: StageFunction, in_torch: StageFunction, *inputs: Tensor) -> tuple[Tensor, ...]:
        arrays = list(map(_as_array, inputs))
        ctx.watched = [array for array, wanted in zip(arrays, ctx.needs_input_grad[2:], strict=True) if wanted]
        ctx.executor, ctx.in_torch = executor_for(arrays[0].dtype, ctx.watched), in_torch
        ctx.outputs = function(ctx.executor, *arrays)
        ctx.save_for_backward(*inputs)
        return tuple(map(torch.from_numpy, ctx.outputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or any(map(is_batched, cotangents)):
            found = iter(pull_back_in_torch(ctx.in_torch, inputs, wanted, cotangents))
        else:
            # A stage may add to the cotangent of an output that it also reads, so several outputs get copies.
            arrays = [_copy(_as_array(d)) if len(cotangents) > 1 else _as_array(d) for d in cotangents]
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
