"""Least action: on a wrong pattern, train only the units that are cheapest to flip into a legal state."""

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.jit import compiled

Floats = NDArray[np.float64]
Signs = NDArray[np.int8]


@compiled
def _cheapest_by_count(fields: Floats, outputs: Signs, target: int, flips: NDArray[np.bool_]) -> bool:
    """Mark the flips for a decoder that only counts its negative units. False if none is needed."""
    negative = 0
    for field in fields:
        negative += field < 0
    if outputs[negative] == target:
        return False
    least, reach, side = np.inf, 0.0, 0
    for sign in (1, -1):
        count, cost, size = negative, 0.0, -1.0
        while outputs[count] != target and size < np.inf:
            previous, size = size, np.inf
            for field in fields:
                if (field < 0) == (sign < 0) and previous < abs(field) < size:
                    size = abs(field)
            cost += size * size
            if size < np.inf:
                count += sign
        if cost < least:
            least, reach, side = cost, size, sign
    for unit, field in enumerate(fields):
        flips[unit] = (field < 0) == (side < 0) and abs(field) <= reach
    return True


@compiled
def _cheapest_by_table(fields: Floats, outputs: Signs, target: int, flips: NDArray[np.bool_]) -> bool:
    """Mark the flips for a truth table. False if none is needed."""
    last = len(fields) - 1
    state = 0
    for field in fields:
        state = 2 * state + (field < 0)
    if outputs[state] == target:
        return False
    least, best = np.inf, 0
    for other in range(len(outputs)):
        if outputs[other] == target:
            cost = 0.0
            for unit, field in enumerate(fields):
                cost += ((other ^ state) >> (last - unit) & 1) * field * field
            if cost < least:
                least, best = cost, other ^ state
    for unit in range(len(fields)):
        flips[unit] = best >> (last - unit) & 1
    return True


@compiled
def train_epoch(
    couplings: NDArray[np.float32],
    patterns: Signs,
    targets: Signs,
    order: NDArray[np.int64],
    outputs: Signs,
    by_count: bool,
    margin: float,
) -> int:
    """Present each pattern once, and return how many were wrong.

    `couplings` (K, n) stay on their spheres J_k^2 = n; `patterns` is (p, K, n). A flipped unit's field, in
    units of its spread before learning, moves to `margin` beyond zero.
    """
    units, inputs = couplings.shape
    root = np.sqrt(inputs)
    fields = np.empty(units)
    flips = np.empty(units, dtype=np.bool_)
    mistakes = 0
    for index in order:
        pattern = patterns[index]
        for unit in range(units):
            total = np.float32(0)
            for i in range(inputs):
                total += couplings[unit, i] * np.float32(pattern[unit, i])
            fields[unit] = total / root
        if by_count:
            wrong = _cheapest_by_count(fields, outputs, targets[index], flips)
        else:
            wrong = _cheapest_by_table(fields, outputs, targets[index], flips)
        if not wrong:
            continue
        mistakes += 1
        for unit in range(units):
            if flips[unit]:
                step = np.float32(((margin if fields[unit] < 0 else -margin) - fields[unit]) / root)
                square = np.float32(0)
                for i in range(inputs):
                    couplings[unit, i] += step * np.float32(pattern[unit, i])
                    square += couplings[unit, i] * couplings[unit, i]
                scale = np.float32(root / np.sqrt(square))
                for i in range(inputs):
                    couplings[unit, i] *= scale
    return mistakes
