"""Hands the averages out in the kernels' layout, with analytic gradients of any order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.base.modes import is_batched, is_last_backward
from cumulantnet.runtime.gaussian.averages import Averages, Route, constants

Averager = Callable[[int, int], Averages]  # from the numbers of legs and of terms


class Window(NamedTuple):
    """The part of the averages that is handed out."""

    powers: int
    legs: int
    terms: int
    shape: torch.Size
    dtype: torch.dtype
    own: Any = None  # the number of terms in each group, where they differ
    route: Route = Route.HOST

    def cut(self, found: Averages) -> tuple[Tensor, Tensor]:
        values, hermite = _by_group(found, self.shape)
        values, hermite = values[: self.powers, : self.legs + 1], hermite[:, :, : self.terms]
        return _packed(values, self.dtype), self.masked(_packed(hermite, self.dtype), in_place=True)

    def masked(self, hermite: Tensor, in_place: bool = False) -> Tensor:
        """With zeros past each group's length."""
        if self.own is None:
            return hermite
        is_past = np.arange(self.terms) >= self.own[:, None]
        if not in_place:
            return hermite.masked_fill(torch.from_numpy(is_past)[..., None], 0)
        hermite.numpy()[:, is_past] = 0
        return hermite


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
    terms, by_next = by_hermite.shape[2], by_hermite * roots[:-1]
    one_leg = (by_next * hermite[:, :, 1 : terms + 1]).sum((0, 2))
    two_legs = (by_next * roots[1:] * hermite[:, :, 2 : terms + 2]).sum((0, 2))
    return _by_moments(by_values, values, scale, one_leg, two_legs)


def _by_moments(by_values: Any, values: Any, scale: Any, one_leg: Any, two_legs: Any) -> tuple[Any, Any]:
    powers, rows = by_values.shape[:2]
    by_mean = (by_values * values[:powers, 1 : rows + 1]).sum((0, 1)) + one_leg / scale
    return by_mean, ((by_values * values[:powers, 2 : rows + 2]).sum((0, 1)) + two_legs / scale**2) / 2


def _in_own_lengths(by_values: Tensor, by_hermite: Tensor, scale: Tensor, found: Averages, window: Window) -> Any:
    """`_pulled_back` by a loop that stops at each group's length."""
    from cumulantnet.runtime.gaussian import loops

    legs = np.zeros((2, *window.shape))
    loops.series_slopes(by_hermite.contiguous().numpy(force=True), found.hermite.numpy(), window.own, legs)
    values = _by_group(found, window.shape)[0]
    return _by_moments(by_values.numpy(force=True), values, scale.view(window.shape).numpy(), *legs)


def _operands(ctx: Any, by_values: Tensor, by_hermite: Tensor, is_plain: bool) -> list[Any]:
    """For `_pulled_back`. They are NumPy's where autograd need not see the work."""
    powers, legs, terms, shape, *_ = ctx.window
    roots = constants(tuple(map(math.sqrt, range(2, terms + 3))), ctx.scale.dtype, ctx.scale.device)
    parts = [by_values, by_hermite, ctx.scale.view(shape), roots]
    if is_plain:
        return [*(part.numpy(force=True) for part in parts), *_by_group(ctx.found, shape)]
    if torch.is_grad_enabled():  # a higher derivative will follow, so these rows need gradients too
        longer = Window(powers, legs + 2, terms + 2, shape, ctx.scale.dtype)
        return [*parts, *track(*ctx.saved_tensors, ctx.average(legs + 4, terms + 4), ctx.average, ctx.scale, longer)]
    return [*parts, ctx.found.values.unflatten(2, shape), ctx.found.hermite.unflatten(2, shape).transpose(1, 2)]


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
        mean, window = ctx.saved_tensors[0], ctx.window
        is_plain = not (torch.is_grad_enabled() or is_batched(by_values) or is_batched(by_hermite)) and mean.is_cpu
        with np.errstate(all="ignore"):
            if is_plain and window.own is not None and window.route is Route.COMPILED:
                slopes = _in_own_lengths(by_values, by_hermite, ctx.scale, ctx.found, window)
            else:
                slopes = _pulled_back(*_operands(ctx, by_values, window.masked(by_hermite), is_plain))
            by_mean, by_variance = (_packed(part, mean.dtype) for part in slopes)
        if is_last_backward():
            ctx.found = ctx.average = None
        return by_mean, by_variance, None, None, None, None


track: Callable[..., tuple[Tensor, Tensor]] = _Tracked.apply
