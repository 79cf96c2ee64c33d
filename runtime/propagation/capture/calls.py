"""Which calls of a Program can be recorded, and their launches."""

import math
from collections.abc import Iterable

from cumulantnet._support.numba_executor import Array
from cumulantnet.runtime.backends.kernels import compiled_twin
from cumulantnet.runtime.backends.recorder import Recorder
from cumulantnet.runtime.gaussian.launches.vertices import has_launches, recorded_vertices
from cumulantnet.runtime.propagation.capture.functions import FUNCTIONS
from cumulantnet.runtime.propagation.program.program import Call, KernelStage, Slot, TorchFunction
from cumulantnet.runtime.propagation.rules.dressing import DressedVertices


def is_recordable(call: Call) -> bool:
    routine = call.routine
    if isinstance(routine, KernelStage):
        return not routine.needs_torch
    if isinstance(routine, DressedVertices):
        return has_launches(routine.function, math.prod(call.inputs[0].shape))
    return isinstance(routine, TorchFunction) and routine.name in FUNCTIONS and not routine.is_trained


def record(run: Recorder, calls: Iterable[Call], arrays: dict[Slot, Array]) -> None:
    """Adds each call's results to `arrays`, which hold what the calls read."""
    for call in calls:
        routine, inputs = call.routine, [arrays[slot] for slot in call.inputs]
        if isinstance(routine, KernelStage):
            outputs = compiled_twin(routine.stage)(run, *inputs)
        elif isinstance(routine, DressedVertices):
            outputs = recorded_vertices(run, routine.function, routine.kept, routine.counts, *inputs)
        else:
            outputs = (FUNCTIONS[routine.name](run, call.outputs[0].shape, *inputs),)
        arrays.update(zip(call.outputs, outputs, strict=True))
