"""What a Program will cost, from the cost of each call."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cumulantnet._support.interface import Cost
from cumulantnet.runtime.backends.backends import TORCH, Backend
from cumulantnet.runtime.backends.ops import Primitive, TorchFunction
from cumulantnet.runtime.base.memory import format_bytes
from cumulantnet.runtime.propagation.program import Call, Program

_INDEX_BYTES = 8
# The holes that torch's freed temporaries leave in the heap are about as large as the live ones.
_ALLOCATOR_SLACK = 2


@dataclass(frozen=True)
class Step:
    block: int  # a linear map and its vertex, counted from 0 as in a mask
    name: str
    operations: int
    nbytes: int
    is_product: bool = False  # of matrices, or a convolution


@dataclass(frozen=True, repr=False)
class Plan:
    """The steps of one evaluation. `operations` counts each multiplication and addition."""

    backend: str
    steps: tuple[Step, ...]
    operations: int
    peak_bytes: int

    def __repr__(self) -> str:
        rows = [("block", "step", "operations", "memory")]
        rows += [(str(s.block), s.name, f"{s.operations:,}", format_bytes(s.nbytes)) for s in self.steps]
        a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{row[0]:>{a}}  {row[1]:<{b}}  {row[2]:>{c}}  {row[3]:>{d}}" for row in rows]
        total = f"{self.operations:,} operations, peak memory {format_bytes(self.peak_bytes)}, backend {self.backend}"
        return "\n".join([*lines, total])


def plan_of(program: Program, backend: Backend) -> Plan:
    if backend.name not in program.plans:
        steps = tuple(step for step in _steps(program, backend) if step.operations)
        operations = sum(step.operations for step in steps)
        program.plans[backend.name] = Plan(backend.name, steps, operations, _peak_bytes(program, backend))
    plan: Plan = program.plans[backend.name]
    return plan


def _in_torch(call: Call, backend: Backend) -> bool:
    return backend is TORCH or isinstance(call.op, TorchFunction | Primitive)


def _forward(call: Call, backend: Backend) -> list[Cost]:
    costs = call.cost.forward
    return [c._replace(operations=c.in_torch) if c.in_torch and _in_torch(call, backend) else c for c in costs]


def _adjoint(call: Call) -> list[Cost]:
    """The steps of the kernel's own adjoint that the tracked inputs need."""
    if not call.outputs[0].tracked:
        return []
    return [c for c in call.cost.adjoint if not c.serves or any(call.inputs[i].tracked for i in c.serves)]


def _autograd(call: Call, backend: Backend) -> Iterator[Cost]:
    """torch repeats a product once for each side that is tracked, and any other step about twice."""
    is_trained = isinstance(call.op, TorchFunction) and call.op.is_trained
    for cost in reversed(_forward(call, backend) if call.outputs[0].tracked else []):
        sides = [any(call.inputs[i].tracked for i in side) for side in cost.operands]
        repeats = min(sum(sides) + is_trained, 2) if sides else 2
        yield cost._replace(label=f"{cost.label}, backward", operations=repeats * cost.operations)


def _steps(program: Program, backend: Backend) -> Iterator[Step]:
    costs = [(call, cost) for call in program.calls for cost in _forward(call, backend)]
    for call in reversed(program.calls):
        costs += [(call, cost) for cost in (_autograd(call, backend) if _in_torch(call, backend) else _adjoint(call))]
    for call, cost in costs:
        name, is_product = f"{call.op.name}: {cost.label}", cost.label.startswith("contract")
        yield Step(call.block, name, cost.operations, cost.entries * program.dtype.itemsize, is_product)


def _peak_bytes(program: Program, backend: Backend) -> int:
    """A tracked call keeps all that it made until the backward pass. Any other leaves only its results."""
    tables: dict[tuple[str, int], int] = {}
    releasable: dict[int, int] = {}
    held = peak = backward = 0
    for call, released in zip(program.calls, program.releases, strict=True):
        forward, adjoint, in_torch = call.cost.forward, _adjoint(call), _in_torch(call, backend)
        tables |= {(cost.label, cost.tables): cost.tables for cost in (*forward, *adjoint)}
        made = sum(cost.entries for cost in forward)
        temporaries = _ALLOCATOR_SLACK * max((cost.live for cost in forward), default=0) if in_torch else 0
        peak = max(peak, held + made + temporaries)
        if call.outputs[0].tracked:
            held += made + in_torch * sum(cost.saved for cost in forward)
            backward = max(backward, sum(cost.entries for cost in adjoint) + temporaries)
            for value in call.inputs:
                releasable.pop(value.index, None)
        else:
            held += sum(math.prod(value.shape) for value in call.outputs)
            releasable |= {value.index: math.prod(value.shape) for value in call.outputs if not value.key}
        held -= sum(releasable.pop(value.index, 0) for value in released)
    return max(peak, held + backward) * program.dtype.itemsize + sum(tables.values()) * _INDEX_BYTES
