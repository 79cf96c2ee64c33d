"""`derive`: one output cumulant of an activation or of a whole network, as a sum of diagrams."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, overload

import numpy as np
import sympy

from cumulantnet._base.activation_text import ParsedActivation, parse_activation
from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.family import Family
from cumulantnet._base.progress import progress, tracked
from cumulantnet._base.spec import Budget, KernelSpec
from cumulantnet.diagrams import numerics, vertex_values
from cumulantnet.diagrams.composition import (
    MOST_DEPTH,
    Layers,
    network_diagrams,
)
from cumulantnet.diagrams.diagram import INDICES, Diagram
from cumulantnet.diagrams.diagram_sum import DiagramSum, Note, circles_legend, cut_notes, input_note, with_diagrams
from cumulantnet.diagrams.draw.sketch import Entry
from cumulantnet.diagrams.enumeration import (
    MAX_ORDER,
    bare_diagrams,
    dressed_diagrams,
    general_diagrams,
    product_diagrams,
)
from cumulantnet.diagrams.formulas import (
    PRODUCT_FAMILY,
    Factor,
    Formula,
    VertexFactor,
    formula,
    polynomial_latex,
    polynomial_text,
)
from cumulantnet.diagrams.network_expansion import NetworkExpansion
from cumulantnet.diagrams.reduction import derivative_of
from cumulantnet.diagrams.selection import polynomial_diagrams
from cumulantnet.diagrams.sketches import entry
from cumulantnet.diagrams.symbols import Expr, index, symbol, vertex_of
from cumulantnet.diagrams.vertex_values import Array

_MAX_BUDGET = 12
_MAX_DIAGRAMS = 25_000
_DRESSED_VERTEX = r"$v_k(r) = \langle \phi^{(k)}(z_r) \rangle$"


@overload
def derive(
    order: int,
    activation: str = ...,
    input_order: int | None = ...,
    alpha_order: int | None = ...,
    *,
    dressed: bool = ...,
    budget: int | None = ...,
) -> "Expansion": ...
@overload
def derive(
    order: int,
    activation: str = ...,
    input_order: int | None = ...,
    alpha_order: int | None = ...,
    *,
    dressed: bool = ...,
    budget: int | None = ...,
    depth: int | None,
    truncation: int | None = ...,
) -> "Expansion | NetworkExpansion": ...
def derive(
    order: int,
    activation: str = "quadratic",
    input_order: int | None = None,
    alpha_order: int | None = None,
    *,
    dressed: bool = False,
    budget: int | None = None,
    depth: int | None = None,
    truncation: int | None = None,
) -> "Expansion | NetworkExpansion":
    """The cumulant of y = phi(z) of this order, in the cumulants of z up to `input_order` (None: all).

    `activation` is "quadratic", "cubic", a polynomial in z, a name such as "relu" or "general",
    or "product" for y = a b.
    `alpha_order` cuts the terms that have a higher cumulant as input or output. `dressed` sums the cumulants
    on one unit into its vertex. `budget` bounds a diagram's cost in powers of 1/width. An activation that is
    no polynomial always has a budget, by default the one that `propagate` uses.

    With `depth`, it is the cumulant of a network with that many activations, each between two linear maps.
    `alpha_order` and `budget` then hold in each layer, and `truncation` is the order carried between layers.
    """
    order = checked_integer("order", order, 1, MAX_ORDER)
    input_order = None if input_order is None else checked_integer("input_order", input_order, 1)
    alpha_order = None if alpha_order is None else checked_integer("alpha_order", alpha_order, 0)
    budget = None if budget is None else checked_integer("budget", budget, 0, _MAX_BUDGET)
    is_product = isinstance(activation, str) and activation.strip() == PRODUCT_FAMILY.name
    family, activation = (
        PRODUCT_FAMILY if is_product else _with_values(parse_activation(activation)),
        activation.strip(),
    )
    if depth is not None:
        depth = checked_integer("depth", depth, 1, MOST_DEPTH)
        truncation = None if truncation is None else checked_integer("truncation", truncation, order)
        if is_product or not family.is_polynomial:
            raise CumulantNetError(
                f"only polynomials compose to a finite formula, and {activation} is none: derive one layer, use a "
                "polynomial such as relu_polynomial(1, 2), or take the kernels of a given network from `decompose`"
            )
        if dressed:
            raise CumulantNetError("dressed vertices would hide the layers before them: leave out depth or dressed")
        _refuse_hopeless(order, family, input_order)
        layers = Layers(family, input_order, truncation, alpha_order, budget)
        with progress("Composing diagrams"):
            composed = network_diagrams(order, depth, layers)
        return with_diagrams(NetworkExpansion(order, activation, depth, (), layers), composed)
    if truncation is not None:
        raise CumulantNetError("truncation is the order between layers, and needs a depth; one layer has input_order")
    if not family.is_polynomial and budget is None:
        budget = min(Budget.least(input_order or 2, order).on(order), _MAX_BUDGET)
    with progress("Listing diagrams"):
        diagrams = _diagrams(order, family, input_order, alpha_order, budget, dressed)
    return with_diagrams(Expansion(order, activation, input_order, alpha_order, budget, (), family), diagrams)


def _diagrams(
    order: int, family: Family, input_order: int | None, alpha_order: int | None, budget: int | None, dressed: bool
) -> Sequence[Diagram]:
    if family == PRODUCT_FAMILY:
        if dressed or (alpha_order, budget) != (None, None):
            raise CumulantNetError("a product keeps all its diagrams: it takes no alpha_order, budget or dressing")
        return product_diagrams(order, input_order)
    if not family.is_polynomial:
        assert budget is not None
        if alpha_order is not None:
            raise CumulantNetError("an activation that is no polynomial has no alpha to count; give it a budget")
        try:
            return general_diagrams(order, budget, input_order)
        except CumulantNetError:
            raise CumulantNetError(
                f"order {order} has too many diagrams within the budget {budget}; "
                "lower the budget, the order or the input order"
            ) from None
    _refuse_hopeless(order, family, input_order)
    if budget is not None and dressed:
        raise CumulantNetError("a budget selects the bare diagrams of a polynomial, so they cannot be dressed")
    if dressed and alpha_order is not None and order > 1:
        return polynomial_diagrams(KernelSpec(family, input_order or order * family.degree, order, alpha_order), order)
    if dressed and (alpha_order is None or family.degree <= 2):
        return dressed_diagrams(order, family.degree, input_order)
    return Layers(family, input_order, None, alpha_order, budget).diagrams(1, order)


@dataclass(frozen=True, repr=False)
class Expansion(DiagramSum):
    """One cumulant of an activation's output, as a sum of diagrams."""

    order: int
    activation: str
    input_order: int | None
    alpha_order: int | None
    budget: int | None
    diagrams: tuple[Diagram, ...]
    _family: Family

    @cached_property
    def is_truncated(self) -> bool:
        """Whether diagrams were left out that the stated input has."""
        if not self._family.is_polynomial:
            gaussian_series_is_whole = self.input_order == 2 and self.order <= 2 and bool(self.diagrams)
            return not (gaussian_series_is_whole or self.input_order == 1)
        if self.alpha_order is None and self.budget is None:
            return False
        cut = Layers(self._family, self.input_order, None, self.alpha_order, self.budget)
        return len(cut.diagrams(1, self.order)) < len(Layers(self._family, self.input_order).diagrams(1, self.order))

    @cached_property
    def vertices(self) -> dict[Expr, Expr]:
        """Each v[legs, unit] of `expr`, written in the cumulants of its unit."""
        dressed = [diagram for diagram in self.diagrams if diagram.rules.absorbed]
        all_legs = {index("k") if d.has_summed_edge else sympy.Integer(legs) for d in dressed for legs in d.legs}
        return {
            self._vertex[legs, unit]: self._vertex_formula(legs, unit)
            for legs in sorted(all_legs, key=sympy.default_sort_key)
            for unit in self.indices
        }

    @property
    def explicit(self) -> Expr:
        """`expr` with its vertices written out: closed forms for polynomials and ReLU, and integrals otherwise."""
        return self.expr.xreplace(self.vertices)

    def term_expr(self, term: Diagram) -> Expr:
        """The sympy expression of one term, or of a diagram's first term."""
        value = self._formula(term).expr()
        return value if self._family.is_polynomial else value.xreplace({symbol("v"): self._vertex})

    def evaluate(self, cumulants: Any, phi: Callable[[Array], Any] | None = None, /, **couplings: float) -> Array:
        """The cumulant as an array (..., units, ..., units), given those of z. Orders not given are zero.

        `cumulants` is Cumulants, or a list of the mean, the covariance and so on; for a product, those of a followed
        by b. Couplings get their numbers by name, as in `alpha=0.5`. "general" needs `phi`, a function of arrays.
        """
        values = numerics.coupling_values(self._family, couplings)
        is_general = not self._family.is_polynomial and self._parsed.name == "general"
        if not callable(phi) if is_general else phi is not None:
            raise CumulantNetError('a function of NumPy arrays follows the cumulants for "general", and only for it')
        highest = self.input_order or self.order * self._family.degree or (self.budget or 0) + 2
        if self._family.is_polynomial:
            return numerics.for_each_group(cumulants, highest, partial(self._polynomial_cumulant, values))

        def on_units(units: int) -> Sequence[Diagram]:
            return general_diagrams(units, self.budget or 0, self.input_order)

        function = phi or vertex_values.activation_function(self._parsed)
        of_group = partial(numerics.general_cumulant, self.order, on_units, function)
        return numerics.for_each_group(cumulants, highest, of_group)

    def _polynomial_cumulant(self, couplings: dict[Expr, Expr], cumulants: list[Array]) -> Array:
        units, odd = divmod(len(cumulants[0]), 2) if self._family == PRODUCT_FAMILY else (len(cumulants[0]), 0)
        if odd:
            raise CumulantNetError("a product needs the cumulants of a followed by b, so an even number of units")

        def operand(factor: Factor) -> numerics.Operand:
            if isinstance(factor, VertexFactor):
                means = (numerics.contracted(each, 1, operand, couplings) for each in self._dressing(factor.legs or 0))
                return sum(means, np.zeros(units)), factor.indices
            found = numerics.cumulant_operand(cumulants, factor)
            if found is None or self._family != PRODUCT_FAMILY:
                return found
            halves = tuple(slice(units) if name[0] == "a" else slice(units, None) for name in factor.indices)
            return found[0][halves], [name[-1] for name in factor.indices]

        terms = (
            (diagram.multiplicity, numerics.contracted(self._formula(diagram), self.order, operand, couplings))
            for diagram in tracked(self.diagrams, "Evaluating")
        )
        return numerics.summed(terms, units, self.order)

    @cached_property
    def _parsed(self) -> ParsedActivation:
        return parse_activation(self.activation)

    @cached_property
    def _vertex(self) -> Expr:
        if self._family.is_polynomial or self._parsed.name == "general":
            return symbol("v")
        return vertex_of(str(vertex_values.activation_formula(self._parsed)))

    def _dressing(self, legs: int) -> list[Formula]:
        """The terms of a polynomial's dressed vertex, on the unit r."""
        derivative = derivative_of(self._family, legs)
        return [formula(diagram, derivative) for diagram in bare_diagrams(1, derivative.powers, self.input_order)]

    def _vertex_formula(self, legs: Expr, unit: Expr) -> Expr:
        if not self._family.is_polynomial:
            return vertex_values.vertex_formula(self._parsed, legs, unit)
        return sympy.Add(*(each.expr() for each in self._dressing(int(legs)))).xreplace({self.indices[0]: unit})

    def _formula(self, term: Diagram) -> Formula:
        return formula(term, self._family)

    def _entry(self, diagram: Diagram) -> Entry:
        return entry(diagram, self._family, vertex=self._vertex_definition)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("order", "activation", "input_order", "alpha_order", "budget")}

    def _fields(self, diagram: Diagram, *, all_terms: bool) -> dict[str, Any]:
        fields = {"form": diagram.rules.form, "legs": diagram.legs, "cumulants": diagram.factors, "cost": diagram.cost}
        terms = {"terms": [term.factors for term in diagram.terms()]} if all_terms else {}
        return {**fields, "weight": str(diagram.weight), **terms}

    def _described(self) -> list[str]:
        words = [f"order {self.order}", " ".join(self.activation.split())]
        if self.input_order is not None:
            words.append(f"input order {self.input_order}")
        elif not self.is_truncated:
            words.append("any input")
        elif self.diagrams:  # a general vertex reads its unit's variance
            read = max(2 * (not self._family.is_polynomial), *(diagram.input_order for diagram in self.diagrams))
            words.append(f"reads the input up to order {read}")
        words += [f"alpha order {self.alpha_order}"] if self.alpha_order is not None else []
        return words + [f"budget {self.budget}"] * (self.budget is not None)

    def _notes(self) -> Iterator[Note]:
        is_general = not self._family.is_polynomial
        if is_general and self.order > 1:
            yield Note("the units differ", f"for distinct units ${', '.join(INDICES[: self.order])}$")
        if self.input_order is not None and (is_general or self.input_order < self.order * self._family.degree):
            yield input_note("a, b" if self._family == PRODUCT_FAMILY else "z", self.input_order)
        if self.is_truncated:
            yield from cut_notes(self.alpha_order, self.budget)
        if is_general:
            yield from vertex_values.vertex_notes(self._parsed)
        elif self._family == PRODUCT_FAMILY:
            yield Note("y[r] = a[r] b[r]; the indices a_r and b_r stand for a[r] and b[r]", "for $y_r = a_r b_r$")
        else:
            is_dressed = any(diagram.rules.absorbed for diagram in self.diagrams)
            yield Note(f"y = phi(z) = {polynomial_text(self._family)}", self._phi * is_dressed, is_drawn=False)
            if is_dressed:
                yield Note("v[k,r] = E[phi^(k)(z[r])]", _DRESSED_VERTEX, is_drawn=False)

    @cached_property
    def _phi(self) -> str:
        return rf"$y = \phi(z) =$ {polynomial_latex(self._family)}" if self._family.is_polynomial else r"$y = \phi(z)$"

    @cached_property
    def _vertex_definition(self) -> tuple[str, ...]:
        """What v_k is, and the phi in it."""
        if self._family.is_polynomial:
            return _DRESSED_VERTEX, self._phi
        return tuple(note.latex for note in itertools.islice(vertex_values.vertex_notes(self._parsed), 2))

    def _legend(self) -> tuple[str, ...]:
        return (circles_legend("a, b"),) if self._family == PRODUCT_FAMILY else (self._phi, circles_legend("z"))


def checked_integer(name: str, value: object, least: int, most: float = math.inf) -> int:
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
    coefficients = [((vertex_values.exact(value), ()),) if value else () for value in parsed.numeric_coefficients()]
    return Family(parsed.name, tuple(coefficients))
