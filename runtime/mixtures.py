"""The exact cumulants of a mixture, and samples from a Gaussian one."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cumulantnet._errors import CumulantNetError
from cumulantnet.runtime.checks import require_semidefinite, whole_number
from cumulantnet.runtime.cumulants import Cumulants
from cumulantnet.runtime.memory import require_memory
from cumulantnet.runtime.moments import (
    checked_order,
    cumulants_from_central_moments,
    moments_from_cumulants,
    series_bytes,
    working_bytes,
)
from cumulantnet.runtime.packing import pack, unpack
from cumulantnet.runtime.power_sums import Floats
from cumulantnet.runtime.statistics import Statistics, checked_weights


def mixture_cumulants(components: Cumulants, weights: Tensor | ArrayLike, order: int) -> Cumulants:
    """The cumulants up to `order` of the mixture along the last batch axis (Eqs. 69-72 and 84-88).

    Orders that the components do not hold count as zero. `weights` are scaled to sum to 1. Differentiable.
    """
    if not isinstance(components, Cumulants) or not components.batch_shape:
        raise CumulantNetError("a mixture needs Cumulants with a batch axis: a mean of shape (components, width)")
    shares = checked_weights(weights, components.batch_shape[-1]).to(components.mean.device)
    return _mixed(components, shares, order)


def mixed_by_class(stats: Statistics, order: int) -> Statistics:
    classes, first, index = np.unique(stats.labels, return_index=True, return_inverse=True)
    if not torch.equal(stats.targets[first[index]], stats.targets):
        raise CumulantNetError("groups of one class have different targets, so they cannot be merged")
    device = stats.weights.device
    members = torch.as_tensor(index == np.arange(len(classes))[:, None], device=device)
    shares = members * stats.weights
    weights = shares.sum(1)
    shares = torch.where(weights[:, None] > 0, shares, members)  # a class of no weight still needs cumulants
    cumulants = _mixed(stats.cumulants, shares.to(stats.cumulants.mean.device), order)
    return stats._regrouped(cumulants, weights, stats.targets[first], classes)


def _mixed(components: Cumulants, shares: Tensor, order: int) -> Cumulants:
    """`shares` is (components,) for one mixture, or (mixtures, components) for several."""
    order = checked_order(order)
    if subspace := components._reduced:  # all components share the residual, so only s is mixed
        return subspace._with(_mixed(subspace.cumulants, shares, order))._lifted()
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


def sample(stats: Statistics, count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Draw (count, width) samples of Gaussian groups, and the (count,) index of each sample's group.

    `stats.targets[index]` are their targets and `stats.labels[index]` their labels.
    """
    if not isinstance(stats, Statistics):
        raise CumulantNetError(f"sample takes Statistics, not {type(stats).__name__}")
    if stats.cumulants.order > 2:
        raise CumulantNetError(
            f"cumulants cut off at order {stats.cumulants.order} define no distribution to draw from: "
            "sample stats.truncated(2), the Gaussian groups with the same means and covariances"
        )
    count, generator = whole_number(count, "count", 0), np.random.default_rng(whole_number(seed, "seed", 0))
    width, subspace = stats.cumulants.width, stats.subspace
    require_memory(count * (3 * 8 * width + 16), f"drawing {count} samples of {width} inputs", "Draw fewer at a time.")
    weights = _floats(stats.weights)
    groups = generator.choice(len(weights), count, p=weights / weights.sum())
    drawn = subspace.cumulants if subspace else stats.cumulants
    samples = _floats(drawn.mean)[groups]
    if drawn.order == 2:
        for group, cov in enumerate(drawn.cov):
            rows = np.flatnonzero(groups == group)
            samples[rows] += _gaussian_noise(cov, len(rows), generator)
    if subspace:
        samples = samples @ _floats(subspace.basis).T + _floats(subspace.centre)
        if drawn.order == 2:
            samples += _gaussian_noise(subspace.residual, count, generator)
    mean = stats.cumulants.mean
    return torch.from_numpy(samples).to(mean), torch.from_numpy(groups).to(mean.device)


def _gaussian_noise(cov: Tensor, count: int, generator: np.random.Generator) -> Floats:
    """Zero-mean draws. A singular covariance gives draws that stay in its range."""
    require_semidefinite(cov)
    matrix, rounding = _floats(cov), torch.finfo(cov.dtype).eps
    variances = matrix.diagonal().clip(0)
    # Factorise the correlations, so that small inputs keep their digits beside large ones.
    scale = np.sqrt(np.maximum(variances, rounding * variances.max() + 1e-300))
    strengths, directions = np.linalg.eigh(matrix / scale / scale[:, None])
    strengths[strengths < 8 * rounding * strengths[-1]] = 0
    # The symmetric root is unique, so a seed gives the same draws with any linear algebra library.
    root = (directions * np.sqrt(strengths.clip(0))) @ directions.T
    noise: Floats = generator.standard_normal((count, len(matrix))) @ (root * scale * (variances > 0))
    return noise


def _floats(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().double().numpy()
