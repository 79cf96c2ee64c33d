"""The operations between two linear maps: each acts on the first units of the state, and passes the last `kept`."""

from dataclasses import Field, dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from cumulantnet.runtime.frontend.maps import LinearMap
from cumulantnet.runtime.networks.activations import ActivationFunction


class VertexOperation(Protocol):
    """A dataclass, so that lowering can replace `kept`."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def kept(self) -> int: ...

    @property
    def name(self) -> str: ...

    def __call__(self, z: Tensor, /) -> Tensor:
        """The state after the vertex, for samples (..., units) of the state before it."""


Operation = LinearMap | VertexOperation


def segments_of(function: ActivationFunction, units: int = 0) -> tuple[tuple[ActivationFunction, int], ...]:
    """The functions that stand side by side, with their units. A single one has all the `units`."""
    return function.segments or ((function, units),)


def powers_of(function: ActivationFunction) -> frozenset[int] | None:
    """The powers of z that occur, or None unless every function is a polynomial."""
    polynomials = [each.coefficients for each, _ in segments_of(function)]
    if None in polynomials:
        return None
    return frozenset(power for coefficients in polynomials for power, value in enumerate(coefficients or ()) if value)


@dataclass(slots=True, eq=False)
class Activation:
    """`function` on each unit but the last `kept`, which carry the values that are read later."""

    function: ActivationFunction
    kept: int
    name: str

    def __call__(self, z: Tensor) -> Tensor:
        if not self.kept:
            return self.function(z)
        return torch.cat([self.function(z[..., : -self.kept]), z[..., -self.kept :]], dim=-1)
