"""What a study is given, what it returns, and the findings and figures that several share.

A study is a function from a `Context` to a list of `Finding`, with a line in `cumulantnet.studies.STUDIES`.
"""

import csv
import io
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from matplotlib.figure import Figure

from cumulantnet import plots
from cumulantnet._base.files import replacing, write_atomically
from cumulantnet.sweeps.results import Sweep
from cumulantnet.sweeps.sweeps import sweep

T = TypeVar("T")


@dataclass(frozen=True)
class Finding:
    """One row of the summary. `published` is empty where the paper gives no value."""

    quantity: str
    published: str
    ours: str
    seeds: int | None = None
    note: str = ""


@dataclass(frozen=True)
class Context:
    """Where one study writes, how large it runs, and who runs its sweeps."""

    out: Path
    store: Path
    executor: Executor
    quick: bool = False
    seed_count: int | None = None
    data_dir: Path | None = None
    progress: bool = False

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def seeds(self, full: int, quick: int = 3) -> int:
        """The number of seeds: the user's choice if there is one."""
        return self.seed_count or self.size(full, quick)

    def sweep(
        self, function: Callable[..., Mapping[str, Any]], settings: Iterable[Mapping[str, Any]], seeds: int
    ) -> Sweep:
        """Run `function(seed=seed, **setting)`, or read back the runs that are stored."""
        return sweep(function, settings, seeds, store=self.store, executor=self.executor, progress=self.progress)

    def save_figure(self, name: str, figure: Figure) -> None:
        with replacing(self.out / f"{name}.png") as scratch:
            figure.savefig(scratch, format="png", dpi=110)

    def save_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.out / f"{name}.csv", text.getvalue())


ACCURACY = "accuracy (%)"
KL = "relative KL (%)"
KL_BY_CLASSES = "relative KL by classes (%)"


def grid(sizes: Iterable[tuple[int, int]], **choices: Iterable[Any]) -> list[dict[str, Any]]:
    """A sweep's settings: every combination of the `choices`, at each (depth, width)."""
    return [
        {**dict(zip(choices, chosen, strict=True)), "depth": depth, "width": width}
        for *chosen, (depth, width) in itertools.product(*choices.values(), dict.fromkeys(sizes))
    ]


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
