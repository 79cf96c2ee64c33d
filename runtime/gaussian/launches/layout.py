"""The loops that bring the averages into the kernels' layout, and the kernels' cotangents back."""

import math

import numpy as np

from cumulantnet._base.jit import compiled
from cumulantnet._support.numba_executor import Array
from cumulantnet.runtime.gaussian.launches.series import PAIRS, TERMS


@compiled
def hand_out(
    state: Array,
    lengths: Array,
    shift: Array,
    values: Array,
    hermite: Array,
    inverse_std: Array,
    stretch: Array,
    out_shift: Array,
    out_values: Array,
    out_hermite: Array,
    out_inverse: Array,
) -> bool:
    """As `Dressing.hand_out`."""
    terms, m = state[TERMS], out_shift.shape[1]
    for g in range(len(lengths)):
        start = g * m
        for r in range(m):
            out_shift[g, r], out_inverse[g, r] = shift[start + r], inverse_std[start + r]
        for p in range(out_values.shape[0]):
            for k in range(out_values.shape[1]):
                for r in range(m):
                    out_values[p, k, g, r] = values[p, k, start + r]
        for p in range(len(hermite)):
            out = out_hermite[p, start * terms : (start + m) * terms]
            for r in range(m):
                out[r] = hermite[p, 0, start + r] * stretch[start + r]
            for j in range(1, lengths[g]):
                row, given = out[j * m :], hermite[p, j, start:]
                for r in range(m):
                    row[r] = given[r]
            for i in range(lengths[g] * m, terms * m):
                out[i] = 0
    return False


@compiled
def pull_back(
    state: Array,
    lengths: Array,
    values: Array,
    hermite: Array,
    scale: Array,
    stretch: Array,
    by_values: Array,
    by_hermite: Array,
    by_mean: Array,
    by_variance: Array,
    step: int,
    clears: int,
) -> bool:
    """Adds what `Dressing.pull_back` gives. It `clears` a captured cotangent, as it knows how much of it was used."""
    terms, m = state[TERMS], by_mean.shape[1]
    one_leg, two_legs = np.empty(m), np.empty(m)
    for g in range(len(lengths)):
        start = g * m
        for r in range(m):
            one_leg[r] = two_legs[r] = 0.0
        for p in range(len(hermite)):
            own = by_hermite[p, start * terms : (start + m) * terms]
            for j in range(lengths[g]):
                first, second = math.sqrt(j + 2), math.sqrt((j + 2) * (j + 3))
                seeds, following, after = own[j * m :], hermite[p, j + 1, start:], hermite[p, j + 2, start:]
                for r in range(m):
                    seed = seeds[r] * (stretch[start + r] if j == 0 else 1.0)
                    one_leg[r] += first * seed * following[r]
                    two_legs[r] += second * seed * after[r]
            for i in range(len(own) * clears):
                own[i] = 0
        for r in range(m):
            slope, curvature = one_leg[r] / scale[start + r], two_legs[r] / scale[start + r] ** 2
            for p in range(by_values.shape[0]):
                for k in range(by_values.shape[1]):
                    slope += by_values[p, k, g, r] * values[p, k + 1, start + r]
                    curvature += by_values[p, k, g, r] * values[p, k + 2, start + r]
            by_mean[g, r] += slope
            by_variance[g, r * step] += curvature / 2
    return False


@compiled
def scatter_corrections(state: Array, pairs: Array, rows: Array, correction: Array) -> bool:
    m = correction.shape[1]
    for i in range(state[PAIRS]):
        g, r, s = pairs[0, i] // m, pairs[0, i] % m, pairs[1, i] % m
        correction[g, r, s] = correction[g, s, r] = rows[0, i]
    return False


@compiled
def pull_back_corrections(
    state: Array, pairs: Array, rows: Array, cotangent: Array, by_mean: Array, by_cov: Array
) -> bool:
    m = cotangent.shape[1]
    for i in range(state[PAIRS]):
        g = pairs[0, i] // m
        for side in range(2):
            r, s = pairs[side, i] - g * m, pairs[1 - side, i] - g * m
            weight = cotangent[g, r, s] + cotangent[g, s, r]
            by_mean[g, r] += weight * rows[1 + side, i]
            by_cov[g, r, r] += weight * rows[3 + side, i]
            by_cov[g, r, s] += weight * rows[5, i]
    return False
