"""The network's output under ever finer descriptions of its input, beside its output on the samples."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

import numpy as np
import torch
from torch import Tensor

from cumulantnet._base.errors import ValidityError
from cumulantnet.report.subject import Array, Subject
from cumulantnet.runtime.analysis.densities import predicted_accuracy
from cumulantnet.runtime.propagation.outcomes import Layer
from cumulantnet.runtime.propagation.propagation import propagate_layers
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.estimation.estimation import estimate
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY, gaussian_cross_entropy, sample_losses
from cumulantnet.runtime.statistics.statistics import Statistics

ORDER_NAMES = ("mean", "covariance", "third order", "fourth order")
MIXTURE = "mixture"
SEPARATES = 0.5  # the largest error in the differences between classes, relative to those differences
FAITHFUL = 0.1  # the largest relative error in the class outputs and in the loss
NEGLIGIBLE_NATS = 0.01  # a sure classifier's cross-entropy is near zero, where relative errors mean nothing


@dataclass(frozen=True, eq=False)
class Description:
    """The output that one description of the input predicts, or that the samples give."""

    name: str
    loss: float
    accuracy: float  # NaN if the predicted covariance is indefinite
    outputs: Array = field(repr=False)  # (classes, outputs): each class's mean
    variances: Array = field(repr=False)  # (classes, outputs)
    separation: float = 1.0  # the share of the samples' differences between classes that it reproduces
    separates: bool = True
    faithful: bool = True
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Propagated:
    """Statistics, and where they go in the network."""

    stats: Statistics
    layers: list[Layer]
    notes: tuple[str, ...]
    objective: str

    @property
    def output(self) -> Cumulants:
        return self.layers[-1].after

    @property
    def loss(self) -> float:
        """Eq. 55, or the cross-entropy of Gaussian logits."""
        if self.objective == CROSS_ENTROPY:
            losses = gaussian_cross_entropy(self.output.mean, self.output.cov, self.stats.targets)
            return float(self.stats.weights @ losses)
        errors = (self.output.mean - self.stats.targets) ** 2 + self.output.cov.diagonal(dim1=1, dim2=2)
        return float(self.stats.weights @ errors.sum(1))

    def by_class(self, cumulants: Cumulants) -> Cumulants:
        """The mean and covariance of each class, from those of each group."""
        groups = Statistics(cumulants.truncated(2), self.stats.weights, self.stats.targets, self.stats.labels)
        return groups.by_class().cumulants


def input_descriptions(
    subject: Subject, order: int, rank: int | None, components: int, seed: int
) -> dict[str, Statistics]:
    def with_targets(cumulants: Cumulants, stats: Statistics) -> Statistics:
        return Statistics(cumulants, stats.weights, subject.targets[stats.labels], stats.labels)

    data = subject.samples, subject.classes
    fitted = functools.partial(estimate, *data, rank=rank, units=subject.input_units(), min_group_size=1)
    classes, mixture = fitted(order=order), fitted(components=components, seed=seed)
    # The mean alone is a point, and needs no subspace.
    described = {ORDER_NAMES[0]: with_targets(estimate(*data, 1, min_group_size=1).cumulants, classes)}
    for held, name in enumerate(ORDER_NAMES[1:order], 2):
        described[name] = with_targets(classes.cumulants.truncated(held), classes)
    return described | {MIXTURE: with_targets(mixture.cumulants, mixture)}


def predict(
    subject: Subject, stats: Statistics, truncation: int, mask: Mapping[int, Collection[str]] | None = None
) -> Propagated:
    """A crude description or a missing diagram may well give impossible cumulants. That is noted."""
    given, notes = (subject.model, stats.cumulants, truncation, "torch"), []
    run = functools.partial(propagate_layers, *given, input_shape=subject.input_shape, mask=mask)
    try:
        layers = run(allow_invalid=mask is not None)
    except ValidityError as error:
        notes.append(str(error).partition(". ")[0])  # the advice that follows is for callers of `propagate`
        layers = run(allow_invalid=True)
    layers = [Layer(layer.name, _precise(layer.before), _precise(layer.after)) for layer in layers]
    return Propagated(stats, layers, tuple(notes), subject.objective)


def _precise(cumulants: Cumulants) -> Cumulants:
    if cumulants.mean.dtype == torch.float64:
        return cumulants
    return Cumulants.from_packed([cumulants.packed(order).double() for order in range(1, cumulants.order + 1)])


def measure(subject: Subject, outputs: list[Tensor]) -> Description:
    """`outputs` holds the network's output on the samples of each class."""
    values, targets = torch.cat(outputs), subject.targets[np.sort(subject.classes)]
    return Description(
        "samples",
        loss=float(sample_losses(values, targets, subject.objective).mean()),
        accuracy=float(subject.is_right(values, targets).double().mean()),
        outputs=np.stack([each.mean(0) for each in outputs]),
        variances=np.stack([each.var(0, correction=0) for each in outputs]),
    )


def describe(name: str, prediction: Propagated, measured: Description) -> Description:
    classes = prediction.by_class(prediction.output)
    outputs, gap = classes.mean.numpy(), np.linalg.norm(differences(measured.outputs))
    loss, scores, allowed = prediction.loss, prediction.output, FAITHFUL * measured.loss
    if prediction.objective == CROSS_ENTROPY:
        # One logit is cut at 0, and `predicted_accuracy` cuts at 0.5.
        scores, allowed = Cumulants.from_packed([scores.mean + 0.5, scores.cov]), max(allowed, NEGLIGIBLE_NATS)
    try:
        accuracy = predicted_accuracy(scores, prediction.stats) if math.isfinite(loss) else math.nan
    except ValidityError:
        accuracy = math.nan
    return Description(
        name,
        loss,
        accuracy,
        outputs,
        classes.cov.diagonal(dim1=1, dim2=2).numpy(),
        separation(outputs, measured),
        separates=bool(np.linalg.norm(differences(outputs - measured.outputs)) < SEPARATES * gap),
        faithful=bool(
            np.linalg.norm(outputs - measured.outputs) <= FAITHFUL * gap
            and abs(loss - measured.loss) <= allowed
            and math.isfinite(accuracy)
        ),
        notes=prediction.notes,
    )


def differences(outputs: Array) -> Array:
    """Each class's output less their average. Classes count equally, so that a rare one is not overlooked."""
    return np.asarray(outputs - outputs.mean(0))


def separation(outputs: Array, measured: Description) -> float:
    """The projection of the predicted differences between classes on the measured ones."""
    gaps = differences(measured.outputs)
    return ratio(np.vdot(differences(outputs), gaps), np.vdot(gaps, gaps))


def ratio(part: SupportsFloat, whole: SupportsFloat) -> float:
    return float(part) / float(whole) if whole else math.nan
