"""`fit` and `fit_samples`: training on statistics or on samples, in place."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.backends.backends import NUMBA, check_backend
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.propagation.choice import has_vertices
from cumulantnet.runtime.propagation.cross_entropy import loss_objective
from cumulantnet.runtime.propagation.evaluation import Evaluation, require_finite_parameters
from cumulantnet.runtime.propagation.objectives import LossSlots, SquaredError
from cumulantnet.runtime.propagation.outcomes import Loss, loss_of
from cumulantnet.runtime.propagation.program.costs import plan_of
from cumulantnet.runtime.propagation.schedule import Mask
from cumulantnet.runtime.propagation.truncation import TruncationLike, as_rule
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.objectives import (
    CROSS_ENTROPY,
    SQUARED_ERROR,
    checked_objective,
    require_objective_of,
)
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.batches import Batches, DrawnBatches, checked_batch
from cumulantnet.runtime.training.closure_check import (
    LEAST_CHECKED_STEPS,
    check_against_draws,
    check_against_samples,
    drawn_loss,
    final_loss,
    samples_to_check,
)
from cumulantnet.runtime.training.descent import Descent, OptimiserLike, ScheduleLike, size_of
from cumulantnet.runtime.training.loop import run_steps
from cumulantnet.runtime.training.methods import DIAGRAMS, DRAWS, SAMPLES, chosen_method
from cumulantnet.runtime.training.trainers import TorchTrainer, Trainer

_DRAWS_A_BATCH = 128
_MOST_STEPS = 10**15  # high enough to mean "until Ctrl-C"
# Above this many operations a step, Python's overhead is small, and threads and skipped inputs gain more.
_COMPILED_OPERATIONS = 3e8


@dataclass(frozen=True)
class History:
    """`loss` holds the loss before each step. `parameters` holds a flat row for each snapshot, from the start.

    `method` is "diagrams", "draws" or "samples", and `reason` says why.
    """

    loss: NDArray[np.float64]
    parameters: NDArray[np.floating] | None = None
    method: str | None = None
    reason: str | None = None


@without_autocast
@torch.inference_mode(False)
def fit(
    model: nn.Module,
    stats: Statistics,
    steps: int = 2000,
    lr: float = 1e-3,
    truncation: TruncationLike = 2,
    backend: str = "auto",
    progress: bool = False,
    *,
    objective: str = SQUARED_ERROR,
    method: str | None = None,
    weight_decay: float = 0.0,
    schedule: ScheduleLike = "constant",
    optimiser: OptimiserLike = None,
    batch_size: int | None = None,
    spread: float | None = None,
    seed: int = 0,
    check: bool | tuple[Any, Any] = True,
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    allow_invalid: bool = False,
    snapshot_every: int | None = None,
) -> History:
    """Minimise the expected `objective` on the statistics, with Adam or another `optimiser`.

    `method="diagrams"` follows `loss`. `"draws"` takes fresh batches of `batch_size` rows from the groups, widened
    by `spread`. `"auto"` takes the diagrams where they are exact or the statistics hold higher orders; it is the
    default, except for the squared error of classes.

    After diagrams, a loss that draws do not bear out warns. `check=(samples, targets)` asks those instead.
    A negative variance raises `ValidityError`, unless `allow_invalid`; a loss that is not finite raises
    `DivergenceError`. Either way the model keeps its last good weights.
    """
    parameters, steps = _trainable(model), whole_number(steps, "steps", 0, _MOST_STEPS)
    descent, seed = Descent(steps, lr, weight_decay, schedule, optimiser), whole_number(seed, "seed", least=0)
    if not isinstance(stats, Statistics):
        raise CumulantNetError(f"expected Statistics, not {type(stats).__name__}")
    check_backend(backend)
    require_objective_of(stats, objective)
    samples = samples_to_check(check, parameters[0], objective)
    given = {
        DIAGRAMS: {"truncation": as_rule(truncation) != as_rule(2), "mask": mask is not None},
        DRAWS: {"batch_size": batch_size is not None, "spread": spread is not None},
    }
    method, reason = chosen_method(method, model, stats, objective, input_shape, given)
    # A mask and `allow_invalid` are for studying a failure.
    is_checked = check and steps >= LEAST_CHECKED_STEPS and mask is None and not allow_invalid
    vars(model)["objective"] = objective
    watch = parameters, steps, progress, snapshot_every, method
    if method == DRAWS:
        size = _DRAWS_A_BATCH if batch_size is None else whole_number(batch_size, "batch_size")
        draws = DrawnBatches(model, stats, input_shape, size, seed, 1 if spread is None else size_of(spread, "spread"))
        trainer = _on_batches(model, objective, parameters, descent, draws)
        history = History(*run_steps(lambda: trainer, *watch), method, reason)
        if samples and is_checked:
            predicted = drawn_loss(model, stats, objective, input_shape)
            check_against_samples(model, stats, objective, predicted, samples, method)
        return history

    fresh = private_generator(seed % 2**64) if objective == CROSS_ENTROPY else None
    demand = loss_objective(objective, stats, not allow_invalid, fresh)
    with torch.enable_grad():
        run = Evaluation(model, stats, demand, truncation, backend, input_shape, mask, steps)
    run.require_memory()

    def evaluate(_: object) -> Loss:
        run.refresh()
        return loss_of(run)

    def make_trainer() -> Trainer:
        can_compile = objective == SQUARED_ERROR and not stats.joint and descent.is_plain_adam
        compiled = _compiled(run, parameters, descent, not allow_invalid, None) if can_compile else None
        return compiled or TorchTrainer(evaluate, parameters, descent)

    history = History(*run_steps(make_trainer, *watch, run.lowered.schedule), method, reason)
    if samples and is_checked:
        check_against_samples(model, stats, objective, final_loss(history.loss), samples, method)
    elif is_checked:
        check_against_draws(model, stats, run, objective, history.loss, input_shape)
    return history


@torch.inference_mode(False)
def fit_samples(
    model: nn.Module,
    samples: Tensor | ArrayLike,
    targets: Tensor | ArrayLike,
    steps: int = 2000,
    lr: float = 1e-3,
    *,
    objective: str = SQUARED_ERROR,
    weight_decay: float = 0.0,
    schedule: ScheduleLike = "constant",
    optimiser: OptimiserLike = None,
    batch_size: int = 10,
    seed: int = 0,
    backend: str = "auto",
    progress: bool = False,
    snapshot_every: int | None = None,
) -> History:
    """As `fit`, on shuffled batches (Eq. 40). `targets` is (count, outputs), or for cross-entropy class indices."""
    parameters, steps = _trainable(model), whole_number(steps, "steps", 0, _MOST_STEPS)
    descent = Descent(steps, lr, weight_decay, schedule, optimiser)
    check_backend(backend)
    x, t = checked_batch(samples, targets, parameters[0], checked_objective(objective))
    batches = Batches(x, t, whole_number(batch_size, "batch_size"), whole_number(seed, "seed", least=0))
    vars(model)["objective"] = objective

    def make_trainer() -> Trainer:
        if backend != "torch" and x.ndim == 2 and x.is_cpu and objective == SQUARED_ERROR and descent.is_plain_adam:
            # A batch is a set of groups with no spread. A model that cannot be read is still trained, by torch.
            batch = Statistics(Cumulants(x[: batches.size]), x.new_ones(batches.size), t[: batches.size])
            with contextlib.suppress(CumulantNetError), torch.enable_grad():
                run = Evaluation(model, batch, SquaredError(checked=False), 1, backend, repeats=steps)
                if compiled := _compiled(run, parameters, descent, False, batches):
                    return compiled
        return _on_batches(model, objective, parameters, descent, batches)

    return History(*run_steps(make_trainer, parameters, steps, progress, snapshot_every, SAMPLES), SAMPLES)


def _on_batches(
    model: nn.Module, objective: str, parameters: list[Tensor], descent: Descent, batches: Batches | DrawnBatches
) -> Trainer:
    return TorchTrainer(lambda batch: Loss(batch.loss(model, objective), {}), parameters, descent, batches)


def _trainable(model: nn.Module) -> list[Tensor]:
    if not isinstance(model, nn.Module):
        raise CumulantNetError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    require_finite_parameters(model)
    parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise CumulantNetError("the model has no parameter that requires a gradient")
    if any(parameter.is_inference() or parameter.is_meta for parameter in parameters):
        raise CumulantNetError("the model was made in inference mode or on the meta device, and cannot be trained")
    if any(size > 1 and not stride for p in parameters for size, stride in zip(p.shape, p.stride(), strict=True)):
        raise CumulantNetError("a parameter is expanded, so its entries share their memory: clone it before training")
    return parameters


def _compiled(
    run: Evaluation[LossSlots], parameters: list[Tensor], descent: Descent, checked: bool, batches: Batches | None
) -> Trainer | None:
    """The compiled loop, for a small Program that it can replay."""
    is_uniform = all(p.dtype == run.like.dtype and p.is_cpu for p in parameters)
    program = run.lowered.program
    if not is_uniform or plan_of(program, NUMBA).operations > _COMPILED_OPERATIONS:
        return None
    # On samples, vertices would only approximate the activation and its slope.
    if (batches and has_vertices(program)) or not run.choice.loop_pays(program, descent.steps):
        return None
    from cumulantnet.runtime.training.compiled_trainer import compiled_trainer  # loads numba

    if trainer := compiled_trainer(run, parameters, descent, checked, batches):
        run.choice.note_loop(program)
    return trainer
