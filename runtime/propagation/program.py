"""The Program: a list of calls of ops on numbered values. It holds shapes and no numbers."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from cumulantnet._support.interface import Cost, Shape, Stage, StageCost
from cumulantnet.runtime.backends.backends import Backend
from cumulantnet.runtime.backends.ops import KernelStage, MakeConstant, Op, TorchFunction

Content = TypeVar("Content")
# The content of each value during a run, by its index.
Env = list[Any]


class CacheKey(NamedTuple):
    """How a value follows from the input's cumulants alone. Such a value is prepared once for each input."""

    steps: object
    is_pooled: bool = False  # it depends on the weights of the groups too


class Cache(Protocol):
    def cached(self, key: CacheKey, make: Callable[[], Content], /) -> Content: ...


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """As a rule a tensor whose first axis runs over the groups."""

    index: int
    shape: Shape
    tracked: bool  # a gradient flows through it
    key: CacheKey | None = None


class Call(NamedTuple):
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    cost: StageCost
    block: int  # a linear map and its vertex, counted from 0

    def run(self, backend: Backend, env: Env, cache: Cache | None) -> None:
        inputs = [env[value.index] for value in self.inputs]
        if cache and (key := self.outputs[0].key):
            # Each backend has its own entry, since they round differently.
            outputs = cache.cached(CacheKey((backend, key.steps), key.is_pooled), lambda: self.op.run(backend, inputs))
        else:
            outputs = self.op.run(backend, inputs)
        for value, content in zip(self.outputs, outputs, strict=True):
            env[value.index] = content


class Input(NamedTuple):
    """A value that comes from outside: `fetch` takes it from the operands of a run."""

    value: Value
    fetch: Callable[[Any], Any]
    is_parameter: bool


@dataclass(frozen=True, eq=False)
class Program:
    """After the `calls`, the values of `results` are filled; any other is emptied after its last use."""

    inputs: tuple[Input, ...]
    calls: tuple[Call, ...]
    results: tuple[Value, ...]
    size: int  # of an Env
    dtype: torch.dtype
    plans: dict[str, Any] = field(default_factory=dict)  # by backend, once they are counted

    def bind(self, operands: Any) -> Env:
        env: Env = [None] * self.size
        for value, fetch, _ in self.inputs:
            env[value.index] = fetch(operands)
        return env

    def run(self, backend: Backend, env: Env, cache: Cache | None = None) -> Env:
        """Call by call. It fills `env`, which holds the inputs."""
        for call, released in zip(self.calls, self.releases, strict=True):
            call.run(backend, env, cache)
            for value in released:
                env[value.index] = None
        return env

    @cached_property
    def releases(self) -> tuple[tuple[Value, ...], ...]:
        """For each call, the values that nothing needs after it."""
        needed, found = set(self.results), []
        for call in reversed(self.calls):
            found.append(tuple(value for value in dict.fromkeys(call.inputs + call.outputs) if value not in needed))
            needed.update(call.inputs)
        return tuple(found[::-1])

    def towards(self, results: Iterable[Value], known: Collection[Value] = ()) -> "Program":
        """The part that gives these results, where the `known` values are filled already."""
        wanted = tuple(dict.fromkeys(results))
        needed, calls = set(wanted).difference(known), []
        for call in reversed(self.calls):
            if needed.intersection(call.outputs):
                needed.update(value for value in call.inputs if value not in known)
                calls.append(call)
        inputs = tuple(each for each in self.inputs if each.value in needed)
        return Program(inputs, tuple(calls[::-1]), wanted, self.size, self.dtype)

    @cached_property
    def filled(self) -> frozenset[Value]:
        return frozenset(each.value for each in self.inputs).union(*(call.outputs for call in self.calls))

    @cached_property
    def borrowed(self) -> tuple[Value, ...]:
        """What an earlier part must leave for this one."""
        read = [*(value for call in self.calls for value in call.inputs), *self.results]
        return tuple(value for value in dict.fromkeys(read) if value not in self.filled)


class Builder:
    """Collects calls while a network is lowered. Those that no result needs are dropped, so a rule may offer more."""

    def __init__(self, operands: Any, like: Tensor) -> None:
        self.operands, self.dtype, self.device = operands, like.dtype, like.device
        self.block = 0
        self._inputs: list[Input] = []
        self._calls: list[Call] = []
        self._size = 0

    def _value(self, shape: Shape, tracked: bool, key: CacheKey | None = None) -> Value:
        self._size += 1
        return Value(self._size - 1, tuple(shape), tracked and torch.is_grad_enabled(), key)

    def input(self, fetch: Callable[[Any], Any], shape: Shape, tracked: bool, key: CacheKey | None = None) -> Value:
        """Something that is not the model's. It is not fetched before the Program runs."""
        self._inputs.append(Input(self._value(shape, tracked, key), fetch, is_parameter=False))
        return self._inputs[-1].value

    def parameter(self, fetch: Callable[[Any], Tensor]) -> Value:
        tensor = fetch(self.operands)
        self._inputs.append(Input(self._value(tensor.shape, tensor.requires_grad), fetch, is_parameter=True))
        return self._inputs[-1].value

    def run(self, op: Op, *inputs: Value, cached: bool = False, tracked: bool = False) -> tuple[Value, ...]:
        """Add a call. With `cached`, a result that follows from the input's cumulants alone is cached.

        `tracked` says that the op holds parameters of its own.
        """
        cost = op.cost(*(value.shape for value in inputs))
        tracked, key = tracked or any(value.tracked for value in inputs), None
        keys = [value.key for value in inputs if value.key]
        if cached and len(keys) == len(inputs):
            key = CacheKey((op.name, *keys), any(part.is_pooled for part in keys))
        outputs = tuple(self._value(shape, tracked, key) for shape in cost.outputs)
        self._calls.append(Call(op, inputs, outputs, cost, self.block))
        return outputs

    def apply(self, op: Op, *inputs: Value) -> Value:
        """As `run`, for one result."""
        return self.run(op, *inputs)[0]

    def stage(self, stage: Stage, *inputs: Value, cached: bool = False) -> tuple[Value, ...]:
        return self.run(KernelStage(stage), *inputs, cached=cached)

    def compute_many(
        self,
        name: str,
        function: Callable[..., Any],
        *inputs: Value,
        shapes: Sequence[Shape],
        operations: int = 0,
        products: int = 0,
        scratch: int = 0,
        sides: tuple[tuple[int, ...], ...] | None = None,
        cached: bool = False,
        tracked: bool = False,
    ) -> tuple[Value, ...]:
        """Call a torch function. `products` are its operations in matrix products, and `operations` the others.

        `scratch` counts the entries of its temporaries. `sides` lists the inputs that each side of the products depends
        on: by default the first on one side, and the others opposite.
        """
        forward = [Cost("elementwise", operations, sum(map(math.prod, shapes)) + scratch)]
        if products:
            sides = sides or (tuple(range(len(inputs))[:1]), tuple(range(1, len(inputs))))
            forward.append(Cost("contract", products, operands=sides))
        adjoint = [Cost("", entries=sum(math.prod(value.shape) for value in inputs if value.tracked) + scratch)]
        op = TorchFunction(name, function, StageCost(shapes, forward, adjoint), tracked)
        return self.run(op, *inputs, cached=cached, tracked=tracked)

    def compute(self, name: str, function: Callable[..., Any], *inputs: Value, shape: Shape, **options: Any) -> Value:
        """As `compute_many`, for one result."""
        return self.compute_many(name, function, *inputs, shapes=[shape], **options)[0]

    def full(self, shape: Shape, number: float) -> Value:
        dtype, device = self.dtype, self.device
        return self.apply(MakeConstant(lambda: torch.full(shape, number, dtype=dtype, device=device), shape))

    def vector(self, numbers: Sequence[float]) -> Value:
        dtype, device = self.dtype, self.device
        return self.apply(MakeConstant(lambda: torch.tensor(numbers, dtype=dtype, device=device), (len(numbers),)))

    def identity(self, width: int) -> Value:
        dtype, device = self.dtype, self.device
        return self.apply(MakeConstant(lambda: torch.eye(width, dtype=dtype, device=device), (width, width)))

    def program(self) -> Program:
        """Every call so far. An objective adds calls to earlier blocks, and these move there to free memory early."""
        calls = sorted(self._calls, key=lambda call: call.block)
        return Program(tuple(self._inputs), tuple(calls), (), self._size, self.dtype)
