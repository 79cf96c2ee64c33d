"""Averages over weights: how the cumulants of the empirical kernel K pass a layer of n units.

Given K, the next kernel is a mean of n independent terms, so its cumulant of order m is n^(1 - m) F_m(K). The law of
total cumulance makes diagrams of that. An index is a pair of inputs. A vertex with m outer lines is a derivative of F_m
at infinite width, and costs m - 1 powers of 1/n. A cumulant of K with j legs costs j - 1, and the shift of its mean 1.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import sympy

from cumulantnet.diagrams.composition import IN, OUT
from cumulantnet.diagrams.diagram import INDICES, Diagram, Node, Rules, legs_of
from cumulantnet.diagrams.diagram_sum import DiagramSum, Note, with_diagrams
from cumulantnet.diagrams.draw.sketch import Entry, Line, Sketch, SketchNode
from cumulantnet.diagrams.enumeration import general_diagrams
from cumulantnet.diagrams.expansion import checked_integer
from cumulantnet.diagrams.formulas import Factor, Formula, cumulant_names
from cumulantnet.diagrams.sketches import circle, described
from cumulantnet.diagrams.symbols import layer_width

MOST_ORDER = 6
_WIDTH, _PAIRS = layer_width(""), sympy.Symbol("pairs", integer=True, positive=True)


def _counting(node: Node) -> int:
    return 0 if IN in node else max(sum(map(len, node)) - 1, 1)


@dataclass(frozen=True)
class _EnsembleRules(Rules):
    def factors(self, diagram: Diagram) -> tuple[str, ...]:
        """For each vertex its outputs, and then a letter for the cumulant at each of its legs."""
        nodes = cumulant_legs(diagram)
        return tuple(
            "".join(INDICES[i] for i in outputs) + "".join(chr(97 + e) * legs.count(v) for e, legs in enumerate(nodes))
            for v, outputs in enumerate(outer_lines(diagram))
        )


ENSEMBLE = _EnsembleRules("ensemble", "e:", counting=_counting, links=IN, outgoing=OUT)
_INNER = Rules("ensemble", "", counting=_counting)


def outer_lines(term: Diagram) -> list[list[int]]:
    """The outputs of each vertex."""
    links = [node for node in term.nodes if IN in node]
    return [[link.index(IN) for link in links if link[vertex]] for vertex in range(term.order, len(term.vertices))]


def cumulant_legs(term: Diagram) -> list[list[int]]:
    """The vertex at each leg of each cumulant."""
    return [[vertex - term.order for _, vertex in legs_of(node)] for node in term.nodes if IN not in node]


def power_of(diagram: Diagram) -> int:
    """The lowest power of 1/width in it."""
    return diagram.cost + diagram.order - len(diagram.legs)


@cache
def ensemble_diagrams(outputs: int, order: int) -> tuple[Diagram, ...]:
    """Those of the kernel's cumulant with so many outputs, through 1/width^order."""
    found = set()
    for count in range(max(outputs - order, 1), outputs + 1):
        for inner in general_diagrams(count, order - outputs + count, rules=_INNER):
            cumulants = [("",) * outputs + node for node in inner.nodes]
            for cuts in itertools.combinations(range(1, outputs), count - 1):
                ends = [{i: IN, outputs + sum(cut <= i for cut in cuts): OUT} for i in range(outputs)]
                links = [tuple(end.get(vertex, "") for vertex in range(outputs + count)) for end in ends]
                found.add(Diagram(outputs, (*links, *cumulants), ENSEMBLE).canonical())
    return tuple(sorted(found, key=lambda diagram: (power_of(diagram), len(diagram.legs), diagram.legs, diagram.id)))


def ensemble_formula(term: Diagram) -> Formula:
    numbers = itertools.count(1)
    nodes = [[(vertex, f"i{next(numbers)}") for vertex in legs] for legs in cumulant_legs(term)]
    factors = []
    for vertex, outputs in enumerate(outer_lines(term)):
        outer, legs = [INDICES[i] for i in outputs], [i for node in nodes for at, i in node if at == vertex]
        subscript = "".join(outer) + f";{_latex(legs)}" * bool(legs)
        factors.append(Factor(f"F{len(outer)}_{len(legs)}", (*outer, *legs), f"F_{{{subscript}}}"))
    for node in nodes:
        name, latex = cumulant_names(len(indices := [i for _, i in node]))
        factors.append(Factor(name, tuple(indices), f"{latex}_{{{_latex(indices)}}}"))
    coefficient = sympy.Rational(term.weight) / _WIDTH ** (term.order - len(term.legs))
    sums = tuple((i, _PAIRS) for node in nodes for _, i in node)
    return Formula(coefficient, tuple(Counter(factors).items()), sums=sums)


def _latex(indices: list[str]) -> str:
    return " ".join(f"i_{{{name[1:]}}}" for name in indices)


def derive_ensemble(m: int, order: int) -> "EnsembleExpansion":
    """The recursion of the m-th cumulant of the empirical kernel from one layer to the next, through 1/width^order."""
    m, order = checked_integer("m", m, 1, MOST_ORDER + 1), checked_integer("order", order, 0, MOST_ORDER)
    return with_diagrams(EnsembleExpansion(m, order, ()), ensemble_diagrams(m, order))


@dataclass(frozen=True, repr=False)
class EnsembleExpansion(DiagramSum):
    """One cumulant of the next layer's kernel. `order` counts its outputs, and `budget` the powers of 1/width."""

    order: int
    budget: int
    diagrams: tuple[Diagram, ...]

    _output = "K"

    @property
    def is_truncated(self) -> bool:
        return True

    def _formula(self, term: Diagram) -> Formula:
        return ensemble_formula(term)

    def _entry(self, diagram: Diagram) -> Entry:
        blocks, cumulants = outer_lines(diagram), cumulant_legs(diagram)
        nodes = [SketchNode("end", index) for index in INDICES[: diagram.order]]
        nodes += [*(SketchNode("diamond", "F") for _ in blocks), *(circle(len(legs)) for legs in cumulants)]
        lines = [Line(i, diagram.order + vertex) for vertex, outputs in enumerate(blocks) for i in outputs]
        first = diagram.order + len(blocks)
        lines += [Line(diagram.order + vertex, first + e) for e, legs in enumerate(cumulants) for vertex in legs]
        value = self._formula(diagram)
        return described(diagram, Sketch(tuple(nodes), tuple(lines)), value, (), value.coefficient)

    def _settings(self) -> dict[str, Any]:
        return {"order": self.order, "ensemble": True, "budget": self.budget}

    def _described(self) -> list[str]:
        return [f"cumulant {self.order} of the kernel", f"through order {self.budget} in 1/width"]

    def _fields(self, diagram: Diagram, *, all_terms: bool) -> dict[str, Any]:
        terms = {"terms": [".".join(term.factors) for term in diagram.terms()]} if all_terms else {}
        return {"weight": str(diagram.weight), "cost": power_of(diagram)} | terms

    def _notes(self) -> Iterator[Note]:
        yield Note(
            "an index is a pair ab of inputs, and numbered ones are summed; n is the layer's width",
            "an index is a pair $ab$ of inputs, and numbered ones are summed",
        )
        yield Note(
            "Fm_k: the k-th derivative by K of the m-th cumulant of C_b + C_W phi(z[a]) phi(z[b]), for z ~ N(0, K) "
            "at infinite width",
            r"$F$ is a cumulant of $C_b + C_W \phi(z_a) \phi(z_b)$ for $z \sim \mathcal{N}(0, K)$ at infinite width, "
            "differentiated by $K$ at each further index",
        )
        yield Note(
            "on the right, mu, Sigma, G3, ... are the cumulants of K less its value at infinite width",
            r"on the right, $\mu$, $\Sigma$ and $G^{(j)}$ are the cumulants of $K$ less its value at infinite width",
        )

    def _legend(self) -> tuple[str, ...]:
        return (f"the kernel after a layer of $n$ units, through order ${self.budget}$ in $1/n$",)
