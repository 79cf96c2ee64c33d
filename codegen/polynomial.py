"""The IR of a polynomial activation, whose diagrams are exact also where indices coincide.

The self-check reads it back into sympy, and so sees what the printers see.
"""

import re
from collections.abc import Mapping
from functools import cache

import sympy

from cumulantnet._base.family import QUADRATIC
from cumulantnet._base.spec import Couplings, KernelSpec
from cumulantnet.codegen.activation import Definitions, entry, output_name, require_few_terms
from cumulantnet.codegen.ir import UNITS, Access, Array, Gather, KernelIR, Loop, Summand, writes
from cumulantnet.diagrams.diagram import INDICES
from cumulantnet.diagrams.formulas import Expr, VertexFactor, cumulant
from cumulantnet.diagrams.reduction import Atom, Coupling, dressed_vertex, summands
from cumulantnet.diagrams.selection import polynomial_diagrams

# Names that cannot clash with anything else in generated code. Other couplings get a prefix.
_PLAIN_NAME = re.compile(r"alpha|beta|gamma|delta|epsilon|kappa|c\d+")


def coupling_name(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else f"coupling_{name}_"


class _Polynomial(Definitions):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__()
        assert spec.family is not None
        self.spec, self.family = spec, spec.family
        self.per_unit = spec.couplings is Couplings.PER_UNIT
        axes = (UNITS,) if self.per_unit else ()
        self.couplings = {name: Array(coupling_name(name), axes, True) for name in self.family.couplings}
        self._vertices: dict[int, Array] = {}

    def locate(self, atom: Atom) -> Access:
        if isinstance(atom, Coupling):
            return self.couplings[atom.name].at(atom.unit)
        assert isinstance(atom, VertexFactor) and atom.legs is not None
        if atom.legs not in self._vertices:
            value = dressed_vertex(self.family, atom.legs, self.spec.input_order, per_unit=self.per_unit)
            self._vertices[atom.legs] = self.define(f"v{atom.legs}", 1, self.lower(value))
        return entry(self._vertices[atom.legs], atom.indices[-1])

    def output(self, order: int) -> Array:
        diagrams = polynomial_diagrams(self.spec, order)
        require_few_terms(diagrams, self.spec, order)
        terms: list[Summand] = []
        for diagram in diagrams:
            name = diagram.id
            for term in diagram.terms():
                terms += self.lower(summands(term, self.family, per_unit=self.per_unit), name)
        return self.define(output_name(order), order, terms)


def _pooled_orders(spec: KernelSpec) -> tuple[int, ...]:
    """Orders that reach the loss only alone, through vertices that are the same in every group."""
    assert spec.family is not None
    degree = spec.family.degree
    is_top = spec.order == 2 and degree > 1 and spec.input_order >= 2 * degree
    # A cumulant that takes all the legs of both outputs leaves none for any other.
    return (2 * degree,) if is_top else ()


def polynomial_ir(spec: KernelSpec) -> KernelIR:
    builder = _Polynomial(spec)
    outputs = [builder.output(order) for order in range(1, spec.order + 1)]
    summary = "The cumulants of phi(z), one statement a term. Each comment names the term's diagram."
    activate, slices = builder.activate(summary, [(1,)], builder.couplings.values(), outputs)
    return KernelIR(spec, (activate,), slices, pooled=_pooled_orders(spec))


def kernel_cumulant(order: int, input_order: int | None = None, alpha_order: int | None = None) -> Expr:
    """What the quadratic's kernel computes as its highest cumulant."""
    return read_back(polynomial_ir(KernelSpec(QUADRATIC, input_order or 2 * order, order, alpha_order)), order)


def read_back(ir: KernelIR, order: int) -> Expr:
    """One output of a polynomial's `activate`, multiplied out in the cumulants of z and the couplings."""
    activate = ir.stages[0]
    slices = dict(zip(activate.inputs, ir.slices, strict=False))
    writer = {array: instruction for instruction in activate.instructions for array in writes(instruction)}

    @cache
    def value(array: Array, units: str) -> Expr:
        if array in slices:
            indices = "".join(unit * count for unit, count in zip(units, slices[array], strict=True))
            return cumulant("".join(sorted(indices))).expr()
        match writer.get(array):
            case None:
                return sympy.Symbol(array.name + units)
            case Gather(source=source, layouts=(here, there)):
                unit = dict(zip(here.replace(" ", ""), units, strict=True))
                return value(source, "".join(unit[letter] for letter in there.replace(" ", "")))
            case Loop(assigns=assigns):
                (assign,) = (each for each in assigns if each.target.array == array)
                unit = dict(zip(_letters(assign.target), units, strict=True))
                return sympy.Add(*(product(term, unit) for term in assign.terms))
            case instruction:
                raise NotImplementedError(instruction)

    def product(term: Summand, unit: Mapping[str, str]) -> Expr:
        factors = (value(each.array, "".join(unit[letter] for letter in _letters(each))) for each in term.factors)
        return sympy.Mul(sympy.Rational(term.weight), *factors)

    return sympy.expand(value(activate.outputs[order - 1], INDICES[:order]))


def _letters(access: Access) -> str:
    return access.letters.removeprefix("g")
