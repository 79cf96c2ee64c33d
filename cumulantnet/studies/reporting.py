"""Result names, findings and figures that several studies share."""

from matplotlib.figure import Figure

from cumulantnet import plots
from cumulantnet.studies.study import Context, Finding
from cumulantnet.sweeps.results import Sweep

ACCURACY = "accuracy (%)"
KL = "relative KL (%)"
KL_BY_CLASSES = "relative KL by classes (%)"


def averaged(quantity: str, published: str, runs: Sweep, name: str = ACCURACY, note: str = "") -> Finding:
    """Mean, standard error and median of one setting's runs."""
    (row,) = runs.summary(name)
    ours = f"{row['mean']:.2f} ± {row['standard_error']:.2f} (median {row['median']:.2f}, sd {row['sd']:.2f})"
    if row["diverged"]:
        ours += f", {row['diverged']} diverged"
    return Finding(quantity, published, ours, row["seeds"], note)


def trend(quantity: str, published: str, runs: Sweep, x: str, name: str, statistic: str = "mean") -> Finding:
    """One statistic for each value of the setting `x`."""
    rows = sorted(runs.summary(name), key=lambda row: row[x])
    ours = ", ".join(f"{row[statistic]:.3g}" for row in rows)
    if runs.diverged:
        ours += f" ({runs.diverged} of {len(runs.runs)} runs diverged)"
    places = ", ".join(str(row[x]) for row in rows)
    return Finding(f"{quantity}: {statistic} at {x} {places}", published, ours, rows[0]["seeds"])


def save_sweep(context: Context, name: str, runs: Sweep, *results: str) -> None:
    """Every run in one table, and the statistics of the named results in another."""
    context.save_table(f"{name}-runs", runs.rows())
    context.save_table(name, [{"result": result, **row} for result in results for row in runs.summary(result)])


def depth_and_width(runs: Sweep, name: str, by: str, *, width: int, depth: int) -> Figure:
    """A result against depth at one width, and against width at one depth."""
    figure, (left, right) = plots.panels(1, 2)
    plots.sweep(runs.where(width=width), "depth", name, by=by, ax=left).set_title(f"width {width}")
    plots.sweep(runs.where(depth=depth), "width", name, by=by, ax=right).set_title(f"depth {depth}")
    return figure
