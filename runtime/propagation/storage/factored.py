"""The higher orders of wide networks: order 3 as CP factors, and order 4 by its trace.

`codegen/factors.py` describes both. Two closures serve deep chains, where the skewness has grown large.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cumulantnet._support.interface import Slice
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.ops import Add
from cumulantnet.runtime.propagation.program import Builder, Value
from cumulantnet.runtime.propagation.storage.skipping import mapped_from, opened
from cumulantnet.runtime.propagation.storage.state import Factors, LoweredMap, Mapped, diagonal
from cumulantnet.runtime.statistics.packing import pack, packed_size, unpack


@dataclass(frozen=True)
class FactoredThird:
    """After an activation: the factors that entered it, to be scaled by `gain`, and those that it made."""

    older: tuple[Factors, ...]
    gain: Value
    cp_factor: Value
    repeated: Value
    cp_weight: Value
    cov: Value

    def slice(self, linear: LoweredMap, wanted: Slice, mapped: Mapped) -> Value:
        builder, kernel, made = linear.builder, linear_kernel(), (self.cp_factor, self.repeated, self.cp_weight)
        *own, total, cp_weight = opened(linear, mapped.live, self.cov, *made)
        factors = [(*own, cp_weight)]
        for older in self.older:
            given = (self.gain, (1,)), *((factor, (1,)) for factor in older[:3]), (older[3], ())
            *carried, part = mapped_from(linear, mapped.live, kernel.carry_factors, *given)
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

    level: Value
    follows_skew: bool = False

    def slice(self, linear: LoweredMap, wanted: Slice, mapped: Mapped) -> Value:
        if "rrss" not in mapped.spare:
            mapped.spare.update(zip(("rrss", "rrrs"), self._slices(linear.builder, mapped), strict=True))
        return mapped.spare.get(wanted.indices) or diagonal(linear.builder, mapped.spare["rrss"])

    def _slices(self, builder: Builder, mapped: Mapped) -> Iterable[Value]:
        stage, cov = linear_kernel().trace_slices, mapped.slices["rs"]
        if not self.follows_skew or "rrs" not in mapped.spare:
            return builder.stage(stage, cov, self.level)
        *implied, level = implied_fourth(builder, cov, mapped.spare["rrs"], self.level)
        return map(partial(_sum, builder), implied, builder.stage(stage, cov, level))


def _sum(builder: Builder, a: Value, b: Value) -> Value:
    return builder.apply(Add(), a, b)


def factors_of(linear: LoweredMap, third: Value) -> Factors:
    """The factors of a packed third cumulant after a linear map: one for each pair of inputs."""
    groups, n, m = third.shape[0], linear.inputs, linear.outputs
    rank = packed_size(n, 2)
    return linear.builder.compute_many(
        "factorise",
        _factors_of,
        linear.weight,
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


def _multiplied_out(builder: Builder, factors: tuple[Factors, ...]) -> Value:
    groups, width, _ = factors[0][0].shape
    return builder.compute(
        "multiply out",
        partial(packed_third, None),
        *(value for family in factors for value in family),
        shape=(groups, packed_size(width, 3)),
        products=4 * groups * width**3 * sum(family[0].shape[2] for family in factors),
        scratch=(4 * groups + 2) * width**3,
    )


def packed_third(once: Tensor | None, *factors: Tensor) -> Tensor:
    """The sum of the families, and of `once` with its last index in each of the three places."""
    once = factors[0].new_zeros(()) if once is None else once
    for start in range(0, len(factors), 4):
        unit, cp_factor, rest, cp_weight = factors[start : start + 4]
        pairs, singles = torch.cat([cp_factor, unit], 2), torch.cat([unit * cp_weight[:, None], rest], 2)
        once = once + torch.stack([(pairs * pairs[:, r, None]) @ singles.mT for r in range(unit.shape[1])], 1)
    return pack(once + once.transpose(2, 3) + once.transpose(1, 3), 3)


_LEAST_VARIANCE = 1e-3  # of the layer's mean. The skewness of a unit with less is not trusted.
_NEGLIGIBLE_VARIANCE = 0.05  # of the layer's mean, about the error of a variance at such depths


def implied_fourth(builder: Builder, cov: Value, third: Value, level: Value) -> tuple[Value, ...]:
    """The G[r, r, s, s] and G[r, r, r, s] that G[r, r, s] implies, and the level that is left for the rest."""
    entries, shapes = cov.shape[0] * cov.shape[1] ** 2, [cov.shape, cov.shape, level.shape]
    return builder.compute_many(
        "implied order 4",
        _implied_fourth,
        cov,
        third,
        level,
        shapes=shapes,
        operations=16 * entries,
        scratch=6 * entries,
    )


def _implied_fourth(cov: Tensor, third: Tensor, level: Tensor) -> tuple[Tensor, ...]:
    """A Gaussian that is slightly bent, x + a x^2, has the cumulants 6 a and 48 a^2 = 4/3 (6 a)^2.

    So each of the three ways to pair four indices gives 4/9 of two third cumulants, joined by an inverse variance.
    """
    variance, tiny = cov.diagonal(dim1=1, dim2=2).abs(), torch.finfo(cov.dtype).tiny
    inverse = 1 / (variance + _LEAST_VARIANCE * variance.mean(1, keepdim=True) + tiny**0.25)
    own = 4 / 9 * inverse * third.diagonal(dim1=1, dim2=2)
    half = third * own[:, None].addcmul(third, 8 / 9 * inverse[..., None])
    # Paths through r and through s count twice what the two units share.
    squares = cov.square()
    rrss = (half + half.mT) / (squares * inverse[..., None]).mul_(inverse[:, None]).add_(1)
    pairings = variance.sum(1).square() + 2 * squares.sum((1, 2))
    # It is a part of the trace that is known, and so no more than that.
    implied = rrss.sum((1, 2)) / pairings.clamp(min=tiny**0.75)
    share = (level / implied.clamp(min=torch.finfo(cov.dtype).eps)).clamp(0, 1)
    return rrss * share[:, None, None], (3 * share[:, None] * own)[..., None] * third, level - share * implied


def without_overshoot(builder: Builder, cov: Value) -> Value:
    entries = cov.shape[0] * cov.shape[1] ** 2
    return builder.compute("still units", _without_overshoot, cov, shape=cov.shape, operations=2 * entries)


def _without_overshoot(cov: Tensor) -> Tensor:
    """Far in a tail the series can take a variance of almost nothing below zero. Such a unit counts as constant."""
    variance = cov.detach().diagonal(dim1=1, dim2=2)
    varies = (variance >= 0) | (variance < -_NEGLIGIBLE_VARIANCE * variance.mean(1, keepdim=True))
    if cov.is_cpu and varies.all():
        return cov
    return (cov * varies.to(cov.dtype)[..., None]).mul_(varies.to(cov.dtype)[:, None])
