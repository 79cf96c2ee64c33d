"""Matrix products of units with units or with noise, at every order."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cumulantnet._base.spec import ProductSpec
from cumulantnet._support.interface import KernelInput, ProductKernel, Shape
from cumulantnet.runtime.backends.kernels import product_kernel
from cumulantnet.runtime.frontend.vertices import Product
from cumulantnet.runtime.propagation.rules.rule import RuleResult, VertexCost, on_whole_cumulants
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.state import LoweredMap, State
from cumulantnet.runtime.statistics.packing import pack, unpack


def product_rule(block: Block, state: State, linear: LoweredMap) -> RuleResult:
    def product(*cumulants: Tensor) -> Sequence[Tensor]:
        return product_cumulants(block.vertex, cumulants, block.order)

    name, cost = "product with noise" if block.vertex.noise else "product", _cost(block.vertex, block.held, block.order)
    return on_whole_cumulants(block, linear, name, product, state.whole(linear, block.held), cost)


def product_cumulants(vertex: Product, cumulants: Sequence[Tensor], order: int) -> tuple[Tensor, ...]:
    kernel, like = _kernel(vertex, len(cumulants), order), cumulants[0]
    groups, width = like.shape
    first = math.prod(vertex.sizes.a)
    units = {"a": slice(first), "b": slice(first, vertex.inputs), "z": slice(vertex.inputs, width)}
    dense = [x if n < 3 else unpack(x, width, n) for n, x in enumerate(cumulants[: 2 * order], 1)]
    noise = [x.to(like) for x in vertex.noise.cumulants(order)] if vertex.noise else []

    def values(block: KernelInput) -> Tensor:
        if block.kind == "noise":
            return noise[len(block.legs) - 1]
        return dense[len(block.legs) - 1][(slice(None), *(units[colour] for colour in block.legs))].reshape(
            _shape(vertex, block, groups)
        )

    totals = [like.new_zeros(groups, *[vertex.outputs + vertex.bypass] * n) for n in range(1, order + 1)]
    for subscripts, part in zip(kernel.results, kernel.stage.function(*map(values, kernel.blocks)), strict=True):
        _entries(totals[len(subscripts) - 1], vertex, subscripts, part.shape).add_(part)
    return tuple(map(_symmetrised, totals))


def _cost(vertex: Product, input_order: int, order: int) -> VertexCost:
    kernel = _kernel(vertex, input_order, order)
    steps = kernel.stage.cost(*(_shape(vertex, block, 1) for block in kernel.blocks)).forward
    products = sum(step.operations for step in steps if step.operands)
    operations = sum(step.entries if step.operands else step.operations for step in steps)
    partials = [step.entries for step in steps]
    # An unpacked cumulant comes with a table of as many 64-bit positions, and the making of that table.
    unpacked = 6 * (vertex.inputs + vertex.bypass) ** input_order * (input_order > 2)
    dense = (vertex.outputs + vertex.bypass) ** order
    entries = unpacked + (7 if order > 2 else 3) * dense + 4 * max(partials) + 4 * order * math.prod(vertex.sizes.b)
    return VertexCost(operations + math.comb(order + 1, 2) * dense, products, entries, sum(partials))


def _kernel(vertex: Product, input_order: int, order: int) -> ProductKernel:
    noise = 0 if vertex.noise is None else min(order, 2) if vertex.noise.law == "normal" else order
    return product_kernel(ProductSpec(min(input_order, order if noise else 2 * order), order, vertex.bypass > 0, noise))


def _shape(vertex: Product, block: KernelInput, groups: int) -> Shape:
    """A leg of a or b has three axes, and that of a bypass unit one."""
    axes = {"a": vertex.sizes.a, "b": vertex.sizes.b, "z": (vertex.bypass,)}
    return axes["b"] if block.kind == "noise" else (groups, *(size for colour in block.legs for size in axes[colour]))


def _entries(total: Tensor, vertex: Product, subscripts: Sequence[str], shape: torch.Size) -> Tensor:
    """The view of a dense cumulant that has one axis for each distinct letter of the `subscripts`."""
    _, rows, columns = vertex.sizes.y
    strides, offset = dict[str, int](), 0
    for word, stride in zip(subscripts, total.stride()[1:], strict=True):
        is_bypass = len(word) == 1
        offset += vertex.outputs * stride * is_bypass
        for letter, step in zip(word, (1,) if is_bypass else (rows * columns, columns, 1), strict=True):
            strides[letter] = strides.get(letter, 0) + step * stride
    return total.as_strided(shape, (total.stride(0), *strides.values()), offset)


def _symmetrised(total: Tensor) -> Tensor:
    """Summed over every order of the outputs, in order^2 / 2 transpositions."""
    order = total.ndim - 1
    for last in range(2, order + 1):
        total = sum((total.transpose(axis, last) for axis in range(1, last)), total)
    return total if order < 3 else pack(total, order)
