"""What a Program is made of. It holds shapes and no numbers, so one serves every call of the same outline."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from cumulantnet._support.interface import Shape, Stage, StageCost
from cumulantnet.runtime.backends.backends import TORCH, Backend


class Recipe(NamedTuple):
    """How a value follows from the input's cumulants alone. Such a value is kept with them for the next run."""

    steps: Hashable
    is_pooled: bool = False  # it depends on the weights of the groups too


@dataclass(frozen=True, eq=False, slots=True)
class Slot:
    """The place of one value, as a rule a tensor whose first axis runs over the groups."""

    index: int
    shape: Shape
    tracked: bool  # a gradient flows through it
    recipe: Recipe | None = None


class Routine(Protocol):
    """What a call runs."""

    @property
    def name(self) -> str: ...

    def cost(self, *shapes: Shape) -> StageCost: ...

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]: ...


@dataclass(frozen=True)
class KernelStage:
    """A stage of a generated kernel. The adjoints of numba skip some inputs, so a gradient by those needs torch."""

    stage: Stage
    needs_torch: bool = False

    @property
    def name(self) -> str:
        return self.stage.function.__name__

    def cost(self, *shapes: Shape) -> StageCost:
        return self.stage.cost(*shapes)

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        return (TORCH if self.needs_torch else backend).call(self.stage, values)


@dataclass(frozen=True)
class TorchFunction:
    """A differentiable function that returns a tensor or a tuple of them. It is the same on both backends."""

    name: str
    function: Callable[..., Any]
    declared: StageCost
    is_trained: bool  # it holds parameters of its own

    def cost(self, *shapes: Shape) -> StageCost:
        return self.declared

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        result = self.function(*values)
        return result if isinstance(result, tuple) else (result,)


class Call(NamedTuple):
    routine: Routine
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    cost: StageCost
    block: int  # a linear map and its vertex, counted from 0


class Feed(NamedTuple):
    """A value that comes from outside: `fetch` takes it from the operands of a run."""

    slot: Slot
    fetch: Callable[[Any], Any]
    is_parameter: bool


@dataclass(frozen=True, eq=False)
class Program:
    """After the `calls`, the slots of `results` are filled; any other is emptied after its last use."""

    feeds: tuple[Feed, ...]
    calls: tuple[Call, ...]
    results: tuple[Slot, ...]
    slot_count: int
    itemsize: int
    plans: dict[str, Any] = field(default_factory=dict)  # by backend, once they are counted

    @cached_property
    def releases(self) -> tuple[tuple[Slot, ...], ...]:
        """For each call, the slots that nothing needs after it."""
        needed, found = set(self.results), []
        for call in reversed(self.calls):
            found.append(tuple(slot for slot in dict.fromkeys(call.inputs + call.outputs) if slot not in needed))
            needed.update(call.inputs)
        return tuple(found[::-1])

    def towards(self, results: Iterable[Slot], known: Collection[Slot] = ()) -> "Program":
        """The part that gives these results, where the `known` slots are filled already."""
        wanted = tuple(dict.fromkeys(results))
        needed, calls = set(wanted).difference(known), []
        for call in reversed(self.calls):
            if needed.intersection(call.outputs):
                needed.update(slot for slot in call.inputs if slot not in known)
                calls.append(call)
        feeds = tuple(feed for feed in self.feeds if feed.slot in needed)
        return Program(feeds, tuple(calls[::-1]), wanted, self.slot_count, self.itemsize)

    @cached_property
    def filled(self) -> frozenset[Slot]:
        return frozenset(feed.slot for feed in self.feeds).union(*(call.outputs for call in self.calls))

    @cached_property
    def borrowed(self) -> tuple[Slot, ...]:
        """What an earlier part must leave for this one."""
        read = [*(slot for call in self.calls for slot in call.inputs), *self.results]
        return tuple(slot for slot in dict.fromkeys(read) if slot not in self.filled)
