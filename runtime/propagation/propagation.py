"""`propagate`, `loss` and `plan`: what a network does to a distribution, and what finding out costs."""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.frontend.layers import SeveralOutputsError
from cumulantnet.runtime.propagation.arguments import (
    Arguments,
    Joint,
    are_arguments,
    bind,
    each_group,
    flattened,
    stacked,
)
from cumulantnet.runtime.propagation.checked import checked_layers, checked_loss, checked_output
from cumulantnet.runtime.propagation.costs import Plan
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.objectives import EveryLayer, Objective, Output, loss_objective
from cumulantnet.runtime.propagation.outcomes import Layer, valid_layers, valid_loss, valid_output
from cumulantnet.runtime.propagation.schedule import Mask
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.objectives import LIKELIHOOD, SQUARED_ERROR, against_zero, as_read, in_own_terms
from cumulantnet.runtime.statistics.statistics import Statistics


@without_autocast
def propagate(
    model: nn.Module,
    cumulants: Arguments,
    truncation: TruncationLike | None = None,
    backend: str = "auto",
    *,
    input_shape: Any = None,
    mask: Mask = None,
    project: bool = False,
    order: int | None = None,
    allow_invalid: bool = False,
    cross: bool = False,
) -> Cumulants:
    """The cumulants of `model(x)`, given those of x. Differentiable, in the model's dtype and on its device.

    With no `truncation`, the mean and covariance are exact, or come from the cheapest expansion that a pilot sample
    confirms, or are refused with an `AccuracyError`. The result's `.truncation` and `.error` say which.

    A tuple or dict gives several independent arguments. The result is the joint of all outputs, and `.part` picks one.
    With `cross`, its `.cross` is the covariance of input and output.

    `input_shape` is the shape of one sample, for a model that takes images. `mask` switches diagrams off by their ids,
    everywhere or as {activation: ids}. A result that no distribution has raises `ValidityError`, unless
    `allow_invalid`; `project` takes the nearest valid covariance at every layer. With `order`, the output stops at
    that order, and what only higher ones need is skipped.
    """
    options: dict[str, Any] = {"project": project, "order": order, "allow_invalid": allow_invalid}

    def evaluation(model: nn.Module, given: Cumulants, shape: Any = None) -> Evaluation:
        return prepared(model, given, truncation, backend, shape, mask, **options)

    def output(run: Evaluation) -> Cumulants:
        return valid_output(run) if is_named(truncation, mask) else checked_output(run)[1]

    if not (are_arguments(_expect(cumulants, Cumulants)) or cross):
        with contextlib.suppress(SeveralOutputsError):
            return output(evaluation(model, cast(Cumulants, cumulants), input_shape))
    joint, whole = bind(model, cumulants, input_shape, bool(cross))
    try:
        run = evaluation(joint, whole)
    except CumulantNetError:
        if all(column.is_noisy for column in joint.columns.values()):
            raise
        options |= {"input_shape": input_shape, "mask": mask, "cross": cross}
        groups = [propagate(model, own, truncation, backend, **options) for own in each_group(joint, cumulants)]
        return stacked(groups, whole.batch_shape)
    return joint.split(output(run))


@without_autocast
def propagate_layers(
    model: nn.Module,
    cumulants: Arguments,
    truncation: TruncationLike | None = None,
    backend: str = "auto",
    *,
    input_shape: Any = None,
    mask: Mask = None,
    project: bool = False,
    allow_invalid: bool = False,
) -> list[Layer]:
    """As `propagate`, but with the cumulants at every activation, and last those of the output. Each is checked."""
    named = is_named(truncation, mask)
    demand = EveryLayer(not allow_invalid, None if named else 2, project=bool(project))
    rule = 2 if truncation is None else truncation

    def layers(model: nn.Module, given: Cumulants, shape: Any) -> list[Layer]:
        run = Evaluation(model, aligned(model, given), demand, rule, backend, shape, mask)
        return valid_layers(run) if named else checked_layers(run)[1]

    return flattened(model, _expect(cumulants, Cumulants), input_shape, layers)


@without_autocast
def loss(
    model: nn.Module,
    stats: Statistics | Cumulants,
    truncation: TruncationLike | None = None,
    backend: str = "auto",
    *,
    objective: str = SQUARED_ERROR,
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    allow_invalid: bool = False,
) -> Tensor:
    """The expected squared error of Eq. 55, or the "cross_entropy" of Gaussian logits: a scalar for any optimiser.

    For a flow, "likelihood" gives the expected -log p(x), also of Cumulants.
    With no `truncation` it is exact, checked or refused, as in `propagate`. A negative variance raises
    `ValidityError`, unless `allow_invalid`.
    """
    options: dict[str, Any] = {"objective": objective, "allow_invalid": allow_invalid}
    stats = stats if objective == LIKELIHOOD else _expect(stats, Statistics)
    run = prepared(model, stats, truncation, backend, input_shape, mask, **options)
    value = valid_loss(run) if is_named(truncation, mask) else checked_loss(run, objective)[1]
    return in_own_terms(objective, model, value)


@without_autocast
def plan(
    model: nn.Module,
    given: Arguments | Statistics,
    truncation: TruncationLike = 2,
    backend: str = "auto",
    *,
    objective: str = SQUARED_ERROR,
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    project: bool = False,
    order: int | None = None,
    allow_invalid: bool = False,
) -> Plan:
    """The steps, operations and peak memory of `loss` (given Statistics) or `propagate` (given Cumulants).

    Nothing is run. The gradient is counted unless this is called under `torch.no_grad()`.
    """
    options: dict[str, Any] = {"objective": objective, "project": project, "order": order}

    def planned(model: nn.Module, given: Cumulants | Statistics, shape: Any) -> Plan:
        return prepared(model, given, truncation, backend, shape, mask, allow_invalid=allow_invalid, **options).plan

    return (
        planned(model, given, input_shape)
        if isinstance(given, Statistics)
        else flattened(model, given, input_shape, planned)
    )


def prepared(
    model: nn.Module,
    given: Cumulants | Statistics,
    truncation: TruncationLike | None,
    backend: str,
    input_shape: Sequence[int] | None,
    mask: Mask,
    *,
    objective: str = SQUARED_ERROR,
    project: bool = False,
    order: int | None = None,
    allow_invalid: bool = False,
    repeats: int = 1,
) -> Evaluation:
    """For the loss of Statistics or the output of Cumulants. A check starts from order 2."""
    if not isinstance(given, Cumulants | Statistics):
        raise CumulantNetError(f"expected Cumulants or Statistics, not {type(given).__name__}")
    given = aligned(model, against_zero(model, given) if objective == LIKELIHOOD else given)
    demand: Objective
    if isinstance(given, Statistics):
        model, demand = as_read(objective, model), loss_objective(objective, given, not allow_invalid)
    else:
        highest = whole_number(order, "order") if order is not None else 2 if truncation is None else None
        demand = Output(not allow_invalid, highest, project=bool(project), is_joint=isinstance(model, Joint))
    return Evaluation(
        model, given, demand, 2 if truncation is None else truncation, backend, input_shape, mask, repeats
    )


def is_named(truncation: TruncationLike | None, mask: Mask) -> bool:
    """Whether the user has asked for an approximation, which is then not checked. A mask is one."""
    return truncation is not None or bool(mask)


def aligned(model: nn.Module, given: Cumulants | Statistics) -> Cumulants | Statistics:
    """In the order of the model's columns and classes, where both sides name them."""
    known = getattr(model, "__dict__", {})
    if isinstance(given, Cumulants):
        return given.aligned(known.get("input_names"))
    return given.aligned(known.get("input_names"), known.get("class_names"), known.get("target_names"))


def _expect(given: Any, kind: type) -> Any:
    if not (isinstance(given, kind) or (kind is Cumulants and are_arguments(given))):
        hint = ": pass stats.cumulants" if isinstance(given, Statistics) else ""
        raise CumulantNetError(f"expected {kind.__name__}, not {type(given).__name__}{hint}")
    return given
