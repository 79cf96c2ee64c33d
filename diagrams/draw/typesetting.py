"""LaTeX as outlines in Computer Modern, so that a drawing needs no fonts and no TeX; and where its lines break."""

import re
from collections.abc import Callable, Iterable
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


def wrapped(items: Iterable[Item], room: float, width: Callable[[Item], float]) -> list[list[Item]]:
    """The items in lines, each as full as `room` allows. An item that is too wide has a line to itself."""
    lines: list[list[Item]] = []
    left = 0.0
    for item in items:
        if not lines or width(item) > left:
            lines.append([])
            left = room
        lines[-1].append(item)
        left -= width(item)
    return lines
