"""Trains a small polynomial network without returning to Python: its Program is recorded once, then replayed."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.numba_machine import Machine, native
from cumulantnet.runtime.kernels.backends import NUMBA
from cumulantnet.runtime.kernels.compiled import as_array
from cumulantnet.runtime.kernels.kernels import compiled_twin
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.lowering import Lowered, lowered
from cumulantnet.runtime.propagation.objectives import LossSlots, SquaredError
from cumulantnet.runtime.propagation.operands import Operands
from cumulantnet.runtime.propagation.program.program import Call, KernelStage, Program, Recipe, Slot
from cumulantnet.runtime.propagation.program.running import fed, outputs_of
from cumulantnet.runtime.propagation.validity import tolerance
from cumulantnet.runtime.training.batches import Batches
from cumulantnet.runtime.training.trainer_loop import DIVERGED, FINE, Array, train
from cumulantnet.runtime.training.trainers import Outcome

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


class _Recorder(Machine):
    """A machine that writes down its loops instead of running them."""

    def __init__(self, watched: Sequence[Array], sizes: tuple[int, int]) -> None:
        super().__init__(watched[0].dtype, watched)
        self.scratch, self.sums = (_Arena(size, self.dtype) for size in sizes)
        self.launches: list[tuple[int, int, int]] = []
        self._alive: list[Any] = []

    def empty(self, *shape: int) -> Array:
        return self.scratch.take(shape)

    def zeros(self, *shape: int) -> Array:
        return self.sums.take(shape)

    def launch(self, loop: Any, sizes: Sequence[int], arrays: Sequence[Array], work: int) -> None:
        block = np.array([*sizes, *(array.ctypes.data for array in arrays)], np.int64)
        address = ctypes.cast(native(loop, self.dtype), ctypes.c_void_p).value or 0
        self.launches.append((address, block.ctypes.data, block.ctypes.data + 8 * len(sizes)))
        self._alive.append((block, arrays))


def compiled_trainer(
    run: Evaluation[LossSlots], parameters: list[Tensor], lr: float, checked: bool, batches: Batches | None
) -> "CompiledTrainer | None":
    """None unless each weight is a parameter itself, and each call that changes between steps is a kernel's stage."""
    if any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters):
        return None  # only autograd runs them
    if not run.lowered.schedule.blocks or run.operands.outline() is None:
        return None
    # At these sizes pooling saves nothing, and it would hide a group's negative variance.
    plain = lowered(run.operands, run.rule, run.mask, SquaredError(checked, shortcuts=False))
    program, own = plain.program.towards(plain.results.terms), set(map(id, parameters))
    if any(feed.is_parameter and id(feed.fetch(run.operands)) not in own for feed in program.feeds):
        return None
    changing = {feed.slot for feed in program.feeds if feed.is_parameter or feed.slot.recipe == Recipe(1)}
    replayed = []
    for call in program.calls:
        if changing.intersection(call.inputs) and not call.outputs[0].recipe:
            replayed.append(call)
            changing.update(call.outputs)
    if not all(isinstance(call.routine, KernelStage) and not call.routine.needs_torch for call in replayed):
        return None
    return CompiledTrainer(plain, program, replayed, run.operands, parameters, lr, batches)


class CompiledTrainer:
    def __init__(
        self,
        plain: Lowered[LossSlots],
        program: Program,
        replayed: Sequence[Call],
        operands: Operands,
        parameters: list[Tensor],
        lr: float,
        batches: Batches | None,
    ) -> None:
        self.parameters, self.lr, self.done = parameters, lr, 0
        self._slots, self._replayed, self._batches, self._source = plain.results, replayed, batches, operands.source
        flat = np.concatenate([as_array(parameter).ravel() for parameter in parameters])
        self._state = np.zeros((5, len(flat)), flat.dtype)
        self._state[0] = self._state[4] = flat
        self._weights = self._views(0)
        self._fixed = self._fixed_arrays(program, operands)
        sizing = self._record((0, 0))
        self._recorder = self._record((sizing.scratch.used, sizing.sums.used))
        self._launches = np.array(self._recorder.launches, np.int64)
        # With batches, the loop writes each one's samples and targets to these two arrays.
        self._data = self._feed = (self._fixed[self._slots.targets],) * 2
        if batches:
            mean = next(feed.slot for feed in program.feeds if feed.slot.recipe == Recipe(1))
            self._feed = (self._fixed[mean], self._feed[1])
            self._data = (as_array(batches.samples.to(parameters[0])), as_array(batches.targets.to(parameters[0])))

    def _fixed_arrays(self, program: Program, operands: Operands) -> dict[Slot, Array]:
        """The feeds, and the results of the calls that are not replayed."""
        values, replayed = fed(program, operands), set(map(id, self._replayed))
        for call in (call for call in program.calls if id(call) not in replayed):
            for slot, value in zip(call.outputs, outputs_of(call, NUMBA, values, operands.source), strict=True):
                values[slot.index] = value
        weights = dict(zip(map(id, self.parameters), self._weights, strict=True))
        read = {slot for call in self._replayed for slot in call.inputs if values[slot.index] is not None}
        tensors = {slot: values[slot.index] for slot in read}
        return {slot: weights[id(t)] if id(t) in weights else as_array(t).copy() for slot, t in tensors.items()}

    def _views(self, row: int) -> list[Array]:
        ends = np.cumsum([parameter.numel() for parameter in self.parameters])
        return [
            self._state[row, end - p.numel() : end].reshape(p.shape)
            for p, end in zip(self.parameters, ends, strict=True)
        ]

    def _record(self, sizes: tuple[int, int]) -> _Recorder:
        tape, arrays, slots = _Recorder(self._weights, sizes), dict(self._fixed), self._slots
        for call in self._replayed:
            assert isinstance(call.routine, KernelStage)
            outputs = compiled_twin(call.routine.stage)(tape, *(arrays[slot] for slot in call.inputs))
            arrays.update(zip(call.outputs, outputs, strict=True))
        distance, variance, *_ = *(arrays[term] for term in slots.terms), tape.zeros()
        one = np.ones((), tape.dtype)
        tape.pull_back([(distance, one), (variance, one), *zip(self._weights, self._views(1), strict=True)], [])

        checks = [check for check in slots.checks if check.cov in arrays and check.cov not in self._fixed]
        self._places = [*(check.place for check in checks), slots.output_place]
        rows = [(tape.scratch.place(arrays[check.cov]), *check.cov.shape[:2]) for check in checks]
        scale = float(self._source.shares.detach() @ self._source.targets.detach().square().sum(1))
        places = map(tape.sums.place, (distance, variance))
        self._checks = (*places, np.array(rows, np.int64).reshape(-1, 3), tolerance(self._source.like.dtype), scale)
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
        arguments: Any = (self._launches, memory, sums, self._state, self._checks, feed, losses)
        good, status = train(*arguments, self.done, steps, self.lr)  # type: ignore[call-arg]
        self.done += steps
        with torch.no_grad():
            for parameter, view in zip(self.parameters, self._views(0 if status == FINE else 4), strict=True):
                parameter.copy_(torch.from_numpy(view))
        place = None if status in (FINE, DIVERGED) else self._places[status]
        return Outcome(losses[: min(good, steps)], status != FINE, place)
