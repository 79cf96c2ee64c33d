"""A control variate from the expansion: the first hidden layer, whose mean order 2 gives exactly.

That layer's deviation from its mean goes to the output along the tree diagram, in which each later unit is its
mean slope. Subtracting it changes no expectation, and removes the noise that the two have in common.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cumulantnet.runtime.frontend.network import Activation, Affine
from cumulantnet.runtime.sampling.inputs import Inputs

_ROWS_FOR_SLOPES = 128


def has_control(network: Sequence[Any]) -> bool:
    is_dense = all(isinstance(step, Affine) and step.weight is not None for step in network[:-1:2])
    is_plain = all(isinstance(vertex, Activation) for vertex in network[1::2]) and isinstance(network[-1], Affine)
    return len(network) > 1 and is_dense and is_plain and not network[1].kept


class Control:
    def __init__(self, network: Sequence[Any], inputs: Inputs, generator: torch.Generator) -> None:
        from cumulantnet.runtime.gaussian.vertices import gaussian_vertices  # most predictions need no vertex

        self._network = network
        first, activation = network[:2]
        means, variances = first(inputs.centres), inputs.variances(first.weight)
        units = means.double().reshape(-1, 1), variances.double().reshape(-1, 1, 1)
        vertices = gaussian_vertices(activation.function, *units, powers=2, legs=1, series_powers=0)
        self._mean = vertices.shift.view_as(means).to(means)

        normals = torch.randn(len(inputs), _ROWS_FOR_SLOPES, inputs.dimensions, generator=generator, device="cpu")
        state, self._slopes = activation(first(inputs.rows(normals))), []
        for step, vertex in zip(network[2::2], network[3::2], strict=False):
            z = step(state)
            state, centred = vertex(z), z - z.mean(1, keepdim=True)
            rise = (centred * (state - state.mean(1, keepdim=True))).sum(1, keepdim=True)
            self._slopes.append((rise / centred.square().sum(1, keepdim=True)).nan_to_num(0, 0, 0))

    def __call__(self, rows: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of (groups, replicates, points, width), and the control's sum over each replicate."""
        network = self._network
        state = network[1](network[0](rows))
        control = (state - self._mean[groups, None, None]).sum(2)
        for step in network[2:]:
            state = step(state)
        for step, slope in zip(network[2::2], self._slopes, strict=False):
            control = control @ step.weight.T * slope[groups]
        return state, control if network[-1].weight is None else control @ network[-1].weight.T
