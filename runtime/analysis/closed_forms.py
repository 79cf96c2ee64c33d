"""Published closed forms that need no diagrams: loss variance, mean-field loss, generating function."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.analysis.densities import as_array, output_targets
from cumulantnet.runtime.base.checks import finite_tensor, whole_number
from cumulantnet.runtime.networks.activations import finite_number
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics


def loss_variance(outputs: Cumulants, stats: Statistics, count: int, *, random_labels: bool = False) -> float:
    """The variance of the mean squared error between data sets of `count` samples (Eqs. 64 and 68).

    `outputs` holds each group's output cumulants up to order 4; orders that it lacks count as zero.
    The number of samples in each class is fixed, unless `random_labels` is set.
    """
    targets = output_targets(outputs, stats)
    count = whole_number(count, "count")
    held = {order: as_array(outputs[order], "cumulants") for order in range(1, min(outputs.order, 4) + 1)}
    offset = held[1] - targets
    errors = (offset**2).sum(1)
    variances = np.zeros_like(errors)
    if 2 in held:
        errors += np.einsum("gii->g", held[2])
        variances += 2 * (held[2] ** 2).sum((1, 2)) + 4 * np.einsum("gi,gij,gj->g", offset, held[2], offset)
    if 3 in held:
        variances += 4 * np.einsum("gi,gijj->g", offset, held[3])
    if 4 in held:
        variances += np.einsum("giijj->g", held[4])

    # Groups that are drawn at random, such as the components of one class, add the spread of their errors.
    weights = as_array(stats.weights, "weights")
    drawn_together = random_labels | (targets[:, None] == targets[None]).all(-1)
    shares = drawn_together * weights
    expected = shares @ errors / np.maximum(shares.sum(1), np.finfo(float).tiny)
    return float(weights @ (variances + (errors - expected) ** 2) / count)


def mean_field_loss(model: nn.Module, stats: Statistics, *, input_shape: Sequence[int] | None = None) -> Tensor:
    """The loss if every sample sat at its group's mean (Eqs. 76-79): a differentiable scalar."""
    from cumulantnet.runtime.propagation.propagation import loss  # the other formulas need no kernels

    return loss(model, stats.truncated(1), input_shape=input_shape)


def generating_function(
    sources: ArrayLike | Tensor,
    weight: ArrayLike | Tensor,
    bias: ArrayLike | Tensor,
    cumulants: Cumulants,
    alpha: float,
) -> Tensor:
    """ln E[exp(j . y)] for y = z + alpha z^2, z = W x + b and Gaussian x (Eq. 15), in float64.

    `sources` is j, of shape (..., units); it broadcasts against the cumulants' leading axes. The result is
    differentiable, and infinite where the expectation diverges. The covariance of z may be singular.
    """
    if cumulants.order != 2:
        raise CumulantNetError(f"Eq. 15 needs a Gaussian input, with orders 1 and 2, not 1 to {cumulants.order}")
    j, w, b = (
        finite_tensor(value, name).to(cumulants.mean.device, torch.float64)
        for name, value in (("sources", sources), ("weight", weight), ("bias", bias))
    )
    alpha = finite_number(alpha, "alpha")
    if w.ndim != 2 or w.shape[1] != cumulants.width or b.shape != w.shape[:1] or j.shape[-1:] != b.shape:
        raise CumulantNetError(
            f"expected sources (..., units), weight (units, {cumulants.width}) and bias (units,), "
            f"not {tuple(j.shape)}, {tuple(w.shape)} and {tuple(b.shape)}"
        )
    try:
        np.broadcast_shapes(j.shape[:-1], cumulants.batch_shape)
    except ValueError as error:
        raise CumulantNetError(f"the leading axes of sources and cumulants differ: {error}") from error

    mean = cumulants.mean.double() @ w.T + b
    cov = w @ cumulants.cov.double() @ w.T
    identity = torch.eye(len(b), dtype=j.dtype, device=j.device)
    coupled = 2 * alpha * j[..., :, None] * cov  # J S
    converges = torch.linalg.eigvals(coupled.detach()).real.amax(-1) < 1
    kernel = identity - coupled * converges[..., None, None]
    slope = (j * (1 + 2 * alpha * mean))[..., None]
    quadratic_form = (slope * (cov @ torch.linalg.solve(kernel, slope))).sum((-2, -1))
    value = (j * (mean + alpha * mean**2)).sum(-1) + (quadratic_form - torch.logdet(kernel)) / 2
    return torch.where(converges, value, torch.inf)
