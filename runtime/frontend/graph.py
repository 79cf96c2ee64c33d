"""The graph of a model on one sample: linear nodes and vertices, each a flat vector of entries.

A node knows its inputs, so the output stands for the whole graph, and what it does not reach is never computed.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet.runtime.frontend.maps import Part, Rearrangement, RowMap
from cumulantnet.runtime.frontend.vertices import Vertex

Index = NDArray[np.int64]
_SERIALS = itertools.count()


@dataclass(eq=False, repr=False)
class Node:
    inputs: tuple["Node", ...]
    size: int
    name: str = field(default="", kw_only=True)
    serial: int = field(default_factory=_SERIALS.__next__, kw_only=True)  # larger than those of its inputs


class SourceNode(Node):
    """The model's input, or the state that a linear map reads."""


@dataclass(eq=False, repr=False)
class Constant(Node):
    entries: Tensor


@dataclass(eq=False, repr=False)
class GatherNode(Node):
    """Entry i is entry `index[i]` of the input."""

    index: Index


class Concatenation(Node):
    pass


class Sum(Node):
    pass


@dataclass(eq=False, repr=False)
class MappedNode(Node):
    """The input through a linear part. A Rearrangement here only scales."""

    part: Part


@dataclass(eq=False, repr=False)
class VertexNode(Node):
    """`vertex` on its inputs laid end to end. It may have none, as noise has."""

    vertex: Vertex


def zeros(size: int) -> Constant:
    return Constant((), size, torch.zeros(size, device="cpu"))


def gather(node: Node, index: Index) -> Node:
    """Entries of a node, read as directly as they can be: not through other gathers, nor from unread parts."""
    if len(index) == node.size and np.array_equal(index, np.arange(node.size)):
        return node
    if not len(index):
        return zeros(0)
    if isinstance(node, Constant):
        return Constant((), len(index), node.entries[torch.from_numpy(index)])
    if isinstance(node, GatherNode):
        return gather(node.inputs[0], node.index[index])
    if isinstance(node, Concatenation):
        sizes = np.array([part.size for part in node.inputs])
        owners = np.searchsorted(sizes.cumsum(), index, side="right")
        is_read = np.bincount(owners, minlength=len(sizes)) > 0
        if not is_read.all():
            read = concatenation(itertools.compress(node.inputs, is_read))
            return gather(read, index - (sizes * ~is_read).cumsum()[owners])
    return GatherNode((node,), len(index), index)


def concatenation(nodes: Iterable[Node]) -> Node:
    parts = [part for node in nodes for part in (node.inputs if isinstance(node, Concatenation) else [node])]
    parts = [part for part in parts if part.size]
    if len(parts) < 2:
        return parts[0] if parts else zeros(0)
    origins = [part.inputs[0] if isinstance(part, GatherNode) else part for part in parts]
    if len(set(origins)) == 1:
        indices = [part.index if isinstance(part, GatherNode) else np.arange(part.size) for part in parts]
        return gather(origins[0], np.concatenate(indices))
    return Concatenation(tuple(parts), sum(part.size for part in parts))


def with_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    """The same operation on other nodes of the same sizes."""
    if isinstance(node, GatherNode):
        return gather(inputs[0], node.index)
    if isinstance(node, Concatenation):
        return concatenation(inputs)
    return replace(node, inputs=tuple(inputs), serial=next(_SERIALS))


def ancestry(nodes: Iterable[Node], is_end: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """These nodes and all that they read, inputs first. The walk does not go past an end."""
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            if not is_end(node):
                waiting += node.inputs
    return sorted(found, key=lambda node: node.serial)


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A tensor inside the model, on a batch of one sample: its batch axis has size 1, wherever it has moved."""

    node: Node
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def positions(self) -> Index:
        """Each entry's place in the flat node. Slice or transpose this, and `take` the result."""
        return np.arange(self.size).reshape(self.shape)

    def reshape(self, shape: Sequence[int]) -> "Symbolic":
        return Symbolic(self.node, np.empty(self.size, bool).reshape(shape).shape)

    def take(self, positions: Index) -> "Symbolic":
        return Symbolic(gather(self.node, np.array(positions).reshape(-1)), np.shape(positions))

    def __getitem__(self, key: Any) -> "Symbolic":
        return self.take(self.positions[key])

    def expand(self, shape: Sequence[int]) -> "Symbolic":
        if math.prod(shape) == self.size:
            return Symbolic(self.node, tuple(shape))
        return self.take(np.broadcast_to(self.positions, shape))

    def __add__(self, other: "Symbolic | Tensor | float") -> "Symbolic":
        shape = np.broadcast_shapes(self.shape, getattr(other, "shape", ()))
        if not isinstance(other, Symbolic | Tensor) and other == 0:
            return self
        term = other.expand(shape) if isinstance(other, Symbolic) else constant(other, shape)
        return Symbolic(Sum((self.expand(shape).node, term.node), term.size), shape)

    __radd__ = __add__

    def __mul__(self, factor: Tensor | float) -> "Symbolic":
        if not isinstance(factor, Tensor) and factor == 1:
            return self
        shape = np.broadcast_shapes(self.shape, getattr(factor, "shape", ()))
        sizes = (1,) * len(shape) + tuple(getattr(factor, "shape", ()))
        shared = itertools.takewhile(lambda pair: pair[1] == 1, zip(shape[::-1], sizes[::-1], strict=False))
        scale = Rearrangement(math.prod(shape), None, _flat(factor, shape), math.prod(size for size, _ in shared))
        return self.expand(shape).mapped(scale, shape)

    __rmul__ = __mul__

    def __neg__(self) -> "Symbolic":
        return self * -1

    def __sub__(self, other: "Symbolic | Tensor | float") -> "Symbolic":
        return self + -other

    def mapped(self, part: Part, shape: Sequence[int]) -> "Symbolic":
        return Symbolic(MappedNode((self.node,), part.outputs, part), tuple(shape))

    def linear(self, matrix: Tensor) -> "Symbolic":
        """A matrix (outputs, inputs) on the last axis."""
        return self.mapped(RowMap.of_matrix(matrix, math.prod(self.shape[:-1])), (*self.shape[:-1], len(matrix)))

    def apply(self, function: Callable[[Tensor], Tensor], shape: Sequence[int], operations: int = 0) -> "Symbolic":
        """Any linear function from tensors (count, *self.shape) to (count, *shape)."""
        own, size = self.shape, math.prod(shape)

        def on_rows(rows: Tensor) -> Tensor:
            return function(rows.reshape(len(rows), *own)).reshape(len(rows), size)

        return self.mapped(RowMap(on_rows, size, operations or 2 * max(size, self.size)), shape)


def _flat(entries: Tensor | float, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(entries, Tensor):
        entries = torch.tensor(entries, dtype=torch.float64, device="cpu")
    if entries.numel() == 1 < math.prod(shape):
        return entries.reshape(1).expand(math.prod(shape))  # the stride of zero shows that it is one number
    if entries.ndim == 1 and len(entries) == math.prod(shape):
        return entries  # a layer's bias stays the parameter itself
    return entries.expand(shape).reshape(-1)


def constant(entries: Tensor | float, shape: Sequence[int] | None = None) -> Symbolic:
    shape = tuple(getattr(entries, "shape", ()) if shape is None else shape)
    return Symbolic(Constant((), math.prod(shape), _flat(entries, shape)), shape)


def joined(values: Iterable[Symbolic]) -> Symbolic:
    """The entries of all values, end to end."""
    node = concatenation(value.node for value in values)
    return Symbolic(node, (node.size,))


def apply_vertex(vertex: Vertex, operands: Sequence[Symbolic], shape: Sequence[int]) -> Symbolic:
    """The result of a vertex that reads the operands' entries end to end, and leaves those of `shape`."""
    inputs = tuple(operand.node for operand in operands)
    return Symbolic(VertexNode(inputs, math.prod(shape), vertex, name=vertex.name), tuple(shape))
