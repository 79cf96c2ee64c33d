"""An elementwise activation: slices of z, then couplings or vertices, then the kernel's `activate`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.spec import Fourth
from cumulantnet._support.interface import Cost, Footprint, Shape, VertexCounts
from cumulantnet.runtime.kernels.backends import NUMBA, Backend
from cumulantnet.runtime.kernels.kernels import activation_kernel
from cumulantnet.runtime.networks.activations import ActivationFunction
from cumulantnet.runtime.propagation.forms.factored import FactoredThird, TracedFourth
from cumulantnet.runtime.propagation.forms.state import Form, State, Through
from cumulantnet.runtime.propagation.forms.whole import Whole
from cumulantnet.runtime.propagation.passages.passage import Passed
from cumulantnet.runtime.propagation.program.builder import Builder
from cumulantnet.runtime.propagation.program.program import Slot
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.vertices.vertices import TERM_LIMITS, gaussian_vertices

# The length of a summed edge is chosen from the correlations, which a plan does not know. This is a usual one.
SERIES_TERMS = 16
_SUMMED_EDGE = "g:rs"


@dataclass(frozen=True)
class DressedVertices:
    """From the mean and covariance of z to what `activate` takes after its slices, and the correction."""

    function: ActivationFunction
    kept: int
    counts: VertexCounts
    itemsize: int
    name = "vertices"

    def footprint(self, *shapes: Shape) -> Footprint:
        (groups, m), (powers, legs, series_powers) = shapes[0], self.counts
        outputs = [(groups, m), (powers, legs + 1, groups, m), (series_powers, groups, SERIES_TERMS, m), (groups, m)]
        # The averages are in float64. A longer series than the first that is tried checks the memory itself.
        averages = groups * m * (powers * (legs + 3) + series_powers * (TERM_LIMITS[0] + 2))
        entries = averages * 8 // self.itemsize
        made = entries + sum(map(math.prod, outputs)) + groups * m * m
        # Close pairs, if there are any, need a matrix for their correction and four for its gradient.
        cost = Cost("averages", 16 * averages, made, saved=4 * groups * m * m, live=2 * entries + groups * m * m)
        return Footprint([*outputs, (groups, m, m)], [cost], [Cost("", entries=2 * entries)])

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        counts = self.counts._asdict()
        return gaussian_vertices(self.function, *values, kept=self.kept, compiled=backend is NUMBA, **counts)


def pass_activation(block: Block, state: State, through: Through) -> Passed:
    assert block.spec is not None
    builder, spec, kernel = through.builder, block.spec, activation_kernel(block.spec)
    mapped = state.mapped(through, kernel.slices, spec.factored)
    slices = [mapped.slices[wanted.indices] for wanted in kernel.slices]
    if kernel.vertices:
        routine = DressedVertices(block.vertex.function, block.vertex.kept, kernel.vertices, builder.dtype.itemsize)
        *constants, correction = builder.run(routine, mapped.slices["r"], mapped.slices["rs"])
    else:
        constants = _couplings(builder, block, through.outputs)
    outputs = list(builder.stage(kernel.activate, *slices, *constants))
    if kernel.vertices and spec.order > 1 and _SUMMED_EDGE not in spec.mask:
        outputs[1] = builder.compute("close pairs", _corrected, outputs[1], correction, shape=correction.shape)
    higher: list[Form] = []
    if spec.fourth is Fourth.TRACE:
        *outputs, trace, pairings = outputs
        higher = [TracedFourth(builder.compute("level", _level, trace, pairings, shape=trace.shape))]
    if spec.factored:
        outputs, higher = outputs[:2], [FactoredThird(mapped.factors, *outputs[2:]), *higher]
    forms = (*(Whole(cumulant, outputs[0]) for cumulant in outputs), *higher)
    return Passed(State(forms, state.groups, through.outputs), mapped.slices.get("rs"))


def _corrected(cov: Tensor, correction: Tensor | None) -> Tensor:
    return cov if correction is None else cov + correction


def _level(trace: Tensor, pairings: Tensor) -> Tensor:
    return trace / pairings.clamp(min=torch.finfo(trace.dtype).tiny ** 0.75)


def _couplings(builder: Builder, block: Block, width: int) -> list[Slot]:
    """The couplings of a polynomial. Units that pass unchanged have those of the identity."""
    assert block.spec is not None and block.spec.family is not None
    function, kept = block.vertex.function, block.vertex.kept
    if function.alpha is not None:
        couplings = [(function.alpha, 0.0)]
    else:
        coefficients = (*function.coefficients, 0.0)
        couplings = [(coefficients[power], float(power == 1)) for power in block.spec.family.powers]
    if not kept:
        return [builder.full((), value) for value, _ in couplings]
    parts = [(builder.full((width - kept,), on), builder.full((kept,), off)) for on, off in couplings]
    return [builder.compute("constant", lambda *both: torch.cat(both), *both, shape=(width,)) for both in parts]
