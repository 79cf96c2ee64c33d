"""What the series misses of the covariance of two closely correlated ReLUs: the closed form less the terms summed."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import is_last_backward
from cumulantnet.runtime.gaussian.averages import Route, density, hermite_functions
from cumulantnet.runtime.gaussian.bivariate import relu_bend_with
from cumulantnet.runtime.gaussian.relu import TAIL
from cumulantnet.runtime.gaussian.series import Array, SeriesArgument

_LEAST_GAP = 1e-14  # second derivatives divide by its root
_ENTRIES = 2**17  # terms of pairs held at once
_relu_bend = relu_bend_with(torch.exp, torch.erfc)


class ReluPairs(NamedTuple):
    series: SeriesArgument
    pairs: Array  # (2, pairs)
    scale: Tensor  # (groups * units,)
    terms: int
    bend: float  # the square of the slope's jump


def relu_correction(mean: Tensor, cov: Tensor, close: ReluPairs) -> Tensor:
    """To be added to the summed edge, (groups, units, units). Differentiable to any order."""
    require_memory(4 * close.series.cov.nbytes, "correcting closely correlated units", "Use fewer units or groups.")
    if torch.is_grad_enabled() and (mean.requires_grad or cov.requires_grad):
        correction: Tensor = _Correction.apply(mean, cov, close)  # type: ignore[no-untyped-call]
        return correction
    return _evaluate(mean, close, with_slopes=False)[0]


def _waves(ratio: Tensor, terms: int) -> Tensor:
    """Term j is wave[j - 2](t) wave[j - 2](s) rho^j / (j (j - 1)). wave[n] has the slope sqrt(n + 1) wave[n + 1]."""
    return hermite_functions(-ratio, density(ratio), terms - 1).T.contiguous()


def _tails(ratio: Tensor, waves: Tensor, pairs: Tensor, rho: Tensor, with_slopes: bool = True) -> Tensor:
    """For unit variances: the sum of the terms past the last, and its derivatives by the two means and by rho."""
    sign, (t, s) = rho.detach().sign(), ratio[pairs]
    in_order, size = t <= sign * s, sign * rho
    low, high = torch.where(in_order, t, sign * s), torch.where(in_order, sign * s, t)
    bend, by_low, by_high, by_size, _, _ = _relu_bend(low, high, size, (1 - size).clamp(min=_LEAST_GAP))

    j = torch.arange(2, waves.shape[1] + 1, dtype=rho.dtype, device=rho.device)
    left, right = (waves.index_select(0, units) for units in pairs)
    powers = rho[:, None].expand(-1, len(j)).cumprod(1)
    with_left = left[:, :-1] * powers
    plain = with_left * right[:, :-1]
    tail: Tensor = bend - rho * (plain @ (1 / (j * (j - 1))))
    if not with_slopes:
        return tail[None]
    weights = 1 / (j * (j - 1).sqrt())
    by_t = torch.where(in_order, by_low, by_high) - rho * ((left[:, 1:] * right[:, :-1] * powers) @ weights)
    by_s = sign * torch.where(in_order, by_high, by_low) - rho * ((with_left * right[:, 1:]) @ weights)
    return torch.stack([tail, by_t, by_s, sign * by_size - plain @ (1 / (j - 1))])


def _slopes(tails: Any, ratios: Any, rho: Any, scales: Any, inverses: Any) -> list[Any]:
    """The derivatives of scale scale tail by each unit's mean, by each unit's variance, and by their covariance."""
    size, by_ratios, by_rho = scales[0] * scales[1], tails[1:3], tails[3]
    by_variances = size * (tails[0] - rho * by_rho - ratios * by_ratios) / (2 * scales * scales)
    return [size * by_ratios / scales, by_variances, size * by_rho * inverses[0] * inverses[1] / 2]


def _evaluate(mean: Tensor, close: ReluPairs, with_slopes: bool) -> list[Tensor]:
    """The correction, and then its three slopes as (2, pairs): by each unit's mean and variance, and by each entry."""
    series, all_pairs, scale, terms, bend = close
    ratio = (mean.detach().numpy().ravel() / scale.numpy()).clip(-TAIL, TAIL)
    matrix = np.zeros(series.cov.size, series.cov.dtype)
    slopes = np.empty((3 * with_slopes, *all_pairs.shape), series.cov.dtype)
    waves = None if series.route is Route.COMPILED else _waves(torch.from_numpy(ratio), terms)
    step = _ENTRIES // (16 if waves is None else max(terms, 16))
    for start in range(0, all_pairs.shape[1], step):
        pairs = np.ascontiguousarray(all_pairs[:, start : start + step])
        rho, scales = series.correlations(pairs), scale.numpy()[pairs]
        if waves is None:
            from cumulantnet.runtime.gaussian import loops

            tails = np.empty((4, len(rho)))
            loops.relu_tails(ratio, pairs, rho, terms, _LEAST_GAP, tails)
        else:
            tails = _tails(
                torch.from_numpy(ratio), waves, torch.from_numpy(pairs), torch.from_numpy(rho), with_slopes
            ).numpy()
        matrix[series.both_entries(pairs)] = bend * scales[0] * scales[1] * tails[0]
        parts = _slopes(tails, ratio[pairs], rho, scales, series.inverse_std[pairs]) if with_slopes else []
        for whole, part in zip(slopes, parts, strict=True):
            whole[:, start : start + step] = bend * part
    return [torch.from_numpy(array) for array in (matrix.reshape(series.cov.shape), *slopes)]


def _tracked_slopes(mean: Tensor, cov: Tensor, close: ReluPairs) -> list[Tensor]:
    """The slopes of `_evaluate`, with gradients of their own."""
    series, listed, scale, terms, bend = close
    pairs, entries = torch.from_numpy(listed), torch.from_numpy(series.both_entries(listed))
    variance = cov.diagonal(dim1=1, dim2=2).flatten().double()
    moving = (scale**2 + (variance - variance.detach())).sqrt()
    inverses = (torch.from_numpy(series.inverse_std) * scale / moving)[pairs]
    ratio = (mean.flatten() / moving).clamp(-TAIL, TAIL)
    rho = cov.flatten()[entries].double().mean(0) * inverses[0] * inverses[1]
    parts = _slopes(_tails(ratio, _waves(ratio, terms), pairs, rho), ratio[pairs], rho, moving[pairs], inverses)
    return [(bend * part).to(cov.dtype) for part in parts]


class _Correction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, cov: Tensor, close: ReluPairs) -> Tensor:
        correction, *slopes = _evaluate(mean, close, with_slopes=True)
        ctx.save_for_backward(mean, cov, *slopes)
        ctx.close = close
        return correction

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        mean, cov, *slopes = ctx.saved_tensors
        by_mean, by_variance, by_entry = _tracked_slopes(mean, cov, ctx.close) if torch.is_grad_enabled() else slopes
        series, listed = ctx.close[:2]
        if is_last_backward():
            ctx.close = None
        units, entries = torch.from_numpy(listed).view(-1), torch.from_numpy(series.both_entries(listed)).view(-1)
        weight = cotangent.reshape(-1)[entries].view(2, -1).sum(0)
        d_mean = weight.new_zeros(mean.numel()).index_add_(0, units, (weight * by_mean).view(-1))
        d_cov = weight.new_zeros(cov.numel()).index_add_(0, entries, (weight * by_entry).expand(2, -1).reshape(-1))
        d_cov.index_add_(0, units * cov.shape[1] + units % cov.shape[1], (weight * by_variance).view(-1))
        return d_mean.view(mean.shape), d_cov.view(cov.shape), None
