"""The remainder of compressed factors: a vector e, which stands for e x covariance in the three places of e.

Dropped terms are small, but their traces, the sums over r of G[r, r, s], add up, and the next activation reads the
trace above all. The remainder makes up for it.
"""

from functools import cache

import torch
from torch import Tensor

from cumulantnet.runtime.backends.backends import Multiply
from cumulantnet.runtime.propagation.storage.cp_factors import TERMS, FactorFamily, Full, Leg, Short, divisor

_STEPS = 12  # each at least halves the error of the vector


def trace(family: FactorFamily[Leg], basis: Tensor, multiply: Multiply) -> Tensor:
    """Of shape (groups, 1, width). The rows of `basis` are orthonormal."""
    legs, ranks = family.legs, [leg.rank if isinstance(leg, Short) else None for leg in family.legs]

    @cache
    def coordinates(place: int) -> Tensor:
        return legs[place].coordinates(basis[:, : max(filter(None, ranks))], multiply)

    @cache
    def overlap(a: int, b: int) -> Tensor:
        if a == b:
            return legs[a].squares
        if rank := min(filter(None, (ranks[a], ranks[b])), default=0):
            return (coordinates(a)[..., :rank] * coordinates(b)[..., :rank]).sum(2)
        one, other = legs[a], legs[b]
        assert not isinstance(one, Short) and isinstance(other, Full)
        return one.along(other.values)

    shares = [torch.zeros_like(family.weights[0])] * len(legs)
    for weight, (arm, middle) in zip([*family.weights, torch.ones_like(shares[0])], TERMS, strict=True):
        shares[middle] = shares[middle].addcmul(weight, overlap(arm, arm))
        shares[arm] = shares[arm].addcmul(weight, overlap(*sorted((arm, middle))), value=2)
    first, *others = (leg.summed(share, basis) for leg, share in zip(legs, shares, strict=True))
    return sum(others, first)


def remainder_for(missing: Tensor, cov: Tensor, metric: Tensor) -> Tensor:
    """The vectors with these traces (groups, count, width), which are of values that are scaled by `metric`."""
    squares = metric.square()[..., None]
    total = divisor((squares * cov.diagonal(dim1=1, dim2=2).abs()[..., None]).sum(1, keepdim=True))
    # The trace of e x cov is (total + 2 cov) e, and the eigenvalues of that lie between 1 and 3 totals.
    step = cov * (-squares / total)
    step.diagonal(dim1=1, dim2=2).add_(0.5)
    first: Tensor = missing / (2 * total * metric[:, None])
    vector = first
    for _ in range(_STEPS - 1):
        vector = torch.baddbmm(first, vector, step)
    return vector


def repeated_slice(remainder: Tensor, cov: Tensor) -> Tensor:
    """Its part of G[r, r, s]."""
    return (cov.diagonal(dim1=1, dim2=2)[..., None] * remainder[:, None]).addcmul(remainder[..., None], cov, value=2)
