"""A term of a network as a formula and as a drawing."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import sympy

from cumulantnet._base.family import Family
from cumulantnet.diagrams.diagram import INDICES
from cumulantnet.diagrams.draw.sketch import Entry, Line, Sketch, SketchNode
from cumulantnet.diagrams.formulas import Factor, Formula, cumulant_names, polynomial_coefficient
from cumulantnet.diagrams.sketches import bare_name, cumulant_node, described
from cumulantnet.diagrams.sums.composition import End, NetworkDiagram, NetworkTerm
from cumulantnet.diagrams.symbols import Expr, index, layer_width, symbol

LAYER_LETTERS = "aijklpqef"  # for the indices of the input, and of each hidden layer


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


@dataclass(frozen=True)
class NetworkFormula(Formula):
    """Every index but the outputs' is summed over its layer."""

    def expr(self) -> Expr:
        inner = dict.fromkeys(name for factor, _ in self.factors for name in factor.indices if len(name) > 1)
        limits = [(index(name), 0, layer_width(LAYER_LETTERS.index(name[0])) - 1) for name in inner]
        product = sympy.Mul(*(factor.expr() ** power for factor, power in self.factors))
        return self.coefficient * (sympy.Sum(product, *limits) if limits else product)


def network_formula(term: NetworkTerm, depth: int, family: Family) -> Formula:
    factors: list[Factor] = []
    cumulants: dict[int, list[str]] = {}
    used = Counter[int]()

    def follow(end: End, start: str, layer: int) -> None:
        """A leg that reads z[start] of this layer."""
        if end is None:
            factors.append(Factor(f"b{layer}", (start,), f"b^{{({layer})}}_{{{_latex(start)}}}"))
        elif isinstance(end, int) and term.cumulant_orders[end] == 1:
            factors.append(FirstMean("m", (start,), rf"(b^{{(1)}} + W^{{(1)}} \mu)_{{{_latex(start)}}}"))
        else:
            used[layer] += 1
            stop = f"{LAYER_LETTERS[layer - 1]}{used[layer]}"
            factors.append(Factor(f"W{layer}", (start, stop), f"W^{{({layer})}}_{{{_latex(start, stop)}}}"))
            if isinstance(end, int):
                cumulants.setdefault(end, []).append(stop)
            else:
                for leg in end:
                    follow(leg, stop, layer - 1)

    for output, end in zip(INDICES, term.outputs, strict=False):
        follow(end, output, depth + 1)
    for indices in cumulants.values():
        name, latex = cumulant_names(len(indices))
        factors.append(Factor(name, tuple(indices), f"{latex}_{{{_latex(*indices)}}}"))
    coefficient = sympy.Mul(sympy.Rational(term.weight), *map(partial(polynomial_coefficient, family), term.legs))
    return NetworkFormula(coefficient, tuple(Counter(factors).items()))


def _latex(*indices: str) -> str:
    return " ".join(f"{name[0]}_{{{name[1:]}}}" if name[1:] else name for name in indices)


def network_entry(diagram: NetworkDiagram, depth: int, family: Family) -> Entry:
    """One column for each layer, from the outputs on the left to the input's cumulants on the right."""
    nodes: list[SketchNode] = []
    lines: list[Line] = []
    circles: dict[int, int] = {}

    def add(node: SketchNode) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def follow(end: End, start: int, column: int) -> None:
        if end is None:
            stop = add(SketchNode("circle", "b", column))
        elif isinstance(end, int):
            if end not in circles:
                order = diagram.cumulant_orders[end]
                circles[end] = add(cumulant_node(order, column) if order > 1 else SketchNode("circle", "m", column))
            stop = circles[end]
        else:
            is_plain = len(end) == 1 and polynomial_coefficient(family, 1) == 1
            stop = add(SketchNode("dot", "" if is_plain else bare_name(family, len(end)), column))
            for leg in end:
                follow(leg, stop, column + 1)
        lines.append(Line(start, stop))

    for output, end in zip(INDICES, diagram.outputs, strict=False):
        follow(end, add(SketchNode("end", output, 0)), 1)
    return described(diagram, Sketch(tuple(nodes), tuple(lines)), network_formula(diagram, depth, family))
