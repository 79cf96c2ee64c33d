"""W S W^T for constant covariances, skipping the inputs that do not vary within a group."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.kernels.backends import as_array, call, call_compiled
from cumulantnet.runtime.kernels.kernels import LINEAR, load_kernel

# Below this many inputs, or above this share of the work, the calls for each group cost more than they save.
_LEAST_WIDTH, _MOST_WORK = 256, 0.8


@dataclass(frozen=True)
class Supports:
    """For each group, the inputs that vary and their covariance (1, k, k)."""

    parts: tuple[tuple[Tensor, Tensor], ...]

    @classmethod
    def of(cls, cov: Tensor) -> "Supports | None":
        if cov.shape[-1] < _LEAST_WIDTH:
            return None
        varying = [(matrix != 0).any(0).nonzero()[:, 0] for matrix in cov]
        if sum(len(index) ** 2 for index in varying) > _MOST_WORK * cov.numel():
            return None
        indices = [index if len(index) else index.new_zeros(1) for index in varying]
        return cls(tuple((i, matrix[i[:, None], i][None]) for i, matrix in zip(indices, cov, strict=True)))

    def mapped(self, weight: Tensor) -> Tensor:
        return call_compiled(self._compiled, self._in_torch, [weight])[0]

    def _in_torch(self, weight: Tensor) -> tuple[Tensor]:
        return (torch.cat([call("torch", LINEAR, "slice_rs", weight[:, i], cov)[0] for i, cov in self.parts]),)

    def _compiled(self, run: Any, weight: Any) -> tuple[Any]:
        kernel, out = load_kernel(LINEAR, "numba"), run.empty(len(self.parts), len(weight), len(weight))

        def map_group(group: int, index: Any, cov: Any) -> None:
            columns = run.empty(len(weight), len(index))
            kernel.gather(run, columns, weight, index)
            run.remember(
                lambda run: kernel.scatter(run, run.cotangent(weight), run.cotangent(columns), index),
                [weight],
                [columns],
            )
            (mapped,) = kernel.slice_rs(run, columns, cov)
            out[group] = mapped[0]
            run.remember(lambda run: np.copyto(run.cotangent(mapped), run.cotangent(out)[group]), [mapped], [out])

        for group, (index, cov) in enumerate(self.parts):
            map_group(group, as_array(index), as_array(cov))
        return (out,)
