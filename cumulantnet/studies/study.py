"""What a study is given and what it returns.

A study is a module with `run(context) -> list[Finding]` and a line in `cumulantnet.studies.STUDIES`.
"""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from matplotlib.figure import Figure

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
