"""The factor of a covariance."""

import numpy as np
import torch
from torch import Tensor


def covariance_factor(cov: Tensor) -> Tensor:
    """F of the shape (rank, width) with cov = F^T F to rounding, in float64: Cholesky's, with pivots."""
    from scipy.linalg.lapack import dpstrf  # slow to import, and most programs never come here

    matrix = cov.detach().cpu().double().numpy()
    # On the correlations, small inputs keep their digits beside large ones.
    std = np.sqrt(matrix.diagonal().clip(0))
    scale = np.divide(1, std, out=np.zeros_like(std), where=std > 0)
    upper, pivots, rank, _ = dpstrf(matrix * scale * scale[:, None], tol=len(std) * torch.finfo(cov.dtype).eps)
    return torch.from_numpy(np.triu(upper[:rank])[:, np.argsort(pivots)] * std)
