"""Sign correlations of a hidden layer of any network: measured from samples, or predicted from statistics."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.machines._checks import whole
from cumulantnet.machines._sobol import Floats, checked_points, mean_and_error

if TYPE_CHECKING:
    from torch import nn

    from cumulantnet.runtime.statistics.cumulants import Cumulants
    from cumulantnet.runtime.statistics.statistics import Statistics

UnitSets = tuple[tuple[int, ...], ...]

_DEFAULT_UNITS = 8


@dataclass(frozen=True, eq=False)
class SignCorrelations:
    """For each set of units, the mean product of the signs of their fields, and its standard error."""

    sets: UnitSets
    values: Floats
    error: Floats


def measure_signs(
    model: nn.Module,
    samples: Any,
    sets: Iterable[Iterable[int]] | None = None,
    *,
    layer: int = 0,
    input_shape: Sequence[int] | None = None,
) -> SignCorrelations:
    """Eq. 1 for any network: the mean product of the signs of some hidden units' fields, over `samples`.

    A unit's field is its value before the activation, and sign(0) is +1. `layer` counts the activations and
    `sets` the units, both from 0, as in [(0,), (0, 1), (2, 5, 7)]. The default is the first 1, 2, .. 8 units.
    """
    from cumulantnet.machines._fields import HiddenLayer, sample_matrix

    matrix, shape = sample_matrix(samples)
    hidden = HiddenLayer(model, matrix.shape[1], layer, shape if input_shape is None else input_shape)
    chosen = _checked_sets(sets, hidden.units)
    odd = np.zeros(len(chosen))
    for negative in hidden.negative_fields(matrix):
        odd += [np.logical_xor.reduce(negative[list(units)]).sum() for units in chosen]
    values = 1 - 2 * odd / len(matrix)
    # Samples that all agree prove no certainty: they get the error that one dissenter would give.
    error = np.maximum(np.sqrt((1 - values**2) / (len(matrix) - 1)), 2 / len(matrix))
    return SignCorrelations(chosen, values, error)


def predict_signs(
    model: nn.Module,
    statistics: Cumulants | Statistics,
    sets: Iterable[Iterable[int]] | None = None,
    *,
    layer: int = 0,
    input_shape: Sequence[int] | None = None,
    points: int = 2**16,
    seed: int = 0,
) -> SignCorrelations:
    """What `measure_signs` gives if the layer's fields are Gaussian within each group of `statistics`.

    That is exact for the first layer with Gaussian or mixture input. Sets of one or two units have closed
    forms; larger ones are integrated over `points` quasi-random points, and `error` is that integral's error
    alone.
    """
    from cumulantnet.machines._fields import HiddenLayer, groups_of
    from cumulantnet.machines._orthants import sign_product

    points, seed = checked_points(points), whole(seed, "seed", 0)
    cumulants, weights = groups_of(statistics)
    hidden = HiddenLayer(model, cumulants.width, layer, input_shape)
    chosen = _checked_sets(sets, hidden.units)
    means, covs = hidden.gaussian_fields(cumulants)
    replicas = [
        weights
        @ np.array(
            [
                sign_product(mean[list(units)], cov[np.ix_(units, units)], points, seed)
                for mean, cov in zip(means, covs, strict=True)
            ]
        )
        for units in chosen
    ]
    return SignCorrelations(chosen, *mean_and_error(np.array(replicas).T))


def _checked_sets(sets: Iterable[Iterable[int]] | None, units: int) -> UnitSets:
    if sets is None:
        return tuple(tuple(range(n + 1)) for n in range(min(units, _DEFAULT_UNITS)))
    try:
        chosen = tuple(tuple(whole(unit, "a unit's number", 0) for unit in members) for members in sets)
    except TypeError:
        raise CumulantNetError(f"sets must be a list of sets of units, such as [(0, 1)], not {sets!r}") from None
    if not chosen or not all(chosen):
        raise CumulantNetError("give at least one set, and at least one unit in each")
    for members in chosen:
        if max(members) >= units:
            raise CumulantNetError(f"the layer has the units 0 to {units - 1}, and no unit {max(members)}")
        if len(set(members)) < len(members):
            raise CumulantNetError(f"the set {members} names a unit twice")
    return chosen
