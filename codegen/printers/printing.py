"""What both printers share: how terms and sizes are written, and where long lines break."""

import itertools
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.codegen.affine import is_full, slice_array
from cumulantnet.codegen.ir import UNITS, Access, Array, Axis, KernelIR, Loop, StageIR, Summand, reads, writes
from cumulantnet.diagrams.diagram import letters

COLUMNS = 120
_STEP = "    "
_STATEMENT = re.compile(r"(return |[^=(]*[-+]?= |\([^=]*\) = )(.*)")
_TOKEN = re.compile(r'"[^"]*"|[][(){}]|, | (?=[-+*] )')
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def indent(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line if line else line for line in lines]


def tuple_text(items: Iterable[object]) -> str:
    words = list(map(str, items))
    return f"({words[0]},)" if len(words) == 1 else f"({', '.join(words)})"


def names(arrays: Iterable[Array]) -> list[str]:
    return [array.name for array in arrays]


def shape_text(axes: Iterable[Axis]) -> str:
    return tuple_text(axis.name for axis in axes)


def number(weight: Fraction) -> str:
    if abs(weight) > sys.float_info.max:
        raise CumulantNetError("a term's coefficient is too large for a float: scale the activation down")
    if max(abs(weight.numerator), weight.denominator) > 2**53:  # neither backend takes a long integer
        return repr(float(weight))
    return str(weight.numerator) if weight.denominator == 1 else f"{weight.numerator} / {weight.denominator}"


def _signed(term: Summand, loop: Loop, shown: Callable[[Access], str]) -> tuple[str, str]:
    names = [shown(factor) for factor in loop.ordered_factors(term)]
    size = abs(term.weight)
    return "-" if term.weight < 0 else "+", " * ".join([*([number(size)] if size != 1 or not names else []), *names])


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


def size_lines(stage: StageIR, body: Sequence[str]) -> list[str]:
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


def docstring(stage: StageIR) -> list[str]:
    def listed(arrays: Sequence[Array]) -> str:
        return ", ".join(f"{array.name} {shape_text(array.axes)}" for array in arrays)

    return [
        f'"""{stage.summary}',
        "",
        f"Takes {listed(stage.inputs)}.",
        f"Gives {listed(stage.outputs)}.",
        '"""',
    ]


def activate_arguments(ir: KernelIR) -> tuple[list[str], list[str]]:
    """What `layer` calls the slices, and the couplings or vertices after them."""
    return names(map(slice_array, ir.slices)), names(ir.stages[0].inputs[len(ir.slices) :])


def vertex_arguments(ir: KernelIR, function: str | None, library: str) -> str:
    """For `layer_vertices`. A general activation is the module's own `function`, or else the couplings give it."""
    activation = "_activation()" if function else f"Integrand({library}, *couplings)"
    return f"{activation}, z_r, z_rs, {ir.vertices}"


def slice_calls(ir: KernelIR, cumulant: Callable[[int], str], first: str = "") -> Iterator[str]:
    """The statements that give `activate` its slices. `first` precedes every list of arguments."""
    for repeats in ir.slices:
        name, source = letters(repeats), cumulant(sum(repeats))
        if not is_full(repeats):
            yield f"(x_{name},) = arrange_{name}({first}{cumulant(1)}, {source})"
            source = f"x_{name}"
        yield f"(z_{name},) = slice_{name}({first}weight, {source}{', bias' if repeats == (1,) else ''})"


def wrapped(lines: Iterable[str]) -> Iterator[str]:
    """The same code. Each line is a whole statement, an item of a list, or part of a docstring."""
    in_docstring = False
    for line in lines:
        code = line.lstrip()
        margin = line.removesuffix(code)
        if len(line) <= COLUMNS:
            yield line
        elif in_docstring or code.startswith('"""'):
            # Sizes in parentheses stay with their array.
            text = re.sub(r" \([^()]*\)", lambda sizes: sizes[0].replace(" ", "\0"), code)
            parts = textwrap.wrap(text, COLUMNS - len(margin), break_long_words=False, break_on_hyphens=False)
            yield from (margin + part.replace("\0", " ") for part in parts)
        else:
            code, mark, note = code.partition("  # ")
            head, inside, tail = _opened(code)
            yield margin + head + mark + note
            yield from (margin + _STEP + part for part in _filled(inside, COLUMNS - len(margin + _STEP)))
            yield margin + tail
        in_docstring ^= line.count('"""') == 1


def _opened(code: str) -> tuple[str, str, str]:
    """The code up to a bracket, inside it, and from its end on. A value that is no single call gains one."""
    statement = _STATEMENT.fullmatch(code)
    start, value = statement.groups() if statement else ("", code)
    brackets = [(token, depth) for token, depth in _tokens(value) if token[0] in _DEPTH]
    opening, closing = ([token for token, depth in brackets if depth == level][:1] for level in (1, 0))
    if statement and not (closing and closing[0].end() == len(value) and " " not in value[: opening[0].start()]):
        return f"{start}(", value, ")"
    first, last = opening[0].end(), closing[0].start()
    return start + value[:first], value[first:last], value[last:]


def _tokens(code: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each string, bracket and place for a break, with the depth after it."""
    depth = 0
    for token in _TOKEN.finditer(code):
        depth += _DEPTH.get(token[0], 0)
        yield token, depth


def _filled(code: str, width: int) -> Iterator[str]:
    """A line ends at the last of its least nested commas, or else before an operator."""
    breaks = [(token.end(), depth, token[0] == " ") for token, depth in _tokens(code) if token[0] in (", ", " ")]
    start = 0
    while len(code) - start > width:
        fitting = [(depth, is_operator, -end) for end, depth, is_operator in breaks if start < end <= start + width + 1]
        if not fitting:
            break
        end = -min(fitting)[2]
        yield code[start:end].rstrip()
        start = end
    yield code[start:]
