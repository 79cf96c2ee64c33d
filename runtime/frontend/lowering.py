"""From a graph to linear maps and vertices in turn, over one flat state."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cumulantnet.runtime.frontend import graph
from cumulantnet.runtime.frontend.graph import (
    Concatenation,
    Constant,
    GatherNode,
    Index,
    MappedNode,
    Node,
    SourceNode,
    Sum,
)
from cumulantnet.runtime.frontend.liveness import GraphLayout
from cumulantnet.runtime.frontend.maps import (
    Affine,
    Convolution,
    Image,
    LinearMap,
    Operator,
    Part,
    Rearrangement,
    RowMap,
    is_small,
)
from cumulantnet.runtime.frontend.vertices import Operation


def lower(nodes: Sequence[Node], layout: GraphLayout, width: int, like: Tensor) -> list[Operation]:
    """`nodes` is the ancestry of the output, and `like` has the dtype and device of the maps."""
    horizons = dict(zip(nodes, layout.horizons, strict=True))
    state = SourceNode((), width, name="input")
    held: dict[Node, Node] = {node: state for node in nodes if isinstance(node, SourceNode)}
    operations: list[Operation] = []
    for stage, (position, bypass) in enumerate(layout.stages):
        node = nodes[position]
        assert isinstance(node, graph.VertexNode)
        _restate([*node.inputs, *(nodes[passing] for passing, _ in bypass)], held, horizons, stage)
        passed = [graph.gather(held[nodes[passing]], entries) for passing, entries in bypass]
        target = graph.concatenation([*(held[source] for source in node.inputs), *passed])
        operations.append(_linear_map(target, state, like, _last_name(node.inputs, state)))
        start, extra = node.size, sum(part.size for part in passed)
        operations.append(replace(node.vertex, bypass=node.vertex.bypass + extra))

        state = SourceNode((), node.size + extra, name=node.name)
        held = {node: graph.gather(state, np.arange(node.size))}
        for passing, entries in bypass:
            index = np.full(nodes[passing].size, start)  # nothing reads the entries that were left behind
            index[entries] += np.arange(len(entries))
            held[nodes[passing]], start = graph.gather(state, index), start + len(entries)
    _restate(nodes[-1:], held, horizons, len(layout.stages))
    return [*operations, _linear_map(held[nodes[-1]], state, like, _last_name(nodes[-1:], state))]


def _last_name(nodes: Sequence[Node], state: SourceNode) -> str:
    while nodes and not nodes[0].name:
        nodes = nodes[0].inputs
    return nodes[0].name if nodes else state.name


def _restate(targets: Sequence[Node], held: dict[Node, Node], horizons: dict[Node, int], stage: int) -> None:
    """Add the targets to `held`, which gives nodes of the graph as functions of the state."""
    found, waiting = set(), list(targets)
    while waiting:
        node = waiting.pop()
        if node in held or node in found:
            continue
        if horizons[node] < stage:
            held[node] = graph.zeros(node.size)
        else:
            found.add(node)
            waiting += node.inputs
    for node in sorted(found, key=lambda node: node.serial):
        held[node] = graph.with_inputs(node, [held[source] for source in node.inputs])


def _linear_map(target: Node, state: SourceNode, like: Tensor, name: str) -> LinearMap:
    nodes = graph.ancestry([target])
    bias = _bias(nodes, like)
    parts = _parts(nodes, state, like)
    if not parts:
        return Affine(None, bias, name)
    if (matrix := _one_matrix(parts, state.size)) is not None:
        return Affine(matrix, bias, name)
    operator = Operator(state.size, parts, like.new_zeros(target.size) if bias is None else bias.to(like), name)
    return operator.as_matrix() if is_small(state.size, target.size) else operator


def _bias(nodes: list[Node], like: Tensor) -> Tensor | None:
    """The last node where the state is zero."""
    last = nodes[-1]
    constants = [node for node in nodes if isinstance(node, Constant)]
    if not constants:
        return None
    if isinstance(last, Sum) and constants == [last.inputs[1]]:
        return constants[0].entries.to(like)
    rows = _evaluate(nodes, {node: node.entries.to(like)[None] for node in constants})
    return rows[0]


def _evaluate(nodes: Sequence[Node], given: dict[Node, Tensor]) -> Tensor:
    """Rows (count, size) of the last node. Leaves that are not given are zero."""
    rows, some = dict(given), next(iter(given.values()))
    last_reader = {source: node for node in nodes for source in node.inputs}
    for node in nodes:
        operands = [rows[source] for source in node.inputs if source in rows]
        if not operands:
            continue
        if isinstance(node, Concatenation):
            pieces = [rows[part] if part in rows else some.new_zeros(len(some), part.size) for part in node.inputs]
            rows[node] = torch.cat(pieces, 1)
        elif isinstance(node, GatherNode):
            rows[node] = _columns(node.index, operands[0])
        elif isinstance(node, MappedNode):
            rows[node] = node.part(operands[0])
        else:
            rows[node] = functools.reduce(torch.add, operands)
        for source in node.inputs:
            if last_reader[source] is node:
                rows.pop(source, None)
    return rows[nodes[-1]] if nodes[-1] in rows else some.new_zeros(len(some), nodes[-1].size)


def _columns(index: Index, rows: Tensor) -> Tensor:
    if (np.diff(index) == 1).all():
        return rows[:, index[0] : index[-1] + 1]
    return rows[:, torch.from_numpy(index).to(rows.device)]


def _parts(nodes: list[Node], state: SourceNode, like: Tensor) -> tuple[Part, ...]:
    """The linear part of the last node: single parts as long as the way from the state does not fork, then the rest."""
    readers: dict[Node, list[Node]] = {state: []}
    for node in nodes:
        for source in filter(readers.__contains__, node.inputs):
            readers[source].append(node)
            readers.setdefault(node, [])
    parts: list[Part] = []
    start: Node = state
    while len(readers[start]) == 1:
        (node,) = readers[start]
        if isinstance(node, MappedNode):
            parts.append(node.part)
        elif isinstance(node, GatherNode) and np.bincount(node.index).max() == 1:
            parts.append(Rearrangement(node.size, torch.from_numpy(node.index)))
        elif not isinstance(node, Sum):
            break
        start = node
    if start is not nodes[-1]:
        rest = [node for node in nodes if (node.serial > start.serial and node in readers) or node is nodes[-1]]
        operations = sum(node.part.operations if isinstance(node, MappedNode) else node.size for node in rest)
        joined = functools.partial(joined_branches, rest, start, like)
        parts.append(RowMap(lambda rows: _evaluate(rest, {start: rows}), nodes[-1].size, operations, None, joined))
    return tuple(parts)


def _one_matrix(parts: tuple[Part, ...], inputs: int) -> Tensor | None:
    """The matrix of a dense layer that has only rearrangements around it."""
    others = [position for position, part in enumerate(parts) if not isinstance(part, Rearrangement)]
    layer = parts[others[0]] if len(others) == 1 else None
    if not isinstance(layer, RowMap) or layer.matrix is None or len(layer.matrix) != layer.outputs:
        return None
    matrix, widths = layer.matrix, [inputs, *(part.outputs for part in parts)]
    for position in reversed(range(others[0])):
        part = parts[position]
        assert isinstance(part, Rearrangement)
        if part.scale is not None:
            matrix = matrix * part.scale.to(matrix)
        if part.sources is not None:
            wider = matrix.new_zeros(len(matrix), widths[position])
            matrix = wider.index_copy(1, part.sources.to(matrix.device), matrix)
    for part in parts[others[0] + 1 :]:
        matrix = part(matrix.T).T
    return matrix.contiguous()


def joined_branches(nodes: Sequence[Node], start: Node, like: Tensor, shape: Image | None) -> Convolution | None:
    """The last node as a convolution of `start`, if it is one. Without a shape, a convolution in it gives that."""
    if shape is None:
        parts = (node.part for node in nodes if isinstance(node, MappedNode) and node.inputs[0] is start)
        shape = next((part.shape for part in parts if isinstance(part, Convolution)), None)
    if shape is None or not any(start in node.inputs for node in nodes):
        return None
    found = {start: Convolution(torch.eye(shape[0], dtype=like.dtype, device=like.device)[..., None, None], shape)}
    for node in nodes:
        operands = [found[source] for source in node.inputs if source in found]
        if isinstance(node, GatherNode):
            result = _channels(operands[0], node.index)
        elif isinstance(node, MappedNode):
            result = _then(operands[0], node.part)
        elif not isinstance(node, Concatenation) or len(operands) == len(node.inputs):
            result = _together(operands, stacked=isinstance(node, Concatenation))
        else:
            result = None
        if result is None:
            return None
        found[node] = result
    return found[nodes[-1]]


def _positions(step: Convolution) -> int:
    return step.outputs // len(step.weight)


def _channels(step: Convolution, index: Index) -> Convolution | None:
    """Where the index takes whole channels."""
    positions = _positions(step)
    channels = index[::positions] // positions
    if not np.array_equal(index, (channels[:, None] * positions + np.arange(positions)).ravel()):
        return None
    return replace(step, weight=step.weight[torch.from_numpy(channels)])


def _is_pointwise(step: Convolution) -> bool:
    return (step.weight.shape[2:], step.stride, step.padding) == ((1, 1), (1, 1), (0, 0))


def _then(step: Convolution, part: Part) -> Convolution | None:
    if isinstance(part, Rearrangement) and part.scale is not None and part.run % _positions(step) == 0:
        return replace(step, weight=step.weight * part.scale[:: _positions(step), None, None, None].to(step.weight))
    if not isinstance(part, Convolution) or part.shape != step.output_shape:
        return None
    weight = part.ungrouped().to(step.weight)
    if _is_pointwise(step):
        weight = torch.einsum("ocyx,ci->oiyx", weight, step.weight[..., 0, 0])
        return replace(part, weight=weight, shape=step.shape, groups=1)
    if _is_pointwise(part):
        return replace(step, weight=torch.einsum("oc,ciyx->oiyx", weight[..., 0, 0], step.weight))
    return None


def _together(steps: Sequence[Convolution], stacked: bool) -> Convolution | None:
    """The sum, or the channels of all. Smaller filters are filled out with zeros."""
    first = steps[0]
    if len(steps) == 1:
        return first
    sides = first.output_shape[1:]
    if any((step.stride, step.dilation, step.output_shape[1:]) != (first.stride, (1, 1), sides) for step in steps):
        return None
    top, left = (max(step.padding[axis] for step in steps) for axis in (0, 1))
    bottom, right = (max(step.weight.shape[2 + axis] - step.padding[axis] for step in steps) for axis in (0, 1))
    weights = []
    for step in steps:
        (y, x), (height, width) = step.padding, step.weight.shape[2:]
        weights.append(functional.pad(step.weight, (left - x, right + x - width, top - y, bottom + y - height)))
    weight = torch.cat(weights) if stacked else torch.stack(weights).sum(0)
    result = replace(first, weight=weight, padding=(top, left))
    return result if result.output_shape[1:] == sides else None
