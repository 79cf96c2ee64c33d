"""The compiled training loop. It replays recorded launches, so no width, depth or truncation compiles it anew."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.jit import compiled
from cumulantnet.runtime.backends.capture import replay

Array = NDArray[Any]
# Adam's defaults in torch.
DECAY, SQUARE_DECAY, EPSILON = 0.9, 0.999, 1e-8
FINE, DIVERGED, UNUSUAL = -1, -2, -3


@compiled
def train(
    launches: Array,
    unusual: Array,
    state: Array,
    checks: tuple[Array, float, float],
    batches: tuple[Array, Array, Array, Array, Array],
    losses: Array,
    done: int,
    updates: int,
    lr: float,
) -> tuple[int, int]:
    """Evaluate once for each entry of `losses`, and update after the first `updates` evaluations.

    The rows of `state` are the parameters, their gradient, Adam's two averages, and the last good parameters. The
    launches leave the loss's two terms in `readings`, and then the margin of each check.
    Returns the number of good evaluations, and FINE, DIVERGED, UNUSUAL or the place of a negative variance.
    """
    parameters, gradient, mean, square, last_good = state[0], state[1], state[2], state[3], state[4]
    readings, tolerance, scale = checks
    rows, samples, targets, sample_batch, target_batch = batches
    real = state.dtype.type
    decayed, square_decayed = DECAY**done, SQUARE_DECAY**done
    for step in range(len(losses)):
        for i in range(rows.shape[1]):
            for j in range(samples.shape[1]):
                sample_batch[i, j] = samples[rows[step, i], j]
            for j in range(targets.shape[1]):
                target_batch[i, j] = targets[rows[step, i], j]
        if not replay(launches, unusual):
            return step, UNUSUAL
        losses[step] = readings[0] + readings[1]
        if not math.isfinite(losses[step]):
            return step, DIVERGED
        for place in range(len(readings) - 2):
            if readings[2 + place] < 0:
                return step, place
        if len(readings) > 2 and readings[1] < -tolerance * (readings[0] + scale):
            return step, len(readings) - 2
        if step < updates:
            decayed, square_decayed = decayed * DECAY, square_decayed * SQUARE_DECAY
            rate, correction = real(lr / (1 - decayed)), real(1 / math.sqrt(1 - square_decayed))
            for i in range(len(parameters)):
                slope, last_good[i], gradient[i] = gradient[i], parameters[i], 0
                mean[i] += real(1 - DECAY) * (slope - mean[i])
                square[i] = real(SQUARE_DECAY) * square[i] + real(1 - SQUARE_DECAY) * slope * slope
                parameters[i] -= rate * mean[i] / (np.sqrt(square[i]) * correction + real(EPSILON))
    return len(losses), FINE
