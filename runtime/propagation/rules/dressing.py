"""The call of a Program that gives an activation's dressed vertices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cumulantnet._support.gaussian_series import USUAL_TERMS
from cumulantnet._support.interface import Cost, Shape, StageCost, VertexCounts
from cumulantnet.runtime.backends.backends import NUMBA, Backend
from cumulantnet.runtime.gaussian.vertices import gaussian_vertices
from cumulantnet.runtime.networks.activations import ActivationFunction

# The length of a summed edge is chosen from the correlations, which a plan does not know. This is a usual one.
SERIES_TERMS = 16


@dataclass(frozen=True)
class DressedVertices:
    """From the mean and covariance of z to what `activate` takes after its slices, and the correction."""

    function: ActivationFunction
    bypass: int
    counts: VertexCounts
    itemsize: int
    tolerance: float
    name = "vertices"

    def cost(self, *shapes: Shape) -> StageCost:
        (groups, m), (powers, legs, series_powers) = shapes[0], self.counts
        outputs = [(groups, m), (powers, legs + 1, groups, m), (series_powers, groups, SERIES_TERMS, m), (groups, m)]
        # The averages are in float64. A longer series than the first that is tried checks the memory itself.
        averages = groups * m * (powers * (legs + 3) + series_powers * (USUAL_TERMS + 2))
        entries = averages * 8 // self.itemsize
        made = entries + sum(map(math.prod, outputs)) + groups * m * m
        # Close pairs, if there are any, need a matrix for their correction and four for its gradient.
        cost = Cost("averages", 16 * averages, made, saved=4 * groups * m * m, live=2 * entries + groups * m * m)
        return StageCost([*outputs, (groups, m, m)], [cost], [Cost("", entries=2 * entries)])

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        counts: dict[str, Any] = self.counts._asdict() | {"tolerance": self.tolerance}
        return gaussian_vertices(self.function, *values, bypass=self.bypass, compiled=backend is NUMBA, **counts)

    def can_launch(self, *shapes: Shape) -> bool:
        from cumulantnet.runtime.gaussian.launches.vertices import has_launches  # loads numba

        return has_launches(self.function, math.prod(shapes[0]))

    def launch(self, run: Any, *inputs: Any) -> Sequence[Any]:
        from cumulantnet.runtime.gaussian.launches.vertices import captured_vertices

        return captured_vertices(run, self.function, self.bypass, self.counts, self.tolerance, *inputs)
