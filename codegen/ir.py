"""The IR: straight-line instructions over named arrays. It holds every decision that needs no size."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal

from cumulantnet._base.spec import KernelSpec
from cumulantnet._support.interface import Colours, KernelInput, Part


@dataclass(frozen=True)
class Axis:
    """An index below `size`, or, packed, all falling tuples of `order` such indices."""

    size: str
    order: int = 1

    @property
    def name(self) -> str:
        return self.size if self.order == 1 else f"{self.size}_{self.order}"


GROUPS, INPUTS, UNITS = Axis("groups"), Axis("n"), Axis("m")


def cumulant_axes(width: Axis, order: int) -> tuple[Axis, ...]:
    """Vectors and matrices are dense. From order 3 on, each symmetric entry is stored once."""
    return (GROUPS, *[width] * order) if order < 3 else (GROUPS, Axis(width.size, order))


def layout(letters: str) -> str:
    """The axes of a cumulant with these indices, a word an axis."""
    return " ".join(letters) if len(letters) < 3 else letters


@dataclass(frozen=True)
class Array:
    name: str
    axes: tuple[Axis, ...]
    constant: bool = False  # no derivative is taken by it

    def __hash__(self) -> int:
        return hash(self.name)

    def at(self, indices: str = "", name: str = "") -> "Access":
        """The entry with one word of `indices` an axis. `name` is what generated code calls it."""
        words = tuple(indices.split())
        suffix = "".join(word for word in words if word != "g") or "".join(words)
        return Access(self, words, name or (f"{self.name}_{suffix}" if words else self.name))

    @cached_property
    def cotangent(self) -> "Array":
        return replace(self, name=f"d_{self.name}")


@dataclass(frozen=True)
class Access:
    array: Array
    indices: tuple[str, ...]
    name: str

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def letters(self) -> str:
        return "".join(word for word in self.indices if not word.isdigit())

    @cached_property
    def cotangent(self) -> "Access":
        return Access(self.array.cotangent, self.indices, f"d_{self.name}")

    def relabelled(self, old: str, new: str) -> "Access":
        """The same array at other letters. The last part of a name lists the indices."""
        table = str.maketrans(old, new)
        stem, mark, suffix = self.name.rpartition("_")
        name = stem + mark + suffix.translate(table) if self.indices else self.name
        return Access(self.array, tuple(word.translate(table) for word in self.indices), name)


@dataclass(frozen=True)
class Summand:
    weight: Fraction
    factors: tuple[Access, ...]
    note: str = ""  # the id of its diagram

    @property
    def is_copy(self) -> bool:
        return self.weight == 1 and len(self.factors) == 1


def product(*factors: Access, weight: Fraction | int = 1, note: str = "") -> Summand:
    return Summand(Fraction(weight), factors, note)


# Outermost first. A word of several letters runs over falling tuples.
Nest = tuple[tuple[str, Axis], ...]


@dataclass(frozen=True)
class Assign:
    """target (+)= sum of terms. Letters of the nest that the target lacks are summed over."""

    target: Access
    terms: tuple[Summand, ...]
    adding: bool = False

    @cached_property
    def factors(self) -> tuple[Access, ...]:
        return tuple(dict.fromkeys(factor for term in self.terms for factor in term.factors))


@dataclass(frozen=True)
class Loop:
    """Assignments that share one pass. The innermost letter is the last index of whatever has it."""

    nest: Nest
    assigns: tuple[Assign, ...]

    @cached_property
    def letters(self) -> str:
        return "".join(word for word, _ in self.nest)

    @cached_property
    def _ranks(self) -> dict[str, tuple[int, int, str]]:
        return {f.name: (self.depth(f), len(f.letters), f.name) for a in self.assigns for f in a.factors}

    def depth(self, access: Access) -> int:
        """How many loops must be open before the entry is known."""
        return max((self.letters.index(letter) + 1 for letter in access.letters), default=0)

    def ordered_factors(self, term: Summand) -> list[Access]:
        """Factors that change least come first, so that their product is taken once."""
        return sorted(term.factors, key=lambda factor: self._ranks[factor.name])

    def is_spanned_by(self, factors: Iterable[Access]) -> bool:
        """Whether their product has every axis of the nest."""
        touched = set("".join(factor.letters for factor in factors))
        return all(touched.intersection(word) for word, _ in self.nest)

    @property
    def shared_letter(self) -> str | None:
        """A letter whose values threads can share out, because they write to different entries."""
        for letter in sorted(self.letters[:-1], key=lambda letter: letter == "g"):
            places = {(a.target.array, a.target.letters.find(letter)) for a in self.assigns}
            if len(places) == len(dict(places)) and all(place >= 0 for _, place in places):
                return letter
        return None


@dataclass(frozen=True)
class Contract:
    """A pairwise contraction, with one letter an axis.

    A `symmetric` one is known to be so in its last two indices. It must be the only instruction to write its target,
    unless that is the cotangent of an input.
    """

    target: Access
    left: Access
    right: Access
    adding: bool = False
    symmetric: bool = False


@dataclass(frozen=True)
class Einsum:
    """A sum of contractions of any number of arrays, with one letter an axis. Their order is left to the runtime."""

    target: Access
    terms: tuple[Summand, ...]

    def equation(self, term: Summand) -> str:
        return f"{','.join(factor.letters for factor in term.factors)}->{self.target.letters}"


@dataclass(frozen=True)
class Gather:
    """Copy a symmetric tensor's entries into another layout, or, `scattering`, add them back."""

    target: Array
    source: Array
    width: Axis
    layouts: tuple[str, str]
    adding: bool = False
    scattering: bool = False

    @property
    def is_transpose(self) -> bool:
        return self.layouts == ("r s", "s r") and not self.adding


@dataclass(frozen=True)
class Symmetrise:
    """A matrix plus its transpose."""

    target: Array
    source: Array


@dataclass(frozen=True)
class ModeProduct:
    """Apply the weight, or its transpose, to one more index of a packed tensor."""

    target: Array
    weight: Array
    source: Array
    mapped: int
    remaining: int
    transposed: bool = False


@dataclass(frozen=True)
class Series:
    """The summed edge between two powers of the activation, or, `backward`, its adjoint."""

    target: Array
    covariance: Array
    inverse_std: Array
    hermite: Array
    powers: tuple[int, int]
    diagonal: Array | None = None  # takes the place of the edge's own
    note: str = ""  # the id of its diagram, where no term names it
    backward: bool = False

    @property
    def variables(self) -> list[Array]:
        return [self.covariance, self.hermite, *([self.diagonal] if self.diagonal else [])]


@dataclass(frozen=True)
class Tabulate:
    """A constant: the `orderings` of sorted tuples to a power, or the `coincidence` of indices or its absence."""

    target: Array
    kind: Literal["orderings", "coincidence"]
    argument: int


Instruction = Loop | Contract | Einsum | Gather | Symmetrise | ModeProduct | Series | Tabulate


def assign(nest: Nest, target: Access, *terms: Summand, adding: bool = False) -> Loop:
    return Loop(nest, (Assign(target, terms, adding),))


def reads(instruction: Instruction) -> list[Array]:
    match instruction:
        case Loop():
            return list(dict.fromkeys(factor.array for a in instruction.assigns for factor in a.factors))
        case Contract():
            return [instruction.left.array, instruction.right.array]
        case Einsum():
            return list(dict.fromkeys(factor.array for term in instruction.terms for factor in term.factors))
        case Gather() | Symmetrise():
            return [instruction.source]
        case ModeProduct():
            return [instruction.weight, instruction.source]
        case Series(backward=True):
            return [instruction.covariance, instruction.inverse_std, instruction.hermite, instruction.target.cotangent]
        case Series():
            return [*instruction.variables, instruction.inverse_std]
        case Tabulate():
            return []


def writes(instruction: Instruction) -> list[Array]:
    match instruction:
        case Loop():
            return list(dict.fromkeys(a.target.array for a in instruction.assigns))
        case Contract() | Einsum():
            return [instruction.target.array]
        case Series(backward=True):
            return [array.cotangent for array in instruction.variables]
        case _:
            return [instruction.target]


def accumulates(instruction: Instruction, array: Array) -> bool:
    """Whether the instruction adds to what `array` held before."""
    match instruction:
        case Loop():
            return next(a.adding for a in instruction.assigns if a.target.array == array)
        case Contract() | Gather():
            return instruction.adding
        case Series():
            return instruction.backward
        case _:
            return False


@dataclass(frozen=True)
class StageIR:
    """One function of a generated module. An adjoint instruction runs if one of the inputs beside it is wanted."""

    name: str
    summary: str
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    instructions: tuple[Instruction, ...]
    adjoint: tuple[tuple[tuple[Array, ...], Instruction], ...]


@dataclass(frozen=True)
class KernelIR:
    spec: KernelSpec
    stages: tuple[StageIR, ...]  # without those of the slices, which are alike in all kernels
    # The slices of the pre-activation's cumulants that `activate` takes: (2, 1) is G[r, r, s].
    slices: tuple[tuple[int, ...], ...]
    # Input orders that a loss may average over the groups first, as it is linear in them.
    pooled: tuple[int, ...] = ()
    # For a general activation: how many powers, legs, and powers with a summed edge.
    vertices: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class ProductIR:
    """The fields are those of `_support.interface.ProductKernel`."""

    stage: StageIR
    blocks: tuple[KernelInput, ...]
    results: tuple[tuple[str, ...], ...]
    terms: int


@dataclass(frozen=True)
class EnsembleIR:
    """The fields are those of `_support.interface.EnsembleKernel`."""

    stage: StageIR
    vertices: tuple[tuple[Colours, Colours], ...]
    parts: tuple[Part, ...]
