"""The one diagram: a graph with coloured legs, and the Feynman rules that say what it stands for.

A *vertex* is an index, such as a unit that an activation acts on. A *node* is a tensor, such as a cumulant. Each leg
joins a node to a vertex, and has a colour, which is a letter. The first `order` vertices are the outputs, and any
further ones are summed over.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cumulantnet.diagrams.canonical import canonical_form, relabel

if TYPE_CHECKING:
    import networkx as nx

INDICES = "rstuvwxyabcd"
PLAIN = "z"  # the colour of a leg that reads the input of an activation
EXTERNAL = "x"  # marks the outputs among the vertices, while a diagram is brought to its canonical form

# The colours of a node's legs to each vertex: G[r, s, s] is ("z", "zz"), and Cov(a_r, b_r) is ("ab", "").
Node = tuple[str, ...]
Counts = tuple[int, ...]


def letters(counts: Counts) -> str:
    """The indices of a node with so many legs to each output: (1, 2) is "rss"."""
    return "".join(index * legs for index, legs in zip(INDICES, counts, strict=False))


def plain(counts: Counts) -> Node:
    return tuple([PLAIN * legs for legs in counts])


def wide_counting(node: Node) -> int:
    """The power of 1/width in the square of this cumulant, for wide random weights."""
    return sum(map(len, node)) - (2 if all(len(legs) % 2 == 0 for legs in node) else 1)


def symmetry_factor(nodes: Mapping[Node, Any], factorial: Callable[[Any], Any] = math.factorial) -> Any:
    """The ways to swap parallel legs of one colour, and equal nodes. With sympy's factorial, counts may be symbols."""
    return math.prod(
        math.prod(factorial(legs.count(colour)) for legs in node for colour in set(legs)) ** count * factorial(count)
        for node, count in nodes.items()
    )


@dataclass(frozen=True)
class Rules:
    """What sets one use of diagrams apart from another."""

    form: str  # its name in JSON
    prefix: str  # of its ids
    # A vertex is a monomial in the legs of these colours, whose orderings count. For the others it is a derivative.
    monomial: str = ""
    # A vertex is an average that has absorbed the cumulants of its own unit, up to this order.
    absorbed: float = 0
    # A line between two vertices that, as the only node of its colour, stands for any number of such lines.
    summed_edge: Node | None = None
    counting: Callable[[Node], int] = wide_counting  # the power of 1/width that a node costs
    # Where vertices feed others: the colours of nodes that are no cumulant of the input, and that of a vertex's result.
    links: str = ""
    outgoing: str = ""

    def factors(self, diagram: "Diagram") -> tuple[str, ...]:
        """The words of an id."""
        return _by_length(letters(counts) for counts in diagram.cumulants)

    def degree(self, legs: str) -> Any:
        """What the canonical form first sorts a vertex with these legs by. Ids depend on it."""
        return len(legs)


@dataclass(frozen=True)
class ColouredRules(Rules):
    """Ids name the colour of each leg, as in "arbs"."""

    def factors(self, diagram: "Diagram") -> tuple[str, ...]:
        return _by_length("".join(colour + INDICES[i] for colour, i in legs_of(node)) for node in diagram.nodes)


# A vertex with k legs is c_k k!, of the polynomial sum_k c_k z^k.
BARE = Rules("bare", "", monomial=PLAIN)
# It is v_k = E[phi^(k)(z)].
DRESSED = Rules("dressed", "v:", absorbed=math.inf)
# It is v_k under the Gaussian with the unit's mean and variance.
GAUSSIAN = Rules("general", "g:", absorbed=2, summed_edge=(PLAIN, PLAIN))
# y = a b and y = a phi(b). A vertex with one plain leg is a bypass unit.
PRODUCT = ColouredRules("bare", "p:", monomial="a")
GATE = ColouredRules("general", "p:", monomial="a", absorbed=2, summed_edge=("b", "b"))


def legs_of(node: Node) -> list[tuple[str, int]]:
    """The colour and the vertex of each leg."""
    return [(colour, vertex) for vertex, legs in enumerate(node) for colour in legs]


def _by_length(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(words, key=lambda word: (len(word), word)))


@dataclass(frozen=True)
class Diagram:
    """A graph with labelled outputs. It is the first of its `terms`, which differ only in those labels."""

    order: int
    nodes: tuple[Node, ...]  # in descending order
    rules: Rules = field(default=BARE, repr=False)
    _first: "Diagram | None" = field(default=None, compare=False, repr=False, kw_only=True)  # of a later term
    _as_svg: Callable[[Any], str] | None = field(default=None, compare=False, repr=False, kw_only=True)

    @property
    def id(self) -> str:
        """A stable name, such as "r.rs" for mu_r Sigma_rs. Masks are made of these."""
        return self.rules.prefix + (".".join((self._first or self).factors) or "1")

    @property
    def factors(self) -> tuple[str, ...]:
        """The indices of each cumulant, such as ("r", "rss")."""
        return self.rules.factors(self)

    @cached_property
    def vertices(self) -> tuple[str, ...]:
        """The colours of the legs at each vertex."""
        return tuple(map("".join, zip(*self.nodes, strict=True))) or ("",) * self.order

    @cached_property
    def legs(self) -> Counts:
        """How many legs each vertex reads. Where vertices feed others, the outputs are only the ends of lines."""
        outgoing = self.rules.outgoing
        if not outgoing:
            return tuple(map(len, self.vertices))
        return tuple(len(legs) - legs.count(outgoing) for legs in self.vertices[self.order :])

    @cached_property
    def cumulants(self) -> tuple[Counts, ...]:
        """How many legs each cumulant of the input has to each vertex."""
        return tuple([tuple(map(len, node)) for node in self.nodes if not self._is_link(node)])

    @property
    def input_order(self) -> int:
        return max(map(sum, self.cumulants), default=0)

    @property
    def alpha_order(self) -> int:
        """The number of nonlinear vertices, which for z + alpha z^2 is the power of alpha."""
        return sum(legs > 1 for legs in self.legs)

    @property
    def cost(self) -> int:
        """In powers of 1/width."""
        return sum(map(self.rules.counting, self.nodes))

    @property
    def has_summed_edge(self) -> bool:
        edge = self.rules.summed_edge
        return edge is not None and [node for node in self.nodes if set("".join(node)) == set(edge)] == [edge]

    @property
    def symmetry(self) -> int:
        """The number of ways to swap legs, nodes and inner vertices that leave the graph as it is."""
        return int(symmetry_factor(Counter(self.nodes))) * (self._first or self)._labelled[1]

    @property
    def weight(self) -> Fraction:
        """The number in front of the nodes, and of the vertices' coefficients or averages."""
        orderings = (math.factorial(sum(map(legs.count, self.rules.monomial))) for legs in self.vertices)
        return Fraction(math.prod(orderings), self.symmetry)

    @cached_property
    def multiplicity(self) -> int:
        """The number of distinct terms, counted without listing them."""
        return math.factorial(self.order) * self._labelled[1] // self._canonical_form(labelled=False)[1]

    def terms(self) -> Iterator["Diagram"]:
        """Each distinct labelling once, starting with this one."""
        seen, queue, vertices = {self._labelled[0]}, [self], range(len(self.vertices))
        for term in queue:
            yield term
            for i in range(self.order - 1 if len(seen) < self.multiplicity else 0):
                nodes = relabel(term.nodes, [*vertices[:i], i + 1, i, *vertices[i + 2 :]])
                swapped = Diagram(self.order, nodes, self.rules, _first=self._first or self)
                if swapped._labelled[0] not in seen:
                    seen.add(swapped._labelled[0])
                    queue.append(swapped)

    def canonical(self) -> "Diagram":
        """The one term that all labellings of this graph give."""
        nodes = self._canonical_form(labelled=False)[0]
        if len(self.vertices) > self.order:
            outputs = sorted(node.index(EXTERNAL) for node in nodes if EXTERNAL in node)
            inner = [vertex for vertex in range(len(self.vertices)) if vertex not in outputs]
            nodes = relabel([node for node in nodes if EXTERNAL not in node], [*outputs, *inner])
        return Diagram(self.order, nodes, self.rules)

    def skeleton(self) -> "Diagram":
        """The dressed diagram into which this bare one is summed."""
        return Diagram(self.order, tuple(node for node in self.nodes if sum(map(bool, node)) > 1), DRESSED).canonical()

    def graph(self) -> "nx.MultiGraph[Any]":
        """With the nodes ("output", i), ("vertex", i), ("cumulant", e) and ("link", e), and one edge a leg."""
        import networkx as nx

        graph: nx.MultiGraph[Any] = nx.MultiGraph()
        names = [("output" if i < self.order else "vertex", i) for i in range(len(self.vertices))]
        for (kind, i), legs in zip(names, self.vertices, strict=True):
            graph.add_node((kind, i), kind=kind, index=INDICES[: self.order][i : i + 1], legs=len(legs))
        for e, node in enumerate(self.nodes):
            kind = "link" if self._is_link(node) else "cumulant"
            graph.add_node((kind, e), kind=kind, order=sum(map(len, node)))
            graph.add_edges_from((names[i], (kind, e), {"colour": colour}) for colour, i in legs_of(node))
        return graph

    def _is_link(self, node: Node) -> bool:
        return any(colour in node for colour in self.rules.links)

    @cached_property
    def _labelled(self) -> tuple[Sequence[Node], int]:
        """What is left to choose, and its symmetries, when the outputs keep their labels."""
        return self._canonical_form(labelled=True) if len(self.vertices) > self.order else (self.nodes, 1)

    def _canonical_form(self, *, labelled: bool) -> tuple[tuple[Node, ...], int]:
        count = len(self.vertices)
        marks = [EXTERNAL * (1 + i * labelled) for i in range(self.order if count > self.order else 0)]
        ends = [tuple(mark * (vertex == i) for vertex in range(count)) for i, mark in enumerate(marks)]
        legs = itertools.zip_longest(self.vertices, marks, fillvalue="")
        return canonical_form([*self.nodes, *ends], [self.rules.degree(own + mark) for own, mark in legs])

    def _repr_svg_(self) -> str | None:
        return self._as_svg(self) if self._as_svg else None
