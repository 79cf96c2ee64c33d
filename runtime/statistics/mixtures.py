"""The exact cumulants of a mixture."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import checked_weights
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.statistics.cumulants import Cumulants, PackedStorage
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
    return mixed(components, shares, order).replace(names=components.names)


def pooled(groups: Cumulants, weights: Tensor, index: NDArray[np.intp], order: int) -> tuple[Cumulants, Tensor]:
    """For each value of `index`, from 0 up, the mixture of the groups that have it, and their total weight."""
    members = torch.from_numpy(np.argsort(index, kind="stable")).split(np.bincount(index).tolist())
    totals = torch.stack([weights[rows].sum() for rows in members])
    # A mixture of no weight still needs cumulants.
    shares = torch.where(totals[index] > 0, weights, 1).to(groups.mean.device)
    return mixed(groups, shares, order, members), totals


def mixed(components: Cumulants, shares: Tensor, order: int, members: Sequence[Tensor] = ()) -> Cumulants:
    """One mixture of all the components, or one for each tensor of indices in `members`."""
    order = checked_order(order)
    if subspace := components.subspace:  # all components share the residual, so only s is mixed
        return subspace.lifted(mixed(subspace.cumulants, shares, order, members))
    width, count = components.width, math.prod(components.batch_shape)
    require_memory(
        (5 * count + 2 * max(len(members), 1)) * series_bytes(width, order) + working_bytes(width, order),
        f"order {order} of a mixture of {count} components on {width} inputs",
        "Use a lower order, or estimate the components with a rank.",
    )
    forms = [components.packed(held) for held in range(1, min(order, components.order) + 1)]
    forms[1:2] = [pack(cov, 2) for cov in forms[1:2]]
    shares = shares.to(forms[0].dtype)
    if members:
        each = [mixture_series([form[rows] for form in forms], shares[rows], order) for rows in members]
        series = [torch.stack(parts) for parts in zip(*each, strict=True)]
    else:
        series = mixture_series(forms, shares, order)
    series[1:2] = [unpack(cov, width, 2) for cov in series[1:2]]
    return Cumulants.stored(PackedStorage(tuple(series), is_private=True))


def mixture_series(forms: list[Tensor], shares: Tensor, order: int) -> list[Tensor]:
    """Packed orders from 1 up. Moments mix linearly; around the mixture's mean they do not cancel.

    `shares` is (components,), or has the batch axes of the forms too.
    """
    shares = (shares / shares.sum(-1, keepdim=True))[..., None, :]
    origin = forms[0][..., :1, :].detach()  # the means may share a large offset
    means = forms[0] - origin
    mean = shares @ means
    centred = [torch.zeros_like(means[..., :1]), means - mean, *forms[1:]]
    moments = [(shares @ moment)[..., 0, :] for moment in moments_from_cumulants(centred, order)]
    return [(origin + mean)[..., 0, :], *cumulants_from_central_moments(moments)[2:]]
