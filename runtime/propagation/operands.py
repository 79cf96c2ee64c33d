"""The numbers that a Program runs on: a network's weights, the input's cumulants, and the groups' targets."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.maps import Affine, LinearMap, Operator
from cumulantnet.runtime.frontend.network import Activation
from cumulantnet.runtime.propagation.source import InputSource


@dataclass(frozen=True, eq=False)
class Operands:
    """There is one more map than there are vertices: the readout."""

    maps: Sequence[LinearMap]
    vertices: Sequence[Any]
    source: InputSource

    @cached_property
    def signature(self) -> Hashable | None:
        """All of the operands that their Program depends on, or None where it holds parts of the model itself."""
        parts: list[Hashable] = [self.source.signature, torch.is_grad_enabled()]
        for step in self.maps:
            if not isinstance(step, Affine):
                return None
            weight, bias = step.weight, step.bias
            parts.append((step.name, weight is not None and (weight.shape, weight.requires_grad)))
            parts.append(bias is not None and (bias.requires_grad,))
        for vertex in self.vertices:
            if type(vertex) is not Activation or vertex.function.torch_only:
                return None
            parts.append((vertex.function, vertex.kept, vertex.name))
        return tuple(parts)


def tensors_of_map(step: LinearMap) -> list[Tensor]:
    return [step.bias] if isinstance(step, Operator) else [t for t in (step.weight, step.bias) if t is not None]


def checked_like(maps: Sequence[LinearMap], default: Tensor) -> Tensor:
    """A tensor with the dtype and device of all the maps. Compiled loops trust their arguments."""
    like = next((tensor for step in maps for tensor in tensors_of_map(step)), default)
    if not like.is_floating_point():
        raise CumulantNetError(f"the model must hold real floating-point numbers, not {like.dtype}")
    dtype, device = like.dtype, like.device
    for step in maps:
        tensors = tensors_of_map(step)
        for tensor in tensors:
            if tensor.dtype != dtype or tensor.device != device:
                found, expected = (f"{t.dtype} on {t.device}" for t in (tensor, like))
                raise CumulantNetError(f"{step.name} holds {found}, but the first layer holds {expected}")
            if not tensor.numel():
                raise CumulantNetError(f"{step.name} has no units")
        if len(tensors) == 2 and tensors[1].shape != tensors[0].shape[:1]:
            weight, bias = tensors
            raise CumulantNetError(f"{step.name} has {len(weight)} units, but a bias of shape {tuple(bias.shape)}")
    return like
