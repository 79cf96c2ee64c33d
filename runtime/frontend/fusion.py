"""Rewrites of a graph that make it cheaper or more exact.

Noise that is read only once moves into the product or sum that reads it, and so never becomes units of the state.
An activation that is read only by an elementwise product joins it as a gate. Either may be scaled, shifted and
rearranged on its way.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.graph import (
    Constant,
    GatherNode,
    Index,
    MappedNode,
    Node,
    Sum,
    Symbolic,
    VertexNode,
    ancestry,
    apply_vertex,
    with_inputs,
)
from cumulantnet.runtime.frontend.maps import Rearrangement
from cumulantnet.runtime.frontend.vertices import Activation, AddedNoise, Gate, Noise, Product, Sizes


class _Entries(NamedTuple):
    """A node whose entry i is an affine function of entry `sources[i]` of a draw or an activation."""

    origin: VertexNode
    sources: Index
    steps: tuple[Node, ...] = ()  # from the origin to the node

    @property
    def noise(self) -> Noise | None:
        """The node as noise, if its entries are independent."""
        vertex = self.origin.vertex
        if not isinstance(vertex, AddedNoise) or np.bincount(self.sources).max() > 1:
            return None
        noise = vertex.noise.rearranged(lambda x: x[self.sources])
        offset, scale = self.offset_and_scale(noise.scale)
        return replace(noise, offset=offset + scale * noise.offset, scale=scale * noise.scale)

    def offset_and_scale(self, like: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.stack([like.new_zeros(self.origin.size), like.new_ones(self.origin.size)])
        for step in self.steps:
            if isinstance(step, GatherNode):
                both = both[:, step.index]
            elif isinstance(step, MappedNode):
                both = step.part(both)
            else:
                shift = sum(term.entries.to(like) for term in step.inputs if isinstance(term, Constant))
                both = torch.stack([both[0] + shift, both[1]])
        return both[0], both[1]


def fuse(output: Node, like: Tensor) -> Node:
    """`like` has the dtype and device of the model."""
    nodes = ancestry([output])
    if not any(isinstance(node, VertexNode) and not isinstance(node.vertex, Activation) for node in nodes):
        return output
    _require_independent_draws(nodes)
    private = _private_entries(nodes)
    rebuilt: dict[Node, Node] = {}
    for node in nodes:
        inputs, found = [rebuilt[source] for source in node.inputs], [private.get(source) for source in node.inputs]
        fused = None
        if isinstance(node, Sum):
            fused = _with_added_noise(node, inputs, found)
        elif isinstance(node, VertexNode) and isinstance(node.vertex, Product):
            fused = _with_noise(node.vertex, inputs, found) or _as_gate(node.vertex, inputs, found, rebuilt, like)
        rebuilt[node] = fused or (with_inputs(node, inputs) if inputs else node)
    return rebuilt[output]


def _require_independent_draws(nodes: Sequence[Node]) -> None:
    draws = [node for node in nodes if isinstance(node, VertexNode) and isinstance(node.vertex, AddedNoise)]
    origins = Counter(draw.inputs[0] for draw in draws)
    for draw in reversed(draws):
        if origins[draw.inputs[0]] > 1:
            raise CumulantNetError(
                f"cannot propagate through {draw.name}: it compares a uniform draw that is also read elsewhere"
            )


def _entries(node: Node, known: dict[Node, _Entries]) -> _Entries | None:
    if isinstance(node, VertexNode):
        is_origin = isinstance(node.vertex, AddedNoise | Activation) and not node.vertex.bypass
        return _Entries(node, np.arange(node.size)) if is_origin else None
    variables = [source for source in node.inputs if not isinstance(source, Constant)]
    is_entrywise = isinstance(node, GatherNode | Sum) or (
        isinstance(node, MappedNode) and isinstance(node.part, Rearrangement)
    )
    if not is_entrywise or len(variables) != 1 or variables[0] not in known:
        return None
    origin, index, steps = known[variables[0]]
    return _Entries(origin, index[node.index] if isinstance(node, GatherNode) else index, (*steps, node))


def _private_entries(nodes: Sequence[Node]) -> dict[Node, _Entries]:
    """The nodes made of entries that only one operation reads."""
    known: dict[Node, _Entries] = {}
    readers: dict[Node, Index] = {}
    for node in nodes:
        if found := _entries(node, known):
            known[node] = found
        if not found or found.origin is node:
            for origin, index, _ in (known[source] for source in node.inputs if source in known):
                readers[origin] = readers.get(origin, 0) + np.bincount(index, minlength=origin.size).clip(max=1)
    return {
        node: found
        for node, found in known.items()
        if found.origin in readers and (readers[found.origin][found.sources] == 1).all()
    }


def _with_added_noise(node: Sum, inputs: list[Node], private: list[_Entries | None]) -> Node | None:
    for position, found in enumerate(private):
        others = inputs[:position] + inputs[position + 1 :]
        if found and not all(isinstance(other, Constant) for other in others) and (noise := found.noise):
            rest = Symbolic(others[0] if len(others) == 1 else Sum(tuple(others), node.size), (node.size,))
            return apply_vertex(AddedNoise(noise, name=found.origin.name), [rest], rest.shape).node
    return None


def _with_noise(product: Product, inputs: list[Node], private: list[_Entries | None]) -> Node | None:
    sizes, (left, right) = product.sizes, (found and found.noise for found in private)
    if right:
        vertex = replace(product, noise=right.rearranged(lambda x: x.reshape(sizes.b)))
        return apply_vertex(vertex, [Symbolic(inputs[0], sizes.a)], sizes.y).node
    if left:  # a b is the transpose of b^T a^T
        swapped = Sizes(sizes.n, sizes.j, sizes.k, sizes.i)
        vertex = replace(product, sizes=swapped, noise=left.rearranged(lambda x: x.reshape(sizes.a).mT))
        return _transposed(apply_vertex(vertex, [_transposed(Symbolic(inputs[1], sizes.b))], swapped.y)).node
    return None


def _transposed(value: Symbolic) -> Symbolic:
    return value.take(value.positions.swapaxes(1, 2))


def _as_gate(
    product: Product, inputs: list[Node], private: list[_Entries | None], rebuilt: dict[Node, Node], like: Tensor
) -> Node | None:
    sizes, shapes = product.sizes, (product.sizes.a, product.sizes.b)
    for side in (1, 0) if sizes.k == 1 else ():
        if not (found := private[side]) or not isinstance(activation := found.origin.vertex, Activation):
            continue
        index = np.broadcast_to(found.sources.reshape(shapes[side]), sizes.y)
        if activation.function.kinks and np.bincount(index.ravel()).max() > 1:
            continue  # between two copies of one unit, the series of a kink's derivative is slow
        b = Symbolic(rebuilt[found.origin.inputs[0]], (found.origin.size,)).take(index)
        a = Symbolic(inputs[1 - side], shapes[1 - side]).expand(sizes.y)
        gate = apply_vertex(Gate(activation.function, product.outputs, name=product.name), [b, a], sizes.y)
        if not all(isinstance(step, GatherNode) for step in found.steps):
            offset, scale = (x.reshape(shapes[side]) for x in found.offset_and_scale(like))
            gate = gate * scale + a * offset if any(isinstance(step, Sum) for step in found.steps) else gate * scale
        return gate.node
    return None
