"""The covariance of independent units."""

from dataclasses import dataclass

from torch import Tensor

from cumulantnet._support.interface import Slice
from cumulantnet.runtime.propagation.forms.state import Mapped, Through, for_all_groups
from cumulantnet.runtime.propagation.forms.whole import Whole
from cumulantnet.runtime.propagation.program.program import Slot


@dataclass(frozen=True)
class Diagonal:
    variance: Slot  # (groups, width), or (1, width) where all groups share it
    groups: int

    def slice(self, through: Through, wanted: Slice, mapped: Mapped) -> Slot:
        return for_all_groups(through.builder, self._slice(through, wanted, mapped), self.groups)

    def _slice(self, through: Through, wanted: Slice, mapped: Mapped) -> Slot:
        builder, variance, (count, n), m = through.builder, self.variance, self.variance.shape, through.outputs
        if through.is_shift or through.operator:
            dense = builder.compute("dense", Tensor.diag_embed, variance, shape=(count, n, n))
            return Whole(dense, variance).slice(through, wanted, mapped)
        if wanted.indices == "rr":
            return builder.compute(
                "map variance", _variances, through.weight, variance, shape=(count, m), products=2 * count * m * n
            )
        shape, work = (count, m, m), 2 * count * m * m * n
        return builder.compute(
            "map variance", _covariance, through.weight, variance, shape=shape, products=work, scratch=count * m * n
        )


def _variances(weight: Tensor, variance: Tensor) -> Tensor:
    return variance @ weight.square().T


def _covariance(weight: Tensor, variance: Tensor) -> Tensor:
    return (weight * variance[:, None]) @ weight.T
