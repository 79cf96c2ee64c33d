"""Compiles a generated loop by running it once, on values that emit their instructions.

numba's analysis of bytecode takes seconds for each hundred terms. A generated loop has no branch, so it needs none
of that: each operation is still typed and lowered by numba, but once for each combination of types.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from cumulantnet._support.numba_lanes import HAS_AVX512, Lanes, address_of, as_lanes, intrinsic, prefetch

Fields = TypeVar("Fields", bound=tuple[Any, ...])
_LINE_BITS = 512  # of the caches
_LONGEST_DOUBLED = 4000  # bytes of bytecode: a longer loop takes too long to compile twice
_LONGEST_BLOCK = 600  # instructions: several of LLVM's passes take a time that grows with the square


class _Tracer:
    def __init__(self, context: Any, builder: Any, is_short: bool) -> None:
        self.context, self.builder, self.is_short = context, builder, is_short
        self._lowerings: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._known: dict[tuple[Any, ...], tuple[_Traced, Any]] = {}

    def value(self, given: Any) -> _Traced:
        if isinstance(given, _Traced):
            return given
        if isinstance(given, tuple):
            items = [self.value(item) for item in given]
            kind = types.Tuple([types.unliteral(item.kind) for item in items])
            return _Traced(self, kind, self.context.make_tuple(self.builder, kind, [item.code for item in items]))
        kind = types.literal(given) if isinstance(given, int) else types.float64
        return _Traced(self, kind, self.context.get_constant(types.unliteral(kind), given))

    def call(self, function: Any, *given: Any) -> _Traced:
        arguments = [self.value(argument) for argument in given]
        kinds = tuple(argument.kind for argument in arguments)
        if (function, kinds) not in self._lowerings:
            typing = self.context.typing_context
            typed = typing.resolve_value_type(function)
            signature = typing.resolve_function_type(typed, kinds, {})
            self._lowerings[function, kinds] = signature, self.context.get_function(typed, signature)
        signature, lower = self._lowerings[function, kinds]
        pairs = zip(arguments, signature.args, strict=True)
        cast = [self.context.cast(self.builder, argument.code, argument.kind, kind) for argument, kind in pairs]
        return _Traced(self, signature.return_type, lower(self.builder, cast))

    def once(self, make: Callable[[], _Traced], *given: Any) -> _Traced:
        """What `make` gave for the same operands in this block. Terms share most of their leading factors."""
        if any(isinstance(operand, RunningSum) for operand in given):
            return make()
        key = id(self.builder.block), *(id(part) if isinstance(part, _Traced) else repr(part) for part in given)
        if key not in self._known:
            self._known[key] = make(), given  # which keeps their ids from being reused
        return self._known[key][0]

    def break_block(self) -> None:
        """With a branch that is never taken, which LLVM cannot know."""
        builder, word = self.builder, cgutils.int32_t
        hidden = builder.asm(ir.FunctionType(word, [word]), "", "=r,0", [word(0)], side_effect=True)
        with builder.if_then(builder.trunc(hidden, cgutils.bool_t), likely=False):
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    def product(self, *factors: Any) -> _Traced:
        if len(self.builder.block.instructions) > _LONGEST_BLOCK:
            self.break_block()
        lanes: Any = next((f.kind for f in factors if isinstance(f, _Traced) and isinstance(f.kind, Lanes)), None)

        def spread(factor: Any) -> Any:
            def make() -> _Traced:
                own = self.value(factor)
                return _Traced(self, lanes, as_lanes(self.context, self.builder, lanes, own.kind, own.code))

            is_ready = lanes is None or getattr(factor, "kind", None) == lanes
            return factor if is_ready else self.once(make, factor, "spread", lanes)

        return self.once(lambda: self.call(operator.mul, *map(spread, factors)), *factors)

    def extreme(self, order: str, *given: Any) -> _Traced:
        """`min` or `max` of indices."""
        best, *others = (self.value(index).code for index in given)
        for other in others:
            best = self.builder.select(self.builder.icmp_signed(order, other, best), other, best)
        return _Traced(self, types.intp, best)

    def range(self, *bounds: Any) -> Iterator[_Traced]:
        """The body runs once, between the head and the foot of a compiled loop."""
        start, stop, step = (self.value(bound).code for bound in ((*bounds, 1) if bounds[1:] else (0, *bounds, 1))[:3])
        with cgutils.for_range_slice(self.builder, start, stop, step) as (index, _):
            yield _Traced(self, types.intp, index)


def _operation(function: Any, *, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: self.tracer.call(function, *((*others, self) if reflected else (self, *others)))


class _Traced:
    """A value in the loop that is being compiled: its numba type and its LLVM value."""

    def __init__(self, tracer: _Tracer, kind: Any, code: Any) -> None:
        self.tracer, self.kind, self.code = tracer, kind, code

    __add__, __radd__ = _operation(operator.add), _operation(operator.add, reflected=True)
    __sub__, __rsub__ = _operation(operator.sub), _operation(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = _operation(operator.floordiv), _operation(operator.floordiv, reflected=True)
    __mod__, __and__ = _operation(operator.mod), _operation(operator.and_)
    __eq__, __ne__ = _operation(operator.eq), _operation(operator.ne)
    __le__, __ge__ = _operation(operator.le), _operation(operator.ge)
    __lt__, __gt__ = _operation(operator.lt), _operation(operator.gt)

    def __mul__(self, other: Any) -> Any:
        return self.tracer.product(self, other)

    def __rmul__(self, other: Any) -> Any:
        return self.tracer.product(other, self)

    def _address(self, index: Any) -> Any:
        tracer, at = self.tracer, self.tracer.value(index)
        return address_of(tracer.context, tracer.builder, self.kind, self.code, at.kind, at.code)

    def __getitem__(self, index: Any) -> Any:
        return _Traced(self.tracer, self.kind.dtype, self.tracer.builder.load(self._address(index)))

    def __setitem__(self, index: Any, given: Any) -> None:
        tracer, value = self.tracer, self.tracer.value(given)
        code = tracer.context.cast(tracer.builder, value.code, value.kind, self.kind.dtype)
        tracer.builder.store(code, self._address(index))

    def __iter__(self) -> Iterator[_Traced]:
        """The items of a tuple."""
        codes = cgutils.unpack_tuple(self.tracer.builder, self.code)
        return (_Traced(self.tracer, *pair) for pair in zip(self.kind, codes, strict=True))


class RunningSum(_Traced):
    """A value that inner loops change. Any other name in a traced loop is forgotten at the end of its iteration."""

    def __init__(self, start: _Traced) -> None:
        self.tracer, self.kind = start.tracer, start.kind
        self._slot = cgutils.alloca_once_value(self.tracer.builder, start.code)

    @property
    def code(self) -> Any:
        return self.tracer.builder.load(self._slot)

    def set(self, value: _Traced) -> None:
        self.tracer.builder.store(value.code, self._slot)

    def __iadd__(self, other: Any) -> RunningSum:  # type: ignore[misc]
        self.set(self + other)
        return self

    def __isub__(self, other: Any) -> RunningSum:  # type: ignore[misc]
        self.set(self - other)
        return self


def vectors(zero: Any, length: Any, stop: Any = None) -> Iterator[tuple[Any, Any]]:
    """Where each vector of a row starts, up to `stop`, and how many of its lanes are live.

    Without AVX-512 a mask can take ten cycles, so whole vectors get a copy of the body that has none.
    """
    tracer, width, start = zero.tracer, zero.kind.count, 0
    stop = length if stop is None else stop
    if tracer.is_short and not HAS_AVX512:
        start = tracer.extreme(">", length, 0) & -width
        for index in tracer.range(0, tracer.extreme("<", start, stop), width):
            yield index, width
    for index in tracer.range(start, stop, width):
        yield index, length - index


def fetch(pointer: Any, start: Any, stop: Any) -> None:
    """Ask for these entries in the second cache. The processor foresees plain runs, but not a matrix read in blocks."""
    tracer = pointer.tracer
    for index in tracer.range(start, stop, _LINE_BITS // pointer.kind.dtype.bitwidth):
        tracer.call(prefetch, pointer, index)


def when(condition: Any) -> Any:
    """`with when(condition)` is the `if` of traced code."""
    return condition.tracer.builder.if_then(condition.code)


def pick(condition: Any, chosen: Any, other: Any) -> Any:
    """`chosen if condition else other`."""
    tracer = condition.tracer
    chosen, other = tracer.value(chosen), tracer.value(other)
    return _Traced(tracer, chosen.kind, tracer.builder.select(condition.code, chosen.code, other.code))


def named(kind: type[Fields], sizes: Any) -> Fields:
    """The sizes of a launch as the named tuple that was given to it."""
    return kind(*(sizes[place] for place in range(len(vars(kind)["_fields"]))))


def traced(loop: Callable[..., None]) -> Callable[..., None]:
    """Marks a loop of `for`, `when`, arithmetic, indexing and intrinsics alone."""
    vars(loop)["is_traced"] = True
    return loop


def inlined(function: Callable[..., Any], result_type: Any = types.none) -> Any:
    """Traced code as an intrinsic. A loop over anything but a `range` is unrolled."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tracer = _Tracer(context, builder, len(function.__code__.co_code) <= _LONGEST_DOUBLED)
        known = {name: f for name, f in function.__globals__.items() if isinstance(f, extending._Intrinsic)}
        names = {name: functools.partial(tracer.call, f) for name, f in known.items()}
        names |= {"min": functools.partial(tracer.extreme, "<"), "max": functools.partial(tracer.extreme, ">")}
        arguments = (_Traced(tracer, *pair) for pair in zip(signature.args, values, strict=True))
        result = FunctionType(function.__code__, function.__globals__ | names | {"range": tracer.range})(*arguments)
        return (
            context.get_dummy_value()
            if result is None
            else context.cast(builder, result.code, result.kind, result_type)
        )

    def typed(_: Any, *kinds: Any) -> Any:
        return result_type(*map(types.unliteral, kinds)), emit

    own = inspect.signature(function).parameters.values()
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(typed)["__signature__"] = inspect.Signature([context, *own])
    return intrinsic(typed)


def for_numba(loop: Callable[..., None]) -> Callable[..., None]:
    """The function that numba is to compile for this loop."""
    if not hasattr(loop, "is_traced"):
        return loop
    body = inlined(loop)

    def whole(first: int, step: int, sizes: Any, data: Any, tables: Any) -> None:
        body(first, step, sizes, data, tables)

    # Machine code from the cache is linked by these names.
    whole.__module__, whole.__qualname__ = loop.__module__, loop.__qualname__
    return whole
