"""A long formula in the rows of an amsmath environment, each within a width."""

import re
from collections.abc import Iterator, Sequence

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.diagrams.draw.drawable import checked_points
from cumulantnet.diagrams.draw.typesetting import THIN_SPACE, tex_width, words, wrapped

_ENVIRONMENTS = ("aligned", "align", "align*")
_FONT_SIZE = 10  # points
# In ems: a sign with its spaces, the start of a row that continues a product, and an equation's number.
_SIGN, _CONTINUATION, _NUMBER = 1.25, 2.3, 2.5
_LETTER = 0.52  # of text, on average and with some to spare


def latex_lines(
    left_side: str, relation: str, terms: Sequence[Sequence[str]], notes: Sequence[str], width: float, environment: str
) -> str:
    """Each term is its sign and then its factors. A row ends after a term, unless the term alone is too long."""
    if environment not in _ENVIRONMENTS:
        raise CumulantNetError(f"the environment must be aligned, align or align*, not {environment!r}")
    whole = checked_points(width, "width") / _FONT_SIZE - _width(left_side) - _SIGN
    room = whole - _NUMBER * (environment == "align")
    parts = [part for sign, *factors in terms for part in _parts(sign, factors, room)] or [("0", 1.0)]
    rows = [" ".join(latex for latex, _ in row) for row in wrapped(parts, room, lambda part: part[1])]
    numbered = len(rows) - 1
    rows[0] = rows[0].removeprefix("+ ")
    for note in notes:
        rows += [r"\text{" + " ".join(row) + "}" for row in wrapped(words(note), whole, _word_width)]
    if environment == "align":
        rows = [row + r" \notag" * (number != numbered) for number, row in enumerate(rows)]
    ending = " \\\\\n  &" if environment == "aligned" else " \\displaybreak[0]\\\\\n  &"
    return f"\\begin{{{environment}}}\n{left_side} {relation}{{}} &{ending.join(rows)}\n\\end{{{environment}}}"


def _parts(sign: str, factors: Sequence[str], room: float) -> Iterator[tuple[str, float]]:
    """The term with its width; or, if it is too long, one part for each of its rows."""
    width = _SIGN + sum(map(_width, factors))
    if width <= room:
        yield f"{sign} " + r"\,".join(factors), width
        return
    room_left = room - _CONTINUATION
    pieces = [piece for factor in factors for piece in (_summands(factor) if _width(factor) > room_left else [factor])]
    for number, row in enumerate(wrapped(pieces, room_left, _width)):
        start = sign if not number else r"\quad" if row[0][0] in "+-" else r"\quad\times"
        yield f"{start} " + r"\,".join(row), room


def _summands(latex: str) -> list[str]:
    """A coefficient, cut before each sign that stands in no braces. Only plain parentheses may span rows."""
    pieces: list[str] = []
    for piece in re.split(r" (?=[+-] )", latex.replace(r"\left(", "(").replace(r"\right)", ")")):
        is_open = pieces and pieces[-1].count("{") != pieces[-1].count("}")
        pieces.append(f"{pieces.pop()} {piece}" if is_open else piece)
    return pieces


def _width(latex: str) -> float:
    """In ems, in display style, and with the space that follows."""
    return tex_width(latex.replace(r"\frac", r"\dfrac")) + THIN_SPACE


def _word_width(word: str) -> float:
    parts = word.split("$")
    return 0.35 + sum(tex_width(part) if number % 2 else _LETTER * len(part) for number, part in enumerate(parts))
