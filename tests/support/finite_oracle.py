"""An oracle that knows no diagrams: a distribution on a few points, pushed through the network."""

import math

import torch
from sympy.utilities.iterables import multiset_partitions

LETTERS = "abcdefgh"


def cumulants_of(points, probabilities, order):
    """The dense cumulants of orders 1 to `order`, from central moments. `points` is (..., count, width)."""
    mean = (probabilities[..., None] * points).sum(-2)
    centred = points - mean[..., None, :]
    moments = {}
    for n in range(2, order + 1):
        inputs = ",".join(f"...p{letter}" for letter in LETTERS[:n])
        moments[n] = torch.einsum(f"...p,{inputs}->...{LETTERS[:n]}", probabilities, *[centred] * n)
    cumulants = [mean]
    for n in range(2, order + 1):
        total = 0
        for blocks in multiset_partitions(list(LETTERS[:n])):
            if min(map(len, blocks)) > 1:
                inputs = ",".join("..." + "".join(block) for block in blocks)
                term = torch.einsum(f"{inputs}->...{LETTERS[:n]}", *(moments[len(block)] for block in blocks))
                total = total + (-1) ** (len(blocks) - 1) * math.factorial(len(blocks) - 1) * term
        cumulants.append(total)
    return cumulants


def random_distribution(seed, width, batch=(), count=5):
    generator = torch.Generator().manual_seed(seed)
    points = 0.7 * torch.randn(*batch, count, width, generator=generator, dtype=torch.float64)
    return points, torch.randn(*batch, count, generator=generator, dtype=torch.float64).softmax(-1)


def probe(tensors, seed=0):
    """One number that depends on every entry, so that its gradient tests a whole Jacobian."""
    generator = torch.Generator().manual_seed(seed)
    return sum((t * torch.randn(t.shape, generator=generator, dtype=t.dtype)).sum() for t in tensors)


def assert_close(found, expected, tolerance=1e-10):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance)
