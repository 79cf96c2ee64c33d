"""Checks of the numbers that the public functions take."""

import math
from numbers import Integral, Real

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most


def whole(value: object, what: str, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise CumulantNetError(f"{what} must be a whole number, not {value!r}")
    if int(value) < least:
        raise CumulantNetError(f"{what} must be at least {least}, not {value}")
    if most is not None:
        require_at_most(int(value), most, what)
    return int(value)


def non_negative(value: object, what: str) -> float:
    """Infinity passes."""
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value) or value < 0:
        raise CumulantNetError(f"{what} must be a number that is not negative, not {value!r}")
    return float(value)
