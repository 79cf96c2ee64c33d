"""Trains a small network without returning to Python: its Program is recorded once, then replayed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.backends.compiled import as_array
from cumulantnet.runtime.backends.recorder import Recorder, UnrecordableError
from cumulantnet.runtime.base.memory import fits
from cumulantnet.runtime.propagation.capture.calls import is_recordable, record
from cumulantnet.runtime.propagation.capture.functions import accumulate
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.lowering import lowered
from cumulantnet.runtime.propagation.objectives import LossSlots, SquaredError
from cumulantnet.runtime.propagation.program import running
from cumulantnet.runtime.propagation.program.program import Call, Program, Recipe, Slot
from cumulantnet.runtime.propagation.validity import tolerance
from cumulantnet.runtime.training.batches import Batches
from cumulantnet.runtime.training.descent import Descent
from cumulantnet.runtime.training.trainer_loop import DIVERGED, FINE, UNUSUAL, Array, train
from cumulantnet.runtime.training.trainers import Outcome


def compiled_trainer(
    run: Evaluation[LossSlots], parameters: list[Tensor], descent: Descent, checked: bool, batches: Batches | None
) -> "CompiledTrainer | None":
    """None unless each weight is a parameter itself, and each call that changes between steps can be recorded."""
    if any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters):
        return None  # only autograd runs them
    if not run.lowered.schedule.blocks or run.operands.outline() is None:
        return None
    # At these sizes pooling saves nothing, and it would hide a group's negative variance.
    plain = lowered(run.operands, run.rule, run.mask, SquaredError(checked, shortcuts=False))
    program, own = plain.program, set(map(id, parameters))
    if any(feed.is_parameter and id(feed.fetch(run.operands)) not in own for feed in program.feeds):
        return None
    changing = {feed.slot for feed in program.feeds if feed.is_parameter or feed.slot.recipe == Recipe(1)}
    replayed = []
    for call in program.calls:
        if changing.intersection(call.inputs) and not call.outputs[0].recipe:
            replayed.append(call)
            changing.update(call.outputs)
    if not all(map(is_recordable, replayed)):
        return None
    slots = plain.results._replace(checks=[check for check in plain.results.checks if check.margin in changing])
    try:
        return CompiledTrainer(slots, program, replayed, run, parameters, float(descent.lr), batches)
    except (UnrecordableError, MemoryError):
        return None


class CompiledTrainer:
    def __init__(
        self,
        slots: LossSlots,
        program: Program,
        replayed: Sequence[Call],
        run: Evaluation[LossSlots],
        parameters: list[Tensor],
        lr: float,
        batches: Batches | None,
    ) -> None:
        self.parameters, self.lr, self.done = parameters, lr, 0
        self._slots, self._program, self._batches = slots, program, batches
        self._operands, self._backend = run.operands, run.backend
        self._places = [*(check.place for check in slots.checks), slots.output_place]
        # By their places in the readings. At order 1 the loss has no second term.
        self._read = dict(enumerate(slots.terms)) | dict(enumerate((check.margin for check in slots.checks), 2))
        flat = np.concatenate([as_array(parameter).ravel() for parameter in parameters])
        self._state = np.zeros((5, len(flat)), flat.dtype)
        self._state[0] = self._state[4] = flat
        self._weights = self._views(0)
        arrays = self._fixed_arrays(replayed)
        self._record(replayed, arrays)
        source = run.operands.source
        scale = float(source.shares.detach() @ source.targets.detach().square().sum(1))
        self._checks = self._readings, tolerance(source.like.dtype), scale
        # With batches, the loop writes each one's samples and targets to these two arrays.
        self._data = self._feed = (arrays[slots.targets],) * 2
        if batches:
            mean = next(feed.slot for feed in program.feeds if feed.slot.recipe == Recipe(1))
            self._feed = (arrays[mean], self._feed[1])
            self._data = (as_array(batches.samples.to(parameters[0])), as_array(batches.targets.to(parameters[0])))

    def _fixed_arrays(self, replayed: Sequence[Call]) -> dict[Slot, Array]:
        """The feeds, and the results of the calls that are not replayed."""
        values, source, skipped = (
            running.fed(self._program, self._operands),
            self._operands.source,
            set(map(id, replayed)),
        )
        for call in (call for call in self._program.calls if id(call) not in skipped):
            for slot, value in zip(call.outputs, running.outputs_of(call, self._backend, values, source), strict=True):
                values[slot.index] = value
        weights = dict(zip(map(id, self.parameters), self._weights, strict=True))
        read = {slot for call in replayed for slot in call.inputs if values[slot.index] is not None}
        tensors = {slot: values[slot.index] for slot in read}
        return {slot: weights[id(t)] if id(t) in weights else as_array(t).copy() for slot, t in tensors.items()}

    def _views(self, row: int) -> list[Array]:
        ends = np.cumsum([parameter.numel() for parameter in self.parameters])
        return [
            self._state[row, end - p.numel() : end].reshape(p.shape)
            for p, end in zip(self.parameters, ends, strict=True)
        ]

    def _record(self, replayed: Sequence[Call], arrays: dict[Slot, Array]) -> None:
        run = self._recorder = Recorder(self._state.dtype)
        run.watch(self._weights)
        record(run, replayed, arrays)
        self._readings = run.zeros(2 + len(self._slots.checks))
        for place, slot in self._read.items():
            accumulate(run, self._readings[place:], arrays[slot])
        seeds = [(arrays[term], np.ones((), run.dtype)) for term in self._slots.terms]
        run.pull_back([*seeds, *zip(self._weights, self._views(1), strict=True)], [])
        self._launches = run.take()
        if not fits(run.nbytes):  # most of it is room for long series, and untouched so far
            raise UnrecordableError

    def advance(self, steps: int, is_last: bool) -> Outcome:
        """Take `steps` steps. After the last ones the final weights are evaluated too, so that they are known good."""
        losses, good, status = np.empty(steps + is_last), 0, FINE
        rows = self._batches.rows(len(losses)) if self._batches else np.empty((0, 0), np.int64)

        def train_on(launches: Array, end: int) -> tuple[int, int]:
            feed = rows[good:], *self._data, *self._feed
            arguments: Any = (launches, self._recorder.unusual, self._state, self._checks, feed, losses[good:end])
            taken, status = train(*arguments, self.done + good, steps - good, self.lr)  # type: ignore[call-arg]
            return good + taken, status

        while good < len(losses) and status == FINE:
            good, status = train_on(self._launches, len(losses))
            if status == UNUSUAL:
                self._evaluate_call_by_call()
                good, status = train_on(self._launches[:0], good + 1)
        self.done += steps
        self._hand_over(0 if status == FINE else 4)
        place = None if status in (FINE, DIVERGED) else self._places[status]
        return Outcome(losses[: min(good, steps)], status != FINE, place)

    @torch.no_grad()
    def _hand_over(self, row: int) -> None:
        for parameter, view in zip(self.parameters, self._views(row), strict=True):
            parameter.copy_(torch.from_numpy(view))

    @torch.enable_grad()
    def _evaluate_call_by_call(self) -> None:
        """Leaves what the launches would have left."""
        self._hand_over(0)
        values = running.fed(self._program, self._operands)
        running.run(self._program, self._backend, values, self._operands.source)
        self._readings[:] = 0
        for place, slot in self._read.items():
            self._readings[place] = values[slot.index].item()
        terms = [values[term.index] for term in self._slots.terms]
        gradients = torch.autograd.grad(sum(terms[1:], terms[0]), self.parameters, materialize_grads=True)
        for view, gradient in zip(self._views(1), gradients, strict=True):
            view[...] = gradient.numpy()
