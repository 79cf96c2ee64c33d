"""Where a sketch's nodes go. Graphviz proposes several layouts, and the least cluttered one is kept.

Lengths are in units of one line, and many layouts are judged at once.
"""

import cmath
import itertools
import math
import subprocess
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.diagrams.draw.sketch import Sketch

Positions = list[complex]  # one for each node, in units of one line; the imaginary part grows downwards
Pins = dict[int, complex]
_FREE_STARTS = 4
_RINGS = 2
_STEPS = 250
_CHARGE = 0.06
_SLACK = 0.04  # the stiffness of lines between pinned ends, where crowding matters more than length
_POLISHED = 3
_POLISH_STEPS = 60
_ZOOM = 1.45  # lines that cross need more space
Points = NDArray[np.complex128]  # (..., nodes)
Scores = NDArray[np.float64]
LEAST_ANGLE = 0.5  # between lines of different bundles, where they leave a node
_STUB = 0.6  # from a mark to its end


def lay_out(sketches: Sequence[Sketch]) -> list[Positions]:
    """The sketches either all have columns, or none has."""
    if sketches and sketches[0].nodes[0].column is not None:
        layouts = _graphviz("dot", [_in_columns(sketch) for sketch in sketches])
        return [[point.conjugate() for point in layout] for layout in layouts]
    proposals = [[Pins()] * _FREE_STARTS + list(_pins(sketch)) for sketch in sketches]
    sources = [
        _with_springs(sketch, pins, seed)
        for sketch, all_pins in zip(sketches, proposals, strict=True)
        for seed, pins in enumerate(all_pins, 1)
    ]
    starts = iter(_graphviz("neato", sources))
    return [
        _upright(sketch, _clearest(sketch, _relaxed(sketch, list(itertools.islice(starts, len(pins))), pins)))
        for sketch, pins in zip(sketches, proposals, strict=True)
    ]


def _in_columns(sketch: Sketch) -> str:
    nodes = "".join(
        f"{number} [height={0.45 if node.mark == 'circle' else 0.3}];" for number, node in enumerate(sketch.nodes)
    )
    edges = []
    for pair in sketch.bundles:
        (left, a), (right, b) = sorted((sketch.nodes[number].column or 0, number) for number in pair)
        edges.append(f"{a} -> {b} [minlen={right - left}];")
    # Steep lines would run into the nodes of a column, and many lines at one node into each other.
    tallest = np.bincount([node.column or 0 for node in sketch.nodes]).max()
    busiest = np.bincount([end for line in sketch.lines for end in (line.start, line.end)]).max()
    crowd = min(max(busiest - 3, 0), 5) + 2 * (len(sketch.bundles) > len(sketch.nodes) - 1)
    gaps = f"ranksep={0.5 + 0.08 * tallest + 0.12 * crowd:.2f}; nodesep={0.2 + 0.08 * crowd:.2f}"
    settings = f'rankdir=LR; {gaps}; node [label="" width=0.1 fixedsize=true]'
    return f"digraph {{{settings}; {nodes} {''.join(edges)}}}"


def _with_springs(sketch: Sketch, pins: Pins, seed: int) -> str:
    nodes = "".join(f"{number};" for number in range(len(sketch.nodes)))
    nodes += "".join(f'{number} [pos="{at.real:.3f},{at.imag:.3f}!"];' for number, at in pins.items())
    lengths = zip(sketch.bundles, natural_lengths(sketch), strict=True)
    edges = "".join(f"{a} -- {b} [len={length:.2f}];" for (a, b), length in lengths)
    return f"graph {{start={seed}; node [shape=point]; {nodes} {edges}}}"


def _pins(sketch: Sketch) -> Iterator[Pins]:
    """The ends on a ring, for sketches with two or more loops, where a free layout may box one in."""
    order = len(sketch.ends)
    if order < 3 or len(sketch.bundles) <= len(sketch.nodes):
        return
    stems = [sketch.neighbours(end)[0] for end in sketch.ends]
    anchors = [
        end if sketch.nodes[stem].mark == "circle" else stem for end, stem in zip(sketch.ends, stems, strict=True)
    ]
    for ring, radius in itertools.product(_rings(sketch, anchors), (0.9, 1.2)):
        pins = {}
        for place, i in enumerate(ring):
            direction = cmath.rect(1, math.tau * place / order)
            pins[anchors[i]] = direction * (radius + 0.15 * order)
            pins[sketch.ends[i]] = pins[anchors[i]] + 0.6 * direction
        yield pins


def _rings(sketch: Sketch, anchors: list[int]) -> list[tuple[int, ...]]:
    """The cyclic orders of the ends that best keep those with a common neighbour side by side."""
    order, around = len(anchors), [set(sketch.neighbours(anchor)) for anchor in anchors]
    pairs = [(i, j) for i, j in itertools.combinations(range(order), 2) for _ in around[i] & around[j]]

    def spread(ring: tuple[int, ...]) -> int:
        steps = (abs(ring.index(i) - ring.index(j)) for i, j in pairs)
        return sum(min(step, order - step) for step in steps)

    rings = ((0, *rest) for rest in itertools.permutations(range(1, order)) if rest[0] <= rest[-1])
    return sorted(itertools.islice(rings, 360), key=spread)[:_RINGS]


def _relaxed(sketch: Sketch, layouts: list[Positions], pins: list[Pins]) -> Points:
    """Treat lines as springs and nodes as charges. This straightens the chains that neato leaves bent."""
    count = len(sketch.nodes)
    free = np.array([[node not in held for node in range(count)] for held in pins])
    at: Points = np.array(layouts) + 0.05 * free * np.exp(2.4j * np.arange(count))  # parts nodes on one spot
    lengths = np.zeros((count, count))
    for (a, b), length in zip(sketch.bundles, natural_lengths(sketch), strict=True):
        lengths[a, b] = lengths[b, a] = length
    stiffness = np.array([_SLACK if held else 1.0 for held in pins])[:, None, None] * (lengths > 0)
    step = min(0.25, 1.5 / np.count_nonzero(lengths, axis=1).max())  # stable for the stiffest node
    velocity = np.zeros_like(at)
    for _ in range(_STEPS):
        offsets = at[:, :, None] - at[:, None, :]
        distances = np.maximum(np.abs(offsets), 0.3)
        pushes = _CHARGE / (distances * distances) + stiffness * (lengths - distances)
        velocity = 0.94 * velocity + step * free * (offsets * (pushes / distances)).sum(axis=2)
        at += velocity
    return at


def _clearest(sketch: Sketch, layouts: Points) -> Points:
    """Springs know nothing of bundles, nor of lines that pass a node. Where that shows, the best are polished."""
    clutter = Clutter(sketch)
    best: Points = layouts[clutter.total(layouts).round(2).argmin()]
    if clutter.crowding(best) < 0.01 and not clutter.tangles(best):
        return best
    layouts = np.concatenate([layouts, best[_swaps(sketch)]])
    promise = (clutter.tangles(layouts) + clutter.strain(layouts) + 0.1 * clutter.crowding(layouts)).round(2)
    _, distinct = np.unique(promise, return_index=True)
    polished = np.array([_polished(clutter, layout) for layout in layouts[distinct[:_POLISHED]]])
    best = polished[clutter.total(polished).round(2).argmin()]
    return np.asarray(_ZOOM * best if clutter.tangles(best) else best)


def _swaps(sketch: Sketch) -> list[list[int]]:
    """Renumberings that leave all as it is, or exchange two circles. One may trade a bad crossing for a better."""
    numbers = range(len(sketch.nodes))
    circles = [number for number in numbers if sketch.nodes[number].mark == "circle"]
    pairs = [(0, 0), *itertools.combinations(circles, 2)]
    return [[{a: b, b: a}.get(number, number) for number in numbers] for a, b in pairs]


def _polished(clutter: "Clutter", at: Points) -> Points:
    from scipy.optimize import minimize

    nudge = 1e-6
    nudges = nudge * np.eye(2 * len(at) + 1, 2 * len(at))

    def with_gradient(coordinates: Scores) -> tuple[float, Scores]:
        values = clutter.total((coordinates + nudges).view(complex))
        return values[-1], (values[:-1] - values[-1]) / nudge

    options = {"maxfun": _POLISH_STEPS, "ftol": 1e-4}
    found = minimize(with_gradient, at.view(float), jac=True, method="L-BFGS-B", options=options)  # type: ignore[call-overload]
    return np.array(found.x).view(complex)


def _graphviz(program: str, sources: Sequence[str]) -> list[Positions]:
    if not sources:
        return []
    import graphviz

    try:
        # One process lays out all the graphs.
        plain = graphviz.pipe_string(program, "plain", "\n".join(sources), encoding="ascii", quiet=True)
    except (graphviz.ExecutableNotFound, subprocess.CalledProcessError, OSError) as failure:
        try:
            import pygraphviz
        except ImportError:
            raise CumulantNetError(
                "drawing needs a working Graphviz: run `pip install pygraphviz`, whose wheel bundles it, "
                "or install the system's package (`apt install graphviz`, `brew install graphviz`)"
            ) from failure
        plain = "".join(pygraphviz.AGraph(source).draw(format="plain", prog=program).decode() for source in sources)
    layouts: list[Pins] = []
    for kind, *fields in map(str.split, plain.splitlines()):
        if kind == "graph":
            layouts.append({})
        elif kind == "node":
            layouts[-1][int(fields[0])] = complex(float(fields[1]), float(fields[2]))
    return [[layout[node] for node in range(len(layout))] for layout in layouts]


def _upright(sketch: Sketch, at: Points) -> Positions:
    """Centred, with the long axis level and the first end at the top left."""
    points: Positions = (at - at.mean()).tolist()
    elongation = sum(point**2 for point in points)
    if abs(elongation) > 0.2 * sum(abs(point) ** 2 for point in points) and len(sketch.ends) > 1:
        angle = cmath.phase(elongation) / 2
    else:
        angle = cmath.phase(-points[sketch.ends[0]])
    # A line that is nearly level looks like a mistake, unless another one mirrors it.
    tilts = [math.remainder(cmath.phase(points[a] - points[b]) - angle, math.pi) for a, b in sketch.bundles]
    slight = [tilt for tilt in tilts if abs(tilt) < 0.2]
    turned = [point * cmath.rect(1, -angle - sum(slight) / max(len(slight), 1)) for point in points]
    ends = [turned[end] for end in sketch.ends]
    across = next((-math.copysign(1, point.real) for point in ends if abs(point.real) > 0.1), 1)
    down = next((-math.copysign(1, point.imag) for point in ends if abs(point.imag) > 0.1), 1)
    return [complex(across * point.real, down * point.imag) for point in turned]


def fan(count: int) -> float:
    """The angle by which the outer ones of so many parallel lines turn away from the middle."""
    return min(0.3 + 0.22 * (count - 1), 1.25) if count > 1 else 0.0


def natural_lengths(sketch: Sketch) -> list[float]:
    """One for each bundle. More lines need more space."""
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
            space = min(1.0, 0.95 * math.tau / sum(2 * half + LEAST_ANGLE for _, half in around))
            for (first, one), (second, other) in itertools.combinations(around, 2):
                corners.append((node, first, second))
                angles.append(space * (one + other + LEAST_ANGLE))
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
