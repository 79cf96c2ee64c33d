"""A whole Program as one compiled call, inside autograd."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.numba_executor import Array
from cumulantnet.runtime.backends.backends import NUMBA
from cumulantnet.runtime.backends.compiled import pull_back_in_torch
from cumulantnet.runtime.backends.recorder import Recorder, UnrecordableError, Varying, replay
from cumulantnet.runtime.base.modes import has_saved_tensor_hooks, is_batched
from cumulantnet.runtime.propagation.capture.calls import is_recordable, record
from cumulantnet.runtime.propagation.program.program import Call, Program, Slot
from cumulantnet.runtime.propagation.program.running import Keeper, Values, outputs_of, run

_CONSTANTS = ("constant", "identity")


def recorded(program: Program, dtype: torch.dtype, most_bytes: int) -> "Recording | None":
    """None where a call has no launches, or the arrays would take more than `most_bytes`."""
    kept, constants, calls = list[Call](), list[Call](), list[Call]()
    for call in program.calls:
        is_constant = not call.inputs and call.routine.name in _CONSTANTS
        (kept if call.outputs[0].recipe else constants if is_constant else calls).append(call)
    if not calls or not all(map(is_recordable, calls)):
        return None
    try:
        recording = Recording(program, kept, constants, calls, np.dtype(str(dtype).removeprefix("torch.")))
    except UnrecordableError:
        return None
    return recording if recording.nbytes <= most_bytes else None


class Recording:
    """Inputs are copied in and results out, so these outlive the next replay. One thread replays at a time."""

    def __init__(
        self, program: Program, kept: Sequence[Call], constants: Sequence[Call], calls: Sequence[Call], dtype: Any
    ) -> None:
        made = {slot for call in calls for slot in call.outputs}
        fixed = {call.outputs[0]: call.routine.run(NUMBA, [])[0] for call in constants}
        read = dict.fromkeys(slot for call in calls for slot in call.inputs)
        self.inputs = [slot for slot in read if slot not in made and slot not in fixed]
        self.results = [slot for slot in program.results if slot in made]
        self._before = [*kept, *(call for call in constants if call.outputs[0] in program.results)]
        self._part = replace(program, feeds=(), calls=(*constants, *calls), results=tuple(self.results), plans={})

        self._run = Recorder(dtype)
        arrays = {slot: self._run.empty(*slot.shape) for slot in (*self.inputs, *fixed)}
        for slot, tensor in fixed.items():
            arrays[slot][...] = tensor.numpy()
        self._run.watch([arrays[slot] for slot in self.inputs if slot.tracked])
        record(self._run, calls, arrays)
        self._given, self._found = ([arrays[slot] for slot in slots] for slots in (self.inputs, self.results))
        if any(isinstance(array, Varying) for array in self._found):
            raise UnrecordableError
        self.is_tracked = list(map(self._run.wants, self._found))
        self._sources = self._sources_of_results(calls)
        self._forward = self._run.take()
        self._backward: tuple[Array, dict[int, Array], dict[Slot, Array]] | None = None
        # Never waited for: after a fork it may be held for ever.
        self._lock = threading.Lock()
        self._holder: object = None  # stands for the inputs that the arrays follow from

    @property
    def nbytes(self) -> int:
        return self._run.nbytes

    def _sources_of_results(self, calls: Sequence[Call]) -> list[set[Slot]]:
        """The tracked slots that each result depends on."""
        sources = {slot: {slot} for slot in self.inputs if slot.tracked}
        for call in (call for call in calls if call.outputs[0].tracked):
            found = set(call.outputs).union(*(sources.get(slot, ()) for slot in call.inputs))
            sources.update(dict.fromkeys(call.outputs, found))
        own = [sources.get(slot, set()) for slot in self.results]
        tracked = [slots for slots, flag in zip(own, self.is_tracked, strict=True) if flag]
        # Results that share no call allow a backward pass each, and one node of autograd would allow only one.
        if tracked and not set.intersection(*tracked).difference(self.inputs):
            raise UnrecordableError
        return own

    def fill(self, values: Values, keeper: Keeper) -> bool:
        """Puts the results in `values`, which hold the feeds. False if this run has to go call by call."""
        if any(self.is_tracked) and has_saved_tensor_hooks():
            return False  # a checkpoint must save the same tensors when it runs again
        for call in self._before:
            for slot, value in zip(call.outputs, outputs_of(call, NUMBA, values, keeper), strict=True):
                values[slot.index] = value
        inputs, holder = [values[slot.index] for slot in self.inputs], object()
        results = self._alone(lambda: self._copies(self._found) if self._replay_on(inputs, holder) else None)
        if results is None:
            return False
        if any(self.is_tracked):
            results = _Replayed.apply(self, keeper, holder, results, *inputs)  # type: ignore[no-untyped-call]
        for slot, result in zip(self.results, results, strict=True):
            values[slot.index] = result
        return True

    def _alone(self, work: Callable[[], Any]) -> Any:
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return work()
        finally:
            self._lock.release()

    def _replay_on(self, inputs: Sequence[Tensor], holder: object) -> bool:
        self._holder = None
        for array, tensor in zip(self._given, inputs, strict=True):
            array[...] = tensor.numpy(force=True)
        is_usual = replay(self._forward, self._run.unusual)
        self._holder = holder if is_usual else None
        return is_usual

    @staticmethod
    def _copies(arrays: Sequence[Array]) -> list[Tensor]:
        return [torch.from_numpy(array.copy()) for array in arrays]

    def pull_back(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], holder: object, keeper: Keeper
    ) -> list[Tensor | None]:
        """The cotangent of each input. Second and batched derivatives come from a run call by call."""
        seeds = {place: seed for place, seed in enumerate(cotangents) if seed is not None and self.is_tracked[place]}
        reached = set[Slot]().union(*(self._sources[place] for place in seeds))
        wanted = [slot in reached and x.requires_grad for slot, x in zip(self.inputs, inputs, strict=True)]
        if not any(wanted):
            return [None] * len(inputs)

        def replayed() -> Sequence[Tensor] | None:
            if self._holder is not holder and not self._replay_on(inputs, holder):
                return None
            launches, places, gradients = self._backward = self._backward or self._record_backward()
            for place, array in places.items():
                array[...] = seeds[place].numpy(force=True) if place in seeds else 0
            replay(launches, self._run.unusual)
            return self._copies([gradients[slot] for slot in itertools.compress(self.inputs, wanted)])

        def call_by_call(*tensors: Tensor) -> tuple[Tensor, ...]:
            values: Values = [None] * self._part.slot_count
            for slot, tensor in zip(self.inputs, tensors, strict=True):
                values[slot.index] = tensor
            run(self._part, NUMBA, values, keeper)
            return tuple(values[self.results[place].index] for place in seeds)

        is_plain = not torch.is_grad_enabled() and not any(map(is_batched, seeds.values()))
        found = self._alone(replayed) if is_plain else None
        parts = iter(found or pull_back_in_torch(call_by_call, inputs, wanted, list(seeds.values())))
        return [next(parts) if flag else None for flag in wanted]

    def _record_backward(self) -> tuple[Array, dict[int, Array], dict[Slot, Array]]:
        """Only when it is needed, since it compiles the adjoints."""
        self._run.take()  # what an interrupted attempt has left
        seeds = {
            place: self._run.empty(*self._found[place].shape) for place, flag in enumerate(self.is_tracked) if flag
        }
        watched = {slot: array for slot, array in zip(self.inputs, self._given, strict=True) if slot.tracked}
        found = self._run.pull_back([(self._found[place], seed) for place, seed in seeds.items()], [*watched.values()])
        return self._run.take(), seeds, dict(zip(watched, found, strict=True))


class _Replayed(torch.autograd.Function):
    """Gives results that are computed already their place in the graph."""

    @staticmethod
    def forward(
        ctx: Any, recording: Recording, keeper: Keeper, holder: object, results: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.recording, ctx.keeper, ctx.holder = recording, keeper, holder
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, flag in zip(results, recording.is_tracked, strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *ctx.recording.pull_back(ctx.saved_tensors, cotangents, ctx.holder, ctx.keeper)
