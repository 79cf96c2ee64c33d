"""Principal directions: found from a covariance, and made common to groups that have different ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.cumulants import Cumulants, Subspace
from cumulantnet.runtime.statistics.disclosure import Floats
from cumulantnet.runtime.statistics.estimation.units import standard_units
from cumulantnet.runtime.statistics.moments import series_bytes
from cumulantnet.runtime.statistics.packing import pack, unpack

_SMALL_BYTES = 2**20  # below this, a rank saves nothing that is worth its loss
_LEAST_LANCZOS_WIDTH = 800  # from here on, a few eigenvectors come much sooner than all


class Frame(NamedTuple):
    """x = centre + basis s + eps, where s = (x - centre) @ projection and eps has the covariance `residual`."""

    centre: Floats
    basis: Floats
    projection: Floats
    residual: Floats

    def lifted(self, held: Cumulants) -> Cumulants:
        centre, basis, residual = map(torch.from_numpy, (self.centre, self.basis, self.residual))
        return Subspace(centre, basis, held, residual).lifted()


def principal_frame(mean: Floats, cov: Floats, rank: int, unit: Floats) -> Frame:
    """The strongest directions of the inputs over their `unit`. Any further columns are targets, and pass unchanged."""
    inputs, targets = len(unit), len(mean) - len(unit)
    varying = np.flatnonzero(cov.diagonal()[:inputs] > 0)  # constant columns stay exactly so
    columns = varying if len(varying) >= rank else np.arange(inputs)
    block, scale = np.ix_(columns, columns), unit[columns, None]
    directions, rest = _strongest(cov[block] / scale / scale.T, rank)
    # An eigenvector's sign is up to the linear algebra library: make its largest entry positive.
    directions = directions * np.sign(directions[np.abs(directions).argmax(0), np.arange(rank)])
    basis, projection = np.zeros((2, len(mean), rank + targets))
    basis[columns, :rank], projection[columns, :rank] = directions * scale, directions / scale
    basis[inputs:, rank:] = projection[inputs:, rank:] = np.eye(targets)
    residual = np.zeros_like(cov)
    residual[block] = rest * (scale * scale.T)
    return Frame(mean, basis, projection, residual)


def _strongest(cov: Floats, rank: int) -> tuple[Floats, Floats]:
    """The leading eigenvectors, and the semidefinite matrix that is left without them."""
    if len(cov) < max(_LEAST_LANCZOS_WIDTH, 20 * rank) or not cov.any():
        variances, directions = np.linalg.eigh(cov)
        factor = directions[:, :-rank] * np.sqrt(variances[:-rank].clip(0))
        return directions[:, ::-1][:, :rank], factor @ factor.T
    from scipy.sparse.linalg import eigsh

    variances, directions = eigsh(cov, rank, which="LA", v0=np.random.default_rng(0).normal(size=len(cov)))
    factor = directions * np.sqrt(variances.clip(0))
    rest = cov - factor @ factor.T
    # Where nearly nothing is left, the subtraction's rounding must not turn it negative.
    emptied = np.flatnonzero(rest.diagonal() < 1e-6 * variances[-1])
    rest[emptied, emptied] += 8 * np.finfo(float).eps * cov.trace()
    return directions[:, ::-1], rest


def in_one_frame(
    parts: Sequence[Cumulants], weights: Tensor, rank: int | None, targets: int, shares_scale: bool
) -> Cumulants:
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

    mean, cov = (moment.numpy() for moment in _pooled(parts, weights))
    unit = np.ones(width) if shares_scale else standard_units(mean, np.sqrt(cov.diagonal().clip(0)))
    frame = principal_frame(mean, cov, rank, unit[: width - targets])
    matrix, origin = torch.from_numpy(frame.projection.T), torch.from_numpy(mean)
    return frame.lifted(_side_by_side([_mapped(part, matrix, origin) for part in parts]))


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
