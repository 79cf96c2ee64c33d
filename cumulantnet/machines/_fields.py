"""The fields of one hidden layer of a torch model, from samples or from statistics."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.machines._checks import whole
from cumulantnet.machines._sobol import Floats
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.frontend.network import Activation, read_network
from cumulantnet.runtime.frontend.vertices import on_samples
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.propagation.propagation import propagate_layers
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics

_CHUNK = 4096  # samples at a time


class HiddenLayer:
    """The inputs of a model's activation number `layer`, without the skip branches that ride along."""

    def __init__(self, model: nn.Module, width: int, layer: int, input_shape: Sequence[int] | None) -> None:
        self._model, self._input_shape = model, input_shape
        layer = whole(layer, "layer", 0)
        with torch.no_grad():
            operations = read_network(model, width, input_shape)
        vertices = enumerate(operations[1::2])
        activations = [(position, vertex) for position, vertex in vertices if isinstance(vertex, Activation)]
        if layer >= len(activations):
            raise CumulantNetError(
                f"there is no hidden layer {layer}: the model has {len(activations)}, counted from 0"
            )
        self._layer, (self._position, activation) = layer, activations[layer]
        self._operations, self._noise = operations[: 2 * self._position + 1], private_generator(0)
        self.units = self._fields(torch.zeros(1, width)).shape[1] - activation.bypass

    def negative_fields(self, samples: Tensor) -> Iterator[NDArray[np.bool_]]:
        """(units, count) blocks: where a field is below zero."""
        for chunk in samples.split(_CHUNK):
            yield (self._finite(self._fields(chunk)) < 0).T.contiguous().numpy()

    def gaussian_fields(self, cumulants: Cumulants) -> tuple[Floats, Floats]:
        """Means (groups, width) and covariances (groups, width, width)."""
        with torch.no_grad():
            fields = propagate_layers(self._model, cumulants, 2, input_shape=self._input_shape)[self._position].before
            mean, cov = (self._finite(part).to("cpu", torch.float64).numpy() for part in (fields.mean, fields.cov))
        return mean.reshape(-1, fields.width), cov.reshape(-1, fields.width, fields.width)

    def _fields(self, samples: Tensor) -> Tensor:
        values = samples.detach().to("cpu", torch.float64)
        with torch.no_grad():
            for operation in self._operations:
                values = on_samples(operation, values, self._noise)
        return values

    def _finite(self, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise CumulantNetError(f"the fields of hidden layer {self._layer} are not finite: check the weights")
        return values.detach()


def sample_matrix(samples: Any) -> tuple[Tensor, tuple[int, ...] | None]:
    """The samples as rows, and the shape of one where it is not a vector."""
    tensor = finite_tensor(samples, "samples")
    if tensor.ndim < 2 or len(tensor) < 2:
        raise CumulantNetError(f"samples must hold two or more rows, but have the shape {tuple(tensor.shape)}")
    return tensor.flatten(1), tuple(tensor.shape[1:]) if tensor.ndim > 2 else None


def groups_of(statistics: Cumulants | Statistics) -> tuple[Cumulants, Floats]:
    """The groups' cumulants and weights."""
    if isinstance(statistics, Statistics):
        return statistics.cumulants, statistics.weights.detach().to("cpu", torch.float64).numpy()
    if not isinstance(statistics, Cumulants):
        raise CumulantNetError(f"expected Cumulants or Statistics, not {type(statistics).__name__}")
    if statistics.batch_shape.numel() != 1:
        raise CumulantNetError("a batch of Cumulants has no weights: pass Statistics, or a single group")
    return statistics, np.ones(1)
