"""Rewrites of a graph that make it cheaper or more exact.

Noise that is read only once moves into the product or sum that reads it, and so never becomes units of the state.
An activation that is read only by an elementwise product joins it as a gate.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.networks.graph import (
    Constant,
    Gather,
    Index,
    Mapped,
    Node,
    Sum,
    Value,
    VertexNode,
    ancestry,
    through,
    with_inputs,
)
from cumulantnet.runtime.networks.joint import AddedNoise, Gate, JointVertex, Product, Sizes
from cumulantnet.runtime.networks.maps import Rearrangement
from cumulantnet.runtime.networks.noise import Noise
from cumulantnet.runtime.networks.operations import Activation


class _Drawn(NamedTuple):
    """A node that is `noise`, which is made of these entries of one draw."""

    draw: VertexNode
    entries: Index
    noise: Noise


def fuse(output: Node) -> Node:
    nodes = ancestry([output])
    if not any(isinstance(node, VertexNode) and isinstance(node.vertex, JointVertex) for node in nodes):
        return output
    _require_independent_draws(nodes)
    private, gates = _private_noise(nodes), _private_activations(nodes)
    rebuilt: dict[Node, Node] = {}
    for node in nodes:
        inputs = [rebuilt[source] for source in node.inputs]
        noises = [private.get(source) for source in node.inputs]
        fused = None
        if isinstance(node, Sum) and node not in private:
            fused = _with_added_noise(node, inputs, noises)
        elif isinstance(node, VertexNode) and isinstance(node.vertex, Product):
            fused = _with_noise(node.vertex, inputs, noises)
            fused = fused or _as_gate(node.vertex, inputs, [source in gates for source in node.inputs])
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


def _drawn(node: Node, drawn: dict[Node, _Drawn]) -> _Drawn | None:
    if isinstance(node, VertexNode) and isinstance(node.vertex, AddedNoise):
        return _Drawn(node, np.arange(node.size), node.vertex.noise)
    variables = [source for source in node.inputs if not isinstance(source, Constant)]
    if len(variables) != 1 or variables[0] not in drawn:
        return None
    draw, entries, noise = drawn[variables[0]]
    if isinstance(node, Gather):
        index = torch.from_numpy(node.index)
        return _Drawn(draw, entries[node.index], noise.rearranged(lambda x: x[index.to(x.device)]))
    if isinstance(node, Sum):
        shift = sum(source.entries.to(noise.offset) for source in node.inputs if isinstance(source, Constant))
        return _Drawn(draw, entries, replace(noise, offset=noise.offset + shift))
    if isinstance(node, Mapped) and isinstance(node.part, Rearrangement):
        offset, scale = node.part(torch.stack([noise.offset, noise.scale]))
        return _Drawn(draw, entries, replace(noise, offset=offset, scale=scale))
    return None


def _private_noise(nodes: Sequence[Node]) -> dict[Node, tuple[Noise, str]]:
    """The nodes of independent entries of which nothing else in the graph knows, each with the name of its draw."""
    drawn: dict[Node, _Drawn] = {}
    reads: dict[Node, Index] = {}
    for node in nodes:
        if found := _drawn(node, drawn):
            drawn[node] = found
            continue
        for draw, entries, _ in (drawn[source] for source in node.inputs if source in drawn):
            reads[draw] = reads.get(draw, 0) + np.bincount(entries, minlength=draw.size)
    return {
        node: (noise, draw.name)
        for node, (draw, entries, noise) in drawn.items()
        if draw in reads and (reads[draw][entries] == 1).all()
    }


def _with_added_noise(node: Sum, inputs: list[Node], noises: list[tuple[Noise, str] | None]) -> Node | None:
    for position, found in enumerate(noises):
        others = inputs[:position] + inputs[position + 1 :]
        if found and not all(isinstance(other, Constant) for other in others):
            rest = others[0] if len(others) == 1 else Sum(tuple(others), node.size)
            return through(AddedNoise(found[0], name=found[1]), [Value(rest, (node.size,))], (node.size,)).node
    return None


def _with_noise(product: Product, inputs: list[Node], noises: list[tuple[Noise, str] | None]) -> Node | None:
    sizes, (left, right) = product.sizes, noises
    if right:
        vertex = replace(product, noise=right[0].rearranged(lambda x: x.reshape(sizes.b)))
        return through(vertex, [Value(inputs[0], sizes.a)], sizes.y).node
    if left:  # a b is the transpose of b^T a^T
        swapped = Sizes(sizes.n, sizes.j, sizes.k, sizes.i)
        vertex = replace(product, sizes=swapped, noise=left[0].rearranged(lambda x: x.reshape(sizes.a).mT))
        return _transposed(through(vertex, [_transposed(Value(inputs[1], sizes.b))], swapped.y)).node
    return None


def _transposed(value: Value) -> Value:
    return value.take(value.positions.swapaxes(1, 2))


def _private_activations(nodes: Sequence[Node]) -> set[Node]:
    """Activations, and entries gathered from them, that have one reader."""
    readers = Counter(source for node in nodes for source in node.inputs)
    found: set[Node] = set()
    for node in nodes:
        is_activation = isinstance(node, VertexNode) and isinstance(node.vertex, Activation) and not node.vertex.kept
        if readers[node] == 1 and (is_activation or (isinstance(node, Gather) and node.inputs[0] in found)):
            found.add(node)
    return found


def _as_gate(product: Product, inputs: list[Node], is_private: list[bool]) -> Node | None:
    sizes = product.sizes
    if sizes.k > 1 or not any(is_private):
        return None
    operands = [Value(node, shape).expand(sizes.y) for node, shape in zip(inputs, (sizes.a, sizes.b), strict=True)]
    side = int(is_private[1])
    gate = operands[side].node
    source, index = (gate.inputs[0], gate.index) if isinstance(gate, Gather) else (gate, np.arange(gate.size))
    assert isinstance(source, VertexNode) and isinstance(source.vertex, Activation)
    function = source.vertex.function
    if function.kinks and np.bincount(index).max() > 1:
        return None  # between two copies of one unit, the series of a kink's derivative is slow
    before = Value(source.inputs[0], (source.size,)).take(index)
    vertex = Gate(function, product.outputs, name=product.name)
    return through(vertex, [before, operands[1 - side]], sizes.y).node
