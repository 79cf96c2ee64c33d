"""Gaussian mixtures that say how much of each sample belongs to each component of its class."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cumulantnet.runtime.chunks import Chunk
from cumulantnet.runtime.power_sums import Floats

_MOST_DIRECTIONS = 64  # a step of EM costs their square, and weak directions tell no clusters apart
_SUBSAMPLE_ENTRIES = 2**21
_SUBSAMPLE_ROWS = 16384
_NEGLIGIBLE_SHARE = 1e-6
_CHEAP_STEP = 1e7  # operations


@dataclass(frozen=True)
class Mixture:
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


def fit_mixture(samples: Floats, components: int, seed: int) -> Mixture | None:
    """EM from a k-means start. Components never outnumber distinct samples; None stands for one."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    components = min(components, len(np.unique(samples, axis=0)))
    if components == 1:
        return None
    centre = samples[0] + (samples - samples[0]).mean(0)
    _, strengths, directions = np.linalg.svd(samples - centre, full_matrices=False)
    used = min(_MOST_DIRECTIONS, int((strengths > 1e-8 * strengths[0]).sum()))
    # Unit variance along the strongest direction, so that the data's units do not matter to EM.
    axes = directions[:used].T * (len(samples) ** 0.5 / strengths[0])
    model = GaussianMixture(
        components,
        tol=1e-4 * used,
        max_iter=200,
        n_init=4 if len(samples) * components * used**2 < _CHEAP_STEP else 1,
        random_state=np.random.RandomState(np.random.MT19937(seed)),
    )
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", ConvergenceWarning
        )  # any shares give a valid description of the class
        model.fit((samples - centre) @ axes)
    return Mixture(centre, axes, model)
