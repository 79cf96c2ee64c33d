"""Read a torch model as affine maps and activations in turn."""

import math
from collections.abc import Sequence
from numbers import Integral

from torch import nn

from cumulantnet._errors import CumulantNetError
from cumulantnet.runtime.layers import layer_name, read_layer, reader_of, unsupported
from cumulantnet.runtime.operations import Activation, Affine, Chain, Value

__all__ = ["Activation", "Affine", "read_network", "sample_shape"]


def read_network(
    model: nn.Module, width: int, input_shape: Sequence[int] | None = None
) -> list[Affine | Activation]:
    """The model on flattened samples of `width` features: Affine, Activation, ..., Affine.

    Weights and biases are differentiable functions of the model's parameters as they are now.
    """
    shape = sample_shape(model, width, input_shape)
    chain = Chain(model, width)
    output = _read_module(chain, Value(Affine(None, None, "input"), shape), model, "")
    return [*chain.operations, output.map]


def sample_shape(model: nn.Module, width: int, input_shape: Sequence[int] | None) -> tuple[int, ...]:
    """The shape in which the model takes one sample. A loaded model remembers its own."""
    if not isinstance(model, nn.Module):
        raise CumulantNetError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if input_shape is None and type(model) is nn.Sequential:
        input_shape = vars(model).get("input_shape")
    if input_shape is None:
        return (width,)
    shape = checked_shape(input_shape)
    if math.prod(shape) != width:
        raise CumulantNetError(f"input_shape {shape} holds {math.prod(shape)} features, the input {width}")
    return shape


def checked_shape(input_shape: Sequence[int]) -> tuple[int, ...]:
    sizes = input_shape if isinstance(input_shape, Sequence) else ()
    if not sizes or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise CumulantNetError(
            f"input_shape must be the positive sizes of one sample, such as (1, 28, 28), not {input_shape!r}"
        )
    return tuple(map(int, sizes))


def _read_module(chain: Chain, value: Value, module: nn.Module, path: str) -> Value:
    reader = reader_of(module)
    if reader is not None:
        return read_layer(reader, chain, value, module, layer_name(path, module))
    if type(module).forward is not nn.Sequential.forward or "forward" in vars(module):
        raise unsupported(layer_name(path, module))
    for key, child in zip(module._modules, module, strict=True):  # type: ignore[call-overload]
        value = _read_module(chain, value, child, f"{path}.{key}" if path else key)
    return value
