"""All families of a layer with the basis that they share: through an activation and a linear map, and their slices.

A chain of layers stretches few directions and shrinks the others. The basis is sent through the same chain and made
orthonormal at each layer, which sorts its rows by how much they were stretched. So old legs need only the first rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cumulantnet.runtime.base.modes import is_functorch_active
from cumulantnet.runtime.kernels.backends import Backend
from cumulantnet.runtime.kernels.kernels import linear_kernel
from cumulantnet.runtime.kernels.matrix_products import Multiply, multiplier
from cumulantnet.runtime.propagation.compression.families import Family, Held, compressed, merged, newborn
from cumulantnet.runtime.propagation.compression.legs import Frame, Full, Leg, Short

BASIS_SHARE = 0.6  # of the width. A leg of higher rank costs about as much as a full one.
_JITTER = 1000  # roundings. Units that are always off make the rows of the basis dependent.
_LEAST_REACH = 1e-4


@dataclass(frozen=True)
class Store:
    """The third cumulant of z."""

    families: Sequence[Held]
    basis: Tensor  # (groups, rank, width)

    @property
    def rank(self) -> int:
        """The rows of the basis that are in use."""
        return max((leg.rank for each in self.families for leg in each.legs if isinstance(leg, Short)), default=0)

    def carried(
        self,
        backend: Backend,
        compression: float,
        weight: Tensor,
        gain: Tensor,
        spoke: Tensor,
        repeated: Tensor,
        hub: Tensor,
        variance: Tensor,
    ) -> "Store":
        """The third cumulant of weight @ phi(z), given what the activation made and the variance of z."""
        multiply, metric = multiplier(backend), _metric(weight, variance)
        basis, triangle = self._orthonormal(gain * metric, multiply)
        families: list[Family[Leg]] = [
            Family([leg.advanced(gain * metric, triangle, multiply) for leg in each.legs], each.weights)
            for each in self.families
        ]
        families.append(newborn(spoke, repeated, hub, gain * variance, metric))
        if not weight.is_meta and not is_functorch_active():
            families = compressed(families, Frame(basis, multiply), compression)
        onward = weight.mT.contiguous() / metric[..., None]
        mapped = [Family([leg.mapped(onward, multiply) for leg in each.legs], each.weights) for each in families]
        return Store(merged(mapped, len(weight)), multiply(basis, onward))

    def _orthonormal(self, gain: Tensor, multiply: Multiply) -> tuple[Tensor, Tensor]:
        """The basis after the activation, and the triangle that turns it back into the old one times `gain`."""
        groups, width = gain.shape
        rank = max(int(BASIS_SHARE * width), self.rank, 1)
        rows = self.basis[:, :rank] * gain[:, None]
        if rows.shape[1] < rank:
            axes = torch.eye(rank, width, dtype=gain.dtype, device=gain.device)[rows.shape[1] :]
            rows = torch.cat([rows, axes.expand(groups, -1, -1)], 1)
        gram, limits = multiply(rows, rows.mT), torch.finfo(gain.dtype)
        squares = gram.diagonal(dim1=1, dim2=2)
        gram = gram + torch.diag_embed(_JITTER * limits.eps * squares + limits.tiny**0.5)
        triangle = torch.linalg.cholesky_ex(gram).L
        return torch.linalg.solve_triangular(triangle, rows, upper=False), triangle

    def _spelt_out(self, multiply: Multiply) -> Iterator[tuple[Held, list[Tensor]]]:
        for family in self.families:
            yield (
                family,
                [
                    leg.values if isinstance(leg, Full) else multiply(leg.values, self.basis[:, : leg.rank])
                    for leg in family.legs
                ],
            )

    def _paired(self, backend: Backend) -> Iterator[tuple[Full | Short, Tensor, Tensor]]:
        """Each leg as it is held, in full, and its partner."""
        for family, legs in self._spelt_out(multiplier(backend)):
            partners = backend.call(linear_kernel().pair_factors, [*legs, family.weights])
            yield from zip(family.legs, legs, partners, strict=True)

    def diagonal(self, backend: Backend) -> Tensor:
        """G[r, r, r]."""
        parts = ((leg * partner).sum(1) for _, leg, partner in self._paired(backend))
        return sum(parts, self.basis.new_zeros(self.basis.shape[::2]))

    def repeated(self, backend: Backend) -> Tensor:
        """G[r, r, s]."""
        multiply, basis = multiplier(backend), self.basis[:, : self.rank]
        in_basis, parts = torch.zeros_like(basis), []
        for leg, _, partner in self._paired(backend):
            if isinstance(leg, Short):
                in_basis[:, : leg.rank] += multiply(leg.values.mT, partner)
            else:
                parts = [multiply(partner.mT, leg.values, *parts)]
        return multiply(in_basis.mT, basis, *parts)

    def factors(self, backend: Backend) -> Iterator[Tensor]:
        """Unit, spoke, rest and hub of each family, as they are held without compression."""
        for family, (unit, spoke, rest) in self._spelt_out(multiplier(backend)):
            hub, along_spoke, along_unit = family.weights
            rest = rest + along_spoke[..., None] * spoke + along_unit[..., None] * unit
            yield from (unit.mT, spoke.mT, rest.mT, hub)


def _metric(weight: Tensor, variance: Tensor) -> Tensor:
    """How far each unit reaches into the next layer. The division keeps squared lengths within the range of floats."""
    tiny = torch.finfo(weight.dtype).tiny ** 0.5
    reach = weight.square().sum(0)
    scale = variance.detach().abs().mean(1, keepdim=True) + tiny
    return (reach + _LEAST_REACH * reach.mean() + tiny).sqrt() * scale.rsqrt()
