"""Which backend runs a Program.

numba is faster on the CPU once it has compiled. Until then "auto" runs torch, and adds up the time that numba would
have saved. It compiles when that sum, with the runs known to follow, reaches the time that compiling takes.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.backends.backends import NUMBA, TORCH, Backend
from cumulantnet.runtime.backends.kernels import activation_kernel
from cumulantnet.runtime.backends.readiness import Compilation, is_ready, note_ready
from cumulantnet.runtime.base.memory import fits
from cumulantnet.runtime.gaussian.vertices import relu_slope
from cumulantnet.runtime.propagation.program.costs import plan_of
from cumulantnet.runtime.propagation.program.program import Call, KernelStage, Program
from cumulantnet.runtime.propagation.rules.dressing import DressedVertices
from cumulantnet.runtime.propagation.schedule import Schedule

# Rough seconds on one core; only their ratios matter. To compile:
_TO_START, _A_STEP, _VERTEX_LOOPS, _PRODUCT, _VERTEX_CALLS = 0.8, 0.1, 4.0, 1.5, 0.5
_SHORT_KERNEL, _LONG_KERNEL, _A_STATEMENT = 400, 20_000, 0.001  # past a long kernel, time grows as a square
# What numba saves:
_ON_A_STAGE, _ON_A_STATEMENT, _ON_AN_OPERATION, _ON_A_PRODUCT = 8e-5, 3e-6, 5e-10, 3e-12
_ON_VERTICES = {"ReLU": 5e-4, "quadrature": 1.5e-4}
_WITH_THE_GRADIENT = 3
# The same for a replay, against numba call by call:
_REPLAY_LOOPS, _VERTEX_LAUNCHES, _TRAINING_LOOP = 0.5, 6.0, 0.7
_ON_A_CALL, _ON_LAUNCHES = 5e-5, {"ReLU": 3e-4, "quadrature": 5e-4, "polynomials": 5e-4}
_REPLAYED_WITH_THE_GRADIENT = 4
_RUNS_A_RECORDING = 8  # recording and loading its loops take as long as about this many runs


class _Stakes(NamedTuple):
    seconds_to_compile: dict[Compilation, float]
    saving: float  # in each run
    for_calls_alone: frozenset[Compilation] = frozenset()  # a replay has loops of its own in their place


_stakes: weakref.WeakKeyDictionary[Program, dict[bool, _Stakes]] = weakref.WeakKeyDictionary()
_stakes_of_replays: weakref.WeakKeyDictionary[Program, _Stakes] = weakref.WeakKeyDictionary()
_forgone: defaultdict[frozenset[Compilation], float] = defaultdict(float)
_expects_reruns = ContextVar("expects_reruns", default=False)


@contextlib.contextmanager
def expecting_reruns() -> Iterator[None]:
    """For a command: each run is a new process, where savings never add up. Short polynomial kernels are compiled."""
    token = _expects_reruns.set(True)
    try:
        yield
    finally:
        _expects_reruns.reset(token)


class Choice:
    """`repeats` is how often the Program is known to run, and `learns` whether a backward pass will follow."""

    def __init__(self, name: str, schedule: Schedule, program: Program, like: Tensor, repeats: int, learns: bool):
        self.backend: Backend = TORCH
        self._missing: frozenset[Compilation] = frozenset()
        self._stakes: _Stakes | None = None  # None where numba is ruled out
        self._is_asked_for, self._dtype = name == NUMBA.name, str(like.dtype)
        if name == TORCH.name:
            return
        obstacle = NUMBA.obstacle(like)
        if name == NUMBA.name:
            _require_numba(obstacle, schedule)
        elif obstacle:
            return
        known = _stakes.setdefault(program, {})
        if learns not in known:
            known[learns] = _stakes_of(schedule, program, str(like.dtype), learns)
        self._stakes = known[learns]
        seconds, self._saving, _ = self._stakes
        self._missing = frozenset(compilation for compilation in seconds if not is_ready(compilation))
        if name == NUMBA.name or not self._missing:
            self.backend = NUMBA
            return
        pays = _forgone[self._missing] + repeats * self._saving >= _TO_START + _still_to_compile(seconds)
        is_rerun = _expects_reruns.get() and repeats > 1 and _is_short_and_polynomial(schedule)
        if pays or is_rerun or not fits(plan_of(program, TORCH).peak_bytes):
            self.backend = NUMBA

    def note_run(self) -> None:
        if self._missing and self.backend is NUMBA:
            note_ready(self._missing)
            self._missing = frozenset()
        elif self._missing:
            _forgone[self._missing] += self._saving

    def replay_pays(self, program: Program, runs: int) -> bool:
        """Whether to record a Program on numba that runs this often. "auto" weighs what that has to compile."""
        if runs < _RUNS_A_RECORDING:
            return False
        if self._is_asked_for:
            return True
        seconds, saving, _ = _replay_stakes(program, self._dtype)
        return runs * saving >= _still_to_compile(seconds)

    def note_replay(self, program: Program) -> None:
        note_ready(_replay_stakes(program, self._dtype).seconds_to_compile.keys())

    def loop_pays(self, program: Program, steps: int) -> bool:
        """Whether to train in the compiled loop. It may pay where numba call by call would not."""
        if self._stakes is None:
            return False
        if self.backend is NUMBA:
            return not has_vertices(program) or self.replay_pays(program, steps)
        seconds = _still_to_compile(self._for_the_loop(program))
        saving = self._saving + _replay_stakes(program, self._dtype).saving
        return not seconds or steps * saving >= _TO_START + seconds

    def note_loop(self, program: Program) -> None:
        note_ready(self._for_the_loop(program).keys())

    def _for_the_loop(self, program: Program) -> dict[Compilation, float]:
        assert self._stakes is not None
        seconds, _, unneeded = self._stakes
        shared = {compilation: own for compilation, own in seconds.items() if compilation not in unneeded}
        loop = {Compilation("training loop", self._dtype): _TRAINING_LOOP}
        return shared | _replay_stakes(program, self._dtype).seconds_to_compile | loop


def has_vertices(program: Program) -> bool:
    return any(isinstance(call.routine, DressedVertices) for call in program.calls)


def _still_to_compile(seconds: Mapping[Compilation, float]) -> float:
    return sum(own for compilation, own in seconds.items() if not is_ready(compilation))


def _kind(vertices: DressedVertices) -> str:
    function = vertices.function
    return (
        "ReLU" if relu_slope(function) is not None else "quadrature" if function.coefficients is None else "polynomials"
    )


def _require_numba(obstacle: str | None, schedule: Schedule) -> None:
    if obstacle:
        raise CumulantNetError(f"the numba backend {obstacle}")
    for block in schedule.blocks:
        if block.spec and block.vertex.function.torch_only:
            raise CumulantNetError(f'{block.vertex.name} needs backend="torch" or "auto"')


def _is_short_and_polynomial(schedule: Schedule) -> bool:
    kernels = map(activation_kernel, schedule.specs)
    return all(not kernel.vertices and kernel.statements <= _SHORT_KERNEL for kernel in kernels)


def _stakes_of(schedule: Schedule, program: Program, dtype: str, learns: bool) -> _Stakes:
    statements = {kernel.activate: kernel.statements for kernel in map(activation_kernel, schedule.specs)}
    seconds, saving, for_calls = {}, 0.0, {Compilation("matrix product", dtype): _PRODUCT}
    for call in program.calls:
        has_adjoint = learns and call.outputs[0].tracked
        times = _WITH_THE_GRADIENT if has_adjoint else 1
        if isinstance(call.routine, DressedVertices) and (kind := _kind(call.routine)) in _ON_VERTICES:
            seconds[Compilation(f"vertices of {kind}", dtype)] = _VERTEX_LOOPS
            for_calls[Compilation(f"calls of {kind}", dtype)] = _VERTEX_CALLS
            saving += times * _ON_VERTICES[kind]
        elif isinstance(call.routine, KernelStage) and not call.routine.needs_torch:
            stage, length = call.routine.stage, statements.get(call.routine.stage, 0)
            name = f"{stage.function.__module__}.{stage.function.__name__}"
            own = _A_STEP * len(call.cost.forward) + _A_STATEMENT * length * max(1, length / _LONG_KERNEL)
            seconds[Compilation(name, dtype)] = own
            if has_adjoint:
                seconds[Compilation(f"adjoint of {name}", dtype)] = own
            if not call.outputs[0].recipe:  # such a result is kept from run to run
                saving += times * (_ON_A_STATEMENT * length + _saving_on(call))
    return _Stakes(seconds | for_calls, saving, frozenset(for_calls))


def _replay_stakes(program: Program, dtype: str) -> _Stakes:
    known = _stakes_of_replays.get(program)
    if known is None:
        seconds, saving = {Compilation("replay", dtype): _REPLAY_LOOPS}, 0.0
        for call in program.calls:
            own = _ON_A_CALL
            if isinstance(call.routine, DressedVertices):
                seconds[Compilation(f"launches of {_kind(call.routine)}", dtype)] = _VERTEX_LAUNCHES
                own = _ON_LAUNCHES[_kind(call.routine)]
            saving += own * (_REPLAYED_WITH_THE_GRADIENT if call.outputs[0].tracked else 1)
        known = _stakes_of_replays[program] = _Stakes(seconds, saving)
    return known


def _saving_on(call: Call) -> float:
    return _ON_A_STAGE + sum(
        (cost.in_torch or cost.operations) * (_ON_A_PRODUCT if cost.operands else _ON_AN_OPERATION)
        for cost in call.cost.forward
    )
