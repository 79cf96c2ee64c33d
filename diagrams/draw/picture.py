"""The few shapes that every format can draw. Points are complex numbers, in pixels, and y grows downwards.

LaTeX becomes outlines in Computer Modern, so that a drawing needs no fonts and no TeX.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from cumulantnet._base.errors import CumulantNetError

if TYPE_CHECKING:
    from matplotlib.path import Path

Item = TypeVar("Item")
EM = 200  # outlines are in units of 1/200 em
THIN_SPACE = 0.17  # between factors, in ems
# TeX sets indices in a wider cut of the font than matplotlib does, and pads them.
_TEX_STRETCH, _TEX_PADDING = 1.12, 0.15
FONT_SIZE = 17.0
POINT = FONT_SIZE / 10  # pixels; formulas come out in 10 pt
MARGIN = 12
INK, MARK, FILL, GREY, PAPER = "#1b1f27", "#b4342a", "#e6edf6", "#626b79", "#ffffff"
DASHES = (4.0, 2.6)
LETTER_WIDTH = 0.55  # of plain text, on average, in ems


@dataclass(frozen=True)
class Outline:
    """Glyphs with the baseline at y = 0, and the box of their ink in ems. y grows downwards."""

    path: "Path"
    left: float
    right: float
    top: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @cached_property
    def svg(self) -> str:
        """As SVG path data."""
        commands = {1: "M", 2: "L", 3: "Q", 4: "C"}
        return "".join(
            commands[int(code)] + " ".join(str(round(each)) for each in points) if int(code) in commands else "Z"
            for points, code in self.path.iter_segments(simplify=False)
        )


def typeset(latex: str) -> Outline:
    return lettering(f"${latex}$", is_math=True)


@lru_cache(maxsize=8192)
def lettering(text: str, *, is_math: bool = False) -> Outline:
    from matplotlib.font_manager import FontProperties
    from matplotlib.path import Path
    from matplotlib.textpath import text_to_path

    font = FontProperties(family="DejaVu Sans", math_fontfamily="cm")
    try:
        vertices, codes = text_to_path.get_text_path(font, text, ismath=is_math)
    except ValueError as error:
        raise CumulantNetError(f"cannot typeset {text}") from error
    points = np.array(vertices) * [1, -1] / text_to_path.FONT_SCALE
    ink = points[np.array(codes) != Path.CLOSEPOLY]
    (left, top), (right, bottom) = ink.min(axis=0).tolist(), ink.max(axis=0).tolist()
    return Outline(Path(points * EM, codes), left, right, top, bottom)


def tex_width(latex: str) -> float:
    """In ems, and no less than TeX needs."""
    return _TEX_STRETCH * typeset(latex).width + _TEX_PADDING


def words(sentence: str) -> list[str]:
    """Math between dollar signs stays in one word."""
    return re.findall(r"(?:\$[^$]*\$|[^\s$])+", sentence)


def word_as_math(word: str) -> str:
    parts = word.split("$")
    return "".join(part if number % 2 else rf"\mathrm{{{part}}}" for number, part in enumerate(parts) if part)


def wrapped(items: Iterable[Item], space: float, width: Callable[[Item], float]) -> list[list[Item]]:
    """The items in lines, each as full as `space` allows. An item that is too wide has a line to itself."""
    lines: list[list[Item]] = []
    left = 0.0
    for item in items:
        if not lines or width(item) > left:
            lines.append([])
            left = space
        lines[-1].append(item)
        left -= width(item)
    return lines


@dataclass(frozen=True)
class Curve:
    """A cubic Bezier curve."""

    points: tuple[complex, complex, complex, complex]
    colour: str = INK
    width: float = 1.3
    is_dashed: bool = False

    def along(self, steps: int) -> list[complex]:
        a, b, c, d = self.points
        shares = ((step / steps, 1 - step / steps) for step in range(steps + 1))
        return [a * u**3 + 3 * t * u * (b * u + c * t) + d * t**3 for t, u in shares]

    def extent(self) -> list[complex]:
        return self.along(4)


@dataclass(frozen=True)
class Disc:
    centre: complex
    radius: float
    fill: str
    rim: str | None = None

    RIM_WIDTH = 1.3

    def extent(self) -> list[complex]:
        return [self.centre + (self.radius + self.RIM_WIDTH) * corner for corner in (1 + 1j, -1 - 1j)]


@dataclass(frozen=True)
class Polygon:
    corners: tuple[complex, ...]
    fill: str

    def extent(self) -> list[complex]:
        return list(self.corners)


@dataclass(frozen=True)
class Math:
    """Pieces of LaTeX side by side, centred on a point of their baseline. Words start there instead."""

    pieces: tuple[str, ...]
    at: complex = 0j
    size: float = FONT_SIZE
    colour: str = INK
    are_words: bool = False

    @property
    def gap(self) -> float:
        return THIN_SPACE * (2 if self.are_words else 1)

    def outlines(self) -> Iterator[tuple[Outline, complex]]:
        """Each piece, and where its origin goes."""
        outlines = [typeset(piece) for piece in self.pieces]
        x = 0.0 if self.are_words else -(sum(outline.width + self.gap for outline in outlines) - self.gap) / 2
        for outline in outlines:
            yield outline, self.at + (x - outline.left) * self.size
            x += outline.width + self.gap

    def extent(self) -> list[complex]:
        width = sum(tex_width(piece) + self.gap for piece in self.pieces) - self.gap
        top, bottom = min(typeset(p).top for p in self.pieces), max(typeset(p).bottom for p in self.pieces)
        start = self.at - self.size * width / 2 * (not self.are_words)
        return [start + self.size * 1j * top, start + self.size * complex(width, bottom)]


@dataclass(frozen=True)
class Text:
    """Plain grey text, which is centred on a point of its baseline or starts there."""

    text: str
    at: complex
    size: float
    is_centred: bool = True

    def extent(self) -> list[complex]:
        width = LETTER_WIDTH * len(self.text)
        start = self.at - self.size * width / 2 * self.is_centred
        return [start - self.size * 0.8j, start + self.size * complex(width, 0.25)]


@dataclass(frozen=True)
class Inset:
    """A picture within another, with its origin at `at`."""

    picture: "Picture"
    at: complex = 0j
    scale: float = 1.0

    def extent(self) -> list[complex]:
        return [self.at + self.scale * corner for corner in self.picture.box]


Shape = Curve | Disc | Polygon | Math | Text


@dataclass(frozen=True)
class Picture:
    """One with a title can stand alone. `frame` holds points that its box must include."""

    parts: tuple[Shape | Inset, ...]
    title: str | None = None
    frame: tuple[complex, ...] = ()

    @cached_property
    def box(self) -> tuple[complex, complex]:
        """The top left and the bottom right corner."""
        return bounds([*self.frame, *(point for part in self.parts for point in part.extent())])

    @property
    def size(self) -> complex:
        return self.box[1] - self.box[0]

    def shapes(self, at: complex = 0j, scale: float = 1.0) -> Iterator[tuple[Shape, complex, float]]:
        """Every shape, with the origin and the scale of the inset that it lies in."""
        for part in self.parts:
            if isinstance(part, Inset):
                yield from part.picture.shapes(at + scale * part.at, scale * part.scale)
            else:
                yield part, at, scale


def bounds(points: Iterable[complex]) -> tuple[complex, complex]:
    xs, ys = zip(*((point.real, point.imag) for point in points), strict=True)
    return complex(min(xs), min(ys)), complex(max(xs), max(ys))
