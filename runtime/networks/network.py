"""Read a torch model as affine maps and activations in turn."""

import math
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.networks.graphs import read_custom
from cumulantnet.runtime.networks.layers import has_hooks, keeps_forward, layer_name, read_layer, reader_of
from cumulantnet.runtime.networks.maps import Affine
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.networks.operations import Activation, Chain, Value

__all__ = ["Activation", "Affine", "read_network", "sample_shape"]


def read_network(model: nn.Module, width: int, input_shape: Sequence[int] | None = None) -> list[Affine | Activation]:
    """The model on flattened samples of `width` features: Affine, Activation, ..., Affine.

    Weights and biases are differentiable functions of the model's parameters as they are now.
    """
    shape = sample_shape(model, width, input_shape)
    chain = _read(model, shape)
    if chain.hooked or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        chain = _read_hooked(model, shape, chain)
    return chain.operations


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


def _read(model: nn.Module, shape: tuple[int, ...]) -> Chain:
    chain = Chain(model, math.prod(shape))
    output = _read_module(chain, Value(Affine(None, None, "input"), shape), model, "")
    chain.operations.append(output.map)
    return chain


def _read_module(chain: Chain, value: Value, module: nn.Module, path: str) -> Value:
    if has_hooks(module):
        chain.hooked.append(layer_name(path, module))
    reader = reader_of(module)
    if reader is not None:
        return read_layer(reader, chain, value, module, layer_name(path, module))
    if not isinstance(module, nn.Sequential) or not keeps_forward(module, nn.Sequential):
        return read_custom(chain, value, module, path)
    for key, child in zip(module._modules, module, strict=True):
        value = _read_module(chain, value, child, f"{path}.{key}" if path else key)
    return value


def _read_hooked(model: nn.Module, shape: tuple[int, ...], chain: Chain) -> Chain:
    """Hooks cannot be read, so run them once on a probe, and refuse if they show in the result."""
    noise = torch.randn(8, *shape, generator=private_generator(0), device="cpu").reshape(8, -1)
    probe = (noise * torch.logspace(-1, 3, 8, device="cpu")[:, None]).to(chain.like)
    expected = model(probe.reshape(8, *shape).clone())
    chain = _read(model, shape)  # pruning and weight normalisation recompute their weights in a hook
    with torch.no_grad():
        for operation in chain.operations:
            probe = operation(probe)
        if isinstance(expected, torch.Tensor) and expected.numel() == probe.numel():
            # Rows that overflow compare as equal.
            error = (expected.reshape(probe.shape) - probe).abs().amax(1)
            if not (error > 1000 * torch.finfo(probe.dtype).eps * probe.abs().amax(1).clamp(min=1e-3)).any():
                return chain
    owners = ", ".join(dict.fromkeys(chain.hooked)) or "all modules"
    raise CumulantNetError(f"cannot propagate through the hooks on {owners}: they change the result")
