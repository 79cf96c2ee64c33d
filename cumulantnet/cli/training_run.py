"""One run of `train`: read the source, describe it as asked, train, test and save."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli.options import refuse_options
from cumulantnet.cli.sources import Source, hold_out, labels_of, note, statistics_of
from cumulantnet.cli.training_settings import Coding, Method, ObjectiveOption, Settings
from cumulantnet.runtime.analysis.scores import regression_score, score
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.io.data_files import is_safetensors
from cumulantnet.runtime.io.dataset import Dataset
from cumulantnet.runtime.io.model_files import save_model
from cumulantnet.runtime.io.statistics_files import load
from cumulantnet.runtime.networks.models import mlp, named_activation
from cumulantnet.runtime.propagation.propagation import loss
from cumulantnet.runtime.propagation.schedule import activation_kernels, required_orders
from cumulantnet.runtime.propagation.truncation import Truncation, TruncationLike
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.labels import class_targets
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.batches import Batch
from cumulantnet.runtime.training.checks import MOST_CHECKED_SAMPLES, drawn_loss
from cumulantnet.runtime.training.draws import Flags, flags_of
from cumulantnet.runtime.training.scaling import COLUMNS, NONE, Scaling, Spread, choose_scaling
from cumulantnet.runtime.training.shrinkage import best_shrinkage, held_out_losses
from cumulantnet.runtime.training.training import DRAWS, History, fit, fit_samples

_TEST_SHARE = 0.2
_BIAS_STD = 0.75


def run(source: Source, settings: Settings, out: Path | None, on_saved: Callable[[Path], None]) -> dict[str, object]:
    """Returns what `train --json` prints."""
    started = time.perf_counter()
    activation = named_activation(settings.activation)
    budget, mixture, objective = settings.budget(source.name), source.mixture(), settings.objective.keyword
    data, test = _read(source, settings)
    if isinstance(data, Statistics):
        inputs, outputs = data.cumulants.width, data.outputs
        on = settings.coding(has_components=not _is_by_class(data))
    else:
        inputs, outputs = data.samples.shape[1], _targets(_some_rows(data, 1)).shape[1]
        on = settings.coding(has_components=mixture is not None)
    # With a logit for each class, the largest wins, and no reader has to know where to cut a single one.
    widths = [inputs, *[budget.width] * budget.depth, max(outputs, 2) if objective == CROSS_ENTROPY else outputs]
    # On pixels the thesis's biases outweigh the inputs, and leave many rectifiers dead or linear from the start.
    usual_bias = 0.0 if isinstance(activation, nn.ReLU | nn.LeakyReLU) and mixture is None else _BIAS_STD
    bias_std = usual_bias if settings.bias_std is None else settings.bias_std
    model = mlp(widths, activation, settings.seed, bias_std=bias_std)
    shared: dict[str, Any] = {
        "steps": budget.steps,
        "lr": settings.lr,
        "objective": objective,
        "weight_decay": settings.weight_decay,
        "schedule": settings.schedule.name.lower(),
        "seed": settings.seed,
        "scale": False,
        "backend": settings.backend.value,
        "progress": True,
    }

    stats, history, predicted = None, None, None
    if on is Coding.SAMPLES:
        assert isinstance(data, Dataset)  # `_read` refuses the other case
        scaling = _scaling(source, Spread.of_rows(data.samples, data.targets), None, settings)
        fit_samples(model, *_scaled_rows(data, scaling), batch_size=budget.batch_size, **shared)
    else:
        # A truncation that this network cannot have is refused before a long estimation.
        example = Cumulants.from_packed([torch.zeros(inputs), lambda: torch.eye(inputs)])
        activation_kernels(model, example, _truncation(settings))
        is_exactly_known = mixture is not None and settings.rank is None and settings.components is None
        stats = _statistics(mixture.components if mixture and is_exactly_known else data, on, model, settings)
        flags = flags_of(stats, data.samples if isinstance(data, Dataset) else None)
        scaling = _scaling(source, Spread.of(stats), flags, settings)
        history = fit(
            model,
            scaling.statistics(stats) if scaling else stats,
            truncation=_truncation(settings) if settings.asks_for_diagrams else None,
            method=settings.method.value,
            batch_size=settings.batch_size,
            spread=settings.spread,
            shrinkage=_shrinkage(data, stats, settings, budget.steps) if flags else settings.shrinkage,
            allow_invalid=settings.allow_invalid,
            check=_scaled_rows(_some_rows(data, MOST_CHECKED_SAMPLES), scaling) if isinstance(data, Dataset) else True,
            **shared,
        )
    if scaling:
        scaling.move_into(model.double()[0], model[-1])  # the first bias now cancels an offset that may be large
    if stats and history:
        predicted = _predicted_loss(model, stats, flags, history, settings)
    if out is not None:
        names = {"class_names": _class_names(data), "input_names": data.input_names, "target_names": data.target_names}
        save_model(model, out, **names)  # type: ignore[arg-type]
        on_saved(out)

    on_training = _figures(model, data, objective) if isinstance(data, Dataset) else {}
    result = _figures(model, test, objective) if test else on_training
    return {
        "accuracy": result.get("accuracy"),
        "r2": result.get("r2"),
        "loss": result.get("loss", predicted),
        "predicted_loss": predicted,
        "training_loss": on_training.get("loss"),
        "best_accuracy": mixture.best_accuracy if mixture else None,
        "test_samples": len(test.samples) if test else 0,
        "on": on.value,
        "objective": objective,
        "method": history.method if history else None,
        "reason": history.reason if history else None,
        "shrinkage": history.shrinkage if history else None,
        "input_order": stats.cumulants.order if stats else None,
        "classes": None if _is_regression(data) else data.class_names,
        "targets": data.target_names,
        "widths": widths,
        "steps": budget.steps,
        "seed": settings.seed,
        "seconds": time.perf_counter() - started,
        "out": None if out is None else str(out),
    }


def _is_regression(data: Dataset | Statistics) -> bool:
    return (data.joint if isinstance(data, Statistics) else data.targets) is not None


def _targets(data: Dataset) -> NDArray[np.float64]:
    return class_targets(len(data.class_names)).numpy()[labels_of(data)] if data.targets is None else data.targets


def _some_rows(data: Dataset, most: int) -> Dataset:
    """One-hot targets for all rows could outweigh the data."""
    return data.rows(np.random.default_rng(0).permutation(len(data.samples)) < most)


def _scaled_rows(data: Dataset, scaling: Scaling | None) -> tuple[Any, Any]:
    if scaling is None:
        return data.samples, _targets(data)
    require_memory(16 * data.samples.size, "scaling the samples", "Run `estimate` and train on its file.")
    return scaling.batch(Batch(torch.tensor(data.samples), torch.tensor(_targets(data))))


def _shrinkage(data: Dataset | Statistics, stats: Statistics, settings: Settings, steps: int) -> float | None:
    """For a table with flags. Where there are rows, some are held out to choose it."""
    is_by_diagrams = settings.method is Method.DIAGRAMS or settings.asks_for_diagrams or stats.cumulants.order != 2
    if settings.shrinkage is not None or is_by_diagrams or stats.joint or settings.depth == 0:
        return settings.shrinkage
    if isinstance(data, Statistics):
        return None

    def describe(rows: NDArray[np.bool_]) -> Statistics:
        return statistics_of(data.rows(rows), 2, settings.rank, settings.components or 1, settings.seed)

    losses = held_out_losses(describe, data.samples, labels_of(data), steps, settings.seed)
    return None if losses is None else best_shrinkage(losses)


def _figures(model: nn.Module, data: Dataset, objective: str) -> dict[str, Any]:
    if data.targets is None:
        return score(model, data.samples, labels_of(data), objective)._asdict()
    return regression_score(model, data.samples, data.targets)._asdict()


@torch.no_grad()
def _predicted_loss(
    model: nn.Module, stats: Statistics, flags: Flags | None, history: History, settings: Settings
) -> float:
    """In the data's own units."""
    objective = settings.objective.keyword
    if history.method == DRAWS:
        return drawn_loss(model, stats, objective, (stats.cumulants.width,), flags)
    return loss(model, stats, _truncation(settings), "torch", objective=objective, allow_invalid=True).item()


def _truncation(settings: Settings) -> TruncationLike:
    if settings.is_exact:
        return "exact"
    return Truncation(int(settings.truncation or 2), alpha_order=settings.alpha_order, wide=settings.wide)


def _read(source: Source, settings: Settings) -> tuple[Dataset | Statistics, Dataset | None]:
    """What there is to train on, and the samples to test on."""
    data: Dataset | Statistics
    test = None
    if source.is_task:
        given = {"--test-share": settings.test_share, "--scale": settings.scale}
        refuse_options(given, f"is for files, and {source.name} is a built-in task")
        data, test = source.read_task()
    elif is_safetensors(source.name):
        reason = f"needs samples, and {source.name} holds statistics"
        source.refuse_file_options(reason)
        given = {
            "--rank": settings.rank,
            "--components": settings.components,
            "--test-share": settings.test_share,
        }
        refuse_options({"--on samples": settings.on is Coding.SAMPLES, **given}, reason)
        data = load(source.name)
    else:
        share = _TEST_SHARE if settings.test_share is None else settings.test_share
        data, test = hold_out(source.read_file(), share, settings.seed)
        if share and test is None:
            note("there are too few samples to hold any out")
    if _is_regression(data):
        if settings.objective is ObjectiveOption.CROSS_ENTROPY:
            raise CumulantNetError("--objective cross-entropy is for classes, and this is a regression")
    elif len(data.class_names) < 2:
        raise CumulantNetError(f"training needs two classes or more, and {source.name} has only one")
    return data, test


def _scaling(source: Source, spread: Spread, flags: Flags | None, settings: Settings) -> Scaling | None:
    if source.is_task or settings.scale == NONE:
        return None
    scaling = choose_scaling(spread, settings.scale, flags)
    if settings.scale is None and scaling.kind != NONE:
        how = "column by column" if scaling.kind == COLUMNS else "by one common factor"
        note(f"the inputs are centred and scaled {how} for training; the model takes them unscaled")
    return scaling if scaling.offset.any() or (scaling.unit != 1).any() else None


def _statistics(data: Dataset | Statistics, on: Coding, model: nn.Module, settings: Settings) -> Statistics:
    order = settings.input_order
    if order is None and settings.is_exact and on is Coding.CLASSES and not _is_by_class(data):
        order = required_orders(model)[1]
    if isinstance(data, Statistics):
        stats = _regrouped(data, on, order or data.cumulants.order)
    else:
        if on is Coding.COMPONENTS and settings.components is None:
            raise CumulantNetError("--on components needs --components C, the number of Gaussians a class")
        stats = statistics_of(data, order or 2, settings.rank, settings.components or 1, settings.seed)
    if stats.joint and stats.cumulants.order <= 2 and len(stats.labels) == 1 and settings.depth != 0:
        note("one Gaussian can only teach a straight line; for a curve, estimate with --components or --input-order 4")
    if stats.cumulants.order <= 2 and settings.truncation in (None, "1", "2"):
        reason = "needs an --input-order or --truncation above 2"
        refuse_options({"--alpha-order": settings.alpha_order}, reason)
    return stats


def _is_by_class(data: Dataset | Statistics) -> bool:
    return isinstance(data, Statistics) and len(data.labels) == len(data.class_names)


def _regrouped(stats: Statistics, on: Coding, order: int) -> Statistics:
    if on is Coding.CLASSES and not _is_by_class(stats):
        return stats.by_class(order)
    if on is Coding.COMPONENTS and _is_by_class(stats):
        raise CumulantNetError("the statistics have one group a class; run `estimate` with --components")
    if order > stats.cumulants.order:
        advice = "use --on classes" if on is Coding.COMPONENTS else "run `estimate` with that order"
        raise CumulantNetError(
            f"--input-order {order} is above the order {stats.cumulants.order} that the {on} hold; {advice}"
        )
    return stats.truncated(order)


def _class_names(data: Dataset | Statistics) -> tuple[str, ...] | None:
    """None for statistics with targets of their own, whose outputs do not stand for the sorted classes."""
    has_own_targets = isinstance(data, Statistics) and data.own_targets is not None
    return None if has_own_targets or _is_regression(data) else data.class_names
