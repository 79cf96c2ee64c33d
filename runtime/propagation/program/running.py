"""Runs a Program, call by call."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from cumulantnet.runtime.backends.backends import Backend
from cumulantnet.runtime.propagation.program.program import Call, Program, Recipe

Value = TypeVar("Value")
# The content of each slot, by its index.
Values = list[Any]


class Keeper(Protocol):
    def kept(self, recipe: Recipe, make: Callable[[], Value]) -> Value: ...


def fed(program: Program, operands: Any) -> Values:
    values: Values = [None] * program.slot_count
    for slot, fetch, _ in program.feeds:
        values[slot.index] = fetch(operands)
    return values


def outputs_of(call: Call, backend: Backend, values: Values, keeper: Keeper) -> Sequence[Any]:
    inputs = [values[slot.index] for slot in call.inputs]
    if recipe := call.outputs[0].recipe:
        return keeper.kept(recipe, lambda: call.routine.run(backend, inputs))
    return call.routine.run(backend, inputs)


def run(program: Program, backend: Backend, values: Values, keeper: Keeper) -> Values:
    """Fills `values`, which hold the feeds."""
    for call, released in zip(program.calls, program.releases, strict=True):
        for slot, value in zip(call.outputs, outputs_of(call, backend, values, keeper), strict=True):
            values[slot.index] = value
        for slot in released:
            values[slot.index] = None
    return values
