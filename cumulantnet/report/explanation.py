"""`explain`: which statistics of its data a classifier uses."""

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
from cumulantnet.report.by_diagram import contributions
from cumulantnet.report.by_kernel import kernels
from cumulantnet.report.by_layer import check_layers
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
from cumulantnet.report.charts import histograms
from cumulantnet.report.findings import Findings, Setting
from cumulantnet.report.page import page
from cumulantnet.report.subject import Subject
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.names import checked_names

_MOST_INPUTS, _DEFAULT_RANK = 64, 50
_MOST_COMPONENTS, _SAMPLES_A_COMPONENT = 8, 25
_ABOVE_CHANCE = 0.05  # in balanced accuracy
_LEAST_BETWEEN = 0.05  # the variance between classes, relative to that within them


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Findings):
    """The findings, and their page."""

    def html(self) -> str:
        """One self-contained page."""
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
        kernels(subject, seed),
    )


def _classifies(subject: Subject, outputs: list[Tensor], measured: Description) -> bool:
    """Whether there is a separation to explain: the network beats chance, and its class outputs differ."""
    recalls = [
        float(subject.is_right(values, target).double().mean())
        for values, target in zip(outputs, subject.targets, strict=True)
    ]
    between, within = np.square(differences(measured.outputs)).sum(), measured.variances.sum()
    return bool(np.mean(recalls) > 1 / len(recalls) + _ABOVE_CHANCE and between > _LEAST_BETWEEN * within)
