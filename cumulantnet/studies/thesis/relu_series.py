"""Appendix A.2: ReLU as the series of z * sigmoid(gamma z)."""

from fractions import Fraction

import numpy as np
from scipy.special import expit

import cumulantnet as cn
from cumulantnet import plots
from cumulantnet.studies.study import Context, Finding

_GAMMA = 2.0
_DEGREES = (2, 4, 8, 16)


def run(context: Context) -> list[Finding]:
    z = np.linspace(-2, 2, 401)
    smooth, radius = z * expit(_GAMMA * z), np.pi / _GAMMA
    figure, (left, right) = plots.panels(1, 2)
    left.plot(z, np.maximum(z, 0), color="black", label="ReLU")
    left.plot(z, smooth, color="black", linestyle=":", label=f"z sigmoid({_GAMMA:g} z)")
    table = []
    for degree in _DEGREES:
        values = np.polynomial.polynomial.polyval(z, cn.relu_polynomial(degree, gamma=_GAMMA).coefficients)
        error = np.abs(values - smooth)
        left.plot(z, values, linewidth=1, label=f"degree {degree}")
        right.semilogy(z[z > 0], error[z > 0], linewidth=1)
        table.append({"degree": degree, "within": error[np.abs(z) <= radius / 2].max(), "beyond": error[-1]})
    left.set(xlabel="z", ylabel="activation", ylim=(-0.5, 2.2))
    left.legend(fontsize="small")
    right.axvline(radius, color="grey", linestyle="--", linewidth=1)
    right.set(xlabel="z", ylabel="error of the series", ylim=(1e-10, 1e2), title=r"dashed: $z = \pi / \gamma$")
    context.save_figure("series", figure)
    context.save_table("errors", table)

    coefficients = cn.relu_polynomial(4).coefficients
    leading = ", ".join(str(Fraction(coefficients[power]).limit_denominator(1000)) for power in (1, 2, 4))
    within, beyond = (", ".join(f"{row[key]:.0e}" for row in table) for key in ("within", "beyond"))
    degrees = f"gamma {_GAMMA:g}, degree {', '.join(map(str, _DEGREES))}"
    return [
        Finding(
            "Coefficients of z, gamma z^2, gamma^3 z^4",
            "1/2, 1/4, -1/48",
            leading,
            note="Eq. 129 needs 2^(2n) - 1",
        ),
        Finding(f"Error within half the radius pi / gamma: {degrees}", "small near zero", within),
        Finding(f"Error at z = 2, beyond the radius: {degrees}", "", beyond),
    ]
