"""Products and quotients of two values, and powers that are no polynomials."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.frontend.aten.masks import activated
from cumulantnet.runtime.frontend.aten.table import AtenCall, decomposition, rule
from cumulantnet.runtime.frontend.graph import GatherNode, Symbolic, VertexNode, apply_vertex, constant, joined
from cumulantnet.runtime.frontend.vertices import Power, Product, Sizes
from cumulantnet.runtime.networks.activations import named_function


def _both(a: Any, b: Any) -> bool:
    return isinstance(a, Symbolic) and isinstance(b, Symbolic)


def matrix_product(a: Symbolic, b: Symbolic, name: str) -> Symbolic:
    """(n, i, k) and (n, k, j) -> (n, i, j)."""
    n, i, k = a.shape
    sizes = Sizes(n, i, k, b.shape[2])
    return apply_vertex(Product(sizes, name=name), [a, b], sizes.y)


def multiplied(a: Any, b: Any, name: str) -> Symbolic:
    """With broadcasting. At least one is a Symbolic, and neither is ever expanded."""
    if not _both(a, b):
        product: Symbolic = a * b if isinstance(a, Symbolic) else b * a
        return product
    shape = np.broadcast_shapes(a.shape, b.shape)
    a, b = (x.reshape((1,) * (len(shape) - len(x.shape)) + x.shape) for x in (a, b))
    if a.node is b.node and a.shape == b.shape:
        return activated(a, named_function("polynomial", 0, 0, 1), name)
    # The axes that both have come first, then those of a alone, then those of b.
    kinds = [0 if left == right else 1 if right == 1 else 2 for left, right in zip(a.shape, b.shape, strict=True)]
    axes = np.argsort(kinds, kind="stable")
    shared = math.prod(size for size, kind in zip(shape, kinds, strict=True) if kind == 0)
    left, right = a.positions.transpose(axes), b.positions.transpose(axes)
    product = matrix_product(a.take(left.reshape(shared, -1, 1)), b.take(right.reshape(shared, 1, -1)), name)
    return product.take(product.positions.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes)))


def power(x: Symbolic, exponent: float, name: str) -> Symbolic:
    return apply_vertex(Power(exponent, x.size, name=name), [x], x.shape)


@rule("mul")
def _product(call: AtenCall, a: Any, b: Any) -> Any:
    return multiplied(a, b, call.name) if _both(a, b) else NotImplemented


@rule("div")
def _quotient(call: AtenCall, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode or not isinstance(b, Symbolic):
        return NotImplemented
    return multiplied(a, power(b, -1, f"the divisor of {call.name}"), call.name)


@rule("sqrt", "rsqrt", "reciprocal", "pow")
def _power(call: AtenCall, x: Any, exponent: Any = None) -> Any:
    exponent = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}.get(call.kind, exponent)
    if not isinstance(exponent, int | float) or (exponent >= 0 and float(exponent).is_integer()):
        return NotImplemented
    return power(x, exponent, call.name)


@rule("mm", "mv", "dot", "bmm")
def _matrices(call: AtenCall, a: Any, b: Any) -> Any:
    if not _both(a, b):
        return NotImplemented
    batch, inner = a.shape[0] if len(a.shape) == 3 else 1, a.shape[-1]
    return matrix_product(a.reshape([batch, -1, inner]), b.reshape([batch, inner, -1]), call.name).reshape(call.shape)


@rule("addmm", "addmv", "baddbmm")
def _matrices_and_term(call: AtenCall, term: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    if not _both(a, b):
        return NotImplemented
    product = _matrices(call, a, b) * alpha
    return product + term * beta if beta else product


@rule("lerp")
def _interpolated(call: AtenCall, start: Any, end: Any, weight: Any) -> Any:
    if not isinstance(weight, Symbolic):
        return NotImplemented
    difference = -start + end if isinstance(start, Symbolic) else end - start
    return multiplied(difference, weight, call.name) + start


@rule("where", "masked_fill")
def _chosen_by_value(call: AtenCall, *operands: Any) -> Any:
    mask, chosen, other = operands if call.kind == "where" else (*operands[1:], operands[0])
    return _interpolated(call, other, chosen, mask)


@rule("sum", "mean", first=True)
def _summed_outer_product(
    call: AtenCall, x: Symbolic, dim: Sequence[int] | None = None, *rest: Any, **options: Any
) -> Any:
    """(q[:, None] * k).sum(-1) is a matrix product, and needs no unit for each of its terms."""
    node, index = (x.node.inputs[0], x.node.index) if isinstance(x.node, GatherNode) else (x.node, np.arange(x.size))
    if not (dim and isinstance(node, VertexNode) and isinstance(node.vertex, Product)):
        return NotImplemented
    sizes = node.vertex.sizes
    if sizes.k > 1 or 1 in (sizes.i, sizes.j):
        return NotImplemented
    terms = np.moveaxis(index.reshape(x.shape), dim, range(-len(dim), 0)).reshape(math.prod(call.shape), -1)
    n, i, j = np.unravel_index(terms, sizes.y)
    if (i != i[:, :1]).any() or (j != j[:, :1]).any():
        return NotImplemented
    summed, batch = np.unique(n, axis=0, return_inverse=True)
    a, b = Symbolic(node.inputs[0], (sizes.n, sizes.i)), Symbolic(node.inputs[1], (sizes.n, sizes.j))
    product = matrix_product(a.take(a.positions[summed].swapaxes(1, 2)), b[summed], node.name)
    return product[batch.ravel(), i[:, 0], j[:, 0]].reshape(call.shape) * (1 / n.shape[1] if call.kind == "mean" else 1)


@rule("prod")
def _product_along(
    call: AtenCall, x: Symbolic, dim: int | None = None, keepdim: bool = False, dtype: Any = None
) -> Symbolic:
    factors = x.reshape([-1, 1]) if dim is None else x.take(np.moveaxis(x.positions, dim, 0))
    while (pairs := factors.shape[0] // 2) > 0:
        products = multiplied(factors[:pairs], factors[pairs : 2 * pairs], call.name)
        factors = joined([products, factors[2 * pairs :]]).reshape([-1, *factors.shape[1:]])
    return factors.reshape(call.shape)


@rule("convolution", "_convolution")
def _convolution_by_value(call: AtenCall, x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    """The product of the image's patches with the weights, as in a Bayesian layer."""
    stride, padding, dilation, is_transposed, _, groups = settings[:6]
    if is_transposed or not _both(x, weight):
        return NotImplemented
    axes = len(x.shape) - 2
    stride, padding, dilation = (np.broadcast_to(sizes, axes).tolist() for sizes in (stride, padding, dilation))
    padded = np.pad(x.positions, [(0, 0), (0, 0), *zip(padding, padding, strict=True)], constant_values=x.size)
    spans = [gap * (taps - 1) + 1 for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, 2 + axes)))
    windows = windows[tuple(slice(None, None, step) for step in (1, 1, *stride, *dilation))]
    taps, places = math.prod(weight.shape[2:]), math.prod(call.shape[2:])
    patches = windows.reshape(x.shape[0], groups, -1, places, taps).transpose(1, 2, 4, 0, 3)
    inner = weight.shape[1] * taps
    columns = joined([x, constant(0.0, [1])]).take(patches.reshape(groups, inner, -1))
    product = matrix_product(weight.reshape([groups, -1, inner]), columns, call.name)
    result = product.take(product.positions.reshape(-1, x.shape[0], places).swapaxes(0, 1)).reshape(call.shape)
    return result if bias is None else result + bias.reshape([-1, *[1] * axes])


@decomposition("glu")
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    a, b = x.chunk(2, dim)
    return a * b.sigmoid()


@decomposition("addcmul")
def _added_product(term: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor:
    return term + value * (a * b)


@decomposition("addcdiv")
def _added_quotient(term: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor:
    return term + value * (a / b)


@decomposition("_trilinear")
def _bilinear(a: Tensor, weight: Tensor, b: Tensor, *layout: Any) -> Tensor:
    """nn.Bilinear, by whichever way needs the fewest units."""
    outputs, left, right = weight.shape
    if outputs >= max(left, right):
        return (a[:, :, None] * b[:, None]).flatten(1) @ weight.flatten(1).T
    a, weight, b = (a, weight, b) if right <= left else (b, weight.mT, a)
    return torch.bmm(torch.einsum("ni,oij->noj", a, weight), b[:, :, None])[:, :, 0]
