"""`derive`: one output cumulant of an activation, as a sum of diagrams."""

import bisect
import html
import itertools
import json
import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import overload

import sympy

from cumulantnet._base.activation_text import ParsedActivation, parse_activation
from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.family import Family
from cumulantnet._base.spec import Budget, KernelSpec
from cumulantnet.diagrams.diagram import INDICES, Diagram, Term
from cumulantnet.diagrams.drawings.drawable import Drawable
from cumulantnet.diagrams.drawings.sketch import Heading, Summand
from cumulantnet.diagrams.enumeration import MAX_ORDER, bare_diagrams, dressed_diagrams, general_diagrams
from cumulantnet.diagrams.formulas import Expr, Formula, cumulant_names, formula, polynomial_coefficient
from cumulantnet.diagrams.product_formulas import PRODUCT, product_formula, product_summand
from cumulantnet.diagrams.products import ProductDiagram, ProductTerm, product_diagrams
from cumulantnet.diagrams.selection import polynomial_diagrams, within_alpha_order
from cumulantnet.diagrams.sketches import summand

_MAX_BUDGET = 12
_MAX_DIAGRAMS = 25_000
_TERMS_WRITTEN_OUT = 100  # a longer formula shows one term a diagram unless all are asked for
_MAX_TERMS = 1_000_000
_NOTEBOOK_DRAWINGS = 64


def derive(
    order: int,
    activation: str = "quadratic",
    input_order: int | None = None,
    alpha_order: int | None = None,
    *,
    dressed: bool = False,
    budget: int | None = None,
) -> "Expansion":
    """The cumulant of y = phi(z) of this order, in the cumulants of z up to `input_order` (None: all).

    `activation` is "quadratic", "cubic", a polynomial in z, a name such as "relu" or "general",
    or "product" for y = a b.
    `alpha_order` cuts the terms that have a higher cumulant as input or output. `dressed` sums the cumulants
    on one unit into its vertex. `budget` bounds a diagram's cost in powers of 1/width. An activation that is
    no polynomial always has a budget, by default the one that `propagate` uses.
    """
    order = _integer("order", order, 1, MAX_ORDER)
    input_order = None if input_order is None else _integer("input_order", input_order, 1)
    alpha_order = None if alpha_order is None else _integer("alpha_order", alpha_order, 0)
    budget = None if budget is None else _integer("budget", budget, 0, _MAX_BUDGET)
    if isinstance(activation, str) and activation.strip() == PRODUCT.name:
        if dressed or (alpha_order, budget) != (None, None):
            raise CumulantNetError("a product keeps all its diagrams: it takes no alpha_order, budget or dressing")
        return Expansion(order, PRODUCT.name, input_order, None, None, product_diagrams(order, input_order), PRODUCT)
    family = _with_values(parse_activation(activation))
    _refuse_hopeless(order, family, input_order)
    diagrams: Sequence[Diagram]
    if not family.is_polynomial:
        if alpha_order is not None:
            raise CumulantNetError(f"{activation} has no alpha to count; bound its diagrams with a budget")
        if budget is None:
            budget = min(Budget.least(input_order or 2, order).on(order), _MAX_BUDGET)
        diagrams = general_diagrams(order, budget, input_order)
    elif budget is not None and dressed:
        raise CumulantNetError("a budget selects the bare diagrams of a polynomial, so they cannot be dressed")
    elif dressed and alpha_order is not None and order > 1:
        spec = KernelSpec(family, input_order or order * family.degree, order, alpha_order)
        diagrams = polynomial_diagrams(spec, order)
    elif dressed and (alpha_order is None or family.degree <= 2):
        diagrams = dressed_diagrams(order, family.degree, input_order)
    else:
        diagrams = [
            diagram
            for diagram in bare_diagrams(order, family.powers, input_order)
            if within_alpha_order(diagram, alpha_order) and (budget is None or diagram.cost <= budget)
        ]
    return Expansion(order, activation.strip(), input_order, alpha_order, budget, tuple(diagrams), family)


class Terms(Sequence[Term]):
    """The terms of some diagrams. They are counted without being listed."""

    def __init__(self, diagrams: Sequence[Diagram]) -> None:
        self._diagrams = diagrams
        self._starts = [0, *itertools.accumulate(diagram.multiplicity for diagram in diagrams)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Term]:
        return itertools.chain.from_iterable(diagram.terms() for diagram in self._diagrams)

    @overload
    def __getitem__(self, position: int) -> Term: ...
    @overload
    def __getitem__(self, position: slice) -> list[Term]: ...
    def __getitem__(self, position: int | slice) -> Term | list[Term]:
        chosen = range(len(self))[position]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        which = bisect.bisect_right(self._starts, chosen) - 1
        return next(itertools.islice(self._diagrams[which].terms(), chosen - self._starts[which], None))

    def __repr__(self) -> str:
        return f"<{len(self):,} terms>"


@dataclass(frozen=True, repr=False)
class Expansion(Drawable[Diagram]):
    """A sum of diagrams: one for each class of terms that differ only in the labels of their outputs."""

    order: int
    activation: str
    input_order: int | None
    alpha_order: int | None
    budget: int | None
    diagrams: tuple[Diagram, ...]
    _family: Family

    @cached_property
    def terms(self) -> Terms:
        return Terms(self.diagrams)

    @cached_property
    def expr(self) -> Expr:
        """The sum of all terms, in the indexed symbols mu, Sigma, G3, G4, ... and v0, v1, ..."""
        self._check_size()
        return sympy.Add(*map(self.term_expr, self.terms))

    def term_expr(self, term: Term) -> Expr:
        """The sympy expression of one term, or of a diagram's first term."""
        return self._formula(term).expr()

    def text(self, *, all_terms: bool = False) -> str:
        """One line a diagram, with its id. In a long formula, [m] stands for m relabellings of a term."""
        lines = []
        for diagram, formulas in self._rows(all_terms):
            lines.append((f"  {formulas[0].text()}{_bracket(diagram, formulas, ' ')}", f"  # {diagram.id}"))
            lines += [(f"  {other.text()}", "") for other in formulas[1:]]
        width = min(max((len(line) for line, _ in lines), default=0), 72)
        body = [(line.ljust(width) + comment).rstrip() for line, comment in lines] or ["  0"]
        left = f"{cumulant_names(self.order)[0]}_y[{','.join(INDICES[: self.order])}] ="
        return "\n".join([*(f"# {note}" for note in self._notes(all_terms)), left, *body])

    def latex(self, *, all_terms: bool = False) -> str:
        """An `aligned` block for a math environment. In a long formula, [m] stands for m relabellings."""
        summands = [
            each.latex() + _bracket(diagram, formulas, r"\,")
            for diagram, formulas in self._rows(all_terms)
            for each in formulas
        ]
        lines = [" ".join(summands[start : start + 3]) for start in range(0, len(summands), 3)]
        body = " \\\\\n  &".join(lines).removeprefix("+ ") or "0"
        return f"\\begin{{aligned}}\n{self._left_side()} ={{}} &{body}\n\\end{{aligned}}"

    def json(self, *, all_terms: bool = False) -> str:
        """One JSON object. With `all_terms`, each diagram also lists the cumulants of each of its terms."""
        if all_terms:
            self._check_size()
        diagrams = []
        for diagram in self.diagrams:
            first = self._formula(diagram)
            diagrams.append(
                {
                    "id": diagram.id,
                    "form": diagram.form,
                    "legs": diagram.legs,
                    "cumulants": diagram.factors,
                    "weight": str(diagram.weight),
                    "coefficient": str(first.coefficient),
                    "multiplicity": diagram.multiplicity,
                    "cost": diagram.cost,
                    "text": first.text().removeprefix("+ "),
                    "latex": first.latex().removeprefix("+ "),
                }
                | ({"terms": [term.factors for term in diagram.terms()]} if all_terms else {})
            )
        settings = ("order", "activation", "input_order", "alpha_order", "budget")
        counts = {"diagram_count": len(self.diagrams), "term_count": len(self.terms)}
        return json.dumps({name: getattr(self, name) for name in settings} | counts | {"diagrams": diagrams})

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Expansion of {self._summary()}>"

    def _repr_html_(self) -> str:
        try:
            picture: str = self._first(_NOTEBOOK_DRAWINGS)
        except CumulantNetError as error:
            picture = f"<p>{html.escape(str(error))}</p>"
        if len(self.diagrams) > _NOTEBOOK_DRAWINGS:
            below = f"<p>These are the first {_NOTEBOOK_DRAWINGS}; <code>.render(folder)</code> draws all.</p>"
        else:
            below = f"<p>$${html.escape(self.latex())}$$</p>"
        return f'<div style="overflow-x:auto">{picture}</div>{below}'

    def _formula(self, term: Term) -> Formula:
        return product_formula(term) if isinstance(term, ProductTerm) else formula(term, self._family)

    def _summand(self, diagram: Diagram) -> Summand:
        return product_summand(diagram) if isinstance(diagram, ProductDiagram) else summand(diagram, self._family)

    def _heading(self) -> Heading:
        conditions = ("$[m]$: the sum of $m$ relabellings",) * (len(self.terms) > len(self.diagrams))
        conditions += ("$y = a b$, where legs of $a$ are dashed",) * (self._family == PRODUCT)
        return Heading(self._left_side(), "=", self._summary(), conditions)

    def _left_side(self) -> str:
        return f"{cumulant_names(self.order)[1]}_{{y,{INDICES[: self.order]}}}"

    def _summary(self) -> str:
        words = [f"order {self.order}", " ".join(self.activation.split())]
        words.append("any input" if self.input_order is None else f"input order {self.input_order}")
        words += [f"alpha order {self.alpha_order}"] if self.alpha_order is not None else []
        words += [f"budget {self.budget}"] if self.budget is not None else []
        counts = [(len(self.diagrams), "diagram"), (len(self.terms), "term")]
        return f"{', '.join(words)}: " + ", ".join(f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in counts)

    def _notes(self, all_terms: bool) -> Iterator[str]:
        yield self._summary()
        forms = {diagram.form for diagram in self.diagrams}
        if self._family == PRODUCT:
            yield "y[r] = a[r] b[r]; the indices a_r and b_r stand for a[r] and b[r]"
        elif "general" in forms:
            yield "vk[r] = E[phi^(k)(z)] for z ~ N(mu[r], Sigma[r,r])" + "; the units differ" * (self.order > 1)
        else:
            z = sympy.Symbol("z")
            powers = (polynomial_coefficient(self._family, k) * z**k for k in self._family.powers)
            yield f"y = phi(z) = {sympy.Add(*powers)}" + "; vk[r] = E[phi^(k)(z[r])]" * ("dressed" in forms)
        if not self._writes_out(all_terms):
            yield "[m] stands for the sum of the m distinct relabellings of a term"

    def _writes_out(self, all_terms: bool) -> bool:
        return all_terms or len(self.terms) <= _TERMS_WRITTEN_OUT

    def _rows(self, all_terms: bool) -> Iterator[tuple[Diagram, list[Formula]]]:
        if all_terms:
            self._check_size()
        for diagram in self.diagrams:
            terms = diagram.terms() if self._writes_out(all_terms) else [diagram]
            yield diagram, [self._formula(term) for term in terms]

    def _check_size(self) -> None:
        if len(self.terms) > _MAX_TERMS:
            raise CumulantNetError(
                f"{len(self.terms):,} terms are too many to write out (the limit is {_MAX_TERMS:,}); "
                "use the diagrams, or iterate over the terms"
            )


def _bracket(diagram: Diagram, written: Sequence[Formula], space: str) -> str:
    return f"{space}[{diagram.multiplicity}]" if len(written) < diagram.multiplicity else ""


def _integer(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise CumulantNetError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def _refuse_hopeless(order: int, family: Family, input_order: int | None) -> None:
    """The enumerator gives up by itself, but slowly. The growth from order 4 to 5 foretells it."""
    if order > 8 and family.is_polynomial:
        fourth, fifth = (len(bare_diagrams(small, family.powers, input_order)) for small in (4, 5))
        if fourth and fifth * (fifth / fourth) ** (order - 5) > _MAX_DIAGRAMS:
            raise CumulantNetError(
                f"output order {order} has too many diagrams to list; lower the order or the input order"
            )


def _with_values(parsed: ParsedActivation) -> Family:
    """The family with exact numbers for the couplings that were given values, as in quadratic(1/3)."""
    if not (parsed.family.couplings and parsed.parameters):
        return parsed.family
    coefficients = []
    for value in parsed.numeric_coefficients():
        simple = Fraction(value).limit_denominator()
        exact = simple if float(simple) == value else Fraction(repr(value))
        coefficients.append(((exact, ()),) if exact else ())
    return Family(parsed.name, tuple(coefficients))
