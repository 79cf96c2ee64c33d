"""The storage formats in which the user's cumulants enter."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.interface import Shape, Slice, Stage, StageCost
from cumulantnet.runtime.backends.backends import NUMBA, Backend
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.ops import Add
from cumulantnet.runtime.base.modes import as_operand
from cumulantnet.runtime.propagation.operands import InputSource
from cumulantnet.runtime.propagation.program import Builder, CacheKey, Value
from cumulantnet.runtime.propagation.storage.local import Diagonal
from cumulantnet.runtime.propagation.storage.state import (
    LoweredMap,
    Mapped,
    State,
    StorageFormat,
    diagonal,
    for_all_groups,
)
from cumulantnet.runtime.propagation.storage.whole import Whole
from cumulantnet.runtime.statistics.cumulants import Subspace
from cumulantnet.runtime.statistics.packing import packed_size


@dataclass(frozen=True)
class Pooled:
    """An order that a loss is linear in: it is averaged over the groups first, and mapped once."""

    average: Whole
    groups: int

    def slice(self, linear: LoweredMap, wanted: Slice, mapped: Mapped) -> Value:
        return for_all_groups(linear.builder, self.average.slice(linear, wanted, mapped), self.groups)


@dataclass(frozen=True)
class InSubspace(State):
    """x = centre + basis s + a Gaussian residual. The forms are those of s."""

    centre: Value
    basis: Value
    residual: StorageFormat

    def mapped(self, linear: LoweredMap, demand: Sequence[Slice], factored: bool = False) -> Mapped:
        builder, (n, rank), m = linear.builder, self.basis.shape, linear.outputs
        weight = builder.compute(
            "onto the basis", Tensor.matmul, linear.weight, self.basis, shape=(m, rank), products=2 * m * n * rank
        )
        bias = builder.compute(
            "centre", lambda w, c, b: b + w @ c, linear.weight, self.centre, linear.bias, shape=(m,), operations=m * n
        )
        mapped = super().mapped(LoweredMap.of(builder, weight, bias), demand, factored)
        for wanted in demand:
            if wanted.order == 2 <= self.order:
                noise = self.residual.slice(linear, linear_kernel().slices[1], mapped)
                noise, own = (
                    noise if wanted.indices == "rs" else diagonal(builder, noise),
                    mapped.slices[wanted.indices],
                )
                mapped.slices[wanted.indices] = builder.apply(Add(), own, noise)
        return mapped


def input_shares(builder: Builder) -> Value:
    source: InputSource = builder.operands.source
    tracked = source.shares.requires_grad
    key = None if tracked else CacheKey("shares", is_pooled=True)
    return builder.input(lambda operands: operands.source.shares, (source.groups,), tracked, key)


def input_state(builder: Builder, pooled: Collection[int] = (), sparse: bool = True) -> State:
    """The `pooled` orders are averaged over the groups. With `sparse`, inputs that do not vary may be skipped."""
    source: InputSource = builder.operands.source
    groups, width = source.groups, source.held.width

    def given(name: object, shape: Shape, fetch: Callable[[Any], Tensor]) -> Value:
        return builder.input(fetch, shape, not source.is_constant, CacheKey(name) if source.is_constant else None)

    def stored(order: int) -> Value:
        shape = (groups, packed_size(width, order)) if order > 2 else (groups, *[width] * order)
        return given(order, shape, lambda operands: operands.source.stored(order))

    def part(name: str, shape: Shape, take: Callable[[Any], Tensor]) -> Value:
        def fetch(operands: Any) -> Tensor:
            now: InputSource = operands.source
            return now.cached(CacheKey(name), lambda: as_operand(take(now), now.like))

        return given(name, shape, fetch)

    mean = stored(1)
    if (noise := source.cumulants.noise_std) is not None:
        variance = part("variance", (len(noise), width), lambda now: now.cumulants.noise_std.square())
        return State((Whole(mean, mean), Diagonal(variance, groups)), groups, width)
    formats: list[StorageFormat] = [Whole(mean, mean)]
    for order in range(2, source.held.order + 1):
        whole = Whole(stored(order), mean)
        if order in pooled and groups > 1:
            formats.append(_pooled(builder, whole))
        else:
            formats.append(with_supports(whole) if order == 2 and sparse else whole)
    if not source.subspace:
        return State(tuple(formats), groups, width)
    n = source.width
    centre = part("centre", (n,), lambda now: _subspace(now).centre)
    basis = part("basis", (n, width), lambda now: _subspace(now).basis)
    residual = with_supports(Whole(part("residual", (1, n, n), lambda now: _subspace(now).residual[None]), mean))
    return InSubspace(tuple(formats), groups, n, centre, basis, residual)


def _subspace(source: InputSource) -> Subspace:
    assert source.subspace is not None
    return source.subspace


def _pooled(builder: Builder, stored: Whole) -> Pooled:
    (groups, *axes), width = stored.cumulant.shape, stored.mean.shape[1]
    average = builder.compute(
        "average",
        lambda shares, x: torch.tensordot(shares, x, 1)[None],
        input_shares(builder),
        stored.cumulant,
        shape=(1, *axes),
        products=2 * math.prod(stored.cumulant.shape),
        cached=True,
    )
    first = builder.compute("first group", lambda x: x[:1].detach(), stored.mean, shape=(1, width), cached=True)
    return Pooled(Whole(average, first), groups)


# Below this many inputs, or above this share of the work, the calls for each group cost more than they save.
_LEAST_WIDTH, _MOST_WORK = 256, 0.8


@dataclass(frozen=True)
class Supports:
    """For each group, the inputs that vary and their covariance (1, k, k)."""

    parts: tuple[tuple[Tensor, Tensor], ...]

    @classmethod
    def of(cls, cov: Tensor) -> "Supports | None":
        varying = [(matrix != 0).any(0).nonzero()[:, 0] for matrix in cov]
        if sum(len(index) ** 2 for index in varying) > _MOST_WORK * cov.numel():
            return None
        indices = [index if len(index) else index.new_zeros(1) for index in varying]
        return cls(tuple((i, matrix[i[:, None], i][None]) for i, matrix in zip(indices, cov, strict=True)))

    def mapped(self, stage: Stage, weight: Tensor) -> tuple[Tensor, ...]:
        from cumulantnet.runtime.backends.executor import call_compiled  # loads numba

        def in_torch(weight: Tensor) -> tuple[Tensor]:
            return (torch.cat([stage.function(weight[:, i], cov)[0] for i, cov in self.parts]),)

        return call_compiled(self._compiled, in_torch, [weight])

    def _compiled(self, run: Any, weight: Any) -> tuple[Any]:
        """As W^T's rows, inputs are picked in runs, and the large factor S stands left, where it is not repacked."""
        from cumulantnet._support.numba_products import multiply
        from cumulantnet._support.numba_transposes import transpose

        by_input, m = np.ascontiguousarray(weight.T), len(weight)
        out, halves = run.empty(len(self.parts), m, m), []
        for group, (index, cov) in enumerate(self.parts):
            rows, half = by_input[index.numpy()][None], run.empty(1, len(index), m)
            multiply(run, half, cov.numpy(), rows)
            multiply(run, out[group, None], rows.mT, half, symmetric=True)
            halves += [half] * run.wants(weight)

        def adjoint(run: Any) -> None:
            seeds, d_by_input = run.empty(*out.shape), run.zeros(*by_input.shape)
            transpose(run, seeds, run.cotangent(out), summed=True)
            for (index, _), half, seed in zip(self.parts, halves, seeds, strict=True):
                d_rows = d_by_input[index.numpy()]
                multiply(run, d_rows[None], half, seed[None], adding=True)
                d_by_input[index.numpy()] = d_rows
            run.cotangent(weight)[...] += d_by_input.T

        run.remember(adjoint, [weight], [out])
        return (out,)


@dataclass(frozen=True)
class _MapOnSupports:
    """`slice_rs`, with the supports as a third input. A plan does not know them, and counts the whole product."""

    stage: Stage
    name = "slice_rs"

    def cost(self, *shapes: Shape) -> StageCost:
        return self.stage.cost(*shapes[:2])

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        weight, cov, supports = values
        found = supports() if backend is NUMBA else None
        return found.mapped(self.stage, weight) if found else backend.call(self.stage, (weight, cov))


@dataclass(frozen=True)
class _Supported:
    whole: Whole

    def slice(self, linear: LoweredMap, wanted: Slice, mapped: Mapped) -> Value:
        if wanted.indices != "rs" or linear.is_shift or linear.operator:
            return self.whole.slice(linear, wanted, mapped)
        builder, cov = linear.builder, self.whole.cumulant
        supports = builder.compute("supports", lambda x: cache(partial(Supports.of, x)), cov, shape=(), cached=True)
        return builder.run(_MapOnSupports(wanted.map), linear.weight, cov, supports)[0]


def with_supports(cov: Whole) -> StorageFormat:
    """The form of an input's covariance."""
    return _Supported(cov) if cov.cumulant.key and cov.cumulant.shape[1] >= _LEAST_WIDTH else cov
