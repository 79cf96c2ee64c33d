"""Means and covariances from quasi-random samples, with the error that the replicates' scatter shows."""

import math

import torch
from torch import Tensor

from cumulantnet.runtime.prediction.answers import Answer, total_variance
from cumulantnet.runtime.prediction.control import Control
from cumulantnet.runtime.sampling.forward import Forward
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.points import REPLICATES, Points

# The error of one output passes 1.5 times this many standard errors in one case of twenty.
MARGIN = 1.3
# Samples cannot show an event that none of them met. One is allowed for: of this many standard deviations,
# or twice the size of the outliers that they did meet.
_UNSEEN_EVENT = 4.0
_FEWEST_POINTS, _MOST_GROWTH = 16, 4
# Independent samples pass this multiple of their expected error once in 50,000 cases.
_SIGN_OF_SHARED_DRAWS = 1.8


def first_points(tolerance: float) -> int:
    """For each replicate of the pilot sample."""
    return max(_FEWEST_POINTS, _whole_nets(1.25 * _UNSEEN_EVENT / tolerance / REPLICATES))


def _whole_nets(points: float) -> int:
    """Sobol's points are most even in large powers of two. This rounds up to three binary digits."""
    unit = 1 << max(0, math.floor(math.log2(points)) - 2)
    return unit * math.ceil(points / unit)


class Sampler:
    """The groups that still run have all had the same number of samples."""

    def __init__(self, forward: Forward, inputs: Inputs, seed: int) -> None:
        self._forward, self._inputs, self._seed = forward, inputs, seed
        self.control: Control | None = None
        self._start()

    def _start(self) -> None:
        groups, outputs = len(self._inputs), self._forward.outputs
        self._points = Points(groups, self._inputs.dimensions, self._seed)
        self._centre = self._inputs.mean.new_zeros(groups, outputs)
        self._sums, self._controls = torch.zeros(2, groups, REPLICATES, outputs, dtype=torch.float64, device="cpu")
        self._products = self._sums.new_zeros(groups, outputs, outputs)
        self._fourth, self._last_scatter = self._sums.new_zeros(2, groups)

    @property
    def samples(self) -> int:
        return self._points.count * REPLICATES

    def next_points(self, errors: Tensor, tolerance: float) -> int:
        """Enough for half of the groups if errors fall as the root of the count, and at most what surely is."""
        growth = min(max(1.1 * (float(errors.median()) / tolerance) ** 2, 1.2), _MOST_GROWTH)
        wanted, enough = _whole_nets(growth * self._points.count), math.ceil((MARGIN / tolerance) ** 2 / REPLICATES)
        return min(wanted, enough) if enough > self._points.count else wanted

    def advance(self, groups: Tensor, points: int) -> tuple[Answer, Tensor]:
        """The answer after this many points a replicate, and for each group whether the control variate served."""
        inputs, forward, is_first = self._inputs[groups], self._forward, not self.samples
        for normals in self._points.up_to(points, groups, forward.outputs):
            rows = inputs.rows(normals.flatten(1, 2)).unflatten(1, normals.shape[1:3])
            if self.control:
                outputs, controls = self.control(rows, groups)
                self._controls[groups] += controls.cpu()
            else:
                outputs = forward(rows)
            if is_first:  # sums about a centre do not cancel, and those of a constant are zero
                origin = outputs[:, 0, 0]
                self._centre[groups], is_first = origin + (outputs - origin[:, None, None]).mean((1, 2)), False
            self._add(groups, outputs - self._centre[groups, None, None])
        if not self._fourth.isfinite().all():
            raise forward.not_finite()
        answer, is_controlled, scatter = self._answer(groups)
        if forward.is_random and not forward.draws_once_a_call and scatter.median() > _SIGN_OF_SHARED_DRAWS:
            forward.draws_once_a_call = True
            if len(groups) == len(self._inputs):
                self._start()
                return self.advance(groups, points)
        return answer, is_controlled

    def _add(self, groups: Tensor, deviations: Tensor) -> None:
        deviations = deviations.cpu().double()
        rows = deviations.flatten(1, 2)
        self._sums[groups] += deviations.sum(2)
        self._products[groups] += rows.mT @ rows
        self._fourth[groups] += torch.linalg.vector_norm(rows, dim=2).square_().square_().sum(1)

    def _answer(self, groups: Tensor) -> tuple[Answer, Tensor, Tensor]:
        """Also the standard error over that of plain sampling."""
        count, plain = self.samples, self._sums[groups] / self._points.count
        offset = plain.mean(1)
        cov = (self._products[groups] - count * offset[:, :, None] * offset[:, None]) / (count - 1)
        controlled = plain - self._controls[groups] / self._points.count
        is_controlled = controlled.var(1).sum(1) < 0.9 * plain.var(1).sum(1)
        means = controlled.where(is_controlled[:, None, None], plain)
        scatter = (means.var(1).sum(1) * self._points.count / total_variance(cov)).sqrt().nan_to_num(1, 1)
        # A run would tend to stop where its scatter is low by chance, so a fall counts only half.
        steady = torch.maximum(scatter, torch.hypot(scatter, self._last_scatter[groups]) / math.sqrt(2))
        self._last_scatter[groups] = scatter
        # The mean of n independent samples is off by 1 / sqrt(n) standard deviations, whatever their distribution.
        bounded = steady if self._forward.is_random else steady.clamp(max=1)
        typical_outlier = (self._fourth[groups] / count).sqrt() / total_variance(cov)
        unseen = (2 * typical_outlier).nan_to_num(0).clamp(_UNSEEN_EVENT, MARGIN * math.sqrt(count)) / count
        error = torch.maximum(MARGIN * bounded / math.sqrt(count), unseen)
        excess = (self._fourth[groups] / count / cov.square().sum((1, 2)) - 1).clamp(min=0).nan_to_num(0, 0)
        mean = self._centre[groups].cpu().double() + means.mean(1)
        return Answer(mean, cov, error, MARGIN * (excess / count).sqrt()), is_controlled, scatter
