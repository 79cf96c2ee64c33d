"""All families of a layer with the basis that they share: through an activation and a linear map, and their slices.

A chain of layers stretches few directions and shrinks the others. The basis is sent through the same chain and made
orthonormal at each layer, which sorts its rows by how much they were stretched. So old legs need only the first rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet.runtime.backends.backends import Backend
from cumulantnet.runtime.backends.kernels import linear_kernel
from cumulantnet.runtime.backends.matrix_products import Multiply, multiplier
from cumulantnet.runtime.propagation.compression.chain import Chain
from cumulantnet.runtime.propagation.compression.families import FactorFamily, Held, inherited, merged, newborn
from cumulantnet.runtime.propagation.compression.legs import Full, Leg, Short, divisor
from cumulantnet.runtime.propagation.compression.pruning import Pruner
from cumulantnet.runtime.propagation.compression.remainder import remainder_for, repeated_slice, trace
from cumulantnet.runtime.propagation.storage.factored import packed_third

_BASIS_SHARE = 0.4  # of the width. A leg of higher rank saves less than the longer basis would cost.
_JITTER = 1000  # roundings. Units that are always off make the rows of the basis dependent.
_LEAST_REACH = 1e-4


class Activated(NamedTuple):
    """What an activation gave, and the variances and the G[r, r, s] that entered it."""

    gain: Tensor
    spoke: Tensor
    repeated: Tensor
    hub: Tensor
    cov: Tensor
    variance: Tensor
    third: Tensor

    def trace(self, metric: Tensor) -> Tensor:
        """The sum over r of its G[r, r, s], for values that are scaled by `metric`."""
        squares, gain = metric.square()[:, None], self.gain[:, None]
        older = torch.bmm(squares * gain.square(), self.third) * gain
        own = torch.bmm(squares, self.repeated.addcmul(self.spoke.square(), self.hub[:, None]))
        on_one_unit = self.repeated.diagonal(dim1=1, dim2=2)[:, None]
        return (older + own).addcmul(squares, on_one_unit, value=2) * metric[:, None]


@dataclass(frozen=True)
class Store:
    """The third cumulant of z."""

    families: Sequence[Held]
    basis: Tensor  # (groups, rank, width)
    remainder: Tensor  # (groups, width)

    @classmethod
    def of(cls, factors: Sequence[Tensor], like: Tensor) -> "Store":
        """From factors that are not compressed. `like` is (1, width)."""
        families = [inherited(*factors[start : start + 4]) for start in range(0, len(factors), 4)]
        return cls(families, like.new_zeros(1, 0, like.shape[1]), torch.zeros_like(like))

    @property
    def rank(self) -> int:
        """The rows of the basis that are in use."""
        return max((leg.rank for each in self.families for leg in each.legs if isinstance(leg, Short)), default=0)

    @property
    def entries(self) -> int:
        return sum(leg.values.numel() for family in self.families for leg in family.legs)

    def carried(self, backend: Backend, made: Activated, weight: Tensor, chain: Chain) -> "Store":
        """The third cumulant of weight @ phi(z). It is pruned in between, where `_metric` scales the values."""
        multiply, metric = multiplier(backend), _metric(weight, made.variance)
        gain = made.gain * metric
        basis, triangle = self._orthonormal(gain, multiply)
        families: list[FactorFamily[Leg]] = [
            FactorFamily([leg.advanced(gain, triangle, multiply) for leg in each.legs], each.weights)
            for each in self.families
        ]
        families.append(newborn(made.spoke, made.repeated, made.hub, made.gain * made.variance, metric))
        missing = made.trace(metric)
        if (share := chain.share(weight.shape[1])) and not weight.is_meta:
            # Older families change slowly, so every second layer looks at them.
            families = Pruner(basis, multiply).pruned(families, share, spared=chain.place % 2 * len(self.families))
        for family in families:
            missing = missing - trace(family, basis, multiply)
        remainder = remainder_for(missing, made.cov, metric)
        onward = weight.mT.contiguous() / metric[..., None]
        mapped = [FactorFamily([leg.mapped(onward, multiply) for leg in each.legs], each.weights) for each in families]
        return Store(merged(mapped, len(weight)), multiply(basis, onward), remainder @ weight.mT)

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

    def _in_full(self, family: Held, multiply: Multiply) -> list[Tensor]:
        return [
            leg.values if isinstance(leg, Full) else multiply(leg.values, self.basis[:, : leg.rank])
            for leg in family.legs
        ]

    def repeated(self, backend: Backend, cov: Tensor) -> Tensor:
        """G[r, r, s], given the covariance of z."""
        multiply, basis = multiplier(backend), self.basis[:, : self.rank]
        total, in_basis = repeated_slice(self.remainder, cov), torch.zeros_like(basis)
        for family in self.families:
            partners = backend.call(linear_kernel().pair_factors, [*self._in_full(family, multiply), family.weights])
            for leg, partner in zip(family.legs, partners, strict=True):
                if isinstance(leg, Short):
                    in_basis[:, : leg.rank] += multiply(leg.values.mT, partner)
                else:
                    total = multiply(partner.mT, leg.values, total)
        return multiply(in_basis.mT, basis, total)

    def whole(self, backend: Backend, cov: Tensor) -> Tensor:
        """Every entry, packed."""
        factors = []
        for family in self.families:
            unit, spoke, rest = self._in_full(family, multiplier(backend))
            hub, along_spoke, along_unit = family.weights
            rest = rest + along_spoke[..., None] * spoke + along_unit[..., None] * unit
            factors += [unit.mT, spoke.mT, rest.mT, hub]
        return packed_third(cov[..., None] * self.remainder[:, None, None], *factors)


def _metric(weight: Tensor, variance: Tensor) -> Tensor:
    """How far each unit reaches into the next layer. The division keeps squared lengths within the range of floats."""
    reach = weight.square().sum(0)
    reach = reach / divisor(reach.detach().mean()) + _LEAST_REACH
    return reach.sqrt() * divisor(variance.detach().abs().mean(1, keepdim=True)).rsqrt()
