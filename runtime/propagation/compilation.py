"""`compile`: `propagate` or `loss` for loops, with the model read once."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.frontend.layers import SeveralOutputsError
from cumulantnet.runtime.propagation.arguments import Arguments, Joint, are_arguments, bind, by_key, joined
from cumulantnet.runtime.propagation.checked import checked_loss, checked_output
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.outcomes import valid_loss, valid_output
from cumulantnet.runtime.propagation.propagation import aligned, is_named, prepared
from cumulantnet.runtime.propagation.schedule import Mask
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.objectives import (
    LIKELIHOOD,
    SQUARED_ERROR,
    against_zero,
    in_own_terms,
    require_objective_of,
)
from cumulantnet.runtime.statistics.statistics import Statistics

_EXPECTED_CALLS = 100_000  # what "auto" weighs the time to compile against


@without_autocast
def compile(
    model: nn.Module,
    given: Arguments | Statistics,
    truncation: TruncationLike | None = None,
    backend: str = "auto",
    *,
    objective: str = SQUARED_ERROR,
    input_shape: Any = None,
    mask: Mask = None,
    project: bool = False,
    order: int | None = None,
    allow_invalid: bool = False,
    cross: bool = False,
) -> "Compiled | CompiledJoint":
    """A module that gives `propagate` of Cumulants, or `loss` of Statistics, for inputs shaped like `given`.

    It uses the model's weights as they are at each call, and is differentiable by them and by its input. With no
    `truncation`, one is chosen now, by the check of `propagate` on this input and these weights. Calls are not checked.
    """
    options: dict[str, Any] = {"backend": backend, "input_shape": input_shape, "mask": mask, "objective": objective}
    options |= {"project": project, "order": order, "allow_invalid": allow_invalid}
    given = against_zero(model, given) if objective == LIKELIHOOD else given
    if isinstance(given, Statistics):
        if project or order is not None or cross:
            raise CumulantNetError(
                "project and order are for Cumulants, as is cross. Statistics give a loss: pass stats.cumulants"
            )
        return _compiled(model, given, truncation, options)
    if objective != SQUARED_ERROR:
        raise CumulantNetError("an objective needs Statistics, which have targets, and not Cumulants")
    if not (are_arguments(given) or cross):
        with contextlib.suppress(SeveralOutputsError):
            return _compiled(model, given, truncation, options)
    return CompiledJoint(model, given, truncation, options, bool(cross))


def _compiled(model: nn.Module, given: Any, truncation: TruncationLike | None, options: dict[str, Any]) -> "Compiled":
    if is_named(truncation, options["mask"]):
        return Compiled(model, given, truncation, options, marks_exact=False)
    run = prepared(model, given, None, **options)
    run = (checked_loss(run, options["objective"]) if isinstance(given, Statistics) else checked_output(run))[0]
    # The check vouches for the mean and the covariance alone.
    return Compiled(model, given, run.truncation, options | {"order": options["order"] or 2}, marks_exact=True)


class CompiledJoint(nn.Module):
    """For several arguments or outputs. The model is read again when an argument changes that is no sample."""

    def __init__(self, model: nn.Module, given: Any, truncation: Any, options: dict[str, Any], cross: bool) -> None:
        super().__init__()
        self.model, self.training, self._cross, self._shapes = model, model.training, cross, options["input_shape"]
        self._bind(given, lambda joint, whole: _compiled(joint, whole, truncation, options | {"input_shape": None}))
        self.truncation, self._signature = self._inner[1].truncation, _signatures(by_key(given))

    def _bind(self, given: Any, compiled: Callable[[Joint, Cumulants], "Compiled"]) -> None:
        try:
            joint, whole = bind(self.model, given, self._shapes, self._cross, for_loops=True)
            inner = compiled(joint, whole)
        except CumulantNetError as error:  # an argument without noise may meet an operation that has no rule
            if isinstance(error, AccuracyError):
                raise
            joint, whole = bind(self.model, given, self._shapes, self._cross)
            inner = compiled(joint, whole)
        fixed = {key: value for key, value in by_key(given).items() if key not in joint.columns}
        self._inner = joint, inner, fixed  # in a tuple, so that the model stays the one submodule

    def forward(self, given: Any) -> Cumulants:
        arguments = by_key(
            given if are_arguments(given) or not isinstance(given, Cumulants) else aligned(self.model, given)
        )
        if (found := _signatures(arguments)) != self._signature:
            known, new = ({key: str(each) for key, each in side.items()} for side in (self._signature, found))
            raise CumulantNetError(f"compiled for {known}, and called with {new}: compile again for those")
        if not all(_is_same(arguments[key], value) for key, value in self._inner[2].items()):
            self._bind(given, self._inner[1].for_other)
        joint, inner, _ = self._inner
        return joint.split(inner(joined(joint, arguments)))


def _signatures(arguments: Mapping[Any, Any]) -> dict[Any, object]:
    return {
        key: _signature(value) if isinstance(value, Cumulants) else getattr(value, "shape", "no array")
        for key, value in arguments.items()
    }


def _is_same(value: Any, before: Any) -> bool:
    return value is before or (type(value) is type(before) and isinstance(value, int | float | str) and value == before)


class Compiled(nn.Module):
    """What `compile` returns. `model` is its one submodule, and `truncation` the one that was named or chosen."""

    def __init__(
        self,
        model: nn.Module,
        given: Cumulants | Statistics,
        truncation: Any,
        options: dict[str, Any],
        marks_exact: bool,
    ) -> None:
        super().__init__()
        self.model, self.truncation, self._options, self._marks_exact = model, truncation, options, marks_exact
        self._reading: _Reading | None = None
        run = self._evaluation(given)
        run.capture()
        self.training, self._signature = model.training, _signature(run.given)
        self._sample_shapes = {None, run.shape, _cumulants(given).sample_shape}
        self._options = options | {"input_shape": run.shape}

    @without_autocast
    def forward(self, given: Cumulants | Statistics) -> Cumulants | Tensor:
        if not isinstance(given, Cumulants | Statistics):
            raise CumulantNetError(f"compiled for {self._signature}, and called with {type(given).__name__}")
        objective = self._options["objective"]
        given = aligned(self.model, against_zero(self.model, given) if objective == LIKELIHOOD else given)
        if (found := _signature(given)) != self._signature:
            raise CumulantNetError(f"compiled for {self._signature}, and called with {found}: compile again for those")
        if (shape := _cumulants(given).sample_shape) not in self._sample_shapes:
            raise CumulantNetError(f"compiled for samples of shape {self._options['input_shape']}, not {shape}")
        if isinstance(given, Statistics):
            require_objective_of(given, objective)
            return in_own_terms(objective, self.model, valid_loss(self._evaluation(given)))
        output = valid_output(run := self._evaluation(given))
        if self._marks_exact and run.lowered.schedule.is_exact:
            output.error = output.mean.new_zeros(output.batch_shape)
        return output

    def for_other(self, model: nn.Module, given: Cumulants) -> "Compiled":
        return Compiled(model, given, self.truncation, self._options | {"input_shape": None}, self._marks_exact)

    def _evaluation(self, given: Cumulants | Statistics) -> Evaluation:
        reading = self._reading
        if reading and reading.structure == _structure(reading.modules):
            return reading.run.on(given)
        run = prepared(self.model, given, self.truncation, repeats=_EXPECTED_CALLS, **self._options)
        modules = [self, *self.model.modules()]
        self._reading = _Reading(run, modules, _structure(modules), [*self.parameters(), *self.buffers()])
        return run

    def extra_repr(self) -> str:
        return f"for {self._signature}, truncation={self.truncation!r}"

    def __getstate__(self) -> dict[str, Any]:
        """A capture holds addresses, so a copy reads its own model at its first call."""
        return {**vars(self), "_reading": None}


class _Reading(NamedTuple):
    """It lasts as long as the `structure` of the modules does."""

    run: Evaluation
    modules: list[nn.Module]
    structure: list[object]
    tensors: list[Tensor]  # kept alive, so that no other takes their ids


def _structure(modules: Sequence[nn.Module]) -> list[object]:
    """It changes with `to`, `eval` and `requires_grad_`, and where a tensor or a layer is replaced."""
    found: list[object] = [module.training for module in modules[1:]]
    for module in modules:
        found += map(id, module._modules.values())
        for x in (*module._parameters.values(), *module._buffers.values()):
            found.append(x is not None and (id(x), x.shape, x.dtype, x.device, x.requires_grad))
    return found


class _Signature(NamedTuple):
    order: int
    shape: tuple[int, ...]  # of the mean
    outputs: int | None  # of the targets

    def __str__(self) -> str:
        kind, targets = ("Statistics", f" and {self.outputs} targets") if self.outputs else ("Cumulants", "")
        return f"{kind} of order {self.order} with a mean of shape {self.shape}{targets}"


def _signature(given: Cumulants | Statistics) -> _Signature:
    x = _cumulants(given)
    return _Signature(x.order, (*x.batch_shape, x.width), given.outputs if isinstance(given, Statistics) else None)


def _cumulants(given: Cumulants | Statistics) -> Cumulants:
    return given.cumulants if isinstance(given, Statistics) else given
