"""Vertices that join several units, or a unit and noise.

Each turns the first `inputs` units of the state into `outputs` units, and the last `kept` pass unchanged.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cumulantnet.runtime.base.parts import cat_rows
from cumulantnet.runtime.frontend.noise import Noise
from cumulantnet.runtime.frontend.operations import Activation, Operation, powers_of
from cumulantnet.runtime.networks.activations import ActivationFunction

RowFunction = Literal["softmax", "log_softmax", "layer_norm", "rms_norm"]
_DRAWN_ENTRIES = 2**22


@dataclass(frozen=True, eq=False, kw_only=True)
class JointVertex(ABC):
    kept: int = 0
    name: str = ""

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
        return torch.cat([results.reshape(*z.shape[:-1], self.outputs), z[..., self.inputs :]], -1)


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


@dataclass(frozen=True, eq=False)
class Product(JointVertex):
    """A batch of matrix products a b. The state holds a and then b, or only a where b is `noise`."""

    sizes: Sizes
    noise: Noise | None = None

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


@dataclass(frozen=True, eq=False)
class Gate(JointVertex):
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
        product = Product(Sizes(self.units), kept=self.kept, name=self.name)
        return Activation(self.function, self.units + self.kept, self.name), product

    def apply(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.function(z[:, : self.units]) * z[:, self.units :]


@dataclass(frozen=True, eq=False)
class AddedNoise(JointVertex):
    """Each unit gains one entry of the flat `noise`."""

    noise: Noise

    @property
    def inputs(self) -> int:
        return len(self.noise.scale)

    @property
    def degree(self) -> int:
        return 1

    def apply(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        return z + self.noise.sample(z, generator)


@dataclass(frozen=True, eq=False)
class Rows(JointVertex):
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


@dataclass(frozen=True, eq=False)
class Power(JointVertex):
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
    return operation(z, generator) if isinstance(operation, JointVertex) else operation(z)
