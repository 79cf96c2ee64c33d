"""Covariances that rest on events too rare for a sample to show.

Widened noise meets such events in any dimension. If it finds outputs large enough to matter, their part of the
covariance is measured by sequential Monte Carlo: particles start in the widened noise and follow the outliers while
it narrows. That needs no gradient, and finds any number of events of any shape.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet._base.progress import progress
from cumulantnet.runtime.sampling.points import ENTRIES_AT_ONCE

_WIDENING, _PROBES = 3.0, 128
_FEWEST_EVENTS = 16  # effective ones, that a sample's variance must rest on
_TAIL = 30  # the tail begins at this multiple of the sampled variance
_PARTICLES, _STEPS, _MOVES, _PLAIN = 256, 16, 6, 2048
_SHORTEST_MOVE = 0.3
_FEWEST_STARTS = 24  # particles that began among the outliers; fewer may all die by chance
SAMPLES_A_ROUND = _PLAIN + _PARTICLES * (1 + _STEPS * (1 + _MOVES))

Deviations = Callable[[Tensor, Tensor], Tensor]
"""Normal numbers (groups, points, dimensions) and the numbers of the groups -> the outputs less their mean."""


class Covariance(NamedTuple):
    """With the relative standard errors of the matrix and of its trace."""

    cov: Tensor
    error: Tensor
    variance_error: Tensor


class RareEvents:
    """`outliers` is each group's largest squared deviation under the widened noise."""

    def __init__(self, deviations_of: Deviations, groups: Tensor, dimensions: int, outputs: int, seed: int) -> None:
        self._deviations_of, self._dimensions, self._outputs = deviations_of, dimensions, outputs
        self._generator = torch.Generator().manual_seed(seed)
        self.outliers = torch.zeros(int(groups.max()) + 1, dtype=torch.float64, device="cpu")
        wide = _WIDENING * self._normals(1, _PROBES)
        for part in self._batches(groups, _PROBES):
            self.outliers[part] = _squares(self._deviations(wide.expand(len(part), -1, -1), part)).amax(1)

    def unseen_share(self, groups: Tensor, variance: Tensor, count: int) -> Tensor:
        """What an outlier would add to the variance, if it were just rare enough for `count` samples to miss it."""
        return (self.outliers[groups] / (count * variance)).nan_to_num(0)

    def cast_doubt(self, groups: Tensor, variance: Tensor, fourth: Tensor, count: int) -> Tensor:
        """On the variance of `count` samples, whose squared deviations have the mean square `fourth`."""
        return (self.unseen_share(groups, variance, count) > 0.5) | (_FEWEST_EVENTS * fourth > count * variance**2)

    def covariance(self, groups: Tensor, variance: Tensor, tolerance: float, max_samples: int) -> Covariance:
        """Each group takes rounds until its variance is within `tolerance`. `variance` is the sampled one."""
        sums = variance.new_zeros(len(groups), self._outputs, self._outputs)
        noise, variance_noise, starts, rounds = variance.new_zeros(4, len(groups))
        with progress("Following rare events", len(groups)) as task:
            for batch in self._batches(torch.arange(len(groups), device="cpu"), _PARTICLES):
                left = batch
                while len(left) and rounds[left[0]] < max(1, max_samples // SAMPLES_A_ROUND):
                    *parts, started = self._round(groups[left], variance[left])
                    for total, part in zip((sums, noise, variance_noise), parts, strict=True):
                        total[left] += part
                    starts[left] += started
                    rounds[left] += 1
                    is_noisy = variance_noise[left].sqrt() > tolerance * total_variance(sums[left])
                    left = left[is_noisy | (starts[left] < _FEWEST_STARTS)]
                task.advance(len(batch))
        error = (noise.sqrt() / sums.norm(dim=(1, 2))).nan_to_num(1)
        variance_error = (variance_noise.sqrt() / total_variance(sums)).nan_to_num(1)
        return Covariance(sums / rounds[:, None, None], error, variance_error.where(starts >= _FEWEST_STARTS, 1))

    def _round(self, groups: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        """The covariance, its squared errors, and how many particles began among the outliers."""
        floor = torch.maximum(variance, 1e-30 * self.outliers[groups])[:, None].clamp(min=1e-300)

        def in_tail(squares: Tensor) -> Tensor:
            return squares / (squares + _TAIL * floor)

        first, deviations, weights, ancestors = self._annealed(groups, lambda each: each * in_tail(each) + floor)
        starts = (first > torch.minimum(self.outliers[groups, None] / 16, 10 * _TAIL * floor)).sum(1)
        found = _second_moment(deviations, weights * in_tail(_squares(deviations)), ancestors)
        for _ in range(_PLAIN // _PARTICLES):
            deviations = self._deviations(self._normals(len(groups), _PARTICLES), groups)
            bulk = _second_moment(deviations, (1 - in_tail(_squares(deviations))) / _PLAIN)
            found = [old + new for old, new in zip(found, bulk, strict=True)]
        return *found, starts

    def _annealed(self, groups: Tensor, size_of: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        """The first squared deviations; the last deviations, their weights under the true noise, and their ancestors.

        At the power a, the particles u follow N(u) size(u / sqrt(a))^a. So their weights depend on the output alone,
        and do not degenerate with the dimension. The steps shorten toward a = 1.
        """

        def at(normals: Tensor, power: float) -> tuple[Tensor, Tensor]:
            deviations = self._deviations(normals / math.sqrt(power), groups)
            return deviations, power * size_of(_squares(deviations)).log()

        powers = [1 - (1 - _WIDENING**-2) * (1 - step / _STEPS) ** 1.5 for step in range(_STEPS + 1)]
        normals = self._normals(len(groups), _PARTICLES)
        ancestors = torch.arange(_PARTICLES, device="cpu").expand(len(groups), -1)
        deviations, logs = at(normals, powers[0])
        first, gains = _squares(deviations), logs
        log_total = logs.new_zeros(len(groups), 1)
        for power, following in itertools.pairwise(powers):
            log_total += gains.logsumexp(1, keepdim=True) - math.log(_PARTICLES)
            chosen = self._resampled(gains)
            normals = normals.take_along_dim(chosen[..., None], 1)
            logs, ancestors = logs.gather(1, chosen), ancestors.gather(1, chosen)
            for _ in range(_MOVES):  # Crank-Nicolson moves, which keep the Gaussian in any dimension
                length = (_SHORTEST_MOVE ** self._uniform(*logs.shape, 1)).float()
                moved = (1 - length**2).sqrt() * normals + length * self._normals(*logs.shape)
                offered = at(moved, power)[1]
                accepted = self._uniform(*logs.shape).log() < offered - logs
                normals, logs = moved.where(accepted[..., None], normals), offered.where(accepted, logs)
            deviations, narrower = at(normals, following)
            gains, logs = narrower - logs, narrower
        return first, deviations, (log_total + gains - logs).exp() / _PARTICLES, ancestors

    def _resampled(self, log_weights: Tensor) -> Tensor:
        places = (torch.arange(_PARTICLES, device="cpu") + self._uniform(len(log_weights), 1)) / _PARTICLES
        return torch.searchsorted(log_weights.softmax(1).cumsum(1), places).clamp(max=_PARTICLES - 1)

    def _deviations(self, normals: Tensor, groups: Tensor) -> Tensor:
        """Far out, a root or a logarithm may leave its domain."""
        return self._deviations_of(normals, groups).cpu().double().nan_to_num(0, 0, 0).clamp(-1e70, 1e70)

    def _batches(self, groups: Tensor, points: int) -> tuple[Tensor, ...]:
        return torch.split(
            groups, max(1, 4 * ENTRIES_AT_ONCE // (points * max(points, self._dimensions, self._outputs)))
        )

    def _normals(self, *shape: int) -> Tensor:
        return torch.randn(*shape, self._dimensions, generator=self._generator, dtype=torch.float32, device="cpu")

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float64, device="cpu")


def total_variance(cov: Tensor) -> Tensor:
    return cov.diagonal(dim1=1, dim2=2).sum(1)


def _squares(deviations: Tensor) -> Tensor:
    return deviations.square().sum(2)


def _second_moment(deviations: Tensor, weights: Tensor, ancestors: Tensor | None = None) -> list[Tensor]:
    """With the squared errors of the matrix and of its trace. Points are independent, unless they share an ancestor."""
    scaled = deviations * weights.sqrt()[..., None]
    moment, shares = scaled.mT @ scaled, _squares(scaled)
    matrix = trace = shares.square().sum(1)
    if ancestors is not None:
        matrix = ((scaled @ scaled.mT).square() * (ancestors[:, None] == ancestors[..., None])).sum((1, 2))
        trace = torch.zeros_like(shares).scatter_add(1, ancestors, shares).square().sum(1)
    matrix, trace = matrix - moment.square().sum((1, 2)) / _PARTICLES, trace - shares.sum(1).square() / _PARTICLES
    return [moment, matrix.clamp(min=0), trace.clamp(min=0)]
