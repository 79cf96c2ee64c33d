"""Functions of whole rows: softmax and attention, normalisations, and measures of spread."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.aten.masks import offsets, zeroed
from cumulantnet.runtime.frontend.aten.products import multiplied, power
from cumulantnet.runtime.frontend.aten.table import AtenCall, decomposition, rule
from cumulantnet.runtime.frontend.graph import Symbolic, apply_vertex
from cumulantnet.runtime.frontend.vertices import RowFunction, Rows


@rule("_softmax", "_safe_softmax", "_log_softmax")
def _softmax(call: AtenCall, x: Symbolic, dim: int, *casting: Any, **options: Any) -> Symbolic:
    masked = np.zeros(x.shape, bool) if (found := offsets(x)) is None else np.isneginf(found)
    rows = np.moveaxis(x.positions, dim, -1)
    flags = torch.from_numpy(masked.ravel()[rows]).reshape(-1, rows.shape[-1]) if masked.any() else None
    kind: RowFunction = "log_softmax" if call.kind == "_log_softmax" else "softmax"
    if flags is not None and kind == "log_softmax":
        raise CumulantNetError("its masked entries are -inf, which has no cumulants")
    vertex = Rows(kind, x.size // rows.shape[-1], rows.shape[-1], masked=flags, name=call.name)
    result = apply_vertex(vertex, [(x if flags is None else zeroed(x, masked)).take(rows)], rows.shape)
    return result.take(np.moveaxis(result.positions, -1, dim))


@decomposition("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """torch comes here only without dropout. Heads of the query may share those of the key and the value."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    logits = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        logits = logits + logits.new_full(logits.shape[-2:], -math.inf).triu(1)
    weights: Tensor = torch.ops.aten._safe_softmax(logits if attn_mask is None else logits + attn_mask, -1)
    return weights @ value


@decomposition("logsumexp")
def _log_sum_exp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    rows = x.movedim(list(dim), list(range(-len(dim), 0))).flatten(-len(dim))
    return (rows - rows.log_softmax(-1)).mean(-1).reshape(x.sum(list(dim), keepdim).shape)


def _normalised(
    call: AtenCall, kind: RowFunction, x: Symbolic, length: int, eps: float, weight: Any, bias: Any
) -> Symbolic:
    """Of rows that lie one after the other. The weight and the bias broadcast against x."""
    result = apply_vertex(Rows(kind, x.size // length, length, eps, name=call.name), [x], x.shape)
    result = result if weight is None else multiplied(result, weight, call.name)
    return result if bias is None else result + bias


def _by_channel(x: Symbolic, *parameters: Any) -> list[Any]:
    return [None if each is None else each.reshape([-1, *[1] * (len(x.shape) - 2)]) for each in parameters]


@rule("native_layer_norm")
def _layer_norm(call: AtenCall, x: Symbolic, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Symbolic:
    return _normalised(call, "layer_norm", x, math.prod(shape), eps, weight, bias)


@rule("rms_norm")
def _rms_norm(
    call: AtenCall, x: Symbolic, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Symbolic:
    eps = torch.finfo(torch.promote_types(call.results[0].dtype, torch.float32)).eps if eps is None else eps
    return _normalised(call, "rms_norm", x, math.prod(normalized_shape), eps, weight, None)


@rule("native_group_norm")
def _group_norm(
    call: AtenCall, x: Symbolic, weight: Any, bias: Any, count: int, channels: int, places: int, groups: int, eps: float
) -> Symbolic:
    return _normalised(call, "layer_norm", x, channels // groups * places, eps, *_by_channel(x, weight, bias))


@rule("native_batch_norm")
def _instance_norm(
    call: AtenCall,
    x: Symbolic,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """torch writes it as the batch norm of one sample."""
    if not training or x.shape[0] != 1:
        return NotImplemented
    return _normalised(call, "layer_norm", x, math.prod(x.shape[2:]), eps, *_by_channel(x, weight, bias))


def _row_sums(x: Symbolic, dim: Sequence[int] | None) -> Symbolic:
    axes = [axis % len(x.shape) for axis in dim or range(len(x.shape))]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return x.apply(lambda rows: rows.sum([axis + 1 for axis in axes]), shape)


@rule("var", "std", "var_mean", "std_mean")
def _spread(
    call: AtenCall,
    x: Symbolic,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Symbolic, Symbolic]:
    count = x.size // math.prod(call.shape)
    mean = _row_sums(x, dim) * (1 / count)
    centred, freedom = x - mean, count - (1 if correction is None else correction)
    if freedom <= 0:
        raise CumulantNetError(f"it takes the spread of {count} entries, which is not defined")
    spread = _row_sums(multiplied(centred, centred, f"the squares in {call.name}"), dim) * (1 / freedom)
    spread = power(spread, 0.5, call.name) if call.kind.startswith("std") else spread
    return spread.reshape(call.shape), mean.reshape(call.shape)


@rule("linalg_vector_norm")
def _length(
    call: AtenCall, x: Symbolic, ord: float = 2, dim: Sequence[int] | None = None, *rest: Any, **options: Any
) -> Any:
    if ord != 2:
        return NotImplemented
    squares = multiplied(x, x, f"the squares in {call.name}")
    return power(_row_sums(squares, dim), 0.5, call.name).reshape(call.shape)
