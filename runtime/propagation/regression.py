"""Regression as a squared error: the targets pass the network on a skip branch, and are subtracted at its end."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cumulantnet.runtime.frontend.maps import Affine, LinearMap, Operator, RowMap
from cumulantnet.runtime.statistics.objectives import SQUARED_ERROR, require_outputs
from cumulantnet.runtime.statistics.statistics import Statistics


def of_differences(stats: Statistics) -> Statistics:
    """The groups of inputs and targets together. Their differences should be zero."""
    assert stats.joint is not None
    return Statistics(stats.joint, stats.given_weights, torch.zeros_like(stats.targets).detach(), stats.labels)


def target_variance(stats: Statistics) -> float:
    """Within the groups, and summed over the targets. It is the scale of the rounding in a loss near zero."""
    whole = stats.whole
    if whole.order == 1:
        return 0.0
    held, basis = (whole.subspace.cumulants, whole.subspace.basis) if whole.subspace else (whole, None)
    variances = held.cov.detach().diagonal(dim1=1, dim2=2)[:, -stats.outputs :]
    if basis is not None:
        variances = variances @ basis[-stats.outputs :, -stats.outputs :].square().T
    return float(stats.weights.detach() @ variances.sum(1).to(stats.weights))


def carrying_targets(network: Sequence[Any], inputs: int, targets: int, like: Tensor) -> list[Any]:
    """The network x -> f(x) as (x, y) -> f(x) - y."""
    carried, width = [], inputs
    for position, step in enumerate(network):
        if position % 2:
            carried.append(dataclasses.replace(step, bypass=step.bypass + targets))
            width = step.outputs + step.bypass
        else:
            outputs = step.outputs if isinstance(step, Operator) else width if step.weight is None else len(step.weight)
            if is_last := position == len(network) - 1:
                require_outputs(outputs, targets, SQUARED_ERROR)
            carried.append(_beside(step, width, targets, is_last, like))
            width = outputs
    return carried


def _beside(step: LinearMap, width: int, targets: int, subtracts: bool, like: Tensor) -> LinearMap:
    bias = step.bias if step.bias is None or subtracts else functional.pad(step.bias, (0, targets))
    if isinstance(step, Operator):

        def linear(rows: Tensor) -> Tensor:
            mapped, passed = step.linear(rows[:, :width]), rows[:, width:]
            return mapped - passed if subtracts else torch.cat([mapped, passed], 1)

        assert bias is not None
        return Operator(width + targets, (RowMap(linear, len(bias), step.operations + targets),), bias, step.name)
    weight = torch.eye(width, dtype=like.dtype, device=like.device) if step.weight is None else step.weight
    identity = torch.eye(targets, dtype=like.dtype, device=like.device)
    return Affine(
        torch.cat([weight, -identity], 1) if subtracts else torch.block_diag(weight, identity), bias, step.name
    )
