"""The IR of a layer's recursion for averages over weights.

The diagrams are those of the kernel alone. Here each index is split by colour, and each cumulant by its power of
1/width. Only what the wanted cumulants read is computed.
"""

import itertools
import string
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

import sympy

from cumulantnet._base.spec import EnsembleSpec
from cumulantnet._support.interface import COLOURS, Colours, Part, is_even, passes_tangents
from cumulantnet.codegen.ir import GROUPS, Access, Array, Axis, Einsum, EnsembleIR, Summand
from cumulantnet.codegen.passes import stage
from cumulantnet.diagrams.diagram import INDICES, Diagram
from cumulantnet.diagrams.ensembles import cumulant_legs, ensemble_diagrams, outer_lines, power_of
from cumulantnet.diagrams.formulas import Expr, cumulant_names
from cumulantnet.diagrams.symbols import layer_width

_SUMMED = [letter for letter in string.ascii_letters if letter not in f"g{INDICES}"]
# A cumulant in a term: its power of 1/width, and the colour and the vertex of each leg.
_Node = tuple[int, tuple[tuple[str, int], ...]]


def ensemble_ir(spec: EnsembleSpec) -> EnsembleIR:
    parts = [Part(block, power) for block in spec.wanted for power in range(max(len(block) - 1, 1), spec.order + 1)]
    vertices: dict[tuple[Colours, Colours], Array] = {}
    instructions = []
    for part in parts:  # the list grows by what its parts read
        terms, read = [], [Part(block, part.power) for block in _with_kernel(part.colours)]
        for diagram, outer, nodes, weight in _terms(part):
            letters = iter(_SUMMED)
            legs = [[(colour, vertex, next(letters)) for colour, vertex in node] for _, node in nodes]
            factors = []
            for vertex, outputs in enumerate(outer_lines(diagram)):
                ends = _in_order((outer[i], INDICES[i]) for i in outputs)
                own = _in_order((colour, letter) for node in legs for colour, at, letter in node if at == vertex)
                name = "_".join(["F", *ends[0], *["by"] * bool(own[0]), *own[0]])
                factors.append(_entry(name, ends[0] + own[0], ends[1] + own[1]))
                vertices[ends[0], own[0]] = factors[-1].array
            for (power, _), node in zip(nodes, legs, strict=True):
                colours, indices = _in_order((colour, letter) for colour, _, letter in node)
                read.append(Part(colours, power))
                factors.append(_part("k", read[-1], indices))
            # The outputs are renamed, so that the result has its colours in order.
            renamed = _in_order(zip(outer, INDICES, strict=False))[1], INDICES[: len(outer)]
            terms.append(Summand(weight, tuple(factor.relabelled(*renamed) for factor in factors), diagram.id))
        instructions.append(Einsum(_part("next", part, INDICES), tuple(terms)))
        parts += [each for each in dict.fromkeys(read) if each not in parts]
    inputs = [*vertices.values(), *(_part("k", part, INDICES).array for part in parts)]
    summary = "The next layer's cumulants, before they are symmetrised. k2_zz_zz is the 1/width^2 part of Cov(K, K)."
    results = [instruction.target.array for instruction in instructions]
    return EnsembleIR(stage("recursion", summary, inputs, results, instructions, adjoint=[]), (*vertices,), (*parts,))


def kernel_recursion(m: int) -> Expr:
    """What the first-order kernel computes for one input, in the symbols of `derive_ensemble`."""
    ir = ensemble_ir(EnsembleSpec(1, (("zz",) * m,)))
    vertices = (sympy.Symbol(f"F{len(a)}_{len(b)}") / layer_width("") ** (len(a) - 1) for a, b in ir.vertices)
    cumulants = (sympy.Symbol(cumulant_names(len(part.colours))[0]) for part in ir.parts)
    symbols = dict(zip(ir.stage.inputs, [*vertices, *cumulants], strict=True))
    (terms,) = (
        each.terms for each in ir.stage.instructions if isinstance(each, Einsum) and len(each.target.letters) == m + 1
    )
    corrections = (sympy.Mul(sympy.Rational(term.weight), *(symbols[f.array] for f in term.factors)) for term in terms)
    return sympy.Add(*corrections, sympy.Symbol("F1_0") * int(m == 1))


def _with_kernel(colours: Colours) -> Iterator[Colours]:
    """A tangent gains the kernel in each layer."""
    for colour in sorted({"tt", "ss"}.intersection(colours)):
        yield tuple(sorted(("zz" if each == colour else each for each in colours), key=COLOURS.index))


def _terms(part: Part) -> Iterator[tuple[Diagram, Colours, tuple[_Node, ...], Fraction]]:
    """One labelling of each diagram serves, for each way to colour its outputs."""
    ways = sorted(set(itertools.permutations(part.colours)))
    for diagram, outer in itertools.product(ensemble_diagrams(len(part.colours), part.power), ways):
        cumulants, found = cumulant_legs(diagram), Counter[tuple[_Node, ...]]()
        spare = itertools.combinations_with_replacement(range(len(cumulants)), part.power - power_of(diagram))
        for raised, legs in itertools.product(spare, _colourings(diagram, outer)):
            powers = (max(len(node) - 1, 1) + raised.count(e) for e, node in enumerate(cumulants))
            found[tuple(sorted(zip(powers, legs, strict=True)))] += 1
        for nodes, count in found.items():
            yield diagram, outer, nodes, diagram.weight * diagram.multiplicity * count / len(ways)


def _colourings(diagram: Diagram, outer: Colours) -> Iterator[list[tuple[tuple[str, int], ...]]]:
    """The legs of each cumulant, in each colouring that does not vanish."""
    cumulants = cumulant_legs(diagram)
    blocks = ([outer[i] for i in outputs] for outputs in outer_lines(diagram))
    for chosen in itertools.product(*map(_leg_colours, blocks, diagram.legs)):
        colours = list(map(iter, chosen))
        nodes = [tuple(sorted((next(colours[vertex]), vertex) for vertex in legs)) for legs in cumulants]
        if all(is_even([colour for colour, _ in node]) for node in nodes):
            yield nodes


def _leg_colours(outer: list[str], count: int) -> list[Colours]:
    degree = 2 * len(outer) - "".join(outer).count("z")
    return [
        tuple(dict(zip(places, colours, strict=True)).get(leg, "zz") for leg in range(count))
        for coloured in range(degree + 1)
        for colours in itertools.product(COLOURS[1:], repeat=coloured)
        if passes_tangents(outer, colours)
        for places in itertools.combinations(range(count), coloured)
    ]


def _in_order(legs: Iterator[tuple[str, str]]) -> tuple[Colours, str]:
    ordered = sorted(legs, key=lambda leg: COLOURS.index(leg[0]))
    return tuple(colour for colour, _ in ordered), "".join(letter for _, letter in ordered)


def _entry(name: str, colours: Colours, indices: str) -> Access:
    return Array(name, (GROUPS, *map(Axis, colours))).at(" ".join("g" + indices[: len(colours)]))


def _part(stem: str, part: Part, indices: str) -> Access:
    return _entry("_".join([f"{stem}{part.power}", *part.colours]), part.colours, indices)
