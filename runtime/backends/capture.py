"""Capture: the launches of a function are recorded once, and then replayed without Python, inside autograd."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.interface import Shape
from cumulantnet._support.numba_executor import Array
from cumulantnet.runtime.backends.backends import UncapturableError
from cumulantnet.runtime.backends.executor import pull_back_in_torch
from cumulantnet.runtime.backends.recorder import Recorder, Varying, replay
from cumulantnet.runtime.base.modes import is_batched

_MOST_IDLE_WORKSPACES = 4


class Capturable(Protocol):
    """A function of tensors with fixed shapes, which can also be given as launches."""

    shapes: Sequence[Shape]
    tracked: Sequence[bool]  # the inputs that have gradients
    sources: Sequence[frozenset[int]]  # for each result, the places of the tracked inputs that it depends on

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]: ...

    def launch(self, run: Recorder, inputs: Sequence[Array]) -> Sequence[Array]: ...


class _Workspace:
    """Arrays for one thread, and the launches on them."""

    def __init__(self, function: Capturable, dtype: torch.dtype) -> None:
        self.run = run = Recorder(np.dtype(str(dtype).removeprefix("torch.")))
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
