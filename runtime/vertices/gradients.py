"""Hands the averages out in the kernels' layout, with analytic gradients of any order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cumulantnet.runtime.base.modes import is_last_backward
from cumulantnet.runtime.vertices.averages import Averages

Averager = Callable[[int, int], Averages]  # from the numbers of legs and of terms


class Window(NamedTuple):
    """The part of the averages that is handed out."""

    powers: int
    legs: int
    terms: int
    shape: torch.Size
    dtype: torch.dtype

    def cut(self, found: Averages) -> tuple[Tensor, Tensor]:
        (groups, width), (_, values, hermite) = self.shape, found
        units = groups * width
        values = values.as_strided((self.powers, self.legs + 1, groups, width), (values.stride(0), units, width, 1))
        hermite = hermite.as_strided((len(hermite), groups, self.terms, width), (hermite.stride(0), width, units, 1))
        return _packed(values, self.dtype), _packed(hermite, self.dtype)


def _packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor.contiguous()
    return tensor.to(dtype, memory_format=torch.contiguous_format)


class _Tracked(torch.autograd.Function):
    """Gives the averages their gradients: d v_k / d mean = v_(k+1) and d v_k / d variance = v_(k+2) / 2."""

    @staticmethod
    def forward(
        ctx: Any,
        mean: Tensor,
        variance: Tensor,
        found: Averages,
        average: Averager,
        scale: Tensor,
        window: Window,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(mean, variance)
        ctx.found, ctx.average, ctx.scale, ctx.window = found, average, scale, window
        return window.cut(found)

    @staticmethod
    def backward(ctx: Any, by_values: Tensor, by_hermite: Tensor) -> tuple[Tensor | None, ...]:
        mean, variance = ctx.saved_tensors
        powers, legs, terms, shape, _ = ctx.window
        if torch.is_grad_enabled():  # a higher derivative will follow, so these rows need gradients too
            longer = Window(powers, legs + 2, terms + 2, shape, ctx.scale.dtype)
            found = ctx.average(legs + 4, terms + 4)
            values, hermite = track(mean, variance, found, ctx.average, ctx.scale, longer)
        else:
            values = ctx.found.values[:powers].unflatten(2, shape)
            hermite = ctx.found.hermite.unflatten(2, shape).transpose(1, 2)
        scale = ctx.scale.view(shape)
        roots = torch.arange(2, terms + 3, dtype=scale.dtype, device=scale.device).sqrt()
        by_hermite = by_hermite.to(scale.dtype)
        one_leg = (roots[:-1] @ (by_hermite * hermite[:, :, 1 : terms + 1])).sum(0) / scale
        two_legs = (roots[:-1] * roots[1:] @ (by_hermite * hermite[:, :, 2 : terms + 2])).sum(0) / scale**2
        by_mean = (by_values * values[:, 1 : legs + 2]).sum((0, 1)) + one_leg
        by_variance = ((by_values * values[:, 2 : legs + 3]).sum((0, 1)) + two_legs) / 2
        if is_last_backward():
            ctx.found = ctx.average = None
        return by_mean.to(mean.dtype), by_variance.to(variance.dtype), None, None, None, None


track: Callable[..., tuple[Tensor, Tensor]] = _Tracked.apply
