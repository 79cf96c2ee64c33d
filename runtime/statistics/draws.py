"""An endless supply of fresh batches from Gaussian groups, for training. No covariance is lifted from its subspace."""

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.cumulants import Cumulants

# Each group costs one matrix product a block, so a block holds many batches.
_BLOCK_ENTRIES, _BLOCK_ROWS, _ROWS_A_GROUP = 2**22, 2**14, 2**9


def covariance_factor(cov: Tensor) -> Tensor:
    """F of the shape (rank, width) with cov = F^T F to rounding, in float64: Cholesky's, with pivots."""
    from scipy.linalg.lapack import dpstrf  # slow to import, and most programs never come here

    matrix = cov.detach().cpu().double().numpy()
    # On the correlations, small inputs keep their digits beside large ones.
    std = np.sqrt(matrix.diagonal().clip(0))
    scale = np.divide(1, std, out=np.zeros_like(std), where=std > 0)
    upper, pivots, rank, _ = dpstrf(matrix * scale * scale[:, None], tol=len(std) * torch.finfo(cov.dtype).eps)
    return torch.from_numpy(np.triu(upper[:rank])[:, np.argsort(pivots)] * std)


class Draws:
    """Rows from the mixture of the groups' means and covariances, in the type and on the device of `like`.

    `spread` multiplies each row's deviation from the mean of its group.
    """

    def __init__(self, cumulants: Cumulants, weights: Tensor, like: Tensor, seed: int, spread: float = 1.0) -> None:
        subspace = cumulants._reduced
        held = subspace.cumulants if subspace else cumulants
        self._weights = weights.detach().cpu().double().numpy()
        self._weights = self._weights / self._weights.sum()
        self._random = np.random.default_rng(seed)
        self._normal = torch.Generator().manual_seed(int(self._random.integers(2**63)))
        self._means = held.mean.detach().to(like)
        self._factors: list[Tensor] = []
        self._deviations = None  # of independent inputs
        if held._noise is not None and held.order > 1:
            self._deviations = (spread * held._noise.detach()).to(like).expand_as(self._means)
        elif held.order > 1:
            require_memory(self._means.nbytes * held.width, f"drawing from {len(weights)} groups", "Use a lower rank.")
            self._factors = [(spread * covariance_factor(cov)).to(like) for cov in held.cov]
        self._frame, self._residual = None, None
        if subspace:
            self._frame = subspace.centre.detach().to(like), subspace.basis.detach().T.to(like)
            self._residual = (spread * covariance_factor(subspace.residual)).to(like) if held.order > 1 else None
        self._block = min(_BLOCK_ROWS, _BLOCK_ENTRIES // held.width, _ROWS_A_GROUP * len(weights))
        self._rows, self._groups = self._means[:0], torch.empty(0, dtype=torch.long, device=like.device)

    def take(self, count: int) -> tuple[Tensor, Tensor]:
        """(count, width) new rows, and the (count,) group of each."""
        if len(self._rows) < count:
            self._refill(max(count, self._block))
        rows, groups = self._rows[:count], self._groups[:count]
        self._rows, self._groups = self._rows[count:], self._groups[count:]
        if self._frame:
            rows = torch.addmm(self._frame[0], rows, self._frame[1])
        if self._residual is not None:
            rows.addmm_(self._noise(count, len(self._residual)), self._residual)
        return rows, groups

    def _refill(self, count: int) -> None:
        sizes = self._random.multinomial(count, self._weights)
        groups = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)).to(self._means.device)
        rows = self._means[groups]
        if self._deviations is not None:
            rows.addcmul_(self._noise(count, rows.shape[1]), self._deviations[groups])
        for part, factor in zip(rows.split(sizes.tolist()), self._factors, strict=False):
            if len(part):
                part.addmm_(self._noise(len(part), len(factor)), factor)
        order = torch.from_numpy(self._random.permutation(count)).to(groups)
        self._rows, self._groups = rows[order], groups[order]

    def _noise(self, count: int, width: int) -> Tensor:
        """Drawn on the CPU in float32, which is fastest, so that a seed gives the same rows in every type."""
        return torch.randn(count, width, generator=self._normal, dtype=torch.float32, device="cpu").to(self._means)
