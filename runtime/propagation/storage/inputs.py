"""The forms in which the user's cumulants enter."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cumulantnet._support.interface import Shape, Slice
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.ops import Add
from cumulantnet.runtime.base.modes import as_operand
from cumulantnet.runtime.propagation.program.builder import Builder
from cumulantnet.runtime.propagation.program.program import Recipe, Slot
from cumulantnet.runtime.propagation.source import InputSource
from cumulantnet.runtime.propagation.storage.local import Diagonal
from cumulantnet.runtime.propagation.storage.state import Form, Mapped, State, Through, diagonal, for_all_groups
from cumulantnet.runtime.propagation.storage.supports import with_supports
from cumulantnet.runtime.propagation.storage.whole import Whole
from cumulantnet.runtime.statistics.cumulants import Subspace
from cumulantnet.runtime.statistics.packing import packed_size


@dataclass(frozen=True)
class Pooled:
    """An order that a loss is linear in: it is averaged over the groups first, and mapped once."""

    average: Whole
    groups: int

    def slice(self, through: Through, wanted: Slice, mapped: Mapped) -> Slot:
        return for_all_groups(through.builder, self.average.slice(through, wanted, mapped), self.groups)


@dataclass(frozen=True)
class InSubspace(State):
    """x = centre + basis s + a Gaussian residual. The forms are those of s."""

    centre: Slot
    basis: Slot
    residual: Form

    def mapped(self, through: Through, demand: Sequence[Slice], factored: bool = False) -> Mapped:
        builder, (n, rank), m = through.builder, self.basis.shape, through.outputs
        weight = builder.compute(
            "onto the basis", Tensor.matmul, through.weight, self.basis, shape=(m, rank), products=2 * m * n * rank
        )
        bias = builder.compute(
            "centre", lambda w, c, b: b + w @ c, through.weight, self.centre, through.bias, shape=(m,), operations=m * n
        )
        mapped = super().mapped(Through.of(builder, weight, bias), demand, factored)
        for wanted in demand:
            if wanted.order == 2 <= self.order:
                noise = self.residual.slice(through, linear_kernel().slices[1], mapped)
                noise, own = (
                    noise if wanted.indices == "rs" else diagonal(builder, noise),
                    mapped.slices[wanted.indices],
                )
                mapped.slices[wanted.indices] = builder.apply(Add(), own, noise)
        return mapped


def feed_shares(builder: Builder) -> Slot:
    source: InputSource = builder.operands.source
    tracked = source.shares.requires_grad
    recipe = None if tracked else Recipe("shares", is_pooled=True)
    return builder.feed(lambda operands: operands.source.shares, (source.groups,), tracked, recipe)


def input_state(builder: Builder, pooled: Collection[int] = (), sparse: bool = True) -> State:
    """The `pooled` orders are averaged over the groups. With `sparse`, inputs that do not vary may be skipped."""
    source: InputSource = builder.operands.source
    groups, width = source.groups, source.held.width

    def feed(name: object, shape: Shape, fetch: Callable[[Any], Tensor]) -> Slot:
        return builder.feed(fetch, shape, not source.is_constant, Recipe(name) if source.is_constant else None)

    def stored(order: int) -> Slot:
        shape = (groups, packed_size(width, order)) if order > 2 else (groups, *[width] * order)
        return feed(order, shape, lambda operands: operands.source.stored(order))

    def part(name: str, shape: Shape, take: Callable[[InputSource], Tensor]) -> Slot:
        def fetch(operands: Any) -> Tensor:
            now: InputSource = operands.source
            return now.kept(Recipe(name), lambda: as_operand(take(now), now.like))

        return feed(name, shape, fetch)

    mean = stored(1)
    if (noise := source.cumulants.noise_std) is not None:
        variance = part("variance", (len(noise), width), lambda now: now.cumulants.noise_std.square())
        return State((Whole(mean, mean), Diagonal(variance, groups)), groups, width)
    forms: list[Form] = [Whole(mean, mean)]
    for order in range(2, source.held.order + 1):
        form = Whole(stored(order), mean)
        if order in pooled and groups > 1:
            forms.append(_pooled(builder, form))
        else:
            forms.append(with_supports(form) if order == 2 and sparse else form)
    if not source.subspace:
        return State(tuple(forms), groups, width)
    n = source.width
    centre = part("centre", (n,), lambda now: _subspace(now).centre)
    basis = part("basis", (n, width), lambda now: _subspace(now).basis)
    residual = with_supports(Whole(part("residual", (1, n, n), lambda now: _subspace(now).residual[None]), mean))
    return InSubspace(tuple(forms), groups, n, centre, basis, residual)


def _subspace(source: InputSource) -> Subspace:
    assert source.subspace is not None
    return source.subspace


def _pooled(builder: Builder, form: Whole) -> Pooled:
    (groups, *axes), width = form.cumulant.shape, form.mean.shape[1]
    average = builder.compute(
        "average",
        lambda shares, x: torch.tensordot(shares, x, 1)[None],
        feed_shares(builder),
        form.cumulant,
        shape=(1, *axes),
        products=2 * math.prod(form.cumulant.shape),
        keep=True,
    )
    first = builder.compute("first group", lambda x: x[:1].detach(), form.mean, shape=(1, width), keep=True)
    return Pooled(Whole(average, first), groups)
