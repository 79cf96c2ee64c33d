"""`propagate`, `loss` and `plan`: what a network does to a distribution, and what finding out costs."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.modes import is_functorch_active, without_autocast
from cumulantnet.runtime.propagation.cross_entropy import loss_objective
from cumulantnet.runtime.propagation.evaluation import Evaluation, require_finite_parameters
from cumulantnet.runtime.propagation.objectives import EveryLayer, Objective, Output
from cumulantnet.runtime.propagation.outcomes import cumulants_of, loss_of
from cumulantnet.runtime.propagation.program.costs import Plan
from cumulantnet.runtime.propagation.schedule import Mask
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.propagation.validity import cause, impossible_higher_orders, invalid, is_indefinite
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.objectives import SQUARED_ERROR
from cumulantnet.runtime.statistics.statistics import Statistics


@dataclass(frozen=True)
class Layer:
    """The cumulants before and after one activation. For the output, the two are the same."""

    name: str
    before: Cumulants
    after: Cumulants


@without_autocast
def propagate(
    model: nn.Module,
    cumulants: Cumulants,
    truncation: TruncationLike = 2,
    backend: str = "auto",
    *,
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    project: bool = False,
    order: int | None = None,
) -> Cumulants:
    """The cumulants of `model(x)`, given those of x. Differentiable, in the model's dtype and on its device.

    `input_shape` is the shape of one sample, for a model that takes images. `mask` switches diagrams off by
    their ids, everywhere or as {activation: ids}. A covariance that the truncation leaves indefinite warns;
    with `project` it is replaced by the nearest valid one, at every layer. With `order`, the output stops at that
    order, and what only higher ones need is skipped.
    """
    given = _expect(cumulants, Cumulants)
    run = Evaluation(model, given, _output(project, order), truncation, backend, input_shape, mask)
    values, slots = run.run(), run.lowered.results
    checks = () if run.like.is_meta else slots.checks
    negative = next((check.place for check in checks if values[check.margin.index] < 0), None)
    output = cumulants_of(run, values, slots.output)
    _report(run, model, "the output", output, negative)
    return output


@without_autocast
def propagate_layers(
    model: nn.Module,
    cumulants: Cumulants,
    truncation: TruncationLike = 2,
    backend: str = "auto",
    *,
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    project: bool = False,
) -> list[Layer]:
    """As `propagate`, but with the cumulants at every activation, and last those of the output."""
    given = _expect(cumulants, Cumulants)
    run = Evaluation(model, given, EveryLayer(bool(project)), truncation, backend, input_shape, mask)
    values, slots = run.run(), run.lowered.results
    layers = [Layer(name, *(cumulants_of(run, values, side) for side in sides)) for name, *sides in slots.layers]
    output = cumulants_of(run, values, slots.output)
    layers.append(Layer("output", output, output))
    for layer in layers:
        if _report(run, model, "the output" if layer.after is output else layer.name, layer.after):
            break
    return layers


def _output(project: bool, order: int | None) -> Output:
    return Output(bool(project), None if order is None else whole_number(order, "order"))


def _expect(given: Cumulants | Statistics, kind: type) -> Cumulants | Statistics:
    if not isinstance(given, kind):
        hint = ": pass stats.cumulants" if isinstance(given, Statistics) else ""
        raise CumulantNetError(f"expected {kind.__name__}, not {type(given).__name__}{hint}")
    return given


def _report(run: Evaluation[Any], model: nn.Module, name: str, result: Cumulants, negative: str | None = None) -> bool:
    """Refuse a model with NaN, and warn of a result that is no distribution's. True if there was a warning."""
    is_safe = run.lowered.schedule.is_safe
    if (not run.like.is_cpu and is_safe and result.order < 4) or run.like.is_meta or is_functorch_active():
        return False
    if not all(math.isfinite(form.detach().sum()) for form in result._forms if isinstance(form, Tensor)):
        require_finite_parameters(model)
        problem = f"the cumulants of {name} overflow {run.like.dtype}"
    elif negative or (not is_safe and result.order > 1 and is_indefinite(result.cov)):
        finding = f"a variance after {negative} is negative" if negative else f"the covariance of {name} is indefinite"
        problem = f"{finding}, because {cause(run.lowered.schedule)}; project=True gives the nearest valid covariance"
    elif impossible := impossible_higher_orders(result):
        problem = (
            f"no distribution has the cumulants of {name}: {impossible}. Unless the input's are impossible too, the "
            f"expansion fails here: use Truncation(components=) or predict"
        )
    else:
        return False
    warnings.warn(problem, CumulantNetWarning, stacklevel=4)
    return True


@without_autocast
def loss(
    model: nn.Module,
    stats: Statistics,
    truncation: TruncationLike = 2,
    backend: str = "auto",
    *,
    objective: str = SQUARED_ERROR,
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    allow_invalid: bool = False,
) -> Tensor:
    """The expected squared error of Eq. 55, or the "cross_entropy" of Gaussian logits: a scalar for any optimiser.

    On the CPU, a negative loss raises `ValidityError` and a negative variance warns, unless `allow_invalid`.
    On other devices nothing is checked, since that would wait for the device at every step.
    """
    _expect(stats, Statistics)
    run = Evaluation(
        model, stats, loss_objective(objective, stats, not allow_invalid), truncation, backend, input_shape, mask
    )
    result = loss_of(run)
    if not run.like.is_cpu or is_functorch_active():
        return result.value
    if not result.value.isfinite():
        require_finite_parameters(model)
    if place := next((place for place, value in result.margins.items() if value < 0), None):
        if result.value < 0:
            raise invalid(
                run.lowered.schedule, f"the loss is {result.value.item():.3g}: a variance {place} is negative"
            )
        warnings.warn(
            str(invalid(run.lowered.schedule, f"a variance {place} is negative")), CumulantNetWarning, stacklevel=3
        )
    return result.value


@without_autocast
def plan(
    model: nn.Module,
    given: Cumulants | Statistics,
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
    if not isinstance(given, Cumulants | Statistics):
        raise CumulantNetError(f"expected Cumulants or Statistics, not {type(given).__name__}")
    demand: Objective[Any] = _output(project, order)
    if isinstance(given, Statistics):
        demand = loss_objective(objective, given, not allow_invalid)
    return Evaluation(model, given, demand, truncation, backend, input_shape, mask).plan
