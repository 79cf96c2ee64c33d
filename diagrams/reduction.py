"""sympy reduces the formula of a term to the summands that a kernel evaluates. Kernels know no other translation."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from math import perm

import sympy

from cumulantnet._base.family import Family
from cumulantnet.diagrams.diagram import Diagram
from cumulantnet.diagrams.enumeration import bare_diagrams
from cumulantnet.diagrams.formulas import Expr, Factor, Formula, VertexFactor, formula, polynomial_coefficient


@dataclass(frozen=True)
class Coupling:
    """A named coefficient of a polynomial. `unit` is its index where each unit has its own, else empty."""

    name: str
    unit: str


@dataclass(frozen=True)
class SummedEdge:
    """sum_k h_k(r) h_k(s) rho_rs^k, with h_k = v_k std^k / sqrt(k!) of two derivatives of powers of phi."""

    powers: tuple[int, int]
    derivatives: tuple[int, int]


Atom = Factor | Coupling | SummedEdge


@dataclass(frozen=True)
class ReducedTerm:
    """A rational number times a product. A factor that is no `VertexFactor` is a cumulant."""

    weight: Fraction
    atoms: tuple[Atom, ...]


def summands(
    term: Diagram, family: Family, powers: tuple[int, ...] | None = None, *, per_unit: bool = False
) -> list[ReducedTerm]:
    """The term's formula, with constant vertices put in and the couplings multiplied out."""
    value = formula(term, family, powers, per_unit=per_unit)
    if value.is_series:
        return [_summed_edge(value)]
    coefficient, kept = value.coefficient, list[Atom]()
    for factor, power in value.factors:
        if isinstance(factor, VertexFactor) and family.is_polynomial and factor.legs == family.degree:
            coefficient *= top_vertex(family, factor.indices[0] if per_unit else "") ** power
        else:
            kept += [factor] * power
    return [ReducedTerm(weight, (*couplings, *kept)) for weight, couplings in _multiplied_out(coefficient)]


def dressed_vertex(family: Family, legs: int, input_order: int, *, per_unit: bool = False) -> list[ReducedTerm]:
    """v_k(r) = E[phi^(k)(z_r)]: the diagrams of the mean of the k-th derivative."""
    derivative = derivative_of(family, legs)
    diagrams = bare_diagrams(1, derivative.powers, input_order)
    return [summand for diagram in diagrams for summand in summands(diagram, derivative, per_unit=per_unit)]


@lru_cache(maxsize=256)
def top_vertex(family: Family, unit: str) -> Expr:
    """The dressed vertex with the most legs. It has none left to close on a cumulant, so it is a constant."""
    return polynomial_coefficient(derivative_of(family, family.degree), 0, unit)


def derivative_of(family: Family, times: int) -> Family:
    coefficients = [
        tuple((perm(power, times) * number, names) for number, names in coefficient)
        for power, coefficient in enumerate(family.coefficients)
    ]
    return replace(family, coefficients=tuple(coefficients[times:]))


@lru_cache(maxsize=4096)
def _multiplied_out(coefficient: Expr) -> list[tuple[Fraction, tuple[Coupling, ...]]]:
    found = []
    for monomial in sympy.expand(coefficient).as_ordered_terms():
        number, rest = monomial.as_coeff_Mul()
        powers = [factor.as_base_exp() for factor in rest.as_ordered_factors() if factor != 1]
        found.append((_fraction(number), tuple(_coupling(base) for base, power in powers for _ in range(power))))
    return found


def _coupling(symbol: Expr) -> Coupling:
    return Coupling(symbol.base.name, symbol.indices[0].name) if symbol.is_Indexed else Coupling(symbol.name, "")


def _fraction(number: Expr) -> Fraction:
    return Fraction(number.p, number.q)


@lru_cache(maxsize=64)
def _summed_edge(value: Formula) -> ReducedTerm:
    """In Hermite coefficients and the correlation, each number of lines has the same weight and nothing overflows."""
    left, right, *others, line = (factor for factor, _ in value.factors)
    assert isinstance(left, VertexFactor) and isinstance(right, VertexFactor)
    series = value.expr()
    (k,) = series.variables
    h_r, h_s, std_r, std_s, rho, root = sympy.symbols("h_r h_s std_r std_s rho root", positive=True)
    normalised = {
        left.expr(): h_r * root / std_r**k,
        right.expr(): h_s * root / std_s**k,
        line.expr(): rho * std_r * std_s,
        sympy.factorial(k): root**2,
    } | {factor.expr(): sympy.S.One for factor in others}
    weight = sympy.expand(series.function.xreplace(normalised) / (h_r * h_s * rho**k))
    edge = SummedEdge((left.power, right.power), (left.further, right.further))
    return ReducedTerm(_fraction(weight), (edge, *(f for f, power in value.factors[2:-1] for _ in range(power))))
