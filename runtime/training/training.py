"""`fit` and `fit_samples`: Adam on statistics or on samples, in place."""

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError, DivergenceError
from cumulantnet.runtime.base.checks import finite_tensor, whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.kernels.backends import NUMBA, check_backend
from cumulantnet.runtime.propagation.evaluation import Evaluation, require_finite_parameters
from cumulantnet.runtime.propagation.objectives import LossSlots, SquaredError
from cumulantnet.runtime.propagation.outcomes import Loss, loss_of
from cumulantnet.runtime.propagation.schedule import Mask, Schedule
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.propagation.validity import invalid
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.trainers import Batches, TorchTrainer, Trainer

# Python sees Ctrl-C and draws progress between chunks.
_CHUNK_SECONDS = 0.05
# Above this many operations a step, Python's overhead is small, and threads and skipped inputs gain more.
_COMPILED_OPERATIONS = 3e8


@dataclass(frozen=True)
class History:
    """`loss` holds the loss before each step. `parameters` holds a flat row for each snapshot, from the start."""

    loss: NDArray[np.float64]
    parameters: NDArray[np.floating] | None = None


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
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    allow_invalid: bool = False,
    snapshot_every: int | None = None,
) -> History:
    """Minimise `loss(model, stats)` with Adam.

    A negative variance raises `ValidityError`, unless `allow_invalid`; a loss that is not finite raises
    `DivergenceError`. Either way the model keeps its last good weights.
    """
    parameters, steps = _trainable(model, lr), whole_number(steps, "steps", least=0)
    if not isinstance(stats, Statistics):
        raise CumulantNetError(f"expected Statistics, not {type(stats).__name__}")
    with torch.enable_grad():
        run = Evaluation(model, stats, SquaredError(not allow_invalid), truncation, backend, input_shape, mask, steps)
    run.require_memory()

    def evaluate(_: None) -> Loss:
        run.refresh()
        return loss_of(run)

    def make_trainer() -> Trainer:
        return _compiled(run, parameters, lr, not allow_invalid, None) or TorchTrainer(evaluate, parameters, lr, None)

    return _train(make_trainer, parameters, steps, progress, snapshot_every, run.lowered.schedule)


@torch.inference_mode(False)
def fit_samples(
    model: nn.Module,
    samples: Tensor | ArrayLike,
    targets: Tensor | ArrayLike,
    steps: int = 2000,
    lr: float = 1e-3,
    *,
    batch_size: int = 10,
    seed: int = 0,
    backend: str = "auto",
    progress: bool = False,
    snapshot_every: int | None = None,
) -> History:
    """Minimise the mean squared error on shuffled batches (Eq. 40) with Adam. `targets` is (count, outputs)."""
    parameters, steps = _trainable(model, lr), whole_number(steps, "steps", least=0)
    check_backend(backend)
    x, t = (
        finite_tensor(data, name).detach().to(parameters[0])
        for data, name in ((samples, "samples"), (targets, "targets"))
    )
    if x.ndim < 2 or t.ndim not in (1, 2) or len(x) != len(t) or not x.numel():
        shapes = f"{tuple(x.shape)} and {tuple(t.shape)}"
        raise CumulantNetError(f"expected samples (count, ...) and targets (count, outputs), not {shapes}")
    t = t.reshape(len(t), -1)
    batches = Batches(x, t, whole_number(batch_size, "batch_size"), whole_number(seed, "seed", least=0))

    def evaluate(rows: Tensor) -> Loss:
        try:
            outputs = model(x[rows]).reshape(len(rows), -1)
        except (RuntimeError, ValueError) as error:
            raise CumulantNetError(f"the model cannot take samples of shape {tuple(x.shape[1:])}: {error}") from error
        if outputs.shape[1] != t.shape[1]:
            raise CumulantNetError(f"the model has {outputs.shape[1]} outputs, but the targets have {t.shape[1]}")
        return Loss((outputs - t[rows]).square().sum() / len(rows), {})

    def make_trainer() -> Trainer:
        if backend != "torch" and x.ndim == 2 and x.is_cpu:
            # A batch is a set of groups with no spread. A model that cannot be read is still trained, by torch.
            batch = Statistics(Cumulants(x[: batches.size]), x.new_ones(batches.size), t[: batches.size])
            with contextlib.suppress(CumulantNetError), torch.enable_grad():
                run = Evaluation(model, batch, SquaredError(checked=False), 1, backend, repeats=steps)
                if compiled := _compiled(run, parameters, lr, False, batches):
                    return compiled
        return TorchTrainer(evaluate, parameters, lr, batches)

    return _train(make_trainer, parameters, steps, progress, snapshot_every, None)


def _trainable(model: nn.Module, lr: float) -> list[Tensor]:
    if not isinstance(model, nn.Module):
        raise CumulantNetError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(lr, bool) or not isinstance(lr, numbers.Real) or not 0 <= lr < math.inf:
        raise CumulantNetError(f"lr must be a finite number that is not negative, not {lr!r}")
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
    run: Evaluation[LossSlots], parameters: list[Tensor], lr: float, checked: bool, batches: Batches | None
) -> Trainer | None:
    """The compiled loop, for a small Program that it can replay."""
    is_uniform = all(p.dtype == run.like.dtype and p.is_cpu for p in parameters)
    if run.backend is not NUMBA or run.plan.operations > _COMPILED_OPERATIONS or not is_uniform:
        return None
    from cumulantnet.runtime.training.compiled_trainer import compiled_trainer  # loads numba

    return compiled_trainer(run, parameters, float(lr), checked, batches)


def _train(
    make_trainer: Callable[[], Trainer],
    parameters: list[Tensor],
    steps: int,
    progress: bool,
    snapshot_every: int | None,
    schedule: Schedule | None,
) -> History:
    every = steps + 1 if snapshot_every is None else whole_number(snapshot_every, "snapshot_every")

    def snapshot() -> NDArray[np.floating]:
        flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
        return flat.to("cpu", torch.promote_types(flat.dtype, torch.float32)).numpy()

    losses, snapshots = [np.empty(0)], [snapshot()] if snapshot_every else []
    if snapshots:
        taken = steps // every + 1
        require_memory(2 * taken * snapshots[0].nbytes, f"keeping {taken:,} snapshots", "Raise snapshot_every.")
    done, chunk = 0, 1
    with _progress_bar(steps, progress) as show:
        trainer = make_trainer()
        while done < steps:
            count, start = min(chunk, steps - done, every - done % every), time.perf_counter()
            outcome = trainer.advance(count, is_last=done + count == steps)
            done += len(outcome.losses)
            if outcome.negative_at and schedule:
                raise invalid(
                    schedule, f"training stopped at step {done}: a variance {outcome.negative_at} is negative"
                )
            if outcome.failed:
                advice = "The model keeps its last finite weights. " if done else ""
                advice += "Lower the learning rate, scale the inputs down, or use float64."
                raise DivergenceError(f"the loss is not finite at step {done}. {advice}")
            losses.append(outcome.losses)
            if done % every == 0:
                snapshots.append(snapshot())
            show(done, outcome.losses[-1])
            chunk = max(1, int(count * _CHUNK_SECONDS / max(time.perf_counter() - start, 1e-6)))
    return History(np.concatenate(losses), np.stack(snapshots) if snapshots else None)


@contextlib.contextmanager
def _progress_bar(steps: int, visible: bool) -> Iterator[Callable[[int, float], None]]:
    if not visible:
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (
        "training",
        BarColumn(),
        MofNCompleteColumn(),
        "{task.description}",
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("compiling", total=steps)
        yield lambda done, value: bar.update(task, completed=done, description=f"loss {value:.4g}")
