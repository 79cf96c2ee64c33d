"""Pairs of units whose outputs are nearly proportional, for any activation but ReLU.

Variances are exact and the series is cut, so the variance of the difference of such twins would have a floor. They
get a longer series, or else the variance of their difference is integrated directly.
"""

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.gaussian.averages import Averages
from cumulantnet.runtime.gaussian.panels import NODES, breaks_in_reach, even_ends, panel_rule
from cumulantnet.runtime.gaussian.resolution import values_at
from cumulantnet.runtime.gaussian.series import NEGLIGIBLE, Array, SeriesArgument
from cumulantnet.runtime.networks.activations import ActivationFunction

TWIN_TOLERANCE = 0.01  # of the variance of the difference
_NODES_ACROSS = 12
_ENTRIES = 2**17  # nodes evaluated at once


def unresolved_twins(series: SeriesArgument, found: Averages, pairs: Array, terms: int, most: int) -> tuple[int, Array]:
    """A length from `terms` to `most` that serves the close pairs, and those that it does not serve."""
    groups, width, _ = series.cov.shape
    hermite, variance = found.hermite.numpy()[0], found.values.numpy()[1, 0]
    with np.errstate(all="ignore"):
        rho, std = series.correlations(pairs), np.sqrt(variance)
        rounding = NEGLIGIBLE * variance.reshape(groups, width).max(1)
        while True:
            roots = np.sqrt(np.maximum(variance - np.square(hermite[:terms]).sum(0), 0))
            whole, rest, size = std[pairs[0]] * std[pairs[1]], roots[pairs[0]] * roots[pairs[1]], np.abs(rho)
            bound = (size ** (terms + 1) * rest - rounding[pairs[0] // width]) / TWIN_TOLERANCE
            # Half the variance of the difference is what the covariance lacks of `whole`. No function of two
            # Gaussians is more closely correlated than they are, nor more so than its series at rho = 1 allows.
            doubtful = bound > np.maximum(1 - size, 0) * whole
            if doubtful.any():
                rows = hermite[:terms].reshape(terms, groups, width).swapaxes(0, 1)
                odd, even = ((part.mT @ part).ravel()[series.entries(pairs)] for part in (rows[:, ::2], rows[:, 1::2]))
                doubtful &= bound > whole - np.abs(np.sign(rho) * odd + even) - rest
            pairs, rho = pairs[:, doubtful], rho[doubtful]
            if terms == most or not len(rho):
                return terms, pairs
            terms = min(2 * terms, most)


def twin_correction(
    function: ActivationFunction,
    mean: Tensor,
    std: Tensor,
    series: SeriesArgument,
    found: Averages,
    pairs: Array,
    terms: int,
) -> Tensor:
    """To be added to the summed edge, (groups, units, units). Gradients hold it fixed."""
    across, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(_NODES_ACROSS))
    twins, correlations = torch.from_numpy(pairs), torch.from_numpy(series.correlations(pairs))
    even, breaks = even_ends(0, std), breaks_in_reach(function, mean[twins], std[twins])
    step = max(1, _ENTRIES // (_NODES_ACROSS * NODES * (len(even) + 2 * len(breaks))))
    corrections = []
    for units, rho in zip(twins.split(step, 1), correlations.split(step), strict=True):
        summed = (found.hermite[0, :terms, units].prod(1) * rho.expand(terms, -1).cumprod(0)).sum(0)
        # z = centre + slope u along the ridge of the two Gaussians, for each node across it: (2, pairs, across).
        size, sides = rho.abs().clamp(max=1)[:, None], torch.stack([torch.ones_like(rho), rho.sign()])
        reach = (sides * std[units])[..., None]
        centre = mean[units, None] + reach * ((1 - size) / 2).sqrt() * torch.stack([across, -across])[:, None]
        slope = (reach * ((1 + size) / 2).sqrt()).expand_as(centre)
        centre, slope = centre.reshape(2, -1, 1), slope.reshape(2, -1, 1)
        u, along = panel_rule(even, torch.cat(list((breaks - centre) / slope), 1))
        values = values_at(function, centre + slope * u).view(2, len(rho), -1)
        deviation = found.values[1, 0, units].sqrt()
        first, second = (values - found.shift[units, None]) / deviation[..., None]
        squares = (first - summed.sign()[:, None] * second).square().view_as(along)
        difference = (squares * along).sum(1).view(len(rho), -1) @ weights / weights.sum()
        corrections.append(summed.sign() * deviation.prod(0) * (1 - difference / 2) - summed)
    matrix = np.zeros(series.cov.size, series.cov.dtype)
    matrix[series.both_entries(pairs)] = torch.cat(corrections).numpy()
    return torch.from_numpy(matrix.reshape(series.cov.shape))
