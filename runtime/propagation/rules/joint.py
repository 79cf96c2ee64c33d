"""Vertices that join several units, or a unit and noise. Each is one torch function of whole cumulants."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._support.interface import Shape
from cumulantnet.runtime.frontend.joint import AddedNoise, Gate, Power, Product, Rows
from cumulantnet.runtime.frontend.noise import Noise
from cumulantnet.runtime.gaussian.joint import closures, gates, products
from cumulantnet.runtime.gaussian.joint.work import Work
from cumulantnet.runtime.propagation.program import Value
from cumulantnet.runtime.propagation.rules.activation import pass_activation
from cumulantnet.runtime.propagation.rules.passage import Passage, Passed
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.state import State, Through
from cumulantnet.runtime.propagation.storage.whole import whole_state
from cumulantnet.runtime.statistics.packing import packed_size


def _shapes(block: Block, groups: int) -> list[Shape]:
    width = block.vertex.outputs + block.vertex.kept
    return [(groups, *([width] * n if n < 3 else [packed_size(width, n)])) for n in range(1, block.order + 1)]


def _passed(
    block: Block,
    through: Through,
    name: str,
    function: Callable[..., Sequence[Tensor]],
    entering: Sequence[Value],
    work: Work,
    noise: Noise | None = None,
) -> Passed:
    """`work` is that of one group."""
    groups, learns_noise = entering[0].shape[0], noise is not None and noise.requires_grad
    is_tracked = learns_noise or any(value.tracked for value in entering)
    outputs = through.builder.compute_many(
        name,
        lambda *cumulants: tuple(function(*cumulants)[: block.order]),
        *entering,
        shapes=_shapes(block, groups),
        operations=groups * work.operations,
        products=groups * work.products,
        scratch=groups * (work.entries + work.saved * is_tracked),
        tracked=learns_noise,
    )
    return Passed(whole_state(outputs), entering[1] if len(entering) > 1 else None)


def pass_product(block: Block, state: State, through: Through) -> Passed:
    vertex, entering = block.vertex, state.whole(through, block.held)

    def product(*cumulants: Tensor) -> Sequence[Tensor]:
        return products.through_product(vertex, cumulants, block.order)

    work = products.product_work(vertex, block.held, block.order)
    return _passed(
        block, through, "product with noise" if vertex.noise else "product", product, entering, work, vertex.noise
    )


def pass_added_noise(block: Block, state: State, through: Through) -> Passed:
    vertex, entering = block.vertex, state.whole(through, block.held)

    def added(*cumulants: Tensor) -> Sequence[Tensor]:
        return products.through_added_noise(vertex, cumulants, block.order)

    work = Work(operations=sum(map(math.prod, _shapes(block, 1))))
    return _passed(block, through, "added noise", added, entering, work, vertex.noise)


def pass_gate(block: Block, state: State, through: Through) -> Passed:
    if block.parts:
        activation, product = block.parts
        activated = pass_activation(activation, state, through)
        multiplied = pass_product(product, activated.state, Through(through.builder, through.outputs))
        return activated._replace(state=multiplied.state)
    vertex, entering = block.vertex, state.whole(through, 2)
    return _passed(block, through, "gate", partial(gates.through_gate, vertex), entering, gates.gate_work(vertex))


def pass_rows(block: Block, state: State, through: Through) -> Passed:
    vertex, entering = block.vertex, _gaussian(block, state, through)
    function = partial(closures.through_rows, vertex)
    return _passed(block, through, vertex.kind.replace("_", " "), function, entering, closures.rows_work(vertex))


def pass_power(block: Block, state: State, through: Through) -> Passed:
    vertex, entering = block.vertex, _gaussian(block, state, through)
    function = partial(closures.through_power, vertex)
    return _passed(block, through, "power", function, entering, closures.power_work(vertex))


def _gaussian(block: Block, state: State, through: Through) -> list[Value]:
    """The mean and covariance, which is all that a closure takes and gives."""
    name = block.vertex.name
    if block.order > 2:
        raise CumulantNetError(f"{name} is closed at order 2, and gives no order {block.order}: use truncation=2")
    return state.whole(through, 2)


JOINT_PASSAGES: dict[type, Passage] = {
    Product: pass_product,
    AddedNoise: pass_added_noise,
    Gate: pass_gate,
    Rows: pass_rows,
    Power: pass_power,
}
