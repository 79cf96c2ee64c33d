"""The quick reading of a Sequential of torch's own layers, whose maps are dense layers or small. It runs nothing."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.layers import (
    folded_batch_norm,
    has_global_hooks,
    has_hooks,
    layer_name,
    require_features,
)
from cumulantnet.runtime.frontend.maps import Affine, is_small
from cumulantnet.runtime.frontend.vertices import Activation, Operation
from cumulantnet.runtime.networks.activations import MODULE_FUNCTIONS

Shape = tuple[int, ...]
Linear = Callable[[Tensor], Tensor]

# The numbers of axes that a sample may have. With fewer, torch would take the batch for one sample.
_AXES: dict[type, Shape] = {
    nn.Conv1d: (2,),
    nn.Conv2d: (3,),
    nn.BatchNorm1d: (1, 2),
    nn.BatchNorm2d: (3,),
    **dict.fromkeys((nn.AvgPool1d, nn.AdaptiveAvgPool1d), (1, 2)),
    **dict.fromkeys((nn.AvgPool2d, nn.AdaptiveAvgPool2d), (2, 3)),
}
_DROPOUTS = {nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout}


def read_stack(model: nn.Module, shape: Shape, width: int) -> list[Operation] | None:
    """None for any other model, and for most that cannot run: tracing reads those, or says what is wrong."""
    if has_global_hooks():
        return None
    operations: list[Operation] = []
    pending = Affine(None, None, "input")
    for path, layer in leaves(model):
        kind: type = type(layer)
        if not _is_plain(layer):
            return None
        name = layer_name(path, layer)
        if kind in MODULE_FUNCTIONS:
            try:
                function = MODULE_FUNCTIONS[kind](layer)
            except CumulantNetError as error:
                raise CumulantNetError(f"cannot propagate through {name}: {error}") from None
            operations += [pending, Activation(function, width := math.prod(shape), name=name)]
            pending = Affine(None, None, name)
        elif kind is nn.Linear and pending.weight is None and len(shape) == 1:
            weight, bias = _tensors(layer)
            require_features(weight, shape, name)
            pending, shape = Affine(weight, bias, name), (weight.shape[0],)
        elif kind is not nn.Identity and (kind not in _DROPOUTS or (layer.training and layer.p)):
            try:
                if (result := _followed_by(pending, layer, name, shape, width, model)) is None:
                    return None
            except (RuntimeError, IndexError, ValueError):
                return None
            pending, shape = result
    return [*operations, pending]


def _tensors(layer: Any) -> tuple[Tensor, Tensor | None]:
    return layer.weight, layer.bias


def _followed_by(
    pending: Affine, layer: Any, name: str, shape: Shape, width: int, model: nn.Module
) -> tuple[Affine, Shape] | None:
    """The layer applied to each column of the pending map, and to its bias."""
    if type(layer) in (nn.Flatten, nn.Unflatten):
        batch, *sizes = layer.forward(torch.empty(2, *shape, device="meta")).shape
        axis = layer.start_dim if type(layer) is nn.Flatten else layer.dim
        return (pending, tuple(sizes)) if batch == 2 and axis % (len(shape) + 1) else None
    if (parts := _linear_and_offset(layer, shape)) is None:
        return None
    (linear, offset), weight = parts, pending.weight
    like = next(model.parameters(), torch.empty(0, dtype=torch.float64)) if weight is None else weight
    bias = linear(like.new_zeros(1, *shape) if pending.bias is None else pending.bias.reshape(1, *shape))
    if not is_small(width, bias.numel()) and (weight is None or len(shape) > 1):
        return None
    columns = torch.eye(width, dtype=like.dtype, device=like.device) if weight is None else weight.T
    weight = linear(columns.reshape(width, *shape)).reshape(width, -1).T.contiguous()
    return Affine(weight, (bias if offset is None else bias + offset).flatten(), name), tuple(bias.shape[1:])


def _linear_and_offset(layer: Any, shape: Shape) -> tuple[Linear, Tensor | None] | None:
    channels = -1, *[1] * (len(shape) - 1)
    if type(layer) is nn.Linear:
        return lambda x: functional.linear(x, layer.weight), layer.bias
    if len(shape) not in _AXES.get(type(layer), ()):
        return None
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        offset = None if layer.bias is None else layer.bias.reshape(channels)
        return lambda x: layer._conv_forward(x, layer.weight, None), offset
    if not isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        return layer.forward, None
    if layer.training or layer.running_mean is None or layer.running_mean.shape != shape[:1]:
        return None
    gain, offset = folded_batch_norm(*_tensors(layer), layer.running_mean, layer.running_var, layer.eps)
    return gain.reshape(channels).mul, offset.reshape(channels)


def _is_plain(layer: nn.Module) -> bool:
    return "forward" not in vars(layer) and not has_hooks(layer)


def leaves(layer: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    waiting = [("", layer)]
    while waiting:
        path, layer = waiting.pop()
        if type(layer) is nn.Sequential and _is_plain(layer):
            children = zip(layer._modules, layer, strict=True)
            waiting += [(f"{path}.{key}" if path else key, child) for key, child in children][::-1]
        else:
            yield path, layer
