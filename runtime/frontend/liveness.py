"""In which order the vertices of a graph act, and which entries pass each of them to be read later."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cumulantnet.runtime.frontend.graph import (
    Concatenation,
    GatherNode,
    Index,
    MappedNode,
    Node,
    SourceNode,
    Sum,
    VertexNode,
    ancestry,
)
from cumulantnet.runtime.frontend.maps import Rearrangement, RowMap

_NEVER = -1


class GraphStage(NamedTuple):
    """One vertex. Nodes are named by their positions, so that a layout serves again when the weights have changed."""

    vertex: int
    bypass: tuple[tuple[int, Index], ...]  # a node, and those of its entries that are read later


class GraphLayout(NamedTuple):
    stages: tuple[GraphStage, ...]
    horizons: tuple[int, ...]  # for each node, the last stage that reads it; the output is read after them all


def signature_of(nodes: Sequence[Node]) -> list[object]:
    """Graphs with equal signatures have the same layout."""
    positions = {node: position for position, node in enumerate(nodes)}
    return [
        (type(node), node.size, *map(positions.get, node.inputs), isinstance(node, GatherNode) and node.index.tobytes())
        for node in nodes
    ]


def layout_of(nodes: Sequence[Node]) -> GraphLayout:
    """`nodes` is the ancestry of the output, which comes last."""
    vertices = _in_order([node for node in nodes if isinstance(node, VertexNode)], nodes)
    last_reads = _last_reads(nodes, vertices)
    horizons = {node: int(reads.max(initial=_NEVER)) for node, reads in last_reads.items()}
    front = _Front(nodes, horizons)
    state: list[Node] = [node for node in nodes if isinstance(node, SourceNode)]
    stages = []
    for stage, vertex in enumerate(vertices):
        front.settled.update([vertex, *state])
        known, border = front.reach(state, stage)
        entries = {node: np.flatnonzero(last_reads[node] > stage) for node in known}
        bypass = sorted(_smallest_cut(known, border, entries), key=front.positions.__getitem__)
        front.settled.update(ancestry(bypass, front.settled.__contains__))
        stages.append(
            GraphStage(front.positions[vertex], tuple((front.positions[node], entries[node]) for node in bypass))
        )
        state = [vertex, *bypass]
    return GraphLayout(tuple(stages), tuple(horizons[node] for node in nodes))


class _Front:
    """Moves through the graph as its vertices act."""

    def __init__(self, nodes: Sequence[Node], horizons: dict[Node, int]) -> None:
        self.positions = {node: position for position, node in enumerate(nodes)}
        self.settled: set[Node] = set()  # what is never computed again
        self._nodes, self._horizons = nodes, horizons
        self._readers: dict[Node, set[int]] = {node: set() for node in nodes}
        self._varying: set[Node] = set()
        for position, node in enumerate(nodes):
            for source in node.inputs:
                self._readers[source].add(position)
            if isinstance(node, SourceNode | VertexNode) or not self._varying.isdisjoint(node.inputs):
                self._varying.add(node)

    def reach(self, state: list[Node], stage: int) -> tuple[dict[Node, list[Node]], set[Node]]:
        """The nodes that are linear in the state and read after this stage, each with its inputs among them.

        Also their border: those that the output is, or that are read together with a result still to come.
        """
        known: dict[Node, list[Node]] = {node: [] for node in state if self._horizons[node] > stage}
        border = {self._nodes[-1]}
        seen = {reader for node in known for reader in self._readers[node]}
        waiting = sorted(seen)
        while waiting:
            node = self._nodes[heapq.heappop(waiting)]
            is_linear = not isinstance(node, VertexNode)
            if node in self.settled or (is_linear and self._horizons[node] <= stage):
                continue
            sources = [source for source in node.inputs if source in self._varying and self._horizons[source] > stage]
            if is_linear and all(source in known for source in sources):
                known[node] = sources
                for reader in self._readers[node] - seen:
                    seen.add(reader)
                    heapq.heappush(waiting, reader)
            else:
                border.update(sources)
        return known, border & known.keys()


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
        part = node.part if isinstance(node, MappedNode) else None
        for source in node.inputs:
            if isinstance(node, GatherNode):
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


def _smallest_cut(known: dict[Node, list[Node]], border: set[Node], entries: dict[Node, Index]) -> list[Node]:
    """The nodes with the fewest entries that part the border from the state, and of those the nearest to the state."""
    if all(node in border for node, sources in known.items() if not sources):
        return [node for node, sources in known.items() if not sources]
    if len(border) == 1 and all(len(sources) < 2 for sources in known.values()):
        return [min(known, key=lambda node: len(entries[node]))]

    from scipy.sparse import csgraph, csr_array  # slow to load, and most models never come here

    # A node is an edge from its number to the next, as wide as its entries. The flow runs from 0 to 1.
    numbers = {node: 2 * number for number, node in enumerate(known, 1)}
    wide = 1 + sum(len(entries[node]) for node in border)
    edges = [(number, number + 1, len(entries[node])) for node, number in numbers.items()]
    edges += [(numbers[source] + 1, numbers[node], wide) for node, sources in known.items() for source in set(sources)]
    edges += [(0, numbers[node], wide) for node, sources in known.items() if not sources]
    edges += [(numbers[node] + 1, 1, wide) for node in border]
    starts, ends, widths = np.array(edges, np.int32).T
    capacity = csr_array((widths, (starts, ends)), shape=(2 * len(known) + 2,) * 2)
    spare = capacity - csgraph.maximum_flow(capacity, 0, 1).flow
    near = set(csgraph.breadth_first_order(spare > 0, 0, return_predecessors=False).tolist())
    return [node for node, number in numbers.items() if number in near and number + 1 not in near]
