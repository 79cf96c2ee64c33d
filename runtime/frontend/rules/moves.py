"""Operations that only move entries. Each is run on the entries' numbers, which shows where they go."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.graph import Value, constant, joined
from cumulantnet.runtime.frontend.maps import Convolution
from cumulantnet.runtime.frontend.rules.table import AtenCall, any_value, rule
from cumulantnet.runtime.frontend.tracing.tape import substituted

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
def _zero_padding(call: AtenCall, x: Value, pad: Sequence[int], value: float = 0) -> Any:
    """Around an image this is a convolution, so that the covariance can stay local."""
    if value or len(pad) != 4 or min(pad) < 0 or len(x.shape) != 4 or x.shape[0] != 1:
        return NotImplemented
    (left, right, top, bottom), (_, channels, height, width) = pad, x.shape
    margins = max(top, bottom), max(left, right)
    kernel = torch.zeros(channels, 1, abs(top - bottom) + 1, abs(left - right) + 1, device="cpu")
    kernel[:, :, margins[0] - top, margins[1] - left] = 1
    return x.mapped(Convolution(kernel, (channels, height, width), padding=margins, groups=channels), call.shape)


@rule(*_MOVED)
def _move(call: AtenCall, *arguments: Any, **options: Any) -> Any:
    moved = _MOVED[call.kind]
    if any_value([item for position, item in enumerate(arguments) if position not in moved]):
        return NotImplemented
    if "reduce" in options or (call.kind == "index_put" and any(arguments[3:])):
        return NotImplemented
    sources = [constant(0.0, [1])]

    def numbered(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [numbered(part) for part in item]
        start = sum(source.size for source in sources)
        sources.append(item if isinstance(item, Value) else constant(item))
        if not isinstance(item, Value | Tensor):
            return start
        numbers = torch.arange(start, start + sources[-1].size, dtype=torch.float64, device="cpu")
        return numbers.reshape(sources[-1].shape)

    operands = [
        numbered(item) if position in moved else substituted(item, Tensor, Tensor.cpu)
        for position, item in enumerate(arguments)
    ]
    result, entries = call.operation(*operands, **options), joined(sources)
    return [entries.take(part.long().numpy()) for part in ([result] if isinstance(result, Tensor) else result)]


@rule("clone", "_to_copy", "nan_to_num")
def _cast(call: AtenCall, x: Value, *replacements: Any, **options: Any) -> Value:
    if not call.results[0].is_floating_point():
        raise CumulantNetError(f"it rounds a value that depends on the input to {call.results[0].dtype}")
    return x


@rule("copy", "fill")
def _overwrite(call: AtenCall, old: Any, new: Any, non_blocking: bool = False) -> Value:
    return _cast(call, new) if isinstance(new, Value) else constant(new)


@rule("zero")
def _zero(call: AtenCall, old: Value) -> Value:
    return constant(0.0)
