"""How each supported function or tensor method in a traced forward acts on values of the chain.

A handler takes the chain, the name of the call, and then the arguments of the torch function.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.networks.activations import named_function
from cumulantnet.runtime.networks.layers import TRAINING_MODE, batch_norm, require_axes
from cumulantnet.runtime.networks.operations import Chain, Value

Handler = Callable[..., Value]

# The parameters of each activation with their defaults, in torch's order.
ACTIVATIONS: dict[str, dict[str, Any]] = {
    "relu": {"inplace": False},
    "leaky_relu": {"negative_slope": 0.01, "inplace": False},
    "gelu": {"approximate": "none"},
    "silu": {"inplace": False},
    "tanh": {},
    "sigmoid": {},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "elu": {"alpha": 1.0, "inplace": False},
}
VIEWS = frozenset({"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"})


def activation(kind: str, in_place: bool, chain: Chain, name: str, input: Value, *args: Any, **kwargs: Any) -> Value:
    defaults = ACTIVATIONS[kind]
    if len(args) > len(defaults) or kwargs.keys() - defaults.keys():
        raise CumulantNetError("these arguments are not supported")
    settings = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    in_place = settings.pop("inplace", False) or in_place
    kind = "gelu_tanh" if settings.pop("approximate", None) == "tanh" else kind
    return chain.activate(input, named_function(kind, *settings.values()), name, in_place)


def _constants(*arguments: Any) -> None:
    if any(isinstance(argument, Value) for argument in arguments):
        raise CumulantNetError(
            "it is not linear, since two of its operands depend on the input. "
            "Write an activation as cumulantnet.Polynomial or cumulantnet.Elementwise"
        )


def _scaled(chain: Chain, name: str, input: Any, other: Any) -> Value:
    value, factor = (input, other) if isinstance(input, Value) else (other, input)
    _constants(factor)
    if isinstance(factor, Tensor) and torch.broadcast_shapes(factor.shape, (1, *value.shape)) != (
        1,
        *value.shape,
    ):
        raise CumulantNetError(f"its constant does not fit the shape {value.shape} of a sample")
    return chain.transform(value, lambda x: x * factor, name)


def _divided(chain: Chain, name: str, input: Any, other: Any) -> Value:
    if isinstance(other, Value):
        raise CumulantNetError("it is not linear, since it divides by something that depends on the input")
    return _scaled(chain, name, input, 1 / (other.to(chain.like.dtype) if isinstance(other, Tensor) else other))


def _sum(sign: int, chain: Chain, name: str, input: Any, other: Any, *, alpha: float = 1) -> Value:
    if sign * alpha != 1:
        other = _scaled(chain, name, other, sign * alpha) if isinstance(other, Value) else sign * alpha * other
    value, term = (input, other) if isinstance(input, Value) else (other, input)
    return chain.add(value, term, name) if isinstance(term, Value) else chain.shift(value, term, name)


def _linear(chain: Chain, name: str, input: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    _constants(weight, bias)
    return chain.linear(input, weight, bias, name)


def _matmul(chain: Chain, name: str, input: Value, other: Tensor) -> Value:
    if not isinstance(other, Tensor) or other.ndim != 2:
        raise CumulantNetError("only the product with a constant matrix on the right is supported")
    return chain.linear(input, other.T.contiguous(), None, name)


def _convolution(
    axes: int,
    chain: Chain,
    name: str,
    input: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Value:
    _constants(weight, bias)
    require_axes(input, axes + 1)
    convolve = getattr(functional, f"conv{axes}d")
    result = chain.transform(input, lambda x: convolve(x, weight, None, *args, **kwargs), name)
    return result if bias is None else chain.shift(result, bias.reshape(-1, *[1] * axes), name)


def _pooling(kind: str, axes: int, chain: Chain, name: str, input: Value, *args: Any, **kwargs: Any) -> Value:
    require_axes(input, axes, axes + 1)
    return chain.transform(input, lambda x: getattr(functional, kind)(x, *args, **kwargs), name)


def _reduction(
    kind: str,
    chain: Chain,
    name: str,
    input: Value,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Value:
    axes = [dim] if isinstance(dim, int) else dim
    if not axes or any(axis % (len(input.shape) + 1) == 0 for axis in axes):
        raise CumulantNetError("it reduces over the batch axis")
    return chain.transform(input, lambda x: getattr(x, kind)(axes, keepdim), name)


def _dropout(
    chain: Chain, name: str, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    if training and p > 0:
        raise CumulantNetError(f"{TRAINING_MODE}, and pass training=self.training")
    return input


HANDLERS: dict[str, Handler] = {
    "add": functools.partial(_sum, 1),
    "sub": functools.partial(_sum, -1),
    "mul": _scaled,
    "div": _divided,
    "truediv": _divided,
    "neg": lambda chain, name, input: _scaled(chain, name, input, -1),
    "clone": lambda chain, name, input: Value(copy.copy(input.map), input.shape),
    "linear": _linear,
    "matmul": _matmul,
    "batch_norm": lambda chain, name, input, *args, **kwargs: batch_norm(chain, input, name, *args, **kwargs),
    **{kind: functools.partial(_reduction, kind) for kind in ("mean", "sum")},
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "alpha_dropout"), _dropout),
    **{f"conv{axes}d": functools.partial(_convolution, axes) for axes in (1, 2)},
    **{
        kind: functools.partial(_pooling, kind, axes)
        for axes in (1, 2)
        for kind in (f"avg_pool{axes}d", f"adaptive_avg_pool{axes}d")
    },
}
