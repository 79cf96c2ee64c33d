"""An elementwise activation: slices of z, then couplings or vertices, then the kernel's `activate`."""

from cumulantnet._base.family import QUADRATIC
from cumulantnet._base.spec import Fourth
from cumulantnet.runtime.backends.kernels import activation_kernel
from cumulantnet.runtime.backends.ops import AddCorrection, Divide
from cumulantnet.runtime.frontend.operations import segments_of
from cumulantnet.runtime.networks.activations import named_function
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.propagation.rules.dressing import DressedVertices
from cumulantnet.runtime.propagation.rules.passage import Passed
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.compressed import CompressedThird
from cumulantnet.runtime.propagation.storage.factored import FactoredThird, TracedFourth, without_overshoot
from cumulantnet.runtime.propagation.storage.state import State, StorageFormat, Through
from cumulantnet.runtime.propagation.storage.whole import Whole

_SUMMED_EDGE = "g:rs"
_IDENTITY = named_function("polynomial", 0, 1)


def pass_activation(block: Block, state: State, through: Through) -> Passed:
    assert block.spec is not None
    builder, spec, kernel = through.builder, block.spec, activation_kernel(block.spec)
    mapped = state.mapped(through, kernel.slices, spec.factored)
    slices = [mapped.slices[wanted.indices] for wanted in kernel.slices]
    if kernel.vertices:
        op = DressedVertices(block.vertex.function, block.vertex.kept, kernel.vertices, builder.dtype.itemsize)
        *constants, correction = builder.run(op, mapped.slices["r"], mapped.slices["rs"])
    else:
        constants = _couplings(builder, block, through.outputs)
    outputs = list(builder.stage(kernel.activate, *slices, *constants))
    if kernel.vertices and spec.order > 1 and _SUMMED_EDGE not in spec.mask:
        outputs[1] = builder.apply(AddCorrection(), outputs[1], correction)
    chain = block.chain
    is_deep = chain is not None and chain.is_deep(through.outputs)
    if is_deep and spec.order > 1 and not spec.mask:
        outputs[1] = without_overshoot(builder, outputs[1])
    higher: list[StorageFormat] = []
    if spec.fourth is Fourth.TRACE:
        *outputs, trace, pairings = outputs
        higher = [TracedFourth(builder.apply(Divide(), trace, pairings), is_deep)]
    if spec.factored:
        mean, cov, gain, cp_factor, repeated, cp_weight = outputs
        third = FactoredThird(mapped.factors, gain, cp_factor, repeated, cp_weight)
        if chain and (mapped.store or chain.share(through.outputs)):
            third = CompressedThird(**vars(third), cov=cov, entering=mapped, chain=chain)
        outputs, higher = [mean, cov], [third, *higher]
    forms = (*(Whole(cumulant, outputs[0]) for cumulant in outputs), *higher)
    return Passed(State(forms, state.groups, through.outputs), mapped.slices.get("rs"))


def _couplings(builder: Builder, block: Block, width: int) -> list[Value]:
    """The couplings of a polynomial. Units that pass unchanged have those of the identity."""
    assert block.spec is not None and block.spec.family is not None
    family, kept = block.spec.family, block.vertex.kept
    segments = [*segments_of(block.vertex.function, width - kept), *[(_IDENTITY, kept)] * bool(kept)]
    powers = [2] if family == QUADRATIC else family.powers
    polynomials = [(dict(enumerate(function.coefficients or ())), units) for function, units in segments]
    if len(polynomials) == 1:
        return [builder.full((), polynomials[0][0].get(power, 0.0)) for power in powers]
    return [builder.vector([c.get(power, 0.0) for c, units in polynomials for _ in range(units)]) for power in powers]
