"""How each supported torch layer acts on a value of the chain."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cumulantnet._errors import CumulantNetError
from cumulantnet.runtime.activations import MODULE_FUNCTIONS, ActivationFunction
from cumulantnet.runtime.operations import Chain, Value

Reader = Callable[[Chain, Value, Any, str], Value]

TRAINING_MODE = "its training mode would change the answer: call model.eval() first"


def require_axes(value: Value, *counts: int) -> None:
    """torch takes a batch with too few axes for one sample, and would then mix the samples."""
    if len(value.shape) not in counts:
        wanted = " or ".join(map(str, counts))
        raise CumulantNetError(
            f"it needs samples with {wanted} axes, but they have the shape {value.shape}; "
            f"state the shape of one input with input_shape="
        )


def reshape(value: Value, view: Callable[[Tensor], Tensor]) -> Value:
    """Apply a view that keeps the order of the entries. Two batch sizes show that it spares that axis."""
    for batch in (2, 3):
        shape = view(torch.empty(batch, *value.shape, device="meta")).shape
        if len(shape) < 1 or shape[0] != batch or math.prod(shape[1:]) != value.size:
            raise CumulantNetError("it reshapes the batch axis")
    return Value(value.map, tuple(shape[1:]))


def _linear(chain: Chain, value: Value, layer: nn.Linear, name: str) -> Value:
    return chain.linear(value, layer.weight, layer.bias, name)


def _convolution(chain: Chain, value: Value, layer: nn.Conv1d | nn.Conv2d, name: str) -> Value:
    axes = len(layer.kernel_size)
    require_axes(value, axes + 1)
    weight = layer.weight
    result = chain.transform(value, lambda x: layer._conv_forward(x, weight, None), name)
    return result if layer.bias is None else chain.shift(result, layer.bias.reshape(-1, *[1] * axes), name)


def _pooling(axes: int, chain: Chain, value: Value, layer: nn.Module, name: str) -> Value:
    require_axes(value, axes, axes + 1)
    return chain.transform(value, layer.forward, name)


def _batch_norm(chain: Chain, value: Value, layer: nn.BatchNorm1d | nn.BatchNorm2d, name: str) -> Value:
    if layer.running_mean is None or layer.running_var is None:
        raise CumulantNetError("it has no running statistics, so its result depends on the batch")
    if layer.training:
        raise CumulantNetError(TRAINING_MODE)
    require_axes(value, *((3,) if isinstance(layer, nn.BatchNorm2d) else (1, 2)))
    if value.shape[0] != layer.num_features:
        raise CumulantNetError(
            f"it takes {layer.num_features} channels, but its input has shape {value.shape}"
        )
    gain = torch.rsqrt(layer.running_var + layer.eps)
    gain = gain if layer.weight is None else gain * layer.weight
    offset = -gain * layer.running_mean if layer.bias is None else layer.bias - gain * layer.running_mean
    channels = (-1, *[1] * (len(value.shape) - 1))
    scaled = chain.transform(value, lambda x: x * gain.reshape(channels), name)
    return chain.shift(scaled, offset.reshape(channels), name)


def _dropout(chain: Chain, value: Value, layer: nn.Dropout, name: str) -> Value:
    if layer.training and layer.p > 0:
        raise CumulantNetError(TRAINING_MODE)
    return value


def _view(chain: Chain, value: Value, layer: nn.Module, name: str) -> Value:
    return reshape(value, layer.forward)


def _activation(
    describe: Callable[[Any], ActivationFunction], chain: Chain, value: Value, layer: nn.Module, name: str
) -> Value:
    return chain.activate(value, describe(layer), name, vars(layer).get("inplace", False))


READERS: dict[type[nn.Module], Reader] = {
    nn.Linear: _linear,
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.AvgPool1d: functools.partial(_pooling, 1),
    nn.AvgPool2d: functools.partial(_pooling, 2),
    nn.AdaptiveAvgPool1d: functools.partial(_pooling, 1),
    nn.AdaptiveAvgPool2d: functools.partial(_pooling, 2),
    nn.BatchNorm1d: _batch_norm,
    nn.BatchNorm2d: _batch_norm,
    nn.Dropout: _dropout,
    nn.Dropout1d: _dropout,
    nn.Dropout2d: _dropout,
    nn.AlphaDropout: _dropout,
    nn.Flatten: _view,
    nn.Unflatten: _view,
    nn.Identity: lambda chain, value, layer, name: value,
    **{kind: functools.partial(_activation, describe) for kind, describe in MODULE_FUNCTIONS.items()},
}


@functools.lru_cache(maxsize=256)
def _class_reader(kind: type[nn.Module]) -> Reader | None:
    return next(
        (READERS[base] for base in kind.__mro__ if base in READERS and kind.forward is base.forward), None
    )


def reader_of(layer: nn.Module) -> Reader | None:
    """The reader of a supported layer, or of a subclass that leaves its forward alone."""
    return None if "forward" in vars(layer) else _class_reader(type(layer))


def layer_name(path: str, layer: nn.Module) -> str:
    return f"layer {path} ({type(layer).__name__})" if path else f"the model ({type(layer).__name__})"


def read_layer(reader: Reader, chain: Chain, value: Value, layer: Any, name: str) -> Value:
    """Run a reader, and put the layer's name and position in front of whatever it refuses."""
    try:
        return reader(chain, value, layer, name)
    except CumulantNetError as error:
        raise type(error)(f"cannot propagate through {name}: {error}") from None
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise CumulantNetError(
            f"cannot propagate through {name} with samples of shape {value.shape}: {error}"
        ) from error


def unsupported(name: str) -> CumulantNetError:
    return CumulantNetError(
        f"cannot propagate through {name}: it is not supported. The layers are Linear, Conv1d, Conv2d, "
        f"average pooling, Flatten, Unflatten, BatchNorm, Dropout and sums; "
        f"wrap any other activation in cumulantnet.Elementwise"
    )
