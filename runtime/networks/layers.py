"""Layers as modules: their names, and the quick reading of a plain stack of dense layers, which runs nothing."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules import module as torch_module

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.networks.activations import MODULE_FUNCTIONS
from cumulantnet.runtime.networks.maps import Affine
from cumulantnet.runtime.networks.operations import Activation, Operation

_KNOWN = {nn.Sequential, nn.Linear, nn.Identity, nn.Flatten, nn.Dropout, *MODULE_FUNCTIONS}


def keeps_forward(layer: nn.Module, kind: type[nn.Module]) -> bool:
    own = type(layer)
    return own.forward is kind.forward and own.__call__ is kind.__call__ and "forward" not in vars(layer)


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def layer_name(path: str, layer: nn.Module) -> str:
    return f"layer {path} ({type(layer).__name__})" if path else f"the model ({type(layer).__name__})"


def require_features(layer: nn.Linear, shape: tuple[int, ...], name: str) -> None:
    if shape[-1:] != layer.weight.shape[1:]:
        advice = "; is a Flatten missing?" if len(shape) > 1 else ""
        raise CumulantNetError(
            f"cannot propagate through {name}: it takes {layer.weight.shape[-1]} features, "
            f"but its input has shape {shape}{advice}"
        )


def read_stack(model: nn.Module, shape: tuple[int, ...], width: int) -> list[Operation] | None:
    """The operations of a Sequential of torch's own Linear layers and activations, or None for any other model."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return None
    operations: list[Operation] = []
    pending = Affine(None, None, "input")
    for path, layer in _leaves(model):
        kind: type = type(layer)
        if not _is_plain(layer):
            return None
        name = layer_name(path, layer)
        if isinstance(layer, nn.Linear):
            require_features(layer, shape, name)
            if pending.weight is not None or len(shape) > 1:
                return None
            pending = Affine(layer.weight, layer.bias, name)
            shape = (width := len(layer.weight),)
        elif kind in MODULE_FUNCTIONS:
            try:
                function = MODULE_FUNCTIONS[kind](layer)
            except CumulantNetError as error:
                raise CumulantNetError(f"cannot propagate through {name}: {error}") from None
            operations += [pending, Activation(function, 0, name)]
            pending = Affine(None, None, name)
        elif isinstance(layer, nn.Flatten) and (layer.start_dim, layer.end_dim) == (1, -1):
            shape = (width,)
        elif kind is nn.Flatten or (kind is nn.Dropout and layer.training and layer.p):
            return None
    return [*operations, pending]


def _is_plain(layer: nn.Module) -> bool:
    return type(layer) in _KNOWN and "forward" not in vars(layer) and not has_hooks(layer)


def _leaves(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    waiting = [("", model)]
    while waiting:
        path, layer = waiting.pop()
        if isinstance(layer, nn.Sequential) and _is_plain(layer):
            children = zip(layer._modules, layer, strict=True)
            waiting += reversed([(f"{path}.{key}" if path else key, child) for key, child in children])
        else:
            yield path, layer
