"""Order 3 of a deep network: the CP factors of earlier layers, cut down to what later layers can still see of them.

A chain of layers stretches few directions and shrinks the others. A basis is sent through the same chain and made
orthonormal at each layer, which sorts its rows by how much they were stretched. So old legs need only the first rows.
Units that are off are not held, and G[r, r, s] is multiplied out only where r bends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cumulantnet._support.interface import Cost, Shape, Slice, StageCost
from cumulantnet.runtime.backends.backends import Backend, Multiply, multiplier
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.propagation.program import Value
from cumulantnet.runtime.propagation.schedule import Chain
from cumulantnet.runtime.propagation.storage.cp_factors import (
    FactorFamily,
    Full,
    Held,
    Leg,
    Pruner,
    Short,
    divisor,
    inherited,
    merged,
    newborn,
)
from cumulantnet.runtime.propagation.storage.factored import FactoredThird, packed_third
from cumulantnet.runtime.propagation.storage.held import HeldUnits, among, held_units, with_block
from cumulantnet.runtime.propagation.storage.remainder import remainder_for, repeated_slice, trace
from cumulantnet.runtime.propagation.storage.state import LoweredMap, Mapped, diagonal
from cumulantnet.runtime.statistics.packing import packed_size

_BASIS_SHARE = 0.4  # of the width. A leg of higher rank saves less than the longer basis would cost.
_JITTER = 1000  # roundings. Units that are always off make the rows of the basis dependent.
_LEAST_REACH = 1e-4


class Activated(NamedTuple):
    """What an activation gave, and the covariance and the G[r, r, s] that entered it."""

    gain: Tensor
    cp_factor: Tensor
    repeated: Tensor
    cp_weight: Tensor
    cov: Tensor
    entering_cov: Tensor
    third: Tensor
    fold: Tensor  # (groups, width, 2): what the remainder and the cp_weight gain

    def on(self, units: Tensor | None) -> "Activated":
        parts = [among(part, units, *range(1, part.ndim)) for part in self[:-1]]
        return Activated._make([*parts, among(self.fold, units, 1)])

    def family(self, remainder: Tensor, metric: Tensor) -> tuple[FactorFamily[Leg], Tensor]:
        """Its own factors, and the remainder that it passes on.

        Entries with equal indices are exact, so `repeated` gives back what the fold and the remainder add there.
        """
        gain, (added, heavier) = self.gain, self.fold.unbind(2)
        passed = gain * remainder + added
        before = repeated_slice(remainder, self.entering_cov) * gain.square()[..., None]
        change = repeated_slice(passed, self.cov).addcmul(before, gain[:, None], value=-1)
        change.diagonal(dim1=1, dim2=2).div_(3)
        repeated = (self.repeated - change).addcmul(self.cp_factor.square(), heavier[:, None], value=-1)
        missing = gain * self.entering_cov.diagonal(dim1=1, dim2=2)
        return newborn(self.cp_factor, repeated, self.cp_weight + heavier, missing, metric), passed

    def trace(self, metric: Tensor) -> Tensor:
        """The sum over r of its G[r, r, s], for values that are scaled by `metric`."""
        squares, gain = metric.square()[:, None], self.gain[:, None]
        older = torch.bmm(squares * gain.square(), self.third) * gain
        own = torch.bmm(squares, self.repeated.addcmul(self.cp_factor.square(), self.cp_weight[:, None]))
        on_one_unit = self.repeated.diagonal(dim1=1, dim2=2)[:, None]
        return (older + own).addcmul(squares, on_one_unit, value=2) * metric[:, None]


@dataclass(frozen=True)
class Store:
    """The third cumulant of z on the `held` units."""

    families: Sequence[Held]
    basis: Tensor  # (groups, rank, held)
    remainder: Tensor  # (groups, held)
    held: HeldUnits
    trace_part: Tensor  # (groups, width): the remainder that has the trace of all of it

    @classmethod
    def of(cls, factors: Sequence[Tensor], like: Tensor) -> "Store":
        """From factors that are not compressed. `like` is (1, width)."""
        families = [inherited(*factors[start : start + 4]) for start in range(0, len(factors), 4)]
        zeros = torch.zeros_like(like)
        return cls(families, like.new_zeros(1, 0, like.shape[1]), zeros, HeldUnits(), zeros)

    @property
    def rank(self) -> int:
        """The rows of the basis that are in use."""
        return max((leg.rank for each in self.families for leg in each.legs if isinstance(leg, Short)), default=0)

    @property
    def entries(self) -> int:
        return sum(leg.values.numel() for family in self.families for leg in family.legs)

    def carried(self, backend: Backend, made: Activated, weight: Tensor, chain: Chain, held: HeldUnits) -> "Store":
        """The third cumulant of weight @ phi(z). It is pruned in between, where `_metric` scales the values."""
        share = 0 if weight.is_meta else chain.share(weight.shape[1])
        made, weight = made.on(self.held.units), among(weight, self.held.units, 1)
        multiply, metric = multiplier(backend), _metric(weight, made.entering_cov.diagonal(dim1=1, dim2=2))
        gain = made.gain * metric
        basis, triangle = self._orthonormal(gain, multiply)
        families: list[FactorFamily[Leg]] = [
            FactorFamily([leg.advanced(gain, triangle, multiply) for leg in each.legs], each.weights)
            for each in self.families
        ]
        own, remainder = made.family(self.remainder, metric)
        families.append(own)
        lost = torch.zeros_like(gain)[:, None]
        if share:
            spared = chain.place % 2 * len(self.families)  # older families change slowly
            pruned = Pruner(basis, multiply).pruned(families, share, spared)
            for family in families[spared:]:
                lost = lost + trace(family, basis, multiply)
            for family in pruned[spared:]:
                lost = lost - trace(family, basis, multiply)
            families = pruned
        restored, trace_part = remainder_for(torch.cat([lost, made.trace(metric)], 1), made.cov, metric).unbind(1)
        to_held = among(weight, held.units, 0).mT
        onward = to_held.contiguous() / metric[..., None]
        mapped = [FactorFamily([leg.mapped(onward, multiply) for leg in each.legs], each.weights) for each in families]
        remainder = (remainder + restored) @ to_held
        return Store(merged(mapped, onward.shape[2]), multiply(basis, onward), remainder, held, trace_part @ weight.mT)

    def _orthonormal(self, gain: Tensor, multiply: Multiply) -> tuple[Tensor, Tensor]:
        """The basis after the activation, and the triangle that turns it back into the old one times `gain`."""
        groups, width = gain.shape
        rank = max(int(_BASIS_SHARE * width), self.rank, 1)
        rows = self.basis[:, :rank] * gain[:, None]
        if rows.shape[1] < rank:
            axes = torch.eye(rank, width, dtype=gain.dtype, device=gain.device)[rows.shape[1] :]
            rows = torch.cat([rows, axes.expand(groups, -1, -1)], 1)
        gram = multiply(rows, rows.mT)
        squares = divisor(gram.diagonal(dim1=1, dim2=2)) * (1 + _JITTER * torch.finfo(gain.dtype).eps)
        gram = gram.diagonal_scatter(squares, dim1=1, dim2=2)
        triangle = torch.linalg.cholesky_ex(gram).L
        return torch.linalg.solve_triangular(triangle, rows, upper=False), triangle

    def _in_full(self, family: Held, multiply: Multiply, bent: int | None = None) -> list[Tensor]:
        return [
            leg.values[..., :bent] if isinstance(leg, Full) else multiply(leg.values, self.basis[:, : leg.rank, :bent])
            for leg in family.legs
        ]

    def repeated(self, backend: Backend, cov: Tensor) -> Tensor:
        """G[r, r, s], given the covariance of z. Where r does not bend or s is not held, the trace part stands in."""
        (units, bent), multiply, basis = self.held, multiplier(backend), self.basis[:, : self.rank]
        total = repeated_slice(self.remainder, among(cov, units, 1, 2))[:, :bent]
        in_basis = basis.new_zeros(basis[..., :bent].shape)
        for family in self.families:
            legs = self._in_full(family, multiply, bent)
            partners = backend.call(linear_kernel().pair_factors, [*legs, family.weights])
            for leg, partner in zip(family.legs, partners, strict=True):
                if isinstance(leg, Short):
                    in_basis[:, : leg.rank] += multiply(leg.values.mT, partner)
                else:
                    total = multiply(partner.mT, leg.values, total)
        total = multiply(in_basis.mT, basis, total)
        return total if units is None else with_block(repeated_slice(self.trace_part, cov), units[:bent], units, total)

    def whole(self, backend: Backend, cov: Tensor) -> Tensor:
        """Every entry, packed."""
        factors = []
        for family in self.families:
            unit, cp_factor, rest = self._in_full(family, multiplier(backend))
            cp_weight, along_factor, along_unit = family.weights
            rest = rest + along_factor[..., None] * cp_factor + along_unit[..., None] * unit
            factors += [unit.mT, cp_factor.mT, rest.mT, cp_weight]
        return packed_third(cov[..., None] * self.remainder[:, None, None], *factors)


def _metric(weight: Tensor, variance: Tensor) -> Tensor:
    """How far each unit reaches into the next layer. The division keeps squared lengths within the range of floats."""
    reach = weight.square().sum(0)
    reach = reach / divisor(reach.detach().mean()) + _LEAST_REACH
    return reach.sqrt() * divisor(variance.detach().abs().mean(1, keepdim=True)).rsqrt()


# For a plan, measured: how the size follows the share, how often an entry is copied, and the other operations on it.
_SIZE, _SIZE_EXPONENT, _LEAST_SHARE = 0.55, -0.3, 1e-12
_COPIES, _NEWBORN_COPIES, _PASSES = 16, 8, 100


@dataclass(frozen=True)
class CompressedThird(FactoredThird):
    """What entered the activation is in a store, or at the first layer that compresses in `older`."""

    entering: Mapped
    chain: Chain
    fold: Value | None

    def slice(self, linear: LoweredMap, wanted: Slice, mapped: Mapped) -> Value:
        builder, store, slices = linear.builder, self.entering.store, self.entering.slices
        third = slices.get("rrs") or builder.full(self.cov.shape, 0.0)
        fold = self.fold or builder.full((*self.gain.shape, 2), 0.0)
        made = self.gain, self.cp_factor, self.repeated, self.cp_weight, self.cov, slices["rs"], third, fold
        entered = [store] if store else [value for family in self.older for value in family]
        op = _Carry(self.chain, is_whole=wanted.indices == "rst")
        mean, cov = mapped.slices["r"], mapped.slices["rs"]
        vertices = linear.vertices(mean, cov) if linear.vertices and not op.is_whole else builder.full((0,), 0.0)
        mapped.store, found = builder.run(op, linear.weight, cov, vertices, *made, *entered)
        if not op.is_whole:
            mapped.spare["rrs"] = found
        return diagonal(builder, found) if wanted.indices == "rrr" else found


def _working_entries(groups: int, outputs: int, inputs: int, rank: int) -> int:
    return groups * max(outputs, inputs) * (_COPIES * rank + _NEWBORN_COPIES * inputs)


@dataclass(frozen=True)
class _Carry:
    """Gives the store after the linear map, and G[r, r, s] or the whole cumulant."""

    chain: Chain
    is_whole: bool
    name = "compress factors"

    def cost(self, *shapes: Shape) -> StageCost:
        """With the sizes that random ReLU networks reach, counted in families that are not compressed."""
        (m, n), groups = shapes[0], shapes[1][0]
        families = min(self.chain.place + 1, max(1, _SIZE * (self.chain.share(n) or _LEAST_SHARE) ** _SIZE_EXPONENT))
        rank = round(families * n)
        products = groups * m * (4 * (m + n) * rank - 3 * n * n)
        store, found = (groups, m, 3 * rank), (groups, packed_size(m, 3)) if self.is_whole else (groups, m, m)
        entries = _working_entries(groups, m, n, rank)
        if self.is_whole:
            products, entries = products + 8 * groups * m**3 * rank, entries + (4 * groups + 2) * m**3
        forward = Cost("contract", products, entries, operands=((0,), tuple(range(1, len(shapes)))))
        passes = Cost("elementwise", _PASSES * groups * m * rank)
        backward = Cost("contract backward", 2 * products, entries // 2)
        return StageCost([store, found], [forward, passes], [backward])

    def run(self, backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        """Each group has a store of its own, since what is pruned depends on its numbers."""
        weight, cov, vertices, *others = values
        made, entered = others[: len(Activated._fields)], others[len(Activated._fields) :]
        activated = [Activated(*parts) for parts in _by_group(made)]
        if len(entered) == 1:
            (stores,) = entered
        else:
            older = _by_group(entered) if entered else [()] * len(cov)
            stores = [Store.of(factors, own.gain) for factors, own in zip(older, activated, strict=True)]
        if weight.is_cpu:  # the plan could only guess the sizes
            m, n = weight.shape
            needed = sum(_working_entries(1, m, n, store.entries // (3 * n)) for store in stores) * weight.itemsize
            require_memory(needed, "carrying factors that do not shrink", "Raise compression, or use fewer groups.")
        held = [HeldUnits()] * len(cov)
        if (share := self.chain.share(len(weight))) and vertices.numel() and not weight.is_meta:
            held = list(map(partial(held_units, share), vertices[0].unbind(1), cov.diagonal(dim1=1, dim2=2)))
        parts = zip(stores, activated, held, strict=True)
        stores = [store.carried(backend, own, weight, self.chain, units) for store, own, units in parts]
        read = Store.whole if self.is_whole else Store.repeated
        found = [read(store, backend, own) for store, (own,) in zip(stores, _by_group([cov]), strict=True)]
        return stores, torch.cat(found) if found[1:] else found[0]


def _by_group(tensors: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(1) if len(tensor) > 1 else [tensor] for tensor in tensors), strict=True))
