"""Read a torch model as linear maps and vertices in turn: model -> tape -> graph -> operations."""

import math
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.frontend.fusion import fuse
from cumulantnet.runtime.frontend.graph import ancestry
from cumulantnet.runtime.frontend.liveness import GraphLayout, layout_of, signature_of
from cumulantnet.runtime.frontend.lowering import lower
from cumulantnet.runtime.frontend.maps import Affine
from cumulantnet.runtime.frontend.parallel import join_parallel
from cumulantnet.runtime.frontend.reuse import Given, Reused
from cumulantnet.runtime.frontend.stacks import read_stack
from cumulantnet.runtime.frontend.tracing.checking import check
from cumulantnet.runtime.frontend.tracing.interpreter import build_graph
from cumulantnet.runtime.frontend.tracing.sandbox import untransformed
from cumulantnet.runtime.frontend.tracing.tape import Tape
from cumulantnet.runtime.frontend.tracing.tracer import trace
from cumulantnet.runtime.frontend.vertices import Activation, Operation

__all__ = ["Activation", "Affine", "Operation", "Reader", "own_shape", "read_network", "sample_shape"]


def read_network(model: nn.Module, width: int, input_shape: Sequence[int] | None = None) -> list[Operation]:
    """The model on flattened samples of `width` features: a linear map, a vertex, ..., a linear map.

    Weights and biases are differentiable functions of the model's parameters as they are now.
    """
    return Reader(model, width, input_shape)()


class Reader:
    """`read_network` for a model of which only the parameters' values change: it is traced at the first call."""

    def __init__(
        self, model: nn.Module, width: int, input_shape: Sequence[int] | None = None, tracks_input: bool = False
    ) -> None:
        """With `tracks_input`, a gradient by the input's cumulants is wanted."""
        self._model, self._width, self._shape = model, width, sample_shape(model, width, input_shape)
        self._tracks_input, self._has_checked_gradients = tracks_input, False
        self._trace: _Trace | None = None

    @without_autocast
    def __call__(self, has_new_weights: bool = False) -> list[Operation]:
        is_checked = self._has_checked_gradients or not torch.is_grad_enabled()
        if self._trace is not None and not self._trace.tape.reads_constants and is_checked:
            known = self._trace
            return known.operations() if has_new_weights else known.reused(known.tape.given, known.operations)
        if (operations := read_stack(self._model, self._shape, self._width)) is not None:
            return operations
        with untransformed(self._model) as stand_ins:
            traced = _Trace(trace(self._model, self._shape))
            operations = traced.operations()
            if traced.tape.has_draws:
                steady = _Trace(trace(self._model, self._shape, fixes_draws=True))
                check(self._model, steady.tape, steady.operations(), self._tracks_input)
            else:
                check(self._model, traced.tape, operations, self._tracks_input)
        if stand_ins:
            given = traced.tape.given
            given |= {
                register: stand_ins[id(tensor)][1] for register, tensor in given.items() if id(tensor) in stand_ins
            }
            return traced.operations()
        is_plain = not traced.tape.has_own_gradients and not self._tracks_input
        self._trace, self._has_checked_gradients = traced, is_plain or torch.is_grad_enabled()
        return operations


class _Trace:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.reused = tape, Reused()
        self._signature: list[object] = []
        self._layout = GraphLayout((), ())

    def operations(self, given: Given | None = None) -> list[Operation]:
        nodes = ancestry([join_parallel(fuse(build_graph(self.tape, given or self.tape.given).node, self.tape.like))])
        if (signature := signature_of(nodes)) != self._signature:
            self._signature, self._layout = signature, layout_of(nodes)
        return lower(nodes, self._layout, math.prod(self.tape.shape), self.tape.like)


def sample_shape(model: nn.Module, width: int, input_shape: Sequence[int] | None) -> tuple[int, ...]:
    """The shape in which the model takes one sample. A loaded model remembers its own."""
    if not isinstance(model, nn.Module):
        raise CumulantNetError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    input_shape = own_shape(model) if input_shape is None else input_shape
    if input_shape is None:
        return (width,)
    shape = checked_shape(input_shape)
    if math.prod(shape) != width:
        raise CumulantNetError(f"input_shape {shape} holds {math.prod(shape)} features, the input {width}")
    return shape


def own_shape(model: nn.Module) -> Sequence[int] | None:
    """What a loaded model knows. On a user's class, an attribute of this name may mean anything."""
    is_loaded = type(model) is nn.Sequential or hasattr(type(model), "knows_input_shape")
    return vars(model).get("input_shape") if is_loaded else None


def checked_shape(input_shape: Sequence[int]) -> tuple[int, ...]:
    sizes = input_shape if isinstance(input_shape, Sequence) else ()
    if not sizes or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise CumulantNetError(
            f"input_shape must be the positive sizes of one sample, such as (1, 28, 28), not {input_shape!r}"
        )
    return tuple(map(int, sizes))
