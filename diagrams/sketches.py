"""A diagram as something to draw: outputs outside, marked vertices, and cumulants as circles."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, Protocol, TypeVar

import sympy

from cumulantnet._base.family import Family
from cumulantnet.diagrams.canonical import Incidence
from cumulantnet.diagrams.diagram import INDICES, Diagram, Shown, Term
from cumulantnet.diagrams.draw.drawable import drawings_as_svg
from cumulantnet.diagrams.draw.sketch import Entry, Line, Mark, Sketch, SketchNode, Style
from cumulantnet.diagrams.formulas import Formula, coupling_latex, formula, vertex_latex

_MARKS: dict[str, Mark] = {"bare": "dot", "dressed": "square", "general": "diamond"}
Member = TypeVar("Member", bound=Shown)


class Weighted(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def multiplicity(self) -> int: ...
    @property
    def weight(self) -> Fraction: ...


def shown(diagrams: Iterable[Member], drawn: Callable[[Any], Entry]) -> tuple[Member, ...]:
    """Copies that a notebook can show."""
    as_svg = partial(_as_svg, drawn)
    return tuple(replace(diagram, _as_svg=as_svg) for diagram in diagrams)


def _as_svg(drawn: Callable[[Any], Entry], diagram: Shown) -> str:
    return str(drawings_as_svg([drawn(diagram)])[0])


def entry(diagram: Diagram, family: Family, repeats: tuple[int, ...] | None = None) -> Entry:
    """`repeats` gives the powers of the activation that the outputs carry."""
    drawn = sketch(diagram, family, repeats)
    return described(diagram, drawn, formula(diagram, family, repeats))


def described(diagram: Weighted, drawn: Sketch, value: Formula) -> Entry:
    sign, *pieces = value.pieces()
    count, is_series = diagram.multiplicity, value.is_series
    factor = pieces[:2] if is_series else [sympy.latex(sympy.Rational(diagram.weight))] * (diagram.weight != 1)
    return Entry(
        drawn,
        diagram.id,
        title=value.text().removeprefix("+ "),
        formula=(*[sign] * (sign == "-"), *pieces),
        factor=tuple(factor),
        caption=f"{diagram.id} · factor {'1/k!' if is_series else diagram.weight} · {count:,} term{'s' * (count > 1)}",
        multiplicity=count,
    )


def sketch(term: Term, family: Family, repeats: tuple[int, ...] | None = None, dashed: Incidence = ()) -> Sketch:
    """`dashed` counts, as `term.cumulants` does, the legs that are of a second kind."""
    nodes = [cumulant_node(sum(cumulant)) for cumulant in term.cumulants]
    lines = []
    style: Style = "band" if term.is_summed_edge else "solid"
    for i, (legs, power) in enumerate(zip(term.legs, repeats or (1,) * term.order, strict=True)):
        nodes.append(SketchNode("end", INDICES[i] * power))
        if term.form != "bare" or legs != 1:
            dressed_name = vertex_latex("k" if term.is_summed_edge else legs, power)
            nodes.append(
                SketchNode(_MARKS[term.form], bare_name(family, legs) if term.form == "bare" else dressed_name)
            )
            lines.append(Line(len(nodes) - 2, len(nodes) - 1))
        for e, row in enumerate(term.cumulants):
            second = dashed[e][i] if dashed else 0
            lines += [Line(len(nodes) - 1, e, "dashed" if leg < second else style) for leg in range(row[i])]
    return Sketch(tuple(nodes), tuple(lines))


def cumulant_node(order: int, column: int | None = None) -> SketchNode:
    return SketchNode("circle", {1: r"\mu", 2: r"\Sigma"}.get(order, str(order)), column)


def bare_name(family: Family, legs: int) -> str:
    """The coupling, where it is the whole coefficient."""
    (factor, names), *others = family.coefficients[legs]
    return coupling_latex(names[0]) if factor == 1 and len(names) == 1 and not others else f"c_{{{legs}}}"
