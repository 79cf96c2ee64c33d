"""What is to be drawn, before it has any coordinates."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

# An end is only its label, a circle holds its label, and the others are marks with the label beside them.
Mark = Literal["end", "circle", "dot", "ring", "square", "diamond"]
Style = Literal["solid", "dashed", "band"]


@dataclass(frozen=True)
class SketchNode:
    mark: Mark
    label: str = ""  # LaTeX
    column: int | None = None  # given for all nodes or none; columns run from left to right


@dataclass(frozen=True)
class Line:
    start: int
    end: int
    style: Style = "solid"


@dataclass(frozen=True)
class Sketch:
    """A connected graph. Each end has one line, and the first end goes to the top left."""

    nodes: tuple[SketchNode, ...]
    lines: tuple[Line, ...]

    @cached_property
    def bundles(self) -> dict[tuple[int, int], list[Style]]:
        """The parallel lines between each pair of nodes."""
        bundles: dict[tuple[int, int], list[Style]] = {}
        for line in self.lines:
            bundles.setdefault((min(line.start, line.end), max(line.start, line.end)), []).append(line.style)
        return bundles

    @cached_property
    def ends(self) -> list[int]:
        return [number for number, node in enumerate(self.nodes) if node.mark == "end"]

    def neighbours(self, node: int) -> list[int]:
        return [b if a == node else a for a, b in self.bundles if node in (a, b)]


@dataclass(frozen=True)
class Entry:
    """A sketch, and what is written around it. Formulas are LaTeX, in the pieces between which they may break."""

    sketch: Sketch
    id: str
    title: str  # the formula as plain text
    formula: tuple[str, ...]
    factor: tuple[str, ...]  # what the drawing is multiplied by; it is never negative
    caption: str
    multiplicity: int
    definitions: tuple[str, ...]  # of the symbols and lines that it brings in; words, with $math$ among them


@dataclass(frozen=True)
class Heading:
    """What is said of a whole sum."""

    left_side: str  # LaTeX, as is the relation
    relation: str
    summary: str  # plain text
    notes: tuple[str, ...]  # words, with $math$ among them
