"""The kernels of vertices with legs of two colours: one contraction for each diagram."""

from collections.abc import Sequence
from functools import cache

from cumulantnet._base.contractions import OUTPUT_LETTERS, Contraction, GateTerm, Operand
from cumulantnet.diagrams.products import Leg, ProductDiagram, gate_terms, noise_diagrams, product_diagrams


@cache
def product_kernel(order: int, input_order: int, passing: bool, noisy: bool) -> tuple[Contraction, ...]:
    """One order of y[n, i, j] = sum_k a[n, i, k] b[n, k, j]. With `noisy`, the entries of b are independent noise."""
    diagrams = (noise_diagrams if noisy else product_diagrams)(order, input_order, passing)
    return tuple(_contraction(diagram, noisy) for diagram in diagrams)


def _contraction(diagram: ProductDiagram, noisy: bool) -> Contraction:
    letters = list(OUTPUT_LETTERS[: diagram.order])
    of_noise = [legs for legs in diagram.coloured if noisy and legs[0][0] == "b"]
    for (_, first), *others in of_noise:
        # A cumulant of independent entries vanishes unless all its legs meet the same entry.
        for _, other in others:
            letters[other] = letters[other]._replace(**{axis: getattr(letters[first], axis) for axis in "nkj"})

    def subscripts(leg: Leg) -> str:
        colour, output = leg
        return letters[output].of(colour)

    operands = [
        Operand("b" * len(legs), subscripts(legs[0]), is_noise=True)
        if legs in of_noise
        else Operand("".join(colour for colour, _ in legs), "".join(map(subscripts, legs)))
        for legs in diagram.coloured
    ]
    results = tuple(own.of("y" if legs == 2 else "z") for own, legs in zip(letters, diagram.legs, strict=True))
    weight = float(diagram.weight / diagram.automorphisms)
    return Contraction(diagram.id, weight, _chained(operands, "".join(results)), results)


def _chained(operands: Sequence[Operand], result: str) -> tuple[Operand, ...]:
    """Largest first, and then always the operand that leaves the fewest indices open."""
    left = sorted(operands, key=lambda operand: -len(set(operand.subscripts)))
    chain = [left.pop(0)]

    def open_after(position: int) -> int:
        met = {letter for operand in (*chain, left[position]) for letter in operand.subscripts}
        later = "".join(operand.subscripts for other, operand in enumerate(left) if other != position)
        return len(met.intersection(later + result))

    while left:
        chain.append(left.pop(min(range(len(left)), key=open_after)))
    return tuple(chain)


@cache
def gate_kernel(marks: tuple[int, ...]) -> tuple[GateTerm, ...]:
    """A cumulant of the outputs a^marks[i] phi(b), for Gaussian a and b."""
    edge, terms = (("b", 0), ("b", 1)), []
    for term in gate_terms(marks):
        lines = tuple(legs for legs in term.coloured if legs != edge)
        derivatives = tuple(sum(legs.count(("b", i)) for legs in lines) for i, count in enumerate(marks) if count)
        terms.append(GateTerm(float(term.weight), lines, derivatives, edge in term.coloured))
    return tuple(terms)
