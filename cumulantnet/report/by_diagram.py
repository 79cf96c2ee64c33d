"""What each diagram adds to its layer, and what the output loses without it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from cumulantnet._base.family import Family
from cumulantnet.diagrams import selection
from cumulantnet.diagrams.formulas import formula
from cumulantnet.report.by_order import Description, Propagated, predict, ratio, separation
from cumulantnet.report.subject import Array, Subject
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.propagation.schedule import activation_kernels


@dataclass(frozen=True, eq=False)
class Contribution:
    """One diagram in one activation. `mask={activation: [id]}` switches it off."""

    activation: int  # counted from 0, whereas a layer's name gives its place in the model
    id: str
    order: int  # of the cumulant to which it adds
    formula: str
    value: Array = field(repr=False)  # (classes, units, ...); those of one layer and order add up to that cumulant
    share: float  # the projection of `value` on that cumulant; these add up to 1
    loss_change: float  # when it is switched off
    separation_lost: float  # likewise
    _part: selection.MaskablePart = field(repr=False)
    _family: Family = field(repr=False)

    @property
    def _input_order(self) -> int:
        """The highest cumulant that it reads. A general vertex reads the unit's variance."""
        order = self._part.diagram.input_order if self._part.diagram else 0
        return order if self._family.is_polynomial else max(order, 2)


def contributions(
    subject: Subject, whole: Propagated, truncation: int, measured: Description
) -> Iterator[Contribution]:
    """`whole` has one group a class."""
    specs = activation_kernels(subject.model, whole.stats.cumulants, truncation, subject.input_shape)
    parts = [
        (layer, spec.family, part)
        for layer, spec in enumerate(specs)
        if spec
        for part in selection.kernel_diagrams(spec)
    ]
    entries = sum(whole.layers[layer].after.width ** part.order for layer, _, part in parts)
    require_memory(
        8 * len(subject.class_names) * entries,
        f"keeping the contributions of {len(parts)} diagrams",
        "Use a lower truncation or order, or fewer classes.",
    )
    separated = separation(whole.output.mean.numpy(), measured)
    for layer, family, part in parts:
        assert family is not None
        without = predict(subject, whole.stats, truncation, {layer: [part.id]})
        total = whole.layers[layer].after[part.order].numpy()
        value = total - without.layers[layer].after[part.order].numpy()
        text = formula(part.diagram, family, part.repeats).text() if part.diagram else "products of lower orders"
        yield Contribution(
            layer,
            part.id,
            part.order,
            text.removeprefix("+ "),
            value,
            share=ratio(np.vdot(value, total), np.vdot(total, total)),
            loss_change=without.loss - whole.loss,
            separation_lost=separated - separation(without.output.mean.numpy(), measured),
            _part=part,
            _family=family,
        )
