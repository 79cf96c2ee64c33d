"""An elementwise activation: slices of z, then couplings or vertices, then the kernel's `activate`."""

import torch
from torch import Tensor

from cumulantnet._base.spec import Fourth
from cumulantnet.runtime.backends.kernels import activation_kernel
from cumulantnet.runtime.propagation.program.builder import Builder
from cumulantnet.runtime.propagation.program.program import Slot
from cumulantnet.runtime.propagation.rules.dressing import DressedVertices
from cumulantnet.runtime.propagation.rules.passage import Passed
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.compressed import CompressedThird
from cumulantnet.runtime.propagation.storage.depth import without_overshoot
from cumulantnet.runtime.propagation.storage.factored import FactoredThird, TracedFourth
from cumulantnet.runtime.propagation.storage.state import Form, State, Through
from cumulantnet.runtime.propagation.storage.whole import Whole

_SUMMED_EDGE = "g:rs"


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
    chain = block.chain
    is_deep = chain is not None and chain.is_deep(through.outputs)
    if is_deep and spec.order > 1 and not spec.mask:
        outputs[1] = without_overshoot(builder, outputs[1])
    higher: list[Form] = []
    if spec.fourth is Fourth.TRACE:
        *outputs, trace, pairings = outputs
        higher = [TracedFourth(builder.compute("level", _level, trace, pairings, shape=trace.shape), is_deep)]
    if spec.factored:
        mean, cov, gain, spoke, repeated, hub = outputs
        third = FactoredThird(mapped.factors, gain, spoke, repeated, hub)
        if chain and (mapped.store or chain.share(through.outputs)):
            third = CompressedThird(**vars(third), cov=cov, entering=mapped, chain=chain)
        outputs, higher = [mean, cov], [third, *higher]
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
