"""Operations on each entry alone. Several of them on one value, such as x * sigmoid(x), become one activation."""

import math
from typing import Any

from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.named_activations import NAMED_ACTIVATIONS, PLAIN_ACTIVATIONS
from cumulantnet.runtime.base.modes import is_transformed
from cumulantnet.runtime.frontend.aten.expressions import (
    COMPARISONS,
    KINKS,
    VARIABLE,
    Expression,
    applied,
    as_activation,
)
from cumulantnet.runtime.frontend.aten.masks import activated
from cumulantnet.runtime.frontend.aten.maxima import maximum, minimum
from cumulantnet.runtime.frontend.aten.table import AtenCall, rule
from cumulantnet.runtime.frontend.graph import Constant, MappedNode, Node, Sum, Symbolic, VertexNode
from cumulantnet.runtime.frontend.maps import Rearrangement
from cumulantnet.runtime.frontend.vertices import Activation
from cumulantnet.runtime.networks.activations import MODULE_FUNCTIONS, ActivationFunction, named_function

_MOST_PARTS = 64  # of one expression
_WITHOUT_MODULE = {name for name in PLAIN_ACTIVATIONS if not NAMED_ACTIVATIONS[name].module}


def _number(item: Any) -> Any:
    """A constant's one number, if it has only one and is not trained. Anything else stays as it is."""
    if not isinstance(item, Tensor) or item.requires_grad or item.is_meta or not item.numel() or is_transformed():
        return item
    is_uniform = all(size == 1 or not stride for size, stride in zip(item.shape, item.stride(), strict=True))
    return float(item[(0,) * item.ndim]) if is_uniform else item


def _pointwise(node: Node) -> tuple[str | ActivationFunction, list[Any]] | None:
    """The operation and operands of a node that does the same to each entry."""
    operation: str | ActivationFunction
    if isinstance(node, Sum):
        operation, operands = "add", [_number(x.entries) if isinstance(x, Constant) else x for x in node.inputs]
    elif isinstance(node, MappedNode) and isinstance(node.part, Rearrangement):
        operation, operands = "mul", [*node.inputs, _number(node.part.scale)]
    elif isinstance(node, VertexNode) and isinstance(node.vertex, Activation) and not node.vertex.bypass:
        if node.vertex.function.wrapped is not None:
            return None
        operation, operands = node.vertex.function, list(node.inputs)
    else:
        return None
    return None if any(isinstance(item, Tensor) for item in operands) else (operation, operands)


def _common_base(nodes: set[Node]) -> tuple[Node, list[Node]] | None:
    """The value that all nodes are functions of, from before their activations, and the nodes between in order."""
    passed: list[Node] = []
    found = None
    while nodes and len(passed) < _MOST_PARTS:
        since = passed[len(found[1]) :] if found else []
        if len(nodes) == 1 and (not found or any(isinstance(node, VertexNode) for node in since)):
            found = next(iter(nodes)), passed[::-1]
        latest = max(nodes, key=lambda node: node.serial)
        if not (step := _pointwise(latest)):
            break
        passed.append(latest)
        nodes = nodes - {latest} | {item for item in step[1] if isinstance(item, Node)}
    return found


def _expression(operation: str | ActivationFunction, operands: list[Any]) -> Expression:
    return Expression(operation, tuple(operands)) if isinstance(operation, str) else applied(operation, operands[0])


def _composed(call: AtenCall, operation: str | ActivationFunction, *arguments: Any) -> Any:
    """One activation for an operation whose operands are numbers and functions of one value, or NotImplemented."""
    operands = [item.expand(call.shape).node if isinstance(item, Symbolic) else _number(item) for item in arguments]
    nodes = {item for item in operands if isinstance(item, Node)}
    if any(isinstance(item, Tensor) for item in operands) or not (found := _common_base(nodes)):
        return NotImplemented
    for base, between in [found, *([(next(iter(nodes)), [])] if len(nodes) == 1 else [])]:
        known: dict[Any, Expression] = {base: VARIABLE}
        for node in [*between, None]:
            step = (operation, operands) if node is None else _pointwise(node)
            assert step is not None
            known[node] = _expression(step[0], [known[item] if isinstance(item, Node) else item for item in step[1]])
            if sum(1 for _ in known[node].parts()) > _MOST_PARTS:
                break
        else:
            if function := as_activation(known[None]):
                return activated(Symbolic(base, call.shape), function, call.name)
    return NotImplemented


def _named(call: AtenCall, x: Symbolic, name: str, *parameters: float) -> Symbolic:
    """One of torch's layers stays a vertex of its own, unless it continues a function that was put together."""
    function, found = named_function(name, *parameters), _common_base({x.node})
    steps = [_pointwise(node) for node in found[1]] if found else []
    if any(step and isinstance(step[0], ActivationFunction) and _is_written_out(step[0]) for step in steps):
        result: Symbolic = _composed(call, function, x)
        if result is not NotImplemented:
            return result
    return activated(x, function, call.name)


def _is_written_out(function: ActivationFunction) -> bool:
    return bool(function.expression) or function.name in _WITHOUT_MODULE


@rule("activation")
def _own_module(call: AtenCall, x: Symbolic, module: nn.Module) -> Symbolic:
    describe = next(MODULE_FUNCTIONS[kind] for kind in type(module).__mro__ if kind in MODULE_FUNCTIONS)
    return activated(x, describe(module), call.name)


@rule(*PLAIN_ACTIVATIONS)
def _plain(call: AtenCall, x: Symbolic) -> Any:
    if call.kind in _WITHOUT_MODULE:
        return _composed(call, named_function(call.kind), x)
    return _named(call, x, call.kind)


@rule("leaky_relu", "abs")
def _leaky_relu(call: AtenCall, x: Symbolic, slope: float = 0.01) -> Symbolic:
    return _named(call, x, "leaky_relu", -1 if call.kind == "abs" else slope)


@rule("rrelu_with_noise")
def _mean_slope(
    call: AtenCall, x: Symbolic, noise: Any, lower: float = 1 / 8, upper: float = 1 / 3, *rest: Any
) -> Symbolic:
    return _leaky_relu(call, x, (lower + upper) / 2)


@rule("_prelu_kernel")
def _learnt_slope(call: AtenCall, x: Symbolic, slope: Any) -> Any:
    if isinstance(slope, Symbolic):
        return NotImplemented
    if isinstance(number := _number(slope), float):
        return _leaky_relu(call, x, number)
    return maximum(x, 0, call.name) * (1 - slope) + x * slope


@rule("gelu")
def _gelu(call: AtenCall, x: Symbolic, approximate: str = "none") -> Symbolic:
    return _named(call, x, "gelu_tanh" if approximate == "tanh" else "gelu")


@rule("softplus")
def _softplus(call: AtenCall, x: Symbolic, beta: float = 1.0, threshold: float = 20.0) -> Symbolic:
    return _named(call, x, "softplus", beta, threshold)


@rule("logaddexp")
def _soft_maximum(call: AtenCall, a: Any, b: Any) -> Symbolic:
    a, b = (a, b) if isinstance(a, Symbolic) else (b, a)
    result: Symbolic = _softplus(call, a - b, 1.0, 40.0) + b
    return result


@rule("elu")
def _elu(call: AtenCall, x: Symbolic, alpha: float = 1.0, scale: float = 1, input_scale: float = 1) -> Symbolic:
    return _named(call, x * input_scale, "elu", alpha * input_scale) * (scale / input_scale)


@rule("celu")
def _celu(call: AtenCall, x: Symbolic, alpha: float = 1.0) -> Any:
    return _elu(call, x, alpha, 1, 1 / alpha) if alpha > 0 else NotImplemented


@rule("clamp", "clamp_min", "clamp_max", "hardtanh")
def _clamp(call: AtenCall, x: Any, *bounds: Any) -> Symbolic:
    defaults = (-1, 1) if call.kind == "hardtanh" else (None, None)
    low, high = (None, *bounds) if call.kind == "clamp_max" else (*bounds, *defaults[len(bounds) :])
    if low is not None and high is not None and not isinstance(low, Symbolic) and not isinstance(high, Symbolic):
        result: Symbolic = _composed(call, "clamp", x, low, high)
        if result is not NotImplemented:
            return result
    result = maximum(x, low, call.name) if _is_bound(low) else x
    return minimum(result, high, call.name) if _is_bound(high) else result


def _is_bound(bound: Any) -> bool:
    return bound is not None and not (isinstance(number := _number(bound), float) and math.isinf(number))


@rule(*KINKS.keys() - {"clamp", *COMPARISONS}, "log_sigmoid_forward")
def _function(call: AtenCall, x: Symbolic, *settings: Any) -> Symbolic:
    result: Symbolic = _composed(call, call.kind.removesuffix("_forward"), x, *settings)
    if result is NotImplemented:
        raise CumulantNetError(f"{call.kind} is not finite for all real numbers, so it has no average over a Gaussian")
    return result


@rule(*COMPARISONS)
def _step(call: AtenCall, left: Any, right: Any) -> Any:
    if isinstance(left, Symbolic) and isinstance(_number(right), int | float):
        return _composed(call, call.kind, left, right)
    return _composed(call, call.kind, left - right if isinstance(left, Symbolic) else -right + left, 0)


@rule("logical_not", "bitwise_not")
def _otherwise(call: AtenCall, mask: Symbolic) -> Any:
    return _composed(call, "where", mask, 0, 1)


@rule("logical_and", "bitwise_and", "logical_or", "bitwise_or")
def _both_or_either(call: AtenCall, left: Any, right: Any) -> Any:
    return _composed(call, "logical_and" if call.kind.endswith("and") else "logical_or", left, right)


@rule("where", first=True)
def _choice(call: AtenCall, mask: Any, chosen: Any, other: Any) -> Any:
    return _composed(call, "where", mask, chosen, other) if isinstance(mask, Symbolic) else NotImplemented


@rule("masked_fill", first=True)
def _masked(call: AtenCall, x: Any, mask: Any, filling: Any) -> Any:
    return _choice(call, mask, filling, x)


@rule("mul", "div", first=True)
def _product_of_functions(call: AtenCall, left: Any, right: Any, rounding_mode: str | None = None) -> Any:
    is_linear = not isinstance(right, Symbolic) or (call.kind == "mul" and not isinstance(left, Symbolic))
    return NotImplemented if is_linear or rounding_mode else _composed(call, call.kind, left, right)


@rule("pow", "sqrt", "rsqrt", "reciprocal", first=True)
def _power(call: AtenCall, *operands: Any) -> Any:
    return _composed(call, call.kind, *operands)
