"""Dressed vertices: Gaussian averages of the derivatives of an activation and of its powers."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.base.modes import is_last_backward, is_transformed
from cumulantnet.runtime.networks.activations import ActivationFunction
from cumulantnet.runtime.vertices.polynomials import polynomial_table
from cumulantnet.runtime.vertices.quadrature import quadrature_table
from cumulantnet.runtime.vertices.relu import relu_table
from cumulantnet.runtime.vertices.series import FEWEST_TERMS, TOLERANCE, series_length, spreads
from cumulantnet.runtime.vertices.table import Request, Table

_TERM_LIMITS = (32, 64, 128, 512)  # tried in turn on the CPU
_DEVICE_TERMS = 128  # elsewhere, since choosing would need a copy to the host
_IDENTITY = (0.0, 1.0)

Tabulate = Callable[[int, int], Table]  # from the numbers of legs and of terms


class Vertices(NamedTuple):
    """Averages of f_p = (phi - shift)^p over z_r ~ N(mean_r, cov_rr), for g groups of m units.

    Parallel covariance lines between f_a(z_r) and f_b(z_s) sum to
    sum_j hermite[a, j, r] hermite[b, j, s] rho^j, with rho = cov_rs inverse_std_r inverse_std_s.
    Cumulants depend neither on the shift nor on the std that normalises this series, so gradients hold
    both fixed.
    """

    shift: Tensor  # (g, m): E[phi]
    values: Tensor  # (powers, legs + 1, g, m): values[p - 1, k] = E[f_p^(k)]
    hermite: Tensor  # (series_powers, g, terms, m): hermite[p - 1, :, j - 1] = std^j E[f_p^(j)] / sqrt(j!)
    inverse_std: Tensor  # (g, m)


def gaussian_vertices(
    function: ActivationFunction,
    mean: Tensor,
    cov: Tensor,
    *,
    kept: int = 0,
    powers: int,
    legs: int,
    series_powers: int,
) -> Vertices:
    """The vertices for `mean` (g, m) and `cov` (g, m, m). The last `kept` units have the identity for phi."""
    if is_transformed():
        raise CumulantNetError(f"torch.func and forward mode do not support {function.name}: use torch.autograd.grad")
    if mean.dtype not in (torch.float32, torch.float64):
        raise CumulantNetError(f"the model must be in float32 or float64, not {mean.dtype}")
    dtype, shape, on_host = mean.dtype, mean.shape, _on_host(mean)
    # A kink makes v_k grow as std^(1 - k); above this floor, products of vertices stay in the dtype's range.
    floor = (1e-180 if dtype == torch.float64 else 1e-36) ** (1 / max(legs, 6))
    centre, fixed_cov = mean.detach().double().contiguous().view(-1), cov.detach().contiguous()
    std, scale, stretch = spreads(fixed_cov, floor, on_host)
    if function.coefficients is not None and stretch is not None:
        scale, stretch = scale * stretch, None  # a finite series is exact at any scale
    inverse_std = (scale if stretch is None else scale * stretch).reciprocal()

    def tabulate(legs: int, terms: int) -> Table:
        request = Request(max(powers, series_powers, 2), legs, series_powers, terms, floor, on_host)
        if kept:
            return _mixed_table(function, kept, shape, (centre, std, scale), request)
        return _table(function, centre, std, scale, request)

    tracked = torch.is_grad_enabled() and (mean.requires_grad or cov.requires_grad)
    spare = 2 if tracked else 0  # a derivative by the variance adds two legs
    if function.coefficients is None and series_powers and on_host:
        table, terms = _adaptive_table(tabulate, legs, spare, fixed_cov, inverse_std)
    else:
        terms = _fixed_terms(function, series_powers)
        table = tabulate(legs + spare, terms + spare)

    extent = _Extent(powers, legs, terms, shape, dtype)
    if tracked:
        values, hermite = _track(mean, cov.diagonal(dim1=1, dim2=2), table, tabulate, scale, extent)
    else:
        values, hermite = extent.cut(table)
    if stretch is not None:  # the first term is the bare covariance line, and stays exact
        first = (hermite[:, :, :1] * stretch.view(shape)[:, None]).to(dtype)
        hermite = torch.cat([first, hermite[:, :, 1:]], dim=2)
    return Vertices(table.shift.view(shape).to(dtype), values, hermite, inverse_std.view(shape).to(dtype))


def _on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _table(function: ActivationFunction, mean: Tensor, std: Tensor, scale: Tensor, request: Request) -> Table:
    if function.coefficients is not None:
        return polynomial_table(function.coefficients, mean, std, scale, request)
    if function.name in ("relu", "leaky_relu"):
        return relu_table(function.parameters[0] if function.parameters else 0.0, mean, std, request)
    with torch.no_grad():
        return quadrature_table(function, mean, std, request)


def _mixed_table(
    function: ActivationFunction,
    kept: int,
    shape: torch.Size,
    moments: tuple[Tensor, Tensor, Tensor],
    request: Request,
) -> Table:
    mean, std, scale = moments
    units = torch.arange(len(mean), device=mean.device).view(shape)
    active, passed = units[:, :-kept].flatten(), units[:, -kept:].flatten()
    table = Table.empty(mean, request)
    table.put(active, _table(function, mean[active], std[active], scale[active], request))
    table.put(passed, polynomial_table(_IDENTITY, mean[passed], std[passed], scale[passed], request))
    return table


def _fixed_terms(function: ActivationFunction, series_powers: int) -> int:
    if function.coefficients is None:
        return _DEVICE_TERMS if series_powers else FEWEST_TERMS
    return max(FEWEST_TERMS, max(len(function.coefficients) - 1, 1) * series_powers)


def _adaptive_table(tabulate: Tabulate, legs: int, spare: int, cov: Tensor, inverse_std: Tensor) -> tuple[Table, int]:
    for most in _TERM_LIMITS:
        table = tabulate(legs + spare, most + spare)
        hermite, variance = table.hermite.numpy()[0], table.values.numpy()[1, 0]
        if terms := series_length(cov.numpy(), inverse_std.numpy(), hermite, variance, most):
            return table, terms
    warnings.warn(
        f"the series in the correlation was cut at {most} terms, so a covariance may be off by more than "
        f"{TOLERANCE:g} of its norm: units are almost perfectly correlated, and the activation is close "
        f"to a step on their scale",
        CumulantNetWarning,
        stacklevel=3,
    )
    return table, most


class _Extent(NamedTuple):
    """The part of a table that is handed out."""

    powers: int
    legs: int
    terms: int
    shape: torch.Size
    dtype: torch.dtype

    def cut(self, table: Table) -> tuple[Tensor, Tensor]:
        (groups, width), (_, values, hermite) = self.shape, table
        units = groups * width
        values = values.as_strided((self.powers, self.legs + 1, groups, width), (values.stride(0), units, width, 1))
        hermite = hermite.as_strided((len(hermite), groups, self.terms, width), (hermite.stride(0), width, units, 1))
        return _packed(values, self.dtype), _packed(hermite, self.dtype)


def _packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor.contiguous()
    return tensor.to(dtype, memory_format=torch.contiguous_format)


class _Tracked(torch.autograd.Function):
    """Gives a table its gradients: d v_k / d mean = v_(k+1) and d v_k / d variance = v_(k+2) / 2."""

    @staticmethod
    def forward(
        ctx: Any,
        mean: Tensor,
        variance: Tensor,
        table: Table,
        tabulate: Tabulate,
        scale: Tensor,
        extent: _Extent,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(mean, variance)
        ctx.table, ctx.tabulate, ctx.scale, ctx.extent = table, tabulate, scale, extent
        return extent.cut(table)

    @staticmethod
    def backward(ctx: Any, by_values: Tensor, by_hermite: Tensor) -> tuple[Tensor | None, ...]:
        mean, variance = ctx.saved_tensors
        powers, legs, terms, shape, _ = ctx.extent
        if torch.is_grad_enabled():  # a higher derivative will follow, so these rows need gradients too
            longer = _Extent(powers, legs + 2, terms + 2, shape, torch.float64)
            table = ctx.tabulate(legs + 4, terms + 4)
            values, hermite = _track(mean, variance, table, ctx.tabulate, ctx.scale, longer)
        else:
            values = ctx.table.values[:powers].unflatten(2, shape)
            hermite = ctx.table.hermite.unflatten(2, shape).transpose(1, 2)
        scale = ctx.scale.view(shape)
        roots = torch.arange(2, terms + 3, dtype=scale.dtype, device=scale.device).sqrt()
        by_hermite = by_hermite.double()
        one_leg = (roots[:-1] @ (by_hermite * hermite[:, :, 1 : terms + 1])).sum(0) / scale
        two_legs = (roots[:-1] * roots[1:] @ (by_hermite * hermite[:, :, 2 : terms + 2])).sum(0) / scale**2
        by_mean = (by_values * values[:, 1 : legs + 2]).sum((0, 1)) + one_leg
        by_variance = ((by_values * values[:, 2 : legs + 3]).sum((0, 1)) + two_legs) / 2
        if is_last_backward():
            ctx.table = ctx.tabulate = None
        return by_mean.to(mean.dtype), by_variance.to(variance.dtype), None, None, None, None


_track: Callable[..., tuple[Tensor, Tensor]] = _Tracked.apply
