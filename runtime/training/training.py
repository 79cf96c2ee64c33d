"""`fit` and `fit_samples`: training on statistics or on samples, in place."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import AccuracyError, CumulantNetError, DivergenceError, ValidityError
from cumulantnet.runtime.backends.backends import check_backend
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.base.names import column_names
from cumulantnet.runtime.frontend.network import sample_shape
from cumulantnet.runtime.networks.invertible import require_flow
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.propagation.checked import DEEP_LIKELIHOOD
from cumulantnet.runtime.propagation.evaluation import Evaluation, shape_of_samples
from cumulantnet.runtime.propagation.objectives import SquaredError, loss_objective
from cumulantnet.runtime.propagation.outcomes import Loss, loss_of
from cumulantnet.runtime.propagation.schedule import Mask
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.propagation.validity import require_orders
from cumulantnet.runtime.sampling.forward import require_finite_parameters, tensors_of
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.estimation.estimation import estimate
from cumulantnet.runtime.statistics.objectives import (
    CROSS_ENTROPY,
    LIKELIHOOD,
    SQUARED_ERROR,
    against_zero,
    as_read,
    checked_objective,
    in_own_terms,
    names_of,
    remember,
    require_objective_of,
)
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training import checks
from cumulantnet.runtime.training.batches import Batch, Batches, DrawnBatches, checked_batch, first_parameter
from cumulantnet.runtime.training.compiled_trainer import compiled_trainer
from cumulantnet.runtime.training.descent import Descent, OptimiserLike, ScheduleLike, size_of
from cumulantnet.runtime.training.draws import Flags, flags_of
from cumulantnet.runtime.training.likelihood import Start, check_likelihood, likelihood_now, order_for_a_start
from cumulantnet.runtime.training.loop import run_steps
from cumulantnet.runtime.training.scaling import ScaledEnds, Spread, scale_ends
from cumulantnet.runtime.training.shrinkage import linear_chances, shrinkage_from_statistics
from cumulantnet.runtime.training.trainers import TorchTrainer, Trainer, on_batches

DIAGRAMS, DRAWS, SAMPLES = "diagrams", "draws", "samples"
_DRAWS_A_BATCH, _PROBE_ROWS = 128, 512
_MOST_STEPS = 10**15  # high enough to mean "until Ctrl-C"


@dataclass(frozen=True)
class History:
    """`loss` holds the loss before each step. `parameters` holds a flat row for each snapshot, from the start.

    `method` is "diagrams", "draws" or "samples", and `reason` says why. `shrinkage` is the share that was used.
    """

    loss: NDArray[np.float64]
    parameters: NDArray[np.floating] | None = None
    method: str | None = None
    reason: str | None = None
    shrinkage: float = 0.0


@without_autocast
@torch.inference_mode(False)
def fit(
    model: nn.Module,
    stats: Statistics,
    steps: int = 2000,
    lr: float = 1e-3,
    truncation: TruncationLike | None = None,
    backend: str = "auto",
    progress: bool = False,
    *,
    objective: str = SQUARED_ERROR,
    method: str = "auto",
    weight_decay: float = 0.0,
    schedule: ScheduleLike = "constant",
    optimiser: OptimiserLike = None,
    batch_size: int | None = None,
    spread: float | None = None,
    shrinkage: float | None = None,
    seed: int = 0,
    scale: bool = True,
    check: bool | tuple[Any, Any] = True,
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    allow_invalid: bool = False,
    snapshot_every: int | None = None,
) -> History:
    """Minimise the expected `objective` on the statistics, with Adam or another `optimiser`.

    `method="diagrams"` follows `loss` at the `truncation`, by default 2. `"draws"` takes fresh batches of `batch_size`
    rows from the groups, widened by `spread`, with labels moved toward a linear model's by the share `shrinkage`.
    `"auto"` takes the diagrams where they are exact or the statistics hold higher orders. With `scale`, data that is
    far from order one is trained on in scaled units; the model ends in the data's own. A new flow starts from the
    data's first three cumulants instead.

    A result that draws, or `check=(samples, targets)`, do not bear out raises `AccuracyError`, and the model gets its
    old weights back. A negative variance raises `ValidityError`, unless `allow_invalid`, and a loss that is not finite
    `DivergenceError`; then the model keeps its last good weights.
    """
    descent = Descent(whole_number(steps, "steps", 0, _MOST_STEPS), lr, weight_decay, schedule, optimiser)
    training, seed = _Training(model, objective, descent, progress, snapshot_every), whole_number(seed, "seed", least=0)
    stats = _aligned(against_zero(model, stats) if objective == LIKELIHOOD else stats, model)
    check_backend(backend)
    require_objective_of(stats, objective)
    options: dict[str, dict[str, Any]] = {
        DIAGRAMS: {"truncation": truncation, "mask": mask, "allow_invalid": allow_invalid or None},
        DRAWS: {"batch_size": batch_size, "spread": spread, "shrinkage": shrinkage},
    }
    method, reason = _asked_method(method or "auto", options, stats.cumulants.order)
    shape = sample_shape(model, stats.cumulants.width, shape_of_samples(model, stats.cumulants, input_shape))
    samples, flags = checks.samples_to_check(check, model, objective), flags_of(stats)
    # A mask and `allow_invalid` are for studying a failure.
    is_checked = check and descent.steps >= checks.LEAST_CHECKED_STEPS and mask is None and not allow_invalid
    classes = None if stats.joint or stats.own_targets is not None or len(stats.class_names) < 2 else stats.class_names

    def probe() -> tuple[Batch, float]:
        draws = DrawnBatches(stats, shape, first_parameter(model), _PROBE_ROWS, seed=0, flags=flags)
        return next(draws(1)), checks.constant_loss(stats, objective)

    with training.session(input_names=stats.input_names, class_names=classes, target_names=stats.target_names):
        if scale and objective != LIKELIHOOD and (ends := training.scale(Spread.of(stats), flags, probe)):
            stats, samples = ends.scaling.statistics(stats), samples and ends.scaling.batch(samples)
            flags = flags and flags_of(stats)

        def diagrams() -> Evaluation:
            fresh = private_generator(seed % 2**64) if objective == CROSS_ENTROPY else None
            demand = loss_objective(objective, stats, not allow_invalid, fresh)
            rule = 2 if truncation is None else truncation
            with torch.enable_grad():
                return Evaluation(as_read(objective, model), stats, demand, rule, backend, shape, mask, steps)

        run, reason = _choose(method, reason, diagrams, stats, objective, flags, bool(samples) or not check)
        if objective == LIKELIHOOD:
            training.place(stats, scale, lambda: likelihood_now(model, stats, run))
        if run:
            history = training.run(_on_diagrams(run, training, not allow_invalid), DIAGRAMS, reason, run)
        else:
            size = _DRAWS_A_BATCH if batch_size is None else whole_number(batch_size, "batch_size")
            widening = 1 if spread is None else size_of(spread, "spread")
            draws = DrawnBatches(stats, shape, first_parameter(model), size, seed, widening, flags)
            share = _shrink(draws, stats, shrinkage, bool(classes), bool(flags), descent.steps, seed)
            history = dataclasses.replace(training.run(training.on(draws), DRAWS, reason), shrinkage=share)
        if is_checked and training.start:
            training.start.check(predicted := likelihood_now(model, stats, run))
            check_likelihood(model, stats, run, predicted, samples)
        elif is_checked:
            if run:
                checks.check_diagrams(run, stats, objective, history.loss, samples)
            elif samples:
                checks.check_draws(model, stats, objective, shape, flags, samples)
            checks.check_progress(history.loss, checks.constant_loss(stats, objective), training.loss_unit)
        return training.in_own_units(history)


@torch.inference_mode(False)
def fit_samples(
    model: nn.Module,
    samples: Tensor | ArrayLike,
    targets: Tensor | ArrayLike | None = None,
    steps: int = 2000,
    lr: float = 1e-3,
    *,
    objective: str = SQUARED_ERROR,
    weight_decay: float = 0.0,
    schedule: ScheduleLike = "constant",
    optimiser: OptimiserLike = None,
    batch_size: int = 10,
    seed: int = 0,
    scale: bool = True,
    check: bool = True,
    backend: str = "auto",
    progress: bool = False,
    snapshot_every: int | None = None,
) -> History:
    """As `fit`, on shuffled batches (Eq. 40). `targets` is (count, outputs), or for cross-entropy class indices.

    The likelihood takes none.
    """
    descent = Descent(whole_number(steps, "steps", 0, _MOST_STEPS), lr, weight_decay, schedule, optimiser)
    training, like = _Training(model, objective, descent, progress, snapshot_every), first_parameter(model)
    check_backend(backend)
    size, seed = whole_number(batch_size, "batch_size"), whole_number(seed, "seed", least=0)
    rows = checked_batch(samples, targets, model, objective)
    # Every k-th row shows well enough whether the data needs scaling.
    few = Batch(*(each[:: len(each) // (2 * _PROBE_ROWS) + 1] for each in rows))

    def probe() -> tuple[Batch, float]:
        return few.to(like), checks.constant_loss_of(few.targets, None, objective)

    with training.session(input_names=column_names(samples)):
        is_regression = objective == SQUARED_ERROR and not rows.has_classes

        def spread_of(batch: Batch) -> Spread:
            return Spread.of_rows(batch.samples, batch.targets if is_regression else None)

        some = Batch(*(each[:: len(each) // checks.MOST_CHECKED_SAMPLES + 1] for each in rows))

        def loss_now() -> float:
            return checks.mean_loss(model, checks.in_parts(some), objective)

        if objective == LIKELIHOOD:
            stats = estimate(rows.samples.double(), order=order_for_a_start(rows.samples.shape[1]))
            training.place(against_zero(model, stats), scale, loss_now)
        elif scale and spread_of(few).is_off and (ends := training.scale(spread_of(rows), None, probe)):
            rows = ends.scaling.batch(rows)
        batches = Batches(*rows.to(like), size, seed)

        def make_trainer() -> Trainer:
            x, t = batches.samples[: batches.size], batches.targets[: batches.size]
            if backend != "torch" and x.ndim == 2 and x.is_cpu and objective == SQUARED_ERROR and descent.is_plain_adam:
                # A batch is a set of groups with no spread. A model that cannot be read is still trained, by torch.
                batch = Statistics(Cumulants(x), x.new_ones(len(x)), t)
                with contextlib.suppress(CumulantNetError), torch.enable_grad():
                    run = Evaluation(model, batch, SquaredError(checked=False), 1, backend, repeats=steps)
                    if compiled := compiled_trainer(run, training.parameters, descent, False, batches):
                        return compiled
            return training.on(batches)()

        history = training.run(make_trainer, SAMPLES)
        is_checked = check and descent.steps >= checks.LEAST_CHECKED_STEPS
        if is_checked and training.start:
            training.start.check(loss_now())
        elif is_checked:
            constant = checks.constant_loss_of(rows.targets, None, objective)
            checks.check_progress(history.loss, constant, training.loss_unit)
        return training.in_own_units(history)


class _Training:
    """What `fit` and `fit_samples` share: the model's state before, during and after the steps."""

    def __init__(
        self, model: nn.Module, objective: str, descent: Descent, progress: bool, snapshot_every: int | None
    ) -> None:
        self.model, self.parameters, self.descent = model, _trainable(model), descent
        self.objective = checked_objective(objective, LIKELIHOOD)
        self._progress, self._snapshot_every = progress, snapshot_every
        self.ends: ScaledEnds | None = None
        self.start: Start | None = None
        self._first_loss: float | None = None

    @contextlib.contextmanager
    def session(self, **names: Sequence[str] | None) -> Iterator[None]:
        """After a refusal the model is as it was. Otherwise it takes the data's own units, and knows its task."""
        before = [(tensor.detach(), tensor.detach().clone()) for tensor in tensors_of(self.model).values()]
        try:
            yield
        except BaseException as error:
            if isinstance(error, DivergenceError | ValidityError | KeyboardInterrupt):
                self._hand_over(names)
                raise
            for tensor, old in before:
                if not torch.equal(tensor, old):
                    tensor.copy_(old)
            if isinstance(error, AccuracyError):
                raise AccuracyError(f"{error}. The model keeps the weights that it had before") from None
            raise
        self._hand_over(names)

    def _hand_over(self, names: dict[str, Any]) -> None:
        if self.ends:
            self.ends.scaling.move_into(self.ends.first, self.ends.last)
        remember(self.model, self.objective, **names)

    def scale(self, spread: Spread, flags: Flags | None, probe: Callable[[], tuple[Batch, float]]) -> ScaledEnds | None:
        """`probe` gives a batch, and the loss of a constant."""
        if self.descent.steps and spread.is_off:
            batch, constant = probe()
            has_learnt = checks.mean_loss(self.model, [batch], self.objective) < 0.9 * constant
            self.ends = scale_ends(self.model, spread, flags, batch.samples, has_learnt)
        return self.ends

    def place(self, stats: Statistics, may_move: bool, loss: Callable[[], float]) -> None:
        """A flow that is new and has nothing frozen jumps to its start, as part of the first step."""
        self.start, is_new = Start(stats), getattr(self.model, "objective", None) != LIKELIHOOD
        if may_move and is_new and self.descent.steps and len(self.parameters) == len(list(self.model.parameters())):
            self._first_loss = self.start.take(require_flow(self.model, stats.cumulants.width), loss)

    def on(self, batches: Batches | DrawnBatches) -> Callable[[], Trainer]:
        return lambda: on_batches(self.model, self.objective, self.parameters, self.descent, batches)

    def run(
        self,
        make_trainer: Callable[[], Trainer],
        method: str,
        reason: str | None = None,
        diagrams: Evaluation | None = None,
    ) -> History:
        def snapshot() -> NDArray[np.floating]:
            with self.ends.unscaled() if self.ends else contextlib.nullcontext():
                flat = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
            return flat.to("cpu", torch.promote_types(flat.dtype, torch.float32)).numpy()

        watch = snapshot, self.descent.steps, self._progress, self._snapshot_every, method
        return History(
            *run_steps(make_trainer, *watch, diagrams.lowered.schedule if diagrams else None), method, reason
        )

    @property
    def loss_unit(self) -> float:
        return self.ends.loss_unit if self.ends else 1.0

    def in_own_units(self, history: History) -> History:
        if self._first_loss is not None:
            history.loss[0] = self._first_loss
        return dataclasses.replace(history, loss=history.loss * self.loss_unit) if self.ends else history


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


def _aligned(stats: Statistics, model: nn.Module) -> Statistics:
    if not isinstance(stats, Statistics):
        raise CumulantNetError(f"expected Statistics, not {type(stats).__name__}")
    try:
        return stats.aligned(*names_of(model))
    except CumulantNetError as error:
        raise CumulantNetError(
            f"{error}. To train it for another task, set its input_names, class_names or target_names to None"
        ) from None


def _asked_method(method: str, options: dict[str, dict[str, Any]], order: int) -> tuple[str, str]:
    """The method that is named, or that an option asks for, and why. `options` are those that only one method has."""
    if method not in ("auto", DIAGRAMS, DRAWS):
        raise CumulantNetError(f'method must be "auto", "{DIAGRAMS}" or "{DRAWS}", not {method!r}')
    reason = "as asked"
    for owner, own in options.items():
        for name in (name for name, value in own.items() if value is not None):
            if method == "auto":
                method, reason = owner, f"which {name} asks for"
            elif method != owner and own[name] is not True and (name, own[name]) != ("truncation", 2):
                raise CumulantNetError(f"{name} has no effect on training by {method}")
    if method == DRAWS and order > 2:
        raise CumulantNetError(
            f"cumulants cut off at order {order} define no distribution to draw from: train by diagrams, or on "
            "stats.truncated(2) (--input-order 2)"
        )
    return method, reason


def _choose(
    method: str,
    reason: str,
    diagrams: Callable[[], Evaluation],
    stats: Statistics,
    objective: str,
    flags: Flags | None,
    needs_no_draws: bool,
) -> tuple[Evaluation | None, str]:
    """The evaluation to follow, or None for draws; and why."""
    if method != "auto":
        return diagrams() if method == DIAGRAMS else None, reason
    if (order := stats.cumulants.order) > 2:
        run = diagrams()
        if objective == LIKELIHOOD and not (needs_no_draws or run.lowered.schedule.is_exact):
            raise AccuracyError(DEEP_LIKELIHOOD)
        # Draws check the means and covariances alone, and would miss a series in the higher orders that fails.
        first = next(iter(run.lowered.schedule.specs), None)
        if first and first.family and not first.family.is_polynomial and not needs_no_draws:
            raise AccuracyError(
                f"cumulants of order {order} enter an activation that is no polynomial as a series, which nothing can "
                "check. Use components of order 2, pass check=(samples, targets), or name a truncation (--truncation 2)"
            )
        return run, f"since order {order} cannot be drawn from"
    try:
        run = diagrams()
    except CumulantNetError:
        return None, "since the diagrams do not cover this model"
    if not checks.is_exact(run, stats, objective):
        return None, "since the diagrams are not exact here"
    if flags and (run.lowered.schedule.blocks or objective == CROSS_ENTROPY):
        return None, "since some columns have only two values, and are not Gaussian"
    return run, "which are exact here"


def _shrink(
    draws: DrawnBatches,
    stats: Statistics,
    share: float | None,
    has_classes: bool,
    has_flags: bool,
    steps: int,
    seed: int,
) -> float:
    """By default only on a table with flags, which is certainly not Gaussian."""
    if share is not None and (size_of(share, "shrinkage") > 1 or (share and not has_classes)):
        raise CumulantNetError(f"shrinkage is a share from 0 to 1, for two classes or more; not {share} here")
    if not (share or (share is None and has_classes and has_flags and steps >= checks.LEAST_CHECKED_STEPS)):
        return 0.0
    linear = linear_chances(stats, seed)
    share = shrinkage_from_statistics(stats, linear, steps, seed) if share is None else float(share)
    draws.relabel = lambda rows, targets: targets.lerp(linear(rows), share)
    return share


def _on_diagrams(run: Evaluation, training: _Training, checked: bool) -> Callable[[], Trainer]:
    stats = run.given
    assert isinstance(stats, Statistics)
    run.require_memory()
    if checked:
        require_orders(run.lowered.schedule, stats.cumulants)
    parameters, descent = training.parameters, training.descent

    def evaluate(_: object) -> Loss:
        run.refresh()
        found = loss_of(run)
        return Loss(in_own_terms(training.objective, training.model, found.value), found.margins)

    def make_trainer() -> Trainer:
        can_compile = training.objective == SQUARED_ERROR and not stats.joint and descent.is_plain_adam
        compiled = compiled_trainer(run, parameters, descent, checked, None) if can_compile else None
        return compiled or TorchTrainer(evaluate, parameters, descent)

    return make_trainer
