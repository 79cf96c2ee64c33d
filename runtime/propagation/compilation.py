"""`compile`: `propagate` or `loss` for loops, with the model read once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.propagation.checked import checked_loss, checked_output
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.outcomes import valid_loss, valid_output
from cumulantnet.runtime.propagation.propagation import aligned, is_named, prepared
from cumulantnet.runtime.propagation.schedule import Mask
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.objectives import SQUARED_ERROR, require_objective_of
from cumulantnet.runtime.statistics.statistics import Statistics

_EXPECTED_CALLS = 100_000  # what "auto" weighs the time to compile against


@without_autocast
def compile(
    model: nn.Module,
    given: Cumulants | Statistics,
    truncation: TruncationLike | None = None,
    backend: str = "auto",
    *,
    objective: str = SQUARED_ERROR,
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    project: bool = False,
    order: int | None = None,
    allow_invalid: bool = False,
) -> "Compiled":
    """A module that gives `propagate` of Cumulants, or `loss` of Statistics, for inputs shaped like `given`.

    It uses the model's weights as they are at each call, and is differentiable by them and by its input. With no
    `truncation`, one is chosen now, by the check of `propagate` on this input and these weights. Calls are not checked.
    """
    options: dict[str, Any] = {"backend": backend, "input_shape": input_shape, "mask": mask, "objective": objective}
    options |= {"project": project, "order": order, "allow_invalid": allow_invalid}
    if isinstance(given, Statistics) and (project or order is not None):
        raise CumulantNetError("project and order are for Cumulants, and Statistics give a loss: pass stats.cumulants")
    if isinstance(given, Cumulants) and objective != SQUARED_ERROR:
        raise CumulantNetError("an objective needs Statistics, which have targets, and not Cumulants")
    if is_named(truncation, mask):
        return Compiled(model, given, truncation, options, marks_exact=False)
    run = prepared(model, given, None, **options)
    run = (checked_loss(run, objective) if isinstance(given, Statistics) else checked_output(run))[0]
    # The check vouches for the mean and the covariance alone.
    return Compiled(model, given, run.truncation, options | {"order": order or 2}, marks_exact=True)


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
        given = aligned(self.model, given)
        if (found := _signature(given)) != self._signature:
            raise CumulantNetError(f"compiled for {self._signature}, and called with {found}: compile again for those")
        if (shape := _cumulants(given).sample_shape) not in self._sample_shapes:
            raise CumulantNetError(f"compiled for samples of shape {self._options['input_shape']}, not {shape}")
        if isinstance(given, Statistics):
            require_objective_of(given, self._options["objective"])
            return valid_loss(self._evaluation(given))
        output = valid_output(run := self._evaluation(given))
        if self._marks_exact and run.lowered.schedule.is_exact:
            output.error = output.mean.new_zeros(output.batch_shape)
        return output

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
