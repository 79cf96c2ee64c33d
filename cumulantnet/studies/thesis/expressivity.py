"""Chapter 10: the highest input cumulant that reaches the output's mean and variance."""

from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

import cumulantnet as cn
from cumulantnet import plots
from cumulantnet.runtime.networks.activations import activation_function
from cumulantnet.studies import synthetic
from cumulantnet.studies.reporting import ACCURACY, averaged, save_sweep
from cumulantnet.studies.study import Context, Finding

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


def run(context: Context) -> list[Finding]:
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
                {
                    "activation": name,
                    "depth": depth,
                    "of": moment,
                    "derived": a[column],
                    "measured": b[column],
                }
                for depth, a, b in zip(_DEPTHS, derived, measured, strict=True)
            ]
    left.set(xlabel="depth", ylabel="highest input order", xticks=_DEPTHS, title="derived (lines), measured (dots)")
    left.legend(fontsize="small")
    context.save_table("orders", table)

    settings = synthetic.grid("hills", ["samples"], [(1, 10), (2, 10)])
    runs = context.sweep(
        synthetic.trained_run,
        [{**setting, "cubic": cubic} for cubic in (False, True) for setting in settings],
        context.seeds(100),
    )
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
