"""A classifier's accuracy and loss on labelled samples, and a regression's error."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import tracked
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.base.names import column_names, matched
from cumulantnet.runtime.base.parts import cat_rows, require_same_axes
from cumulantnet.runtime.statistics.labels import class_targets, model_classes, predicted_classes, sorted_classes
from cumulantnet.runtime.statistics.objectives import (
    SQUARED_ERROR,
    apparent_objective,
    cut_of,
    evaluating,
    names_of,
    objective_of,
    require_outputs,
    sample_losses,
)

_ROWS_AT_ONCE = 4096


class Score(NamedTuple):
    accuracy: float
    loss: float
    objective: str


class RegressionScore(NamedTuple):
    loss: float  # the mean squared error, summed over the targets
    r2: float  # the mean over the targets; NaN if one of them is constant


def regression_score(model: nn.Module, samples: NDArray[Any], targets: NDArray[np.float64]) -> RegressionScore:
    """`targets` is (count, outputs)."""
    outputs = _all_outputs(model, samples).numpy()
    require_outputs(outputs.shape[1], targets.shape[1], SQUARED_ERROR)
    errors, variances = np.square(outputs - targets).mean(0), (targets - targets[0]).var(0)
    return RegressionScore(float(errors.sum()), float(1 - np.mean(errors / np.where(variances, variances, np.nan))))


def score(
    model: nn.Module, samples: Tensor | ArrayLike, labels: Tensor | ArrayLike, objective: str | None = None
) -> Score:
    """Eqs. 42 and 40. The objective is the one that the model remembers, or is named, or that its outputs fit."""
    rows = samples if isinstance(samples, Tensor) else np.asarray(samples)
    classes, positions = sorted_classes(labels)
    if rows.ndim < 2 or len(rows) != len(positions) or not len(rows):
        raise CumulantNetError(
            f"samples of the shape {tuple(rows.shape)} do not go with {len(positions)} labels; "
            "they need the shape (count, inputs)"
        )
    input_names, class_names, _ = names_of(model)
    columns = matched(input_names, column_names(samples))
    outputs = _all_outputs(model, rows[:, columns] if columns else rows)
    count = max(2, outputs.shape[1])
    truth = torch.from_numpy(model_classes(classes, count, class_names)[positions])
    targets = class_targets(2)[truth] if outputs.shape[1] == 1 else nn.functional.one_hot(truth, count).double()
    objective = objective_of(model) or objective or apparent_objective(outputs, targets)
    named = predicted_classes(outputs, cut_of(objective))
    right = (named == truth) & ~outputs.isnan().any(dim=1)
    return Score(right.double().mean().item(), sample_losses(outputs, targets, objective).mean().item(), objective)


def output_count(model: nn.Module, samples: NDArray[Any]) -> int:
    return _all_outputs(model, samples[:1]).shape[1]


def _all_outputs(model: nn.Module, rows: Tensor | NDArray[Any]) -> Tensor:
    parts = (rows[start : start + _ROWS_AT_ONCE] for start in tracked(range(0, len(rows), _ROWS_AT_ONCE), "Scoring"))
    return cat_rows((_outputs(model, finite_tensor(part, "samples")) for part in parts), len(rows))


def _outputs(model: nn.Module, samples: Tensor) -> Tensor:
    like = next(model.parameters(), samples)
    require_same_axes(samples.shape[1:], shape := getattr(model, "input_shape", None))
    try:
        samples = samples.reshape(len(samples), *shape) if shape else samples
        with torch.no_grad(), evaluating(model):
            outputs: Tensor = model(samples.to(like))
    except RuntimeError as error:
        raise CumulantNetError(
            f"the model cannot take samples of the shape {tuple(samples.shape[1:])}: {error}"
        ) from error
    return outputs.reshape(len(samples), -1).to("cpu", torch.float64)
