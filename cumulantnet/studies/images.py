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
from cumulantnet.studies.reporting import ACCURACY
from cumulantnet.studies.study import Context
from cumulantnet.sweeps.results import Sweep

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


def training_set(context: Context) -> tuple[NDArray[Any], NDArray[Any]]:
    return _load(*_source(context))[0].train


def data_name(context: Context) -> str:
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
    model, reason = cn.mlp([len(pixels), *[width] * depth, targets.shape[1]], seed=seed), ""
    as_published: dict[str, Any] = {"scale": False, "check": False}
    try:
        if method == "samples":
            cn.fit_samples(model, samples[:, pixels], targets, steps=1200, batch_size=100, seed=seed, **as_published)
        else:
            cn.fit(model, _statistics((quick, folder), method, tuple(pixels)), steps=1200, truncation=2, **as_published)
    except (cn.DivergenceError, cn.ValidityError) as error:
        reason = str(error)
    return {ACCURACY: 100 * tasks.accuracy(model, test_samples[:, pixels], test_labels), "diverged": reason}


def image_sweep(
    context: Context,
    methods: Sequence[str],
    sizes: Sequence[tuple[int, int]],
    removed: Sequence[float] = (0.0,),
) -> Sweep:
    source = _source(context)
    settings = [
        {"method": method, "depth": depth, "width": width, "removed": fraction}
        for method in methods
        for depth, width in dict.fromkeys(sizes)
        for fraction in removed
    ]
    return context.sweep(functools.partial(image_run, *source, _load(*source)[1]), settings, context.seeds(10, 2))


def gallery(rows: Mapping[str, NDArray[Any]]) -> Figure:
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
