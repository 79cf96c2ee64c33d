"""The indices of a network with one hidden layer and Gaussian input, by diagrams."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import comb
from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import tracked
from cumulantnet._support.gaussian_averages import Numbers, VertexError, on_host
from cumulantnet._support.gaussian_pairs import relu_pair_rows
from cumulantnet._support.gaussian_vertices import dress, integrated
from cumulantnet._support.torch_series import series
from cumulantnet.runtime.frontend.maps import Operator
from cumulantnet.runtime.frontend.network import Activation, read_network
from cumulantnet.runtime.frontend.stacks import read_stack
from cumulantnet.runtime.gaussian.requests import request_for
from cumulantnet.runtime.networks.activations import named_function
from cumulantnet.runtime.prediction.sensitivity.conditioning import Conditioning, Indices, shares
from cumulantnet.runtime.sampling.forward import require_finite_parameters

_EDGE_TOLERANCE = 1e-7  # of the product of two units' standard deviations
_SMOOTH_TERMS, _MOST_TERMS = 96, 256  # the latter reach the correlation 0.98 of ReLUs, where a closed form holds
_WIDE = 2.0  # a variance beyond which the shorter table seldom suffices
_LENGTHS = (3, 6, 10, 16, 24, 40, 64, 96, 160, 256)
_PICKED_COST = 6  # of a term for an entry that is picked out, over that of a term for all
_MOST_EXACT_ENTRIES, _ENTRIES_AT_ONCE = 2**29, 2**18


def exact_copies(model: nn.Module, shape: Sequence[int], conditioning: Conditioning) -> Indices | None:
    """For one hidden layer of activations, or none."""
    width = len(conditioning.mean)
    try:
        network: list[Any] = read_stack(model, tuple(shape), width) or read_network(model, width, shape)
    except CumulantNetError:
        return None
    if len(network) == 1:
        network += [Activation(named_function("polynomial", 0, 1), _outputs(network[0], width)), None]
    if len(network) > 3 or type(network[1]) is not Activation:
        return None
    if conditioning.count * (network[1].units + network[1].bypass) ** 2 > _MOST_EXACT_ENTRIES:
        return None
    try:
        with np.errstate(all="ignore"):
            return ExactCopies(model, network, conditioning)
    except (VertexError, CumulantNetError):
        return None


def _outputs(step: Any, inputs: int) -> int:
    return step.outputs if isinstance(step, Operator) else inputs if step.weight is None else len(step.weight)


def _matrix(step: Any, inputs: int) -> tuple[Numbers, Numbers]:
    step = step.as_matrix() if isinstance(step, Operator) else step
    weight = np.eye(inputs) if step is None or step.weight is None else on_host(step.weight.double()).copy()
    return weight, np.zeros(len(weight)) if step is None or step.bias is None else on_host(step.bias.double())


class ExactCopies(Indices):
    """The copies of a hidden layer are joined by one summed edge, whose vertices do not depend on the set."""

    method = "diagrams, which are exact here"

    def __init__(self, model: nn.Module, network: Sequence[Any], conditioning: Conditioning) -> None:
        first, vertex, last = network
        weight, bias = _matrix(first, len(conditioning.mean))
        self._readout, self._conditioning = _matrix(last, len(weight))[0], conditioning
        self._loads, mean = conditioning.loads(weight), weight @ conditioning.mean + bias
        if not np.isfinite(self._loads.sum() + mean.sum() + self._readout.sum()):
            require_finite_parameters(model)
        variance = np.square(self._loads).sum(1)
        for terms in (
            (_MOST_TERMS,) if vertex.function.kinks or variance.max() > _WIDE else (_SMOOTH_TERMS, _MOST_TERMS)
        ):
            request = request_for(vertex.function, len(mean), vertex.bypass, (2, 0, 1), terms)
            self._dressing = dress(request, np, mean[None], np.diag(variance)[None])
            self._variance, self._hermite = self._dressing.found.values[1, 0], self._dressing.found.hermite[0]
            # By Parseval, the share of each unit's variance that so many terms leave.
            rest = shares((self._variance - np.square(self._hermite).cumsum(0)).clip(0), self._variance).max(1)
            if rest[-1] < _EDGE_TOLERANCE:
                break
        self._loads = self._loads / self._dressing.scale[:, None]
        lengths = np.array([length for length in _LENGTHS if length <= terms])
        # The correlation up to which each length suffices.
        self._reaches = (_EDGE_TOLERANCE / np.maximum(rest[lengths - 1], 1e-300)) ** (1 / (lengths + 1))
        self._reaches = np.maximum.accumulate(self._reaches)
        self._lengths, alone = lengths, np.eye(conditioning.count, dtype=bool)
        self._sobol = self._closed(np.concatenate([np.ones_like(alone[:1]), alone, ~alone]))

    def _closed(self, sets: Numbers) -> Numbers:
        """Var(E[y | x_S]) as (sets, outputs)."""
        found = np.empty((len(sets), len(self._readout)))
        is_single = sets @ np.bincount(self._conditioning.owners) == 1
        for place in np.flatnonzero(is_single):
            if (single := self._along_one(sets[place])) is None:
                is_single[place] = False
            else:
                found[place] = single
        others, step = (
            np.flatnonzero(~is_single),
            max(_ENTRIES_AT_ONCE // len(self._loads) // max(self._loads.shape), 1),
        )
        for places in tracked([others[start : start + step] for start in range(0, len(others), step)], "Summing edges"):
            shared = torch.from_numpy(self._conditioning.shared(self._loads, sets[places]))
            edges = self._edges(on_host((shared @ torch.from_numpy(self._loads.T)).clamp_(-1, 1)))
            found[places] = ((edges @ self._readout.T) * self._readout.T).sum(1)
        return found

    def _along_one(self, known: Numbers) -> Numbers | None:
        """One input gives a correlation of rank 1, so each term of the series is a square. None if that is too slow."""
        shared = self._conditioning.shared(self._loads, known[None])[0]
        load = shared @ shared[np.square(shared).sum(1).argmax()]
        load /= max(math.sqrt(load.max()), 1e-150)
        if (level := self._reaches.searchsorted(load.max() ** 2)) == len(self._lengths):
            return None
        powers = np.broadcast_to(load, (self._lengths[level], len(load))).cumprod(0)
        found: Numbers = np.square((self._hermite[: len(powers)] * powers) @ self._readout.T).sum(0)
        return found

    def _edges(self, rho: Numbers) -> Numbers:
        """Most entries need few terms. The others get more, and the closest pairs a closed form or an integral."""
        size, lengths = abs(rho), self._lengths
        counts = np.bincount(self._reaches.searchsorted(size.ravel()[::7]), minlength=len(lengths) + 1)[:-1]
        picked = (counts * lengths)[::-1].cumsum()[::-1] - counts * lengths
        bulk = (lengths * counts.sum() + _PICKED_COST * picked).argmin()
        rows = torch.from_numpy(self._hermite[: lengths[bulk]]).expand(len(rho), -1, -1)
        edges = on_host(series(torch.from_numpy(rho), rows, rows))
        sets, r, s = np.nonzero((size > self._reaches[bulk]) & np.tri(rho.shape[1], dtype=bool))
        near, total = rho[sets, r, s], np.empty(len(r))
        levels = self._reaches.searchsorted(abs(near))
        for level in np.unique(levels[levels < len(lengths)]):
            chosen, table = np.flatnonzero(levels == level), self._hermite[: lengths[level]].T.copy()
            for part in np.split(chosen, range(1024, len(chosen), 1024)):
                powers = on_host(torch.from_numpy(near[part, None]).expand(-1, lengths[level]).cumprod(1))
                total[part] = np.einsum("pk,pk,pk->p", table[r[part]], table[s[part]], powers)
        is_plain = ((r == s) & (near > 1 - 1e-14)) | (self._variance[r] * self._variance[s] == 0)
        total[is_plain] = np.sqrt(self._variance[r] * self._variance[s])[is_plain]
        if (is_close := ~is_plain & (levels == len(lengths))).any():
            total[is_close] = self._close(np.stack([r, s])[:, is_close], near[is_close])
        edges[sets, r, s] = edges[sets, s, r] = total
        return edges

    def _close(self, pairs: Numbers, rho: Numbers) -> Numbers:
        dressing = self._dressing
        slopes = dressing.request.of_units(lambda function: math.nan if function.slope is None else function.slope)
        is_relu, found = ~np.isnan(slopes[pairs]).any(0), np.empty(len(rho))
        units = pairs[:, is_relu]
        bend = relu_pair_rows(np, dressing.mean[units] / dressing.scale[units], rho[is_relu])[0] if units.size else 0
        found[is_relu] = bend * ((1 - slopes) * dressing.scale)[units].prod(0)
        found[is_relu] += rho[is_relu] * self._hermite[0, units].prod(0)
        if not is_relu.all():
            found[~is_relu] = integrated(dressing, pairs[:, ~is_relu], rho[~is_relu], (1, 1))[0]
        return found

    def sobol(self) -> tuple[Numbers, Numbers, float]:
        variance, (alone, others) = self._sobol[0], np.split(self._sobol[1:], 2)
        return shares(alone, variance).clip(0, 1), shares(variance - others, variance).clip(0, 1), 0.0

    def shapley(self, error: float) -> tuple[Numbers, float]:
        count = self._conditioning.count
        sets = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)
        # A set counts for each member by the orders in which that one came last, and likewise against the others.
        weights = np.where(sets, 1, -1) / (count * comb(count - 1, sets.sum(1, keepdims=True) - sets))
        with np.errstate(all="ignore"):
            return shares(weights.T @ self._closed(sets), self._sobol[0]).clip(0, 1), 0.0
