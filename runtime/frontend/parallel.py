"""Joins the vertices that lie at one depth, so that parallel branches meet no closure between them.

Activations, gates and products join one another exactly. Vertices that are linear in the state, such as dropout, add no
depth and need no joining.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from cumulantnet.runtime.frontend.graph import (
    Node,
    Symbolic,
    VertexNode,
    ancestry,
    apply_vertex,
    constant,
    joined,
    with_inputs,
)
from cumulantnet.runtime.frontend.vertices import Activation, Gate, Power, Product, Rows, Sizes, Vertex
from cumulantnet.runtime.networks.activations import ActivationFunction, named_function, side_by_side

_MOST_TERMS = 512  # of a matrix product that is written out term by term, to join unlike vertices


class _Branch(NamedTuple):
    vertex: Any
    inputs: Symbolic


class _Elementwise(NamedTuple):
    """a * function(b). An activation has no a, and a product no function."""

    a: Symbolic | None
    function: ActivationFunction | None
    b: Symbolic


def join_parallel(output: Node) -> Node:
    depths: dict[Node, int] = {}
    layers: dict[int, list[VertexNode]] = defaultdict(list)
    for node in ancestry([output]):
        depths[node] = max((depths[source] for source in node.inputs), default=0)
        if isinstance(node, VertexNode) and node.vertex.noise is None:
            depths[node] += 1
            layers[depths[node]].append(node)
    if all(len(layer) == 1 for layer in layers.values()):
        return output

    rebuilt: dict[Node, Node] = {}

    def rebuild(targets: Sequence[Node]) -> None:
        for node in ancestry(targets, rebuilt.__contains__):
            if node not in rebuilt:
                rebuilt[node] = with_inputs(node, [rebuilt[source] for source in node.inputs]) if node.inputs else node

    for _, layer in sorted(layers.items()):
        rebuild([source for node in layer for source in node.inputs])
        for group in _groups(layer):
            if len(group) == 1:
                rebuild(group)
                continue
            inputs = (joined(Symbolic(rebuilt[source], (source.size,)) for source in node.inputs) for node in group)
            results = _joined([_Branch(node.vertex, each) for node, each in zip(group, inputs, strict=True)])
            rebuilt.update((node, result.node) for node, result in zip(group, results, strict=True))
    rebuild([output])
    return rebuilt[output]


def _groups(layer: Sequence[VertexNode]) -> list[list[VertexNode]]:
    groups: dict[Hashable, list[VertexNode]] = defaultdict(list)
    for node in layer:
        vertex = node.vertex
        if isinstance(vertex, Rows):
            groups[vertex.kind, vertex.length, vertex.eps].append(node)
        elif isinstance(vertex, Power):
            groups["power", vertex.exponent].append(node)
        elif isinstance(vertex, Product) and math.prod(vertex.sizes) > max(_MOST_TERMS, vertex.inputs):
            groups[vertex.sizes[1:]].append(node)
        else:
            groups["elementwise" if isinstance(vertex, Activation | Gate | Product) else node].append(node)
    return list(groups.values())


def _joined(branches: Sequence[_Branch]) -> list[Symbolic]:
    """The results of each branch, from one vertex."""
    vertices, inputs = [branch.vertex for branch in branches], [branch.inputs for branch in branches]
    first, others = vertices[0], vertices[1:]
    name = f"{first.name} and {others[0].name if len(others) == 1 else f'{len(others)} beside it'}"
    vertex: Vertex
    if isinstance(first, Rows):
        masks = [torch.zeros(v.rows, v.length, dtype=torch.bool) if v.masked is None else v.masked for v in vertices]
        masked = torch.cat(masks) if any(vertex.masked is not None for vertex in vertices) else None
        vertex = replace(first, rows=sum(vertex.rows for vertex in vertices), masked=masked)
    elif isinstance(first, Power):
        vertex = replace(first, units=sum(vertex.units for vertex in vertices))
    elif all(isinstance(vertex, Product) and vertex.sizes[1:] == first.sizes[1:] for vertex in vertices):
        vertex = replace(first, sizes=first.sizes._replace(n=sum(vertex.sizes.n for vertex in vertices)))
        inputs = [factor for side in zip(*map(_factors, branches), strict=True) for factor in side]
    else:
        return _joined_elementwise(branches, name)
    return _split(apply_vertex(replace(vertex, name=name), inputs, [vertex.outputs]), [v.outputs for v in vertices])


def _joined_elementwise(branches: Sequence[_Branch], name: str) -> list[Symbolic]:
    parts = list(map(_as_elementwise, branches))
    functions = [part.function or named_function("polynomial", 0, 1) for part in parts]
    order = sorted(range(len(parts)), key=lambda position: functions.index(functions[position]))
    function_of_all = side_by_side((functions[position], parts[position].b.size) for position in order)
    size, b = sum(part.b.size for part in parts), [parts[position].b for position in order]
    if all(part.a is None for part in parts):
        result = apply_vertex(Activation(function_of_all, size, name=name), b, [size])
    else:
        a = [parts[position].a or constant(1.0, parts[position].b.shape) for position in order]
        is_gate = any(part.function for part in parts)
        vertex = Gate(function_of_all, size, name=name) if is_gate else Product(Sizes(size), name=name)
        result = apply_vertex(vertex, [*b, *a], [size])
    results = dict(zip(order, _split(result, [each.size for each in b]), strict=True))
    return [_finished(branch, results[position]) for position, branch in enumerate(branches)]


def _as_elementwise(branch: _Branch) -> _Elementwise:
    vertex, inputs = branch
    if isinstance(vertex, Product):
        a, b = _factors(branch)
        return _Elementwise(a[:, :, :, None].expand(vertex.sizes), None, b[:, None].expand(vertex.sizes))
    if isinstance(vertex, Gate):
        return _Elementwise(inputs[vertex.units :], vertex.function, inputs[: vertex.units])
    return _Elementwise(None, vertex.function, inputs[: vertex.units])


def _finished(branch: _Branch, terms: Symbolic) -> Symbolic:
    """What the branch's own vertex gave, from its elementwise part."""
    vertex, inputs = branch
    if isinstance(vertex, Product) and vertex.sizes.k > 1:
        return terms.reshape(vertex.sizes).apply(lambda rows: rows.sum(3), vertex.sizes.y)
    return joined([terms, inputs[inputs.size - vertex.bypass :]])


def _factors(branch: _Branch) -> tuple[Symbolic, Symbolic]:
    sizes: Sizes = branch.vertex.sizes
    a, b = _split(branch.inputs, [math.prod(sizes.a), math.prod(sizes.b)])
    return a.reshape(sizes.a), b.reshape(sizes.b)


def _split(value: Symbolic, sizes: Sequence[int]) -> list[Symbolic]:
    return [value.take(positions) for positions in np.split(value.positions, np.cumsum(sizes)[:-1])]
