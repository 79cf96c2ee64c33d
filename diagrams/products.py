"""Diagrams of y = a b and of y = a phi(b): vertices whose legs have two colours.

a phi(b) is the derivative of Phi(b + t a) by t, where Phi' = phi. So its diagrams are those of one colour, with one
leg of each vertex marked as a. The product is the case Phi = z^2 / 2. An output with no marked leg is a unit that
passes unchanged.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from math import factorial, prod

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.diagrams.canonical import Incidence, relabel
from cumulantnet.diagrams.diagram import INDICES, Diagram, Term
from cumulantnet.diagrams.enumeration import bare_diagrams

MAX_PRODUCT_ORDER = 6
_MOST_COLOURINGS = 60_000  # a few seconds of work

# The colour of a leg ("a", "b", or "z" for a unit that passes unchanged) and its output.
Leg = tuple[str, int]


@dataclass(frozen=True)
class ProductTerm(Term):
    """Of the `cumulants[e][i]` legs from cumulant vertex e to output i, `marked[e][i]` have the colour a."""

    marked: Incidence = ()

    @cached_property
    def coloured(self) -> tuple[tuple[Leg, ...], ...]:
        """The legs of each cumulant vertex."""
        others = ["b" if any(column) else "z" for column in zip(*self.marked, strict=True)]
        return tuple(
            tuple((colour, i) for i in range(self.order) for colour in "a" * marks[i] + others[i] * (row[i] - marks[i]))
            for row, marks in zip(self.cumulants, self.marked, strict=True)
        )

    @property
    def symmetry(self) -> int:
        """Only legs of one colour can be swapped, so each colour counts as an output of its own."""
        rows = zip(self.cumulants, self.marked, strict=True)
        split = tuple((*marks, *(n - a for n, a in zip(row, marks, strict=True))) for row, marks in rows)
        return Term(2 * self.order, split).symmetry

    @property
    def weight(self) -> Fraction:
        """The number in front of the cumulants, and of phi's derivatives: one for each leg of colour b."""
        marks = (factorial(sum(column)) for column in zip(*self.marked, strict=True))
        return Fraction(prod(marks), self.symmetry)

    @property
    def factors(self) -> tuple[str, ...]:
        """The legs of each cumulant, such as ("br", "arbs")."""
        words = ("".join(colour + INDICES[i] for colour, i in legs) for legs in self.coloured)
        return tuple(sorted(words, key=lambda word: (len(word), word)))

    def relabelled(self, outputs: Sequence[int]) -> "ProductTerm":
        """The same diagram with `outputs[i]` as its output i."""
        rows = zip(self.cumulants, self.marked, strict=True)
        return _term([tuple(row[i] for i in outputs) for row in pair] for pair in rows)


@dataclass(frozen=True)
class ProductDiagram(ProductTerm, Diagram):
    """All coloured terms that differ only in the labels of their outputs."""

    automorphisms: int = 1

    @property
    def id(self) -> str:
        """A stable name, such as "p:ar.br" for the product of the two means."""
        return "p:" + ".".join(self.factors)

    @cached_property
    def multiplicity(self) -> int:
        return factorial(self.order) // self.automorphisms

    def terms(self) -> Iterator[ProductTerm]:
        return iter(dict.fromkeys(map(self.relabelled, itertools.permutations(range(self.order)))))


def _term(rows: Iterable[Sequence[tuple[int, ...]]]) -> ProductTerm:
    """From the legs and the marked legs of each cumulant vertex."""
    cumulants, marked = zip(*sorted(map(tuple, rows), reverse=True), strict=True)
    return ProductTerm(len(cumulants[0]), cumulants, "bare", marked)


def colourings(term: Term, marks: Sequence[int]) -> list[ProductTerm]:
    """Each distinct way to give the colour a to `marks[i]` legs of output i."""
    columns = []
    for i, count in enumerate(marks):
        ends = [e for e, row in enumerate(term.cumulants) for _ in range(row[i])]
        choices = sorted(set(itertools.combinations(ends, count)))
        columns.append([[chosen.count(e) for e in range(len(term.cumulants))] for chosen in choices])
    markings = (zip(*chosen, strict=True) for chosen in itertools.product(*columns))
    return list(dict.fromkeys(_term(zip(term.cumulants, marked, strict=True)) for marked in markings))


@cache
def product_diagrams(order: int, input_order: int | None = None, passing: bool = False) -> tuple[ProductDiagram, ...]:
    """The diagrams of y = a b. With `passing`, also those in which some outputs are units that pass unchanged."""
    if not 1 <= order <= MAX_PRODUCT_ORDER:
        raise CumulantNetError(f"a product gives cumulants of orders 1 to {MAX_PRODUCT_ORDER}, not {order}")
    plain = bare_diagrams(order, (1, 2) if passing else (2,), input_order)
    if sum(2**diagram.alpha_order for diagram in plain) > _MOST_COLOURINGS:
        raise CumulantNetError(f"order {order} of a product has too many diagrams; lower the order or the input order")
    return tuple(coloured for diagram in plain for coloured in _coloured_diagrams(diagram))


def _coloured_diagrams(diagram: Diagram) -> Iterator[ProductDiagram]:
    """Two colourings are one diagram where a symmetry of the uncoloured one turns the first into the second."""
    order, cumulants = diagram.order, diagram.cumulants
    symmetries = [p for p in itertools.permutations(range(order)) if relabel(cumulants, p) == cumulants]
    seen: set[ProductTerm] = set()
    for term in colourings(diagram, [legs - 1 for legs in diagram.legs]):
        if term not in seen:
            images = set(map(term.relabelled, symmetries))
            seen |= images
            yield ProductDiagram(order, term.cumulants, "bare", term.marked, len(symmetries) // len(images))


def noise_diagrams(order: int, input_order: int, passing: bool) -> list[ProductDiagram]:
    """The diagrams of y = a b where b is independent of all else, and has cumulants of every order."""

    def is_possible(legs: tuple[Leg, ...]) -> bool:
        of_noise = sum(colour == "b" for colour, _ in legs)
        return of_noise == len(legs) or (not of_noise and len(legs) <= input_order)

    return [diagram for diagram in product_diagrams(order, order, passing) if all(map(is_possible, diagram.coloured))]


def gate_terms(marks: tuple[int, ...]) -> list[ProductTerm]:
    """The terms of a cumulant of one or two outputs a^marks[i] phi(b), for Gaussian a and b.

    The vertices have absorbed the mean and variance of their own b, and one line between two b stands for any number
    of them. An output with no marks passes unchanged.
    """
    most = sum(marks)
    terms = []
    for diagram in bare_diagrams(len(marks), tuple(range(1, most + len(marks) + max(marks))), 2):
        for term in diagram.terms():
            if all(count or legs == 1 for count, legs in zip(marks, term.legs, strict=True)):
                terms += [coloured for coloured in colourings(term, marks) if _is_dressed(coloured)]
    return terms


def _is_dressed(term: ProductTerm) -> bool:
    of_b_alone = [legs for legs in term.coloured if all(colour == "b" for colour, _ in legs)]
    return of_b_alone in ([], [(("b", 0), ("b", 1))])
