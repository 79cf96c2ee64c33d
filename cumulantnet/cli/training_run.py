"""One run of `train`: read the source, describe it as asked, train, test and save."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli.options import refuse_options
from cumulantnet.cli.sources import Source, hold_out, labels_of, note, statistics_of
from cumulantnet.cli.training_settings import Coding, ObjectiveOption, Settings
from cumulantnet.runtime.analysis.scores import regression_score, score
from cumulantnet.runtime.io.data_files import is_safetensors
from cumulantnet.runtime.io.dataset import Dataset
from cumulantnet.runtime.io.model_files import save_model
from cumulantnet.runtime.io.statistics_files import load
from cumulantnet.runtime.networks.models import mlp, named_activation
from cumulantnet.runtime.propagation.choice import expecting_reruns
from cumulantnet.runtime.propagation.propagation import loss
from cumulantnet.runtime.propagation.schedule import activation_kernels, required_orders
from cumulantnet.runtime.propagation.truncation import Truncation, TruncationLike
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.estimation.scaling import COLUMNS, NONE, Scaling, choose_scaling
from cumulantnet.runtime.statistics.labels import class_targets
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.closure_check import MOST_CHECKED_SAMPLES, drawn_loss
from cumulantnet.runtime.training.methods import DRAWS
from cumulantnet.runtime.training.training import History, fit, fit_samples

_TEST_SHARE = 0.2
_BIAS_STD = 0.75


@expecting_reruns()
def run(source: Source, settings: Settings, out: Path | None) -> dict[str, object]:
    """Returns what `train --json` prints."""
    started = time.perf_counter()
    activation, truncation = named_activation(settings.activation), _truncation(settings)
    budget, mixture, objective = settings.budget(source.name), source.mixture(), settings.objective.keyword
    data, test = _read(source, settings)
    if isinstance(data, Statistics):
        inputs, outputs = data.cumulants.width, data._outputs
        on = settings.coding(has_components=not _is_by_class(data))
    else:
        inputs, outputs = data.samples.shape[1], _some_rows(data, 1)[1].shape[1]
        on = settings.coding(has_components=mixture is not None)
    # With a logit for each class, the largest wins, and no reader has to know where to cut a single one.
    widths = [inputs, *[budget.width] * budget.depth, max(outputs, 2) if objective == CROSS_ENTROPY else outputs]
    # On pixels the thesis's biases outweigh the inputs, and leave many rectifiers dead or linear from the start.
    usual_bias = 0.0 if isinstance(activation, nn.ReLU | nn.LeakyReLU) and mixture is None else _BIAS_STD
    bias_std = usual_bias if settings.bias_std is None else settings.bias_std
    model = mlp(widths, activation, settings.seed, bias_std=bias_std)
    scaling = None if source.is_task else _scaling(data, settings)
    scaled = _scaled(data, scaling)
    shared: dict[str, Any] = {
        "objective": objective,
        "weight_decay": settings.weight_decay,
        "schedule": settings.schedule.name.lower(),
        "seed": settings.seed,
        "backend": settings.backend.value,
        "progress": True,
    }

    stats, history, predicted = None, None, None
    if on is Coding.SAMPLES:
        assert isinstance(scaled, Dataset)  # `_read` refuses the other case
        rows = scaled.samples, _targets(scaled)
        fit_samples(model, *rows, budget.steps, settings.lr, batch_size=budget.batch_size, **shared)
    else:
        # A truncation that this network cannot have is refused before a long estimation.
        activation_kernels(model, Cumulants._trusted([torch.zeros(inputs), lambda: torch.eye(inputs)]), truncation)
        is_exactly_known = mixture is not None and settings.rank is None and settings.components is None
        stats = _statistics(
            mixture.components if mixture and is_exactly_known else scaled, on, model, settings, scaling
        )
        history = fit(
            model,
            stats,
            budget.steps,
            settings.lr,
            truncation,
            method=settings.method and settings.method.value,
            batch_size=settings.batch_size,
            spread=settings.spread,
            allow_invalid=settings.allow_invalid,
            check=_some_rows(scaled, MOST_CHECKED_SAMPLES) if isinstance(scaled, Dataset) else True,
            **shared,
        )
        predicted = None if stats.joint else _predicted_loss(model, stats, history, settings)
    if scaling:
        scaling.move_into(model)
    if stats and stats.joint and history:  # in the targets' own units
        predicted = _predicted_loss(model, scaling.unscaled(stats) if scaling else stats, history, settings)
    if out is not None:
        names = {"class_names": _class_names(data), "input_names": data.input_names, "target_names": data.target_names}
        save_model(model, out, objective=objective, **names)  # type: ignore[arg-type]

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


def _some_rows(data: Dataset, most: int) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Samples and their targets. One-hot targets for all rows could outweigh the data."""
    chosen = data.rows(np.random.default_rng(0).permutation(len(data.samples)) < most)
    return chosen.samples, _targets(chosen)


def _figures(model: nn.Module, data: Dataset, objective: str) -> dict[str, Any]:
    if data.targets is None:
        return score(model, data.samples, labels_of(data), objective)._asdict()
    return regression_score(model, data.samples, data.targets)._asdict()


@torch.no_grad()
def _predicted_loss(model: nn.Module, stats: Statistics, history: History, settings: Settings) -> float:
    objective = settings.objective.keyword
    if history.method == DRAWS:
        return drawn_loss(model, stats, objective)
    backend = "torch" if stats.joint else settings.backend.value  # one evaluation in float64 is not worth compiling
    return loss(model, stats, _truncation(settings), backend, objective=objective, allow_invalid=True).item()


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


def _scaling(data: Dataset | Statistics, settings: Settings) -> Scaling | None:
    if isinstance(data, Statistics):
        scaling = choose_scaling(data, settings.scale)
    else:
        scaling = choose_scaling(data.samples, settings.scale, data.targets)
    if scaling and settings.scale is None and scaling.kind != NONE:
        how = "column by column" if scaling.kind == COLUMNS else "by one common factor"
        note(f"the inputs are centred and scaled {how} for training; the model takes them unscaled")
    return scaling


def _scaled(data: Dataset | Statistics, scaling: Scaling | None) -> Dataset | Statistics:
    """Samples are scaled before estimation, so that directions and mixtures do not depend on their units."""
    if scaling is None or isinstance(data, Statistics):
        return data
    targets = None if data.targets is None else scaling.targets(data.targets)
    return dataclasses.replace(data, samples=scaling.samples(data.samples), targets=targets)


def _statistics(
    data: Dataset | Statistics, on: Coding, model: nn.Module, settings: Settings, scaling: Scaling | None
) -> Statistics:
    order = settings.input_order
    if order is None and settings.is_exact and on is Coding.CLASSES and not _is_by_class(data):
        order = required_orders(model)[1]
    if isinstance(data, Statistics):
        stats = _regrouped(data, on, order or data.cumulants.order)
        stats = scaling.statistics(stats) if scaling else stats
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
    has_own_targets = isinstance(data, Statistics) and data._own_targets is not None
    return None if has_own_targets or _is_regression(data) else data.class_names
