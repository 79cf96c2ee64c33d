"""What each instruction costs, as polynomials in the sizes. The runtime fills in the numbers before it allocates."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cumulantnet.codegen.listing import (
    Array,
    Axis,
    Contract,
    Gather,
    Instruction,
    Loop,
    ModeProduct,
    Series,
    StageListing,
    Summand,
    Symmetrise,
    Tabulate,
    accumulates,
    reads,
    writes,
)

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


def forward_costs(stage: StageListing) -> Iterator[SymbolicCost]:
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


def adjoint_costs(stage: StageListing) -> Iterator[SymbolicCost]:
    """These instructions run in numba alone: in torch, autograd derives its own."""
    known: set[Array] = set()
    for users, instruction in stage.adjoint:
        counts, serves = _counts(instruction), tuple(map(stage.inputs.index, users))
        entries = _new_entries(instruction, known)
        yield SymbolicCost(
            _label(instruction), counts.get("operations", ()), entries, counts.get("tables", ()), serves=serves
        )
