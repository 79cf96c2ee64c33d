"""What the stages of all activations share: the slices that terms read, and the arrays that they fill."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.spec import KernelSpec
from cumulantnet.codegen.affine import Repeats, is_full, slice_array
from cumulantnet.codegen.ir import (
    GROUPS,
    UNITS,
    Access,
    Array,
    Axis,
    Gather,
    Instruction,
    Nest,
    StageIR,
    Summand,
    assign,
    cumulant_axes,
    layout,
    reads,
)
from cumulantnet.codegen.passes import needed, stage, with_diagonals, without_copies
from cumulantnet.diagrams.diagram import INDICES, Diagram, letters
from cumulantnet.diagrams.formulas import Factor, VertexFactor, cumulant_names
from cumulantnet.diagrams.reduction import Atom, ReducedTerm

_MOST_TERMS = 20_000
_OUTPUT_NAMES = ("mean", "cov", "third", "fourth")


def output_name(order: int) -> str:
    return _OUTPUT_NAMES[order - 1] if order <= len(_OUTPUT_NAMES) else f"order{order}"


def require_few_terms(diagrams: Iterable[Diagram], spec: KernelSpec, order: int) -> None:
    count = sum(diagram.multiplicity for diagram in diagrams)
    if count > _MOST_TERMS:
        raise CumulantNetError(
            f"order {order} from input order {spec.input_order} has {count:,} terms, and a kernel can hold "
            f"{_MOST_TERMS:,}; lower the order, the input order or the {'budget' if spec.budget else 'power of alpha'}"
        )


def _slice_name(repeats: Repeats) -> str:
    """The symbol of `derive`, with the indices unless it is the whole cumulant."""
    return cumulant_names(sum(repeats))[0] + ("" if is_full(repeats) else f"_{letters(repeats)}")


def _given(repeats: Repeats) -> Array:
    return replace(slice_array(repeats), name=_slice_name(repeats))


def on_units(name: str, count: int) -> Array:
    return Array(name, cumulant_axes(UNITS, count))


def entry(array: Array, indices: str, name: str = "") -> Access:
    return array.at(f"g {layout(indices)}", name)


def nest(count: int) -> Nest:
    """One pass over an array on `count` units."""
    if count < 3:
        return (("g", GROUPS), *((index, UNITS) for index in INDICES[:count]))
    return (("g", GROUPS), (INDICES[:count], Axis(UNITS.size, count)))


class Definitions(ABC):
    """Collects the instructions of an activation, and notes which slices of z they demand."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._slices: dict[Array, Repeats] = {}
        self._entries: dict[Atom, Access] = {}

    @abstractmethod
    def locate(self, atom: Atom) -> Access:
        """Where the kernel holds a factor that is no cumulant."""

    def lower(self, summands: Iterable[ReducedTerm], note: str = "") -> list[Summand]:
        """Each symbol becomes the entry of an array. No algebra is done here."""
        return [Summand(each.weight, tuple(map(self._entry, each.atoms)), note) for each in summands]

    def _entry(self, atom: Atom) -> Access:
        if atom not in self._entries:
            if isinstance(atom, Factor) and not isinstance(atom, VertexFactor):
                self._entries[atom] = self.cumulant("".join(atom.indices))
            else:
                self._entries[atom] = self.locate(atom)
        return self._entries[atom]

    def cumulant(self, legs: str) -> Access:
        """The cumulant of z with these sorted indices, such as "rss"."""
        indices = "".join(dict.fromkeys(legs))
        repeats = tuple(map(legs.count, indices))
        # A slice on three or more indices is held on falling tuples, unlike the dense one that its stage gives.
        suffix = "" if len(repeats) < 3 or is_full(repeats) else "_sorted"
        array = on_units(_slice_name(repeats) + suffix, len(repeats))
        self._slices[array] = repeats
        symbol = {1: "mu", 2: "S"}.get(sum(repeats), "G")
        return entry(array, indices, f"{symbol}_{legs}")

    def define(self, name: str, count: int, terms: Iterable[Summand]) -> Array:
        """A new array on `count` units."""
        array = on_units(name, count)
        self.instructions.append(assign(nest(count), entry(array, INDICES[:count]), *terms))
        return array

    def activate(
        self, summary: str, always: Iterable[Repeats], constants: Iterable[Array], outputs: Sequence[Array]
    ) -> tuple[StageIR, tuple[Repeats, ...]]:
        """The finished stage, and the slices that it takes before its `constants`."""
        instructions = needed(with_diagonals(without_copies(needed(self.instructions, outputs), outputs)), outputs)
        slices, copies = self._demand(instructions, always)
        return stage("activate", summary, [*map(_given, slices), *constants], outputs, copies + instructions), tuple(
            slices
        )

    def _demand(
        self, instructions: Sequence[Instruction], always: Iterable[Repeats]
    ) -> tuple[list[Repeats], list[Instruction]]:
        """The slices that the affine map must give, and the instructions that copy the others out of them."""
        read = {array for instruction in instructions for array in reads(instruction)}
        used = {array: repeats for array, repeats in self._slices.items() if array in read}
        wanted = {*always, *(tuple(sorted(repeats, reverse=True)) for repeats in used.values())}
        given = [a for a in wanted if not any(b != a and _merging(b, a) for b in wanted)]
        given.sort(key=lambda repeats: (sum(repeats), repeats))
        copies: list[Instruction] = []
        for array, repeats in used.items():
            source, indices = next((b, indices) for b in given if (indices := _merging(b, repeats)))
            if _given(source) != array:
                source_layout = layout(indices) if is_full(source) else " ".join(indices)
                copies.append(Gather(array, _given(source), UNITS, (layout(INDICES[: len(repeats)]), source_layout)))
        return given, copies


def _merging(source: Repeats, target: Repeats) -> str:
    """The indices at which the slice `source` equals the slice `target`, or "" if it does not hold it."""
    if sum(source) == sum(target):
        for choice in itertools.product(range(len(target)), repeat=len(source)):
            merged = [sum(n for n, to in zip(source, choice, strict=True) if to == i) for i in range(len(target))]
            if tuple(merged) == target:
                return "".join(INDICES[i] for i in choice)
    return ""
