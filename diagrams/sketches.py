"""A diagram as something to draw: outputs outside, marked vertices, cumulants as circles, and what its symbols mean."""

from collections.abc import Sequence
from dataclasses import replace

import sympy

from cumulantnet._base.family import Family
from cumulantnet.diagrams.composition import CUMULANT, IN, ends, is_mean, network_formula
from cumulantnet.diagrams.diagram import BARE, DRESSED, GAUSSIAN, INDICES, PRODUCT, Diagram
from cumulantnet.diagrams.draw.sketch import Entry, Line, Mark, Sketch, SketchNode, Style
from cumulantnet.diagrams.formulas import (
    Expr,
    Formula,
    coefficient_latex,
    coupling_latex,
    formula,
    polynomial_coefficient,
    vertex_latex,
)

_MARKS: dict[object, Mark] = {BARE: "dot", DRESSED: "square", GAUSSIAN: "diamond", PRODUCT: "ring"}
_LONGEST_LABEL = 7  # characters of a coefficient; a longer one gets a name


def entry(diagram: Diagram, family: Family, powers: tuple[int, ...] | None = None, vertex: Sequence[str] = ()) -> Entry:
    """The outputs carry these `powers` of the activation. `vertex` has the sentences that define v_k."""
    rules, is_series = diagram.rules, diagram.has_summed_edge
    nodes = [circle(sum(counts)) for counts in diagram.cumulants]
    lines: list[Line] = []
    definitions = [*(vertex if rules.absorbed else ()), *[r"a band is $k$ parallel lines"] * is_series]
    definitions += ["legs of $a$ are dashed"] * (rules == PRODUCT)
    for i, (legs, power) in enumerate(zip(diagram.legs, powers or (1,) * diagram.order, strict=True)):
        nodes.append(SketchNode("end", INDICES[i] * power))
        label = vertex_latex("k" if is_series else legs, power) if rules.absorbed else _label(family, legs, definitions)
        if label or legs != 1:
            nodes.append(SketchNode(_MARKS[rules], label))
            lines.append(Line(len(nodes) - 2, len(nodes) - 1))
        style: Style = "band" if is_series else "solid"
        for e, node in enumerate(diagram.nodes):
            lines += [Line(len(nodes) - 1, e, "dashed" if colour == "a" else style) for colour in node[i]]
    return described(diagram, Sketch(tuple(nodes), tuple(lines)), formula(diagram, family, powers), definitions)


def network_entry(diagram: Diagram, depth: int, family: Family) -> Entry:
    """One column for each layer, from the outputs on the left to the input's cumulants on the right."""
    nodes: list[SketchNode] = []
    lines: list[Line] = []
    circles: dict[int, int] = {}
    definitions = [r"a line is a weight $W$, unless it ends on a circled bias $b$ or on $m = b^{(1)} + W^{(1)} \mu$"]

    def add(node: SketchNode) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def follow(vertex: int, start: int, column: int) -> None:
        for colour, end in ends(diagram, vertex):
            if colour == IN:
                stop = add(SketchNode("dot", _label(family, diagram.legs[end - diagram.order], definitions), column))
                follow(end, stop, column + 1)
            elif colour != CUMULANT or is_mean(diagram, end):
                stop = add(SketchNode("circle", "m" if colour == CUMULANT else "b", column))
            elif (stop := circles.get(end, -1)) < 0:
                stop = circles[end] = add(replace(circle(sum(map(len, diagram.nodes[end]))), column=column))
            lines.append(Line(start, stop))

    for output in range(diagram.order):
        follow(output, add(SketchNode("end", INDICES[output], 0)), 1)
    value = network_formula(diagram, depth, family)
    return described(diagram, Sketch(tuple(nodes), tuple(lines)), value, definitions)


def circle(order: int) -> SketchNode:
    return SketchNode("circle", {1: r"\mu", 2: r"\Sigma"}.get(order, str(order)))


def _label(family: Family, legs: int, definitions: list[str]) -> str:
    """The coefficient of a bare vertex, unless it is 1. For a long one, a name that joins the `definitions`."""
    coefficient = polynomial_coefficient(family, legs)
    if coefficient.is_Symbol or (len(str(coefficient)) <= _LONGEST_LABEL and not coefficient.is_Add):
        return "" if coefficient == 1 else coefficient_latex(coefficient, fold_short_frac=True)
    name = f"c_{{{legs}}}"
    name = rf"\hat{{c}}_{{{legs}}}" if name in map(coupling_latex, family.couplings) else name
    definitions.append(f"${name} = {coefficient_latex(coefficient)}$")
    return name


def described(
    diagram: Diagram, drawn: Sketch, value: Formula, definitions: Sequence[str], weight: Expr = None
) -> Entry:
    """`weight` is what the drawing is multiplied by, if not the diagram's own."""
    sign, *pieces = value.pieces()
    count, weight, is_series = diagram.multiplicity, weight or sympy.Rational(diagram.weight), value.is_series
    return Entry(
        drawn,
        diagram.id,
        title=value.text().removeprefix("+ "),
        formula=(*[sign] * (sign == "-"), *pieces),
        factor=tuple(pieces[:2] if is_series else [sympy.latex(weight)] * (weight != 1)),
        caption=f"{diagram.id} · factor {'1/k!' if is_series else weight} · {count:,} term{'s' * (count > 1)}",
        multiplicity=count,
        definitions=tuple(dict.fromkeys(definitions)),
    )
