"""The covariance of two ReLUs of Gaussians in closed form, for a correlation near 1.

For unit variances and means l <= h, Price's theorem gives M(rho) = E[relu relu] the second derivative p(l, h; rho),
the bivariate density. From rho = 1, where M is a single integral, that is

    M(rho) = (l h + rho) Phi(l) + h phi(l) + integral from rho to 1 of (x - rho) p(l, h; x) dx.

With y^2 = 1 - x^2, the integrand is exp(-(h - l)^2 / 2 y^2) times a smooth function of y^2. Four terms of that
function's Taylor series leave 1e-10 at a correlation of 0.99, and each integrates in closed form.
"""

import math
from collections.abc import Callable
from typing import Any

Real = Any  # a float in numba, a tensor in torch
Bend = Callable[[Real, Real, Real, Real], tuple[Real, Real, Real, Real, Real, Real]]


def relu_bend_with(exp: Callable[[Real], Real], erfc: Callable[[Real], Real]) -> Bend:
    """One text serves numba and torch: only these two functions differ."""

    def relu_bend(low: Real, high: Real, rho: Real, gap: Real) -> tuple[Real, Real, Real, Real, Real, Real]:
        """The covariance less its linear term; its derivatives by low, high and rho; phi(low) and phi(high).

        `gap` is 1 - rho, kept above zero. Past a correlation of 1 the covariance goes on in a straight line.
        """
        root, half = math.sqrt(2 * math.pi), math.sqrt(0.5)
        square, apart, both = gap * (2 - gap), high - low, low * high
        end = square**0.5
        decay = end * exp(-0.5 * apart * apart / square)
        i0 = decay - 0.5 * root * apart * erfc(half * apart / end)
        i1 = (decay * square - apart * apart * i0) / 3
        i2 = (decay * square**2 - apart * apart * i1) / 5
        i3 = (decay * square**3 - apart * apart * i2) / 7
        height = exp(-0.5 * both) / (2 * math.pi)
        # The integrals of p and of x p from rho to 1.
        mass = (
            i0 + (4 - both) * (i1 / 8 + (12 - both) * i2 / 128) + (960 - both * (360 - both * (36 - both))) * i3 / 3072
        )
        moment = i0 - both * (i1 / 8 + (8 - both) * i2 / 128 + (120 - both * (24 - both)) * i3 / 3072)
        mass, moment = height * mass, height * moment

        at_low, at_high = exp(-0.5 * low * low) / root, exp(-0.5 * high * high) / root
        to_low, to_high = 0.5 * erfc(-half * low), 0.5 * erfc(-half * high)
        mean_low, mean_high, together = low * to_low + at_low, high * to_high + at_high, to_low - mass
        edge_low = at_low * 0.5 * erfc(-half * (apart + gap * low) / end)
        edge_high = at_high * 0.5 * erfc(half * (apart - gap * high) / end)
        product = (both + rho) * to_low + high * at_low + moment - (1 - gap) * mass
        return (
            product - mean_low * mean_high - rho * to_low * to_high,
            high * together + edge_high + rho * edge_low - to_low * mean_high - rho * at_low * to_high,
            low * together + edge_low + rho * edge_high - mean_low * to_high - rho * to_low * at_high,
            together - to_low * to_high,
            at_low,
            at_high,
        )

    return relu_bend
