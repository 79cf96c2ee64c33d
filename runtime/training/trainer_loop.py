"""The compiled training loop. It replays recorded kernel calls, so no width, depth or truncation compiles it anew."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from cumulantnet._base.jit import compiled

Array = NDArray[Any]
# Adam's defaults in torch.
DECAY, SQUARE_DECAY, EPSILON = 0.9, 0.999, 1e-8
FINE, DIVERGED = -1, -2


def _replay(_: Any, address: Any, sizes: Any, data: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        word = values[0].type
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [word] * 5).as_pointer())
        builder.call(function, [word(0), word(1), values[1], values[2], values[2]])
        return context.get_dummy_value()

    return types.none(address, sizes, data), lower


replay = intrinsic(_replay)


@compiled
def _first_negative(memory: Array, covariances: Array, tolerance: float) -> int:
    """The first of the covariances, each (start, groups, width) in `memory`, with a negative variance."""
    for position in range(len(covariances)):
        start, groups, width = covariances[position, 0], covariances[position, 1], covariances[position, 2]
        least = most = 0.0
        for g in range(groups):
            for r in range(width):
                variance = memory[start + (g * width + r) * width + r]
                least, most = min(least, variance), max(most, abs(variance))
        if least < -tolerance * most:
            return position
    return FINE


@compiled
def train(
    program: Array,
    memory: Array,
    sums: Array,
    state: Array,
    checks: tuple[int, int, Array, float, float],
    batches: tuple[Array, Array, Array, Array, Array],
    losses: Array,
    done: int,
    updates: int,
    lr: float,
) -> tuple[int, int]:
    """Evaluate once for each entry of `losses`, and update after the first `updates` evaluations.

    The rows of `state` are the parameters, their gradient, Adam's two averages, and the last good parameters.
    Returns the number of good evaluations, and FINE, DIVERGED or the place of a negative variance.
    """
    parameters, gradient, mean, square, last_good = state[0], state[1], state[2], state[3], state[4]
    distance_at, variance_at, covariances, tolerance, scale = checks
    rows, samples, targets, sample_batch, target_batch = batches
    real = state.dtype.type
    decayed, square_decayed = DECAY**done, SQUARE_DECAY**done
    for step in range(len(losses)):
        for i in range(rows.shape[1]):
            for j in range(samples.shape[1]):
                sample_batch[i, j] = samples[rows[step, i], j]
            for j in range(targets.shape[1]):
                target_batch[i, j] = targets[rows[step, i], j]
        for i in range(len(sums)):
            sums[i] = 0
        for call in range(len(program)):
            replay(program[call, 0], program[call, 1], program[call, 2])
        losses[step] = sums[distance_at] + sums[variance_at]
        if not math.isfinite(losses[step]):
            return step, DIVERGED
        if len(covariances):
            place = _first_negative(memory, covariances, tolerance)
            if place != FINE or sums[variance_at] < -tolerance * (sums[distance_at] + scale):
                return step, len(covariances) if place == FINE else place
        if step < updates:
            decayed, square_decayed = decayed * DECAY, square_decayed * SQUARE_DECAY
            rate, correction = real(lr / (1 - decayed)), real(1 / math.sqrt(1 - square_decayed))
            for i in range(len(parameters)):
                slope, last_good[i], gradient[i] = gradient[i], parameters[i], 0
                mean[i] += real(1 - DECAY) * (slope - mean[i])
                square[i] = real(SQUARE_DECAY) * square[i] + real(1 - SQUARE_DECAY) * slope * slope
                parameters[i] -= rate * mean[i] / (np.sqrt(square[i]) * correction + real(EPSILON))
    return len(losses), FINE
