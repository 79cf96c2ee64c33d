"""How each supported torch layer acts on a value of the chain."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.networks.activations import MODULE_FUNCTIONS, ActivationFunction
from cumulantnet.runtime.networks.operations import Chain, Value

Reader = Callable[[Chain, Value, Any, str], Value]

BATCH_SIZES = (2, 3)  # what is equal for both does not depend on the batch
TRAINING_MODE = "its training mode would change the answer: call model.eval() first"
_UNSUPPORTED = (
    "it is not supported. Models may hold Linear, Conv1d, Conv2d, average pooling, reshapes, BatchNorm, "
    "Dropout, sums and the named activations; wrap any other activation in cumulantnet.Elementwise"
)


def require_axes(value: Value, *counts: int) -> None:
    """torch takes a batch with too few axes for one sample, and would then mix the samples."""
    if len(value.shape) not in counts:
        wanted = " or ".join(map(str, counts))
        raise CumulantNetError(
            f"it needs samples with {wanted} axes, but they have the shape {value.shape}; "
            f"state the shape of one input with input_shape="
        )


def reshape(value: Value, view: Callable[[Tensor], Tensor]) -> Value:
    """Apply a view that keeps the order of the entries, and must spare the batch axis."""
    for batch in BATCH_SIZES:
        try:
            shape = view(torch.empty(batch, *value.shape, device="meta")).shape
        except RuntimeError as error:
            raise CumulantNetError(
                f"it does not fit a batch of {batch} samples of shape {value.shape}: {error}"
            ) from None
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


def batch_norm(
    chain: Chain,
    value: Value,
    name: str,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = None,
    eps: float = 1e-5,
) -> Value:
    """After the first three, the arguments are those of torch's functional form."""
    if running_mean is None or running_var is None:
        raise CumulantNetError("it has no running statistics, so its result depends on the batch")
    if training:
        raise CumulantNetError(TRAINING_MODE)
    if value.shape[:1] != running_mean.shape:
        raise CumulantNetError(f"it takes {len(running_mean)} channels, but its input has shape {value.shape}")
    gain = torch.rsqrt(running_var + eps)
    gain = gain if weight is None else gain * weight
    offset = -gain * running_mean if bias is None else bias - gain * running_mean
    channels = (-1, *[1] * (len(value.shape) - 1))
    scaled = chain.transform(value, lambda x: x * gain.reshape(channels), name)
    return chain.shift(scaled, offset.reshape(channels), name)


def _batch_norm(chain: Chain, value: Value, layer: nn.BatchNorm1d | nn.BatchNorm2d, name: str) -> Value:
    require_axes(value, *((3,) if isinstance(layer, nn.BatchNorm2d) else (1, 2)))
    tensors = layer.running_mean, layer.running_var, layer.weight, layer.bias
    return batch_norm(chain, value, name, *tensors, training=layer.training, eps=layer.eps)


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
    return next((READERS[base] for base in kind.__mro__ if base in READERS and kind.forward is base.forward), None)


def reader_of(layer: nn.Module) -> Reader | None:
    """The reader of a supported layer, or of a subclass that leaves its forward alone."""
    kind: type = type(layer)
    return None if "forward" in vars(layer) else _class_reader(kind)


def keeps_forward(layer: nn.Module, kind: type[nn.Module]) -> bool:
    return type(layer).forward is kind.forward and "forward" not in vars(layer)


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def layer_name(path: str, layer: nn.Module) -> str:
    return f"layer {path} ({type(layer).__name__})" if path else f"the model ({type(layer).__name__})"


def read_layer(reader: Reader | None, chain: Chain, value: Value, layer: Any, name: str) -> Value:
    """Run a reader, and put the layer's name and position in front of whatever it refuses."""
    try:
        if reader is None:
            raise CumulantNetError(_UNSUPPORTED)
        return reader(chain, value, layer, name)
    except CumulantNetError as error:
        raise type(error)(f"cannot propagate through {name}: {error}") from None
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise CumulantNetError(
            f"cannot propagate through {name} with samples of shape {value.shape}: {error}"
        ) from error
