"""The diagrams of a whole network, composed from those of its layers, and their formulas.

A cumulant of one layer is that of z = W y + b, so it is replaced by each term of the layer before: a weight leads from
each of its legs to one vertex of that term. Products that are the same graph are one diagram.
"""

import itertools
import math
import string
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import sympy

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.family import Family
from cumulantnet._base.progress import tracked
from cumulantnet.diagrams.diagram import EXTERNAL, INDICES, Diagram, Node, Rules, wide_counting
from cumulantnet.diagrams.enumeration import MAX_ORDER, bare_diagrams
from cumulantnet.diagrams.formulas import Factor, Formula, bare_coefficient, cumulant_names
from cumulantnet.diagrams.selection import within_alpha_order
from cumulantnet.diagrams.symbols import Expr, index, layer_width, symbol

LAYER_LETTERS = "aijklpqef"  # for the indices of the input, and of each hidden layer
MOST_DEPTH = len(LAYER_LETTERS) - 1
_MOST_PRODUCTS = 30_000  # before they are merged

# A leg ends on a cumulant of the input, on a weight, or on a bias, the shift. A weight also has a leg to the vertex
# whose result it carries. The first layer's weights are not in the graph, and its mean includes its bias.
CUMULANT, IN, OUT, SHIFT = "cios"


@dataclass(frozen=True)
class _NetworkRules(Rules):
    def factors(self, diagram: Diagram) -> tuple[str, ...]:
        """The tree below each output: a unit in parentheses, 0 for a bias, 1 for a mean, a letter for a cumulant."""
        names: dict[int, str] = {}

        def spelt(colour: str, end: int) -> str:
            if colour == IN:
                return f"({''.join(itertools.starmap(spelt, ends(diagram, end)))})"
            if colour == SHIFT or is_mean(diagram, end):
                return "0" if colour == SHIFT else "1"
            return names.setdefault(end, string.ascii_letters[len(names) : len(names) + 1] or "1")

        return tuple(spelt(*end) for output in range(diagram.order) for end in ends(diagram, output))

    def degree(self, legs: str) -> Any:
        count = legs.count
        return count(IN) + count(SHIFT), count(SHIFT) + count(EXTERNAL), count(CUMULANT)


def _input_counting(node: Node) -> int:
    return 0 if IN in node else wide_counting(node)


NETWORK = _NetworkRules("bare", "n:", CUMULANT + IN + SHIFT, counting=_input_counting, links=IN + SHIFT, outgoing=OUT)


def ends(diagram: Diagram, vertex: int) -> Iterator[tuple[str, int]]:
    """The colour of each leg that a vertex reads, and the node that it ends on, or the vertex behind its weight."""
    for number, node in enumerate(diagram.nodes):
        for colour in node[vertex].replace(OUT, ""):
            yield colour, node.index(OUT) if colour == IN else number


def is_mean(diagram: Diagram, node: int) -> bool:
    return "".join(diagram.nodes[node]) == CUMULANT


@dataclass(frozen=True)
class Layers:
    """Which diagrams each activation keeps. Layers are counted from 1."""

    family: Family
    input_order: int | None
    truncation: int | None = None
    alpha_order: int | None = None
    budget: int | None = None
    ceiling: int | None = field(default=None, kw_only=True)  # on the orders between layers, for a first count

    def diagrams(self, layer: int, order: int) -> list[Diagram]:
        limits = (self.input_order,) if layer == 1 else (self.truncation, self.ceiling)
        held = min(limit for limit in (*limits, order * self.family.degree) if limit)
        return [
            diagram
            for diagram in bare_diagrams(order, self.family.powers, held)
            if within_alpha_order(diagram, self.alpha_order) and (self.budget is None or diagram.cost <= self.budget)
        ]


def network_diagrams(order: int, depth: int, layers: Layers) -> list[Diagram]:
    _refuse_too_many(order, depth, layers)

    @cache
    def terms(layer: int, order: int) -> list[Diagram]:
        """Those of the cumulant that the activation after this layer reads. The last layer needs one labelling."""
        if not layer:
            return [Diagram(order, ((CUMULANT,) * order,), NETWORK)]
        own = [term for d in layers.diagrams(layer, order) for term in (d.terms() if layer < depth else [d])]
        bias = [Diagram(1, ((SHIFT,),), NETWORK)] * (order == 1)
        return [*bias, *(each for term in own for each in _composed(term, lambda order: terms(layer - 1, order)))]

    diagrams = {term.canonical() for term in tracked(terms(depth, order), "Composing diagrams")}
    return sorted(diagrams, key=lambda d: (max(d.input_order, 2), sum(d.legs), len(d.legs), d.input_order, d.id))


def _composed(term: Diagram, before: Callable[[int], list[Diagram]]) -> Iterator[Diagram]:
    """The term behind a linear map, with one of the terms `before` it in the place of each cumulant."""
    order = term.order
    for parts in itertools.product(*(before(sum(counts)) for counts in term.cumulants)):
        nodes = [[(output, IN), (order + output, OUT)] for output in range(order)]
        count = 2 * order
        for counts, part in zip(term.cumulants, parts, strict=True):
            inner = range(count, count := count + len(part.vertices) - part.order)
            places = [*(order + unit for unit, legs in enumerate(counts) for _ in range(legs)), *inner]
            nodes += [[(at, legs) for at, legs in zip(places, node, strict=True) if legs] for node in part.nodes]
        yield Diagram(order, tuple(_node(legs, count) for legs in nodes), NETWORK)


def _node(legs: list[tuple[int, str]], vertices: int) -> Node:
    node = [""] * vertices
    for vertex, colours in legs:
        node[vertex] += colours
    return tuple(node)


def product_count(order: int, depth: int, layers: Layers) -> int:
    """The products that `network_diagrams` forms, counted without forming them."""

    @cache
    def count(layer: int, order: int) -> int:
        if not layer:
            return 1
        return (order == 1) + sum(
            (diagram.multiplicity if layer < depth else 1)
            * math.prod(count(layer - 1, sum(row)) for row in diagram.cumulants)
            for diagram in layers.diagrams(layer, order)
        )

    return count(depth, order)


def _refuse_too_many(order: int, depth: int, layers: Layers) -> None:
    """Low orders between the layers are quick to count, and most often show already that all would be too many."""
    advice = "lower the order, the depth or the input order, or give a truncation"
    products = 0
    for ceiling in (*range(2, MAX_ORDER), None):
        try:
            products = product_count(order, depth, replace(layers, ceiling=ceiling))
        except CumulantNetError:
            raise CumulantNetError(
                f"order {order} at depth {depth} has over {products:,} products of the layers' diagrams, and one layer "
                f"alone has too many to list; {advice}"
            ) from None
        if products > _MOST_PRODUCTS:
            count = f"{products:,}" if products < 10**15 else f"10^{len(str(products)) - 1}"
            raise CumulantNetError(
                f"order {order} at depth {depth} has at least {count} products of the layers' diagrams, and the limit "
                f"is {_MOST_PRODUCTS:,}; {advice}"
            )


@dataclass(frozen=True)
class FirstMean(Factor):
    """The mean of a unit's input in the first layer."""

    @property
    def text(self) -> str:
        return f"(b1 + W1@mu)[{self.indices[0]}]"

    def expr(self) -> Expr:
        unit, each = index(self.indices[0]), index(LAYER_LETTERS[0] + "0")
        weighted = symbol("W1")[unit, each] * symbol("mu")[each]
        return symbol("b1")[unit] + sympy.Sum(weighted, (each, 0, layer_width(0) - 1))


def network_formula(term: Diagram, depth: int, family: Family) -> Formula:
    """Every index but the outputs' is summed over its layer."""
    factors: list[Factor] = []
    cumulants: dict[int, list[str]] = {}
    sums: list[tuple[str, Expr]] = []
    used = Counter[int]()

    def follow(vertex: int, start: str, layer: int) -> None:
        """The legs of a vertex, which read z[start] of this layer."""
        for colour, end in ends(term, vertex):
            if colour == SHIFT:
                factors.append(Factor(f"b{layer}", (start,), f"b^{{({layer})}}_{{{_latex(start)}}}"))
            elif colour == CUMULANT and is_mean(term, end):
                factors.append(FirstMean("m", (start,), rf"(b^{{(1)}} + W^{{(1)}} \mu)_{{{_latex(start)}}}"))
            else:
                used[layer] += 1
                stop = f"{LAYER_LETTERS[layer - 1]}{used[layer]}"
                sums.append((stop, layer_width(layer - 1)))
                factors.append(Factor(f"W{layer}", (start, stop), f"W^{{({layer})}}_{{{_latex(start, stop)}}}"))
                if colour == CUMULANT:
                    cumulants.setdefault(end, []).append(stop)
                else:
                    follow(end, stop, layer - 1)

    for output in range(term.order):
        follow(output, INDICES[output], depth + 1)
    for indices in cumulants.values():
        name, latex = cumulant_names(len(indices))
        factors.append(Factor(name, tuple(indices), f"{latex}_{{{_latex(*indices)}}}"))
    return Formula(bare_coefficient(term, family), tuple(Counter(factors).items()), sums=tuple(sums))


def _latex(*indices: str) -> str:
    return " ".join(f"{name[0]}_{{{name[1:]}}}" if name[1:] else name for name in indices)
