"""The committee's correlations for real n, and the limits for many units."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.machines._checks import whole
from cumulantnet.machines._decoders import checked_machine, checked_units

EQUATIONS = (8, 11, 13, 14)


def gamma_form(n: ArrayLike, units: int, *, equation: int) -> Any:
    """One of the letter's Gamma-function forms for the committee, at real 0 < n <= K: a float, or an array.

    Eq. 13 is c_n at even n and Eq. 14 is c_n at odd n. Eq. 14 is the sum of the regular part, Eq. 8, and the
    extra part, Eq. 11, which here has the factor 2/K that the letter omits.
    """
    units = checked_units("committee", units)
    if equation not in EQUATIONS:
        raise CumulantNetError(f"the Gamma-function forms are equations 8, 11, 13 and 14, not {equation!r}")
    order = _real_orders(n, units)
    if equation == 13:
        value = _gamma_ratio((order + 1) / 2, -units / 2, (order - units) / 2) / 2
    else:
        regular = math.exp(math.lgamma(units) - 2 * math.lgamma((units + 1) / 2) - units * math.log(2))
        extra = order / (2 * units)
        parts: dict[int, Any] = {8: regular, 11: extra, 14: regular + extra}
        value = _gamma_ratio(order / 2, 1 - units / 2, (order - units + 1) / 2) * parts[equation]
    return value if value.ndim else float(value)


def large_k_limit(machine: str, n: int, units: int) -> float:
    """The leading term of c_n as K grows with n fixed, or with K - n fixed where that is the smaller."""
    units = checked_units(checked_machine(machine), units)
    n = whole(n, "n")
    if n > units:
        raise CumulantNetError(f"n must be at most K = {units}, not {n}")
    if machine == "parity":
        return float(n == units)
    if machine == "and":
        return 0.5
    pairs = min(n // 2, (units - n + 1) // 2)
    scale = 1 / math.sqrt(2 * math.pi * units) if n % 2 and 2 * n <= units + 1 else 0.5
    # (2 pairs - 1)!! / K^pairs
    size = math.exp(math.lgamma(2 * pairs + 1) - math.lgamma(pairs + 1) - pairs * math.log(2 * units))
    return -scale * size if n // 2 % 2 else scale * size


def _real_orders(n: ArrayLike, units: int) -> NDArray[np.float64]:
    try:
        order = np.asarray(n, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise CumulantNetError(f"n must be real numbers: {error}") from error
    if not np.all((order > 0) & (order <= units)):
        raise CumulantNetError(f"n must be above 0 and at most K = {units}")
    return order


def _gamma_ratio(a: NDArray[np.float64], b: float, c: NDArray[np.float64]) -> NDArray[np.float64]:
    """Gamma(a) Gamma(b) / (sqrt(pi) Gamma(c)) for a > 0, by logarithms: each factor alone overflows."""
    from scipy.special import gammaln, gammasgn

    size = np.exp(gammaln(a) + gammaln(b) - gammaln(c)) / math.sqrt(math.pi)
    return np.where(size == 0, 0.0, gammasgn(b) * gammasgn(c) * size)  # a pole of Gamma(c) has no sign
