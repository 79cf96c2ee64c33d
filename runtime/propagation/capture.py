"""A small Program on numba runs as one compiled call, since Python would take most of its time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from torch import Tensor

from cumulantnet.runtime.backends.backends import NUMBA, UncapturableError
from cumulantnet.runtime.backends.ops import Launchable, MakeConstant
from cumulantnet.runtime.propagation.costs import plan_of
from cumulantnet.runtime.propagation.program import Cache, Env, Program, Value

if TYPE_CHECKING:  # these load numba, which the torch backend does without
    from cumulantnet._support.numba_executor import Array
    from cumulantnet.runtime.backends.capture import Capturer

# Above this average, Python's share of a call is small, and threads and reused arrays gain more.
_MOST_OPERATIONS_A_CALL = 1e6
# A capture keeps all its arrays. A backward pass may add as many again.
_MOST_BYTES = 2**24


class Body:
    """The calls of a Program that change from run to run, as a function from `inputs` to `results`."""

    def __init__(self, program: Program) -> None:
        cached = [call for call in program.calls if call.outputs[0].key]
        self._constants = [call for call in program.calls if isinstance(call.op, MakeConstant)]
        self._calls = [call for call in program.calls if not (call.outputs[0].key or isinstance(call.op, MakeConstant))]
        self._before = [*cached, *(call for call in self._constants if call.outputs[0] in program.results)]
        made = {value for call in self._calls for value in call.outputs}
        self.results = tuple(value for value in program.results if value in made)
        self._program = Program((), (*self._constants, *self._calls), self.results, program.size, program.dtype)
        self.inputs = self._program.borrowed
        self.shapes: Sequence[tuple[int, ...]] = [value.shape for value in self.inputs]
        self.tracked: Sequence[bool] = [value.tracked for value in self.inputs]

        # For each value, the tracked values that it follows from.
        self._ancestors = {value: {value} for value in self.inputs if value.tracked}
        for call in (call for call in self._calls if call.outputs[0].tracked):
            found = set(call.outputs).union(*(self._ancestors.get(value, ()) for value in call.inputs))
            self._ancestors.update(dict.fromkeys(call.outputs, found))
        self.sources: Sequence[frozenset[int]] = [
            frozenset(place for place, value in enumerate(self.inputs) if value in self._ancestors.get(result, ()))
            for result in self.results
        ]

    @property
    def can_launch(self) -> bool:
        return bool(self._calls) and all(
            isinstance(call.op, Launchable) and call.op.can_launch(*(value.shape for value in call.inputs))
            for call in self._calls
        )

    def share_a_call(self, results: Sequence[Value]) -> bool:
        return bool(set.intersection(*(self._ancestors[value] for value in results)).difference(self.inputs))

    def prepare(self, env: Env, cache: Cache) -> list[Tensor]:
        """The contents of `inputs`, given those of the Program's own."""
        for call in self._before:
            call.run(NUMBA, env, cache)
        return [env[value.index] for value in self.inputs]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        env: Env = [None] * self._program.size
        for value, tensor in zip(self.inputs, inputs, strict=True):
            env[value.index] = tensor
        self._program.run(NUMBA, env)
        return [env[value.index] for value in self.results]

    def launch(self, run: Capturer, inputs: Sequence[Array]) -> Sequence[Array]:
        arrays = dict(zip(self.inputs, inputs, strict=True))
        for call in self._constants:
            array = arrays[call.outputs[0]] = run.empty(*call.outputs[0].shape)
            array[...] = cast(MakeConstant, call.op).make().numpy()
        for call in self._calls:
            outputs = cast(Launchable, call.op).launch(run, *(arrays[value] for value in call.inputs))
            arrays.update(zip(call.outputs, outputs, strict=True))
        return [arrays[value] for value in self.results]


class CapturedProgram:
    def __init__(self, program: Program) -> None:
        """Raises UncapturableError where the Program is too large, or a call has no launches."""
        plan = plan_of(program, NUMBA)
        is_small = plan.operations < _MOST_OPERATIONS_A_CALL * len(program.calls) and plan.peak_bytes <= _MOST_BYTES
        if not is_small or not (body := Body(program)).can_launch:
            raise UncapturableError
        from cumulantnet.runtime.backends.capture import Capture

        capture = Capture(body, program.dtype)
        tracked = [value for value, flag in zip(body.results, capture.is_tracked, strict=True) if flag]
        # Results that share no call allow a backward pass each, and one node of autograd would allow only one.
        if capture.nbytes > _MOST_BYTES or (tracked and not body.share_a_call(tracked)):
            raise UncapturableError
        self._body, self._capture, self.nbytes = body, capture, capture.nbytes

    def run(self, env: Env, cache: Cache) -> None:
        """As `Program.run`."""
        for value, tensor in zip(self._body.results, self._capture(*self._body.prepare(env, cache)), strict=True):
            env[value.index] = tensor
