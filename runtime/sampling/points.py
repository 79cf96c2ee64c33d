"""Quasi-random normal numbers: Sobol's sequence, under an independent digital shift for each replicate.

Each shifted point is a true normal draw, so a replicate's mean has no bias, and the replicates' scatter is its error.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.networks.activations import finite_number

REPLICATES = 16
MARGIN = 1.3  # the error of one output passes 1.5 times this many standard errors in one case of twenty
ENTRIES_AT_ONCE = 2**19
_HALF_RANGE = 2**23  # odd numbers below this are exact in float32, and reach 5.3 standard deviations
_SMALLEST_TOLERANCE = 1e-12


def checked_tolerance(value: float, name: str) -> float:
    if not _SMALLEST_TOLERANCE <= (value := finite_number(value, name)) <= 1:
        raise CumulantNetError(f"{name} must lie between {_SMALLEST_TOLERANCE:g} and 1, not {value:g}")
    return value


class Points:
    def __init__(self, groups: int, dimensions: int, seed: int, replicates: int = REPLICATES) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._sobol = SobolEngine(min(dimensions, SobolEngine.MAXDIM))
        self._shifts = self._random_digits(groups, replicates, 1, dimensions)

    @property
    def count(self) -> int:
        """The points that each replicate has had."""
        return self._sobol.num_generated

    def up_to(self, count: int, groups: Tensor, outputs: int) -> Iterator[Tensor]:
        """The further points of these groups, in blocks (groups, replicates, points, dimensions)."""
        shifts, even = self._shifts[groups], self._sobol.dimension
        dimensions = shifts.shape[-1]
        step = max(1, ENTRIES_AT_ONCE // (len(groups) * shifts.shape[1] * max(dimensions, outputs)))
        while size := min(step, count - self.count):
            digits = (self._sobol.draw(size, dtype=torch.float64) * _HALF_RANGE).int() * 2 - _HALF_RANGE
            digits = digits ^ shifts[..., :even]
            if even < dimensions:
                digits = torch.cat([digits, self._random_digits(*digits.shape[:3], dimensions - even)], 3)
            yield digits.float().div_(_HALF_RANGE).erfinv_().mul_(math.sqrt(2))

    def _random_digits(self, *shape: int) -> Tensor:
        digits = torch.empty(shape, dtype=torch.int32, device="cpu")
        return digits.random_(-_HALF_RANGE, _HALF_RANGE, generator=self._generator) | 1
