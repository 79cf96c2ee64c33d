"""E[prod_k sign(z_k)] for Gaussian z: the sum of the orthant probabilities, each with its sign."""

import math

import numpy as np
from scipy.special import erf, ndtr, ndtri, owens_t

from cumulantnet.machines._sobol import REPLICAS, Floats, uniform_points

_TINY = 1e-100  # stands in for zero where the limit exists but the formula divides
_NEGLIGIBLE = 1e-13  # eigenvalues of a correlation matrix below this are rounding
_CANDIDATE_LINES = 256


def sign_product(mean: Floats, cov: Floats, points: int, seed: int) -> Floats:
    """(replicas,) estimates, all equal where a closed form exists. `cov` may be singular; sign(0) is +1."""
    std = np.sqrt(np.maximum(np.diagonal(cov), 0))
    varies = std > 0
    fixed = np.prod(np.where(mean[~varies] < 0, -1.0, 1.0))
    std = std[varies]
    offset = mean[varies] / std
    correlation = np.clip(cov[np.ix_(varies, varies)] / np.outer(std, std), -1, 1)
    if len(offset) > 2:
        return np.asarray(fixed * _along_lines(offset, correlation, points, seed))
    value = _pair(offset[0], offset[1], correlation[0, 1]) if len(offset) == 2 else np.prod(erf(offset / math.sqrt(2)))
    return np.full(REPLICAS, fixed * value)


def _pair(h: float, k: float, rho: float) -> float:
    """Owen's form of the bivariate normal distribution function, summed over the four quadrants."""
    h, k = (offset if abs(offset) > _TINY else _TINY for offset in (h, k))
    root = max(math.sqrt((1 - rho) * (1 + rho)), _TINY)
    owen = owens_t(h, (k - rho * h) / (h * root)) + owens_t(k, (h - rho * k) / (k * root))
    return math.copysign(1, h * k) - 4 * float(owen)


def _along_lines(offset: Floats, correlation: Floats, points: int, seed: int) -> Floats:
    """Integrate exactly along one direction, and over the others by quasi-random points.

    A line meets at most n + 1 of the 2^n orthants, and the product changes sign at each crossing. No matrix
    is inverted, so any rank will do.
    """
    variances, axes = np.linalg.eigh(correlation)
    kept = variances > _NEGLIGIBLE
    factor = (axes[:, kept] * np.sqrt(variances[kept]))[:, ::-1]
    line = _crossing_line(factor)
    slopes = factor @ line
    across = factor @ np.linalg.qr(line[:, None], mode="complete").Q[:, 1:]
    draws = uniform_points(across.shape[1], points, seed) if across.size else np.empty((REPLICAS, 1, 0))
    jumps = -2 * (-1.0) ** np.arange(len(offset))[::-1]
    estimates = []
    for replica in draws:
        crossings = np.sort(-(offset + ndtri(replica) @ across.T) / slopes, axis=1)
        estimates.append(1 + ndtr(crossings).mean(axis=0) @ jumps)
    return np.asarray(np.prod(np.sign(slopes)) * np.array(estimates))


def _crossing_line(factor: Floats) -> Floats:
    """A unit vector that crosses every unit's zero plane steeply, which keeps the integrand smooth."""
    candidates = np.random.default_rng(0).standard_normal((_CANDIDATE_LINES, len(factor))) @ factor
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    return np.asarray(candidates[np.abs(candidates @ factor.T).min(axis=1).argmax()])
