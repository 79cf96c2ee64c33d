"""Passes over instructions: removal of copies and dead instructions, diagonals, adjoints, and loop fusion."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from cumulantnet.codegen.ir import (
    Access,
    Array,
    Assign,
    Contract,
    Gather,
    Instruction,
    Loop,
    Series,
    StageIR,
    Summand,
    Tabulate,
    reads,
    writes,
)


def stage(
    name: str,
    summary: str,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    instructions: Sequence[Instruction],
    adjoint: Sequence[Instruction] | None = None,
    *,
    separate: bool = False,
) -> StageIR:
    """Finish a stage. With `separate`, the derivative by each input can be had without the others."""
    instructions = needed(instructions, outputs)
    backward = reverse(instructions) if adjoint is None else adjoint
    variables = [array for array in inputs if not array.constant]
    guarded: list[tuple[tuple[Array, ...], Instruction]] = []
    if separate:
        uses = {array: needed(backward, [array.cotangent]) for array in variables}
        guarded = [(tuple(a for a in variables if instruction in uses[a]), instruction) for instruction in backward]
        guarded = [
            (() if len(users) == len(variables) else users, instruction) for users, instruction in guarded if users
        ]
    else:
        guarded = [((), instruction) for instruction in fuse(needed(backward, [a.cotangent for a in variables]))]
    return StageIR(name, summary, tuple(inputs), tuple(outputs), tuple(fuse(instructions)), tuple(guarded))


def needed(instructions: Sequence[Instruction], results: Iterable[Array]) -> list[Instruction]:
    live, kept = set(results), []
    for instruction in reversed(instructions):
        if live.intersection(writes(instruction)):
            live.update(reads(instruction))
            kept.append(instruction)
    return kept[::-1]


def without_copies(instructions: Sequence[Instruction], results: Iterable[Array]) -> list[Instruction]:
    """Where an array only repeats another, read that one. A term that does so takes over the copy's note."""
    writers = Counter(array for instruction in instructions for array in writes(instruction))
    kept = {
        *results,
        *(
            array
            for instruction in instructions
            if not isinstance(instruction, Loop | Gather)
            for array in reads(instruction)
        ),
    }
    gathered = {instruction.source for instruction in instructions if isinstance(instruction, Gather)}
    copies: dict[Array, Assign] = {}

    def source(access: Access) -> Access:
        copy = copies.get(access.array)
        return copy.terms[0].factors[0].relabelled(copy.target.letters, access.letters) if copy else access

    def redirected(term: Summand) -> Summand:
        notes = [copies[factor.array].terms[0].note for factor in term.factors if factor.array in copies]
        return Summand(term.weight, tuple(map(source, term.factors)), term.note or notes[0]) if notes else term

    def can_go(assign: Assign) -> bool:
        target = assign.target
        if assign.adding or len(assign.terms) != 1 or not assign.terms[0].is_copy or target.array in kept:
            return False
        (origin,) = assign.terms[0].factors
        is_alike = origin.indices == target.indices if target.array in gathered else origin.letters == target.letters
        return is_alike and writers[target.array] == 1 and writers[origin.array] <= 1

    left: list[Instruction] = []
    for instruction in instructions:
        if isinstance(instruction, Gather) and instruction.source in copies:
            instruction = replace(instruction, source=copies[instruction.source].terms[0].factors[0].array)
        elif isinstance(instruction, Loop):
            instruction = Loop(
                instruction.nest, tuple(replace(a, terms=tuple(map(redirected, a.terms))) for a in instruction.assigns)
            )
            if len(instruction.assigns) == 1 and can_go(instruction.assigns[0]):
                copies[instruction.assigns[0].target.array] = instruction.assigns[0]
                continue
        left.append(instruction)
    return left


def with_diagonals(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Where a loop only gives a symmetric edge another diagonal, the series writes that result itself."""
    readers = Counter(array for instruction in instructions for array in reads(instruction))
    edges = {i.target: i for i in instructions if isinstance(i, Series) and i.powers[0] == i.powers[1]}
    is_equal = {i.target: i.argument for i in instructions if isinstance(i, Tabulate) and i.kind == "coincidence"}

    def merged(instruction: Instruction) -> Instruction:
        match instruction:
            case Loop(
                assigns=[Assign(target, [Summand(1, [apart, edge], note), Summand(1, [same, diagonal])], False)]
            ) if edge.array in edges and readers[edge.array] == 1:
                where = [is_equal.get(mask.array) for mask in (apart, same)]
                if where == [0, 1] and target.letters == edge.letters and diagonal.indices == ("g", "r"):
                    return replace(edges[edge.array], target=target.array, diagonal=diagonal.array, note=note)
        return instruction

    return list(map(merged, instructions))


def reverse(instructions: Sequence[Instruction]) -> list[Instruction]:
    """The instructions that add to the cotangents of what `instructions` read."""
    return [back for instruction in reversed(instructions) for back in _adjoint(instruction)]


def by_symmetry(last: Contract, factor: Array, cotangent: Array) -> Instruction:
    """The derivative by a factor that acts alike on each axis of a symmetric tensor.

    Each axis gives the same one, so the adjoint of the `last` contraction serves for all, and no partial product is
    made again. In `cotangent`, that of the result is summed over the axes that may come last.
    """
    seeded = (replace(back, left=replace(back.left, array=cotangent)) for back in _contractions(last))
    return next(back for back in seeded if back.target.array == factor.cotangent)


def _contractions(instruction: Contract) -> Iterator[Contract]:
    for factor, other in ((instruction.left, instruction.right), (instruction.right, instruction.left)):
        if not factor.array.constant:
            yield Contract(factor.cotangent, instruction.target.cotangent, other, adding=True)


def _adjoint(instruction: Instruction) -> Iterator[Instruction]:
    match instruction:
        case Loop():
            for forward in reversed(instruction.assigns):
                yield from (Loop(instruction.nest, (derivative,)) for derivative in _derivatives(forward))
        case Contract():
            yield from _contractions(instruction)
        case Gather():
            yield replace(
                instruction,
                target=instruction.source.cotangent,
                source=instruction.target.cotangent,
                adding=True,
                scattering=True,
            )
        case Series():
            yield replace(instruction, backward=True)
        case Tabulate():
            pass
        case _:
            raise NotImplementedError(f"{instruction} needs the adjoint of its whole stage")


def _derivatives(forward: Assign) -> list[Assign]:
    """The derivative by a vertex is the diagram with that vertex taken out."""
    terms: dict[Access, list[Summand]] = {factor: [] for factor in forward.factors if not factor.array.constant}
    seed = forward.target.cotangent
    for term in forward.terms:
        for factor, count in Counter(term.factors).items():
            if factor in terms:
                rest = list(term.factors)
                rest.remove(factor)
                terms[factor].append(Summand(term.weight * count, (*rest, seed), term.note))
    return [Assign(factor.cotangent, tuple(found), adding=True) for factor, found in terms.items()]


def fuse(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Merge each loop into the latest earlier one of the same nest, if no instruction in between is in the way."""
    fused: list[Instruction] = []
    for instruction in instructions:
        home = _home(fused, instruction) if isinstance(instruction, Loop) else None
        if home is None:
            fused.append(instruction)
        else:
            earlier = fused[home]
            assert isinstance(earlier, Loop) and isinstance(instruction, Loop)
            fused[home] = Loop(instruction.nest, earlier.assigns + instruction.assigns)
    return fused


def _home(fused: Sequence[Instruction], loop: Loop) -> int | None:
    read, written = set(reads(loop)), set(writes(loop))
    for position in reversed(range(len(fused))):
        earlier = fused[position]
        if isinstance(earlier, Loop) and earlier.nest == loop.nest and _can_follow(earlier, loop):
            return position
        if (read | written).intersection(writes(earlier)) or written.intersection(reads(earlier)):
            break
    return None


def _can_follow(earlier: Loop, later: Loop) -> bool:
    """Whether all that `later` reads of the results of `earlier` is complete in the same iteration."""
    if set(writes(later)).intersection(reads(earlier)):
        return False
    return all(
        done.target.indices == factor.indices and factor.letters == later.letters
        for assignment in later.assigns
        for factor in assignment.factors
        for done in earlier.assigns
        if done.target.array == factor.array
    )
