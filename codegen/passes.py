"""Passes over steps: removal of copies and dead steps, adjoints, and loop fusion."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from cumulantnet.codegen.plan import (
    UNITS,
    Access,
    Array,
    Assign,
    Contract,
    Gather,
    Loop,
    Product,
    Series,
    Stage,
    Step,
    Table,
    reads,
    writes,
)


def stage(
    name: str,
    summary: str,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    steps: Sequence[Step],
    adjoint: Sequence[Step] | None = None,
    *,
    separate: bool = False,
) -> Stage:
    """Finish a stage. With `separate`, the derivative by each input can be had without the others."""
    steps = needed(steps, outputs)
    backward = reverse(steps) if adjoint is None else adjoint
    variables = [array for array in inputs if not array.constant]
    guarded: list[tuple[tuple[Array, ...], Step]] = []
    if separate:
        uses = {array: needed(backward, [array.cotangent]) for array in variables}
        guarded = [(tuple(a for a in variables if step in uses[a]), step) for step in backward]
        guarded = [(() if len(users) == len(variables) else users, step) for users, step in guarded if users]
    else:
        guarded = [((), step) for step in fuse(needed(backward, [a.cotangent for a in variables]))]
    return Stage(name, summary, tuple(inputs), tuple(outputs), tuple(fuse(steps)), tuple(guarded))


def needed(steps: Sequence[Step], results: Iterable[Array]) -> list[Step]:
    live, kept = set(results), []
    for step in reversed(steps):
        if live.intersection(writes(step)):
            live.update(reads(step))
            kept.append(step)
    return kept[::-1]


def without_copies(steps: Sequence[Step], results: Iterable[Array]) -> list[Step]:
    """Where an array only repeats another, read that one. A term that does so takes over the copy's note."""
    writers = Counter(array for step in steps for array in writes(step))
    kept = {*results, *(array for step in steps if not isinstance(step, Loop | Gather) for array in reads(step))}
    gathered = {step.source for step in steps if isinstance(step, Gather)}
    copies: dict[Array, Assign] = {}

    def source(access: Access) -> Access:
        copy = copies.get(access.array)
        return copy.terms[0].factors[0].relabelled(copy.target.letters, access.letters) if copy else access

    def redirected(term: Product) -> Product:
        notes = [copies[factor.array].terms[0].note for factor in term.factors if factor.array in copies]
        return Product(term.weight, tuple(map(source, term.factors)), term.note or notes[0]) if notes else term

    def can_go(assign: Assign) -> bool:
        target = assign.target
        if assign.adding or len(assign.terms) != 1 or not assign.terms[0].is_copy or target.array in kept:
            return False
        (origin,) = assign.terms[0].factors
        is_alike = origin.indices == target.indices if target.array in gathered else origin.letters == target.letters
        return is_alike and writers[target.array] == 1 and writers[origin.array] <= 1

    left: list[Step] = []
    for step in steps:
        if isinstance(step, Gather) and step.source in copies:
            step = replace(step, source=copies[step.source].terms[0].factors[0].array)
        elif isinstance(step, Loop):
            step = Loop(step.nest, tuple(replace(a, terms=tuple(map(redirected, a.terms))) for a in step.assigns))
            if len(step.assigns) == 1 and can_go(step.assigns[0]):
                copies[step.assigns[0].target.array] = step.assigns[0]
                continue
        left.append(step)
    return left


def reverse(steps: Sequence[Step]) -> list[Step]:
    """The steps that add to the cotangents of what `steps` read."""
    return [back for step in reversed(steps) for back in _adjoint(step)]


def by_symmetry(last: Contract, factor: Array, cotangent: Array) -> Step:
    """The derivative by a factor that acts alike on each axis of a symmetric tensor.

    Each axis gives the same one, so the adjoint of the `last` contraction serves for all, and no partial product is
    made again. In `cotangent`, that of the result is summed over the axes that may come last.
    """
    seeded = (replace(back, left=replace(back.left, array=cotangent)) for back in _contractions(last))
    return next(back for back in seeded if back.target.array == factor.cotangent)


def _contractions(step: Contract) -> Iterator[Contract]:
    for factor, other in ((step.left, step.right), (step.right, step.left)):
        if not factor.array.constant:
            yield Contract(factor.cotangent, step.target.cotangent, other, adding=True)


def _adjoint(step: Step) -> Iterator[Step]:
    match step:
        case Loop():
            for forward in reversed(step.assigns):
                yield from (Loop(step.nest, (derivative,)) for derivative in _derivatives(forward))
        case Contract():
            yield from _contractions(step)
        case Gather():
            yield replace(
                step, target=step.source.cotangent, source=step.target.cotangent, adding=True, scattering=True
            )
        case Series():
            d_series = step.target.cotangent
            swapped = replace(d_series, name=f"{d_series.name}_swapped")
            yield Gather(swapped, d_series, UNITS, ("r s", "s r"))
            if step.powers[0] == step.powers[1]:
                yield Gather(swapped, d_series, UNITS, ("r s", "r s"), adding=True)
            else:
                yield replace(step, cotangent=d_series)
            yield replace(step, powers=step.powers[::-1], cotangent=swapped)
        case Table():
            pass
        case _:
            raise NotImplementedError(f"{step} needs the adjoint of its whole stage")


def _derivatives(forward: Assign) -> list[Assign]:
    """The derivative by a vertex is the diagram with that vertex taken out."""
    terms: dict[Access, list[Product]] = {factor: [] for factor in forward.factors if not factor.array.constant}
    seed = forward.target.cotangent
    for term in forward.terms:
        for factor, count in Counter(term.factors).items():
            if factor in terms:
                rest = list(term.factors)
                rest.remove(factor)
                terms[factor].append(Product(term.weight * count, (*rest, seed), term.note))
    return [Assign(factor.cotangent, tuple(found), adding=True) for factor, found in terms.items()]


def fuse(steps: Sequence[Step]) -> list[Step]:
    """Merge each loop into the latest earlier one of the same nest, if no step in between is in the way."""
    fused: list[Step] = []
    for step in steps:
        home = _home(fused, step) if isinstance(step, Loop) else None
        if home is None:
            fused.append(step)
        else:
            earlier = fused[home]
            assert isinstance(earlier, Loop) and isinstance(step, Loop)
            fused[home] = Loop(step.nest, earlier.assigns + step.assigns)
    return fused


def _home(fused: Sequence[Step], loop: Loop) -> int | None:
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
