"""What both ways of reading a model know about layers."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from cumulantnet._base.errors import CumulantNetError


class SeveralOutputsError(CumulantNetError):
    """A model returns a tuple or a dict. Callers that take such models then join its outputs."""


def arguments_advice(model: nn.Module) -> str:
    """For a model that cannot be called with one tensor."""
    try:
        parameters = inspect.signature(getattr(model, "function", model.forward)).parameters.values()
    except (TypeError, ValueError):
        return ""
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(needed := getattr(model, "argument_names", needed)) < 2:
        return ""
    return f". Its forward takes {', '.join(needed)}: give propagate, predict or compile a tuple or dict of them"


def keeps_forward(layer: nn.Module, kind: type[nn.Module]) -> bool:
    own = type(layer)
    return own.forward is kind.forward and own.__call__ is kind.__call__ and "forward" not in vars(layer)


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def has_global_hooks() -> bool:
    forward = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    return bool(forward or torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)


def layer_name(path: str, layer: nn.Module) -> str:
    return f"layer {path} ({layer._get_name()})" if path else f"the model ({layer._get_name()})"


def require_features(weight: Tensor, shape: tuple[int, ...], name: str) -> None:
    if shape[-1:] != weight.shape[1:]:
        advice = "; is a Flatten missing?" if len(shape) > 1 else ""
        raise CumulantNetError(
            f"cannot propagate through {name}: it takes {weight.shape[-1]} features, "
            f"but its input has shape {shape}{advice}"
        )


def folded_batch_norm(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Any, eps: float
) -> tuple[Tensor, Tensor]:
    """The gain and the offset of each channel."""
    gain = torch.rsqrt(variance + eps)
    gain = gain if weight is None else gain * weight
    return gain, -gain * mean if bias is None else bias - gain * mean
