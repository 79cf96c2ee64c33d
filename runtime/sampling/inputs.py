"""The Gaussian groups of an input, as a map from standard normal numbers to rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.statistics.cumulants import Cumulants, Subspace
from cumulantnet.runtime.statistics.noise import noisy


@dataclass(frozen=True, eq=False)
class Inputs:
    """Copies, with one axis of groups. In a `frame`, mean and spread are those of the subspace's coordinates."""

    mean: Tensor
    spread: Tensor  # standard deviations (groups, width), or covariances (groups, width, width)
    frame: _Frame | None = None

    @staticmethod
    def of(given: Cumulants, like: Tensor) -> Inputs:
        if given.order > 2:
            raise CumulantNetError(
                f"cumulants cut off at order {given.order} define no distribution to check against: "
                "pass their mean and covariance, or use propagate"
            )

        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().to(like.device, torch.promote_types(like.dtype, torch.float32), copy=True)

        subspace = given.subspace if given.order == 2 else None
        held = subspace.cumulants if subspace else given
        mean = copy(held.mean).reshape(-1, held.width)
        if given.noise_std is not None or given.order == 1:
            return Inputs(
                mean, (mean.new_zeros(1) if given.noise_std is None else copy(given.noise_std)).expand_as(mean)
            )
        frame = _Frame(*map(copy, (subspace.centre, subspace.basis, subspace.residual))) if subspace else None
        return Inputs(mean, copy(held.cov).reshape(*mean.shape, -1), frame)

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, groups: Tensor | slice) -> Inputs:
        part = replace(self, mean=self.mean[groups], spread=self.spread[groups])
        if "_root" in vars(self):
            vars(part)["_root"] = self._root[groups]
        return part

    @property
    def dimensions(self) -> int:
        """How many normal numbers make one row."""
        return self.mean.shape[1] + (len(self.frame.centre) if self.frame else 0)

    @property
    def centres(self) -> Tensor:
        return self.frame.centre + self.mean @ self.frame.basis.T if self.frame else self.mean

    @property
    def is_point(self) -> Tensor:
        return ~self.spread.flatten(1).any(1) & (self.frame is None or not self.frame.residual.any())

    @property
    def std(self) -> Tensor:
        """Of each input, (groups, width)."""
        if frame := self.frame:
            return ((frame.basis @ self._root).square().sum(2) + frame.residual.diagonal()).clamp(min=0).sqrt()
        return self.spread if self.spread.ndim == 2 else self.spread.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()

    @cached_property
    def _root(self) -> Tensor:
        return covariance_root(self.spread)

    def rows(self, normals: Tensor) -> Tensor:
        """(groups, count, dimensions) to (groups, count, width)."""
        normals, rank = normals.to(self.mean), self.mean.shape[1]
        if self.spread.ndim == 2:
            return torch.addcmul(self.mean[:, None], self.spread[:, None], normals)
        rows = torch.baddbmm(self.mean[:, None], normals[..., :rank], self._root.mT)
        if frame := self.frame:
            return frame.centre + rows @ frame.basis.T + normals[..., rank:] @ frame.root.T
        return rows

    def variances(self, weight: Tensor) -> Tensor:
        """Of each unit of weight x."""
        if self.spread.ndim == 2:
            return self.spread.square() @ weight.square().T
        if frame := self.frame:
            return (weight @ frame.basis @ self._root).square().sum(2) + (weight @ frame.root).square().sum(1)
        return (weight @ self._root).square().sum(2)

    def cumulants(self) -> Cumulants:
        if self.spread.ndim == 2:
            return noisy(self.mean, self.spread[:1] if (self.spread == self.spread[0]).all() else self.spread)
        held, frame = Cumulants.from_packed([self.mean, self.spread]), self.frame
        return Subspace(frame.centre, frame.basis, held, frame.residual).lifted() if frame else held


@dataclass(frozen=True, eq=False)
class _Frame:
    centre: Tensor
    basis: Tensor
    residual: Tensor

    @cached_property
    def root(self) -> Tensor:
        return covariance_root(self.residual[None])[0]


def covariance_root(cov: Tensor) -> Tensor:
    """R with cov = R R^T. A singular matrix goes by its correlations, so that small inputs keep their digits."""
    root: Tensor
    root, failed = torch.linalg.cholesky_ex(cov)
    if (singular := failed != 0).any():
        std = cov[singular].diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()[..., None]
        strengths, directions = torch.linalg.eigh((cov[singular] / std / std.mT).nan_to_num(0, 0, 0))
        strengths = strengths.where(strengths > 8 * torch.finfo(cov.dtype).eps * strengths[:, -1:], 0)
        root[singular] = (std * directions * strengths.sqrt()[:, None]).flip(2)  # the first points are the most even
    return root
