"""An ensemble against depth, as three numbers a layer: by the series, and by sampled networks."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet._base.spec import EnsembleSpec
from cumulantnet._support.ensemble_chain import ChainState
from cumulantnet._support.ensemble_pairs import Network, Pairs
from cumulantnet.runtime.backends.kernels import ensemble_kernel
from cumulantnet.runtime.ensembles.ensemble import MOST_ORDER, WidthSeries
from cumulantnet.runtime.ensembles.fluctuations import terms_of
from cumulantnet.runtime.ensembles.sampling import sampled_kernels

_VARIANCE = (("zz", "zz"),)
_LAYERS_FOLLOWED, _REPLICATES = 256, 16


class Profile(NamedTuple):
    """Each is (..., layers), and a mean over the inputs, or over their pairs."""

    variance: Tensor  # of a unit
    correlation: Tensor  # of a unit between two inputs
    fluctuation: Tensor  # the standard deviation of the variance between networks, over its mean


def _profile(kernel: Tensor, spread: Tensor) -> Profile:
    """From the mean kernel (..., P, P) and the variance of its diagonal. Inputs of no variance are left out."""
    variance, count = kernel.diagonal(0, -2, -1), kernel.shape[-1]
    correlation = kernel / variance.sqrt()[..., None] / variance.sqrt()[..., None, :]
    pairs = correlation[..., ~torch.eye(count, dtype=torch.bool)]
    return Profile(variance.mean(-1), pairs.nanmean(-1), (spread.sqrt() / variance).nanmean(-1))


def _variance_terms(network: Network, order: int) -> tuple[Tensor, Tensor]:
    """(layers, order + 1, P) for the variance of each input's kernel, and (layers, P) for that at infinite width."""
    spec = EnsembleSpec(order, _VARIANCE)

    def read(states: Iterator[ChainState]) -> Tensor:
        return torch.stack([torch.cat([terms_of(s, spec)[:, 0, 0], s.fields.between("zz")[None]]) for s in states])

    found = Pairs(network, ensemble_kernel(spec), order, has_tangents=False).alone(read)
    return found[:, :-1], found[:, -1]


def profile_by_order(series: WidthSeries) -> Profile:
    """(orders, layers), through the highest order that any of the three needs."""
    network = series.network
    order = series.fluctuation_order(len(network.layers), _VARIANCE, MOST_ORDER, "the kernel's variance")
    with series.computing():
        kernels = Pairs(network, ensemble_kernel(EnsembleSpec(order, (("zz",),))), order, False).means(0)[:, 0]
        return _profile(kernels.cumsum(1).transpose(0, 1), _variance_terms(network, order)[0].cumsum(1).transpose(0, 1))


def sampled_profile(network: Network, count: int, seed: int) -> tuple[Profile, Profile]:
    """With its standard errors."""
    means, squares = [], []
    for replicate in range(_REPLICATES):
        batches = sampled_kernels(network, each := count // _REPLICATES, seed * _REPLICATES + replicate)
        sums = [(batch.sum(0), batch.diagonal(0, -2, -1).square().sum(0)) for batch in batches]
        means.append(torch.stack([first for first, _ in sums]).sum(0) / each)
        squares.append(torch.stack([second for _, second in sums]).sum(0) / each)

    def of(mean: Tensor, square: Tensor) -> Profile:
        return _profile(mean, (square - mean.diagonal(0, -2, -1) ** 2).clamp(min=0))

    mean, square = torch.stack(means), torch.stack(squares)
    return of(mean.mean(0), square.mean(0)), Profile(*(part.std(0) / _REPLICATES**0.5 for part in of(mean, square)))


def greatest_depth(network: Network) -> int | None:
    """For a network of equal layers: up to which depth the kernel's leading variance stays below its square.

    At criticality that ratio grows in proportion to depth, so far depths follow from its last slope.
    """
    terms, kernel = _variance_terms(network._replace(layers=[network.layers[0]] * _LAYERS_FOLLOWED), 1)
    ratio = (terms[:, 1] / kernel**2).nanmean(1)
    if (ratio > 1 + 1e-9).any():
        return int((ratio > 1 + 1e-9).nonzero()[0]) - 1
    slope = float(ratio[-1] - ratio[-2])
    return _LAYERS_FOLLOWED + int((1 + 1e-9 - float(ratio[-1])) / slope) if slope > 0 else None
