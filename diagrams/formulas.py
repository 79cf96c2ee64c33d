"""The value of a term, as sympy, as plain text and as LaTeX. `derive` prints it, and kernels are reduced from it."""

import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache

import sympy

from cumulantnet._base.family import Family
from cumulantnet.diagrams.diagram import INDICES, PLAIN, ColouredRules, Diagram, Node, legs_of, symmetry_factor
from cumulantnet.diagrams.symbols import Expr as Expr
from cumulantnet.diagrams.symbols import index, symbol

_GREEK = re.compile(
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|pi|rho|sigma|tau|upsilon|phi|"
    "chi|psi|omega"
)
_SUMMED = "k"  # the number of lines in a summed edge
# Without their colours, the vertices of a product and of its bypass units are those of z^2 and z.
PRODUCT_FAMILY = Family("product", ((), ((Fraction(1), ()),), ((Fraction(1), ()),)))


@dataclass(frozen=True)
class Factor:
    """A cumulant or a vertex value with its indices."""

    name: str
    indices: tuple[str, ...]
    latex: str

    @property
    def text(self) -> str:
        return f"{self.name}[{','.join(self.indices)}]"

    def expr(self) -> Expr:
        return _indexed(self.name, self.indices)


@dataclass(frozen=True)
class VertexFactor(Factor):
    """The vertex of phi^power. At the end of a summed edge its `legs` are None, and it may have `further` ones."""

    legs: int | None
    power: int
    further: int = 0

    @property
    def text(self) -> str:
        return f"{self.name}[{_SUMMED if self.legs is None else self.legs},{self.indices[0]}]"

    def expr(self) -> Expr:
        return symbol(self.name)[
            index(_SUMMED) + self.further if self.legs is None else self.legs, index(self.indices[0])
        ]


@dataclass(frozen=True)
class Formula:
    """coefficient * prod(factor^power); or, for a summed edge, the series of the last factor in powers k."""

    coefficient: Expr
    factors: tuple[tuple[Factor, int], ...]
    is_series: bool = False
    sums: tuple[tuple[str, Expr], ...] = ()  # the indices that are summed over, each with its number of values

    def expr(self) -> Expr:
        powers = [factor.expr() ** power for factor, power in self.factors]
        if self.sums:
            limits = [(index(name), 0, size - 1) for name, size in self.sums]
            return self.coefficient * sympy.Sum(sympy.Mul(*powers), *limits)
        if not self.is_series:
            return sympy.Mul(self.coefficient, *powers)
        lines = index(_SUMMED)
        summand = sympy.Mul(self.coefficient, *powers[:-1], powers[-1] ** lines) / _edge_symmetry()
        return sympy.Sum(summand, (lines, 1, sympy.oo))

    def text(self) -> str:
        """With its sign in front, such as "+ 2*alpha*mu[r]*Sigma[r,s]"."""
        powers = [factor.text + (f"**{power}" if power > 1 else "") for factor, power in self.factors]
        if self.is_series:
            return f"+ Sum({'*'.join(powers)}**k/{_edge_symmetry()}, (k, 1, oo))"
        sign, words, _ = _printed(self.coefficient)
        return f"{sign} {'*'.join([*words, *powers]) or 1}"

    def pieces(self) -> list[str]:
        """The LaTeX of the sign, then of each factor."""
        powers = [_raised(factor, power) for factor, power in self.factors]
        if self.is_series:
            return [
                "+",
                r"{\sum}_{k \geq 1}",
                sympy.latex(1 / _edge_symmetry()),
                *powers[:-1],
                _raised(self.factors[-1][0], "k"),
            ]
        sign, _, pieces = _printed(self.coefficient)
        return [sign, *([*pieces, *powers] or ["1"])]

    def latex(self) -> str:
        sign, *pieces = self.pieces()
        return f"{sign} " + r"\,".join(pieces)


def formula(term: Diagram, family: Family, powers: tuple[int, ...] | None = None, *, per_unit: bool = False) -> Formula:
    """The value of a term of one layer. Output i may carry the power `powers[i]` of phi.

    With `per_unit`, a coupling has the index of its output.
    """
    rules, is_series, is_coloured = term.rules, term.has_summed_edge, isinstance(term.rules, ColouredRules)
    factors: list[Factor] = []
    if rules.absorbed:
        for unit, legs, power in zip(INDICES, term.vertices, powers or (1,) * term.order, strict=False):
            if not (is_coloured and legs == PLAIN):  # a bypass unit has no vertex
                derivatives = len(legs) - sum(map(legs.count, rules.monomial))
                factors.append(_vertex(derivatives, unit, power, is_series))
    if is_coloured:
        by_place = sorted(term.nodes, key=lambda node: (node == rules.summed_edge, len(legs_of(node)), legs_of(node)))
        factors += map(_coloured, by_place)
    else:
        factors += map(cumulant, term.factors)
    coefficient = sympy.Rational(term.weight) if rules.absorbed else bare_coefficient(term, family, per_unit=per_unit)
    return Formula(coefficient, tuple(Counter(factors).items()), is_series)


def bare_coefficient(term: Diagram, family: Family, *, per_unit: bool = False) -> Expr:
    """The weight times the coefficient c_k of each vertex."""
    vertices = [(legs, INDICES[i] if per_unit else "") for i, legs in enumerate(term.legs)]
    return _coefficient(term.weight, tuple(sorted(vertices)), family)


@cache
def cumulant(indices: str) -> Factor:
    name, latex = cumulant_names(len(indices))
    return Factor(name, tuple(indices), f"{latex}_{{{indices}}}")


def cumulant_names(order: int) -> tuple[str, str]:
    """The symbol of an order, in text and in LaTeX."""
    return {1: ("mu", r"\mu"), 2: ("Sigma", r"\Sigma")}.get(order, (f"G{order}", f"G^{{({order})}}"))


def vertex_latex(legs: int | str, power: int = 1) -> str:
    return f"v_{{{legs}}}" + (f"^{{[{power}]}}" if power > 1 else "")


def coupling_latex(name: str) -> str:
    stem, number = re.findall(r"^(.*?)_?(\d*)$", name)[0]
    if _GREEK.fullmatch(stem):
        stem = "\\" + stem
    elif len(stem) > 1:
        stem = r"\mathrm{" + stem.replace("_", r"\_") + "}"
    return f"{stem}_{{{number}}}" if number else stem


def coefficient_latex(coefficient: Expr, **settings: bool) -> str:
    names = {each: coupling_latex(each.name) for each in coefficient.free_symbols}
    return str(sympy.latex(coefficient, symbol_names=names, **settings))


def polynomial_coefficient(family: Family, power: int, unit: str = "") -> Expr:
    """c_k, in the family's couplings, or in those of one unit."""

    def coupling(name: str) -> Expr:
        return _indexed(name, (unit,)) if unit else sympy.Symbol(name)

    monomials = family.coefficients[power]
    return sympy.Add(*(sympy.Mul(sympy.Rational(factor), *map(coupling, names)) for factor, names in monomials))


def polynomial_text(family: Family) -> str:
    return str(sympy.Add(*(polynomial_coefficient(family, k) * sympy.Symbol("z") ** k for k in family.powers)))


def polynomial_latex(family: Family) -> str:
    """Each term between dollar signs of its own, so that a line may break between them."""
    terms: list[str] = []
    for k in family.powers:
        sign, _, pieces = _printed(polynomial_coefficient(family, k))
        power = [] if k == 0 else ["z"] if k == 1 else [f"z^{{{k}}}"]
        term = r"\,".join([*pieces, *power]) or "1"
        terms += [sign, term] if terms else [sign.strip("+") + term]
    return " ".join(f"${term}$" for term in terms or ["0"])


def _edge_symmetry() -> Expr:
    """That of any diagram, for k covariances between two units."""
    return symmetry_factor({(PLAIN, PLAIN): index(_SUMMED)}, sympy.factorial)


@cache
def _vertex(legs: int, unit: str, power: int, is_summed: bool) -> VertexFactor:
    name, latex = (
        "v" + (f"_{power}" if power > 1 else ""),
        f"{vertex_latex(_SUMMED if is_summed else legs, power)}({unit})",
    )
    return VertexFactor(name, (unit,), latex, *((None, power, legs - 1) if is_summed else (legs, power)))


def _coloured(node: Node) -> Factor:
    """The index a_r is the first factor of output r, and b_r the second."""
    indices = tuple(f"{colour}_{INDICES[output]}" for colour, output in legs_of(node))
    name, latex = cumulant_names(len(indices))
    return Factor(name, indices, f"{latex}_{{{' '.join(indices)}}}")


def _raised(factor: Factor, power: int | str) -> str:
    if power == 1:
        return factor.latex
    if "^" in factor.latex and not factor.latex.startswith("("):
        return f"({factor.latex})^{{{power}}}"
    return f"{factor.latex}^{{{power}}}"


@cache
def _indexed(name: str, indices: tuple[str, ...]) -> Expr:
    return symbol(name)[tuple(map(index, indices))]


@lru_cache(maxsize=4096)
def _coefficient(weight: Fraction, vertices: tuple[tuple[int, str], ...], family: Family) -> Expr:
    return sympy.Mul(sympy.Rational(weight), *(polynomial_coefficient(family, *vertex) for vertex in vertices))


@lru_cache(maxsize=4096)
def _printed(coefficient: Expr) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """The sign, and the factors that are not 1, as text and as LaTeX."""
    number, couplings = coefficient.as_content_primitive()
    sign = "+"
    if couplings.could_extract_minus_sign():
        sign, couplings = "-", -couplings
    words, pieces = ([str(number)], [sympy.latex(number)]) if number != 1 else ([], [])
    if couplings != 1:
        latex = coefficient_latex(couplings)
        words.append(f"({couplings})" if couplings.is_Add else str(couplings))
        pieces.append(f"({latex})" if couplings.is_Add else latex)
    return sign, tuple(words), tuple(pieces)
