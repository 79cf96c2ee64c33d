"""Trains a small polynomial network without returning to Python: its kernels are recorded once, then replayed."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.kernels.backends import as_array
from cumulantnet.runtime.kernels.kernels import LINEAR, load_kernel
from cumulantnet.runtime.propagation.evaluation import Evaluation, output_place
from cumulantnet.runtime.propagation.states import is_whole
from cumulantnet.runtime.propagation.validity import tolerance
from cumulantnet.runtime.training.trainer_loop import DIVERGED, FINE, Array, train
from cumulantnet.runtime.training.trainers import Batches, Outcome

_kernel = load_kernel(LINEAR, "numba")
_Machine: Any = _kernel.Machine
_ALIGNMENT = 16


class _Arena:
    """Hands out parts of one array. One that is too small only counts what it would have needed."""

    def __init__(self, size: int, dtype: np.dtype[Any]) -> None:
        raw = np.zeros(size + _ALIGNMENT, dtype)
        self.memory, self.used = raw[-raw.ctypes.data % 64 // dtype.itemsize :][:size], 0

    def take(self, shape: Sequence[int]) -> Array:
        start, size = self.used, math.prod(shape)
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        fits = self.used <= len(self.memory)
        return self.memory[start : start + size].reshape(shape) if fits else np.zeros(shape, self.memory.dtype)

    def place(self, part: Array) -> int:
        return (part.ctypes.data - self.memory.ctypes.data) // part.itemsize


class _Recorder(_Machine):  # type: ignore[misc]
    """A machine that writes down its loops instead of running them."""

    def __init__(self, watched: Sequence[Array], sizes: tuple[int, int]) -> None:
        super().__init__(watched[0].dtype, watched)
        self.scratch, self.sums = (_Arena(size, self.dtype) for size in sizes)
        self.program: list[tuple[int, int, int]] = []
        self._alive: list[Any] = []

    def empty(self, *shape: int) -> Array:
        return self.scratch.take(shape)

    def zeros(self, *shape: int) -> Array:
        return self.sums.take(shape)

    def launch(self, loop: Any, sizes: Sequence[int], arrays: Sequence[Array], work: int) -> None:
        block = np.array([*sizes, *(array.ctypes.data for array in arrays)], np.int64)
        address = ctypes.cast(_kernel.native(loop, self.dtype), ctypes.c_void_p).value or 0
        self.program.append((address, block.ctypes.data, block.ctypes.data + 8 * len(sizes)))
        self._alive.append((block, arrays))


class CompiledTrainer:
    def __init__(
        self, run: Evaluation, parameters: list[Tensor], lr: float, checked: bool, batches: Batches | None
    ) -> None:
        assert run.stats is not None and run.shares is not None
        self.run, self.parameters, self.lr, self.done = run, parameters, lr, 0
        self._batches, self._checked = batches, checked and not run.plan.is_safe
        flat = np.concatenate([as_array(parameter).ravel() for parameter in parameters])
        self._state = np.zeros((5, len(flat)), flat.dtype)
        self._state[0] = self._state[4] = flat
        self._shares, self._targets = as_array(run.shares), as_array(run.stats.targets.to(run.like)).copy()
        first = run.plan.specs[0]
        run.source.pooled = ()  # at these sizes it saves nothing, and would hide a group's negative variance
        demand = load_kernel(first, "numba").SLICES
        self._operands = {
            name: as_array(run.source.operand("numba", first, order, name)).copy() for order, name in demand
        }
        sizing = self._record((0, 0))
        self._recorder = self._record((sizing.scratch.used, sizing.sums.used))
        self._program = np.array(self._recorder.program, np.int64)
        self._feed = (self._operands["r"], self._targets)
        self._data = (
            tuple(as_array(data.to(run.like)) for data in (batches.samples, batches.targets)) if batches else self._feed
        )

    def _views(self, row: int) -> list[Array]:
        ends = np.cumsum([parameter.numel() for parameter in self.parameters])
        return [
            self._state[row, end - p.numel() : end].reshape(p.shape)
            for p, end in zip(self.parameters, ends, strict=True)
        ]

    def _record(self, sizes: tuple[int, int]) -> _Recorder:
        plan, views = self.run.plan, self._views(0)
        tape, arrays = _Recorder(views, sizes), dict(zip(map(id, self.parameters), views, strict=True))

        def affine_arrays(affine: Any) -> tuple[Array, Array]:
            weight = arrays[id(affine.weight)]
            return weight, np.zeros(len(weight), weight.dtype) if affine.bias is None else arrays[id(affine.bias)]

        x: Sequence[Array] = ()
        covariances: dict[str, Array] = {}
        for block in plan.blocks:
            kernel, (weight, bias), z = load_kernel(block.spec, "numba"), affine_arrays(block.affine), {}
            for order, name in kernel.SLICES:
                operand = x[order - 1] if x else self._operands[name]
                if x and not is_whole(name):
                    (operand,) = getattr(kernel, f"arrange_{name}")(tape, x[0], operand)
                (z[name],) = getattr(kernel, f"slice_{name}")(tape, weight, operand, *([bias] if order == 1 else []))
            x = kernel.activate(tape, *z.values(), *(np.array(value, weight.dtype) for value, _ in block.couplings))
            covariances |= {f"before {block.activation.name}": z["rs"]} if "rs" in z else {}
            covariances |= {f"after {block.activation.name}": x[1]} if x[1:] else {}
        weight, bias = affine_arrays(plan.readout)
        (distance,) = _kernel.mean_loss(tape, weight, x[0], bias, self._shares, self._targets)
        (variance,) = _kernel.variance_loss(tape, weight, x[1], self._shares) if x[1:] else (tape.zeros(),)
        one = np.ones((), weight.dtype)
        tape.pull_back([(distance, one), (variance, one), *zip(views, self._views(1), strict=True)], [])

        self._places = [*covariances, output_place(plan.readout)]
        rows = [(tape.scratch.place(cov), *cov.shape[:2]) for cov in covariances.values() if self._checked]
        scale = float(self._shares @ np.square(self._targets).sum(1))
        places = map(tape.sums.place, (distance, variance))
        self._checks = (
            *places,
            np.array(rows, np.int64).reshape(-1, 3),
            tolerance(self.run.like.dtype),
            scale,
        )
        return tape

    def advance(self, steps: int, is_last: bool) -> Outcome:
        """Take `steps` steps. After the last ones the final weights are evaluated too, so that they are known good."""
        losses = np.empty(steps + is_last)
        rows = self._batches.rows(len(losses)) if self._batches else np.empty((0, 0), np.int64)
        memory, sums, feed = (
            self._recorder.scratch.memory,
            self._recorder.sums.memory,
            (rows, *self._data, *self._feed),
        )
        arguments: Any = (self._program, memory, sums, self._state, self._checks, feed, losses)
        good, status = train(*arguments, self.done, steps, self.lr)  # type: ignore[call-arg]
        self.done += steps
        with torch.no_grad():
            for parameter, view in zip(self.parameters, self._views(0 if status == FINE else 4), strict=True):
                parameter.copy_(torch.from_numpy(view))
        place = None if status in (FINE, DIVERGED) else self._places[status]
        return Outcome(losses[: min(good, steps)], status != FINE, place)
