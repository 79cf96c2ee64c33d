"""W S W^T for constant covariances, skipping the inputs that do not vary within a group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.interface import Shape, Slice, Stage, StageCost
from cumulantnet.runtime.backends.backends import NUMBA, Backend
from cumulantnet.runtime.propagation.program.program import Slot
from cumulantnet.runtime.propagation.storage.state import Form, Mapped, Through
from cumulantnet.runtime.propagation.storage.whole import Whole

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
        from cumulantnet.runtime.backends.compiled import call_compiled  # loads numba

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

    def slice(self, through: Through, wanted: Slice, mapped: Mapped) -> Slot:
        if wanted.indices != "rs" or through.is_shift or through.operator:
            return self.whole.slice(through, wanted, mapped)
        builder, cov = through.builder, self.whole.cumulant
        supports = builder.compute("supports", lambda x: cache(partial(Supports.of, x)), cov, shape=(), keep=True)
        return builder.run(_MapOnSupports(wanted.map), through.weight, cov, supports)[0]


def with_supports(cov: Whole) -> Form:
    """The form of an input's covariance."""
    return _Supported(cov) if cov.cumulant.recipe and cov.cumulant.shape[1] >= _LEAST_WIDTH else cov
