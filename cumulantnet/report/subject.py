"""The network and the labelled samples that are explained, and what the samples do inside the network."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.class_names import look_measured
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.names import checked_names
from cumulantnet.runtime.frontend.network import Affine, Operation, read_network, sample_shape
from cumulantnet.runtime.frontend.vertices import on_samples
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.statistics.estimation.chunks import ChunkSource
from cumulantnet.runtime.statistics.labels import (
    class_targets,
    model_classes,
    predicted_classes,
    sorted_classes,
)
from cumulantnet.runtime.statistics.objectives import (
    CROSS_ENTROPY,
    OBJECTIVES,
    apparent_objective,
    as_logits,
    checked_objective,
)

Array = NDArray[np.float64]
_LARGEST = 1e70  # so that fourth powers stay finite
_LEAST_REACH = 1e-6  # so that an input without weights has a finite unit


@dataclass(frozen=True)
class Subject:
    """Classes are those that occur in the labels, in the model's order."""

    model: nn.Module  # a copy in eval mode
    input_shape: tuple[int, ...]
    operations: list[Operation]
    samples: Array  # (count, inputs)
    classes: NDArray[np.intp]  # (count,)
    class_names: tuple[str, ...]
    targets: Tensor  # (classes, outputs)
    objective: str

    @classmethod
    def read(
        cls,
        model: nn.Module,
        samples: Any,
        labels: Any,
        input_shape: Sequence[int] | None,
        class_names: Sequence[str] | None,
        objective: str | None,
    ) -> "Subject":
        rows, row_labels = _gathered(samples, labels)
        if input_shape is None and len(getattr(samples, "shape", ())) > 2 and not _takes_rows(model):
            input_shape = tuple(samples.shape[1:])
        shape = sample_shape(model, rows.shape[1], input_shape)
        names = checked_names(
            getattr(model, "class_names", None) if class_names is None else class_names, "class_names"
        )
        model, operations = _frozen_copy(model, shape)
        *_, output = _states(operations, torch.from_numpy(rows[:1]))
        outputs = output.shape[1]
        targets = class_targets(2) if outputs == 1 else torch.eye(outputs, dtype=torch.float64)

        found, positions = sorted_classes(row_labels)
        if len(found) < 2:
            raise CumulantNetError("the labels hold one class, and an explanation compares two or more")
        if getattr(model, "target_names", None) or _are_measurements(found, positions, len(targets)):
            raise CumulantNetError(
                "an explanation compares classes, and these labels are numbers to predict: "
                "for a regression, use cn.sensitivity or cn.decompose"
            )
        indices = model_classes(found, len(targets), names)
        order = np.argsort(indices)
        shown = tuple(str(found[k] if names is None else names[indices[k]]) for k in order)
        classes, targets = np.argsort(order)[positions], targets[indices[order]]
        if objective is None and (objective := getattr(model, "objective", None)) not in OBJECTIVES:
            *_, output = _states(operations, torch.from_numpy(rows))
            objective = apparent_objective(output, targets[classes])
        return cls(model, shape, operations, rows, classes, shown, targets, checked_objective(objective))

    def is_right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For each row of outputs, whether it names the class of its target."""
        scores = as_logits(outputs) if self.objective == CROSS_ENTROPY else outputs
        return predicted_classes(scores) == predicted_classes(targets)

    @property
    def own_outputs(self) -> list[int]:
        """For each class, the output that stands for it."""
        return self.targets.argmax(1).tolist()

    def input_units(self) -> Tensor | None:
        """For each input, the step that moves the first layer by one. In these units, the file's own do not matter."""
        first = self.operations[0]
        if not isinstance(first, Affine) or first.weight is None:
            return None
        std = torch.from_numpy(self.samples.std(0))
        reach = std * first.weight.norm(dim=0)
        unit = std / reach.clamp(min=_LEAST_REACH * reach.max())
        return torch.where(unit.isfinite() & (unit > 0), unit, 1.0)

    def outputs(self) -> Tensor:
        """Those of all samples."""
        *_, output = _states(self.operations, torch.from_numpy(self.samples))
        return output

    def states(self, index: int) -> Iterator[Tensor]:
        """One class's samples at the input of each activation, then at the output."""
        return _states(self.operations, torch.from_numpy(self.samples[self.classes == index]))


def _frozen_copy(model: nn.Module, shape: tuple[int, ...]) -> tuple[nn.Module, list[Operation]]:
    """In float64, unless forward itself makes tensors of the model's own type."""
    own = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    precise = copy.deepcopy(own).double()
    try:
        return precise, read_network(precise, math.prod(shape), shape)
    except CumulantNetError:
        return own, read_network(own, math.prod(shape), shape)


def _states(operations: Sequence[Operation], state: Tensor) -> Iterator[Tensor]:
    generator = private_generator(0)
    for position, operation in enumerate(operations):
        state = on_samples(operation, state, generator)
        if position % 2 == 0:
            if not state.abs().max() < _LARGEST:
                raise CumulantNetError(f"the network's values overflow or are NaN after {operation.name}")
            yield state


def _takes_rows(model: nn.Module) -> bool:
    return isinstance(model, nn.Sequential) and isinstance(next(model.children(), None), nn.Linear)


def _gathered(samples: Any, labels: Any) -> tuple[Array, NDArray[Any]]:
    size = math.prod(getattr(samples, "shape", (0,)))
    require_memory(16 * size, "holding the samples in float64", "Explain a part of them.")
    chunks = list(ChunkSource(samples, labels))
    if not chunks:
        raise CumulantNetError("there are no samples")
    all_labels = [chunk.labels for chunk in chunks if chunk.labels is not None]
    if not all_labels:
        raise CumulantNetError("an explanation compares classes, so it needs labels")
    return np.concatenate([chunk.samples for chunk in chunks]), np.concatenate(all_labels)


def _are_measurements(found: NDArray[Any], positions: NDArray[np.intp], classes: int) -> bool:
    if found.dtype.kind not in "iuf" or len(found) <= classes:
        return False
    return bool((found % 1).any()) or look_measured(found.tolist(), np.bincount(positions).tolist())
