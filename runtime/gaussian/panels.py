"""Gauss-Legendre panels for a standard normal, and their refinement until a function is resolved on them."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from cumulantnet.runtime.gaussian.averages import REACH, density
from cumulantnet.runtime.gaussian.resolution import resolution, values_at
from cumulantnet.runtime.networks.activations import ActivationFunction

NODES = 16
ACCURACY = 1e-6  # of the activation's standard deviation
_AIM = ACCURACY / 10
_ROUNDING = 1e-14
_REACHES = (REACH, 20.0, 37.0)  # beyond the last, the density underflows
_MOST_PANELS, _MOST_ROUNDS = 3000, 20
_PROBES = (1e-6, 1 - 1e-6)  # not on the ends, where a declared jump may lie


@functools.lru_cache(maxsize=16)
def legendre_rule(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """Nodes and weights on (0, 1); the nodes and probes; and from values there to the interpolant's misses."""
    nodes, weights = legendre.leggauss(NODES)
    to_probes = legendre.legvander(2 * np.array(_PROBES) - 1, NODES - 1) @ np.linalg.inv(
        legendre.legvander(nodes, NODES - 1)
    )
    parts = (nodes + 1) / 2, weights / 2, np.append((nodes + 1) / 2, _PROBES), np.vstack([to_probes.T, -np.eye(2)])
    return tuple(torch.tensor(part, dtype=dtype, device=device) for part in parts)


def even_ends(most: int, like: Tensor, reach: float = REACH) -> Tensor:
    """Panels that follow the waves of He_k up to k = `most`."""
    count = math.ceil((math.ceil(math.sqrt(most)) + 5) * reach / REACH) + 1
    return torch.linspace(-reach, reach, count, dtype=like.dtype, device=like.device)


def breaks_in_reach(function: ActivationFunction, mean: Tensor, std: Tensor, reach: float = REACH) -> Tensor:
    breaks = resolution(function, mean.dtype, mean.device).breaks
    lowest, highest = (mean - reach * std).nan_to_num().min(), (mean + reach * std).nan_to_num().max()
    return breaks[(breaks > lowest) & (breaks < highest)]


def _merged(even: Tensor, own: Tensor, reach: Tensor | float) -> Tensor:
    return torch.cat([even.expand(len(own), -1), own], dim=1).clamp(-reach, reach).sort(dim=1).values  # type: ignore[arg-type]


def panel_rule(even: Tensor, own: Tensor, reach: Tensor | float = REACH) -> tuple[Tensor, Tensor]:
    """Nodes and weights (units, nodes), on panels that end at `even` and at each unit's `own` ends."""
    nodes, weights, _, _ = legendre_rule(own.dtype, own.device)
    ends = _merged(even, own, reach)[..., None]
    lengths = ends.diff(dim=1)
    u = torch.addcmul(ends[:, :-1], lengths, nodes).flatten(1)
    return u, (lengths * weights).flatten(1) * density(u)


class Survey(NamedTuple):
    """A function on each unit's panels. Errors are in units of the function, and rounding is taken off them."""

    ends: Tensor  # (units, panels + 1)
    shift: Tensor
    deviation: Tensor
    moment: Tensor  # of the highest even power about the shift, in units of the deviation
    errors: Tensor  # (units, panels)
    rounding: Tensor
    is_cut_short: Tensor  # the function grows so fast that the tails count

    def exceeds(self, error: Tensor, share: float = _AIM) -> Tensor:
        return error > share * self.deviation + self.rounding

    @property
    def is_inaccurate(self) -> Tensor:
        return self.exceeds(self.errors.sum(1), ACCURACY) | self.is_cut_short | ~self.deviation.isfinite()


def _survey(function: ActivationFunction, mean: Tensor, std: Tensor, ends: Tensor, power: int) -> Survey:
    _, node_weights, places, misses = legendre_rule(mean.dtype, mean.device)
    lengths = ends.diff(dim=1)[..., None]
    u = torch.addcmul(ends[:, :-1, None], lengths, places)
    values = values_at(function, torch.addcmul(mean[:, None, None], std[:, None, None], u))
    weights = lengths * node_weights * density(u[..., :NODES])
    shift = (weights * values[..., :NODES]).sum((1, 2))
    values = values - shift[:, None, None]
    deviation = (weights * values[..., :NODES] * values[..., :NODES]).sum((1, 2)).sqrt()
    variation = resolution(function, mean.dtype, mean.device).variation
    rounding = _ROUNDING * (shift.abs() + 10 * variation + deviation * mean.abs() / std)

    sizes = values.abs() / (deviation + rounding).clamp(min=1e-300)[:, None, None]
    leverage = weights * sizes[..., :NODES] ** (power - 1)
    moment = (leverage * sizes[..., :NODES]).sum((1, 2))
    masses = weights.sum(2) + leverage.sum(2) / moment.clamp(min=1)[:, None]
    errors = (values @ misses).abs().sum(2) * masses / 2
    edge = torch.maximum(sizes[:, 0, NODES], sizes[:, -1, -1]) ** power * density(ends[:, 0])
    return Survey(ends, shift, deviation, moment, errors, rounding, edge > _AIM**2 * moment.clamp(min=1))


def refined_survey(function: ActivationFunction, mean: Tensor, std: Tensor, power: int) -> Survey:
    """Widen each unit's reach while its tails count, then quarter the worst panels until the aim is met."""
    reach, is_short = torch.zeros_like(mean), torch.ones_like(mean, dtype=torch.bool)
    for farthest in _REACHES:
        reach = reach.masked_fill(is_short, farthest)
        own = (breaks_in_reach(function, mean, std, farthest) - mean[:, None]) / std[:, None]
        survey = _survey(function, mean, std, _merged(even_ends(9, mean, farthest), own, reach[:, None]), power)
        if not (is_short := survey.is_cut_short).any():
            break
    for _ in range(_MOST_ROUNDS):
        panels, is_rough = survey.errors.shape[1], survey.exceeds(survey.errors.sum(1))
        if not is_rough.any() or panels + 3 > _MOST_PANELS:
            break
        counts = survey._replace(deviation=survey.deviation[:, None], rounding=survey.rounding[:, None])
        count = int(counts.exceeds(survey.errors * panels)[is_rough].sum(1).max())
        worst = survey.errors.topk(max(1, min(count, (_MOST_PANELS - panels) // 3)), dim=1).indices
        starts, stops = survey.ends.gather(1, worst), survey.ends.gather(1, worst + 1)
        inner = [starts.lerp(stops, share) for share in (0.25, 0.5, 0.75)]
        survey = _survey(function, mean, std, torch.cat([survey.ends, *inner], 1).sort(dim=1).values, power)
    return survey
