"""Drawings with their captions, in the rows of a sheet or of an equation, and rows on pages."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from cumulantnet.diagrams.draw.picture import (
    FONT_SIZE,
    GREY,
    LETTER_WIDTH,
    MARGIN,
    Inset,
    Math,
    Picture,
    Shape,
    Text,
)
from cumulantnet.diagrams.draw.sketch import Entry, Heading
from cumulantnet.diagrams.draw.typesetting import THIN_SPACE, tex_width, word_as_math, words, wrapped

_FORMULA_ROOM = 260  # pixels; a formula may be this wide even under a narrower drawing
_CAPTION_SIZE, _NOTE_SIZE = 10.5, 13.0
_AXIS = 0.25 * FONT_SIZE  # the height of a minus sign
_SPACE = 6  # between the parts of an equation


def captioned(entry: Entry, graph: Picture, *, formula: bool = True, caption: bool = True) -> Picture:
    """The graph above its formula and its caption. The origin is below the graph's middle."""
    corner, far = graph.box
    room = max(graph.size.real, _FORMULA_ROOM)
    parts: list[Shape | Inset] = [Inset(graph, -complex((corner + far).real / 2, far.imag))]
    y = 4.0
    if formula:
        for line in wrapped(entry.formula, room / FONT_SIZE, lambda piece: tex_width(piece) + THIN_SPACE):
            parts.append(Math(tuple(line), 1j * (y + 26)))
            y += 33
        y += 3
    if caption:
        for text in _lines(entry.caption, room, _CAPTION_SIZE):
            y += 14
            parts.append(Text(text, 1j * y, _CAPTION_SIZE))
    return Picture(tuple(parts), entry.title, (1j * y,))


def sheet(heading: Heading | None, drawings: Sequence[Picture], width: float) -> list[Picture]:
    """Rows of about equal length, in which the formulas stand on one line."""
    rows = list(_heading(heading, width)) if heading else []
    insets = [_within(drawing, width - 2 * MARGIN) for drawing in drawings]

    def room(inset: Inset) -> float:
        return _width(inset) + 2 * MARGIN

    lines = wrapped(insets, width, room)
    for share in (0.9, 0.8, 0.7, 0.6):
        if len(even := wrapped(insets, share * width, room)) == len(lines):
            lines = even
    used = max((sum(map(room, line)) for line in lines), default=0)
    for line in lines:
        spare = (used - sum(map(room, line))) / len(line)
        rows.append(_row(line, MARGIN + spare / 2, 2 * MARGIN + spare, padding=MARGIN))
    return rows or [_row([_math("0")])]


def equation(
    heading: Heading, entries: Sequence[Entry], graphs: Sequence[Picture], width: float, *, captions: bool
) -> list[Picture]:
    """Rows that read: left side = factor graph [multiplicity] + ..., and then the conditions."""
    indent = min(FONT_SIZE, width / 20)
    items = [_within(_row([_math(heading.left_side), _math(heading.relation)]), width - indent - _SPACE)]
    for number, (entry, graph) in enumerate(zip(entries, graphs, strict=True)):
        parts = [_math("+")] if number else []
        parts += [_math(*entry.factor)] if entry.factor else []
        corner, far = graph.box
        under = [Text(entry.id, complex((corner + far).real / 2, far.imag + 13), _CAPTION_SIZE)] * captions
        parts.append(Inset(Picture((Inset(graph), *under)), -0.5j * (corner + far).imag))
        parts += [_math(f"[{entry.multiplicity}]")] if entry.multiplicity > 1 else []
        items.append(_within(_row(parts), width - indent - _SPACE))
    items += [] if entries else [_math("0")]
    lines = wrapped(items, width - indent, lambda item: _width(item) + _SPACE)
    rows = [_row(line, indent * (number > 0), padding=_SPACE) for number, line in enumerate(lines)]
    return [*rows, *_conditions(heading, width, indent)]


def paged(rows: Sequence[Picture], height: float = math.inf) -> list[Picture]:
    """Pages of one width, none higher than `height`."""
    width = max(row.box[1].real for row in rows)
    insets = [Inset(row, scale=min(1.0, height / row.size.imag)) for row in rows]
    pages = []
    for members in wrapped(insets, height, lambda inset: inset.scale * inset.picture.size.imag):
        placed, y = [], 0.0
        for inset in members:
            top, bottom = (corner.imag for corner in inset.extent())
            placed.append(Inset(inset.picture, 1j * (y - top), inset.scale))
            y += bottom - top
        pages.append(Picture(tuple(placed), frame=(0j, complex(width))))
    return pages


def _heading(heading: Heading, width: float) -> Iterator[Picture]:
    left_side = Inset(Picture((Math((heading.left_side,), size=22),)))
    lines = _lines(heading.summary, width - _width(left_side) - 16, _NOTE_SIZE)
    texts = [Text(line, 17j * number, _NOTE_SIZE, is_centred=False) for number, line in enumerate(lines)]
    yield _row([_within(_row([left_side, Inset(Picture(tuple(texts)))], gap=12), width)], padding=4)


def _conditions(heading: Heading, width: float, indent: float) -> Iterator[Picture]:
    pieces = map(word_as_math, words("; ".join(heading.conditions)))
    for line in wrapped(pieces, (width - indent) / _NOTE_SIZE, lambda piece: tex_width(piece) + 2 * THIN_SPACE):
        note = Picture((Math(tuple(line), 0j, _NOTE_SIZE, GREY, are_words=True),), frame=(-11j, 4j))
        yield _row([_within(note, width - indent)], indent, padding=1)


def _lines(text: str, room: float, size: float) -> list[str]:
    return textwrap.wrap(text, max(int(room / (LETTER_WIDTH * size)), 8))


def _math(*pieces: str) -> Inset:
    return Inset(Picture((Math(pieces, 1j * _AXIS),)))


def _width(inset: Inset) -> float:
    return inset.scale * inset.picture.size.real


def _within(picture: Picture, room: float) -> Inset:
    """Shrunk, if it is too wide."""
    return Inset(picture, scale=min(1.0, room / picture.size.real))


def _row(insets: Iterable[Inset], x: float = 0.0, gap: float = _SPACE, padding: float = 0.0) -> Picture:
    """Side by side from `x` on, each at the height that it has."""
    placed = []
    for inset in insets:
        left = inset.scale * inset.picture.box[0].real
        placed.append(Inset(inset.picture, complex(x - left, inset.at.imag), inset.scale))
        x += _width(inset) + gap
    corner, far = Picture(tuple(placed)).box
    return Picture(tuple(placed), frame=(1j * (corner.imag - padding), 1j * (far.imag + padding)))
