"""A term of a product as a formula and as a drawing."""

from dataclasses import replace
from fractions import Fraction

import sympy

from cumulantnet._base.family import Family
from cumulantnet.diagrams.diagram import INDICES
from cumulantnet.diagrams.draw.sketch import Entry
from cumulantnet.diagrams.formulas import Factor, Formula, cumulant_names
from cumulantnet.diagrams.products import Leg, ProductDiagram, ProductTerm
from cumulantnet.diagrams.sketches import described, sketch

# Without its colours, the vertex of a product is that of z^2.
PRODUCT = Family("product", ((), (), ((Fraction(1), ()),)))


def product_formula(term: ProductTerm) -> Formula:
    """The index a_r is the first factor of output r, and b_r the second."""
    cumulants = sorted(term.coloured, key=lambda legs: (len(legs), legs))
    return Formula(sympy.Rational(term.weight), tuple((_cumulant(legs), 1) for legs in cumulants))


def _cumulant(legs: tuple[Leg, ...]) -> Factor:
    name, symbol = cumulant_names(len(legs))
    indices = tuple(f"{colour}_{INDICES[output]}" for colour, output in legs)
    return Factor(name, indices, f"{symbol}_{{{' '.join(indices)}}}")


def product_entry(diagram: ProductDiagram) -> Entry:
    """Legs of the colour a are dashed."""
    drawn = sketch(diagram, PRODUCT, dashed=diagram.marked)
    nodes = tuple(replace(node, mark="ring", label="") if node.mark == "dot" else node for node in drawn.nodes)
    return described(diagram, replace(drawn, nodes=nodes), product_formula(diagram))
