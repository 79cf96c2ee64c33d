"""The IR of vertices with legs of two colours: products a b, and gates a phi(b)."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction

from cumulantnet._base.family import GENERAL
from cumulantnet._base.spec import GateSpec, ProductSpec
from cumulantnet._support.interface import KernelInput
from cumulantnet.codegen.ir import GROUPS, UNITS, Access, Array, Axis, Einsum, ProductIR, Summand, assign
from cumulantnet.codegen.passes import stage
from cumulantnet.diagrams.diagram import INDICES, PLAIN, Diagram
from cumulantnet.diagrams.enumeration import gate_terms, product_diagrams
from cumulantnet.diagrams.formulas import PRODUCT_FAMILY, Factor, VertexFactor, cumulant_names
from cumulantnet.diagrams.reduction import Atom, SummedEdge, summands
from cumulantnet.diagrams.selection import noise_diagrams

_BATCH, _ROWS, _DEPTH, _COLUMNS, _BYPASS = _AXES = tuple(map(Axis, ("batch", "rows", "depth", "columns", "bypass")))
# In y[n, i, j] = sum_k a[n, i, k] b[n, k, j], each colour has three axes. A bypass unit has one.
_AXES_OF = {
    "a": (_BATCH, _ROWS, _DEPTH),
    "b": (_BATCH, _DEPTH, _COLUMNS),
    "y": (_BATCH, _ROWS, _COLUMNS),
    PLAIN: (_BYPASS,),
}
_LETTERS = ("abcde", "hijkl", "mnopq", "ABCDE", "HIJKL", "MNOPQ")  # for the axes of each output


def _legs(factor: Factor) -> tuple[str, list[int]]:
    """The colour and the output of each index, such as a_r."""
    return "".join(name[0] for name in factor.indices), [INDICES.index(name[-1]) for name in factor.indices]


def _cumulant_name(colours: str) -> str:
    return f"{cumulant_names(len(colours))[0]}_{colours}"


def product_ir(spec: ProductSpec) -> ProductIR:
    """One contraction for each diagram. Its other terms are left to the sum over all orders of the outputs."""
    blocks: dict[Array, KernelInput] = {}
    sums: defaultdict[tuple[str, ...], list[Summand]] = defaultdict(list)
    for diagram in _diagrams(spec):
        (summand,) = summands(diagram, PRODUCT_FAMILY)
        factors = [_legs(atom) for atom in summand.atoms if isinstance(atom, Factor)]
        letters = [dict(zip(_AXES, word, strict=True)) for word in _LETTERS[: diagram.order]]
        entries = []
        for colours, (first, *others) in factors:
            for other in others if spec.noise and colours[0] == "b" else ():
                # A cumulant of independent entries vanishes unless all its legs meet the same entry.
                letters[other] |= {axis: letters[first][axis] for axis in _AXES_OF["b"]}
        for colours, outputs in factors:
            is_noise = bool(spec.noise) and colours[0] == "b"
            legs = list(zip(colours, outputs, strict=True))[: 1 if is_noise else None]
            axes = [("g", GROUPS)] * (not is_noise) + [
                (letters[i][a], a) for colour, i in legs for a in _AXES_OF[colour]
            ]
            array = Array(_cumulant_name(colours), tuple(axis for _, axis in axes))
            blocks[array] = KernelInput("noise" if is_noise else "cumulant", colours)
            entries.append(array.at(" ".join(letter for letter, _ in axes)))
        colours = "".join(PLAIN if legs == 1 else "y" for legs in diagram.legs)
        result = tuple("".join(own[a] for a in _AXES_OF[colour]) for own, colour in zip(letters, colours, strict=True))
        share = Fraction(diagram.multiplicity, math.factorial(diagram.order))
        sums[result].append(Summand(summand.weight * share, tuple(entries), diagram.id))
    instructions = [Einsum(_result(words), tuple(terms)) for words, terms in sums.items()]
    summary = "Parts of the cumulants of a b. Each name lists the subscripts of its outputs."
    results = [instruction.target.array for instruction in instructions]
    whole = stage("product", summary, [*blocks], results, instructions, adjoint=[])
    return ProductIR(whole, tuple(blocks.values()), tuple(sums), sum(map(len, sums.values())))


def _diagrams(spec: ProductSpec) -> Iterator[Diagram]:
    for order in range(1, spec.order + 1):
        held = min(spec.input_order, 2 * order)
        if not spec.noise:
            yield from product_diagrams(order, held, spec.bypass)
        else:
            yield from noise_diagrams(order, held, spec.noise, spec.bypass)


def _result(words: Sequence[str]) -> Access:
    """A letter that stands in two words marks a diagonal, and has one axis."""
    axes = {"g": GROUPS}
    for word in words:
        axes.update(zip(word, _AXES_OF["y" if word[1:] else PLAIN], strict=True))
    return Array("y_" + "_".join(words), tuple(axes.values())).at(" ".join(axes))


def gate_ir(spec: GateSpec) -> ProductIR:
    """Entry by entry, from the vertices of phi and its summed edges."""
    axes = [UNITS if power else _BYPASS for power in spec.powers]
    blocks: dict[Array, KernelInput] = {}

    def entry(atom: Atom) -> Access:
        if isinstance(atom, SummedEdge):
            digits = "".join(map(str, atom.derivatives))
            name, block, outputs = f"edge{digits}", KernelInput("edge", digits), [0, 1]
        elif isinstance(atom, VertexFactor):
            name, block, outputs = (
                f"v{atom.legs}",
                KernelInput("vertex", str(atom.legs)),
                [INDICES.index(atom.indices[0])],
            )
        else:
            assert isinstance(atom, Factor)
            colours, outputs = _legs(atom)
            name, block = _cumulant_name(colours), KernelInput("cumulant", colours)
            if outputs[1:] == outputs[:1]:
                name, block, outputs = f"diagonal_{colours}", KernelInput("diagonal", colours), outputs[:1]
        array = Array(name, (GROUPS, *(axes[i] for i in outputs)))
        blocks[array] = block
        return array.at(" ".join(["g", *(INDICES[i] for i in outputs)]))

    terms = [
        Summand(summand.weight, tuple(map(entry, summand.atoms)), term.id)
        for term in gate_terms(spec.powers)
        for summand in summands(term, GENERAL)
    ]
    nest = (("g", GROUPS), *zip(INDICES, axes, strict=False))
    y = Array("y", (GROUPS, *axes))
    loop = assign(nest, y.at(" ".join(letter for letter, _ in nest)), *terms)
    whole = stage("gate", "The cumulant, one statement a term.", [*blocks], [y], [loop], adjoint=[])
    return ProductIR(whole, tuple(blocks.values()), (), len(terms))
