"""A sketch as a picture: its lines, its marks, and labels where there is room."""

import cmath
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from cumulantnet._base.progress import progress
from cumulantnet.diagrams.draw.clutter import LEAST_ANGLE, fan
from cumulantnet.diagrams.draw.layout import Positions, lay_out
from cumulantnet.diagrams.draw.picture import FILL, INK, MARK, PAPER, Curve, Disc, Math, Picture, Polygon, Shape
from cumulantnet.diagrams.draw.sketch import Sketch, SketchNode
from cumulantnet.diagrams.draw.typesetting import typeset

_LINE = 46  # pixels
_RADIUS = 10.5
_BATCH = 50  # sketches for one call of Graphviz
_SIDES = np.exp(1j * math.tau * np.arange(24) / 24)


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
        widest = fan(len(styles)) * min(_room(sketch, at, a, b), _room(sketch, at, b, a))
        for style, angle in zip(styles, np.linspace(-widest, widest, len(styles)).tolist(), strict=True):
            reach = (at[b] - at[a]) / (3 * math.cos(angle / 2) ** 2)
            points = at[a], at[a] + reach * cmath.rect(1, angle), at[b] - reach * cmath.rect(1, -angle), at[b]
            if style == "band":
                yield from (Curve(points, INK, 7), Curve(points, FILL, 4.4))
            else:
                yield Curve(points, is_dashed=style == "dashed")


def _room(sketch: Sketch, at: Positions, node: int, towards: int) -> float:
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
