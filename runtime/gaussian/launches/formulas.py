"""torch's named activations in compiled code, and the check of faint units against them."""

import math

from cumulantnet._support.numba_executor import Pointer
from cumulantnet.runtime.gaussian.launches.workspace import ACTIVE, FAINT, OWN_ARRAY, STD, WIDTH, helper, opened

NAMES = ("tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "softplus", "elu", "relu", "leaky_relu")


@helper
def value_at(formula: Pointer, z: float) -> float:
    """`formula` holds the place of a name in NAMES, and two parameters."""
    kind, parameter, threshold = formula[0], float(formula[1]), formula[2]
    if kind == 0:
        return math.tanh(z)
    if kind <= 2:
        return (1.0 if kind == 1 else z) / (1 + math.exp(-z))
    if kind == 3:
        return z * math.erfc(-z * math.sqrt(0.5)) / 2
    if kind == 4:
        return z * (1 + math.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z))) / 2
    if kind == 5:
        return z if parameter * z > threshold else math.log1p(math.exp(parameter * z)) / parameter
    return z if z > 0 else parameter * (math.expm1(z) if kind == 6 else z)


def faint_units_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    """Whether `vertices._check_faint_units` would warn."""
    unusual, state, mean, _, spread, _, _, values, hermite = opened(sizes, tables)
    if not state[FAINT]:
        return
    formula, numbers, largest = data[OWN_ARRAY], data[OWN_ARRAY + 1], 0.0
    floor, tolerance, variation = numbers[0], numbers[1], numbers[2]
    for r in range(len(mean)):
        largest = max(largest, values[1, 0, r])
    for r in range(len(mean)):
        if spread[STD, r] < floor and r % sizes[WIDTH] < sizes[ACTIVE]:
            at_mean, slope, curvature = value_at(formula, mean[r]), hermite[0, 0, r], hermite[0, 1, r] / math.sqrt(2)
            allowed = math.sqrt(tolerance * largest) + 1e-13 * (abs(at_mean) + abs(slope * mean[r] / floor) + variation)
            for deviations in range(-3, 4, 2):
                x = deviations * spread[STD, r] / floor
                if abs(value_at(formula, mean[r] + floor * x) - at_mean - (slope + curvature * x) * x) > allowed:
                    unusual[0] = 1
