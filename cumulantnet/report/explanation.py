"""`explain`, and the conclusions that follow from its numbers."""

import html
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import write_atomically
from cumulantnet.report.by_diagram import Contribution, contributions
from cumulantnet.report.by_layer import LayerCheck, check_layers
from cumulantnet.report.by_order import (
    MIXTURE,
    ORDER_NAMES,
    Description,
    describe,
    differences,
    input_descriptions,
    measure,
    predict,
)
from cumulantnet.report.charts import Histogram, histograms
from cumulantnet.report.subject import Subject
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.statistics.labels import checked_names
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY, SQUARED_ERROR

_MOST_INPUTS, _DEFAULT_RANK = 64, 50
_MOST_COMPONENTS, _SAMPLES_A_COMPONENT = 8, 25
_ABOVE_CHANCE = 0.05  # in balanced accuracy
_LEAST_BETWEEN = 0.05  # the variance between classes, relative to that within them
_LEAST_ROUTE = 0.1  # the separation that a diagram must carry to be named
_LOSS_NAMES = {SQUARED_ERROR: "squared error", CROSS_ENTROPY: "cross-entropy"}
_PHRASES = {
    "mean": "The class means alone separate the classes",
    "covariance": "Class covariance separates the classes",
    "third order": "The third order separates the classes",
    "fourth order": "The fourth order separates the classes",
    MIXTURE: "Only a mixture separates the classes; no single order tried does",
}


@dataclass(frozen=True)
class Setting:
    """What the page says of the run."""

    count: int
    inputs: int
    input_names: tuple[str, ...]
    own_outputs: list[int]
    rank: int | None
    components: int
    truncation: int
    diagram_description: str
    histograms: list[Histogram]


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The numbers behind the page. Arrays have one row for each of `class_names`."""

    class_names: tuple[str, ...]
    samples: Description
    descriptions: dict[str, Description]
    diagrams: tuple[Contribution, ...]
    layers: tuple[LayerCheck, ...]
    _classifies: bool
    _setting: Setting
    objective: str = SQUARED_ERROR  # what every loss here measures

    @property
    def separated_by(self) -> str | None:
        """The name of the lowest description that separates the classes, if the network does."""
        found = (name for name, each in self.descriptions.items() if each.separates and self._classifies)
        return next(found, None)

    @property
    def faithful(self) -> str | None:
        """The name of the lowest description that gives the class outputs and the loss of the samples."""
        return next((name for name, each in self.descriptions.items() if each.faithful), None)

    @property
    def key_diagram(self) -> Contribution | None:
        """Among the first activation's diagrams that read the separating order, the one that carries most."""
        if self.separated_by not in ORDER_NAMES:
            return None
        order = ORDER_NAMES.index(self.separated_by) + 1
        readers = [each for each in self.diagrams if each.activation == 0 and each._input_order == order]
        routes = [each for each in readers if each.separation_lost >= _LEAST_ROUTE]
        return max(routes, key=lambda each: each.separation_lost, default=None)

    @property
    def summary(self) -> str:
        """The findings in plain sentences, one a line."""
        if not self._classifies:
            lines = [
                "This network does not separate the classes.",
                "On the samples it is near chance, or its class outputs hardly differ.",
            ]
        elif self.separated_by is None:
            lines = ["No description tried separates the classes as the samples do."]
        else:
            lines = [f"{_PHRASES[self.separated_by]}."]
        if key := self.key_diagram:
            whole = self.descriptions[self._setting.diagram_description].separation
            lines.append(
                f"That order enters through the diagram {key.formula} of {self.layers[0].name}: without it, "
                f"the separation falls from {whole:.0%} to {whole - key.separation_lost:z.0%}."
            )
        if self.faithful is None:
            lines.append("No description tried is faithful to both the class outputs and the loss.")
        else:
            lines.append(
                f"The lowest faithful description is the {self.faithful}: it predicts a loss of "
                f"{self.descriptions[self.faithful].loss:.4g}, and the samples give {self.samples.loss:.4g}."
            )
        return "\n".join([*lines, self._gaussian_finding(), f"The loss is the {_LOSS_NAMES[self.objective]}."])

    def _gaussian_finding(self) -> str:
        def place(layer: LayerCheck) -> str:
            return "the output" if layer is self.layers[-1] else f"the input of {layer.name}"

        if failure := next((layer for layer in self.layers if not layer.gaussian_holds), None):
            return f"The Gaussian description stops holding at {place(failure)}."
        if bent := next((layer for layer in self.layers if layer._has_another_shape), None):
            return (
                f"The Gaussian description gives every mean and covariance, but not the shape at {place(bent)}, "
                f"where skewness and excess kurtosis have the sizes {bent.skewness:.1f} and {bent.kurtosis:.1f}."
            )
        return "The Gaussian description holds through to the output."

    def html(self) -> str:
        """One self-contained page."""
        from cumulantnet.report.page import page  # that module builds on this one

        return page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.html().encode(errors="replace"))

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        # A frame keeps the page's style and the notebook's apart.
        attributes = 'title="Explanation" sandbox style="width:100%;height:720px;border:0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html())}"></iframe>'


@torch.no_grad()
@np.errstate(over="ignore", invalid="ignore")  # a description that overflows is shown as invalid
def explain(
    model: nn.Module,
    samples: Any,
    labels: Any = None,
    *,
    order: int = 4,
    rank: int | None = None,
    components: int | None = None,
    truncation: int = 2,
    input_shape: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    input_names: Sequence[str] | None = None,
    seed: int = 0,
    objective: str | None = None,
) -> Explanation:
    """Find which statistics of labelled samples a classifier uses, and through which diagrams.

    `samples` and `labels` are as for `estimate`; a pair (samples, labels) will do too. Each class is
    described by its cumulants up to each order from 1 to `order`, and by a mixture of `components` Gaussians.
    `rank` defaults to 50 above 64 inputs. `truncation` is the order carried between layers.
    `objective` defaults to the one saved with the model, or else to the one that its outputs fit.
    """
    for name, value in {"order": order, "truncation": truncation}.items():
        if whole_number(value, name, least=2) > len(ORDER_NAMES):
            raise CumulantNetError(f"{name} must be 2, 3 or 4, not {value}")
    if labels is None and isinstance(samples, tuple) and len(samples) == 2:
        samples, labels = samples
    subject = Subject.read(model, samples, labels, input_shape, class_names, objective)
    count, inputs = subject.samples.shape
    names = checked_names(getattr(model, "input_names", None) if input_names is None else input_names, "input_names")
    if names is not None and len(names) != inputs:
        raise CumulantNetError(f"there are {len(names)} input names for {inputs} inputs")
    if rank is None and inputs > _MOST_INPUTS:
        rank = _DEFAULT_RANK
    if components is None:
        components = int(np.clip(np.bincount(subject.classes).min() // _SAMPLES_A_COMPONENT, 2, _MOST_COMPONENTS))

    outputs = [list(subject.states(index))[-1] for index in range(len(subject.class_names))]
    measured = measure(subject, outputs)
    described = input_descriptions(subject, order, rank, components, seed)
    predictions = {name: predict(subject, stats, truncation) for name, stats in described.items()}
    descriptions = {name: describe(name, each, measured) for name, each in predictions.items()}
    highest = next(
        (name for name in ORDER_NAMES[order - 1 : 1 : -1] if math.isfinite(descriptions[name].loss)),
        ORDER_NAMES[1],
    )
    return Explanation(
        subject.class_names,
        measured,
        descriptions,
        tuple(contributions(subject, predictions[highest], truncation, measured)),
        tuple(check_layers(subject, predictions)),
        _classifies(subject, outputs, measured),
        Setting(
            count,
            inputs,
            () if names is None else tuple(map(str, names)),
            subject.own_outputs,
            rank,
            components,
            truncation,
            highest,
            histograms(subject, outputs, {name: predictions[name] for name in (ORDER_NAMES[1], highest, MIXTURE)}),
        ),
        subject.objective,
    )


def _classifies(subject: Subject, outputs: list[Tensor], measured: Description) -> bool:
    """Whether there is a separation to explain: the network beats chance, and its class outputs differ."""
    recalls = [
        float(subject.is_right(values, target).double().mean())
        for values, target in zip(outputs, subject.targets, strict=True)
    ]
    between, within = np.square(differences(measured.outputs)).sum(), measured.variances.sum()
    return bool(np.mean(recalls) > 1 / len(recalls) + _ABOVE_CHANCE and between > _LEAST_BETWEEN * within)
