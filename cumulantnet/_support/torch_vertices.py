"""Dressed vertices as tensors, with analytic gradients of any order. The activation itself is never differentiated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.gaussian_averages import VertexError, on_host
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet._support.gaussian_series import LENGTHS
from cumulantnet._support.gaussian_vertices import (
    MODULE_TERMS,
    Dressing,
    Request,
    dress,
    pair_chunks,
    pulled_back,
    relu_corrections,
)
from cumulantnet._support.torch_series import are_readable


class Vertices(NamedTuple):
    """Averages of f_p = (phi - shift)^p over z_r ~ N(mean_r, cov_rr), for g groups of m units.

    Parallel covariance lines between f_a(z_r) and f_b(z_s) sum to
    sum_j hermite[a, j, r] hermite[b, j, s] rho^j, with rho = cov_rs inverse_std_r inverse_std_s.
    Cumulants depend neither on the shift nor on the std that normalises this series, so gradients hold
    both fixed. `hermite` is zero past the length that each group needs.
    """

    shift: Tensor  # (g, m): E[phi]
    values: Tensor  # (powers, legs + 1, g, m): values[p - 1, k] = E[f_p^(k)]
    hermite: Tensor  # (series_powers, g, terms, m): hermite[p - 1, :, j - 1] = std^j E[f_p^(j)] / sqrt(j!)
    inverse_std: Tensor  # (g, m)
    # (g, m, m): what that sum lacks for a = b = 1 where units are near-collinear. Add it to the covariance.
    correction: Tensor | None


def dress_tensors(request: Request, mean: Tensor, cov: Tensor) -> Dressing:
    xp, matrices = (np, on_host(cov)) if cov.is_cpu else (torch, cov.detach())  # NumPy's calls cost less
    return dress(request, xp, on_host(mean), matrices)


def tensor_vertices(
    request: Request, mean: Tensor, cov: Tensor, answer: Callable[[Request, Tensor, Tensor], Dressing] = dress_tensors
) -> Vertices:
    """For `mean` (g, m) and `cov` (g, m, m)."""
    if mean.dtype not in (torch.float32, torch.float64):
        raise VertexError(f"the model must be in float32 or float64, not {mean.dtype}")
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise VertexError("torch.func and forward mode do not support this activation: use torch.autograd.grad")
    if mean.is_meta or not mean.numel():
        return _shapes_only(request, mean, cov)
    is_tracked = torch.is_grad_enabled() and (mean.requires_grad or cov.requires_grad)
    dressing = answer(request._replace(is_tracked=is_tracked), mean, cov)
    if is_tracked:
        parts = _track(mean.cpu(), cov.diagonal(0, 1, 2).cpu(), dressing)
    else:
        parts = map(torch.from_numpy, dressing.hand_out(np.float32 if mean.dtype == torch.float32 else np.float64))
    correction = _track_pairs(mean, cov, dressing) if dressing.pairs.size else None
    shift, values, hermite, inverse_std = parts if mean.is_cpu else (part.to(mean.device) for part in parts)
    return Vertices(shift, values, hermite, inverse_std, correction)


def layer_vertices(function: Integrand, mean: Tensor, cov: Tensor, counts: tuple[int, int, int]) -> Vertices:
    return tensor_vertices(Request([(function, mean.shape[1])], *counts, shortest=MODULE_TERMS), mean, cov)


def corrected(cumulants: Sequence[Tensor], correction: Tensor | None) -> list[Tensor]:
    return [y if order != 2 or correction is None else y + correction for order, y in enumerate(cumulants, 1)]


def _shapes_only(request: Request, mean: Tensor, cov: Tensor) -> Vertices:
    """For tensors that hold no numbers."""
    units, terms = mean + cov.diagonal(0, 1, 2), request.fixed_terms or LENGTHS[0]
    values, hermite = units.repeat(request.powers, request.legs + 1, 1, 1), units[:, None].repeat(1, terms, 1)
    return Vertices(units.detach(), values, hermite.expand(request.series_powers, -1, -1, -1), units.detach(), None)


def _is_plain(*cotangents: Tensor) -> bool:
    """Whether autograd need not see the work: no higher derivative follows, and no Jacobian is vectorised."""
    return not torch.is_grad_enabled() and are_readable(*cotangents)


def _release(ctx: Any) -> None:
    """Or a list of losses would keep the averages of every step."""
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.dressing = None


class _TrackedAverages(torch.autograd.Function):
    """From the means and variances, on the CPU."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor, dressing: Dressing) -> tuple[Tensor, ...]:
        shift, values, hermite, inverse_std = map(torch.from_numpy, dressing.hand_out(on_host(mean).dtype))
        ctx.save_for_backward(mean, variance)
        ctx.mark_non_differentiable(shift, inverse_std)
        ctx.dressing = dressing
        return shift, values, hermite, inverse_std

    @staticmethod
    def backward(ctx: Any, _: Tensor, by_values: Tensor, by_hermite: Tensor, __: Tensor) -> tuple[Tensor | None, ...]:
        (mean, variance), dressing = ctx.saved_tensors, ctx.dressing
        _release(ctx)
        if _is_plain(by_values, by_hermite):
            return *map(torch.from_numpy, dressing.pull_back(on_host(by_values), on_host(by_hermite))), None
        roots = np.sqrt(np.arange(2, by_hermite.shape[2] + 3))[:, None]
        weights, *constants = dressing.weigh(np.ones(by_hermite.shape)), dressing.scale.reshape(mean.shape), roots
        rows = _track(mean.double(), variance.double(), dressing.with_spare_rows())[1:3]
        slopes = pulled_back(
            by_values, by_hermite * torch.from_numpy(weights), *map(torch.from_numpy, constants), *rows
        )
        return *(slope.to(mean.dtype) for slope in slopes), None


class _TrackedPairs(torch.autograd.Function):
    """From the mean and the covariance to the correction."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, cov: Tensor, dressing: Dressing) -> Tensor:
        rows, entries = torch.from_numpy(dressing.corrections).to(cov), torch.from_numpy(dressing.entries())
        ctx.save_for_backward(mean, cov, rows)
        ctx.dressing, dressing.corrections = dressing, np.empty(0)
        return cov.new_zeros(cov.shape).put_(entries.to(cov.device), rows[0].expand(2, -1))

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (mean, cov, rows), dressing = ctx.saved_tensors, ctx.dressing
        _release(ctx)
        units, entries = (
            torch.from_numpy(part).to(cov.device).flatten() for part in (dressing.pairs, dressing.entries())
        )
        if torch.is_grad_enabled() and dressing.closed:  # integrated pairs leave higher derivatives to the series
            rows = torch.cat([_closed_rows(dressing, mean, cov, entries).to(cov), rows[:, dressing.closed :]], 1)
        slopes = rows[1:] * cotangent.reshape(-1)[entries].view(2, -1).sum(0)
        d_mean = slopes.new_zeros(mean.numel()).index_add_(0, units, slopes[:2].reshape(-1))
        d_cov = slopes.new_zeros(cov.numel()).index_add_(0, entries, slopes[4].expand(2, -1).reshape(-1))
        d_cov.index_add_(0, units * cov.shape[1] + units % cov.shape[1], slopes[2:4].reshape(-1))
        return d_mean.view(mean.shape), d_cov.view(cov.shape), None


def _closed_rows(dressing: Dressing, mean: Tensor, cov: Tensor, entries: Tensor) -> Tensor:
    """The corrections of the ReLU pairs again, now with gradients of their own."""
    mean, variance, between = (x.cpu().double() for x in (mean, cov.diagonal(0, 1, 2), cov.reshape(-1)[entries]))
    hermite = _track(mean, variance, dressing.with_spare_rows())[2][0].mT.flatten(0, 1)
    std = (torch.from_numpy(dressing.scale) ** 2 + (variance - variance.detach()).flatten()).sqrt()
    rho = between.view(2, -1).mean(0) * torch.from_numpy(dressing.inverse_std[dressing.pairs].prod(0))
    parts = pair_chunks(dressing, 0, dressing.closed)
    return torch.cat([relu_corrections(dressing, torch, part, mean.flatten(), std, hermite, rho) for part in parts], 1)


_track: Callable[..., Any] = _TrackedAverages.apply
_track_pairs: Callable[..., Tensor] = _TrackedPairs.apply
