"""Hands the averages out in the kernels' layout, with analytic gradients of any order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.base.modes import is_batched, is_last_backward
from cumulantnet.runtime.vertices.averages import Averages, constants

Averager = Callable[[int, int], Averages]  # from the numbers of legs and of terms


class Window(NamedTuple):
    """The part of the averages that is handed out."""

    powers: int
    legs: int
    terms: int
    shape: torch.Size
    dtype: torch.dtype

    def cut(self, found: Averages) -> tuple[Tensor, Tensor]:
        values, hermite = _by_group(found, self.shape)
        values, hermite = values[: self.powers, : self.legs + 1], hermite[:, :, : self.terms]
        return _packed(values, self.dtype), _packed(hermite, self.dtype)


def _by_group(found: Averages, shape: torch.Size) -> tuple[Any, Any]:
    """Views in the kernels' order of axes. On the host they are NumPy's, whose calls cost less."""
    parts = found.values, found.hermite
    values, hermite = ((part.numpy() if part.is_cpu else part).reshape(*part.shape[:2], *shape) for part in parts)
    return values, hermite.swapaxes(1, 2)


def _packed(array: Any, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor."""
    if isinstance(array, Tensor):
        return array.to(dtype).contiguous()
    with np.errstate(over="ignore"):
        return torch.from_numpy(array.astype(np.float32 if dtype == torch.float32 else np.float64, order="C"))


def _pulled_back(by_values: Any, by_hermite: Any, scale: Any, roots: Any, values: Any, hermite: Any) -> tuple[Any, Any]:
    (powers, rows), terms = by_values.shape[:2], by_hermite.shape[2]
    by_next = by_hermite * roots[:-1]
    one_leg = (by_next * hermite[:, :, 1 : terms + 1]).sum((0, 2)) / scale
    two_legs = (by_next * roots[1:] * hermite[:, :, 2 : terms + 2]).sum((0, 2)) / scale**2
    by_mean = (by_values * values[:powers, 1 : rows + 1]).sum((0, 1)) + one_leg
    return by_mean, ((by_values * values[:powers, 2 : rows + 2]).sum((0, 1)) + two_legs) / 2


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
        roots = constants(tuple(map(math.sqrt, range(2, terms + 3))), ctx.scale.dtype, ctx.scale.device)
        parts: list[Any] = [by_values, by_hermite, ctx.scale.view(shape), roots]
        if torch.is_grad_enabled():  # a higher derivative will follow, so these rows need gradients too
            longer = Window(powers, legs + 2, terms + 2, shape, ctx.scale.dtype)
            found = ctx.average(legs + 4, terms + 4)
            parts += track(mean, variance, found, ctx.average, ctx.scale, longer)
        elif is_batched(by_values) or is_batched(by_hermite) or not mean.is_cpu:
            parts += [ctx.found.values.unflatten(2, shape), ctx.found.hermite.unflatten(2, shape).transpose(1, 2)]
        else:
            parts = [*(part.numpy(force=True) for part in parts), *_by_group(ctx.found, shape)]
        with np.errstate(all="ignore"):
            by_mean, by_variance = (_packed(part, mean.dtype) for part in _pulled_back(*parts))
        if is_last_backward():
            ctx.found = ctx.average = None
        return by_mean, by_variance, None, None, None, None


track: Callable[..., tuple[Tensor, Tensor]] = _Tracked.apply
