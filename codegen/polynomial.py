"""The plan of a polynomial activation. Its diagrams are exact, also where indices coincide."""

import itertools
import re
from collections.abc import Iterator
from fractions import Fraction
from math import perm, prod

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.spec import KernelSpec
from cumulantnet.codegen.activation import Definitions, entry, output_name
from cumulantnet.codegen.affine import slice_array, slice_stages
from cumulantnet.codegen.passes import needed, stage
from cumulantnet.codegen.plan import UNITS, Array, Plan, Product, product
from cumulantnet.diagrams.diagram import INDICES, Term
from cumulantnet.diagrams.enumeration import integer_partitions
from cumulantnet.diagrams.selection import polynomial_diagrams

_MAX_TERMS = 20_000
# Names that cannot clash with anything else in generated code. Other couplings get a prefix.
_PLAIN_NAME = re.compile(r"alpha|beta|gamma|delta|epsilon|kappa|c\d+")


def coupling_name(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else f"coupling_{name}_"


def _expand(choices: list[list[Product]], weight: Fraction, note: str = "") -> Iterator[Product]:
    """Multiply out a product of sums."""
    for chosen in itertools.product(*choices):
        factors = tuple(factor for part in chosen for factor in part.factors)
        yield Product(weight * prod(part.weight for part in chosen), factors, note)


class _Polynomial(Definitions):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__()
        assert spec.family is not None
        self.spec, self.family = spec, spec.family
        axes = (UNITS,) if spec.per_unit else ()
        self.couplings = {name: Array(coupling_name(name), axes, True) for name in self.family.couplings}
        self._vertices: dict[int, Array] = {}

    def coefficient(self, power: int, index: str) -> list[Product]:
        where = index if self.spec.per_unit else ""
        monomials = self.family.coefficients[power]
        return [product(*(self.couplings[name].at(where) for name in names), weight=w) for w, names in monomials]

    def vertex(self, legs: int, index: str) -> list[Product]:
        """v_k = E[phi^(k)(z)]: each bare vertex with k free legs, and its other legs closed on its own unit."""
        if legs == self.family.degree:
            return list(_expand([self.coefficient(legs, index)], Fraction(perm(legs))))
        if legs not in self._vertices:
            terms: list[Product] = []
            for power in (power for power in self.family.powers if power >= legs):
                for sizes in integer_partitions(power - legs, self.spec.input_order):
                    closed = Term(1, tuple((size,) for size in sizes))
                    factors = [self.coefficient(power, "r"), [product(*map(self.cumulant, closed.cumulants))]]
                    terms += _expand(factors, Fraction(perm(power), closed.symmetry))
            self._vertices[legs] = self.define(f"v{legs}", 1, terms)
        return [product(entry(self._vertices[legs], index))]

    def output(self, order: int) -> Array:
        diagrams = polynomial_diagrams(self.spec, order)
        count = sum(diagram.multiplicity for diagram in diagrams)
        if count > _MAX_TERMS:
            raise CumulantNetError(
                f"order {order} from input order {self.spec.input_order} has {count:,} terms, and a kernel can "
                f"hold {_MAX_TERMS:,}; lower the order, the input order or the power of alpha"
            )
        terms: list[Product] = []
        for diagram in diagrams:
            vertex = self.coefficient if diagram.form == "bare" else self.vertex
            for term in diagram.terms():
                vertices = [vertex(legs, index) for legs, index in zip(term.legs, INDICES, strict=False)]
                lines = [product(*map(self.cumulant, term.cumulants))]
                terms += _expand([*vertices, lines], term.weight, diagram.id)
        return self.define(output_name(order), order, terms)


def _pooled_orders(spec: KernelSpec) -> tuple[int, ...]:
    """Orders that reach the loss only alone, through vertices that are the same in every group."""
    assert spec.family is not None
    degree = spec.family.degree
    is_top = spec.order == 2 and degree > 1 and spec.input_order >= 2 * degree
    # A cumulant that takes all the legs of both outputs leaves none for any other.
    return (2 * degree,) if is_top else ()


def polynomial_plan(spec: KernelSpec) -> Plan:
    builder = _Polynomial(spec)
    outputs = [builder.output(order) for order in range(1, spec.order + 1)]
    steps = needed(builder.steps, outputs)
    slices, copies = builder.demand(steps, always=[(1,)])
    inputs = [*map(slice_array, slices), *builder.couplings.values()]
    summary = "The cumulants of phi(z), one statement a term. Each comment names the term's diagram."
    activate = stage("activate", summary, inputs, outputs, copies + steps)
    stages = (activate, *(made for repeats in slices for made in slice_stages(repeats)))
    return Plan(spec, stages, tuple(slices), pooled=_pooled_orders(spec))
