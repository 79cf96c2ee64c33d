"""The vertices of a network: what stands between two linear maps.

Each turns the first `inputs` units of the state into `outputs` units, and the last `bypass` pass it unchanged.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cumulantnet.runtime.base.parts import cat_rows
from cumulantnet.runtime.frontend.maps import LinearMap
from cumulantnet.runtime.networks.activations import ActivationFunction

Law = Literal["normal", "uniform", "bernoulli"]
RowFunction = Literal["softmax", "log_softmax", "layer_norm", "rms_norm"]
_DRAWN_ENTRIES = 2**22


@dataclass(frozen=True, eq=False)
class Noise:
    """Independent entries that the model draws, offset + scale * draw. They are no units of the state.

    A draw is N(0, 1), uniform on [0, 1), or 1 with the given `chance`. All three tensors have the shape of the noise.
    """

    law: Law
    offset: Tensor
    scale: Tensor
    chance: Tensor | None = None

    @property
    def requires_grad(self) -> bool:
        return self.offset.requires_grad or self.scale.requires_grad

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> "Noise":
        chance = None if self.chance is None else move(self.chance)
        return replace(self, offset=move(self.offset), scale=move(self.scale), chance=chance)

    def cumulants(self, order: int) -> list[Tensor]:
        """Of each entry, up to `order`. Those after the list's end are zero."""
        if self.law == "normal":
            return [self.offset, self.scale**2][:order]
        moments = [1 / (n + 1) if self.chance is None else self.chance for n in range(order + 1)]
        found: list[Tensor | float] = []
        for n in range(1, order + 1):
            found.append(moments[n] - sum(math.comb(n - 1, m - 1) * found[m - 1] * moments[n - m] for m in range(1, n)))
        first, *higher = (cumulant * self.scale**n for n, cumulant in enumerate(found, 1))
        return [self.offset + first, *higher]

    def sample(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        """One draw for each row of `like`."""
        draw = torch.randn if self.law == "normal" else torch.rand
        device = like.device if generator is None else generator.device
        drawn = draw(len(like), *self.scale.shape, generator=generator, dtype=like.dtype, device=device).to(like)
        drawn = drawn if self.chance is None else (drawn < self.chance).to(like)
        return self.offset.to(like) + self.scale.to(like) * drawn


@dataclass(eq=False, kw_only=True)
class Vertex(ABC):
    bypass: int = 0
    name: str = ""
    noise: Noise | None = None  # what it draws

    @property
    @abstractmethod
    def inputs(self) -> int: ...

    @property
    def outputs(self) -> int:
        return self.inputs

    @property
    def degree(self) -> int | None:
        """As a polynomial in the state, or None where it is none."""
        return None

    @abstractmethod
    def apply(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        """(count, inputs) -> (count, ...), with `outputs` entries a row."""

    def __call__(self, z: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """On samples (..., units) of the state. Noise is drawn anew for each."""
        results = self.apply(z[..., : self.inputs].reshape(-1, self.inputs), generator)
        results = results.reshape(*z.shape[:-1], self.outputs)
        return torch.cat([results, z[..., self.inputs :]], -1) if self.bypass else results


Operation = LinearMap | Vertex


def segments_of(function: ActivationFunction, units: int = 0) -> tuple[tuple[ActivationFunction, int], ...]:
    """The functions that stand side by side, with their units. A single one has all the `units`."""
    return function.segments or ((function, units),)


def powers_of(function: ActivationFunction) -> frozenset[int] | None:
    """The powers of z that occur, or None unless every function is a polynomial."""
    polynomials = [each.coefficients for each, _ in segments_of(function)]
    if None in polynomials:
        return None
    return frozenset(power for coefficients in polynomials for power, value in enumerate(coefficients or ()) if value)


@dataclass(eq=False)
class Activation(Vertex):
    """`function` of each unit."""

    function: ActivationFunction
    units: int

    @property
    def inputs(self) -> int:
        return self.units

    @property
    def degree(self) -> int | None:
        return None if (powers := powers_of(self.function)) is None else max(powers, default=0)

    def apply(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.function(z)


class Sizes(NamedTuple):
    """The sizes in y[n, i, j] = sum_k a[n, i, k] b[n, k, j]. Only n is above 1 in an elementwise product."""

    n: int
    i: int = 1
    k: int = 1
    j: int = 1

    @property
    def a(self) -> tuple[int, int, int]:
        return self.n, self.i, self.k

    @property
    def b(self) -> tuple[int, int, int]:
        return self.n, self.k, self.j

    @property
    def y(self) -> tuple[int, int, int]:
        return self.n, self.i, self.j


@dataclass(eq=False)
class Product(Vertex):
    """A batch of matrix products a b. The state holds a and then b, or only a where b is `noise`."""

    sizes: Sizes

    @property
    def inputs(self) -> int:
        return math.prod(self.sizes.a) + (0 if self.noise else math.prod(self.sizes.b))

    @property
    def outputs(self) -> int:
        return math.prod(self.sizes.y)

    @property
    def degree(self) -> int:
        return 1 if self.noise else 2

    def apply(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        a = z[:, : math.prod(self.sizes.a)].reshape(-1, *self.sizes.a)
        if self.noise is None:
            return a @ z[:, math.prod(self.sizes.a) :].reshape(-1, *self.sizes.b)
        step = max(1, _DRAWN_ENTRIES // math.prod(self.sizes.b))
        return cat_rows((rows @ self.noise.sample(rows, generator) for rows in a.split(step)), len(a))


@dataclass(eq=False)
class Gate(Vertex):
    """a * function(b), entry by entry. The state holds b and then a."""

    function: ActivationFunction
    units: int

    @property
    def inputs(self) -> int:
        return 2 * self.units

    @property
    def outputs(self) -> int:
        return self.units

    @property
    def degree(self) -> int | None:
        return None if (powers := powers_of(self.function)) is None else max(powers, default=0) + 1

    @property
    def parts(self) -> tuple[Activation, Product]:
        """The same as two vertices, with no linear map between them."""
        product = Product(Sizes(self.units), bypass=self.bypass, name=self.name)
        return Activation(self.function, self.units, bypass=self.units + self.bypass, name=self.name), product

    def apply(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.function(z[:, : self.units]) * z[:, self.units :]


@dataclass(eq=False)
class AddedNoise(Vertex):
    """Each unit gains one entry of the flat `noise`."""

    noise: Noise = field(kw_only=False)

    @property
    def inputs(self) -> int:
        return len(self.noise.scale)

    @property
    def degree(self) -> int:
        return 1

    def apply(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        return z + self.noise.sample(z, generator)


@dataclass(eq=False)
class Rows(Vertex):
    """A function of each of `rows` rows of `length` units. A softmax leaves out the entries where `masked` is true."""

    kind: RowFunction
    rows: int
    length: int
    eps: float = 0.0
    masked: Tensor | None = None

    @property
    def inputs(self) -> int:
        return self.rows * self.length

    def function(self, z: Tensor) -> Tensor:
        """On (..., rows, length)."""
        if self.kind == "log_softmax":
            return z.log_softmax(-1)
        if self.kind == "softmax" and self.masked is not None:
            masked = self.masked.to(z.device)  # a row that is masked whole gives zeros, as in torch's attention
            return z.masked_fill(masked, torch.finfo(z.dtype).min).softmax(-1) * ~masked
        if self.kind == "softmax":
            return z.softmax(-1)
        z = z - z.mean(-1, keepdim=True) if self.kind == "layer_norm" else z
        return z * (z.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def apply(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.function(z.unflatten(1, (self.rows, self.length)))


@dataclass(eq=False)
class Power(Vertex):
    """z ** exponent, of units that stay away from zero."""

    exponent: float
    units: int

    @property
    def inputs(self) -> int:
        return self.units

    def apply(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        return z**self.exponent


def on_samples(operation: Operation, z: Tensor, generator: torch.Generator) -> Tensor:
    """Any operation of a network, with its noise drawn from `generator`."""
    return operation(z, generator) if isinstance(operation, Vertex) else operation(z)
