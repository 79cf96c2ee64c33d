"""Plots of theory against samples, of decisions, of training and of sweeps.

Each draws on `ax`, or on a new figure, and returns the axes; `axes.figure.savefig(path)` writes the file.
Nothing here touches pyplot.
"""

import itertools
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.text import printable
from cumulantnet.runtime.analysis.densities import MOST_BINS, Density, as_array, finite_vector
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.statistics.labels import label_array, predicted_classes
from cumulantnet.sweeps.results import Sweep

if TYPE_CHECKING:
    from cumulantnet.runtime.prediction.sensitivity.indices import Sensitivity
    from cumulantnet.runtime.training.training import History

__all__ = ["decision_regions", "histogram", "panels", "sensitivity", "sweep", "training"]

_MOST_PANELS, _MOST_BARS = 1000, 20
# Okabe and Ito's palette, which readers with a colour deficiency can tell apart, and three more.
COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#555555",
    "#882255",
    "#999933",
    "#332288",
)
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv<>"


def panels(rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (4.4, 3.3)) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row. `size` is that of one panel, in inches."""
    require_at_most(whole_number(rows, "rows") * whole_number(columns, "columns"), _MOST_PANELS, "rows times columns")
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.set_prop_cycle(color=COLOURS)
    return figure, axes


def histogram(
    samples: ArrayLike | Tensor,
    theory: Density | Mapping[str, Density] | None = None,
    *,
    labels: ArrayLike | Tensor | None = None,
    bins: int = 100,
    ax: Axes | None = None,
) -> Axes:
    """A histogram of one output against densities, which a dict names.

    With `labels`, each class has its own histogram, and all together have the area 1. A density that is
    named like a class gets that class's colour and area. Far tails are out of view.
    """
    values = finite_vector(samples, "samples")
    classes = {"samples": np.ones(len(values), bool)} if labels is None else _classes(labels, len(values))
    ax = ax or panels()[1][0]
    if isinstance(bins, Integral):
        whole_number(bins, "bins", most=MOST_BINS)
    edges = np.histogram_bin_edges(values, bins, _bulk(values))
    margin = (edges[-1] - edges[0]) / 20
    points = np.linspace(edges[0] - margin, edges[-1] + margin, 600)
    curves = {"theory": theory} if isinstance(theory, Density) else {str(k): v for k, v in (theory or {}).items()}
    entries: dict[str, Any] = {}
    for (name, members), colour in zip(classes.items(), itertools.cycle(COLOURS)):
        heights = np.histogram(values[members], edges)[0] / (len(values) * np.diff(edges))
        entries[name] = ax.stairs(heights, edges, fill=True, color=colour, alpha=0.35)
        if name in curves:
            (line,) = ax.plot(points, members.mean() * curves.pop(name).pdf(points), color=colour)
            entries[name] = (entries[name], line)
    for (name, density), dashes in zip(curves.items(), itertools.cycle(_DASHES)):
        (entries[name],) = ax.plot(points, density.pdf(points), color="black", linestyle=dashes, linewidth=1.2)
    ax.set(xlabel="output", ylabel="density", xlim=points[[0, -1]])
    ax.locator_params(axis="x", nbins=6)
    _legend(ax, entries)
    return ax


def decision_regions(
    model: nn.Module | None,
    samples: ArrayLike | Tensor,
    labels: ArrayLike | Tensor,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Up to 1000 samples of two inputs, over the class that the model gives to each point of the plane."""
    points = as_array(samples, "samples")
    if points.ndim != 2 or points.shape[1] != 2 or not points.size or not np.isfinite(points).all():
        raise CumulantNetError(f"decision regions need finite samples of shape (count, 2), not {points.shape}")
    classes = _classes(labels, len(points))
    ax = ax or panels()[1][0]
    x, y = (np.linspace(low, high, 300) for low, high in zip(points.min(0), points.max(0), strict=True))
    if model is not None:
        decisions = _decisions(model, np.stack(np.meshgrid(x, y), -1).reshape(-1, 2))
        ax.imshow(
            decisions.reshape(len(y), len(x)) % len(COLOURS),
            cmap=ListedColormap(COLOURS), vmin=-0.5, vmax=len(COLOURS) - 0.5, alpha=0.22,
            extent=(x[0], x[-1], y[0], y[-1]), origin="lower", aspect="auto", interpolation="nearest",
        )  # fmt: skip
    shown = np.arange(len(points)) % -(-len(points) // 1000) == 0
    entries = {
        name: ax.scatter(points[members & shown, 0], points[members & shown, 1], s=4, color=colour)
        for (name, members), colour in zip(classes.items(), itertools.cycle(COLOURS))
    }
    ax.set(xlabel="$x_1$", ylabel="$x_2$")
    _legend(ax, entries, markerscale=2.5, loc="upper right")
    return ax


def training(*histories: "History", ax: Axes | None = None) -> Axes:
    """The loss of runs that follow one another, and how far the parameters move between snapshots.

    The movement, on a second axis, is drawn where `snapshot_every` was set.
    """
    if not histories or not all(len(history.loss) for history in histories):
        raise CumulantNetError("pass one or more histories, each with at least one step")
    ax = ax or panels()[1][0]
    losses = np.concatenate([history.loss for history in histories])
    ax.plot(losses, color=COLOURS[1], linewidth=0.8)
    if losses.min() > 0:
        ax.set_yscale("log")
    else:
        ax.set_yscale("symlog", linthresh=1, linscale=2)
        ax.locator_params(axis="y", numticks=8)
    ax.set_xlabel("step")
    ax.set_ylabel("loss", color=COLOURS[1])
    ends = np.cumsum([len(history.loss) for history in histories])
    for end in ends[:-1]:
        ax.axvline(end, color="grey", linestyle="--", linewidth=1)
    twin = None
    for history, end in zip(histories, ends, strict=True):
        if history.parameters is not None and len(history.parameters) > 1:
            change = np.linalg.norm(np.diff(history.parameters, axis=0), axis=1)
            twin = twin or ax.twinx()
            twin.plot(np.linspace(end - len(history.loss), end, len(change) + 1)[1:], change, color=COLOURS[0])
    if twin is not None:
        twin.set_ylabel("change of parameters", color=COLOURS[0])
        twin.set_ylim(bottom=0)
    return ax


def sweep(results: Sweep, x: str, y: str, *, by: str | Sequence[str] = (), ax: Axes | None = None) -> Axes:
    """The mean of the result `y` with its standard error, against the setting `x`; one line for each `by`.

    The legend counts the runs that diverged.
    """
    keys = [by] if isinstance(by, str) else list(by)
    lines: dict[str, list[dict[str, Any]]] = {}
    for row in results.summary(y):
        if missing := [key for key in (x, *keys) if key not in row]:
            raise CumulantNetError(f"the sweep has no setting {missing[0]!r}")
        name = ", ".join(row[key] if isinstance(row[key], str) else f"{key} {row[key]}" for key in keys)
        lines.setdefault(name or y, []).append(row)
    ax = ax or panels()[1][0]
    entries = {}
    styles = zip(itertools.cycle(COLOURS), itertools.cycle(_MARKERS))
    for (name, rows), (colour, marker) in zip(lines.items(), styles, strict=False):
        if len({str(row[x]) for row in rows}) < len(rows):
            raise CumulantNetError(f"several settings share a value of {x!r}: narrow with where(), or use by=")
        if all(isinstance(row[x], int | float) for row in rows):
            rows.sort(key=lambda row: row[x])
            places = [row[x] for row in rows]
        else:
            places = [_literal(str(row[x])) for row in rows]
        diverged = sum(row["diverged"] for row in rows)
        entries[f"{name} ({diverged} diverged)" if diverged else name] = ax.errorbar(
            places, [row["mean"] for row in rows], [row["standard_error"] for row in rows],
            color=colour, marker=marker, markersize=4, capsize=3, linewidth=1.2,
        )  # fmt: skip
    if all(isinstance(place, int) for place in places):
        ax.locator_params(axis="x", integer=True)
    ax.set(xlabel=_literal(x), ylabel=_literal(y))
    if keys or results.diverged:
        _legend(ax, entries)
    return ax


def sensitivity(result: "Sensitivity", output: int = 0, *, shapley: bool = False, ax: Axes | None = None) -> Axes:
    """Bars for one output's indices, with their standard errors: the 20 inputs of the largest total, from the top."""
    output = whole_number(output, "output", 0, len(result.first) - 1)
    kinds = {"first order": (result.first, result.error), "total": (result.total, result.error)}
    kinds |= {"Shapley": (result.shapley, result.shapley_error)} if shapley else {}
    shown = result.total[output].argsort(descending=True, stable=True)[:_MOST_BARS].tolist()
    ax, height = ax or panels(size=(4.4, max(3.3, 0.3 * len(shown))))[1][0], 0.8 / len(kinds)
    bars = {}
    for place, (kind, (shares, error)) in enumerate(kinds.items()):
        centres = np.arange(len(shown)) + height * (place + 0.5) - 0.4
        bars[kind] = ax.barh(centres, shares[output, shown].tolist(), height, xerr=error or None, color=COLOURS[place])
    ax.set_yticks(range(len(shown)), [_literal(printable(result.names[i])) for i in shown])
    ax.set(xlabel="share of the variance", xlim=(0, None), ylim=(len(shown) - 0.5, -0.5))
    _legend(ax, bars)
    return ax


def _bulk(values: NDArray[np.float64]) -> tuple[float, float]:
    """A deep polynomial network has outliers that would squeeze all else into one bin."""
    lowest, low, high, highest = np.quantile(values, [0.001, 0.03, 0.97, 0.999])
    reach = (high - low) / 2 or np.inf
    return max(lowest, low - reach), min(highest, high + reach)


def _classes(labels: ArrayLike | Tensor, count: int) -> dict[str, NDArray[np.bool_]]:
    array = label_array(labels)
    if array.shape != (count,):
        raise CumulantNetError(f"{count} samples need labels of shape ({count},), not {array.shape}")
    return {str(name): array == name for name in np.unique(array)}


def _decisions(model: nn.Module, points: NDArray[np.float64]) -> NDArray[np.int64]:
    like = next(model.parameters(), torch.empty(0))
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            outputs = [model.eval()(part) for part in torch.as_tensor(points).to(like).split(10_000)]
    except RuntimeError as error:
        raise CumulantNetError(f"the model does not take two inputs: {error}") from error
    finally:
        for module, mode in modes:
            module.training = mode
    return predicted_classes(torch.cat(outputs).reshape(len(points), -1)).cpu().numpy()


def _literal(text: str) -> str:
    """Matplotlib would read the text between two dollar signs as a formula."""
    return text.replace("$", r"\$")


def _legend(ax: Axes, entries: Mapping[str, Any], **options: Any) -> None:
    ax.legend(list(entries.values()), [_literal(name) for name in entries], fontsize="small", **options)
