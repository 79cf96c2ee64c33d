"""The launches that hand vertices out in the kernels' layout and type, and their adjoints."""

import math

from cumulantnet._support.numba_executor import Pointer
from cumulantnet._support.numba_lanes import view
from cumulantnet.runtime.backends.capture import doubles
from cumulantnet.runtime.gaussian.launches.workspace import (
    GROUPS,
    INVERSE_STD,
    OWN_ARRAY,
    OWN_SIZE,
    PAIRS,
    SCALE,
    STRETCH,
    TERMS,
    WIDTH,
    opened,
)


def hand_out_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    """As `Window.cut`."""
    unusual, state, _, _, spread, _, shift, values, hermite = opened(sizes, tables)
    groups, m, units, terms = sizes[GROUPS], sizes[WIDTH], len(shift), state[TERMS]
    powers, legs, room = sizes[OWN_SIZE], sizes[OWN_SIZE + 1], sizes[OWN_SIZE + 2]
    out_shift, out_values = data[OWN_ARRAY], view(data[OWN_ARRAY + 1], (powers, legs, units))
    out_hermite, out_inverse = data[OWN_ARRAY + 2], data[OWN_ARRAY + 3]
    unusual[0] = terms == 0  # the longest series is too short
    for r in range(units):
        out_shift[r], out_inverse[r] = shift[r], spread[INVERSE_STD, r]
    for p in range(powers):
        for k in range(legs):
            for r in range(units):
                out_values[p, k, r] = values[p, k, r]
    for p in range(len(hermite)):
        for g in range(groups):
            for j in range(terms):
                at = p * room * units + (g * terms + j) * m
                for r in range(m):
                    out_hermite[at + r] = hermite[p, j, g * m + r] * (spread[STRETCH, g * m + r] if j == 0 else 1.0)


def pull_back_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    """As `gradients._pulled_back`. It clears the series' cotangent, since it knows how much of that was used."""
    _, state, _, _, spread, _, shift, values, hermite = opened(sizes, tables)
    groups, m, units, terms = sizes[GROUPS], sizes[WIDTH], len(shift), state[TERMS]
    powers, legs, room = sizes[OWN_SIZE], sizes[OWN_SIZE + 1], sizes[OWN_SIZE + 2]
    d_mean, d_cov = data[OWN_ARRAY], view(data[OWN_ARRAY + 1], (groups, m, m))
    d_values, d_hermite = view(data[OWN_ARRAY + 2], (powers, legs, units)), data[OWN_ARRAY + 3]
    for unit in range(units):
        g, r = unit // m, unit % m
        one_leg = two_legs = 0.0
        for p in range(len(hermite)):
            for j in range(terms):
                at = p * room * units + (g * terms + j) * m + r
                by_next = d_hermite[at] * math.sqrt(j + 2) * (spread[STRETCH, unit] if j == 0 else 1.0)
                d_hermite[at] = 0
                one_leg += by_next * hermite[p, j + 1, unit]
                two_legs += by_next * math.sqrt(j + 3) * hermite[p, j + 2, unit]
        one_leg, two_legs = one_leg / spread[SCALE, unit], two_legs / spread[SCALE, unit] ** 2
        for p in range(powers):
            for k in range(legs):
                one_leg += d_values[p, k, unit] * values[p, k + 1, unit]
                two_legs += d_values[p, k, unit] * values[p, k + 2, unit]
        d_mean[unit] += one_leg
        d_cov[g, r, r] += two_legs / 2


def correction_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    """The first row of `slopes`, which has a column for each close pair, as matrices."""
    _, state, _, _, _, pairs, _, _, _ = opened(sizes, tables)
    correction, slopes, m = data[OWN_ARRAY], doubles(tables[OWN_ARRAY + 1]), sizes[WIDTH]
    for i in range(state[PAIRS]):
        r, s = pairs[0, i], pairs[1, i]
        correction[r * m + s % m] = correction[s * m + r % m] = slopes[i]


def correction_adjoint_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    _, state, _, _, _, pairs, _, _, _ = opened(sizes, tables)
    d_mean, d_cov, d_correction, m = data[OWN_ARRAY], data[OWN_ARRAY + 1], data[OWN_ARRAY + 2], sizes[WIDTH]
    slopes = view(doubles(tables[OWN_ARRAY + 3]), (6, pairs.shape[1]))
    for i in range(state[PAIRS]):
        weight = d_correction[pairs[0, i] * m + pairs[1, i] % m] + d_correction[pairs[1, i] * m + pairs[0, i] % m]
        for side in range(2):
            r, s = pairs[side, i], pairs[1 - side, i]
            d_mean[r] += weight * slopes[1 + side, i]
            d_cov[r * m + r % m] += weight * slopes[3 + side, i]
            d_cov[r * m + s % m] += weight * slopes[5, i]
