"""The summed edge."""

import torch
from torch import Tensor


def series(rho: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """sum_j left[j, r] right[j, s] rho[r, s]^(j + 1), by Horner's rule."""
    total = torch.zeros_like(rho)
    for left_j, right_j in zip(left.unbind(1)[::-1], right.unbind(1)[::-1], strict=True):
        total = rho * torch.addcmul(total, left_j[:, :, None], right_j[:, None, :])
    return total
