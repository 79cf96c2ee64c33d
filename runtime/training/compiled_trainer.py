"""Trains a small network without returning to Python: its Program is captured, and replayed in a compiled loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet.runtime.backends.backends import NUMBA, UncapturableError
from cumulantnet.runtime.backends.kernels import activation_kernel
from cumulantnet.runtime.backends.ops import accumulate
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.propagation.capture import Body
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.lowering import Lowered, lowered
from cumulantnet.runtime.propagation.objectives import SquaredError
from cumulantnet.runtime.propagation.operands import Operands
from cumulantnet.runtime.propagation.program import CacheKey
from cumulantnet.runtime.propagation.validity import tolerance
from cumulantnet.runtime.training.batches import Batches
from cumulantnet.runtime.training.descent import Descent
from cumulantnet.runtime.training.trainers import Outcome

# Above this many operations a step, Python's overhead is small, and threads and skipped inputs gain more.
_MOST_OPERATIONS = 3e8
_MOST_BYTES = 2**30  # mostly space for long series, which stays untouched
# The rows of the state that Python reads. The two others are Adam's averages.
_WEIGHTS, _GRADIENT, _LAST_GOOD = 0, 1, 4


def compiled_trainer(
    run: Evaluation, parameters: list[Tensor], descent: Descent, checked: bool, batches: Batches | None
) -> CompiledTrainer | None:
    """For plain Adam on the squared error. None unless the Program is small, on numba, and can be captured."""
    if run.backend is not NUMBA or run.plan.operations > _MOST_OPERATIONS:
        return None
    schedule = run.lowered.schedule
    if not schedule.blocks or run.operands.signature is None:
        return None
    if batches and any(activation_kernel(spec).vertices for spec in schedule.specs):
        return None  # on samples, vertices would only approximate the activation and its slope
    for parameter in parameters:
        has_hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks  # only autograd runs them
        if has_hooks or parameter.dtype != run.like.dtype or not parameter.is_cpu:
            return None
    # At these sizes pooling saves nothing, and it would hide a group's negative variance.
    plain = lowered(run.operands, run.truncation, run.mask, SquaredError(checked, shortcuts=False))
    weights = {id(each.fetch(run.operands)) for each in plain.program.inputs if each.is_parameter}
    if not weights <= set(map(id, parameters)) or not (body := Body(plain.program)).can_launch:
        return None
    try:
        return CompiledTrainer(plain, body, run.operands, parameters, float(descent.lr), batches)
    except UncapturableError:
        return None


def _array(tensor: Tensor) -> NDArray[Any]:
    return np.ascontiguousarray(tensor.numpy(force=True))


class CompiledTrainer:
    """The launches read the weights from one flat state, and add their gradient to it."""

    def __init__(
        self,
        plain: Lowered,
        body: Body,
        operands: Operands,
        parameters: list[Tensor],
        lr: float,
        batches: Batches | None,
    ) -> None:
        self._parameters, self._lr, self._done, self._batches = parameters, lr, 0, batches
        results, source = plain.results, operands.source
        self._places = [*(check.place for check in results.checks), results.output_place]
        # The loss's terms, of which order 1 has only the first, and then the margins; by their places in the readings.
        read = dict(enumerate(results.terms)) | dict(enumerate((check.margin for check in results.checks), 2))
        self._read = {place: body.results.index(value) for place, value in read.items()}
        self._terms = [body.results.index(term) for term in results.terms]

        flat = np.concatenate([_array(parameter).ravel() for parameter in parameters])
        self._state = np.zeros((5, len(flat)), flat.dtype)
        self._state[_WEIGHTS] = self._state[_LAST_GOOD] = flat
        self._body, self._inputs = body, body.prepare(plain.program.bind(operands), source)
        weights = self._views(_WEIGHTS)
        own = dict(zip(map(id, parameters), weights, strict=True))
        arrays = [own[id(tensor)] if id(tensor) in own else _array(tensor).copy() for tensor in self._inputs]
        self._capture(arrays, weights, 2 + len(results.checks))

        scale = float(source.shares.detach() @ source.targets.detach().square().sum(1))
        self._checks = self._readings, tolerance(source.like.dtype), scale
        # With batches, the loop copies each one's rows from the first two arrays to the last two.
        targets = arrays[body.inputs.index(results.targets)]
        self._data = (targets,) * 4
        if batches:
            means = arrays[[value.key for value in body.inputs].index(CacheKey(1))]
            self._data = (
                _array(batches.samples.to(source.like)),
                _array(batches.targets.to(source.like)),
                means,
                targets,
            )

    def _views(self, row: int) -> list[NDArray[Any]]:
        parts = np.split(
            self._state[row], np.cumsum([parameter.numel() for parameter in self._parameters[:-1]], 0, int)
        )
        return [part.reshape(parameter.shape) for part, parameter in zip(parts, self._parameters, strict=True)]

    def _capture(self, arrays: Sequence[NDArray[Any]], weights: Sequence[NDArray[Any]], readings: int) -> None:
        from cumulantnet.runtime.backends.capture import Capturer  # loads numba

        run = self._recorder = Capturer(self._state.dtype)
        run.watch(weights)
        results = self._body.launch(run, arrays)
        self._readings = run.zeros(readings)
        for place, result in self._read.items():
            accumulate(run, self._readings[place:], results[result])
        seeds = [(results[term], np.ones((), run.dtype)) for term in self._terms]
        run.pull_back([*seeds, *zip(weights, self._views(_GRADIENT), strict=True)], [])
        self._launches = run.take()
        if run.nbytes > _MOST_BYTES:
            raise UncapturableError
        require_memory(run.nbytes, "training in a compiled loop", 'Use backend="torch".')

    def advance(self, steps: int, is_last: bool) -> Outcome:
        """Take `steps` steps. After the last ones the final weights are evaluated too, so that they are known good."""
        from cumulantnet.runtime.training.trainer_loop import DIVERGED, FINE, UNUSUAL, train  # loads numba

        losses, good, status = np.empty(steps + is_last), 0, FINE
        rows = self._batches.rows(len(losses)) if self._batches else np.empty((0, 0), np.int64)

        def train_on(launches: NDArray[Any], end: int) -> tuple[int, int]:
            batches: Any = rows[good:], *self._data
            fixed = launches, self._recorder.unusual, self._state, self._checks
            taken, status = train(*fixed, batches, losses[good:end], self._done + good, steps - good, self._lr)
            return good + taken, status

        while good < len(losses) and status == FINE:
            good, status = train_on(self._launches, len(losses))
            if status == UNUSUAL:
                self._evaluate_call_by_call()
                good, status = train_on(self._launches[:0], good + 1)
        self._done += steps
        self._hand_over(_WEIGHTS if status == FINE else _LAST_GOOD)
        place = None if status in (FINE, DIVERGED) else self._places[status]
        return Outcome(losses[: min(good, steps)], status != FINE, place)

    @torch.no_grad()
    def _hand_over(self, row: int) -> None:
        for parameter, view in zip(self._parameters, self._views(row), strict=True):
            parameter.copy_(torch.from_numpy(view))

    @torch.enable_grad()
    def _evaluate_call_by_call(self) -> None:
        """Leaves what the launches would have left."""
        self._hand_over(_WEIGHTS)
        results = self._body(*self._inputs)
        self._readings[:] = 0
        for place, result in self._read.items():
            self._readings[place] = results[result].item()
        loss = torch.stack([results[term] for term in self._terms]).sum()
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        for view, gradient in zip(self._views(_GRADIENT), gradients, strict=True):
            view[...] = gradient.numpy()
