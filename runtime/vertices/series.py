"""The series in the correlation that sums parallel covariance lines: its argument and its length."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.jit import compiled

Array = NDArray[np.float64]

TOLERANCE = 5e-5  # on the bound of the covariance's relative error, in Frobenius norm
FEWEST_TERMS = 2  # second derivatives by a zero covariance need the second term
_LARGEST_CORRELATION = 1.001
_NEGLIGIBLE = 1e-12  # an error this small beside the input's covariance is rounding


def spreads(cov: Tensor, floor: float, on_host: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each unit's standard deviation, that value kept above `floor`, and its stretch; all (groups * units,).

    Rounding or truncation can leave a correlation above 1, where the series diverges. The narrower unit of
    such a pair gets a stretch that brings it back to 1. None means that no unit needs one.
    """
    if on_host:
        std, scale, stretch, needed = _spreads(cov.numpy(), floor)
        return torch.from_numpy(std), torch.from_numpy(scale), torch.from_numpy(stretch) if needed else None
    deviation = cov.diagonal(dim1=1, dim2=2).double().clamp(min=0).sqrt()
    floored = deviation.clamp(min=floor)
    own, other = floored[:, :, None], floored[:, None, :]
    rho = (other >= own) * cov.abs() / own / other
    rho.diagonal(dim1=1, dim2=2).sqrt_()  # a negative variance is stretched on both sides
    excess = rho.amax(2)
    return deviation.flatten(), floored.flatten(), excess.where(excess > _LARGEST_CORRELATION, 1).flatten()


@compiled
def _spreads(cov: Array, floor: float) -> tuple[Array, Array, Array, bool]:
    groups, width, _ = cov.shape
    std, scale, stretch = np.empty(groups * width), np.empty(groups * width), np.ones(groups * width)
    needed = False
    for g in range(groups):
        own = scale[g * width : (g + 1) * width]
        for r in range(width):
            variance = float(cov[g, r, r])
            std[g * width + r] = 0.0 if variance < 0 else math.sqrt(variance)
            own[r] = max(std[g * width + r], floor)
        for r in range(width):
            row, limit, beyond = cov[g, r], _LARGEST_CORRELATION * own[r], 0
            for s in range(width):  # a count vectorises, a maximum does not
                beyond += abs(row[s]) > limit * own[s]
            for s in range(width if beyond else 0):
                if own[s] >= own[r] and abs(row[s]) > limit * own[s]:
                    rho = abs(row[s]) / (own[r] * own[s])
                    stretch[g * width + r] = max(stretch[g * width + r], math.sqrt(rho) if s == r else rho)
                    needed = True
    return std, scale, stretch, needed


@compiled
def series_length(cov: Array, inverse_std: Array, hermite: Array, variance: Array, most: int) -> int:
    """The number of terms that meets the tolerance in every group, or 0 if `most` terms do not.

    `hermite` is (terms, groups * units), and `variance` is that of the activation. By Parseval, n terms leave
    R = variance - sum of hermite^2, and miss at most |rho|^(n + 1) sqrt(R_r R_s) of an off-diagonal entry.
    """
    groups, width, _ = cov.shape
    remainder, root, power = np.empty(width), np.empty(width), np.empty(width)
    terms = FEWEST_TERMS
    for g in range(groups):
        units = slice(g * width, (g + 1) * width)
        inverse, linear, diagonal = inverse_std[units], hermite[0, units], variance[units]
        for r in range(width):
            remainder[r] = diagonal[r] - linear[r] ** 2
            root[r] = math.sqrt(max(remainder[r], 0.0))

        # The same bound after one term gives a squared norm that the covariance has at least.
        norm, noise = 0.0, 0.0
        for r in range(width):
            row, pairs = cov[g, r], 0.0
            for s in range(r):
                rho = abs(row[s]) * inverse[r] * inverse[s]
                least = max(rho * (abs(linear[r] * linear[s]) - rho * root[r] * root[s]), 0.0)
                pairs += least * least
            norm += diagonal[r] ** 2 + 2 * pairs
            noise += (_NEGLIGIBLE * row[r]) ** 2
        budget = (TOLERANCE**2 * norm + noise) / 2

        summed = 1
        while True:
            for j in range(summed, terms):
                coefficients = hermite[j, units]
                for r in range(width):
                    remainder[r] = max(remainder[r] - coefficients[r] ** 2, 0.0)
            summed = terms
            if not _exceeds(cov[g], inverse, remainder, terms + 1, budget, power, root):
                break
            if terms == most:
                return 0
            terms = min(most, terms + 1 + terms // 6)
    return terms


@compiled
def _exceeds(
    cov: Array, inverse: Array, remainder: Array, exponent: int, budget: float, power: Array, square: Array
) -> bool:
    """Whether the sum of rho^(2 exponent) R_r R_s over pairs passes the budget. The last two are scratch."""
    error = 0.0
    for r in range(len(inverse) - 1, 0, -1):
        row, own = cov[r], inverse[r]
        for s in range(r):
            rho = row[s] * own * inverse[s]
            square[s], power[s] = rho * rho, remainder[s]
        bits = exponent
        while bits:
            odd = bits & 1
            for s in range(r):
                factor = square[s] if square[s] > 1e-30 else 0.0  # subnormal numbers are slow
                power[s] *= factor if odd else 1.0
                square[s] = factor * factor
            bits >>= 1
        total = 0.0
        for s in range(r):
            total += power[s]
        error += remainder[r] * total
        if error > budget:
            return True
    return False
