"""An elementwise activation: slices of z, then couplings or vertices, then the kernel's `activate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.spec import Fourth
from cumulantnet._support.interface import Cost, Footprint, Shape, VertexCounts
from cumulantnet.runtime.kernels.backends import Backend
from cumulantnet.runtime.kernels.kernels import activation_kernel
from cumulantnet.runtime.networks.activations import ActivationFunction
from cumulantnet.runtime.propagation.forms.factored import FactoredThird, TracedFourth
from cumulantnet.runtime.propagation.forms.state import Form, State, Through
from cumulantnet.runtime.propagation.forms.whole import Whole
from cumulantnet.runtime.propagation.passages.passage import Passed
from cumulantnet.runtime.propagation.program.builder import Builder
from cumulantnet.runtime.propagation.program.program import Slot
from cumulantnet.runtime.propagation.schedule import Block

# The length of a summed edge is chosen from the correlations, which a plan does not know. This is a usual one.
SERIES_TERMS = 16


@dataclass(frozen=True)
class DressedVertices:
    """From the mean and covariance of z to what `activate` takes after its slices."""

    function: ActivationFunction
    kept: int
    counts: VertexCounts
    name = "vertices"

    def footprint(self, *shapes: Shape) -> Footprint:
        (groups, m), (powers, legs, series_powers) = shapes[0], self.counts
        outputs = [(groups, m), (powers, legs + 1, groups, m), (series_powers, groups, SERIES_TERMS, m), (groups, m)]
        entries = 4 * groups * m * (powers * (legs + 3) + 2 * series_powers * SERIES_TERMS)
        return Footprint(outputs, [Cost("tables", 4 * entries, entries)])

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        from cumulantnet.runtime.vertices.vertices import gaussian_vertices  # polynomials need not load numba

        return gaussian_vertices(self.function, values[0], values[1], kept=self.kept, **self.counts._asdict())


def pass_activation(block: Block, state: State, through: Through) -> Passed:
    assert block.spec is not None
    builder, spec, kernel = through.builder, block.spec, activation_kernel(block.spec)
    mapped = state.mapped(through, kernel.slices, spec.factored)
    slices = [mapped.slices[wanted.indices] for wanted in kernel.slices]
    if kernel.vertices:
        routine = DressedVertices(block.vertex.function, block.vertex.kept, kernel.vertices)
        constants: Sequence[Slot] = builder.run(routine, mapped.slices["r"], mapped.slices["rs"])
    else:
        constants = _couplings(builder, block, through.outputs)
    outputs = list(builder.stage(kernel.activate, *slices, *constants))
    higher: list[Form] = []
    if spec.fourth is Fourth.TRACE:
        *outputs, trace, pairings = outputs
        higher = [TracedFourth(builder.compute("level", _level, trace, pairings, shape=trace.shape))]
    if spec.factored:
        outputs, higher = outputs[:2], [FactoredThird(mapped.factors, *outputs[2:]), *higher]
    forms = (*(Whole(cumulant, outputs[0]) for cumulant in outputs), *higher)
    return Passed(State(forms, state.groups, through.outputs), mapped.slices.get("rs"))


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
