"""Random draws. Each is noise added to zeros; `fusion` then moves it into the product or sum that reads it."""

import math
from typing import Any

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.aten.products import multiplied
from cumulantnet.runtime.frontend.aten.table import AtenCall, rule
from cumulantnet.runtime.frontend.graph import Node, Symbolic, VertexNode, apply_vertex, zeros
from cumulantnet.runtime.frontend.maps import widest_float
from cumulantnet.runtime.frontend.vertices import AddedNoise, Law, Noise


def _draw(call: AtenCall, law: Law, chance: Any = None, origin: Node | None = None) -> Symbolic:
    if isinstance(chance, Symbolic):
        raise CumulantNetError("the chance of its draw depends on the input")
    ones = call.results[0].new_ones(call.shape, dtype=widest_float(call.results[0]))
    chances = None if chance is None else (ones * _fixed(chance)).flatten()
    noise = Noise(law, torch.zeros_like(ones).flatten(), ones.flatten(), chances)
    return apply_vertex(
        AddedNoise(noise, name=call.name), [Symbolic(origin or zeros(ones.numel()), call.shape)], call.shape
    )


def _fixed(setting: Any) -> Any:
    """No gradient passes through the settings of a draw, as in torch."""
    return setting.detach() if isinstance(setting, Tensor) else setting


def _settings(call: AtenCall, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """By name, since the forms of one draw order them differently."""
    schema = call.overload._schema.arguments
    defaults = {item.name: item.default_value for item in schema}
    return defaults | dict(zip(defaults, arguments, strict=False)) | options


@rule("randn", "randn_like", "rand", "rand_like")
def _standard(call: AtenCall, *shape: Any, **options: Any) -> Symbolic:
    return _draw(call, "normal" if call.kind.startswith("randn") else "uniform")


@rule("normal")
def _normal(call: AtenCall, *arguments: Any, **options: Any) -> Any:
    given = _settings(call, arguments, options)
    return multiplied(_draw(call, "normal"), _fixed(given["std"]), call.name) + _fixed(given["mean"])


@rule("uniform")
def _uniform(call: AtenCall, old: Any, low: float = 0, high: float = 1, **options: Any) -> Symbolic:
    return _draw(call, "uniform") * (high - low) + low


@rule("bernoulli")
def _bernoulli(call: AtenCall, *arguments: Any, **options: Any) -> Symbolic:
    given = _settings(call, arguments, options)
    return _draw(call, "bernoulli", given.get("p", given["self"]))


@rule("native_dropout")
def _dropout(call: AtenCall, x: Any, p: float, train: bool | None) -> Any:
    if train is False or p == 1:
        return x * float(train is False)
    return multiplied(x, _draw(call, "bernoulli", 1 - p) * (1 / (1 - p)), call.name)


@rule("gt", "ge", "lt", "le", first=True)
def _threshold(call: AtenCall, x: Any, level: Any) -> Any:
    """torch.rand(...) > p. The mask shares the zeros of the uniform draw, by which `fusion` sees if both are read."""
    node = getattr(x, "node", None)
    if not (isinstance(node, VertexNode) and isinstance(node.vertex, AddedNoise)) or isinstance(level, Symbolic):
        return NotImplemented
    if node.vertex.noise.law != "uniform" or node.size != math.prod(call.shape):
        return NotImplemented
    below = (torch.zeros_like(node.vertex.noise.scale[0]) + level).clamp(0, 1)
    return _draw(call, "bernoulli", below if call.kind[0] == "l" else 1 - below, node.inputs[0])
