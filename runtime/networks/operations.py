"""The two operations that every network is reduced to, and the chain that collects them."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.networks.activations import ActivationFunction
from cumulantnet.runtime.networks.maps import Affine


@dataclass(slots=True, eq=False)
class Activation:
    """`function` on each unit but the last `kept`, which carry the skip branches of residual sums."""

    function: ActivationFunction
    kept: int
    name: str

    def __call__(self, z: Tensor) -> Tensor:
        if not self.kept:
            return self.function(z)
        return torch.cat([self.function(z[..., : -self.kept]), z[..., -self.kept :]], dim=-1)


class Value(NamedTuple):
    """A tensor inside the model: its shape without the batch axis, and its entries as a map of the state.

    Views of one tensor share the map, so that an operation in place reaches them all.
    """

    map: Affine
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overwrite(self, other: "Value") -> "Value":
        self.map.weight, self.map.bias, self.map.name = other.map.weight, other.map.bias, other.map.name
        return self


class Chain:
    """The operations read so far. The state is the output of the last activation, at first the input."""

    def __init__(self, model: nn.Module, width: int) -> None:
        self.operations: list[Affine | Activation] = []
        self.width = width
        self.alive: Callable[[], Sequence[Value]] = tuple  # the values that later operations still read
        self.hooked: list[str] = []  # names of the layers that have forward hooks
        self._model = model

    @functools.cached_property
    def like(self) -> Tensor:
        """A tensor with the model's dtype and device."""
        tensors = itertools.chain(self._model.parameters(), self._model.buffers())
        return next((t for t in tensors if t.is_floating_point()), torch.empty(0, dtype=torch.float64))

    def require_matrix(self, rows: int) -> None:
        require_memory(
            3 * rows * self.width * self.like.element_size(),
            f"a dense matrix of {rows} x {self.width}",
            "use smaller images or fewer channels",
        )

    def dense(self, value: Value) -> tuple[Tensor, Tensor]:
        """The value's weight and bias, with the identity and zero written out."""
        weight, bias = value.map.weight, value.map.bias
        if weight is None:
            self.require_matrix(self.width)
            weight = torch.eye(self.width, dtype=self.like.dtype, device=self.like.device)
        return weight, weight.new_zeros(len(weight)) if bias is None else bias

    def linear(self, value: Value, weight: Tensor, bias: Tensor | None, name: str) -> Value:
        """Apply a matrix to the last axis."""
        if len(weight.shape) != 2 or weight.shape[1:] != value.shape[-1:]:
            advice = "; is a Flatten missing?" if len(value.shape) > 1 else ""
            raise CumulantNetError(
                f"it takes {weight.shape[-1]} features, but its input has shape {value.shape}{advice}"
            )
        if len(value.shape) == 1 and value.map.weight is None and value.map.bias is None:
            return Value(Affine(weight, bias, name), (weight.shape[0],))
        result = self.transform(value, lambda x: functional.linear(x, weight), name)
        return result if bias is None else self.shift(result, bias, name)

    def transform(self, value: Value, linear_map: Callable[[Tensor], Tensor], name: str) -> Value:
        """Apply a linear map of batches to each column of the value's weight, and to its bias."""
        weight, bias = self.dense(value)
        bias = linear_map(bias.reshape(1, *value.shape))
        self.require_matrix(bias.numel())
        columns = linear_map(weight.T.reshape(-1, *value.shape))
        weight = columns.reshape(self.width, -1).T.contiguous()
        return Value(Affine(weight, bias.flatten(), name), tuple(bias.shape[1:]))

    def shift(self, value: Value, offset: Tensor | float, name: str) -> Value:
        """Add a constant that broadcasts against one sample."""
        bias = self.like.new_zeros(value.size) if value.map.bias is None else value.map.bias
        bias = bias.reshape(1, *value.shape) + offset
        if bias.shape != (1, *value.shape):
            raise CumulantNetError(f"its constant does not fit the shape {value.shape} of a sample")
        return Value(Affine(value.map.weight, bias.flatten(), name), value.shape)

    def add(self, left: Value, right: Value, name: str) -> Value:
        if left.shape != right.shape:
            raise CumulantNetError(f"it adds the shapes {left.shape} and {right.shape}, which differ")
        (left_weight, left_bias), (right_weight, right_bias) = self.dense(left), self.dense(right)
        return Value(Affine(left_weight + right_weight, left_bias + right_bias, name), left.shape)

    def activate(self, value: Value, function: ActivationFunction, name: str, in_place: bool) -> Value:
        """End the pending affine map. Values that are read again later ride along behind the units."""
        alive = {id(other.map): other for other in self.alive()}
        if in_place:
            alive.pop(id(value.map), None)
        if not alive:
            pending = copy.copy(value.map) if in_place else value.map
            self.operations += [pending, Activation(function, 0, name)]
            self.width = value.size
            result = Value(Affine(None, None, name), value.shape)
        else:
            result = self._activate_beside(value, list(alive.values()), function, name)
        return value.overwrite(result) if in_place else result

    def _activate_beside(self, value: Value, kept: list[Value], function: ActivationFunction, name: str) -> Value:
        sizes = [part.size for part in (value, *kept)]
        self.require_matrix(sum(sizes))
        weights, biases = zip(*map(self.dense, (value, *kept)), strict=True)
        self.operations += [
            Affine(torch.cat(weights), torch.cat(biases), value.map.name),
            Activation(function, sum(sizes[1:]), name),
        ]
        self.width = sum(sizes)
        identity, _ = self.dense(Value(Affine(None, None, name), (self.width,)))
        units, *selections = identity.split(sizes)
        for part, selection in zip(kept, selections, strict=True):
            part.map.weight, part.map.bias = selection, None
        return Value(Affine(units, None, name), value.shape)
