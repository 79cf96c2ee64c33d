"""What the series misses of the covariance of two closely correlated ReLUs: the closed form less the terms summed."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.vertices.averages import Route, density, hermite_functions
from cumulantnet.runtime.vertices.bivariate import relu_bend_with
from cumulantnet.runtime.vertices.relu import TAIL
from cumulantnet.runtime.vertices.series import Array, Series

_LEAST_GAP = 1e-14  # second derivatives divide by its root
_ENTRIES = 2**18  # terms of pairs held at once
_BYTES_A_PAIR = 160
_relu_bend = relu_bend_with(torch.exp, torch.erfc)


class ReluPairs(NamedTuple):
    series: Series
    pairs: Array  # (2, pairs)
    scale: Tensor  # (groups * units,)
    terms: int
    bend: float  # the square of the slope's jump


def relu_correction(mean: Tensor, cov: Tensor, close: ReluPairs) -> Tensor:
    """To be added to the summed edge, (groups, units, units). Differentiable to any order."""
    count = close.pairs.shape[1]
    require_memory(
        count * _BYTES_A_PAIR, f"correcting {count:,} pairs of closely correlated units", "Use fewer groups."
    )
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
    tail = bend - rho * (plain @ (1 / (j * (j - 1))))
    if not with_slopes:
        return tail[None]
    weights = 1 / (j * (j - 1).sqrt())
    by_t = torch.where(in_order, by_low, by_high) - rho * ((left[:, 1:] * right[:, :-1] * powers) @ weights)
    by_s = sign * torch.where(in_order, by_high, by_low) - rho * ((with_left * right[:, 1:]) @ weights)
    return torch.stack([tail, by_t, by_s, sign * by_size - plain @ (1 / (j - 1))])


def _evaluate(mean: Tensor, close: ReluPairs, with_slopes: bool) -> tuple[Tensor, Array, Array, Array]:
    """The correction; and for its gradient the ratios of mean to std, the correlations and the tails."""
    series, pairs, scale, terms, bend = close
    ratio, rho = (mean.detach().numpy().ravel() / scale.numpy()).clip(-TAIL, TAIL), series.correlations(pairs)
    tails = np.empty((4, len(rho)))
    if series.route is Route.COMPILED:
        from cumulantnet.runtime.vertices import loops

        loops.relu_tails(ratio, pairs, rho, terms, _LEAST_GAP, tails)
    else:
        ratios, step = torch.from_numpy(ratio), _ENTRIES // max(terms, 16)
        waves = _waves(ratios, terms)
        for part in (slice(start, start + step) for start in range(0, len(rho), step)):
            found = _tails(ratios, waves, torch.from_numpy(pairs[:, part]), torch.from_numpy(rho[part]), with_slopes)
            tails[: len(found), part] = found.numpy()
    first_scale, second_scale = scale.numpy()[pairs]
    return series.matrix(pairs, bend * first_scale * second_scale * tails[0]), ratio, rho, tails


class _Correction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, cov: Tensor, close: ReluPairs) -> Tensor:
        correction, *kept = _evaluate(mean, close, with_slopes=True)
        ctx.save_for_backward(mean, cov, *map(torch.from_numpy, (close.pairs, *kept)))
        ctx.scale, ctx.terms, ctx.bend = close.scale, close.terms, close.bend
        ctx.inverse_std = torch.from_numpy(close.series.inverse_std)
        return correction

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        mean, cov, pairs, ratio, rho, tails = ctx.saved_tensors
        scale, inverse_std, width = ctx.scale, ctx.inverse_std, cov.shape[1]
        columns = pairs % width
        entries, diagonal = pairs * width + columns.flip(0), pairs * width + columns
        if torch.is_grad_enabled():  # a higher derivative will follow, so the slopes need gradients too
            variance = cov.diagonal(dim1=1, dim2=2).flatten().double()
            moving = (scale**2 + (variance - variance.detach())).sqrt()
            scale, inverse_std = moving, inverse_std * scale / moving
            ratio = (mean.flatten() / scale).clamp(-TAIL, TAIL)
            rho = cov.flatten()[entries].double().mean(0) * inverse_std[pairs].prod(0)
            tails = _tails(ratio, _waves(ratio, ctx.terms), pairs, rho)
        scales, by_ratios, by_rho = scale[pairs], tails[1:3], tails[3]
        weight = ctx.bend * cotangent.reshape(-1)[entries].sum(0) * scales[0] * scales[1]
        by_means = weight * by_ratios / scales
        by_variances = weight * (tails[0] - rho * by_rho - ratio[pairs] * by_ratios) / (2 * scales * scales)
        by_entries = (weight * by_rho * inverse_std[pairs].prod(0) / 2).expand(2, -1)
        by_cov = _summed_at(torch.cat([diagonal, entries]), torch.cat([by_variances, by_entries]), cov)
        return _summed_at(pairs, by_means, mean), by_cov, None


def _summed_at(places: Tensor, values: Tensor, like: Tensor) -> Tensor:
    values = values.reshape(-1).to(like.dtype)
    return values.new_zeros(like.numel()).index_add(0, places.reshape(-1), values).reshape(like.shape)
