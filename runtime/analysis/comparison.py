"""The error of a propagation, measured layer by layer against sampling."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import tracked
from cumulantnet.runtime.analysis.sample_moments import SampleMoments
from cumulantnet.runtime.base.checks import finite_tensor, whole_number
from cumulantnet.runtime.frontend.network import Operation, read_network
from cumulantnet.runtime.frontend.vertices import on_samples
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.propagation.arguments import are_arguments, by_key, flattened
from cumulantnet.runtime.propagation.evaluation import shape_of_samples
from cumulantnet.runtime.propagation.propagation import propagate_layers
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.estimation.estimation import estimate
from cumulantnet.runtime.statistics.sampling import sample
from cumulantnet.runtime.statistics.statistics import Statistics

_DRAWN_ENTRIES = 2**22  # each draw factorises the covariances anew, so draws are large
_PUSHED_ENTRIES = 2**19
_FEWEST_SAMPLES, _MOST_DRAWS = 10, 10**10


@dataclass(frozen=True, repr=False, eq=False)
class LayerComparison:
    """Mean and covariance of one layer's output, over all groups together, in float64.

    Each figure comes with a standard error: the root mean square that it would have from sampling noise
    alone. A figure near its standard error only bounds the error of the propagation.
    """

    name: str
    predicted: Cumulants
    sampled: Cumulants
    standard_errors: tuple[Tensor, Tensor]  # of each entry of the sampled mean and covariance

    @property
    def mean_error(self) -> float:
        """The distance between the means, in standard deviations: over the root of the total variance."""
        return self._relative(self.predicted.mean - self.sampled.mean)

    @property
    def mean_standard_error(self) -> float:
        return self._relative(self.standard_errors[0])

    @property
    def cov_error(self) -> float:
        """The distance between the covariances over the sampled one's size, in Frobenius norm."""
        return self._relative(self.predicted.cov - self.sampled.cov)

    @property
    def cov_standard_error(self) -> float:
        return self._relative(self.standard_errors[1])

    def _relative(self, error: Tensor) -> float:
        cov = self.sampled.cov
        distance, size = float(error.norm()), float(cov.trace().sqrt() if error.ndim == 1 else cov.norm())
        return distance / size if size else distance  # a constant layer has no scale

    def __repr__(self) -> str:
        errors = f"mean_error={self.mean_error:.3g}, cov_error={self.cov_error:.3g}"
        return f"LayerComparison({self.name!r}, {errors})"


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """`layers` has one entry for each activation and one for the output. It prints as a table."""

    layers: tuple[LayerComparison, ...]
    count: int

    @property
    def output(self) -> LayerComparison:
        return self.layers[-1]

    def __repr__(self) -> str:
        width = max(len(layer.name) for layer in self.layers)
        rows: list[tuple[str, ...]] = [("", "mean error", "standard error", "cov error", "standard error")]
        for layer in self.layers:
            figures = layer.mean_error, layer.mean_standard_error, layer.cov_error, layer.cov_standard_error
            rows.append((layer.name, *(f"{figure:.2e}" for figure in figures)))
        lines = ["{:<{width}}  {:>10}  {:>14}  {:>10}  {:>14}".format(*row, width=width) for row in rows]
        legend = "Mean errors are in standard deviations; covariance errors are relative."
        return "\n".join([f"Propagation against {self.count:,} samples", *lines, legend])


def compare(
    model: nn.Module,
    source: Any,
    truncation: TruncationLike = 2,
    backend: str = "auto",
    *,
    samples: Any = None,
    count: int | None = None,
    seed: int = 0,
    input_order: int | None = None,
    input_shape: Any = None,
) -> Comparison:
    """Propagate `source`, push samples through the same model, and compare each layer.

    `source` is Cumulants or Statistics, whose groups form a mixture, or a tuple or dict as for `propagate`.
    The samples are `count` draws from its Gaussians (100,000 by default),
    unless `samples` gives real data. `source` may also be that data itself,
    a (count, ...) array or tensor; then its own cumulants up to `input_order` (2 by default) are propagated.
    """
    if isinstance(source, Cumulants) or (
        are_arguments(source) and any(isinstance(each, Cumulants) for each in by_key(source).values())
    ):
        options = truncation, backend, samples, count, seed, input_order
        return flattened(model, source, input_shape, lambda model, x, shape: _compare(model, x, *options, shape))
    return _compare(model, source, truncation, backend, samples, count, seed, input_order, input_shape)


def _compare(
    model: nn.Module,
    source: Any,
    truncation: TruncationLike,
    backend: str,
    samples: Any,
    count: int | None,
    seed: int,
    input_order: int | None,
    input_shape: Sequence[int] | None,
) -> Comparison:
    if not isinstance(source, Cumulants | Statistics):
        if samples is not None:
            raise CumulantNetError("with samples=, the source must be Cumulants or Statistics")
        samples = _rows(source)
        source = estimate(samples, order=2 if input_order is None else input_order)
    elif input_order is not None:
        raise CumulantNetError("input_order applies only where the source is an array of samples")
    input_shape = shape_of_samples(model, source.cumulants if isinstance(source, Statistics) else source, input_shape)
    stats = _as_mixture(source)
    width = stats.cumulants.width

    if samples is None:
        count = whole_number(100_000 if count is None else count, "count", _FEWEST_SAMPLES, _MOST_DRAWS)
        if stats.cumulants.order > 2:
            raise CumulantNetError(
                f"cumulants cut off at order {stats.cumulants.order} define no distribution to draw from: "
                f"pass the data that they describe as samples="
            )
        batches = _draws(stats, count, whole_number(seed, "seed", 0))
    else:
        if count is not None:
            raise CumulantNetError("count is the number of draws, and does not apply to given samples")
        samples = _rows(samples)
        if math.prod(samples.shape[1:]) != width:
            raise CumulantNetError(f"samples of shape {tuple(samples.shape)} do not have {width} features")
        if input_shape is None and samples.ndim > 2:
            input_shape = tuple(samples.shape[1:])
        count, batches = len(samples), _slices(samples, width)

    with torch.no_grad():
        operations = read_network(model, width, input_shape)
        layers = propagate_layers(model, stats.cumulants, truncation, backend, input_shape=input_shape)
        if layers[-1].after.order < 2:
            raise CumulantNetError("a comparison needs covariances: use a truncation of order 2 or more")
        predictions = [_pooled(layer.after, stats.weights) for layer in layers]
        moments = [SampleMoments(layer.after.width) for layer in layers]
        device = layers[-1].after.mean.device
        _push(operations, batches, moments, device, private_generator(whole_number(seed, "seed", 0) % 2**64))
    results = (
        LayerComparison(layer.name, predicted, *sampled.result())
        for layer, predicted, sampled in zip(layers, predictions, moments, strict=True)
    )
    return Comparison(tuple(results), count)


def _rows(samples: Any) -> Any:
    """Arrays, memory maps and tensors stay as they are, to be read in slices."""
    rows = samples if isinstance(samples, np.ndarray | Tensor) else finite_tensor(samples, "samples")
    if rows.ndim < 2 or len(rows) < _FEWEST_SAMPLES:
        raise CumulantNetError(
            f"compare needs at least {_FEWEST_SAMPLES} samples, one a row, not the shape {tuple(rows.shape)}"
        )
    return rows


def _as_mixture(source: Cumulants | Statistics) -> Statistics:
    """Batch axes of bare cumulants count as groups of equal weight."""
    if isinstance(source, Statistics):
        return source
    groups, axes = math.prod(source.batch_shape), len(source.batch_shape)
    if axes != 1:
        forms = (source.packed(order) for order in range(1, source.order + 1))
        source = Cumulants.from_packed([form.reshape(groups, *form.shape[axes:]) for form in forms])
    return Statistics(source, np.ones(groups), np.zeros(groups))


def _draws(stats: Statistics, count: int, seed: int) -> Iterator[Tensor]:
    step, seeds = max(1, _DRAWN_ENTRIES // stats.cumulants.width), np.random.default_rng(seed)
    for start in tracked(range(0, count, step), "Sampling"):
        yield sample(stats, min(step, count - start), int(seeds.integers(2**63)))[0]


def _slices(samples: Any, width: int) -> Iterator[Tensor]:
    step = max(1, _PUSHED_ENTRIES // width)
    for start in range(0, len(samples), step):
        what = f"the samples from row {start} on" if start else "samples"
        yield finite_tensor(samples[start : start + step], what).reshape(-1, width)


def _push(
    operations: list[Operation],
    batches: Iterator[Tensor],
    moments: list[SampleMoments],
    device: torch.device,
    generator: torch.Generator,
) -> None:
    step = max(256, _PUSHED_ENTRIES // max(layer.width for layer in moments))
    for batch in batches:
        for chunk in batch.split(step):
            state, layers = chunk.to(device, torch.float64), iter(moments)
            for position, operation in enumerate(operations):
                state = on_samples(operation, state, generator)
                if position % 2 or operation is operations[-1]:
                    layer = next(layers)
                    layer.add(state[:, : layer.width])


def _pooled(groups: Cumulants, weights: Tensor) -> Cumulants:
    """The law of total covariance."""
    means, covs = groups.mean.double(), groups.cov.double()
    weights = weights.to(means) / weights.to(means).sum()
    mean = weights @ means
    between = (means - mean).T * weights @ (means - mean)
    return Cumulants.from_packed([mean, torch.tensordot(weights, covs, 1) + between])
