"""Means and covariances from quasi-random samples, with the error that the replicates' scatter shows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cumulantnet._base.errors import AccuracyError
from cumulantnet.runtime.frontend.network import Activation, Affine
from cumulantnet.runtime.sampling.forward import Forward
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.points import MARGIN, REPLICATES, Points
from cumulantnet.runtime.sampling.rare_events import RareEvents, total_variance

# Samples cannot show an event that none of them met. One is allowed for: of this many standard deviations,
# or twice the size of the outliers that they did meet.
_UNSEEN_EVENT = 4.0
_FEWEST_POINTS, _MOST_GROWTH = 16, 4
_SAMPLES_IN_DOUBT = 4096  # these are cheaper than following rare events, and often end the doubt
# Independent samples pass this multiple of their expected error once in 50,000 cases.
_SIGN_OF_SHARED_DRAWS = 1.8
_ROWS_FOR_SLOPES = 128


Keep = Callable[[Tensor, Tensor, int], None]  # `SampledOutputs.keep`


class Goal(NamedTuple):
    tolerance: float
    variance_tolerance: float
    max_samples: int


class Answer(NamedTuple):
    """In float64, with one axis of groups. Errors are those of `compare`."""

    mean: Tensor
    cov: Tensor
    error: Tensor
    cov_error: Tensor

    def of(self, groups: Tensor) -> "Answer":
        return Answer(*(part[groups] for part in self))

    def distances(self, other: "Answer") -> tuple[Tensor, Tensor]:
        """Of the other's mean and covariance, on the scale of this one."""
        cov_distance = (other.cov - self.cov).norm(dim=(1, 2)) / self.cov.norm(dim=(1, 2))
        return (other.mean - self.mean).norm(dim=1) / total_variance(self.cov).sqrt(), cov_distance


def has_control(network: Sequence[Any]) -> bool:
    is_dense = all(isinstance(step, Affine) and step.weight is not None for step in network[:-1:2])
    is_plain = all(isinstance(vertex, Activation) for vertex in network[1::2]) and isinstance(network[-1], Affine)
    return len(network) > 1 and is_dense and is_plain and not network[1].bypass


class Control:
    """A control variate from the expansion: the first hidden layer, whose mean order 2 gives exactly.

    That layer's deviation from its mean goes to the output along the tree diagram, in which each later unit is its
    mean slope. Subtracting it changes no expectation, and removes the noise that the two have in common.
    """

    def __init__(self, network: Sequence[Any], inputs: Inputs, generator: torch.Generator) -> None:
        from cumulantnet.runtime.gaussian.vertices import gaussian_vertices  # most predictions need no vertex

        self._network = network
        first, activation = network[:2]
        means, variances = first(inputs.centres), inputs.variances(first.weight)
        units = means.double().reshape(-1, 1), variances.double().reshape(-1, 1, 1)
        vertices = gaussian_vertices(activation.function, *units, powers=2, legs=1, series_powers=0)
        self._mean = vertices.shift.view_as(means).to(means)

        normals = torch.randn(len(inputs), _ROWS_FOR_SLOPES, inputs.dimensions, generator=generator, device="cpu")
        state, self._slopes = activation(first(inputs.rows(normals))), []
        for step, vertex in zip(network[2::2], network[3::2], strict=False):
            z = step(state)
            state, centred = vertex(z), z - z.mean(1, keepdim=True)
            rise = (centred * (state - state.mean(1, keepdim=True))).sum(1, keepdim=True)
            self._slopes.append((rise / centred.square().sum(1, keepdim=True)).nan_to_num(0, 0, 0))

    def __call__(self, rows: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of (groups, replicates, points, width), and the control's sum over each replicate."""
        network = self._network
        state = network[1](network[0](rows))
        control = (state - self._mean[groups, None, None]).sum(2)
        for step in network[2:]:
            state = step(state)
        for step, slope in zip(network[2::2], self._slopes, strict=False):
            control = control @ step.weight.T * slope[groups]
        return state, control if network[-1].weight is None else control @ network[-1].weight.T


def first_points(tolerance: float) -> int:
    """For each replicate of the pilot sample."""
    return max(_FEWEST_POINTS, _whole_nets(1.25 * _UNSEEN_EVENT / tolerance / REPLICATES))


def _whole_nets(points: float) -> int:
    """Sobol's points are most even in large powers of two. This rounds up to three binary digits."""
    unit = 1 << max(0, math.floor(math.log2(points)) - 2)
    return unit * math.ceil(points / unit)


class Sampler:
    """The groups that still run have all had the same number of samples. `first` numbers them in a refusal."""

    def __init__(self, forward: Forward, inputs: Inputs, goal: Goal, seed: int, first: int, keep: Keep) -> None:
        self._forward, self._inputs, self._goal, self._seed, self._first = forward, inputs, goal, seed, first
        self._keep = keep
        self.control: Control | None = None
        self._start()

    def _start(self) -> None:
        groups, outputs = len(self._inputs), self._forward.outputs
        self._points = Points(groups, self._inputs.dimensions, self._seed)
        self._centre = self._inputs.mean.new_zeros(groups, outputs)
        self._sums, self._controls = torch.zeros(2, groups, REPLICATES, outputs, dtype=torch.float64, device="cpu")
        self._products = self._sums.new_zeros(groups, outputs, outputs)
        self._fourth, self._last_scatter = self._sums.new_zeros(2, groups)
        self.in_doubt = self._sums.new_zeros(groups, dtype=torch.bool)
        self._rare: RareEvents | None = None
        self._tails: dict[int, tuple[Tensor, Tensor]] = {}  # covariances with the rare events, and their errors

    @property
    def samples(self) -> int:
        return self._points.count * REPLICATES

    def next_points(self, errors: Tensor) -> int:
        """Enough for half of the groups if errors fall as the root of the count, and at most what surely is."""
        tolerance = self._goal.tolerance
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
            self._keep(self._first + groups, outputs, self._points.count - outputs.shape[2])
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
        return self._with_rare_events(groups, answer), is_controlled

    def has_tail(self, groups: Tensor) -> Tensor:
        return torch.tensor([group in self._tails for group in groups.tolist()], dtype=torch.bool, device="cpu")

    def _deviations(self, normals: Tensor, groups: Tensor) -> Tensor:
        outputs: Tensor = self._forward(self._inputs[groups].rows(normals)[:, None])[:, 0]
        mean = self._sums[groups].sum(1, keepdim=True) / self.samples
        return torch.sub((outputs - self._centre[groups, None]).cpu(), mean)

    def _with_rare_events(self, groups: Tensor, answer: Answer) -> Answer:
        """Where the variance is in doubt, only the bound 1 / sqrt(n) holds for the mean, and the tails are followed."""
        goal, count, variance = self._goal, self.samples, total_variance(answer.cov)
        if self._rare is None:
            self._rare = RareEvents(self._deviations, groups, self._inputs.dimensions, answer.mean.shape[1], self._seed)
        in_doubt = self._rare.cast_doubt(groups, variance, self._fourth[groups] / count, count)
        self.in_doubt[groups] = in_doubt = in_doubt | self.has_tail(groups)
        error = answer.error.clamp(min=MARGIN / math.sqrt(count)).where(in_doubt, answer.error)
        cov_error = torch.maximum(answer.cov_error, (self._rare.unseen_share(groups, variance, count) / 2).clamp(max=1))
        if goal.variance_tolerance >= 1:
            return answer._replace(error=error, cov_error=cov_error)
        if (wanted := min(_SAMPLES_IN_DOUBT, goal.max_samples - REPLICATES) / count) > 1:
            error = error.clamp(min=goal.tolerance * math.sqrt(wanted)).where(in_doubt, error)
        if (due := in_doubt & (error <= goal.tolerance) & ~self.has_tail(groups)).any():
            found = self._rare.covariance(groups[due], variance[due], goal.variance_tolerance, goal.max_samples)
            self._require_variance(groups[due], found.variance_error)
            self._tails.update(zip(groups[due].tolist(), zip(found.cov, found.error, strict=True), strict=True))
        for place in self.has_tail(groups).nonzero().flatten().tolist():
            answer.cov[place], cov_error[place] = self._tails[int(groups[place])]
            # An event that was met against the odds moves the mean by more than the bound.
            error[place] *= (variance[place] / answer.cov[place].trace() / 2).nan_to_num(1).clamp(min=1).sqrt()
        return answer._replace(error=error, cov_error=cov_error)

    def _require_variance(self, groups: Tensor, errors: Tensor) -> None:
        if (worst := float(errors.max())) > self._goal.variance_tolerance:
            raise AccuracyError(
                f"rare events carry the variance for input {self._first + int(groups[errors.argmax()])} (counted from "
                f"0), and max_samples={self._goal.max_samples:,} leaves it uncertain by {worst:.0%}: allow more "
                "samples, or set variance_tolerance=1 if means, chances and quantiles are enough"
            )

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
