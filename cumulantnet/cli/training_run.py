"""One run of `train`: read the source, describe it as asked, train, test and save."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from cumulantnet._base.activation_text import parse_activation
from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli.options import refuse_options
from cumulantnet.cli.scaling import Scaling, choose_scaling
from cumulantnet.cli.sources import Source, hold_out, labels_of, note, statistics_of
from cumulantnet.cli.training_settings import Coding, Scale, Settings
from cumulantnet.runtime.analysis.scores import score
from cumulantnet.runtime.data.data_files import is_safetensors
from cumulantnet.runtime.data.dataset import Dataset
from cumulantnet.runtime.networks.activations import Polynomial, Quadratic
from cumulantnet.runtime.networks.models import mlp
from cumulantnet.runtime.propagation.propagation import loss
from cumulantnet.runtime.propagation.schedule import activation_kernels, required_orders
from cumulantnet.runtime.propagation.truncation import Truncation, TruncationLike
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.labels import class_targets, sorted_classes
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.storage.model_files import save_model
from cumulantnet.runtime.storage.statistics_files import load
from cumulantnet.runtime.training.training import fit, fit_samples

_TEST_SHARE = 0.2
_BIAS_STD = 0.75
_MODULES: dict[str, Callable[..., nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "elu": nn.ELU,
    "quadratic": lambda alpha=0.5: Quadratic(alpha),
    "cubic": lambda alpha=0.5, beta=0.1: Polynomial([0, 1, alpha, beta]),
}


def run(source: Source, settings: Settings, out: Path | None) -> dict[str, object]:
    """Returns what `train --json` prints."""
    started = time.perf_counter()
    activation, truncation = _activation(settings.activation), _truncation(settings)
    budget, mixture = settings.budget(source.name), source.mixture()
    data, test = _read(source, settings)
    if isinstance(data, Statistics):
        inputs, outputs = data.cumulants.width, data.targets.shape[1]
        on = settings.coding(has_components=not _is_by_class(data))
    else:
        inputs, outputs = data.samples.shape[1], class_targets(len(data.class_names)).shape[1]
        on = settings.coding(has_components=mixture is not None)
    widths = [inputs, *[budget.width] * budget.depth, outputs]
    # On pixels the thesis's biases outweigh the inputs, and leave many rectifiers dead or linear from the start.
    usual_bias = 0.0 if isinstance(activation, nn.ReLU | nn.LeakyReLU) and mixture is None else _BIAS_STD
    bias_std = usual_bias if settings.bias_std is None else settings.bias_std
    model = mlp(widths, activation, settings.seed, bias_std=bias_std)
    scaling = None if source.is_task else _scaling(data, settings)

    stats, predicted = None, None
    backend = settings.backend.value
    if on is Coding.SAMPLES:
        assert isinstance(data, Dataset)  # `_read` refuses the other case
        samples = scaling.samples(data.samples) if scaling else data.samples
        targets = class_targets(len(data.class_names))[labels_of(data)]
        fit_samples(
            model,
            samples,
            targets,
            budget.steps,
            settings.lr,
            batch_size=budget.batch_size,
            seed=settings.seed,
            backend=backend,
            progress=True,
        )
    else:
        # A truncation that this network cannot have is refused before a long estimation.
        activation_kernels(model, Cumulants._trusted([torch.zeros(inputs), lambda: torch.eye(inputs)]), truncation)
        is_exactly_known = mixture is not None and settings.rank is None and settings.components is None
        stats = _statistics(mixture.components if mixture and is_exactly_known else data, on, model, settings, scaling)
        invalid = settings.allow_invalid
        fit(model, stats, budget.steps, settings.lr, truncation, backend, progress=True, allow_invalid=invalid)
        with torch.no_grad():
            predicted = loss(model, stats, truncation, backend, allow_invalid=True).item()
    if scaling:
        scaling.move_into(model)
    if out is not None:
        save_model(model, out, class_names=_class_names(data), input_names=data.input_names)

    on_training = score(model, data.samples, labels_of(data)) if isinstance(data, Dataset) else None
    result = score(model, test.samples, labels_of(test)) if test else on_training
    return {
        "accuracy": result.accuracy if result else None,
        "loss": result.loss if result else predicted,
        "predicted_loss": predicted,
        "training_loss": on_training.loss if on_training else None,
        "best_accuracy": mixture.best_accuracy if mixture else None,
        "test_samples": len(test.samples) if test else 0,
        "on": on.value,
        "input_order": stats.cumulants.order if stats else None,
        "classes": data.class_names,
        "widths": widths,
        "steps": budget.steps,
        "seed": settings.seed,
        "seconds": time.perf_counter() - started,
        "out": None if out is None else str(out),
    }


def _activation(text: str) -> nn.Module:
    parsed = parse_activation(text)
    if parsed.name in _MODULES:
        return _MODULES[parsed.name](*parsed.parameters)
    if not parsed.family.is_polynomial:
        raise CumulantNetError(f"--activation {text} is no particular function; name one, such as relu")
    coefficients = parsed.numeric_coefficients()
    is_quadratic = len(coefficients) == 3 and coefficients[:2] == (0, 1)
    return Quadratic(coefficients[2]) if is_quadratic else Polynomial(coefficients)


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
    if len(data.class_names) < 2:
        raise CumulantNetError(f"training needs two classes or more, and {source.name} has only one")
    return data, test


def _scaling(data: Dataset | Statistics, settings: Settings) -> Scaling | None:
    scaling = choose_scaling(data if isinstance(data, Statistics) else data.samples, settings.scale)
    if scaling and settings.scale is None:
        how = "column by column" if scaling.kind is Scale.COLUMNS else "by one common factor"
        note(f"the inputs are centred and scaled {how} for training; the model takes them unscaled")
    return scaling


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
        # Scaling comes first, so that principal directions and mixtures do not depend on the units.
        scaled = dataclasses.replace(data, samples=scaling.samples(data.samples)) if scaling else data
        stats = statistics_of(scaled, order or 2, settings.rank, settings.components or 1, settings.seed)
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
    if isinstance(data, Statistics):
        usual = class_targets(len(data.class_names))[sorted_classes(data.labels)[1]]
        if not np.array_equal(usual.numpy(), data.targets.numpy()):
            return None
    return data.class_names
