"""Networks on MNIST or, in a quick run, on the 8 x 8 digits that come with scikit-learn."""

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import cumulantnet as cn
from cumulantnet import plots, tasks
from cumulantnet.runtime.statistics.packing import packed_size
from cumulantnet.studies.study import ACCURACY, Context, Finding, averaged, depth_and_width, grid, save_sweep, trend
from cumulantnet.sweeps.results import Sweep

_BIAS_STD = 0.0  # Chapter 6 states none. With the 0.75 of Section 2.4, accuracy does not grow with depth.
# What `estimate` is asked for. The 8 x 8 digits have too few pixels and samples for the full sizes.
_DESCRIPTIONS: dict[str, dict[str, Any]] = {
    "classes": {},
    "order 4, rank 20": {"order": 4, "rank": 20},
    "order 4, rank 50": {"order": 4, "rank": 50},
    "4 components, rank 20": {"components": 4, "rank": 20},
    "16 components, rank 50": {"components": 16, "rank": 50},
}


@functools.lru_cache(maxsize=1)
def _load(quick: bool, folder: str | None) -> tuple[tasks.DataTask, int]:
    dataset = tasks.digits() if quick else tasks.mnist(folder)
    checksum = 0
    for array in (*dataset.train, *dataset.test):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return dataset, checksum


def _source(context: Context) -> tuple[bool, str | None]:
    folder = None if context.quick or context.data_dir is None else str(Path(context.data_dir).resolve())
    return context.quick, folder


def _training_set(context: Context) -> tuple[NDArray[Any], NDArray[Any]]:
    return _load(*_source(context))[0].train


def _data_name(context: Context) -> str:
    return context.size("MNIST", "8 x 8 digits")


def kept_pixels(pixels: int, removed: float, seed: int) -> NDArray[np.intp]:
    """Pixels drawn with a Gaussian weight of variance 0.1 around the centre of [-1, 1]^2 (Section 9.2)."""
    profile = np.exp(-(np.linspace(-1, 1, math.isqrt(pixels)) ** 2) / 0.2)
    weights = np.outer(profile, profile).ravel()
    count = round(pixels * (1 - removed))
    return np.sort(np.random.default_rng(seed).choice(pixels, count, replace=False, p=weights / weights.sum()))


@functools.lru_cache(maxsize=1)
def _statistics(source: tuple[bool, str | None], method: str, pixels: tuple[int, ...]) -> cn.Statistics:
    samples, labels = _load(*source)[0].train
    return cn.estimate(samples[:, pixels], labels, **_DESCRIPTIONS[method])


def image_run(
    quick: bool,
    folder: str | None,
    checksum: int,
    bias_std: float,
    seed: int,
    method: str,
    depth: int,
    width: int,
    removed: float,
) -> dict[str, Any]:
    """1200 steps, on batches of 100 or on statistics. The checksum ties a stored run to its data."""
    dataset, found = _load(quick, folder)
    if found != checksum:
        raise cn.CumulantNetError(f"a worker found other images in {folder} than the command did")
    (samples, labels), (test_samples, test_labels) = dataset.train, dataset.test
    pixels = kept_pixels(samples.shape[1], removed, seed) if removed else np.arange(samples.shape[1])
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    model, reason = cn.mlp([len(pixels), *[width] * depth, targets.shape[1]], seed=seed, bias_std=bias_std), ""
    as_published: dict[str, Any] = {"scale": False, "check": False}
    try:
        if method == "samples":
            cn.fit_samples(model, samples[:, pixels], targets, steps=1200, batch_size=100, seed=seed, **as_published)
        else:
            cn.fit(model, _statistics((quick, folder), method, tuple(pixels)), steps=1200, truncation=2, **as_published)
    except (cn.DivergenceError, cn.ValidityError) as error:
        reason = str(error)
    return {ACCURACY: 100 * tasks.accuracy(model, test_samples[:, pixels], test_labels), "diverged": reason}


def _image_sweep(
    context: Context, methods: Sequence[str], sizes: Sequence[tuple[int, int]], removed: Sequence[float] = (0.0,)
) -> Sweep:
    source = _source(context)
    settings = grid(sizes, method=methods, removed=removed)
    run = functools.partial(image_run, *source, _load(*source)[1], _BIAS_STD)
    return context.sweep(run, settings, context.seeds(10, 2))


def _gallery(rows: Mapping[str, NDArray[Any]]) -> Figure:
    """One named row of square images for each (count, pixels) array."""
    columns = len(next(iter(rows.values())))
    figure, axes = plots.panels(len(rows), columns, size=(0.95, 0.95))
    images = np.concatenate(list(rows.values()))
    side = math.isqrt(images.shape[1])
    if side**2 != images.shape[1]:
        raise cn.CumulantNetError(f"the studies need square images, and these have {images.shape[1]} pixels")
    for ax, image in zip(axes, images, strict=True):
        ax.imshow(image.reshape(side, side), cmap="gray_r", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[])
    for ax, name in zip(axes[::columns], rows, strict=True):
        ax.set_ylabel(name, fontsize="small")
    return figure


_METHODS = ("samples", "classes")


def gap(context: Context) -> list[Finding]:
    """Chapter 6: MNIST learnt from class means and covariances, and the gap to learning from samples."""
    _draw_images(context)
    width, widths = context.size((100, (25, 50, 250)), (20, (10, 30)))
    sizes = [(depth, width) for depth in (1, 2, 3, 4)] + [(4, other) for other in widths]
    runs = _image_sweep(context, _METHODS, sizes)
    save_sweep(context, "fig19", runs, ACCURACY)
    context.save_figure("fig19", depth_and_width(runs, ACCURACY, "method", width=width, depth=4))

    figure, axes = plots.panels(1, 2)
    findings, name = [], _data_name(context)
    for ax, x, (key, value) in zip(axes, ("depth", "width"), (("width", width), ("depth", 4)), strict=True):
        means = []
        for method in _METHODS:
            chosen = runs.where(method=method, **{key: value})
            findings.append(trend(f"{name}, {key} {value}, accuracy (%) on {method}", "grows", chosen, x, ACCURACY))
            rows = sorted(chosen.summary(ACCURACY), key=lambda row: (row["depth"], row["width"]))
            places, seeds = [row[x] for row in rows], rows[0]["seeds"]
            spread = np.array([row["sd"] for row in rows])
            ax.errorbar(places, spread, spread / np.sqrt(2 * max(seeds - 1, 1)), marker="o", capsize=3, label=method)
            means.append(np.array([row["mean"] for row in rows]))
        ax.set(xlabel=x, ylabel="standard deviation (points)", title=f"{key} {value}", xticks=places)
        ax.legend(fontsize="small")
        gaps = ", ".join(f"{gap:.1f}" for gap in means[0] - means[1])
        findings.append(Finding(f"The gap (points) over the same {x}s", "4 to 5", gaps, seeds))
    context.save_figure("fig20", figure)
    largest = max(row["sd"] for row in runs.summary(ACCURACY))
    best = runs.where(method="samples", depth=4, width=widths[-1])
    return [
        *findings,
        Finding("Largest standard deviation (points)", "below 0.5", f"{largest:.2f}", seeds),
        averaged(f"{name}, depth 4, width {widths[-1]}, on samples: accuracy (%)", "97.0", best),
    ]


def _draw_images(context: Context) -> None:
    samples, labels = _training_set(context)
    stats = cn.estimate(samples, labels)
    classes, first = np.unique(labels, return_index=True)
    drawn, groups = cn.sample(stats, 50 * len(classes))
    shown = min(3, len(classes) - 1)
    rows = {
        "examples": samples[first],
        "class means": stats.cumulants.mean.numpy(),
        f"Gaussian {shown}": drawn[groups == shown][: len(classes)].numpy(),
        f"real {shown}": samples[labels == shown][: len(classes)],
    }
    context.save_figure("fig16-18", _gallery(rows))


_REMOVED = (0.0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9)
_PUBLISHED = {"samples": "constant, then falls from 0.6", "classes": "rises slightly, then falls from 0.6"}


def pixel_removal(context: Context) -> list[Finding]:
    """Section 9.2: how many pixels can go, to make room for a fourth cumulant?"""
    samples, labels = _training_set(context)
    image = samples[np.argmax(labels == 3)]
    masks = np.array([np.isin(np.arange(image.size), kept_pixels(image.size, share, 0)) for share in _REMOVED])
    figure = _gallery({"kept pixels": masks, "image": masks * image})
    for ax, share in zip(figure.axes, _REMOVED, strict=False):
        ax.set_title(f"{share:.0%} removed", fontsize="x-small")
    context.save_figure("fig31", figure)

    runs = _image_sweep(context, list(_PUBLISHED), [(1, context.size(100, 20))], _REMOVED)
    save_sweep(context, "fig32", runs, ACCURACY)
    figure, (ax,) = plots.panels()
    plots.sweep(runs, "removed", ACCURACY, by="method", ax=ax).set_xlabel("fraction of pixels removed")
    context.save_figure("fig32", figure)

    name, kept = _data_name(context), int(masks[_REMOVED.index(0.6)].sum())
    memory = f"{4e-9 * kept**4:.3g} dense, {4e-9 * packed_size(kept, 4):.3g} packed"
    return [
        *(
            trend(f"{name}, accuracy (%) on {method}", published, runs.where(method=method), "removed", ACCURACY)
            for method, published in _PUBLISHED.items()
        ),
        Finding(f"{name}, 60% removed: one fourth cumulant in float32 (GB)", "38.4", memory),
    ]


def gap_closed(context: Context) -> list[Finding]:
    """Beyond the thesis: fourth cumulants in a principal subspace, and mixtures, close the gap on MNIST."""
    richer = context.size(
        ["order 4, rank 20", "order 4, rank 50", "16 components, rank 50"],
        ["order 4, rank 20", "4 components, rank 20"],
    )
    methods, width = ["samples", "classes", *richer], context.size(100, 20)
    runs = _image_sweep(context, methods, [(1, width)])
    save_sweep(context, "gap", runs, ACCURACY)
    title = f"{_data_name(context)}, depth 1, width {width}"
    rows = runs.summary(ACCURACY)
    figure, (ax,) = plots.panels(size=(5.5, 2.6))
    ax.errorbar(
        [row["mean"] for row in rows], methods, xerr=[row["standard_error"] for row in rows], fmt="o", capsize=3
    )
    ax.axvline(rows[0]["mean"], color="grey", linestyle="--", linewidth=1)
    ax.set(xlabel=ACCURACY, title=title, ylim=(len(methods) - 0.5, -0.5))
    context.save_figure("gap", figure)
    published = {"classes": "4 to 5 points below samples"}
    return [
        averaged(f"{title}, {method}: accuracy (%)", published.get(method, ""), runs.where(method=method))
        for method in methods
    ]
