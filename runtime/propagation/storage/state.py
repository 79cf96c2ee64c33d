"""The state between two blocks, and the linear map that it goes through next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, runtime_checkable

import torch

from cumulantnet._support.interface import Shape, Slice
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.ops import Expand, TakeDiagonal
from cumulantnet.runtime.frontend.maps import Affine, LinearMap, Operator
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.statistics.packing import packed_size

# CP factors (unit, cp_factor, rest, cp_weight): three of shape (groups, width, rank) and one (groups, rank).
Factors = tuple[Value, ...]


class LoweredMap:
    """A linear map from `inputs` to `outputs` units. Its matrix enters the Program only if a form asks for it."""

    # Where an activation reads the result: its vertices, given the mean and covariance, and the error that it allows.
    vertices: Callable[[Value, Value], Value] | None = None
    tolerance = 0.0

    def __init__(self, builder: Builder, inputs: int, position: int | None = None) -> None:
        """The map at this position of the operands, or else the identity."""
        self.builder, self.inputs, self._position = builder, inputs, position
        step: LinearMap = Affine(None, None, "") if position is None else builder.operands.maps[position]
        self.name, self._has_bias = step.name, step.bias is not None
        self.operator = step if isinstance(step, Operator) else None
        self.is_shift = isinstance(step, Affine) and step.weight is None
        self.is_identity = self.is_shift and step.bias is None
        self.outputs = (
            step.outputs if isinstance(step, Operator) else inputs if step.weight is None else len(step.weight)
        )

    @classmethod
    def of(cls, builder: Builder, weight: Value, bias: Value) -> LoweredMap:
        linear = cls(builder, weight.shape[1])
        linear.weight, linear.bias, linear.outputs = weight, bias, weight.shape[0]
        linear.is_shift = linear.is_identity = False
        return linear

    @cached_property
    def has_trained_operator(self) -> bool:
        """Whether a gradient would reach the operator's weights. A part may hide them, so this tries a row."""
        if not (self.operator and torch.is_grad_enabled()):
            return False
        return self.operator(self.operator.bias.new_zeros(1, self.inputs)).requires_grad

    @cached_property
    def weight(self) -> Value:
        builder, position, shape = self.builder, self._position, (self.outputs, self.inputs)
        if operator := self.operator:
            return builder.compute(
                "matrix",
                lambda: operator.as_matrix().weight,
                shape=shape,
                products=self.inputs * operator.operations,
                scratch=self.inputs * (self.inputs + 2 * self.outputs),
                tracked=self.has_trained_operator,
            )
        if self.is_shift:
            return builder.identity(self.inputs)
        return builder.parameter(lambda operands: operands.maps[position].weight)

    @cached_property
    def bias(self) -> Value:
        position = self._position
        if self._has_bias:
            return self.builder.parameter(lambda operands: operands.maps[position].bias)
        return self.builder.full((self.outputs,), 0.0)


@dataclass
class Mapped:
    """The slices of z = W x + b so far, by their indices, and the factors of its third cumulant where it has them."""

    slices: dict[str, Value] = field(default_factory=dict)
    factors: tuple[Factors, ...] = ()
    store: Value | None = None  # holds the factors where they are compressed
    live: Value | None = None  # the inputs that are not off
    spare: dict[str, Value] = field(default_factory=dict)  # slices that a stage gave along with another


class StorageFormat(Protocol):
    """How the cumulant of one order is held."""

    def slice(self, linear: LoweredMap, wanted: Slice, mapped: Mapped) -> Value:
        """Lower orders come first, and are in `mapped`."""


def slice_shape(groups: int, width: int, wanted: Slice) -> Shape:
    is_packed = wanted.arrange is None and wanted.order > 2
    return (groups, packed_size(width, wanted.order)) if is_packed else (groups, *[width] * len(set(wanted.indices)))


def diagonal(builder: Builder, matrices: Value) -> Value:
    return builder.apply(TakeDiagonal(), matrices)


def for_all_groups(builder: Builder, shared: Value, groups: int) -> Value:
    if shared.shape[0] == groups:
        return shared
    return builder.apply(Expand(groups), shared)


@dataclass(frozen=True)
class State:
    """The joint cumulants of `width` values in each of `groups` groups: one form an order, from the mean up."""

    formats: tuple[StorageFormat, ...]
    groups: int
    width: int

    @property
    def order(self) -> int:
        return len(self.formats)

    def mapped(self, linear: LoweredMap, demand: Sequence[Slice], factored: bool = False) -> Mapped:
        """The demanded slices, by rising order. With `factored`, order 3 is wanted in factors too."""
        mapped = Mapped()
        for wanted in demand:
            if wanted.order <= self.order:
                found = self.formats[wanted.order - 1].slice(linear, wanted, mapped)
            else:  # an order that is not held counts as zero, and is never made in the coordinates of the inputs
                found = linear.builder.full(slice_shape(self.groups, linear.outputs, wanted), 0.0)
            mapped.slices[wanted.indices] = found
        if factored and self.order > 2 and not mapped.factors and not mapped.store:
            third = self.formats[2]
            assert isinstance(third, Factorable)
            mapped.factors = (third.factors(linear),)
        return mapped

    def whole(self, linear: LoweredMap, order: int) -> list[Value]:
        """Every cumulant up to `order` after the map: dense, and packed from order 3 on."""
        return list(self.mapped(linear, linear_kernel(order).slices[:order]).slices.values())


@runtime_checkable
class Factorable(Protocol):
    def factors(self, linear: LoweredMap) -> Factors: ...
