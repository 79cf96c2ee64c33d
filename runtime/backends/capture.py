"""Capture: a function's launches are noted once, and then replayed without Python, inside autograd."""

import ctypes
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from llvmlite import ir
from numba import from_dtype, types
from torch import Tensor

from cumulantnet._base.jit import compiled
from cumulantnet._support.interface import Shape
from cumulantnet._support.numba_cache import c_function
from cumulantnet._support.numba_executor import JIT_OPTIONS, Array, Executor, Pointer, addresses, native
from cumulantnet._support.numba_lanes import VECTOR_BYTES, intrinsic, lane_count, load, store, zero_lanes
from cumulantnet._support.numba_products import ProductSizes, on_stack, product_sizes
from cumulantnet._support.numba_tracing import RunningSum, named, traced, vectors, when
from cumulantnet.runtime.backends.backends import UncapturableError
from cumulantnet.runtime.backends.executor import pull_back_in_torch
from cumulantnet.runtime.base.modes import is_batched

Loop = Callable[..., None]
_ALIGNMENT = 64
# Past these sizes of one product, the wide tiles of the general loop repay its planning.
_MOST_DEPTH, _MOST_WORK = 128, 2**13
_TILE = range(4)
_MOST_IDLE_WORKSPACES = 4


class _Length(int):
    """The most that a size can be. Its value in each replay is in `cell`."""

    cell: Array


class Varying(np.ndarray[Any, Any]):
    """Space for stacks of matrices whose number of rows a loop chooses. Each stack is packed for that number."""

    rows: _Length
    cotangent: "Varying"  # whoever chooses the rows clears it

    def __array_finalize__(self, whole: Any) -> None:
        if hasattr(whole, "rows"):
            self.rows = whole.rows

    @property  # type: ignore[misc]
    def shape(self) -> tuple[int, ...]:
        *stacks, _, columns = super().shape
        return (*stacks, self.rows, columns)


class Capturer(Executor):
    """An executor that notes its launches and runs none.

    Every array is kept and none is shared, so the launches can be replayed any number of times.
    A loop that meets what it cannot handle sets `unusual[0]`, which ends that replay.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__(dtype)
        self.unusual, self.nbytes = np.zeros(1, np.intp), 0
        self._launches: list[tuple[int, int, int]] = []
        self._alive: list[Any] = []

    def watch(self, arrays: Sequence[Array]) -> None:
        self._watched.update((id(values), values) for values in arrays)

    def work(self, *shape: int, dtype: Any = np.float64) -> Array:
        """An array in a type of its own."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        raw = np.zeros(nbytes + _ALIGNMENT, np.uint8)
        self.nbytes += nbytes
        return np.ndarray(tuple(map(int, shape)), dtype, raw.data, -addresses([raw])[0] % _ALIGNMENT)

    def empty(self, *shape: int) -> Array:
        return self.work(*shape, dtype=self.dtype)

    def zeros(self, *shape: int) -> Array:
        values = self.empty(*shape)
        self.launch(_clear_loop, [values.size], [values], 0)
        return values

    def varying(self, cell: Array, *shape: int) -> Varying:
        """With a cotangent. The last axis but one has the length `cell[0]`."""
        values, cotangent = (self.empty(*shape).view(Varying) for _ in range(2))
        values.rows = cotangent.rows = _Length(shape[-2])
        values.rows.cell, values.cotangent = cell, cotangent
        return values

    def cotangent(self, values: Array) -> Array:
        return values.cotangent if isinstance(values, Varying) else super().cotangent(values)

    def launch(self, loop: Loop, sizes: Sequence[int], arrays: Sequence[Array], work: int = 0) -> None:
        self._note(_address(loop, self.dtype), sizes, arrays)

    def borrow_product(self, c: Array, a: Array, b: Array, adding: bool, symmetric: bool) -> bool:
        (_, rows, depth), columns = a.shape, b.shape[2]
        if is_small := bool(depth <= _MOST_DEPTH and rows * depth * columns <= _MOST_WORK):
            self.launch(traced(_small_product_loop), product_sizes(c, a, b, adding), (c, a, b))
        return is_small

    def launch_allocating(
        self, loop: Loop, sizes: Sequence[int], arrays: Sequence[Array], dtype: np.dtype[Any]
    ) -> None:
        """A loop that may allocate, and that reads `data` in this type."""
        self._note(_allocating(loop, dtype).address, sizes, arrays)

    def _note(self, address: int, sizes: Sequence[int], arrays: Sequence[Array]) -> None:
        block = np.array([*sizes, *addresses(arrays)], np.intp)
        varying = [(place, size) for place, size in enumerate(sizes) if isinstance(size, _Length)]
        if not varying and any(isinstance(array, Varying) for array in arrays):
            raise UncapturableError
        for place, size in varying:
            self.launch(_resize_loop, [], [block[place:], size.cell])
        (start,) = addresses([block])
        self._launches.append((address, start, start + block.itemsize * len(sizes)))
        self._alive.append((block, arrays))

    def take(self) -> Array:
        """The launches since the last call, for `replay`. They are valid while this object lives."""
        launches, self._launches = self._launches, []
        return np.array(launches, np.intp).reshape(-1, 3)


@functools.cache
def _address(loop: Loop, dtype: np.dtype[Any]) -> int:
    return ctypes.cast(native(loop, dtype), ctypes.c_void_p).value or 0


@functools.cache
def _allocating(loop: Loop, dtype: np.dtype[Any]) -> Any:
    data, tables = (types.CPointer(types.CPointer(kind)) for kind in (from_dtype(dtype), types.intp))
    signature = types.void(types.intp, types.intp, types.CPointer(types.intp), data, tables)
    return c_function(loop, signature, JIT_OPTIONS | {"_nrt": True})


def _clear_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    values = data[0]
    for i in range(sizes[0]):
        values[i] = 0


def _resize_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    tables[0][0] = tables[1][0]


def _doubles(_: Any, pointer: Any) -> Any:
    """The same address as one of float64, for a loop that meets both types."""
    kind = types.CPointer(types.float64)
    return kind(pointer), lambda context, builder, _, values: builder.bitcast(values[0], context.get_value_type(kind))


def _call(_: Any, address: Any, sizes: Any, data: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        word = values[0].type
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [word] * 5).as_pointer())
        builder.call(function, [word(0), word(1), values[1], values[2], values[2]])
        return context.get_dummy_value()

    return types.none(address, sizes, data), lower


doubles, call = intrinsic(_doubles), intrinsic(_call)


@compiled
def replay(launches: Array, unusual: Array) -> bool:
    """Whether all of them ran."""
    unusual[0] = 0
    for i in range(len(launches)):
        call(launches[i, 0], launches[i, 1], launches[i, 2])
        if unusual[0]:
            return False
    return True


def _small_product_loop(first: int, step: int, sizes: Pointer, data: Pointer, _: Pointer) -> None:
    """Without Python around it, a 10 x 10 product in the general loop would mostly be planning its blocks."""
    c, a, b = data[0], data[1], data[2]
    batches, rows, columns, depth, adding, _, *strides = named(ProductSizes, sizes)
    c_batch, c_row, a_batch, a_row, a_step, b_batch, b_row, b_step = strides
    zero, panel = zero_lanes(c, VECTOR_BYTES), on_stack(c, _MOST_DEPTH * VECTOR_BYTES)
    width = lane_count(zero)
    for j, live in vectors(zero, columns):
        for batch in range(batches):
            with when((batch == 0) + (b_batch != 0) > 0):
                b_at = batch * b_batch + j * b_step
                for k in range(depth):  # unused lanes are cleared, since stale ones could be subnormal, and so slow
                    store(load(zero, b, b_at + k * b_row, live * (b_step == 1)), panel, k * width, width)
                for k in range(depth * (b_step != 1)):
                    for q in range(min(live, width)):
                        panel[k * width + q] = b[b_at + k * b_row + q * b_step]
            for i in range(0, rows, len(_TILE)):
                # Rows past the end repeat the last one, and are not stored.
                places = [batch * a_batch + min(i + row, rows - 1) * a_row for row in _TILE]
                totals = [RunningSum(zero) for _ in _TILE]
                for k in range(depth):
                    line = load(zero, panel, k * width, width)
                    for place, total in zip(places, totals, strict=True):
                        total += a[place + k * a_step] * line
                for row, total in enumerate(totals):
                    with when(i + row < rows):
                        at = batch * c_batch + (i + row) * c_row + j
                        with when(adding + (c_batch == 0) * batch > 0):
                            total += load(zero, c, at, live)
                        store(total, c, at, live)


class Capturable(Protocol):
    """A function of tensors with fixed shapes, which can also be given as launches."""

    shapes: Sequence[Shape]
    tracked: Sequence[bool]  # the inputs that have gradients
    sources: Sequence[frozenset[int]]  # for each result, the places of the tracked inputs that it depends on

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]: ...

    def launch(self, run: Capturer, inputs: Sequence[Array]) -> Sequence[Array]: ...


class _Workspace:
    """Arrays for one thread, and the launches on them."""

    def __init__(self, function: Capturable, dtype: torch.dtype) -> None:
        self.run = run = Capturer(np.dtype(str(dtype).removeprefix("torch.")))
        self._inputs = [run.empty(*shape) for shape in function.shapes]
        self._watched = dict(itertools.compress(enumerate(self._inputs), function.tracked))
        run.watch([*self._watched.values()])
        self.results = function.launch(run, self._inputs)
        if any(isinstance(array, Varying) for array in self.results):
            raise UncapturableError
        self._forward = run.take()
        self._backward: tuple[Array, dict[int, Array], dict[int, Array]] | None = None
        self._token: object = None

    def forward(self, inputs: Sequence[Tensor], token: object) -> bool:
        """Whether all launches ran. They are skipped if the arrays still hold the call that `token` stands for."""
        if token is not self._token:
            for array, tensor in zip(self._inputs, inputs, strict=True):
                array[...] = tensor.numpy(force=True)
            self._token = token if replay(self._forward, self.run.unusual) else None
        return token is self._token

    def backward(self, cotangents: dict[int, Tensor]) -> dict[int, Array]:
        """From the cotangents of the results to those of the inputs, both by their places."""
        run = self.run
        if self._backward is None:  # only now, since it compiles the adjoints
            seeds = {place: run.empty(*y.shape) for place, y in enumerate(self.results) if run.wants(y)}
            pairs = [(self.results[place], seed) for place, seed in seeds.items()]
            found = run.pull_back(pairs, [*self._watched.values()])
            self._backward = run.take(), seeds, dict(zip(self._watched, found, strict=True))
        launches, seeds, gradients = self._backward
        for place, seed in seeds.items():
            seed[...] = cotangents[place].numpy(force=True) if place in cotangents else 0
        replay(launches, run.unusual)
        return gradients


class Capture:
    """Stands for the function. Inputs are copied in and results out, so these outlive the next replay.

    The function itself runs where a loop calls its input unusual, and for second and batched derivatives. Nothing
    else decides that, so the same input gives the same bits whatever ran before, and on any thread.
    """

    def __init__(self, function: Capturable, dtype: torch.dtype) -> None:
        self._function, self._dtype, first = function, dtype, _Workspace(function, dtype)
        self.nbytes, self.is_tracked = first.run.nbytes, list(map(first.run.wants, first.results))
        self._idle = deque([first], _MOST_IDLE_WORKSPACES)

    @contextmanager
    def _workspace(self) -> Iterator[_Workspace]:
        """A thread that finds none makes its own, and never waits. One that was interrupted is dropped."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._function, self._dtype)
        yield workspace
        self._idle.append(workspace)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        token = object()
        with self._workspace() as workspace:
            results = [*map(_copy, workspace.results)] if workspace.forward(inputs, token) else None
        if results is None:
            return self._function(*inputs)
        if any(self.is_tracked):
            results = _Replayed.apply(self, token, results, *inputs)  # type: ignore[no-untyped-call]
        return results

    def pull_back(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], token: object
    ) -> list[Tensor | None]:
        seeds = {place: seed for place, seed in enumerate(cotangents) if seed is not None and self.is_tracked[place]}
        reached = set[int]().union(*(self._function.sources[place] for place in seeds))
        wanted = [place in reached and x.requires_grad for place, x in enumerate(inputs)]
        if not any(wanted):
            return [None] * len(inputs)
        if not torch.is_grad_enabled() and not any(map(is_batched, seeds.values())):
            with self._workspace() as workspace:
                if workspace.forward(inputs, token):
                    gradients = workspace.backward(seeds)
                    return [_copy(gradients[place]) if flag else None for place, flag in enumerate(wanted)]

        def seeded(*tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(y for place, y in enumerate(self._function(*tensors)) if place in seeds)

        found = iter(pull_back_in_torch(seeded, inputs, wanted, [*seeds.values()]))
        return [next(found) if flag else None for flag in wanted]


def _copy(array: Array) -> Tensor:
    return torch.from_numpy(array.copy())


class _Replayed(torch.autograd.Function):
    """Gives results that are computed already their place in the graph."""

    @staticmethod
    def forward(ctx: Any, capture: Capture, token: object, results: list[Tensor], *inputs: Tensor) -> Any:
        ctx.capture, ctx.token = capture, token
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, flag in zip(results, capture.is_tracked, strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.capture.pull_back(ctx.saved_tensors, cotangents, ctx.token)
