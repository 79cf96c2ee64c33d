"""Operations that are linear, or affine, in the values that they read. Some only move entries."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.frontend.aten.table import AtenCall, any_symbolic, rule
from cumulantnet.runtime.frontend.graph import Symbolic, constant, joined
from cumulantnet.runtime.frontend.layers import folded_batch_norm
from cumulantnet.runtime.frontend.maps import Convolution, widest_float

Operand = Symbolic | Tensor | float

# Each is linear in its first argument, and takes a batch on that argument's first axis.
_ON_BATCHES = (
    *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "col2im"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
# The arguments in which each of these is linear while the others are constant.
_LINEAR_IN = {"linalg_cross": (0, 1), "_linalg_solve_ex": (1,), "linalg_solve_triangular": (1,), "cholesky_solve": (0,)}


def _value(operand: Operand) -> Symbolic:
    return operand if isinstance(operand, Symbolic) else constant(operand)


def _pair(sizes: Sequence[int], missing: int | None = None) -> tuple[int, int]:
    """A setting for height and width. A single one is for both, or for the width if `missing` is given."""
    return sizes[0] if len(sizes) == 2 or missing is None else missing, sizes[-1]


@rule("add", "sub", "rsub")
def _sum(call: AtenCall, left: Any, right: Any, alpha: float = 1) -> Any:
    if call.kind == "rsub":
        left, right = right, left
    factor = alpha if call.kind == "add" else -alpha
    right = right if factor == 1 else right * factor
    return left + right if isinstance(left, Symbolic) else right + left


@rule("mul")
def _scaled(call: AtenCall, left: Any, right: Any) -> Any:
    if isinstance(left, Symbolic) and isinstance(right, Symbolic):
        return NotImplemented
    return left * right if isinstance(left, Symbolic) else right * left


@rule("div")
def _divided(call: AtenCall, left: Symbolic, right: Operand, rounding_mode: str | None = None) -> Any:
    if isinstance(right, Symbolic) or rounding_mode:
        return NotImplemented
    if isinstance(right, Tensor):
        return left * right.to(widest_float(right)).reciprocal()
    return left * (1 / right if right else math.inf)


@rule("neg")
def _negated(call: AtenCall, x: Symbolic) -> Symbolic:
    return -x


@rule("lerp")
def _interpolated(call: AtenCall, start: Operand, end: Operand, weight: Any) -> Any:
    return NotImplemented if any_symbolic(weight) else _value(start) * (1 - weight) + _value(end) * weight


@rule("mm", "mv", "dot", "bmm")
def _matrix_product(call: AtenCall, left: Any, right: Any) -> Any:
    if isinstance(left, Symbolic) and isinstance(right, Symbolic):
        return NotImplemented
    if call.kind == "bmm":
        shape, operations = call.shape, 2 * math.prod(call.shape) * left.shape[-1]
        if isinstance(left, Symbolic):
            return left.apply(lambda x: torch.einsum("rbij,bjk->rbik", x, right.to(x)), shape, operations)
        return right.apply(lambda x: torch.einsum("bij,rbjk->rbik", left.to(x), x), shape, operations)
    if isinstance(left, Symbolic):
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
        _matrix_product(call._replace(kind=kind), left, right) if any_symbolic(left, right) else constant(left @ right)
    )
    if product is NotImplemented:
        return product
    return product * alpha + (term if beta == 1 else term * beta) if beta else product * alpha


@rule("convolution", "_convolution")
def _convolution(call: AtenCall, x: Operand, weight: Any, bias: Any, *settings: Any) -> Any:
    if isinstance(weight, Symbolic):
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
    x: Symbolic,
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
def _even_average_pool(call: AtenCall, x: Symbolic, size: Sequence[int]) -> Any:
    if any(side % parts for side, parts in zip(x.shape[-2:], size, strict=True)):
        return NotImplemented
    kernel = [side // parts for side, parts in zip(x.shape[-2:], size, strict=True)]
    return _average_pool(call._replace(kind="avg_pool2d"), x, kernel)


@rule(*_ON_BATCHES)
def _on_batches(call: AtenCall, x: Symbolic, *settings: Any, **options: Any) -> Symbolic:
    operation, has_batch = call.operation, call.kind != "col2im" or len(x.shape) == 3
    return x.apply(lambda rows: operation(rows.flatten(0, int(has_batch)), *settings, **options), call.shape)


@rule("sum", "mean", "trace")
def _reduction(
    call: AtenCall, x: Symbolic, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> Symbolic:
    x = x.take(x.positions.diagonal()) if call.kind == "trace" else x.reshape(x.shape or [1])
    axes = [axis % len(x.shape) + 1 for axis in dim or range(len(x.shape))]
    reduce = torch.mean if call.kind == "mean" else torch.sum
    return x.apply(lambda rows: reduce(rows, axes), call.shape)


@rule(*_LINEAR_IN)
def _by_columns(call: AtenCall, *arguments: Any, **options: Any) -> Any:
    """These read their axes from the shapes, so they are run on one unit vector at a time."""
    positions = [position for position, item in enumerate(arguments) if isinstance(item, Symbolic)]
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
def _running_sum(call: AtenCall, x: Symbolic, dim: int, dtype: Any = None) -> Symbolic:
    return x.apply(lambda rows: rows.cumsum(dim % len(x.shape) + 1), call.shape)


@rule("index_add", "scatter_add")
def _scattered_sum(call: AtenCall, x: Operand, dim: int, index: Any, source: Operand, alpha: float = 1) -> Any:
    if isinstance(index, Symbolic):
        return NotImplemented
    operation, shape, axis = call.operation, call.shape, dim % len(call.shape) + 1

    def scatter(rows: Tensor) -> Tensor:
        where = index if call.kind == "index_add" else index.expand(len(rows), *index.shape)
        result: Tensor = operation(rows.new_zeros(len(rows), *shape), axis, where, rows)
        return result

    return _value(source).apply(scatter, shape) * alpha + x


@rule("grid_sampler_2d", "grid_sampler_3d")
def _sampled(call: AtenCall, x: Symbolic, grid: Any, *settings: Any) -> Any:
    if isinstance(grid, Symbolic):
        return NotImplemented
    operation = call.operation
    return x.apply(
        lambda rows: operation(rows.flatten(0, 1), torch.cat([grid.to(rows)] * len(rows)), *settings), call.shape
    )


@rule("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm")
def _batch_norm(
    call: AtenCall, x: Symbolic, weight: Any, bias: Any, mean: Any, variance: Any, training: Any, *rest: Any
) -> Any:
    if any_symbolic(weight, bias, mean, variance) or training is not False:
        return NotImplemented
    gain, offset = folded_batch_norm(weight, bias, mean, variance, rest[-1])
    channels = -1, *[1] * (len(x.shape) - 2)
    return x * gain.reshape(channels) + offset.reshape(channels)


# The positions of the arguments whose entries are moved. What an operation leaves empty is zero.
_MOVED: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("cat", "stack", "flip", "roll", "rot90", "repeat", "tril", "triu", "diag_embed"), (0,)),
    **dict.fromkeys(("index", "_unsafe_index", "index_select", "gather", "take", "masked_select", "embedding"), (0,)),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col", "block_diag"), (0,)),
    **dict.fromkeys(("diagonal_copy", "narrow_copy"), (0,)),
    **{f"{kind}_pad{axes}d": (0,) for kind in ("reflection", "replication") for axes in (1, 2, 3)},
    **{f"{kind}{axes}d": (0,) for kind in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)},
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("constant_pad_nd", "masked_fill", "masked_scatter", "index_put"), (0, 2)),
    **dict.fromkeys(("index_copy", "index_fill", "scatter"), (0, 3)),
    "where": (1, 2),
}


@rule("constant_pad_nd")
def _zero_padding(call: AtenCall, x: Symbolic, pad: Sequence[int], value: float = 0) -> Any:
    """Around an image this is a convolution, so that the covariance can stay local."""
    if value or len(pad) != 4 or min(pad) < 0 or len(x.shape) != 4 or x.shape[0] != 1:
        return NotImplemented
    (left, right, top, bottom), (_, channels, height, width) = pad, x.shape
    margins = max(top, bottom), max(left, right)
    kernel = torch.zeros(channels, 1, abs(top - bottom) + 1, abs(left - right) + 1, device="cpu")
    kernel[:, :, margins[0] - top, margins[1] - left] = 1
    return x.mapped(Convolution(kernel, (channels, height, width), padding=margins, groups=channels), call.shape)


def _on_cpu(item: Any) -> Any:
    return item.cpu() if isinstance(item, Tensor) else list(map(_on_cpu, item)) if isinstance(item, list) else item


@rule(*_MOVED)
def _move(call: AtenCall, *arguments: Any, **options: Any) -> Any:
    moved = _MOVED[call.kind]
    if any_symbolic([item for position, item in enumerate(arguments) if position not in moved]):
        return NotImplemented
    if "reduce" in options or (call.kind == "index_put" and any(arguments[3:])):
        return NotImplemented
    sources = [constant(0.0, [1])]

    def numbered(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [numbered(part) for part in item]
        start = sum(source.size for source in sources)
        sources.append(item if isinstance(item, Symbolic) else constant(item))
        if not isinstance(item, Symbolic | Tensor):
            return start
        numbers = torch.arange(start, start + sources[-1].size, dtype=torch.float64, device="cpu")
        return numbers.reshape(sources[-1].shape)

    operands = [numbered(item) if position in moved else _on_cpu(item) for position, item in enumerate(arguments)]
    result, entries = call.operation(*operands, **options), joined(sources)
    return [entries.take(part.long().numpy()) for part in ([result] if isinstance(result, Tensor) else result)]


@rule("clone", "_to_copy", "nan_to_num")
def _cast(call: AtenCall, x: Symbolic, *replacements: Any, **options: Any) -> Symbolic:
    if not call.results[0].is_floating_point():
        raise CumulantNetError(f"it rounds a value that depends on the input to {call.results[0].dtype}")
    return x


@rule("copy", "fill")
def _overwrite(call: AtenCall, old: Any, new: Any, non_blocking: bool = False) -> Symbolic:
    return _cast(call, new) if isinstance(new, Symbolic) else constant(new)


@rule("zero")
def _zero(call: AtenCall, old: Symbolic) -> Symbolic:
    return constant(0.0)
