"""Operations that are linear, or affine, in the values that they read."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.frontend.graph import Value, constant
from cumulantnet.runtime.frontend.layers import folded_batch_norm
from cumulantnet.runtime.frontend.maps import Convolution, widest_float
from cumulantnet.runtime.frontend.rules.table import AtenCall, any_value, rule

Operand = Value | Tensor | float

# Each is linear in its first argument, and takes a batch on that argument's first axis.
_ON_BATCHES = (
    *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "col2im"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
# The arguments in which each of these is linear while the others are constant.
_LINEAR_IN = {"linalg_cross": (0, 1), "_linalg_solve_ex": (1,), "linalg_solve_triangular": (1,), "cholesky_solve": (0,)}


def _value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand)


def _pair(sizes: Sequence[int], missing: int | None = None) -> tuple[int, int]:
    """A setting for height and width. A single one is for both, or for the width if `missing` is given."""
    return sizes[0] if len(sizes) == 2 or missing is None else missing, sizes[-1]


@rule("add", "sub", "rsub")
def _sum(call: AtenCall, left: Any, right: Any, alpha: float = 1) -> Any:
    if call.kind == "rsub":
        left, right = right, left
    factor = alpha if call.kind == "add" else -alpha
    right = right if factor == 1 else right * factor
    return left + right if isinstance(left, Value) else right + left


@rule("mul")
def _scaled(call: AtenCall, left: Any, right: Any) -> Any:
    if isinstance(left, Value) and isinstance(right, Value):
        return NotImplemented
    return left * right if isinstance(left, Value) else right * left


@rule("div")
def _divided(call: AtenCall, left: Value, right: Operand, rounding_mode: str | None = None) -> Any:
    if isinstance(right, Value) or rounding_mode:
        return NotImplemented
    if isinstance(right, Tensor):
        return left * right.to(widest_float(right)).reciprocal()
    return left * (1 / right if right else math.inf)


@rule("neg")
def _negated(call: AtenCall, x: Value) -> Value:
    return -x


@rule("lerp")
def _interpolated(call: AtenCall, start: Operand, end: Operand, weight: Any) -> Any:
    return NotImplemented if any_value(weight) else _value(start) * (1 - weight) + _value(end) * weight


@rule("mm", "mv", "dot", "bmm")
def _matrix_product(call: AtenCall, left: Any, right: Any) -> Any:
    if isinstance(left, Value) and isinstance(right, Value):
        return NotImplemented
    if call.kind == "bmm":
        shape, operations = call.shape, 2 * math.prod(call.shape) * left.shape[-1]
        if isinstance(left, Value):
            return left.apply(lambda x: torch.einsum("rbij,bjk->rbik", x, right.to(x)), shape, operations)
        return right.apply(lambda x: torch.einsum("bij,rbjk->rbik", left.to(x), x), shape, operations)
    if isinstance(left, Value):
        return left.linear(_transposed(right) if right.ndim == 2 else right[None]).reshape(call.shape)
    product = right.take(right.positions.T).linear(left if left.ndim == 2 else left[None])
    return product.take(product.positions.T).reshape(call.shape)


def _transposed(matrix: Tensor) -> Tensor:
    """A layer's own parameter where that is what was transposed, since the compiled trainer looks for it."""
    result, base = matrix.T, matrix._base
    if base is None or (base.requires_grad and torch.is_grad_enabled() and matrix.grad_fn is None):
        return result
    same = (base.shape, base.stride(), base.storage_offset()) == (
        result.shape,
        result.stride(),
        result.storage_offset(),
    )
    return base if same else result


@rule("addmm", "_sparse_addmm", "addmv", "baddbmm")
def _affine(call: AtenCall, term: Any, left: Any, right: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    kind = {"addmv": "mv", "baddbmm": "bmm"}.get(call.kind, "mm")
    product = (
        _matrix_product(call._replace(kind=kind), left, right) if any_value(left, right) else constant(left @ right)
    )
    if product is NotImplemented:
        return product
    return product * alpha + (term if beta == 1 else term * beta) if beta else product * alpha


@rule("convolution", "_convolution")
def _convolution(call: AtenCall, x: Operand, weight: Any, bias: Any, *settings: Any) -> Any:
    if isinstance(weight, Value):
        return NotImplemented
    x, (stride, padding, dilation, is_transposed, _, groups) = _value(x), settings[:6]
    axes = weight.ndim - 2
    if x.shape[0] == 1 and axes < 3 and not is_transposed:
        image = x.shape[1], *_pair(x.shape[2:], 1)
        missing = (None, None) if axes == 2 else (1, 0)
        geometry = _pair(stride, missing[0]), _pair(padding, missing[1]), _pair(dilation, missing[0])
        result = x.mapped(
            Convolution(weight if axes == 2 else weight[:, :, None], image, *geometry, groups), call.shape
        )
    else:
        operations = 2 * weight[0].numel() * (x.size if is_transposed else math.prod(call.shape))
        result = x.apply(
            lambda rows: torch.convolution(rows.flatten(0, 1), weight.to(rows), None, *settings[:6]),
            call.shape,
            operations,
        )
    return result if bias is None else result + bias.reshape([-1, *[1] * axes])


@rule("avg_pool2d")
def _average_pool(
    call: AtenCall,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    *rest: Any,
) -> Any:
    """Sums over windows, each times the factor that torch gives it."""
    height, width = x.shape[-2:]
    channels = x.size // (height * width)
    ones = torch.ones(channels, 1, *_pair(kernel), dtype=torch.float64, device="cpu")
    sums = Convolution(ones, (channels, height, width), _pair(stride or kernel), _pair(padding), groups=channels)
    if sums.outputs != math.prod(call.shape):  # a last window hangs over the edge
        return NotImplemented
    blank = ones.new_ones(1, 1, height, width)
    counts = torch.conv2d(blank, ones[:1], None, sums.stride, sums.padding)
    factors = call.operation(blank, kernel, stride, padding, *rest) / counts
    return x.mapped(sums, call.shape) * factors[0, 0]


@rule("_adaptive_avg_pool2d")
def _even_average_pool(call: AtenCall, x: Value, size: Sequence[int]) -> Any:
    if any(side % parts for side, parts in zip(x.shape[-2:], size, strict=True)):
        return NotImplemented
    kernel = [side // parts for side, parts in zip(x.shape[-2:], size, strict=True)]
    return _average_pool(call._replace(kind="avg_pool2d"), x, kernel)


@rule(*_ON_BATCHES)
def _on_batches(call: AtenCall, x: Value, *settings: Any, **options: Any) -> Value:
    operation, has_batch = call.operation, call.kind != "col2im" or len(x.shape) == 3
    return x.apply(lambda rows: operation(rows.flatten(0, int(has_batch)), *settings, **options), call.shape)


@rule("sum", "mean", "trace")
def _reduction(
    call: AtenCall, x: Value, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    x = x.take(x.positions.diagonal()) if call.kind == "trace" else x.reshape(x.shape or [1])
    axes = [axis % len(x.shape) + 1 for axis in dim or range(len(x.shape))]
    reduce = torch.mean if call.kind == "mean" else torch.sum
    return x.apply(lambda rows: reduce(rows, axes), call.shape)


@rule(*_LINEAR_IN)
def _by_columns(call: AtenCall, *arguments: Any, **options: Any) -> Any:
    """These read their axes from the shapes, so they are run on one unit vector at a time."""
    positions = [position for position, item in enumerate(arguments) if isinstance(item, Value)]
    if len(positions) > 1 or positions[0] not in _LINEAR_IN[call.kind]:
        return NotImplemented
    operation, value = call.operation, arguments[positions[0]]

    def on_one(x: Tensor) -> Any:
        operands = [x if item is value else item.to(x) if isinstance(item, Tensor) else item for item in arguments]
        result = operation(*operands, **options)
        return result if isinstance(result, Tensor) else result[0]

    require_memory(8 * value.size * (value.size + 2 * math.prod(call.shape)), f"the matrix of {call.kind}")
    units = torch.eye(value.size, dtype=call.results[0].dtype, device=call.results[0].device)
    matrix = torch.stack([on_one(unit.reshape(value.shape)).flatten() for unit in units], 1)
    return value.reshape([-1]).linear(matrix).reshape(call.shape)


@rule("cumsum")
def _running_sum(call: AtenCall, x: Value, dim: int, dtype: Any = None) -> Value:
    return x.apply(lambda rows: rows.cumsum(dim % len(x.shape) + 1), call.shape)


@rule("index_add", "scatter_add")
def _scattered_sum(call: AtenCall, x: Operand, dim: int, index: Any, source: Operand, alpha: float = 1) -> Any:
    if isinstance(index, Value):
        return NotImplemented
    operation, shape, axis = call.operation, call.shape, dim % len(call.shape) + 1

    def scatter(rows: Tensor) -> Tensor:
        where = index if call.kind == "index_add" else index.expand(len(rows), *index.shape)
        result: Tensor = operation(rows.new_zeros(len(rows), *shape), axis, where, rows)
        return result

    return _value(source).apply(scatter, shape) * alpha + x


@rule("grid_sampler_2d", "grid_sampler_3d")
def _sampled(call: AtenCall, x: Value, grid: Any, *settings: Any) -> Any:
    if isinstance(grid, Value):
        return NotImplemented
    operation = call.operation
    return x.apply(
        lambda rows: operation(rows.flatten(0, 1), torch.cat([grid.to(rows)] * len(rows)), *settings), call.shape
    )


@rule("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm")
def _batch_norm(
    call: AtenCall, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: Any, *rest: Any
) -> Any:
    if any_value(weight, bias, mean, variance) or training is not False:
        return NotImplemented
    gain, offset = folded_batch_norm(weight, bias, mean, variance, rest[-1])
    channels = -1, *[1] * (len(x.shape) - 2)
    return x * gain.reshape(channels) + offset.reshape(channels)
