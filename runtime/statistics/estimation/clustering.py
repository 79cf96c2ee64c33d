"""Gaussian mixtures that say how much of each sample belongs to each component of its class."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulantnet.runtime.statistics.disclosure import Floats
from cumulantnet.runtime.statistics.estimation.chunks import Chunk

_MOST_DIRECTIONS = 64  # a step of EM costs their square, and weak directions tell no clusters apart
_SUBSAMPLE_ENTRIES = 2**21
_SUBSAMPLE_ROWS = 16384
_NEGLIGIBLE_SHARE = 1e-6
_CHEAP_STEP = 1e7  # operations


@dataclass(frozen=True)
class FittedMixture:
    """scikit-learn's mixture `model`, fitted to (x - centre) @ axes."""

    centre: Floats
    axes: Floats
    model: Any

    def shares(self, samples: Floats) -> Floats:
        """(count, components). Rows sum to 1, so the components add up to the class's moments exactly."""
        shares: Floats = self.model.predict_proba((samples - self.centre) @ self.axes)
        shares[shares < _NEGLIGIBLE_SHARE] = 0  # most samples then cost time in a few components only
        shares /= shares.sum(1, keepdims=True)
        return shares


def subsample_rows(width: int, components: int) -> int:
    return max(min(_SUBSAMPLE_ROWS, _SUBSAMPLE_ENTRIES // width), 100 * components)


def subsamples(chunks: Iterable[Chunk], rows: int, seed: int) -> dict[Any, Floats]:
    """For each class, a uniform choice of at most `rows` samples: those that draw the lowest random keys."""
    generator = np.random.default_rng(seed)
    kept: dict[Any, Floats] = {}
    kept_keys: dict[Any, Floats] = {}
    for chunk in chunks:
        for label, new in chunk.classes():
            samples = np.concatenate([kept.get(label, new[:0]), new])
            keys = np.concatenate([kept_keys.get(label, []), generator.random(len(new))])
            lowest = np.sort(np.argpartition(keys, rows)[:rows]) if len(keys) > rows else slice(None)
            kept[label], kept_keys[label] = samples[lowest], keys[lowest]
    return kept


def fit_mixture(samples: Floats, components: int, seed: int, unit: Floats) -> FittedMixture | None:
    """EM from a k-means start. Components never outnumber distinct samples; None stands for one.

    Inputs are divided by their `unit`. Any further columns are targets, and get the spread of the widest input.
    """
    components = min(components, len(np.unique(samples, axis=0)))
    if components == 1:
        return None
    centre = samples[0] + (samples - samples[0]).mean(0)
    targets = len(centre) - len(unit)
    unit = np.pad(unit, (0, targets), constant_values=1)
    centred, stretch = (samples - centre) / unit, np.ones(len(centre))
    if targets and (spreads := centred.std(0))[:-targets].any():
        np.divide(spreads[:-targets].max(), spreads[-targets:], out=stretch[-targets:], where=spreads[-targets:] > 0)
        centred *= stretch
    _, strengths, directions = np.linalg.svd(centred, full_matrices=False)
    used = min(_MOST_DIRECTIONS, int((strengths > 1e-10 * strengths[0]).sum()))
    stds = strengths[:used] / len(samples) ** 0.5
    # The data's own distances suit inputs of one kind, such as pixels. Where fits are cheap, whitened ones
    # are tried too: they find clusters in a small input beside a large one.
    cheap = len(samples) * components * used**2 < _CHEAP_STEP
    fits = []
    for scales in [np.full(used, stds[0]), stds] if cheap else [np.full(used, stds[0])]:
        axes = directions[:used].T / scales
        model = _fitted(centred @ axes, components, seed, starts=3 if cheap else 1)
        log_likelihood = model.lower_bound_ - np.log(scales).sum()
        fits.append((log_likelihood, FittedMixture(centre, (stretch / unit)[:, None] * axes, model)))
    return max(fits, key=lambda fit: fit[0])[1]


def _fitted(points: Floats, components: int, seed: int, starts: int) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    state = np.random.RandomState(np.random.MT19937(seed))
    model = GaussianMixture(components, tol=1e-4 * points.shape[1], max_iter=200, n_init=starts, random_state=state)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # any shares give a valid description of the class
        return model.fit(points)
