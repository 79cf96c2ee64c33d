"""Which backend runs a Program.

numba is faster on the CPU once it has compiled. Until then "auto" runs torch, and adds up the time that numba would
have saved. It compiles when that sum, with the runs known to follow, reaches the time that compiling takes.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import fits
from cumulantnet.runtime.kernels.backends import NUMBA, TORCH, Backend
from cumulantnet.runtime.kernels.kernels import activation_kernel
from cumulantnet.runtime.kernels.readiness import Compilation, is_ready, note_ready
from cumulantnet.runtime.propagation.passages.dressing import DressedVertices
from cumulantnet.runtime.propagation.program.costs import plan_of
from cumulantnet.runtime.propagation.program.program import Call, KernelStage, Program
from cumulantnet.runtime.propagation.schedule import Schedule
from cumulantnet.runtime.vertices.vertices import relu_slope

# Rough seconds on one core; only their ratios matter. To compile:
_TO_START, _A_STEP, _VERTEX_LOOPS = 2.0, 0.1, 4.0
_SHORT_KERNEL, _LONG_KERNEL, _A_STATEMENT = 400, 20_000, 0.001  # past a long kernel, time grows as a square
# What numba saves:
_ON_A_STAGE, _ON_A_STATEMENT, _ON_VERTICES, _ON_AN_OPERATION, _ON_A_PRODUCT = 5e-5, 3e-6, 3e-4, 5e-10, 1e-11
_WITH_THE_GRADIENT = 3
# The same for a replay, against numba call by call:
_REPLAY_LOOPS, _VERTEX_LAUNCHES = 1.0, 5.0
_ON_A_CALL, _ON_RELU, _ON_QUADRATURE = 5e-5, 2e-4, 6e-4
_RUNS_A_RECORDING = 8  # recording and loading its loops take as long as about this many runs


class _Stakes(NamedTuple):
    seconds_to_compile: dict[Compilation, float]
    saving: float  # in each run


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
        seconds, self._saving = known[learns]
        self._missing = frozenset(compilation for compilation in seconds if not is_ready(compilation))
        if name == NUMBA.name or not self._missing:
            self.backend = NUMBA
            return
        pays = _forgone[self._missing] + repeats * self._saving >= _TO_START + sum(
            map(seconds.__getitem__, self._missing)
        )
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
        seconds, saving = _replay_stakes(program, self._dtype)
        return runs * saving >= sum(own for compilation, own in seconds.items() if not is_ready(compilation))

    def note_replay(self, program: Program) -> None:
        note_ready(_replay_stakes(program, self._dtype).seconds_to_compile.keys())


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
    seconds, saving = {}, 0.0
    for call in program.calls:
        has_adjoint = learns and call.outputs[0].tracked
        if isinstance(call.routine, DressedVertices) and call.routine.function.coefficients is None:
            is_relu = relu_slope(call.routine.function) is not None
            seconds[Compilation("ReLU's vertices" if is_relu else "vertices by quadrature", dtype)] = _VERTEX_LOOPS
            saving += _ON_VERTICES
        elif isinstance(call.routine, KernelStage) and not call.routine.needs_torch:
            stage, length = call.routine.stage, statements.get(call.routine.stage, 0)
            name = f"{stage.function.__module__}.{stage.function.__name__}"
            own = _A_STEP * len(call.footprint.forward) + _A_STATEMENT * length * max(1, length / _LONG_KERNEL)
            seconds[Compilation(name, dtype)] = own
            if has_adjoint:
                seconds[Compilation(f"adjoint of {name}", dtype)] = own
            if not call.outputs[0].recipe:  # such a result is kept from run to run
                saving += (_WITH_THE_GRADIENT if has_adjoint else 1) * (_ON_A_STATEMENT * length + _saving_on(call))
    return _Stakes(seconds, saving)


def _replay_stakes(program: Program, dtype: str) -> _Stakes:
    known = _stakes_of_replays.get(program)
    if known is None:
        seconds, saving = {Compilation("replay", dtype): _REPLAY_LOOPS}, 0.0
        for call in program.calls:
            own = _ON_A_CALL
            if isinstance(call.routine, DressedVertices):
                function = call.routine.function
                kind = (
                    "ReLU" if relu_slope(function) is not None else "polynomials" if function.coefficients else "rules"
                )
                seconds[Compilation(f"launches of {kind}", dtype)] = _VERTEX_LAUNCHES
                own = _ON_RELU if kind == "ReLU" else _ON_QUADRATURE
            saving += own * (_WITH_THE_GRADIENT if call.outputs[0].tracked else 1)
        known = _stakes_of_replays[program] = _Stakes(seconds, saving)
    return known


def _saving_on(call: Call) -> float:
    return _ON_A_STAGE + sum(
        (cost.in_torch or cost.operations) * (_ON_A_PRODUCT if cost.operands else _ON_AN_OPERATION)
        for cost in call.footprint.forward
    )
