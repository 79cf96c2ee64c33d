"""The exact cumulants of a mixture."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import checked_weights
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.moments import (
    checked_order,
    cumulants_from_central_moments,
    moments_from_cumulants,
    series_bytes,
    working_bytes,
)
from cumulantnet.runtime.statistics.packing import pack, unpack


def mixture_cumulants(components: Cumulants, weights: Tensor | ArrayLike, order: int) -> Cumulants:
    """The cumulants up to `order` of the mixture along the last batch axis (Eqs. 69-72 and 84-88).

    Orders that the components do not hold count as zero. `weights` are scaled to sum to 1. Differentiable.
    """
    if not isinstance(components, Cumulants) or not components.batch_shape:
        raise CumulantNetError("a mixture needs Cumulants with a batch axis: a mean of shape (components, width)")
    shares = checked_weights(weights, components.batch_shape[-1]).to(components.mean.device)
    return mixed(components, shares, order)


def mixed(components: Cumulants, shares: Tensor, order: int) -> Cumulants:
    """`shares` is (components,) for one mixture, or (mixtures, components) for several."""
    order = checked_order(order)
    if subspace := components._reduced:  # all components share the residual, so only s is mixed
        return subspace._with(mixed(subspace.cumulants, shares, order))._lifted()
    width, count = components.width, math.prod(components.batch_shape)
    require_memory(
        (5 * count + 2 * shares[..., 0].numel()) * series_bytes(width, order) + working_bytes(width, order),
        f"order {order} of a mixture of {count} components on {width} inputs",
        "Use a lower order, or estimate the components with a rank.",
    )
    forms = [components._packed(held) for held in range(1, min(order, components.order) + 1)]
    forms[1:2] = [pack(cov, 2) for cov in forms[1:2]]
    shares = shares.to(forms[0].dtype)
    if shares.ndim == 1:
        series = _mixture_series(forms, shares, order)
    else:
        rows = [_mixture_series([form[row > 0] for form in forms], row[row > 0], order) for row in shares]
        series = [torch.stack(parts) for parts in zip(*rows, strict=True)]
    series[1:2] = [unpack(cov, width, 2) for cov in series[1:2]]
    return Cumulants._trusted(series)


def _mixture_series(forms: list[Tensor], shares: Tensor, order: int) -> list[Tensor]:
    """Packed orders from 1 up. Moments mix linearly; around the mixture's mean they do not cancel."""
    shares = shares / shares.sum()
    origin = forms[0][..., :1, :].detach()  # the means may share a large offset
    means = forms[0] - origin
    mean = shares @ means
    centred = [torch.zeros_like(means[..., :1]), means - mean[..., None, :], *forms[1:]]
    moments = [shares @ moment for moment in moments_from_cumulants(centred, order)]
    return [origin[..., 0, :] + mean, *cumulants_from_central_moments(moments)[2:]]
