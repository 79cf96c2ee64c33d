"""W S W^T for constant covariances, skipping the inputs that do not vary within a group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.interface import Footprint, Shape, Slice, Stage
from cumulantnet.runtime.kernels.backends import NUMBA, Backend
from cumulantnet.runtime.kernels.kernels import compiled_twin
from cumulantnet.runtime.propagation.forms.state import Form, Mapped, Through
from cumulantnet.runtime.propagation.forms.whole import Whole
from cumulantnet.runtime.propagation.program.program import Slot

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
        # These load numba, which the torch backend does without.
        from cumulantnet._support.numba_tables import gather, scatter
        from cumulantnet.runtime.kernels.compiled import as_array, call_compiled

        def in_torch(weight: Tensor) -> tuple[Tensor]:
            return (torch.cat([stage.function(weight[:, i], cov)[0] for i, cov in self.parts]),)

        def compiled(run: Any, weight: Any) -> tuple[Any]:
            out = run.empty(len(self.parts), len(weight), len(weight))
            for group, (index, cov) in enumerate(self.parts):
                map_group(run, weight, out, group, as_array(index), as_array(cov))
            return (out,)

        def map_group(run: Any, weight: Any, out: Any, group: int, index: Any, cov: Any) -> None:
            columns = run.empty(len(weight), len(index))
            gather(run, columns, weight, index)
            run.remember(
                lambda run: scatter(run, run.cotangent(weight), run.cotangent(columns), index), [weight], [columns]
            )
            (mapped,) = compiled_twin(stage)(run, columns, cov)
            out[group] = mapped[0]
            run.remember(lambda run: np.copyto(run.cotangent(mapped), run.cotangent(out)[group]), [mapped], [out])

        return call_compiled(compiled, in_torch, [weight])


@dataclass(frozen=True)
class _MapOnSupports:
    """`slice_rs`, with the supports as a third input. A plan does not know them, and counts the whole product."""

    stage: Stage
    name = "slice_rs"

    def footprint(self, *shapes: Shape) -> Footprint:
        return self.stage.footprint(*shapes[:2])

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
