"""Prints `KERNEL`, by which the runtime finds a module's stages, with their costs as polynomials in the sizes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cumulantnet.codegen.affine import Repeats, is_full, slice_stages
from cumulantnet.codegen.ir import (
    Array,
    Axis,
    Contract,
    Einsum,
    EnsembleIR,
    Gather,
    Instruction,
    KernelIR,
    Loop,
    ModeProduct,
    ProductIR,
    Series,
    StageIR,
    Summand,
    Symmetrise,
    Tabulate,
    accumulates,
    reads,
    writes,
)
from cumulantnet.codegen.printers.printing import indent, shape_text, size_lines, tuple_text
from cumulantnet.diagrams.diagram import letters

# A sum of whole multiples of products of sizes.
Count = tuple[tuple[int, tuple[Axis, ...]], ...]
# The sum so far, a partial product and the next one.
_LIVE_TEMPORARIES = 3
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class SymbolicCost:
    """The fields are those of `_support.interface.Cost`."""

    label: str
    operations: Count = ()
    entries: Count = ()
    tables: Count = ()
    saved: Count = ()
    live: Count = ()
    in_torch: Count = ()
    operands: tuple[tuple[int, ...], ...] = ()
    serves: tuple[int, ...] = ()


def _times(count: int, axes: Iterable[Axis]) -> Count:
    return ((count, tuple(axes)),) if count else ()


def multiplications(loop: Loop) -> int:
    return sum(max(len(term.factors), 1) for a in loop.assigns for term in a.terms)


def _partial_products(term: Summand, loop: Loop) -> int:
    """How many products on the way to this term span the whole nest."""
    factors = loop.ordered_factors(term)
    shortest = 2 if abs(term.weight) == 1 else 1  # a factor on its own is no new tensor
    return sum(loop.is_spanned_by(factors[:length]) for length in range(shortest, len(factors)))


def _counts(instruction: Instruction) -> dict[str, Count]:
    match instruction:
        case Loop():
            axes, packed = [axis for _, axis in instruction.nest], instruction.nest[-1][0]
            # Along a packed axis, a factor with fewer indices is copied out to the full length.
            factors = {factor for a in instruction.assigns for factor in a.factors if packed not in factor.indices}
            copies = sum(bool(set(factor.letters) & set(packed)) for factor in factors)
            partials = sum(_partial_products(term, instruction) for a in instruction.assigns for term in a.terms)
            return {
                "operations": _times(multiplications(instruction), axes),
                "saved": _times(copies + partials, axes),
                "live": _times(copies + _LIVE_TEMPORARIES, axes),
            }
        case Contract():
            sides = (instruction.left, instruction.right)
            axis = {letter: a for side in sides for letter, a in zip(side.letters, side.array.axes, strict=True)}
            if instruction.symmetric:  # m (m + 1) / 2 entries
                row = [a for letter, a in axis.items() if letter != instruction.target.letters[-1]]
                return {"operations": _times(1, axis.values()) + _times(1, row), "in_torch": _times(2, axis.values())}
            return {"operations": _times(2, axis.values())}
        case Symmetrise():
            return {"operations": _times(1, instruction.target.axes)}
        case Gather() if instruction.is_transpose:
            return {"operations": _times(1, instruction.target.axes)}
        case Gather():
            copy = instruction.source if instruction.scattering else instruction.target
            return {"operations": _times(1, copy.axes), "tables": _times(1, copy.axes[1:])}
        case ModeProduct():
            new, old = instruction.weight.axes[:: -1 if instruction.transposed else 1]
            if instruction.remaining == 1:  # torch gives every last index, and then picks
                whole = (*instruction.source.axes[:-1], new)
                return {
                    "operations": _times(2, (*instruction.target.axes, old)),
                    "tables": _times(1, instruction.target.axes[1:]),
                    "saved": _times(1, whole),
                    "live": _times(1, whole),
                    "in_torch": _times(2, (*whole, old)),
                }
            spread = (*instruction.source.axes[:-1], old, instruction.target.axes[-1])
            return {
                "operations": _times(2, (*instruction.target.axes, old)),
                "tables": _times(1, (old, instruction.target.axes[-1])),
                "saved": _times(1, spread),
                # einsum copies the spread once more, and gives every order of the mapped indices.
                "live": _times(2, spread) + _times(instruction.mapped + 1, instruction.target.axes),
                "in_torch": _times(2, (*spread, new)),
            }
        case Series():
            matrix, terms = instruction.target.axes, instruction.hermite.axes[2]
            is_symmetric = instruction.powers[0] == instruction.powers[1]
            horner = _times(3, (matrix[0], Axis(matrix[1].size, 2), terms) if is_symmetric else (*matrix, terms))
            if instruction.backward:
                return {"operations": horner + _times(3 if is_symmetric else 6, (*matrix, terms))}
            # torch also holds the correlation, and its scales.
            return {
                "operations": horner,
                "in_torch": _times(3, (*matrix, terms)),
                "saved": _times(3, matrix),
                "live": _times(_LIVE_TEMPORARIES + 1, matrix),
            }
        case Einsum():  # the sum of its contractions, whose own costs depend on their order
            return {"operations": _times(2 * len(instruction.terms), instruction.target.array.axes)}
        case Tabulate():
            return {}


def _label(instruction: Instruction) -> str:
    kind = "contract" if isinstance(instruction, ModeProduct) else type(instruction).__name__.lower()
    label = f"{kind} {', '.join(array.name for array in writes(instruction))}"
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 4]} ..."


def _new_entries(instruction: Instruction, known: set[Array]) -> Count:
    shapes = Counter(array.axes for array in writes(instruction) if array not in known)
    known.update(writes(instruction))
    return tuple((count, axes) for axes, count in shapes.items())


def forward_costs(stage: StageIR) -> Iterator[SymbolicCost]:
    known: set[Array] = set()
    origins = {array: {position} for position, array in enumerate(stage.inputs)}
    for instruction in stage.instructions:
        sides = [origins.get(array, set()) for array in reads(instruction)]
        operands = (
            tuple(tuple(sorted(side)) for side in sides) if isinstance(instruction, Contract | ModeProduct) else ()
        )
        for array in writes(instruction):
            origins[array] = set[int]().union(*sides, origins.get(array, ()) if accumulates(instruction, array) else ())
        counts = _counts(instruction) | {"entries": _new_entries(instruction, known)}
        yield SymbolicCost(_label(instruction), operands=operands, serves=(), **counts)


def adjoint_costs(stage: StageIR) -> Iterator[SymbolicCost]:
    """These instructions run in numba alone: in torch, autograd derives its own."""
    known: set[Array] = set()
    for users, instruction in stage.adjoint:
        counts, serves = _counts(instruction), tuple(map(stage.inputs.index, users))
        entries = _new_entries(instruction, known)
        yield SymbolicCost(
            _label(instruction), counts.get("operations", ()), entries, counts.get("tables", ()), serves=serves
        )


def description(ir: KernelIR, slices: Sequence[Repeats]) -> list[list[str]]:
    """`slices` are those whose stages the module holds itself."""
    maps = (stage for repeats in slices for stage in slice_stages(repeats))
    return [*map(cost_function, [*ir.stages, *maps]), [*map(_slice, slices), *_kernel(ir)]]


def product_description(ir: ProductIR) -> list[list[str]]:
    blocks = (f'KernelInput("{kind}", "{legs}")' for kind, legs in ir.blocks)
    results = (tuple_text(f'"{word}"' for word in words) for words in ir.results)
    fields = [f"stage={described(ir.stage.name)},", f"blocks={tuple_text(blocks)},", f"results={tuple_text(results)},"]
    return [cost_function(ir.stage), ["KERNEL = ProductKernel(", *indent([*fields, f"terms={ir.terms},"]), ")"]]


def ensemble_description(ir: EnsembleIR) -> list[list[str]]:
    vertices = [f"{vertex},".replace("'", '"') for vertex in ir.vertices]
    parts = [f"Part{tuple(part)},".replace("'", '"') for part in ir.parts]
    fields = [f"{ir.stage.name},", "vertices=(", *indent(vertices), "),", "parts=(", *indent(parts), "),"]
    return [["KERNEL = EnsembleKernel(", *indent(fields), ")"]]


def slice_names(repeats: Repeats) -> list[str]:
    """What a module defines for a slice: its description, its map, and perhaps its arrangement."""
    indices = letters(repeats)
    return [f"SLICE_{indices.upper()}", f"slice_{indices}", *([] if is_full(repeats) else [f"arrange_{indices}"])]


def described(name: str) -> str:
    return f"Stage({name}, _{name}_cost)"


def _slice(repeats: Repeats) -> str:
    name, *stages = slice_names(repeats)
    return f'{name} = Slice("{letters(repeats)}", {", ".join(map(described, stages))})'


def _kernel(ir: KernelIR) -> list[str]:
    fields = [f"slices={tuple_text(slice_names(repeats)[0] for repeats in ir.slices)},"]
    fields += [f"{stage.name}={described(stage.name)}," for stage in ir.stages]
    if ir.spec.family is None:
        return ["KERNEL = LinearKernel(", *indent(fields), ")"]
    statements = sum(
        multiplications(instruction) for instruction in ir.stages[0].instructions if isinstance(instruction, Loop)
    )
    fields += [f"statements={statements},"]
    fields += [f"pooled={ir.pooled},"] if ir.pooled else []
    fields += [f"vertices=VertexCounts{ir.vertices},"] if ir.vertices else []
    return ["KERNEL = ActivationKernel(", *indent(fields), ")"]


def cost_function(stage: StageIR) -> list[str]:
    """The function that gives a stage's cost from the shapes of its inputs."""
    parts = [f"[{', '.join(shape_text(array.axes) for array in stage.outputs)}],"]
    forward = (line for each in zip(stage.instructions, forward_costs(stage), strict=True) for line in _lines(*each))
    parts += ["[", *indent(forward), "],", "[", *indent(map(_line, adjoint_costs(stage))), "],"]
    body = ["return StageCost(", *indent(parts), ")"]
    sizes = [line.replace(".shape[", "[") for line in size_lines(stage, body)]
    parameters = ", ".join(f"{array.name}: Shape" for array in stage.inputs)
    return [f"def _{stage.name}_cost({parameters}) -> StageCost:", *indent([*sizes, *body])]


def _lines(instruction: Instruction, cost: SymbolicCost) -> Iterator[str]:
    if isinstance(instruction, Einsum):
        for term in instruction.terms:
            shapes = ", ".join(factor.array.name for factor in term.factors)
            yield f'*contraction_costs("{instruction.equation(term)}", {shapes}),'
    yield _line(cost)


def _line(cost: SymbolicCost) -> str:
    return f"Cost({', '.join(_arguments(cost))}),"


def _arguments(cost: SymbolicCost) -> Iterator[str]:
    yield from (f'"{cost.label}"', _polynomial(cost.operations))
    for field, value in vars(cost).items():
        if value and field not in ("label", "operations"):
            yield f"{field}={value if field in ('operands', 'serves') else _polynomial(value)}"


def _polynomial(count: Count) -> str:
    monomials = ([*([str(n)] if n > 1 or not axes else []), *(axis.name for axis in axes)] for n, axes in count)
    return " + ".join(map(" * ".join, monomials)) or "0"
