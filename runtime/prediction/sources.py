"""What `predict` and `sensitivity` take beyond `propagate`: plain functions, and torch's distributions."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.tracing.tape import substituted
from cumulantnet.runtime.propagation.arguments import Joint, Key, are_arguments, bind, by_key
from cumulantnet.runtime.sampling.distributions import Transport, as_gaussian
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.noise import noisy


def _shared(function: Callable[..., Any]) -> Callable[..., Any]:
    """A deep copy of a model keeps a plain function, where it would copy an object."""
    return functools.wraps(function, updated=())(lambda *arguments, **named: function(*arguments, **named))


class PlainFunction(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = _shared(function)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        return substituted(self.function(*arguments, **named), np.ndarray, torch.tensor)


def as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not callable(model) or isinstance(model, type):
        raise CumulantNetError(f"the model must be a torch.nn.Module or a function, not {type(model).__name__}")
    return PlainFunction(model)


def with_gaussians(x: Any) -> tuple[Any, dict[Key, Transport]]:
    """Each distribution becomes Cumulants. One that is no Gaussian leaves a point in its place, and a transport."""
    given, transports = by_key(x), {}
    for key, value in given.items():
        if isinstance(value, Distribution):
            given[key] = as_gaussian(value)
            if given[key] is None:
                transports[key] = transport = Transport(value)
                example = transport.example.flatten()
                example = example if example.is_floating_point() else example.to(torch.get_default_dtype())
                given[key] = Cumulants(example).replace(
                    sample_shape=None if len(transport.shape) == 1 else transport.shape
                )
    return given if isinstance(x, Mapping) else tuple(given.values()) if are_arguments(x) else given[0], transports


class Transported(nn.Module):
    """A joint function of a Gaussian input, in which some arguments are drawn from standard normal numbers."""

    def __init__(self, joint: Joint, transports: Mapping[Key, Transport]) -> None:
        super().__init__()
        self.joint, self.parts, self.training = joint, joint.parts, joint.training
        widths = {key: math.prod(column.shape) for key, column in joint.columns.items()}
        self.sizes = [transports[key].dimensions if key in transports else width for key, width in widths.items()]
        self._maps = [_shared(transports[key]) if key in transports else None for key in widths]
        self.is_drawn = np.repeat([key in transports for key in widths], list(widths.values()))

    def rows(self, x: Tensor) -> Tensor:
        pieces = zip(self._maps, x.split(self.sizes, 1), strict=True)
        return torch.cat([transport(piece).to(x) if transport else piece for transport, piece in pieces], 1)

    def forward(self, x: Tensor) -> Any:
        return self.joint(self.rows(x))

    def gaussian(self, whole: Cumulants) -> Cumulants:
        """Its input, from the joint function's."""
        starts = itertools.accumulate((math.prod(column.shape) for column in self.joint.columns.values()), initial=0)
        pieces = list(zip(self._maps, starts, self.sizes, strict=False))
        places = [-1 if transport else start + i for transport, start, size in pieces for i in range(size)]
        is_kept, part = whole.mean.new_tensor(places) >= 0, whole.selected(places)
        if whole.order == 1 or whole.noise_std is not None:
            std = is_kept * 0.0 if part.noise_std is None else part.noise_std
            return noisy((part.mean * is_kept).reshape(-1, len(places)), std.where(is_kept, 1))
        return Cumulants.from_packed(
            [part.mean * is_kept, part.cov * is_kept * is_kept[:, None] + torch.diag(~is_kept)]
        )


def transported(
    model: nn.Module, x: Any, transports: Mapping[Key, Transport], input_shape: Any
) -> tuple[Transported, Cumulants]:
    """With the cumulants of the joint function's input, in which each transport is a point."""
    dtypes = {key: each.example.dtype for key, each in transports.items() if not each.example.is_floating_point()}
    joint, whole = bind(model, x, input_shape, dtypes=dtypes)
    if whole.order > 2:
        raise CumulantNetError(f"cumulants cut off at order {whole.order} define no distribution to draw from")
    return Transported(joint, transports), whole
