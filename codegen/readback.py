"""Reads a kernel's statements back into sympy, so that the self-check sees what the printers see."""

from collections.abc import Mapping
from functools import cache

import sympy

from cumulantnet._base.family import QUADRATIC
from cumulantnet._base.spec import KernelSpec
from cumulantnet.codegen.listing import Access, Array, Gather, Listing, Loop, Summand, writes
from cumulantnet.codegen.polynomial import polynomial_listing
from cumulantnet.diagrams.diagram import INDICES
from cumulantnet.diagrams.formulas import Expr, cumulant


def kernel_cumulant(order: int, input_order: int | None = None, alpha_order: int | None = None) -> Expr:
    """What the quadratic's kernel computes as its highest cumulant."""
    return read_back(polynomial_listing(KernelSpec(QUADRATIC, input_order or 2 * order, order, alpha_order)), order)


def read_back(listing: Listing, order: int) -> Expr:
    """One output of a polynomial's `activate`, multiplied out in the cumulants of z and the couplings."""
    activate = listing.stages[0]
    slices = dict(zip(activate.inputs, listing.slices, strict=False))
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
