"""Published equations, typed as published, against what `derive` or a kernel makes of the diagrams."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import sympy

from cumulantnet.diagrams.diagram import INDICES
from cumulantnet.diagrams.ensembles import derive_ensemble
from cumulantnet.diagrams.expansion import derive
from cumulantnet.diagrams.formulas import Expr, cumulant
from cumulantnet.diagrams.symbols import layer_width

_ALPHA = sympy.Symbol("alpha")
# The quadratic's cumulant, multiplied out, from its order, the input's order and the highest power of alpha.
Derivation = Callable[[int, int | None, int | None], Expr]


@dataclass(frozen=True)
class Check:
    equation: str
    subject: str
    derived: Expr
    published: Expr

    @property
    def difference(self) -> Expr:
        return sympy.expand(self.derived - self.published)

    @property
    def term_count(self) -> int:
        return len(sympy.Add.make_args(self.derived))


def _g(*indices: str) -> Expr:
    """A cumulant of z. It is symmetric, so its indices are sorted."""
    return cumulant("".join(sorted("".join(indices)))).expr()


def _chain(indices: Sequence[str]) -> Expr:
    return sympy.Mul(*itertools.starmap(_g, itertools.pairwise(indices)))


def _ring(r: Sequence[str]) -> Expr:
    return (2 * _ALPHA) ** len(r) / (2 * len(r)) * _chain([*r, r[0]])


def _chain_with_one_mean(r: Sequence[str]) -> Expr:
    return (2 * _ALPHA) ** (len(r) - 1) * _g(r[0]) * _chain(r)


def _open_chain(r: Sequence[str]) -> Expr:
    return (2 * _ALPHA) ** (len(r) - 2) / 2 * _chain(r) * int(len(r) != 1)


def _chain_with_two_means(r: Sequence[str]) -> Expr:
    return (2 * _ALPHA) ** len(r) / 2 * _g(r[0]) * _chain(r) * _g(r[-1])


# Eq. 141: each family, and its numbers of external lines and of means.
_FAMILIES = {
    "a": ("rings", _ring, (0, 0)),
    "b": ("chains with one mean", _chain_with_one_mean, (1, 1)),
    "c": ("open chains", _open_chain, (2, 0)),
    "d": ("chains with two means", _chain_with_two_means, (0, 2)),
}


def _over_permutations(summand: Callable[[Sequence[str]], Expr], order: int) -> Expr:
    return sympy.Add(*map(summand, itertools.permutations(INDICES[:order])))


def _ends(term: Expr, order: int) -> tuple[int, int]:
    powers = term.as_powers_dict()
    return order - powers[_ALPHA], sum(powers[_g(index)] for index in INDICES[:order])


def _by_derive(order: int, input_order: int | None, alpha_order: int | None) -> Expr:
    return derive(order, input_order=input_order, alpha_order=alpha_order).expr


def checks(derived: Derivation = _by_derive) -> Iterator[Check]:
    a, g = _ALPHA, _g
    gaussian = {order: derived(order, 2, None) for order in range(1, 6)}
    for order in gaussian:
        eq_20 = sum(_over_permutations(family, order) for _, family, _ in _FAMILIES.values())
        yield Check("Eq. 20", f"order {order}, Gaussian input", gaussian[order], eq_20)

    eq_21 = g("r") + a * g("r") ** 2 + a * g("rr")
    yield Check("Eq. 21", "mean, any input", derived(1, None, None), eq_21)

    eq_22 = g("rs") + 2 * a * (g("r") * g("rs") + g("s") * g("sr"))
    eq_22 += 2 * a**2 * g("rs") * g("sr") + 4 * a**2 * g("r") * g("rs") * g("s")
    yield Check("Eq. 22", "covariance, Gaussian input", gaussian[2], eq_22)

    eq_92 = a * (g("rss") + g("srr")) + 2 * a**2 * (g("r") * g("rss") + g("s") * g("srr")) + a**2 * g("rrss")
    yield Check("Eq. 92", "covariance, from higher cumulants", derived(2, None, None) - gaussian[2], eq_92)

    # The thesis prints alpha in front of the products of covariances; for z ~ N(0, 1) they must give 6 alpha.
    third = g("rst") + 2 * a * (g("rs") * g("st") + g("sr") * g("rt") + g("rt") * g("ts"))
    third += 2 * a * g("rst") * (g("r") + g("s") + g("t"))
    eq_97 = {"mean": eq_21, "covariance": eq_22 + a * (g("rss") + g("srr")), "third order, corrected": third}
    for order, (subject, published) in enumerate(eq_97.items(), 1):
        yield Check("Eq. 97", subject, derived(order, 3, 1), published)

    orders = range(2, 6)  # terms of different orders cannot cancel, so one sum compares them all
    for letter, (subject, family, ends) in _FAMILIES.items():
        terms = [term for n in orders for term in sympy.Add.make_args(gaussian[n]) if _ends(term, n) == ends]
        published = sum(_over_permutations(family, order) for order in orders)
        yield Check(f"Eq. 141{letter}", f"{subject}, orders 2 to 5", sympy.Add(*terms), published)


def _by_derive_ensemble(m: int) -> Expr:
    """For one input, where each sum has one term: through first order, in symbols without indices."""
    terms = derive_ensemble(m, 1).expr.replace(sympy.Sum, lambda summand, *limits: summand)
    return terms.xreplace({entry: sympy.Symbol(entry.base.name) for entry in terms.atoms(sympy.Indexed)})


def ensemble_checks(derived: Callable[[int], Expr] = _by_derive_ensemble) -> Iterator[Check]:
    """Roberts, Yaida and Hanin's recursions for one input, with any cubic as the activation."""
    z, kernel, gain, bias, vertex, shift, before = sympy.symbols("z K C_W C_b V G1 n_before")
    width, sigma = layer_width(""), sympy.Poly(sympy.symbols("c:4"), z).as_expr()

    def mean(polynomial: Expr) -> Expr:
        terms = sympy.Poly(polynomial, z).terms()
        return sympy.Add(*(c * sympy.factorial2(n - 1) * kernel ** (n // 2) for (n,), c in terms if n % 2 == 0))

    parallel = gain / (2 * kernel**2) * mean(sigma**2 * (z**2 - kernel))
    bend = gain * mean(sigma**2 * ((z**2 / kernel) ** 2 - 6 * z**2 / kernel + 3))
    first, second = bias + gain * mean(sigma**2), gain**2 * (mean(sigma**4) - mean(sigma**2) ** 2)
    published = {
        "kernel": first + (parallel * shift + bend * vertex / (8 * kernel**2)) / before,
        "four-point vertex": (second + width / before * parallel**2 * vertex) / width,
    }
    values = {f"F1_{legs}": first.diff(kernel, legs) for legs in range(3)}
    values |= {"F2_0": second, "mu": shift / before, "Sigma": vertex / before}
    for m, (subject, expected) in enumerate(published.items(), 1):
        found = derived(m).xreplace({sympy.Symbol(name): value for name, value in values.items()})
        yield Check("Roberts et al.", f"{subject}, first order in 1/width", found, expected)
