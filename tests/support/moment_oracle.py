"""An oracle that knows no diagrams: the cumulants of a polynomial of z from those of z, through raw moments."""

import functools
import itertools
import math

import numpy as np
from numpy.polynomial import polynomial
from sympy.utilities.iterables import multiset_partitions


def random_cumulants(seed, width, order):
    """Symmetric arrays with no zero in them. They need not belong to a distribution."""
    random, cumulants = np.random.default_rng(seed), []
    for n in range(1, order + 1):
        draw = random.standard_normal((width,) * n)
        cumulants.append(sum(map(draw.transpose, itertools.permutations(range(n)))) / math.factorial(n) / 2)
    np.fill_diagonal(cumulants[1], random.uniform(1, 1.5, width))
    return cumulants


def polynomial_cumulants(coefficients, cumulants, order):
    """Orders 1 to `order` of sum_k coefficients[k] z^k. All cumulants are dense, with one leading axis of groups."""
    groups, width = cumulants[0].shape

    @functools.cache
    def of_z(powers):
        """E[prod z_i^powers[i]]: one factor shares a cumulant with each choice of the others."""
        if not any(powers):
            return np.ones(groups)
        first = next(i for i, power in enumerate(powers) if power)
        others, total = [power - (i == first) for i, power in enumerate(powers)], 0
        for taken in itertools.product(*(range(min(power + 1, len(cumulants))) for power in others)):
            if sum(taken) < len(cumulants):
                cumulant = cumulants[sum(taken)][:, first, *(i for i, n in enumerate(taken) for _ in range(n))]
                rest = of_z(tuple(power - n for power, n in zip(others, taken, strict=True)))
                total = total + math.prod(map(math.comb, others, taken)) * cumulant * rest
        return total

    @functools.cache
    def of_y(units):
        series = [polynomial.polypow(coefficients, units.count(i)) for i in range(width)]
        terms = itertools.product(*map(enumerate, series))
        return sum(math.prod(c for _, c in term) * of_z(tuple(k for k, _ in term)) for term in terms)

    @functools.cache
    def cumulant(units):
        return sum(
            (-1) ** (len(blocks) - 1)
            * math.factorial(len(blocks) - 1)
            * math.prod(of_y(tuple(units[i] for i in block)) for block in blocks)
            for blocks in multiset_partitions(len(units))
        )

    entries = (itertools.product(range(width), repeat=n) for n in range(1, order + 1))
    flat = (np.stack([cumulant(tuple(sorted(units))) for units in listed], -1) for listed in entries)
    return [values.reshape(groups, *[width] * n) for n, values in enumerate(flat, 1)]
