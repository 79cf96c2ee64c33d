"""A classifier's accuracy and loss on labelled samples."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.statistics.labels import class_targets, model_classes, predicted_classes, sorted_classes

_ROWS_AT_ONCE = 4096


class Score(NamedTuple):
    accuracy: float
    loss: float


def score(model: nn.Module, samples: Tensor | ArrayLike, labels: Tensor | ArrayLike) -> Score:
    """Eqs. 42 and 40."""
    rows = samples if isinstance(samples, Tensor) else np.asarray(samples)
    classes, positions = sorted_classes(labels)
    if rows.ndim < 2 or len(rows) != len(positions) or not len(rows):
        raise CumulantNetError(
            f"samples of the shape {tuple(rows.shape)} do not go with {len(positions)} labels; "
            "they need the shape (count, inputs)"
        )
    chunks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
    outputs = torch.cat([_outputs(model, finite_tensor(chunk, "samples")) for chunk in chunks])
    count = max(2, outputs.shape[1])
    truth = torch.from_numpy(model_classes(classes, count, getattr(model, "class_names", None))[positions])
    targets = class_targets(2) if outputs.shape[1] == 1 else torch.eye(count)
    right = (predicted_classes(outputs) == truth) & ~outputs.isnan().any(dim=1)
    return Score(right.double().mean().item(), (outputs - targets[truth]).square().sum(dim=1).mean().item())


def _outputs(model: nn.Module, samples: Tensor) -> Tensor:
    like = next(model.parameters(), samples)
    modes = {module: module.training for module in model.modules()}
    try:
        if shape := getattr(model, "input_shape", None):
            samples = samples.reshape(len(samples), *shape)
        with torch.no_grad():
            outputs: Tensor = model.eval()(samples.to(like))
    except RuntimeError as error:
        raise CumulantNetError(
            f"the model cannot take samples of the shape {tuple(samples.shape[1:])}: {error}"
        ) from error
    finally:
        for module, training in modes.items():
            module.training = training
    return outputs.reshape(len(samples), -1).to("cpu", torch.float64)
