"""Engel's letter: the committee of 25 at saturation, and the theory against trained machines."""

from fractions import Fraction
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cumulantnet import machines, plots
from cumulantnet.studies.study import Context, Finding
from cumulantnet.sweeps.results import Sweep

_FIGURE_UNITS = 25
_SIMULATED_UNITS = 3
# Each range ends a little beyond what the learning rule can store.
_HIGHEST_LOADS = {"committee": 3.5, "and": 1.4, "parity": 4.9}


def run(context: Context) -> list[Finding]:
    return [*_letter_figure(context), _asymmetric_decoder(), *_against_simulation(context)]


def _letter_figure(context: Context) -> list[Finding]:
    exact = machines.correlations("committee", _FIGURE_UNITS)
    figure, (ax,) = plots.panels(size=(7.5, 4.8))
    _draw_committee(ax, exact)
    ax.set(xlabel="n", ylabel="$c_n$", title=f"Committee of {_FIGURE_UNITS} at saturation", ylim=(-0.08, 0.62))
    ax.legend(loc="upper left", frameon=False, fontsize="small")
    inset = ax.inset_axes((0.36, 0.4, 0.5, 0.54))
    _draw_committee(inset, exact)
    inset.set(xlim=(6.5, 19.5), ylim=(-3.4e-4, 3.4e-4), xticks=range(7, 20, 2))
    inset.ticklabel_format(axis="y", scilimits=(0, 0), useMathText=True)
    context.save_figure("committee-25", figure)
    context.save_table(
        "committee-25",
        [{"n": n, "c_n": float(value), "exact": str(value)} for n, value in enumerate(exact, 1)],
    )
    return [
        Finding("Committee of 25: c_2", "-1/(2K) = -1/50", str(exact[1])),
        Finding("Committee of 25: c_4", "3/(2K(K-2)) = 3/1150", str(exact[3])),
        Finding(
            "Committee of 2001: c_K",
            "1 for large K",
            f"{float(machines.correlations('committee', 2001)[-1]):.4f}",
            note="The limit is 1/2, as the letter's own Eq. 14 gives.",
        ),
    ]


def _draw_committee(ax: Axes, exact: list[Fraction]) -> None:
    ax.set_prop_cycle(color=plots.COLOURS)
    n = np.linspace(1, len(exact), 1000)
    ax.plot(n, machines.gamma_form(n, len(exact), equation=13), "-", lw=1.2, label="Eq. 13, even n")
    ax.plot(n, machines.gamma_form(n, len(exact), equation=14), ":", label="Eq. 14, odd n")
    ax.plot(range(1, len(exact) + 1), np.array(exact, dtype=float), "ko", ms=4, label="exact")


def _asymmetric_decoder() -> Finding:
    result = machines.distribution(lambda tau: max(tau[0], min(tau[1], tau[2])), 3)
    return Finding(
        "tau_1 OR (tau_2 AND tau_3): P(+,-,-)",
        "0.25 by the rule of the nearest boundary",
        f"{result[1, -1, -1]:.4f}",
        note="Eq. 4 measures nearness in the fields, not in flipped units.",
    )


def _train(seed: int, machine: str, load: float, inputs: int, epochs: int) -> dict[str, Any]:
    result = machines.simulate(
        machine, _SIMULATED_UNITS, load, inputs_per_unit=inputs, epochs=epochs, runs=1, seed=seed
    )
    return {"correlations": result.correlations[0], "solved": result.solved[0]}


def _against_simulation(context: Context) -> list[Finding]:
    seeds = context.seeds(10)
    size = {"inputs": context.size(150, 50), "epochs": context.size(2000, 500)}
    figure, axes = plots.panels(1, len(_HIGHEST_LOADS), size=(4.0, 4.2))
    table, findings = [], []
    for ax, (machine, highest) in zip(axes, _HIGHEST_LOADS.items(), strict=True):
        loads = np.linspace(0, highest, context.size(15, 8))[1:].round(3).tolist()
        sweep = context.sweep(_train, [{"machine": machine, "load": load, **size} for load in loads], seeds)
        rows = [_compared(machine, load, sweep.where(load=load)) for load in loads]
        _draw_comparison(ax, machine, rows)
        table += rows
        findings += _findings(machine, rows, seeds)
    figure.legend(
        *axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=_SIMULATED_UNITS,
        frameon=False,
        title="Lines: Eq. 4 at the load. Dashed: saturation. "
        "Points: least action, hollow where a run failed to store every pattern.",
    )
    context.save_figure("simulation", figure)
    context.save_table("simulation", table)
    return findings


def _compared(machine: str, load: float, runs: Sweep) -> dict[str, Any]:
    measured = runs.values("correlations")
    spread = measured.std(axis=0, ddof=1) if len(measured) > 1 else np.full(_SIMULATED_UNITS, np.nan)
    row = {"machine": machine, "load": load, "solved": float(runs.values("solved").mean())}
    for n, theory in enumerate(machines.correlations(machine, _SIMULATED_UNITS, load=load, points=2**15), 1):
        row[f"c_{n}"] = float(measured[:, n - 1].mean())
        row[f"error_{n}"] = float(spread[n - 1] / len(measured) ** 0.5)
        row[f"theory_{n}"] = theory
    return row


def _draw_comparison(ax: Axes, machine: str, rows: list[dict[str, Any]]) -> None:
    column = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    loads, stored = column["load"], column["solved"] == 1
    for n, saturated in enumerate(machines.correlations(machine, _SIMULATED_UNITS), 1):
        colour = ax.plot(loads, column[f"theory_{n}"], lw=1.2, label=f"$c_{n}$")[0].get_color()
        ax.axhline(float(saturated), color=colour, ls="--", lw=0.7)
        for chosen, face in ((stored, colour), (~stored, "white")):
            values, errors = column[f"c_{n}"][chosen], column[f"error_{n}"][chosen]
            ax.errorbar(loads[chosen], values, errors, fmt="o", ms=4, lw=0.8, color=colour, mfc=face)
    ax.set(xlabel="load (patterns per coupling)", ylabel="$c_n$", title=f"{machine}, K = {_SIMULATED_UNITS}")


def _findings(machine: str, rows: list[dict[str, Any]], seeds: int) -> list[Finding]:
    """The highest load stored, and the correlations there and at the lowest load."""
    name, orders = f"{machine}, K = {_SIMULATED_UNITS}", range(1, _SIMULATED_UNITS + 1)
    stored = [row for row in rows if row["solved"] == 1]
    capacity = machines.capacity(machine, _SIMULATED_UNITS)
    saturated = ", ".join(f"{float(value):.3f}" for value in machines.correlations(machine, _SIMULATED_UNITS))
    highest = Finding(
        f"{name}: highest load that every run stored",
        "",
        f"{stored[-1]['load']:g}" if stored else "none",
        seeds,
        f"The replica-symmetric capacity is {capacity:.2f}.",
    )
    return [highest] + [
        Finding(
            f"{name}: c_1, c_2, c_3 at load {row['load']:g}",
            f"{saturated} at saturation",
            ", ".join(f"{row[f'c_{n}']:z.3f} ± {row[f'error_{n}']:.3f}" for n in orders),
            seeds,
            "Eq. 4 at this load: " + ", ".join(f"{row[f'theory_{n}']:z.3f}" for n in orders) + ".",
        )
        for row in stored[:1] + stored[1:][-1:]
    ]
