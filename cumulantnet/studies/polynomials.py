"""What polynomial activations can express."""

from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from torch import nn

import cumulantnet as cn
from cumulantnet import plots
from cumulantnet.runtime.networks.activations import activation_function
from cumulantnet.studies import synthetic
from cumulantnet.studies.study import ACCURACY, Context, Finding, averaged, save_sweep

_DEPTHS = (1, 2, 3)
_NAMES = {2: "quadratic", 3: "cubic"}


def measured_orders(model: nn.Sequential, limit: int) -> tuple[int, int]:
    """The highest input orders, up to `limit`, on which the output's mean and second moment depend.

    Moving weights (-1)^k C(n, k) onto the points k = 0..n changes a distribution's cumulant of order n and no
    lower one. It changes an average by the n-th finite difference, taken here in exact arithmetic.
    """
    exact = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])
    state: Any = exact(np.outer(np.arange(limit + 1), [1, 0]))
    for layer in model:
        if isinstance(layer, nn.Linear):
            state = state @ exact(layer.weight.detach().numpy().T) + exact(layer.bias.detach().numpy())
        else:
            coefficients = activation_function(layer).coefficients or ()
            state = sum(Fraction(coefficient) * state**power for power, coefficient in enumerate(coefficients))
    return _last_nonzero_difference(state[:, 0]), _last_nonzero_difference(state[:, 0] ** 2)


def _last_nonzero_difference(values: NDArray[np.object_]) -> int:
    order = 0
    while (values := np.diff(values)).any():
        order += 1
    return order


def expressivity(context: Context) -> list[Finding]:
    """Chapter 10: the highest input cumulant that reaches the output's mean and variance."""
    findings, table = [], []
    figure, (left, right) = plots.panels(1, 2)
    for (degree, name), colour in zip(_NAMES.items(), plots.COLOURS, strict=False):
        models = [synthetic.network(0, depth, 3, cubic=degree == 3) for depth in _DEPTHS]
        derived = np.array([cn.required_orders(model) for model in models])
        measured = np.array([measured_orders(model, limit=degree ** (_DEPTHS[-1] + 1)) for model in models])
        for column, (moment, dashes) in enumerate((("mean", "-"), ("variance", "--"))):
            published = ", ".join(str(degree ** (depth + column)) for depth in _DEPTHS)  # Eqs. 106-109
            ours = ", ".join(map(str, measured[:, column]))
            note = "Eq. 109 should read 2 * 3^L" if (degree, moment) == (3, "variance") else ""
            findings.append(
                Finding(f"Highest order in the {moment}, {name}, depth 1, 2, 3", published, ours, note=note)
            )
            left.plot(_DEPTHS, derived[:, column], dashes, color=colour, label=f"{name}, {moment}")
            left.plot(_DEPTHS, measured[:, column], "o", color=colour)
            table += [
                {"activation": name, "depth": depth, "of": moment, "derived": a[column], "measured": b[column]}
                for depth, a, b in zip(_DEPTHS, derived, measured, strict=True)
            ]
    left.set(xlabel="depth", ylabel="highest input order", xticks=_DEPTHS, title="derived (lines), measured (dots)")
    left.legend(fontsize="small")
    context.save_table("orders", table)

    runs = synthetic.sweep(context, "hills", ["samples"], [(1, 10), (2, 10)], cubic=(False, True))
    save_sweep(context, "hills", runs, ACCURACY)
    synthetic.draw_limit(plots.sweep(runs, "depth", ACCURACY, by="cubic", ax=right), "hills")
    right.legend(right.containers, list(_NAMES.values()), fontsize="small")
    right.set_title("hills, trained on samples")
    context.save_figure("orders", figure)
    return [
        *findings,
        averaged("Hills at depth 1, quadratic: accuracy (%)", "chance", runs.where(depth=1, cubic=False)),
        averaged("Hills at depth 1, cubic: accuracy (%)", "", runs.where(depth=1, cubic=True)),
    ]


_GAMMA = 2.0
_DEGREES = (2, 4, 8, 16)


def relu_series(context: Context) -> list[Finding]:
    """Appendix A.2: ReLU as the series of z * sigmoid(gamma z)."""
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
    misprint = "Eq. 129 needs 2^(2n) - 1"
    degrees = f"gamma {_GAMMA:g}, degree {', '.join(map(str, _DEGREES))}"
    return [
        Finding("Coefficients of z, gamma z^2, gamma^3 z^4", "1/2, 1/4, -1/48", leading, note=misprint),
        Finding(f"Error within half the radius pi / gamma: {degrees}", "small near zero", within),
        Finding(f"Error at z = 2, beyond the radius: {degrees}", "", beyond),
    ]
