"""A closure for negative and fractional powers: a linear function of each unit, plus an uncorrelated remainder."""

from functools import partial

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.vertices import Power
from cumulantnet.runtime.propagation.rules.rule import (
    RuleResult,
    VertexCost,
    gaussian_part,
    linearised,
    on_whole_cumulants,
    with_own,
)
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.state import LoweredMap, State


def power_rule(block: Block, state: State, linear: LoweredMap) -> RuleResult:
    entering, entries = gaussian_part(block, state, linear), 4 * linear.outputs**2
    function = partial(power_cumulants, block.vertex)
    return on_whole_cumulants(block, linear, "power", function, entering, VertexCost(entries, 0, entries, entries))


def power_cumulants(vertex: Power, mean: Tensor, cov: Tensor) -> tuple[Tensor, Tensor]:
    """Each unit keeps its sign, so it is taken as log-normal."""
    centre, p = mean[:, : vertex.units], vertex.exponent
    relative = cov.diagonal(dim1=1, dim2=2)[:, : vertex.units] / centre / centre
    if not centre.is_meta:
        _require_one_sign(vertex, centre)
    relative = relative.clamp(min=0)
    log_variance = relative.log1p()
    new_mean = centre**p * (p * (p - 1) / 2 * log_variance).exp()
    own = new_mean**2 * (p * p * log_variance).expm1()
    resolved = relative.clamp(min=torch.finfo(cov.dtype).eps)
    slope = new_mean / centre * (p * resolved.log1p()).expm1() / resolved
    return with_own(new_mean, own[..., None, None], mean, linearised(slope[..., None, None], cov))


def _require_one_sign(vertex: Power, mean: Tensor) -> None:
    subject = f"{vertex.name} takes the power {vertex.exponent:g} of a value"
    if (mean == 0 if float(vertex.exponent).is_integer() else mean <= 0).any():
        raise CumulantNetError(f"{subject} that must stay away from zero, but its mean is {float(mean.min()):.3g}")
