"""Brings groups with different columns and subspaces into the same coordinates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.cumulants import Cumulants, Subspace
from cumulantnet.runtime.statistics.estimation.estimation import principal_directions
from cumulantnet.runtime.statistics.moments import series_bytes
from cumulantnet.runtime.statistics.packing import pack, unpack

_SMALL_BYTES = 2**20  # below this, a rank saves nothing that is worth its loss


def in_one_frame(parts: Sequence[Cumulants], weights: Tensor, rank: int | None, targets: int) -> Cumulants:
    """All the groups side by side: exactly, or in the principal directions of all their rows.

    Each part knows the mean and covariance of its rows exactly, whatever its rank. So the centre, the basis and
    the residual are those that an estimate from the pooled rows would have.
    """
    width, order = parts[0].width, parts[0].order
    if rank is not None and rank > width - targets:
        raise CumulantNetError(f"rank {rank} is more than the {width - targets} inputs")
    subspaces = [part.subspace for part in parts if part.subspace]
    is_small = order == 1 or len(weights) * series_bytes(width, order) <= _SMALL_BYTES
    if rank is None and len(subspaces) == len(parts) and not is_small:
        rank = max(subspace.rank for subspace in subspaces) - targets
    kept = width if rank is None else rank + targets
    widest = max(kept, *(part.subspace.rank if part.subspace else width * (rank is not None) for part in parts))
    require_memory(
        4 * len(weights) * series_bytes(kept, order) + 32 * widest**order * bool(subspaces or rank),
        f"merging {len(weights)} groups to order {order} in {kept} directions",
        "Give a lower rank.",
    )
    if rank is None:
        identity, origin = torch.eye(width, dtype=torch.float64), torch.zeros(width, dtype=torch.float64)
        return _side_by_side([_mapped(part, identity, origin) if part.subspace else part for part in parts])

    mean, cov = _pooled(parts, weights)
    unit = torch.ones_like(mean)
    if not all(_is_orthonormal(subspace.basis) for subspace in subspaces):  # they were found in standardised columns
        std = cov.diagonal().clamp(min=0).sqrt()
        unit = torch.where(std > 1e-13 * mean.abs(), std, mean.abs().clamp(min=1))
    units = torch.outer(unit, unit)
    basis, residual = map(torch.from_numpy, principal_directions((cov / units).numpy(), rank, targets))
    held = _side_by_side([_mapped(part, basis.T / unit, mean) for part in parts])
    return Subspace(mean, basis * unit[:, None], held, residual * units).lifted()


def _side_by_side(parts: Sequence[Cumulants]) -> Cumulants:
    orders = range(1, parts[0].order + 1)
    return Cumulants.from_packed([torch.cat([part.packed(order) for part in parts]) for order in orders])


def _pooled(parts: Sequence[Cumulants], weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of all the rows."""
    means = torch.cat([part.mean for part in parts])
    mean = means[0] + weights @ (means - means[0])
    cov = (means - mean).T * weights @ (means - mean)
    for part, shares in zip(parts, weights.split([len(part.mean) for part in parts]), strict=True):
        if part.order > 1 and (reduced := part.subspace):
            cov += reduced.basis @ torch.tensordot(shares, reduced.cumulants.cov, 1) @ reduced.basis.T
            cov += shares.sum() * reduced.residual
        elif part.order > 1:
            cov += torch.tensordot(shares, part.cov, 1)
    return mean, cov


def _is_orthonormal(basis: Tensor) -> bool:
    return torch.allclose(basis.T @ basis, torch.eye(basis.shape[1], dtype=basis.dtype), atol=1e-5)


def _mapped(groups: Cumulants, matrix: Tensor, origin: Tensor) -> Cumulants:
    """Those of matrix (x - origin)."""
    forms = [(groups.mean - origin) @ matrix.T]
    noise: Tensor | float = 0.0
    if reduced := groups.subspace:
        groups, matrix, noise = reduced.cumulants, matrix @ reduced.basis, matrix @ reduced.residual @ matrix.T
    if groups.order > 1:
        cov = matrix @ groups.cov @ matrix.T + noise
        forms.append((cov + cov.mT) / 2)
    for order in range(3, groups.order + 1):
        mapped = []
        for packed in groups.packed(order):  # one at a time, since a dense cumulant is large
            dense = unpack(packed, groups.width, order)
            for _ in range(order):
                dense = dense.movedim(0, -1) @ matrix.T
            mapped.append(pack(dense, order))
        forms.append(torch.stack(mapped))
    return Cumulants.from_packed(forms)
