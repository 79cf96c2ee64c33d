"""A sketch as a picture, with its caption; pictures in the rows of a sheet or of an equation; and rows on pages."""

import cmath
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cumulantnet._base.progress import progress
from cumulantnet.diagrams.draw.layout import LEAST_ANGLE, Positions, fan, lay_out
from cumulantnet.diagrams.draw.picture import (
    FILL,
    FONT_SIZE,
    GREY,
    INK,
    LETTER_WIDTH,
    MARGIN,
    MARK,
    PAPER,
    THIN_SPACE,
    Curve,
    Disc,
    Inset,
    Math,
    Picture,
    Polygon,
    Shape,
    Text,
    tex_width,
    typeset,
    word_as_math,
    words,
    wrapped,
)
from cumulantnet.diagrams.draw.sketch import Entry, Heading, Sketch, SketchNode

_LINE = 46  # pixels
_RADIUS = 10.5
_BATCH = 50  # sketches for one call of Graphviz
_SIDES = np.exp(1j * math.tau * np.arange(24) / 24)
_NOTE_WIDTH = 300
_FORMULA_WIDTH = 260  # pixels; a formula may be this wide even under a narrower drawing
_CAPTION_SIZE, _NOTE_SIZE = 10.5, 13.0
_AXIS = 0.25 * FONT_SIZE  # the height of a minus sign
_SPACE = 6  # between the parts of an equation


def draw(sketches: Sequence[Sketch]) -> list[Picture]:
    pictures = []
    with progress("Drawing diagrams", total=len(sketches)) as task:
        for start in range(0, len(sketches), _BATCH):
            batch = sketches[start : start + _BATCH]
            for sketch, at in zip(batch, lay_out(batch), strict=True):
                pictures.append(_picture(sketch, [_LINE * point for point in at]))
                task.advance()
    return pictures


def _picture(sketch: Sketch, at: Positions) -> Picture:
    curves = list(_curves(sketch, at))
    shapes: list[Shape] = [*curves]
    taken = [point for curve in curves for point in curve.along(12)]
    beside = []
    for number, (node, point) in enumerate(zip(sketch.nodes, at, strict=True)):
        if node.mark == "circle":
            shapes += [Disc(point, _RADIUS, FILL, INK), _centred(node.label, point, 14)]
            taken += (point + _RADIUS * _SIDES).tolist()
        elif node.mark == "end":
            outwards = cmath.rect(1, cmath.phase(point - at[sketch.neighbours(number)[0]]))
            half = _half_size(node.label, 17)
            centre = point + 4 * outwards + complex(outwards.real * half.real, outwards.imag * half.imag)
            shapes.append(_centred(node.label, centre, 17))
            taken += [centre - half, centre, centre + half]
        else:
            shapes.append(_mark(node, point))
            beside += [(node.label, point)] if node.label else []
    for label, point in beside:
        centre, half = _free_spot(label, point, taken), _half_size(label, 14)
        shapes.append(_centred(label, centre, 14, MARK))
        taken += [centre + corner for corner in (half, -half, half.conjugate(), -half.conjugate(), 0)]
    return Picture(tuple(shapes))


def _curves(sketch: Sketch, at: Positions) -> Iterator[Curve]:
    """Parallel lines are arcs of circles."""
    for (a, b), styles in sketch.bundles.items():
        widest = fan(len(styles)) * min(_fan_share(sketch, at, a, b), _fan_share(sketch, at, b, a))
        for style, angle in zip(styles, np.linspace(-widest, widest, len(styles)).tolist(), strict=True):
            reach = (at[b] - at[a]) / (3 * math.cos(angle / 2) ** 2)
            points = at[a], at[a] + reach * cmath.rect(1, angle), at[b] - reach * cmath.rect(1, -angle), at[b]
            if style == "band":
                yield from (Curve(points, INK, 7), Curve(points, FILL, 4.4))
            else:
                yield Curve(points, is_dashed=style == "dashed")


def _fan_share(sketch: Sketch, at: Positions, node: int, towards: int) -> float:
    """The share of its fan that a bundle may take at a node, without running into the bundles beside it."""
    fans = {other: fan(len(sketch.bundles[min(node, other), max(node, other)])) for other in sketch.neighbours(node)}
    own, direction = fans.pop(towards), at[towards] - at[node]
    shares = (
        abs(cmath.phase((at[other] - at[node]) * direction.conjugate())) / (own + theirs + 0.8 * LEAST_ANGLE)
        for other, theirs in fans.items()
    )
    return min(itertools.chain([1.0], shares))


def _mark(node: SketchNode, at: complex) -> Shape:
    if node.mark == "dot":
        return Disc(at, 4, MARK)
    if node.mark == "ring":
        return Disc(at, 2.6, PAPER, MARK)
    corner = 4.5 + 4.5j if node.mark == "square" else 7
    return Polygon(tuple(at + corner * 1j**turn for turn in range(4)), MARK)


def _half_size(latex: str, size: float) -> complex:
    outline = typeset(latex)
    return complex(outline.width, outline.bottom - outline.top) * size / 2


def _centred(latex: str, centre: complex, size: float, colour: str = INK) -> Math:
    outline = typeset(latex)
    return Math((latex,), centre - 0.5j * size * (outline.top + outline.bottom), size, colour)


def _free_spot(latex: str, mark: complex, taken: list[complex]) -> complex:
    """Where a label beside a mark is farthest from all else: close to the mark and upwards, if there is a choice."""
    half = _half_size(latex, 14)
    distances = np.array([9, 14, 20])[:, None]
    centres = mark + distances * _SIDES + _SIDES.real * half.real + 1j * _SIDES.imag * half.imag
    offsets = np.array(taken) - centres[..., None]
    across, up = np.maximum(np.abs(offsets.real) - half.real, 0), np.maximum(np.abs(offsets.imag) - half.imag, 0)
    clearances = np.hypot(across, up).min(-1)
    scores = np.minimum(clearances, 3) + 0.15 * clearances - 0.2 * distances - 0.1 * _SIDES.imag
    return complex(centres.flat[scores.round(2).argmax()])


def captioned(entry: Entry, graph: Picture, *, formula: bool = True, caption: bool = True) -> Picture:
    """The graph above its formula and its caption. The origin is below the graph's middle."""
    corner, far = graph.box
    space = max(graph.size.real, _FORMULA_WIDTH)
    parts: list[Shape | Inset] = [Inset(graph, -complex((corner + far).real / 2, far.imag))]
    y = 4.0
    if formula:
        for line in wrapped(entry.formula, space / FONT_SIZE, lambda piece: tex_width(piece) + THIN_SPACE):
            parts.append(Math(tuple(line), 1j * (y + 26)))
            y += 33
        y += 3
    if caption:
        for text in _lines(entry.caption, space, _CAPTION_SIZE):
            y += 14
            parts.append(Text(text, 1j * y, _CAPTION_SIZE))
    return Picture(tuple(parts), entry.title, (1j * y,))


def sheet_rows(heading: Heading | None, drawings: Sequence[Picture], width: float) -> list[Picture]:
    """Rows of about equal length, in which the formulas stand on one line."""
    rows = list(_heading(heading, width)) if heading else []
    insets = [_within(drawing, width - 2 * MARGIN) for drawing in drawings]

    def space(inset: Inset) -> float:
        return _width(inset) + 2 * MARGIN

    lines = wrapped(insets, width, space)
    for share in (0.9, 0.8, 0.7, 0.6):
        if len(even := wrapped(insets, share * width, space)) == len(lines):
            lines = even
    used = max((sum(map(space, line)) for line in lines), default=0)
    for line in lines:
        spare = (used - sum(map(space, line))) / len(line)
        rows.append(_row(line, MARGIN + spare / 2, 2 * MARGIN + spare, padding=MARGIN))
    return rows or [_row([_math("0")])]


def equation_rows(
    heading: Heading, entries: Sequence[Entry], graphs: Sequence[Picture], width: float, *, captions: bool
) -> list[Picture]:
    """Rows that read: left side = factor graph [multiplicity] + ..."""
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
    return [_row(line, indent * (number > 0), padding=_SPACE) for number, line in enumerate(lines)]


def noted(picture: Picture, sentences: Sequence[str]) -> Picture:
    """With notes below it."""
    if not sentences:
        return picture
    (below,) = paged(list(note_rows(sentences, max(picture.size.real, _NOTE_WIDTH))))
    corner, far = picture.box
    place = complex((corner + far).real / 2 - below.size.real / 2, far.imag + _SPACE)
    return Picture((*picture.parts, Inset(below, place)), picture.title, picture.frame)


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


def note_rows(sentences: Iterable[str], width: float, indent: float = 0.0) -> Iterator[Picture]:
    """Each sentence once."""
    pieces = map(word_as_math, words("; ".join(dict.fromkeys(sentences))))
    for line in wrapped(pieces, (width - indent) / _NOTE_SIZE, lambda piece: tex_width(piece) + 2 * THIN_SPACE):
        note = Picture((Math(tuple(line), 0j, _NOTE_SIZE, GREY, are_words=True),), frame=(-11j, 4j))
        yield _row([_within(note, width - indent)], indent, padding=1)


def _lines(text: str, space: float, size: float) -> list[str]:
    return textwrap.wrap(text, max(int(space / (LETTER_WIDTH * size)), 8))


def _math(*pieces: str) -> Inset:
    return Inset(Picture((Math(pieces, 1j * _AXIS),)))


def _width(inset: Inset) -> float:
    return inset.scale * inset.picture.size.real


def _within(picture: Picture, space: float) -> Inset:
    """Shrunk, if it is too wide."""
    return Inset(picture, scale=min(1.0, space / picture.size.real))


def _row(insets: Iterable[Inset], x: float = 0.0, gap: float = _SPACE, padding: float = 0.0) -> Picture:
    """Side by side from `x` on, each at the height that it has."""
    placed = []
    for inset in insets:
        left = inset.scale * inset.picture.box[0].real
        placed.append(Inset(inset.picture, complex(x - left, inset.at.imag), inset.scale))
        x += _width(inset) + gap
    corner, far = Picture(tuple(placed)).box
    return Picture(tuple(placed), frame=(1j * (corner.imag - padding), 1j * (far.imag + padding)))
