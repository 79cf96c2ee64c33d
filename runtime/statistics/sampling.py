"""Draws from Gaussian groups."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import require_semidefinite, whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.statistics import Statistics

Floats = NDArray[np.float64]


def sample(stats: Statistics, count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Draw (count, width) samples of Gaussian groups, and the (count,) index of each sample's group.

    `stats.targets[index]` are their targets and `stats.labels[index]` their labels. For regression,
    the second result is the (count, outputs) targets that were drawn with the samples.
    """
    if not isinstance(stats, Statistics):
        raise CumulantNetError(f"sample takes Statistics, not {type(stats).__name__}")
    if stats.cumulants.order > 2:
        raise CumulantNetError(
            f"cumulants cut off at order {stats.cumulants.order} define no distribution to draw from: "
            "sample stats.truncated(2), the Gaussian groups with the same means and covariances"
        )
    count, generator = whole_number(count, "count", 0), np.random.default_rng(whole_number(seed, "seed", 0))
    width, subspace = stats.whole.width, stats.whole.subspace
    require_memory(count * (3 * 8 * width + 16), f"drawing {count} samples of {width} inputs", "Draw fewer at a time.")
    weights = _floats(stats.weights)
    groups = generator.choice(len(weights), count, p=weights / weights.sum())
    drawn = subspace.cumulants if subspace else stats.whole
    samples = _floats(drawn.mean)[groups]
    if drawn.noise_std is not None:
        std = _floats(drawn.noise_std)
        samples += generator.standard_normal(samples.shape) * (std[groups] if len(std) > 1 else std)
    elif drawn.order == 2:
        for group, cov in enumerate(drawn.cov):
            rows = np.flatnonzero(groups == group)
            samples[rows] += _gaussian_noise(cov, len(rows), generator)
    if subspace:
        samples = samples @ _floats(subspace.basis).T + _floats(subspace.centre)
        if drawn.order == 2:
            samples += _gaussian_noise(subspace.residual, count, generator)
    mean = stats.cumulants.mean
    result, inputs = torch.from_numpy(samples).to(mean), stats.cumulants.width
    if stats.joint:
        return result[:, :inputs], result[:, inputs:]
    return result, torch.from_numpy(groups).to(mean.device)


def _gaussian_noise(cov: Tensor, count: int, generator: np.random.Generator) -> Floats:
    """Zero-mean draws. A singular covariance gives draws that stay in its range."""
    require_semidefinite(cov)
    matrix, rounding = _floats(cov), torch.finfo(cov.dtype).eps
    variances = matrix.diagonal().clip(0)
    # Factorise the correlations, so that small inputs keep their digits beside large ones. Only if a variance is
    # mere rounding error, which shows in impossible correlations, are the smallest ones given a larger scale.
    for least in (0, rounding * variances.max()):
        scale = np.sqrt(np.maximum(variances, least) + (variances == 0))
        strengths, directions = np.linalg.eigh(matrix / scale / scale[:, None])
        if strengths[0] >= -(rounding**0.5) * strengths[-1]:
            break
    strengths[strengths < 8 * rounding * strengths[-1]] = 0
    # The symmetric root is unique, so a seed gives the same draws with any linear algebra library.
    root = (directions * np.sqrt(strengths.clip(0))) @ directions.T
    noise: Floats = generator.standard_normal((count, len(matrix))) @ (root * scale * (variances > 0))
    return noise


def _floats(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().double().numpy()
