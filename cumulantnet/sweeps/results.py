"""What a sweep returns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError


def plain(value: Any, what: str) -> Any:
    """The value as it reads back from JSON, so that a fresh run and a stored one look the same."""

    def as_list(item: Any) -> Any:
        if hasattr(item, "tolist"):
            return item.tolist()
        raise TypeError(f"found {type(item).__name__}")

    try:
        return json.loads(json.dumps(value, default=as_list))
    except (TypeError, ValueError, RecursionError) as error:
        raise CumulantNetError(f"{what} may hold only numbers, text, arrays, lists and dicts: {error}") from error


@dataclass(frozen=True)
class Run:
    """One setting with one seed. `diverged` is the reason, or empty for a run that went well."""

    settings: Mapping[str, Any]
    seed: int
    result: Mapping[str, Any]
    diverged: str = ""


@dataclass(frozen=True)
class Sweep:
    """All runs, in the order of the settings and then of the seeds."""

    runs: tuple[Run, ...]

    def __repr__(self) -> str:
        return f"Sweep({len(self.runs)} runs, {self.diverged} diverged)"

    @property
    def diverged(self) -> int:
        return sum(bool(run.diverged) for run in self.runs)

    def where(self, /, **settings: Any) -> "Sweep":
        """The runs with these settings."""
        wanted = plain(settings, "settings").items()
        runs = tuple(run for run in self.runs if all(item in run.settings.items() for item in wanted))
        if not runs:
            raise CumulantNetError(f"no run has the settings {settings}")
        return Sweep(runs)

    def values(self, name: str) -> NDArray[np.float64]:
        """One result of every run, along the first axis. It is NaN for a run that did not give it."""
        given = [run.result[name] for run in self.runs if name in run.result]
        if not given and self.diverged < len(self.runs):
            names = sorted({key for run in self.runs for key in run.result})
            raise CumulantNetError(f"no run has the result {name!r}; there are {', '.join(names)}")
        try:
            missing = np.full(np.shape(given[0]) if given else (), np.nan)
            return np.array([run.result.get(name, missing) for run in self.runs], dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise CumulantNetError(f"the result {name!r} is not numbers of one shape: {error}") from error

    def summary(self, name: str) -> list[dict[str, Any]]:
        """One row for each setting: `seeds`, how many `diverged`, and the statistics of the finite values."""
        values = self.values(name)
        if values.ndim != 1:
            raise CumulantNetError(f"the result {name!r} is an array; a summary needs one number a run")
        positions: dict[str, list[int]] = {}
        for position, run in enumerate(self.runs):
            positions.setdefault(json.dumps(run.settings, sort_keys=True), []).append(position)
        return [
            {
                **self.runs[group[0]].settings,
                "seeds": len(group),
                "diverged": sum(bool(self.runs[position].diverged) for position in group),
                **_statistics(values[group]),
            }
            for group in positions.values()
        ]

    def rows(self) -> list[dict[str, Any]]:
        """One flat dict for each run, for a CSV file or a data frame."""
        return [{**run.settings, "seed": run.seed, **run.result, "diverged": run.diverged} for run in self.runs]


def _statistics(values: NDArray[np.float64]) -> dict[str, float]:
    finite = values[np.isfinite(values)]
    sd = float(finite.std(ddof=1)) if len(finite) > 1 else np.nan
    return {
        "mean": float(finite.mean()) if len(finite) else np.nan,
        "standard_error": sd / max(len(finite), 1) ** 0.5,
        "sd": sd,
        "median": float(np.median(finite)) if len(finite) else np.nan,
    }
