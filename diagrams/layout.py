"""Where a diagram's nodes go. Graphviz proposes several layouts, and the clearest one is kept."""

import cmath
import itertools
import math
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.diagrams.diagram import Term

Positions = dict[str, complex]  # in units of one edge
_STUB = 0.6  # the length of the line from a marked vertex to its output
_FREE_STARTS = 4
_RINGS = 2
_STEPS = 250
_CHARGE = 0.06
_SLACK = 0.04  # the stiffness of lines between pinned outputs, where crowding matters more than length


@dataclass(frozen=True)
class Skeleton:
    """The drawn graph: output i ends at "o{i}", its marked vertex is "v{i}", and cumulants are "c{e}"."""

    order: int
    lines: dict[tuple[str, str], int]  # the number of parallel lines

    @classmethod
    def of(cls, term: Term) -> "Skeleton":
        lines = {}
        for i, legs in enumerate(term.legs):
            start = f"o{i}" if term.form == "bare" and legs == 1 else f"v{i}"
            if start != f"o{i}":
                lines[f"o{i}", start] = 1
            lines |= {(start, f"c{e}"): row[i] for e, row in enumerate(term.cumulants) if row[i]}
        return cls(term.order, lines)

    def length(self, a: str, b: str) -> float:
        return _STUB if b[0] == "v" else 0.7 + 0.15 * min(self.lines[a, b], 5)

    def neighbours(self, node: str) -> list[str]:
        return [b if a == node else a for a, b in self.lines if node in (a, b)]


def lay_out(skeletons: Sequence[Skeleton]) -> list[Positions]:
    proposals: list[list[Positions]] = [[{}] * _FREE_STARTS + list(_pins(skeleton)) for skeleton in skeletons]
    sources = [
        _dot(skeleton, pins, seed)
        for skeleton, all_pins in zip(skeletons, proposals, strict=True)
        for seed, pins in enumerate(all_pins, 1)
    ]
    layouts = iter(_neato(sources))
    chosen = []
    for skeleton, all_pins in zip(skeletons, proposals, strict=True):
        relaxed = _relaxed(skeleton, list(itertools.islice(layouts, len(all_pins))), all_pins)
        chosen.append(_upright(skeleton, min(relaxed, key=partial(_clutter, skeleton))))
    return chosen


def _dot(skeleton: Skeleton, pins: Positions, seed: int) -> str:
    nodes = "".join(f'{node} [pos="{at.real:.3f},{at.imag:.3f}!"];' for node, at in pins.items())
    edges = "".join(f"{a} -- {b} [len={skeleton.length(a, b):.2f}];" for a, b in skeleton.lines)
    return f"graph {{start={seed}; node [shape=point]; {nodes} {edges}}}"


def _pins(skeleton: Skeleton) -> Iterator[Positions]:
    """The outputs on a ring, for diagrams with two or more loops, where a free layout may box one in."""
    if skeleton.order < 3 or len(skeleton.lines) <= len(set(itertools.chain(*skeleton.lines))):
        return
    for ring, radius in itertools.product(_rings(skeleton), (0.9, 1.2)):
        pins = {}
        for place, i in enumerate(ring):
            direction = cmath.rect(1, math.tau * place / skeleton.order)
            vertex = direction * (radius + 0.15 * skeleton.order)
            pins[f"o{i}"] = vertex + _STUB * direction
            pins |= {f"v{i}": vertex} if (f"o{i}", f"v{i}") in skeleton.lines else {}
        yield pins


def _relaxed(skeleton: Skeleton, layouts: list[Positions], pins: list[Positions]) -> list[Positions]:
    """Treat lines as springs and nodes as charges. This straightens the chains that neato leaves bent."""
    nodes = list(layouts[0])
    free = np.array([[node not in held for node in nodes] for held in pins])
    at = np.array([[layout[node] for node in nodes] for layout in layouts])
    at += 0.05 * free * np.exp(2.4j * np.arange(len(nodes)))  # parts nodes that neato put on one spot
    lengths = np.zeros((len(nodes), len(nodes)))
    for a, b in skeleton.lines:
        lengths[nodes.index(a), nodes.index(b)] = lengths[nodes.index(b), nodes.index(a)] = skeleton.length(a, b)
    stiffness = np.array([_SLACK if held else 1.0 for held in pins])[:, None, None] * (lengths > 0)
    step = min(0.25, 1.5 / np.count_nonzero(lengths, axis=1).max())  # stable for the stiffest node
    velocity = np.zeros_like(at)
    for _ in range(_STEPS):
        offsets = at[:, :, None] - at[:, None, :]
        distances = np.maximum(np.abs(offsets), 0.3)
        pushes = _CHARGE / (distances * distances) + stiffness * (lengths - distances)
        velocity = 0.94 * velocity + step * free * (offsets * (pushes / distances)).sum(axis=2)
        at += velocity
    return [dict(zip(nodes, row, strict=True)) for row in at.tolist()]


def _rings(skeleton: Skeleton) -> list[tuple[int, ...]]:
    """The cyclic orders of the outputs that best keep those with a common cumulant side by side."""
    order = skeleton.order
    groups: dict[str, list[int]] = {}
    for a, b in skeleton.lines:
        if b[0] == "c":
            groups.setdefault(b, []).append(int(a[1:]))
    pairs = [pair for group in groups.values() for pair in itertools.combinations(group, 2)]

    def spread(ring: tuple[int, ...]) -> int:
        steps = (abs(ring.index(i) - ring.index(j)) for i, j in pairs)
        return sum(min(step, order - step) for step in steps)

    rings = ((0, *rest) for rest in itertools.permutations(range(1, order)) if rest[0] <= rest[-1])
    return sorted(itertools.islice(rings, 360), key=spread)[:_RINGS]


def _neato(sources: Sequence[str]) -> list[Positions]:
    if not sources:
        return []
    import graphviz

    try:
        # One process lays out all the graphs.
        plain = graphviz.pipe_string("neato", "plain", "\n".join(sources), encoding="ascii", quiet=True)
    except (graphviz.ExecutableNotFound, subprocess.CalledProcessError, OSError) as failure:
        try:
            import pygraphviz
        except ImportError:
            raise CumulantNetError(
                "drawing needs a working Graphviz: run `pip install pygraphviz`, whose wheel bundles it, "
                "or install the system's package (`apt install graphviz`, `brew install graphviz`)"
            ) from failure
        plain = "".join(pygraphviz.AGraph(source).draw(format="plain", prog="neato").decode() for source in sources)
    layouts: list[Positions] = []
    for kind, *fields in map(str.split, plain.splitlines()):
        if kind == "graph":
            layouts.append({})
        elif kind == "node":
            layouts[-1][fields[0]] = complex(float(fields[1]), float(fields[2]))
    return layouts


def _cross(a: complex, b: complex) -> float:
    return (a.conjugate() * b).imag


def _distance(point: complex, start: complex, end: complex) -> float:
    along = ((point - start) / (end - start)).real if end != start else 0.0
    return abs(start + min(max(along, 0.0), 1.0) * (end - start) - point)


def _clutter(skeleton: Skeleton, at: Positions) -> float:
    """Penalties for crossings, for nodes that crowd a line or each other, and for boxed-in outputs."""
    lines = [(at[a], at[b]) for a, b in skeleton.lines]
    total = 0.0
    for (a, b), (c, d) in itertools.combinations(lines, 2):
        total += _cross(b - a, c - a) * _cross(b - a, d - a) < 0 > _cross(d - c, a - c) * _cross(d - c, b - c)
    for node, point in at.items():
        for (ends, count), line in zip(skeleton.lines.items(), lines, strict=True):
            if node not in ends:
                total += 12 * max(0.0, 0.3 + 0.08 * count - _distance(point, *line))
    total += sum(12 * max(0.0, 0.6 - abs(a - b)) for a, b in itertools.combinations(at.values(), 2))
    for i in range(skeleton.order):
        end, start = at[f"o{i}"], at[skeleton.neighbours(f"o{i}")[0]]
        if any(
            _cross(end - start, a - end) * _cross(end - start, b - end) < 0 < _ahead(end, start, a, b) for a, b in lines
        ):
            total += 6
    # Among clean layouts, the one with the most even lines.
    return round(total + 0.2 * sum((abs(a - b) - 1) ** 2 for a, b in lines), 2)


def _ahead(end: complex, start: complex, a: complex, b: complex) -> float:
    """Positive if the line from `start`, continued past `end`, meets the line through a and b."""
    return _cross(a - end, b - a) * _cross(end - start, b - a) - 1e-9


def _upright(skeleton: Skeleton, at: Positions) -> Positions:
    """Centred, enlarged if it is crowded, with the long axis level and the first output at the top left."""
    centre = sum(at.values()) / len(at)
    points = [point - centre for point in at.values()]
    elongation = sum(point**2 for point in points)
    if abs(elongation) > 0.2 * sum(abs(point) ** 2 for point in points) and "o1" in at:
        angle = cmath.phase(elongation) / 2
    else:
        angle = cmath.phase(centre - at["o0"])
    # A line that is nearly level looks like a mistake, unless another one mirrors it.
    tilts = [math.remainder(cmath.phase(at[a] - at[b]) - angle, math.pi) for a, b in skeleton.lines]
    slight = [tilt for tilt in tilts if abs(tilt) < 0.2]
    angle += sum(slight) / max(len(slight), 1)
    gaps = [abs(at[a] - at[b]) for a, b in itertools.combinations(at, 2) if "c" in (a[0], b[0])]
    zoom = 0.8 / max(min([*gaps, 0.8]), 0.5)
    turned = {node: (point - centre) * cmath.rect(zoom, -angle) for node, point in at.items()}
    outputs = [turned[node] for node in sorted(turned) if node[0] == "o"]
    across = next((-math.copysign(1, point.real) for point in outputs if abs(point.real) > 0.1), 1)
    down = next((-math.copysign(1, point.imag) for point in outputs if abs(point.imag) > 0.1), 1)
    return {node: complex(across * point.real, down * point.imag) for node, point in turned.items()}
