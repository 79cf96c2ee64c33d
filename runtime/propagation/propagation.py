"""`propagate`, `loss` and `plan`: what a network does to a distribution, and what finding out costs."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.networks.network import Affine
from cumulantnet.runtime.propagation.costs import Plan
from cumulantnet.runtime.propagation.evaluation import Evaluation, require_finite_parameters
from cumulantnet.runtime.propagation.factored import packed_third
from cumulantnet.runtime.propagation.schedule import Mask
from cumulantnet.runtime.propagation.states import Hidden, Source
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.propagation.validity import cause, invalid, is_indefinite, margin, nearest_valid
from cumulantnet.runtime.statistics.cumulants import Cumulants, Form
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
) -> Cumulants:
    """The cumulants of `model(x)`, given those of x. Differentiable, in the model's dtype and on its device.

    `input_shape` is the shape of one sample, for a model that takes images. `mask` switches diagrams off by
    their ids, everywhere or as {activation: ids}. A covariance that the truncation leaves indefinite warns;
    with `project` it is replaced by the nearest valid one, at every layer.
    """
    run = Evaluation(model, _expect(cumulants, Cumulants), truncation, backend, input_shape, mask)
    state: Source | Hidden = run.source
    negative = None
    for block, _, state in run.walk(project):
        checked = not (negative or run.plan.is_safe or project or run.like.is_meta) and len(state.cumulants) > 1
        if checked and margin(state.cumulants[1]) < 0:
            negative = block.activation.name
    output = _result(run, state, run.plan.readout, run.plan.widths[-2], run.plan.order, project)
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
    run = Evaluation(model, _expect(cumulants, Cumulants), truncation, backend, input_shape, mask)
    layers: list[Layer] = []
    state: Source | Hidden = run.source
    widths, order = run.plan.widths, max(run.plan.order, 2)
    for (block, _, after), width, units in zip(run.walk(project), widths, widths[1:], strict=False):
        before = _result(run, state, block.affine, width, order, project, lazily=True)
        identity = Affine(None, None, block.activation.name)
        layers.append(Layer(identity.name, before, _result(run, after, identity, units, block.spec.order, project)))
        state = after
    output = _result(run, state, run.plan.readout, widths[-2], run.plan.order, project)
    layers.append(Layer("output", output, output))
    for layer in layers:
        if _report(run, model, "the output" if layer.after is output else layer.name, layer.after):
            break
    return layers


def _expect(given: Cumulants | Statistics, kind: type) -> Cumulants | Statistics:
    if not isinstance(given, kind):
        hint = ": pass stats.cumulants" if isinstance(given, Statistics) else ""
        raise CumulantNetError(f"expected {kind.__name__}, not {type(given).__name__}{hint}")
    return given


def _result(
    run: Evaluation,
    state: Source | Hidden,
    affine: Affine,
    width: int,
    order: int,
    project: bool,
    lazily: bool = False,
) -> Cumulants:
    """The cumulants after an affine map. Higher orders that are costly and rarely read wait until they are."""
    batch, third = run.cumulants.batch_shape, state.third if isinstance(state, Hidden) else None
    at_once = min(order, 2) if lazily or third else order
    tensors = run.whole(state, affine, width, at_once)
    if project and order > 1:
        tensors[1] = nearest_valid(tensors[1])
    forms: list[Form] = [tensor.reshape(*batch, *tensor.shape[1:]) for tensor in tensors]
    if order > at_once:
        # A copy, since the model may be trained on before the cumulant is read.
        frozen = replace(affine, weight=None if affine.weight is None else affine.weight.clone())
        tracking = torch.is_grad_enabled()

        @functools.cache
        @without_autocast
        def later(n: int) -> Tensor:
            with torch.set_grad_enabled(tracking):
                if third:
                    packed = packed_third(third.mapped(run.backend, run.parameters(frozen, width)[0])[0], tensors[0])
                else:
                    run.require_memory_to_map(state, width, tensors[0].shape[1], n)
                    packed = run.whole(state, frozen, width, n)[-1]
                return packed.reshape(*batch, -1)

        forms += [functools.partial(later, n) for n in range(3, order + 1)]
    return Cumulants._trusted(forms)


def _report(run: Evaluation, model: nn.Module, name: str, result: Cumulants, negative: str | None = None) -> bool:
    """Refuse a model with NaN, and warn of a result that is no distribution's. True if there was a warning."""
    if (not run.like.is_cpu and run.plan.is_safe) or run.like.is_meta or torch._C._are_functorch_transforms_active():
        return False
    if not all(math.isfinite(form.detach().sum()) for form in result._forms if isinstance(form, Tensor)):
        require_finite_parameters(model)
        problem = f"the cumulants of {name} overflow {run.like.dtype}"
    elif negative or (not run.plan.is_safe and result.order > 1 and is_indefinite(result.cov)):
        finding = f"a variance after {negative} is negative" if negative else f"the covariance of {name} is indefinite"
        problem = f"{finding}, because {cause(run.plan)}; project=True gives the nearest valid covariance"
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
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    allow_invalid: bool = False,
) -> Tensor:
    """The expected squared error of Eq. 55: a scalar for any torch optimiser.

    On the CPU, a negative loss raises `ValidityError` and a negative variance warns, unless `allow_invalid`.
    On other devices nothing is checked, since that would wait for the device at every step.
    """
    run = Evaluation(model, _expect(stats, Statistics), truncation, backend, input_shape, mask)
    can_look = run.like.is_cpu and not torch._C._are_functorch_transforms_active()
    result = run.loss(checked=can_look and not allow_invalid)
    if can_look and not result.value.isfinite():
        require_finite_parameters(model)
    if place := next((place for place, value in result.margins.items() if value < 0), None):
        if result.value < 0:
            raise invalid(run.plan, f"the loss is {result.value.item():.3g}: a variance {place} is negative")
        warnings.warn(str(invalid(run.plan, f"a variance {place} is negative")), CumulantNetWarning, stacklevel=3)
    return result.value


@without_autocast
def plan(
    model: nn.Module,
    given: Cumulants | Statistics,
    truncation: TruncationLike = 2,
    backend: str = "auto",
    *,
    input_shape: Sequence[int] | None = None,
) -> Plan:
    """The steps, operations and peak memory of `loss` (given Statistics) or `propagate` (given Cumulants).

    Nothing is run. The gradient is counted unless this is called under `torch.no_grad()`.
    """
    if not isinstance(given, Cumulants | Statistics):
        raise CumulantNetError(f"expected Cumulants or Statistics, not {type(given).__name__}")
    return Evaluation(model, given, truncation, backend, input_shape, None).costs
