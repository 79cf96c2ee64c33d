"""The higher orders of wide networks: order 3 as sums of outer products, and order 4 by its trace.

`codegen/factors.py` describes both.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cumulantnet._support.interface import Slice
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.ops import Add
from cumulantnet.runtime.propagation.program.builder import Builder
from cumulantnet.runtime.propagation.program.program import Slot
from cumulantnet.runtime.propagation.storage.depth import implied_fourth
from cumulantnet.runtime.propagation.storage.state import Factors, Mapped, Through, diagonal
from cumulantnet.runtime.statistics.packing import pack, packed_size, unpack


@dataclass(frozen=True)
class FactoredThird:
    """After an activation: the factors that entered it, to be scaled by `gain`, and those that it made."""

    older: tuple[Factors, ...]
    gain: Slot
    spoke: Slot
    repeated: Slot
    hub: Slot

    def slice(self, through: Through, wanted: Slice, mapped: Mapped) -> Slot:
        builder, kernel, weight = through.builder, linear_kernel(), through.weight
        *opened, total = builder.stage(kernel.open_factors, weight, self.spoke, self.repeated, self.hub)
        factors = [(*opened, self.hub)]
        for older in self.older:
            *carried, part = builder.stage(kernel.carry_factors, weight, self.gain, *older)
            factors.append((*carried, older[3]))
            total = _sum(builder, total, part)
        mapped.factors, mapped.spare["rrs"] = tuple(factors), total
        if wanted.indices == "rst":
            return _multiplied_out(builder, mapped.factors)
        return total if wanted.indices == "rrs" else diagonal(builder, total)


@dataclass(frozen=True)
class TracedFourth:
    """Order 4, known only by its trace, is taken as `level` times the three pairings of the covariance.

    With `follows_skew`, the part that order 3 implies is told apart from the rest.
    """

    level: Slot
    follows_skew: bool = False

    def slice(self, through: Through, wanted: Slice, mapped: Mapped) -> Slot:
        if "rrss" not in mapped.spare:
            mapped.spare.update(zip(("rrss", "rrrs"), self._slices(through.builder, mapped), strict=True))
        return mapped.spare.get(wanted.indices) or diagonal(through.builder, mapped.spare["rrss"])

    def _slices(self, builder: Builder, mapped: Mapped) -> Iterable[Slot]:
        stage, cov = linear_kernel().trace_slices, mapped.slices["rs"]
        if not self.follows_skew or "rrs" not in mapped.spare:
            return builder.stage(stage, cov, self.level)
        *implied, level = implied_fourth(builder, cov, mapped.spare["rrs"], self.level)
        return map(partial(_sum, builder), implied, builder.stage(stage, cov, level))


def _sum(builder: Builder, a: Slot, b: Slot) -> Slot:
    return builder.apply(Add(), a, b)


def factors_of(through: Through, third: Slot) -> Factors:
    """The factors of a packed third cumulant after a linear map: one for each pair of inputs."""
    groups, n, m = third.shape[0], through.inputs, through.outputs
    rank = packed_size(n, 2)
    return through.builder.compute_many(
        "factorise",
        _factors_of,
        through.weight,
        third,
        shapes=[*[(groups, m, rank)] * 3, (groups, rank)],
        products=2 * groups * m * n * rank,
        scratch=4 * groups * n**3,
    )


def _factors_of(weight: Tensor, third: Tensor) -> tuple[Tensor, ...]:
    n = weight.shape[1]
    i, j = torch.tril_indices(n, n, device=weight.device)
    fibres = unpack(third, n, 3) / 3
    # e_i e_j + e_j e_i = (e_i + e_j)^2 - e_i^2 - e_j^2
    rest = torch.where((i == j)[:, None], 2 * fibres[:, i, j] - fibres.sum(2)[:, i], fibres[:, i, j])
    unit = (weight[:, i] + weight[:, j] * (i != j)).expand(len(third), -1, -1)
    return unit, torch.zeros_like(unit), weight @ rest.mT, third.new_zeros(len(third), len(i))


def _multiplied_out(builder: Builder, factors: tuple[Factors, ...]) -> Slot:
    groups, width, _ = factors[0][0].shape
    return builder.compute(
        "multiply out",
        partial(packed_third, None),
        *(slot for family in factors for slot in family),
        shape=(groups, packed_size(width, 3)),
        products=4 * groups * width**3 * sum(family[0].shape[2] for family in factors),
        scratch=(4 * groups + 2) * width**3,
    )


def packed_third(once: Tensor | None, *factors: Tensor) -> Tensor:
    """The sum of the families, and of `once` with its last index in each of the three places."""
    once = factors[0].new_zeros(()) if once is None else once
    for start in range(0, len(factors), 4):
        unit, spoke, rest, hub = factors[start : start + 4]
        pairs, singles = torch.cat([spoke, unit], 2), torch.cat([unit * hub[:, None], rest], 2)
        once = once + torch.stack([(pairs * pairs[:, r, None]) @ singles.mT for r in range(unit.shape[1])], 1)
    return pack(once + once.transpose(2, 3) + once.transpose(1, 3), 3)
