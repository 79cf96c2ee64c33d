"""In which order the vertices of a graph act, and which entries pass each of them to be read later."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cumulantnet.runtime.networks.graph import Concatenation, Gather, Index, Mapped, Node, Source, Sum, VertexNode
from cumulantnet.runtime.networks.maps import Rearrangement, RowMap

_NEVER = -1


class Stage(NamedTuple):
    """One vertex. Nodes are named by their positions, so that a layout serves again when the weights have changed."""

    vertex: int
    kept: tuple[tuple[int, Index], ...]  # a node, and those of its entries that are read later


class Layout(NamedTuple):
    stages: tuple[Stage, ...]
    horizons: tuple[int, ...]  # for each node, the last stage that reads it; the output is read after them all


def outline_of(nodes: Sequence[Node]) -> list[object]:
    """Graphs with equal outlines have the same layout."""
    positions = {node: position for position, node in enumerate(nodes)}
    return [
        (type(node), node.size, *map(positions.get, node.inputs), isinstance(node, Gather) and node.index.tobytes())
        for node in nodes
    ]


def layout_of(nodes: Sequence[Node]) -> Layout:
    """`nodes` is the ancestry of the output, which comes last."""
    vertices = _in_order([node for node in nodes if isinstance(node, VertexNode)], nodes)
    last_reads = _last_reads(nodes, vertices)
    horizons = {node: int(reads.max(initial=_NEVER)) for node, reads in last_reads.items()}
    positions = {node: position for position, node in enumerate(nodes)}
    state: set[Node] = {node for node in nodes if isinstance(node, Source)}
    stages = []
    for stage, vertex in enumerate(vertices):
        entries = {node: np.flatnonzero(last_reads[node] > stage) for node in nodes if horizons[node] > stage}
        wanted = [nodes[-1], *(node for later in vertices[stage + 1 :] for node in later.inputs)]
        kept = sorted(_smallest_cut(state, wanted, entries), key=positions.__getitem__)
        stages.append(Stage(positions[vertex], tuple((positions[node], entries[node]) for node in kept)))
        state = {vertex, *kept}
    return Layout(tuple(stages), tuple(horizons[node] for node in nodes))


def _in_order(vertices: list[VertexNode], nodes: Sequence[Node]) -> list[VertexNode]:
    """As the model ran them, but one without inputs waits for the first vertex that reads it."""
    first_reader = {nodes[-1]: nodes[-1].serial + 1}
    for node in reversed(nodes):
        reader = node.serial if isinstance(node, VertexNode) else first_reader[node]
        for source in node.inputs:
            first_reader[source] = min(reader, first_reader.get(source, reader))
    return sorted(vertices, key=lambda node: (node.serial if node.inputs else first_reader[node], node.serial))


def _last_reads(nodes: Sequence[Node], vertices: Sequence[Node]) -> dict[Node, Index]:
    """For each entry of each node, the last stage that depends on it linearly."""
    reads = {node: np.full(node.size, _NEVER) for node in nodes}
    reads[nodes[-1]][:] = len(vertices)
    stages = {vertex: stage for stage, vertex in enumerate(vertices)}
    for node in reversed(nodes):
        own, start = reads[node], 0
        part = node.part if isinstance(node, Mapped) else None
        for source in node.inputs:
            if isinstance(node, Gather):
                np.maximum.at(reads[source], node.index, own)
                continue
            if isinstance(node, Concatenation):
                demand, start = own[start : start + source.size], start + source.size
            elif isinstance(node, Sum) or isinstance(part, Rearrangement):
                demand = own
            elif isinstance(part, RowMap) and part.matrix is not None:
                demand = own.reshape(-1, len(part.matrix)).max(1).repeat(part.matrix.shape[1])
            else:
                demand = np.array(stages[node] if node in stages else own.max(initial=_NEVER))
            np.maximum(reads[source], demand, out=reads[source])
    return reads


def _smallest_cut(state: set[Node], wanted: list[Node], entries: dict[Node, Index]) -> set[Node]:
    """The fewest entries, all linear in the state, that give what the wanted nodes need of it.

    `entries` holds the nodes that are still read, inputs first.
    """
    needed = set(wanted)
    for node in reversed(entries):
        if node in needed and node not in state and not isinstance(node, VertexNode):
            needed.update(node.inputs)
    known: dict[Node, list[Node]] = {}  # what the state determines, with its inputs that are not constant
    waiting: set[Node] = set()  # what needs a vertex that has yet to act
    border = set(wanted)
    for node in filter(needed.__contains__, entries):
        if node in state:
            known[node] = []
        elif isinstance(node, VertexNode):
            waiting.add(node)
        elif not waiting.isdisjoint(node.inputs):
            waiting.add(node)
            border.update(node.inputs)
        elif sources := [source for source in node.inputs if source in known]:
            known[node] = sources
    if not any(known.values()):
        return set(known)

    import networkx  # slow to load, and most models never come here

    # The flow runs backwards, so that of equal cuts the one nearest to the state is found.
    flow: networkx.DiGraph[object] = networkx.DiGraph()
    numbers = {node: 2 * number for number, node in enumerate(known)}
    for node, number in numbers.items():
        flow.add_edge(number, number + 1, capacity=len(entries[node]))
        flow.add_edges_from((number + 1, numbers[source]) for source in known[node])
        flow.add_edges_from([("later", number)] * (node in border) + [(number + 1, "state")] * (node in state))
    _, (_, near) = networkx.minimum_cut(flow, "later", "state", flow_func=networkx.flow.edmonds_karp)
    return {node for node, number in numbers.items() if number + 1 in near and number not in near}
