"""The geometry of the page's charts, in pixels. The template turns it into SVG, and escapes all text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.report.by_order import Description, Propagated
from cumulantnet.report.subject import Array, Subject
from cumulantnet.runtime.analysis.densities import edgeworth

_MOST_POINTS = 250
_CURVE_POINTS = 160


@dataclass(frozen=True)
class Ruler:
    """Maps the values from `low` to `high` to the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Array, start: float, end: float) -> "Ruler":
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
        margin = max(0.08 * (high - low), 1e-6 * max(abs(low), abs(high))) or 0.5
        return cls(float(low - margin), float(high + margin), start, end)

    def __call__(self, value: float) -> float:
        """Values beyond the ends are drawn at the ends."""
        share = min(max((value - self.low) / (self.high - self.low), 0.0), 1.0)
        return round(float(self.start + share * (self.end - self.start)), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 4
        step = min(s for s in np.array([1, 2, 5, 10]) * 10.0 ** math.floor(math.log10(rough)) if s >= rough * 0.8)
        values = step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self(value), f"{value:g}".replace("-", "\N{MINUS SIGN}")) for value in values]


@dataclass(frozen=True)
class Histogram:
    """One class's own output on the samples, and the density that each description predicts."""

    WIDTH, HEIGHT, FLOOR = 320, 170, 148

    axis: Ruler
    outline: str
    curves: dict[str, str]


@dataclass(frozen=True)
class Scatter:
    """Predicted (up) against measured (across), on equal axes."""

    SIZE = 200

    across: Ruler
    up: Ruler
    points: dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class Strips:
    """For each description, each class's own output: its mean, and one standard deviation to each side."""

    WIDTH = 340

    axis: Ruler
    marks: dict[str, list[tuple[int, float, float, float]]]


def histograms(subject: Subject, outputs: Sequence[Tensor], predictions: Mapping[str, Propagated]) -> list[Histogram]:
    own = [values[:, unit].numpy() for values, unit in zip(outputs, subject.own_outputs, strict=True)]
    bulk = np.concatenate([np.quantile(values, [0.002, 0.998]) for values in own])
    axis = Ruler.around(bulk, 8, Histogram.WIDTH - 8)
    grid = np.linspace(axis.low, axis.high, _CURVE_POINTS)
    charts = []
    for index, (values, unit) in enumerate(zip(own, subject.own_outputs, strict=True)):
        counts, edges = np.histogram(values, int(np.clip(2 * math.sqrt(len(values)), 12, 60)), (axis.low, axis.high))
        heights = counts / (len(values) * np.diff(edges))
        densities = {}
        for name, prediction in predictions.items():
            try:
                density = edgeworth(prediction.output, prediction.stats.weights, output=unit)
            except CumulantNetError:
                continue  # a negative variance has no density; the table of descriptions reports it
            densities[name] = density.given(prediction.stats.labels == index).pdf(grid)
        peak = max([heights.max(), *(curve.max() for curve in densities.values())])
        up = Ruler(0, min(peak, 2 * heights.max()) or 1, Histogram.FLOOR, 8)
        outline = _points(axis, up, np.repeat(edges, 2), [0, *np.repeat(heights, 2), 0])
        charts.append(
            Histogram(axis, outline, {name: _points(axis, up, grid, curve) for name, curve in densities.items()})
        )
    return charts


def scatter(measured: Array, predicted: Mapping[str, Array]) -> Scatter:
    chosen = np.random.default_rng(0).permutation(measured.size)[:_MOST_POINTS]
    shown = np.concatenate([[0], *(values.flat[chosen] for values in (measured, *predicted.values()))])
    across = Ruler.around(shown, 34, Scatter.SIZE - 6)
    up = Ruler(across.low, across.high, Scatter.SIZE - 24, 16)
    points = {
        name: [
            (across(x), up(y))
            for x, y in zip(measured.flat[chosen], values.flat[chosen], strict=True)
            if math.isfinite(x + y)
        ]
        for name, values in predicted.items()
    }
    return Scatter(across, up, points)


def strips(rows: Sequence[Description], measured: Description, own_outputs: Sequence[int]) -> Strips:
    def own(row: Description) -> Array:
        """(classes, 3): the left end, the mean and the right end."""
        entries = (np.arange(len(own_outputs)), np.array(own_outputs))
        return np.asarray(row.outputs[entries][:, None] + np.outer(np.sqrt(row.variances[entries].clip(0)), [-1, 0, 1]))

    # A description that is far off must not squeeze the samples into a corner.
    near = Ruler.around(np.append(own(measured), [0, 1]), 0, 1)
    reach = near.high - near.low
    ends = np.clip([own(row) for row in rows], near.low - reach, near.high + reach)
    axis = Ruler.around(np.append(ends, [0, 1]), 10, Strips.WIDTH - 10)
    marks = {
        row.name: [
            (index, axis(left), axis(mean), axis(right))
            for index, (left, mean, right) in enumerate(own(row))
            if math.isfinite(left + right)
        ]
        for row in rows
    }
    return Strips(axis, marks)


def _points(across: Ruler, up: Ruler, xs: Iterable[float], ys: Iterable[float]) -> str:
    return " ".join(f"{across(x)},{up(y)}" for x, y in zip(xs, ys, strict=True))
