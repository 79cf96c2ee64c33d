"""Diagrams as SVG: outputs outside, marked vertices, cumulants as circles, and the term underneath."""

import cmath
import html
import itertools
import math
import re
from collections.abc import Sequence

from cumulantnet._base.family import Family
from cumulantnet.diagrams.diagram import INDICES, Diagram
from cumulantnet.diagrams.formulas import coupling_latex, formula, vertex_latex
from cumulantnet.diagrams.layout import Positions, Skeleton, lay_out
from cumulantnet.diagrams.typesetting import EM, typeset

# Lengths are in pixels.
_EDGE = 46
_RADIUS = 10.5
_MARGIN = 12
_FORMULA_SIZE = 17
_FORMULA_GAP = 0.17  # between factors, in ems
_FORMULA_HEIGHT = 42
_CAPTION_HEIGHT = 16
_SHEET_WIDTH = 1100
_INK, _MARK, _FILL, _GREY = "#1b1f27", "#b4342a", "#e6edf6", "#626b79"
_SANS = 'font-family="Helvetica, Arial, sans-serif"'


class Svg(str):
    """The text of an SVG file. Notebooks show it as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


class _Canvas:
    """Elements, and the box around them."""

    def __init__(self) -> None:
        self.elements: list[str] = []
        self._xs: list[float] = []
        self._ys: list[float] = []

    def add(self, element: str, centre: complex, half_size: complex = 0j) -> None:
        self.elements.append(element)
        self._xs += [centre.real - half_size.real, centre.real + half_size.real]
        self._ys += [centre.imag - half_size.imag, centre.imag + half_size.imag]

    def box(self) -> tuple[float, float, float, float]:
        return min(self._xs), min(self._ys), max(self._xs), max(self._ys)

    def math(self, latex: str, centre: complex, size: float, colour: str = _INK) -> None:
        """Typeset with the middle of the ink at `centre`."""
        outline = typeset(latex)
        middle = complex(outline.left + outline.right, outline.top + outline.bottom) * size / 2
        origin = centre - middle
        transform = f"translate({_xy(origin)}) scale({size / EM:g})"
        self.add(
            f'<path fill="{colour}" transform="{transform}" d="{outline.path}"/>',
            centre,
            complex(outline.width, outline.bottom - outline.top) * size / 2,
        )

    def label(self, latex: str, anchor: complex, direction: complex, size: float, colour: str = _INK) -> None:
        """Typeset just clear of `anchor`."""
        outline = typeset(latex)
        clear = complex(direction.real * outline.width, direction.imag * (outline.bottom - outline.top)) * size / 2
        self.math(latex, anchor + clear, size, colour)

    def product(self, pieces: Sequence[str], baseline: complex) -> None:
        """Factors side by side, centred on a point of their baseline."""
        outlines = [typeset(piece) for piece in pieces]
        x = -(sum(outline.width + _FORMULA_GAP for outline in outlines) - _FORMULA_GAP) / 2
        for piece, outline in zip(pieces, outlines, strict=True):
            middle = complex(x + outline.width / 2, (outline.top + outline.bottom) / 2)
            self.math(piece, baseline + middle * _FORMULA_SIZE, _FORMULA_SIZE)
            x += outline.width + _FORMULA_GAP


def draw(
    diagrams: Sequence[Diagram],
    family: Family,
    repeats: Sequence[tuple[int, ...]] | None = None,
    *,
    captions: bool = True,
) -> list[Svg]:
    """One drawing a diagram. `repeats` gives the powers of the activation that its outputs carry."""
    skeletons = [Skeleton.of(diagram) for diagram in diagrams]
    all_powers = repeats or [(1,) * diagram.order for diagram in diagrams]
    drawings = []
    for diagram, skeleton, at, powers in zip(diagrams, skeletons, lay_out(skeletons), all_powers, strict=True):
        canvas = _Canvas()
        _draw_graph(canvas, diagram, skeleton, {node: _EDGE * point for node, point in at.items()}, family, powers)
        left, _, right, bottom = canvas.box()
        middle = (left + right) / 2
        term = formula(diagram, family, powers)
        sign, *pieces = term.pieces()
        canvas.product(pieces if sign == "+" else ["-", *pieces], complex(middle, bottom + 32))
        canvas.add("", complex(middle, bottom + _FORMULA_HEIGHT))
        if captions:
            count = diagram.multiplicity
            factor = "1/k!" if diagram.is_summed_edge else diagram.weight
            caption = f"{diagram.id} · factor {factor} · {count:,} term{'s' * (count > 1)}"
            y = bottom + _FORMULA_HEIGHT + _CAPTION_HEIGHT
            canvas.add(_text(caption, complex(middle, y), 10.5, "middle"), complex(middle, y), 2.7 * len(caption))
        drawings.append(_document(canvas, term.text().removeprefix("+ ")))
    return drawings


def sheet(drawings: Sequence[Svg], left_side: str, summary: str) -> Svg:
    """The drawings in rows under a heading, with the formulas of a row on one line."""
    sizes = [complex(*map(float, re.findall(r'width="(.*?)" height="(.*?)"', svg)[0])) for svg in drawings]
    cell = max((size.real for size in sizes), default=1.0) + _MARGIN
    most = max(1, int(_SHEET_WIDTH // cell), int(math.sqrt(len(drawings)) * 0.7))
    columns = math.ceil(len(drawings) / math.ceil(len(drawings) / most)) if drawings else 1
    canvas = _Canvas()
    canvas.label(left_side, 0j, 1 + 0j, 22)
    start = complex(canvas.box()[2] + 16, 5)
    canvas.add(_text(summary, start, 13, "start"), start + 3.3 * len(summary), 3.3 * len(summary))
    y = 26.0
    for first in range(0, len(drawings), columns):
        row = list(zip(drawings[first : first + columns], sizes[first : first + columns], strict=True))
        y += max(size.imag for _, size in row) + _MARGIN
        for column, (svg, size) in enumerate(row):
            corner = complex((column + 0.5) * cell - size.real / 2, y - size.imag)
            canvas.add(f'<g transform="translate({_xy(corner)})">{svg}</g>', corner + size / 2, size / 2)
    return _document(canvas, summary)


def _draw_graph(
    canvas: _Canvas,
    diagram: Diagram,
    skeleton: Skeleton,
    at: Positions,
    family: Family,
    powers: tuple[int, ...],
) -> None:
    for (a, b), count in skeleton.lines.items():
        _draw_lines(canvas, at[a], at[b], count, summed=diagram.is_summed_edge and b[0] == "c")
    for e, cumulant in enumerate(diagram.cumulants):
        centre = at[f"c{e}"]
        circle = f'<circle cx="{centre.real:.1f}" cy="{centre.imag:.1f}" r="{_RADIUS}"'
        canvas.add(f'{circle} fill="{_FILL}" stroke="{_INK}" stroke-width="1.3"/>', centre, _RADIUS * (1 + 1j))
        canvas.math({1: r"\mu", 2: r"\Sigma"}.get(sum(cumulant), str(sum(cumulant))), centre, 14)
    for i, legs in enumerate(diagram.legs):
        end = at[f"o{i}"]
        outwards = _unit(end - at[skeleton.neighbours(f"o{i}")[0]])
        canvas.label(INDICES[i] * powers[i], end + 5 * outwards, outwards, 17)
        if (vertex := f"v{i}") in at:
            canvas.add(_marker(diagram, at[vertex]), at[vertex], 6 + 6j)
            name = _bare_name(family, legs) if diagram.form == "bare" else vertex_latex(legs, powers[i])
            name = vertex_latex("k", powers[i]) if diagram.is_summed_edge else name
            side = _free_side(skeleton, at, vertex)
            canvas.label(name, at[vertex] + 9 * side, side, 14, _MARK)


def _draw_lines(canvas: _Canvas, start: complex, end: complex, count: int, *, summed: bool) -> None:
    """Parallel lines bow apart. A summed edge is a band."""
    normal = 1j * _unit(end - start)
    for line in range(count):
        bow = normal * (line - (count - 1) / 2) * min(19, 36 / max(count - 1, 1))
        first, second = start + 0.2 * (end - start) + bow * 1.5, start + 0.75 * (end - start) + bow * 1.5
        path = f'<path fill="none" d="M{_xy(start)}C{_xy(first)} {_xy(second)} {_xy(end)}"'
        strokes = [(_INK, 7), (_FILL, 4.4)] if summed else [(_INK, 1.3)]
        for colour, width in strokes:
            canvas.add(f'{path} stroke="{colour}" stroke-width="{width}"/>', (start + end) / 2 + bow * 1.15)


def _marker(diagram: Diagram, at: complex) -> str:
    """A dot for a bare vertex, a square for a dressed one and a diamond for a general one."""
    if diagram.form == "bare":
        return f'<circle cx="{at.real:.1f}" cy="{at.imag:.1f}" r="4" fill="{_MARK}"/>'
    corner = 4.5 + 4.5j if diagram.form == "dressed" else 7
    return f'<polygon points="{" ".join(_xy(at + corner * 1j**turn) for turn in range(4))}" fill="{_MARK}"/>'


def _bare_name(family: Family, legs: int) -> str:
    """The coupling, where it is the whole coefficient."""
    (factor, names), *others = family.coefficients[legs]
    return coupling_latex(names[0]) if factor == 1 and len(names) == 1 and not others else f"c_{{{legs}}}"


def _free_side(skeleton: Skeleton, at: Positions, vertex: str) -> complex:
    """The middle of the widest gap between the lines at a vertex; upwards if there is a choice."""
    angles = []
    for other in skeleton.neighbours(vertex):
        fan = 0.9 * (skeleton.lines.get((vertex, other), 1) > 1)
        angles += [(cmath.phase(at[other] - at[vertex]) + turn) % math.tau for turn in (-fan, 0, fan)]
    angles.sort()
    gaps = itertools.pairwise([*angles, angles[0] + math.tau])
    low, high = max(gaps, key=lambda gap: gap[1] - gap[0] - 0.2 * math.sin(sum(gap) / 2))
    return cmath.rect(1, (low + high) / 2)


def _unit(vector: complex) -> complex:
    return cmath.rect(1, cmath.phase(vector))


def _xy(point: complex) -> str:
    return f"{point.real:.1f},{point.imag:.1f}"


def _text(text: str, at: complex, size: float, anchor: str) -> str:
    place = f'x="{at.real:.1f}" y="{at.imag:.1f}" text-anchor="{anchor}"'
    return f'<text {place} {_SANS} font-size="{size}" fill="{_GREY}">{html.escape(text)}</text>'


def _document(canvas: _Canvas, title: str) -> Svg:
    left, top, right, bottom = canvas.box()
    width, height = math.ceil(right - left) + 2 * _MARGIN, math.ceil(bottom - top) + 2 * _MARGIN
    size = f'width="{width}" height="{height}"'
    return Svg(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" role="img">'
        f'<title>{html.escape(title)}</title><rect {size} fill="#fff"/>'
        f'<g transform="translate({_xy(complex(_MARGIN - left, _MARGIN - top))})">'
        f"{''.join(canvas.elements)}</g></svg>"
    )
