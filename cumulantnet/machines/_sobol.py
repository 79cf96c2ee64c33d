"""Quasi-random points, in independent replicas whose spread is the error estimate."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.machines._checks import whole

Floats = NDArray[np.float64]

REPLICAS = 16
_MAX_POINTS = 2**22
_BITS = 30


def uniform_points(dimensions: int, points: int, seed: int) -> Floats:
    """(REPLICAS, count, dimensions) scrambled Sobol points inside (0, 1); count is a power of two."""
    from scipy.stats import qmc

    exponent = max(0, math.ceil(math.log2(points / REPLICAS)))
    generator = np.random.default_rng(seed)
    engines = [qmc.Sobol(dimensions, bits=_BITS, seed=generator) for _ in range(REPLICAS)]
    return np.stack([engine.random_base2(exponent) for engine in engines]) + 0.5 ** (_BITS + 1)


def checked_points(points: object) -> int:
    count = whole(points, "points", REPLICAS)
    if count > _MAX_POINTS:
        raise CumulantNetError(f"points must be at most {_MAX_POINTS}, not {count}")
    return count


def mean_and_error(replicas: Floats) -> tuple[Any, Any]:
    """The mean over the first axis, and its standard error."""
    return replicas.mean(axis=0), replicas.std(axis=0, ddof=1) / math.sqrt(len(replicas))
