"""Operations on each entry alone."""

from typing import Any

from torch import nn

from cumulantnet.runtime.networks.activations import MODULE_FUNCTIONS, ActivationFunction, named_function
from cumulantnet.runtime.networks.graph import Value, through
from cumulantnet.runtime.networks.operations import Activation
from cumulantnet.runtime.networks.rules.table import Call, rule


def activated(x: Value, function: ActivationFunction, name: str) -> Value:
    return through(Activation(function, 0, name), [x], x.shape)


@rule("activation")
def _own_module(call: Call, x: Value, module: nn.Module) -> Value:
    describe = next(MODULE_FUNCTIONS[kind] for kind in type(module).__mro__ if kind in MODULE_FUNCTIONS)
    return activated(x, describe(module), call.name)


@rule("relu", "silu", "tanh", "sigmoid")
def _plain(call: Call, x: Value) -> Value:
    return activated(x, named_function(call.kind), call.name)


@rule("leaky_relu")
def _leaky_relu(call: Call, x: Value, slope: float = 0.01) -> Value:
    return activated(x, named_function("leaky_relu", slope), call.name)


@rule("gelu")
def _gelu(call: Call, x: Value, approximate: str = "none") -> Value:
    return activated(x, named_function("gelu_tanh" if approximate == "tanh" else "gelu"), call.name)


@rule("softplus")
def _softplus(call: Call, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return activated(x, named_function("softplus", beta, threshold), call.name)


@rule("elu")
def _elu(call: Call, x: Value, alpha: float = 1.0, scale: float = 1, input_scale: float = 1) -> Any:
    return activated(x * input_scale, named_function("elu", alpha * input_scale), call.name) * (scale / input_scale)
