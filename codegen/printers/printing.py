"""What both printers share: how terms, sizes and a module's tables are written."""

import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.codegen.affine import is_full, slice_array
from cumulantnet.codegen.listing import UNITS, Access, Array, Axis, Listing, Loop, StageListing, Summand, reads, writes
from cumulantnet.diagrams.diagram import letters


def indent(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line if line else line for line in lines]


def tuple_text(items: Iterable[object]) -> str:
    words = list(map(str, items))
    return f"({words[0]},)" if len(words) == 1 else f"({', '.join(words)})"


def names(arrays: Iterable[Array]) -> list[str]:
    return [array.name for array in arrays]


def shape_text(axes: Iterable[Axis]) -> str:
    return tuple_text(axis.name for axis in axes)


def _number(weight: Fraction) -> str:
    if abs(weight) > sys.float_info.max:
        raise CumulantNetError("a term's coefficient is too large for a float: scale the activation down")
    if max(abs(weight.numerator), weight.denominator) > 2**53:  # neither backend takes a long integer
        return repr(float(weight))
    return str(weight.numerator) if weight.denominator == 1 else f"{weight.numerator} / {weight.denominator}"


def _signed(term: Summand, loop: Loop, shown: Callable[[Access], str]) -> tuple[str, str]:
    names = [shown(factor) for factor in loop.ordered_factors(term)]
    size = abs(term.weight)
    return "-" if term.weight < 0 else "+", " * ".join([*([_number(size)] if size != 1 or not names else []), *names])


@dataclass(frozen=True)
class Statement:
    """Terms that are printed as one: `sign` belongs to the first, and `comment` names their diagram."""

    terms: tuple[Summand, ...]
    sign: str
    text: str
    comment: str


def statements(terms: Iterable[Summand], loop: Loop, shown: Callable[[Access], str]) -> Iterator[Statement]:
    """One for each term of a diagram, and one for each run of other terms. `shown` gives each factor's name."""
    for note, run in itertools.groupby(terms, key=lambda term: term.note):
        for group in zip(run) if note else [tuple(run)]:
            (sign, first), *others = (_signed(term, loop, shown) for term in group)
            text = " ".join([first, *map(" ".join, others)])
            yield Statement(group, sign, text, f"  # {note}" if note else "")


def packed_place(word: str) -> str:
    """The place of the falling tuple `word` on a packed axis."""
    parts, divisor = [], 1
    for rank, letter in enumerate(reversed(word), 1):
        divisor *= rank
        rising = " * ".join([letter, *(f"({letter} + {i})" for i in range(1, rank))])
        parts.append(rising if rank == 1 else f"{rising} // {divisor}")
    return " + ".join(reversed(parts))


def packed_words(accesses: Iterable[Access]) -> list[str]:
    return list(dict.fromkeys(word for a in accesses for word in a.indices if len(word) > 1 and word.isalpha()))


def identifiers(lines: Iterable[str]) -> set[str]:
    """The names that these lines of code use, outside strings and comments."""
    return set(re.findall(r"(?<![.\w])[A-Za-z_]\w*", re.sub(r'"[^"\n]*"|#.*', "", "\n".join(lines))))


def size_lines(stage: StageListing, body: Sequence[str]) -> list[str]:
    """Read from the inputs the sizes that the body uses."""
    used = identifiers(body)
    instructions = [*stage.instructions, *(instruction for _, instruction in stage.adjoint)]
    axes = [
        axis
        for instruction in instructions
        for array in reads(instruction) + writes(instruction)
        for axis in array.axes
    ]
    packed = [axis for axis in dict.fromkeys([*axes, Axis(UNITS.size, 2)]) if axis.order > 1 and axis.name in used]
    sizes: dict[str, str] = {}
    for array in stage.inputs:
        for position, axis in enumerate(array.axes):
            if axis.order == 1 and (axis.name in used or axis.size in [a.size for a in packed]):
                sizes.setdefault(axis.name, f"{array.name}.shape[{position}]")
    lines = [f"{', '.join(sizes)} = {', '.join(sizes.values())}"] if sizes else []
    return lines + [f"{axis.name} = packed_size({axis.size}, {axis.order})" for axis in packed]


def docstring(stage: StageListing) -> list[str]:
    def listed(arrays: Sequence[Array]) -> str:
        return ", ".join(f"{array.name} {shape_text(array.axes)}" for array in arrays)

    return [
        f'"""{stage.summary}',
        "",
        f"Takes {listed(stage.inputs)}.",
        f"Gives {listed(stage.outputs)}.",
        '"""',
    ]


def activate_arguments(listing: Listing) -> tuple[list[str], list[str]]:
    """What `layer` calls the slices, and the couplings or vertices after them."""
    return names(map(slice_array, listing.slices)), names(listing.stages[0].inputs[len(listing.slices) :])


def vertex_arguments(listing: Listing, function: str | None) -> str:
    """For `panel_vertices`. A general activation is the expression `function` in z, or else the first coupling."""
    activation = f"lambda z: {function}, (0.0,)" if function else "couplings[0], couplings[1] if couplings[1:] else ()"
    return f"{activation}, z_r, z_rs, {listing.vertices}"


def slice_calls(listing: Listing, cumulant: Callable[[int], str], first: str = "") -> Iterator[str]:
    """The statements that give `activate` its slices. `first` precedes every list of arguments."""
    for repeats in listing.slices:
        name, source = letters(repeats), cumulant(sum(repeats))
        if not is_full(repeats):
            yield f"(x_{name},) = arrange_{name}({first}{cumulant(1)}, {source})"
            source = f"x_{name}"
        yield f"(z_{name},) = slice_{name}({first}weight, {source}{', bias' if repeats == (1,) else ''})"
