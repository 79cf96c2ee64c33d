"""ONNX's operators in torch. Each function takes the operator's inputs in order, and its attributes by name."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.io.onnx_files import recurrent, windows
from cumulantnet.runtime.io.onnx_files.windows import numbers, require

_TYPES = {
    name: getattr(torch, name.lower())
    for name in ("BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE")
}


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(numbers(min), numbers(max))


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.relu(x) * (1 - slope) + x * slope


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    return a @ b * alpha if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


def _batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **settings: Any) -> Tensor:
    require(
        not settings.get("training_mode") and settings.get("spatial", 1), "training mode, or a mean for each pixel,"
    )
    return functional.batch_norm(x, mean, variance, scale, bias, eps=settings.get("epsilon", 1e-5))


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    scaled = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def _rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int = 0, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Without a number of groups, each channel is one."""
    return functional.group_norm(x, num_groups or x.shape[1], scale, bias, epsilon)


def _softmax(
    function: Callable[..., Tensor], x: Tensor, *, axis: int = -1, flattens: bool = False, safe: bool = False
) -> Tensor:
    function = torch.ops.aten._safe_softmax if safe else function
    return function(x.flatten(axis), -1).reshape(x.shape) if flattens else function(x, axis)


def _reduce(
    function: Callable[..., Tensor], x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    axes = numbers(axes)
    if not axes and noop_with_empty_axes:
        return x.abs() if function is torch.linalg.vector_norm else x
    return function(x, dim=axes or list(range(x.ndim)), keepdim=bool(keepdims))


def _reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(numbers(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = np.ravel(numbers(axes)).tolist()
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> Any:
    return x.chunk(num_outputs, axis) if split is None else x.split(numbers(split), axis)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = numbers(starts), numbers(ends)
    axes, steps = numbers(axes) or range(len(starts)), numbers(steps) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        places = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = x.index_select(axis, torch.tensor(places, dtype=torch.long, device=x.device))
    return x


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (indices.to(x.device).flatten(),)].reshape(
        (*x.shape[: axis % x.ndim], *indices.shape, *x.shape[axis % x.ndim + 1 :])
    )


def _sized(shape: Any) -> list[int]:
    sizes: list[int] = list(numbers(shape))
    require_memory(8 * math.prod(sizes), f"a tensor of shape {tuple(sizes)}")
    return sizes


def _filled(shape: Tensor, *, value: Any = 0.0) -> Tensor:
    return torch.full(_sized(shape), value, device=shape.device)


def _cast(x: Tensor, *, to: str) -> Tensor:
    require(to in _TYPES, f"the type {to}")
    if to in ("FLOAT", "DOUBLE"):
        return x if x.is_floating_point() else x.double()
    return x.to(_TYPES[to])


def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, is_off: int = 0) -> Tensor:
    return functional.dropout(x, 0.5 if ratio is None else numbers(ratio), bool(numbers(training_mode) and not is_off))


def _normal(like: Tensor, *, mean: float = 0, scale: float = 1, dtype: int = 1, seed: float = 0) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, device=like.device) * scale + mean


_SAME_IN_TORCH = (
    "Add Sub Mul Neg Sqrt Reciprocal Exp Log Abs Sign Floor Ceil Erf Sin Cos Sinh Cosh Atan Asinh Tanh Sigmoid "
    "Relu IsNaN Greater Less Where MatMul"
)
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_IN_TORCH.split()},
    **{name: getattr(functional, name.lower()) for name in ("Softplus", "Softsign", "HardSwish", "Mish")},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("Not", "And", "Or")},
    "Div": _divide,
    "Pow": lambda x, exponent: x ** (exponent if exponent.ndim else exponent.item()),
    "Mod": lambda a, b, *, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Max": lambda *terms: functools.reduce(torch.maximum, terms),
    "Min": lambda *terms: functools.reduce(torch.minimum, terms),
    "Sum": lambda *terms: functools.reduce(torch.add, terms),
    "Mean": lambda *terms: functools.reduce(torch.add, terms) / len(terms),
    "Clip": _clip,
    "PRelu": _prelu,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "ThresholdedRelu": lambda x, *, alpha=1.0: functional.threshold(x, alpha, 0),
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Celu": lambda x, *, alpha=1.0: functional.celu(x, alpha),
    "Selu": lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * functional.elu(x, alpha),
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "Gemm": _gemm,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "MaxPool": windows.max_pool,
    "AveragePool": windows.average_pool,
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "Pad": windows.pad,
    "Resize": windows.resize,
    "Upsample": windows.upsample,
    "DepthToSpace": windows.depth_to_space,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "Softmax": functools.partial(_softmax, torch.softmax),
    "LogSoftmax": functools.partial(_softmax, torch.log_softmax),
    "ReduceSum": functools.partial(_reduce, torch.sum),
    "ReduceMean": functools.partial(_reduce, torch.mean),
    "ReduceMax": functools.partial(_reduce, torch.amax),
    "ReduceMin": functools.partial(_reduce, torch.amin),
    "ReduceL2": functools.partial(_reduce, torch.linalg.vector_norm),
    "RNN": recurrent.rnn,
    "GRU": recurrent.gru,
    "LSTM": recurrent.lstm,
    "Identity": lambda x: x,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Reshape": _reshape,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(numbers(axes)),
    "Unsqueeze": _unsqueeze,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, _sized(shape))),
    "Tile": lambda x, repeats: x.repeat(_sized(repeats)),
    "Trilu": lambda x, k=None, *, upper=1: (torch.triu if upper else torch.tril)(x, numbers(k) or 0),
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long, device=x.device),
    "ConstantOfShape": _filled,
    "Range": lambda start, end, step: torch.arange(*map(numbers, (start, end, step)), device=start.device).to(start),
    "Cast": _cast,
    "CastLike": lambda x, like, **rounding: x.to(like.dtype),
    "Dropout": _dropout,
    "RandomNormalLike": _normal,
    "RandomNormal": lambda *, shape, **law: _normal(torch.empty(_sized(shape)), **law),
}
