"""What an average over weights needs of a model: its widths and activations. Its weights are not read."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._support.ensemble_chain import RandomLayer
from cumulantnet._support.ensemble_pairs import Network
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.frontend.layers import has_hooks, keeps_forward, layer_name
from cumulantnet.runtime.frontend.network import Activation, Affine, read_network
from cumulantnet.runtime.frontend.stacks import leaves
from cumulantnet.runtime.gaussian.requests import integrand_with
from cumulantnet.runtime.networks.activations import (
    MODULE_FUNCTIONS,
    ActivationFunction,
    Elementwise,
    named_function,
)
from cumulantnet.runtime.networks.models import named_activation

_ONLY_DENSE = "an average over weights takes only Linear layers, with one activation for all units between them"


def read_ensemble(model: nn.Module, inputs: Any, weight_std: Any, bias_std: Any) -> Network:
    if not isinstance(model, nn.Module):
        raise CumulantNetError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    rows = finite_tensor(inputs, "inputs")
    if rows.ndim < 2 or not rows.numel():
        raise CumulantNetError(f"inputs must have the shape (count, width), not {tuple(rows.shape)}")
    linears, functions = _of_sequence(model) if type(model) is nn.Sequential else _of_trace(model, rows.shape[1:])
    if len(set(map(id, (linear.weight for linear in linears)))) < len(linears):
        raise CumulantNetError("the model uses one weight in two places, but an average draws each layer anew")
    widths = [rows[0].numel(), *(linear.out_features for linear in linears)]
    for position, (linear, width) in enumerate(zip(linears, widths, strict=False)):
        if linear.in_features != width:
            raise CumulantNetError(f"linear layer {position} takes {linear.in_features} features, but gets {width}")
    weights, biases = _scales(weight_std, "weight_std", len(linears)), _scales(bias_std, "bias_std", len(linears))
    biases = biases * biases.new_tensor([linear.bias is not None for linear in linears])
    layers = list(map(RandomLayer, functions, widths[1:], weights[1:], biases[1:]))
    return Network(rows.flatten(1).to("cpu", torch.float64, copy=True), weights[0], biases[0], layers)


def uniform_network(
    inputs: Any, activation: str, width: int, depth: int, weight_std: float, bias_std: float
) -> Network:
    linears = [nn.Linear(size, width, device="meta") for size in (inputs[0].size, *[width] * depth)]
    module = named_activation(activation)
    model = nn.Sequential(*[layer for linear in linears for layer in (linear, module)][:-1])
    return read_ensemble(model, inputs, weight_std, bias_std)


def _scales(given: Any, name: str, count: int) -> Tensor:
    if isinstance(given, list | tuple) and any(isinstance(each, Tensor) for each in given):
        given = [finite_tensor(each, name).cpu().double() for each in given]
    scales = finite_tensor(given, name).to("cpu", torch.float64, copy=True)
    if scales.shape not in ((), (1,), (count,)):
        raise CumulantNetError(
            f"{name} must be one number, or one for each of {count} linear layers, not {given!r:.60}"
        )
    if (scales < 0).any():
        raise CumulantNetError(f"{name} must not be negative")
    return scales.expand(count)


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and keeps_forward(layer, nn.Linear) and not has_hooks(layer)


def _of_sequence(model: nn.Module) -> tuple[list[Any], list[Integrand]]:
    linears: list[nn.Module] = []
    between: list[list[tuple[str, nn.Module]]] = [[]]
    for path, layer in leaves(model):
        is_idle = isinstance(layer, nn.Dropout) and not (layer.training and layer.p)
        if _is_linear(layer):
            linears, between = [*linears, layer], [*between, []]
        elif not (is_idle or type(layer) in (nn.Identity, nn.Flatten)):
            between[-1].append((layer_name(path, layer), layer))
    functions = list(map(activation_of, between))
    if outside := between[0] + between[-1]:
        raise CumulantNetError(f"cannot average over {outside[0][0]}: the model must start and end with a Linear")
    if not linears:
        raise CumulantNetError(f"the model has no layer: {_ONLY_DENSE}")
    return linears, functions[1:-1]


def _of_trace(model: nn.Module, shape: Sequence[int]) -> tuple[list[Any], list[Integrand]]:
    """Any other module counts if tracing finds just its Linear layers, in a row."""
    if _is_linear(model):
        return [model], []
    probe, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    linears = [layer for layer in probe.modules() if _is_linear(layer)]
    for tensor in (tensor for layer in linears for tensor in layer.parameters()):
        tensor.data = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)
    with torch.no_grad():
        operations: list[Any] = read_network(probe, torch.Size(shape).numel(), tuple(shape))
    found: list[Any] = []
    for step, vertex in itertools.zip_longest(operations[::2], operations[1::2]):
        found.append(next((layer for layer in linears if isinstance(step, Affine) and _is_map_of(layer, step)), None))
        is_plain = vertex is None or (type(vertex) is Activation and not (vertex.bypass or vertex.function.segments))
        if found[-1] is None or not is_plain:
            raise CumulantNetError(f"cannot average over {(step if is_plain else vertex).name}: {_ONLY_DENSE}")
    return found, [integrand(vertex.function) for vertex in operations[1::2]]


def _is_map_of(layer: Any, step: Affine) -> bool:
    bias, own = (layer.weight[:, 0] * 0 if each is None else each for each in (step.bias, layer.bias))
    return step.weight is not None and torch.equal(step.weight, layer.weight) and torch.equal(bias, own)


def activation_of(layers: Sequence[tuple[str, nn.Module]]) -> Integrand:
    """Of named modules in a row. None at all are the identity."""
    if not layers:
        return integrand(named_function("polynomial", 0, 1))
    if len(layers) == 1 and (kind := type(layers[0][1])) in MODULE_FUNCTIONS and not has_hooks(layers[0][1]):
        return integrand(MODULE_FUNCTIONS[kind](layers[0][1]))
    whole, functions = nn.Sequential(), []
    for name, layer in layers:
        try:
            whole.append(own := copy.deepcopy(layer).to("cpu", torch.float64).requires_grad_(False))
            vertices = read_network(own, 1)[1::2]
            if any(not isinstance(vertex, Activation) for vertex in vertices):
                raise CumulantNetError
            Elementwise(own)
        except (CumulantNetError, RuntimeError):
            raise CumulantNetError(f"cannot average over {name}: {_ONLY_DENSE}") from None
        functions += [vertex.function for vertex in vertices if isinstance(vertex, Activation)]
    z = torch.logspace(-3, 3, 7, dtype=torch.float64, device="cpu")
    below = whole(-z) / -z
    if all(f.slope is not None for f in functions) and whole(z.clone()).equal(z) and below.std() < 1e-15:
        return integrand(named_function("leaky_relu", float(below[0])))
    return Integrand(torch, lambda z: whole(z.clone()), [kink for function in functions for kink in function.kinks])


def integrand(function: ActivationFunction) -> Integrand:
    """Unlike that of `propagate`, it can be differentiated."""
    if function.slope == 1:
        function = named_function("polynomial", 0, 1)
    return _integrand.__wrapped__(function) if function.wrapped else _integrand(function)


@functools.lru_cache(maxsize=64)
def _integrand(function: ActivationFunction) -> Integrand:
    return integrand_with(function, function)
