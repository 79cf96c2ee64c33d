"""How hard a layout is to read. Lengths are in units of one line, and many layouts are judged at once."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from cumulantnet.diagrams.draw.sketch import Sketch

Points = NDArray[np.complex128]  # (..., nodes)
Scores = NDArray[np.float64]
LEAST_ANGLE = 0.5  # between lines of different bundles, where they leave a node
_STUB = 0.6  # from a mark to its end


def fan(count: int) -> float:
    """The angle by which the outer ones of so many parallel lines turn away from the middle."""
    return min(0.3 + 0.22 * (count - 1), 1.25) if count > 1 else 0.0


def natural_lengths(sketch: Sketch) -> list[float]:
    """One for each bundle. More lines need more room."""
    marks = [{sketch.nodes[a].mark, sketch.nodes[b].mark} for a, b in sketch.bundles]
    return [
        _STUB if "end" in pair and "circle" not in pair else 0.7 + 0.15 * min(len(styles), 9)
        for pair, styles in zip(marks, sketch.bundles.values(), strict=True)
    ]


class Clutter:
    """The penalties of one sketch."""

    def __init__(self, sketch: Sketch) -> None:
        pairs, nodes = list(sketch.bundles), range(len(sketch.nodes))
        self._starts, self._stops = np.array(pairs).T
        self._lengths = np.array(natural_lengths(sketch))
        counts = np.array([len(styles) for styles in sketch.bundles.values()])
        fans = np.array([fan(count) for count in counts])
        self._bulges = np.tan(fans / 2) / 2

        radii = np.array([{"circle": 0.4, "end": 0.3}.get(node.mark, 0.25) for node in sketch.nodes])
        self._clearances = radii[:, None] * 0.6 + 0.17
        self._is_foreign = np.array([[node not in pair for pair in pairs] for node in nodes])
        self._near, self._far = np.triu_indices(len(nodes), 1)
        self._gaps = radii[self._near] + radii[self._far]

        self._meetings = np.outer(counts, counts) * np.array([[not {*p} & {*q} for q in pairs] for p in pairs]) / 2
        self._ends = np.array(sketch.ends)
        self._stems = np.array([sketch.neighbours(end)[0] for end in sketch.ends])

        corners, angles = [], []
        for node in nodes:
            around = [(sum(pair) - node, half) for pair, half in zip(pairs, fans, strict=True) if node in pair]
            room = min(1.0, 0.95 * math.tau / sum(2 * half + LEAST_ANGLE for _, half in around))
            for (first, one), (second, other) in itertools.combinations(around, 2):
                corners.append((node, first, second))
                angles.append(room * (one + other + LEAST_ANGLE))
        self._corners, self._angles = np.array(corners, dtype=int).reshape(-1, 3).T, np.array(angles)

    def crowding(self, at: Points) -> Scores:
        """Zero unless a node is close to another or to a line, or lines leave a node side by side. It is smooth."""
        starts, lines = self._lines(at)
        along = (at[..., None] - starts[..., None, :]) / lines[..., None, :]
        lengths, inside = np.abs(lines)[..., None, :], np.clip(along.real, 0, 1)
        bulges = self._bulges * lengths * 4 * inside * (1 - inside)
        grazes = (self._clearances + bulges - np.abs(along - inside) * lengths) * self._is_foreign
        squeezes = self._gaps - np.abs(at[..., self._near] - at[..., self._far])
        corner, first, second = (at[..., nodes] for nodes in self._corners)
        narrows = self._angles - np.abs(np.angle((first - corner) * (second - corner).conj()))
        crowding: Scores = 60 * (_excess(grazes).sum(-1) + _excess(squeezes)) + 20 * _excess(narrows)
        return crowding

    def strain(self, at: Points) -> Scores:
        """Least for lines of their natural length, and for angles that are spread out."""
        corner, first, second = (at[..., nodes] for nodes in self._corners)
        cosines = np.cos(np.angle((first - corner) * (second - corner).conj()))
        stretches = np.abs(self._lines(at)[1]) - self._lengths
        strain: Scores = 0.4 * (stretches**2).sum(-1) + 0.03 * ((1 + cosines) ** 2).sum(-1)
        return strain

    def tangles(self, at: Points) -> Scores:
        """For each crossing, more if it is flat, and for each end that is boxed in."""
        starts, lines = self._lines(at)
        own, other, sines = _intersections(starts, lines, starts, lines)
        crosses = (own > 0) & (own < 1) & (other > 0) & (other < 1)
        ends = at[..., self._ends]
        ahead, other, _ = _intersections(ends, ends - at[..., self._stems], starts, lines)
        boxed = ((ahead > 1e-6) & (other > 0) & (other < 1)).any(-1)
        tangles: Scores = (crosses * self._meetings * (2 - sines**2)).sum((-2, -1)) + 4 * boxed.sum(-1)
        return tangles

    def total(self, at: Points) -> Scores:
        return self.crowding(at) + self.strain(at) + self.tangles(at)

    def _lines(self, at: Points) -> tuple[Points, Points]:
        starts = at[..., self._starts]
        return starts, at[..., self._stops] - starts + 1e-9


def _excess(values: Scores) -> Scores:
    total: Scores = (np.maximum(values, 0) ** 2).sum(-1)
    return total


def _intersections(starts: Points, lines: Points, other_starts: Points, others: Points) -> tuple[Scores, ...]:
    """For each line and each other one: how far along either they meet, and the sine of their angle."""
    lines, others = lines[..., :, None], others[..., None, :]
    offsets = other_starts[..., None, :] - starts[..., :, None]
    areas = (lines.conj() * others).imag
    areas = np.where(np.abs(areas) < 1e-6, np.inf, areas)  # parallel lines meet nowhere
    sines = np.sin(np.angle(lines.conj() * others))
    return (offsets.conj() * others).imag / areas, (offsets.conj() * lines).imag / areas, sines
