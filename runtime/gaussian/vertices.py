"""Dressed vertices: Gaussian averages of the derivatives of an activation and of its powers."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import is_transformed
from cumulantnet.runtime.gaussian.averages import Averages, Extent, Route
from cumulantnet.runtime.gaussian.gradients import Averager, Window, track
from cumulantnet.runtime.gaussian.polynomials import polynomial_averages
from cumulantnet.runtime.gaussian.quadrature import quadrature_averages
from cumulantnet.runtime.gaussian.relu import relu_averages
from cumulantnet.runtime.gaussian.relu_pairs import ReluPairs, relu_correction
from cumulantnet.runtime.gaussian.resolution import resolution, values_at
from cumulantnet.runtime.gaussian.series import (
    FEWEST_TERMS,
    NEGLIGIBLE,
    TOLERANCE,
    Allowance,
    Array,
    SeriesArgument,
    Spreads,
    own_lengths,
    series_length,
    spreads_and_cov,
)
from cumulantnet.runtime.gaussian.twins import TWIN_TOLERANCE, twin_correction, unresolved_twins
from cumulantnet.runtime.networks.activations import ActivationFunction

TERM_LIMITS: tuple[int, ...] = (32, 64, 128, 512)  # tried in turn on the CPU
_DEVICE_TERMS = 128  # elsewhere, since choosing would need a copy to the host
_BYTES_A_TERM = 48  # for each unit and power: the average, its copy for the kernel, and what the gradient makes of them
_MOST_TWINS_A_UNIT = 16
_IDENTITY = (0.0, 1.0)
_NO_PAIRS = np.empty((2, 0), np.int64)


class Vertices(NamedTuple):
    """Averages of f_p = (phi - shift)^p over z_r ~ N(mean_r, cov_rr), for g groups of m units.

    Parallel covariance lines between f_a(z_r) and f_b(z_s) sum to
    sum_j hermite[a, j, r] hermite[b, j, s] rho^j, with rho = cov_rs inverse_std_r inverse_std_s.
    Cumulants depend neither on the shift nor on the std that normalises this series, so gradients hold
    both fixed. Among many units, `hermite` is zero past the length that each group needs.
    """

    shift: Tensor  # (g, m): E[phi]
    values: Tensor  # (powers, legs + 1, g, m): values[p - 1, k] = E[f_p^(k)]
    hermite: Tensor  # (series_powers, g, terms, m): hermite[p - 1, :, j - 1] = std^j E[f_p^(j)] / sqrt(j!)
    inverse_std: Tensor  # (g, m)
    # (g, m, m): what that sum lacks for a = b = 1 where units are closely correlated. Add it to the covariance.
    correction: Tensor | None


def gaussian_vertices(
    function: ActivationFunction,
    mean: Tensor,
    cov: Tensor,
    *,
    kept: int = 0,
    powers: int,
    legs: int,
    series_powers: int,
    terms: int | None = None,
    compiled: bool = False,
) -> Vertices:
    """The vertices for `mean` (g, m) and `cov` (g, m, m). The last `kept` units have the identity for phi.

    `terms` fixes the length of the series, for a caller that answers for its accuracy.
    With `compiled`, numba's loops give the same numbers sooner on the CPU. Without it numba is never imported.
    """
    if is_transformed():
        raise CumulantNetError(f"torch.func and forward mode do not support {function.name}: use torch.autograd.grad")
    if mean.dtype not in (torch.float32, torch.float64):
        raise CumulantNetError(f"the model must be in float32 or float64, not {mean.dtype}")
    dtype, shape = mean.dtype, mean.shape
    route = Route.DEVICE if not _on_host(mean) else Route.COMPILED if compiled else Route.HOST
    precision = torch.float64 if route is not Route.DEVICE or _has_float64(mean) else torch.float32
    floor = floor_of(dtype, precision, legs)
    centre = mean.detach().to(precision).contiguous().view(-1)
    spread, fixed_cov = spreads_and_cov(cov.detach(), floor, precision, route)
    std, scale, stretch = spread[:3]
    if function.coefficients is not None and stretch is not None:
        scale, stretch = scale * stretch, None  # a finite series is exact at any scale
    inverse_std = (scale if stretch is None else scale * stretch).reciprocal()

    def average(legs: int, terms: int) -> Averages:
        extent = Extent(max(powers, series_powers, 2), legs, series_powers, terms, floor, route)
        if kept:
            return _mixed_averages(function, kept, shape, (centre, std, scale), extent)
        return _averages(function, centre, std, scale, extent)

    tracked = torch.is_grad_enabled() and (mean.requires_grad or cov.requires_grad)
    spare = 2 if tracked else 0  # a derivative by the variance adds two legs
    correction = own = None
    if terms is None and function.coefficients is None and series_powers and route is not Route.DEVICE:
        series = SeriesArgument(fixed_cov.numpy(), inverse_std.numpy(), route)
        pairs = series.close_pairs(shape[1] - kept) if spread.has_close_pairs else _NO_PAIRS
        own, close = own_lengths(series), pairs
        found, terms, pairs = _adaptive_averages(function, average, legs, spare, series, series_powers, pairs, own)
        if own is not None:  # close pairs are corrected for the longest series
            own[own == 0] = own[close[0] // shape[1]] = terms
        if spread.has_faint_units:
            _check_faint_units(function, centre.view(shape)[:, : shape[1] - kept], spread, found, floor)
        if pairs.size and (slope := relu_slope(function)) is not None:
            correction = relu_correction(mean, cov, ReluPairs(series, pairs, scale, terms, (1 - slope) ** 2))
        elif pairs.size:
            correction = twin_correction(function, centre, std, series, found, pairs, terms)
    else:
        terms = terms or _fixed_terms(function, series_powers)
        found = average(legs + spare, terms + spare)

    window = Window(powers, legs, terms, shape, dtype, own, route)
    if tracked:
        values, hermite = track(mean, cov.diagonal(dim1=1, dim2=2), found, average, scale, window)
    else:
        values, hermite = window.cut(found)
    if stretch is not None:  # the first term is the bare covariance line, and stays exact
        first = (hermite[:, :, :1] * stretch.view(shape)[:, None]).to(dtype)
        hermite = torch.cat([first, hermite[:, :, 1:]], dim=2)
    return Vertices(found.shift.view(shape).to(dtype), values, hermite, inverse_std.view(shape).to(dtype), correction)


def floor_of(dtype: torch.dtype, precision: torch.dtype, legs: int) -> float:
    """A kink makes v_k grow as std^(1 - k); above this floor, products of vertices stay in the dtype's range."""
    return math.pow(1e-180 if dtype == torch.float64 else 1e-36, 1 / max(legs + 2 * (precision == torch.float32), 6))


def _on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _has_float64(like: Tensor) -> bool:
    try:
        like.new_empty(0, dtype=torch.float64)
    except (TypeError, RuntimeError):
        return False
    return True


def relu_slope(function: ActivationFunction) -> float | None:
    """The slope below zero, or None for another function."""
    if function.name in ("relu", "leaky_relu"):
        return function.parameters[0] if function.parameters else 0.0
    return None


def _averages(function: ActivationFunction, mean: Tensor, std: Tensor, scale: Tensor, extent: Extent) -> Averages:
    if function.coefficients is not None:
        return polynomial_averages(function.coefficients, mean, std, scale, extent)
    if (slope := relu_slope(function)) is not None:
        return relu_averages(slope, mean, std, extent)
    with torch.no_grad():
        return quadrature_averages(function, mean, std, extent)


def _mixed_averages(
    function: ActivationFunction,
    kept: int,
    shape: torch.Size,
    moments: tuple[Tensor, Tensor, Tensor],
    extent: Extent,
) -> Averages:
    mean, std, scale = moments
    units = torch.arange(len(mean), device=mean.device).view(shape)
    active, passed = units[:, :-kept].flatten(), units[:, -kept:].flatten()
    found = Averages.empty(mean, extent)
    found.put(active, _averages(function, mean[active], std[active], scale[active], extent))
    found.put(passed, polynomial_averages(_IDENTITY, mean[passed], std[passed], scale[passed], extent))
    return found


def _fixed_terms(function: ActivationFunction, series_powers: int) -> int:
    if function.coefficients is None:
        return _DEVICE_TERMS if series_powers else FEWEST_TERMS
    return max(FEWEST_TERMS, max(len(function.coefficients) - 1, 1) * series_powers)


def _variation(function: ActivationFunction) -> float:
    return resolution(function, torch.float64, torch.device("cpu")).variation


def tries(
    function: ActivationFunction, series_powers: int, has_close: bool, units: int, width: int
) -> tuple[Allowance, tuple[int, ...]]:
    """What the length of the series need not answer for, and the limits on it that are tried in turn."""
    if relu_slope(function) is None:  # small values may be all that a function has, so they get a fair series first
        return Allowance(False, NEGLIGIBLE * _variation(function) ** 2, 1.0, TERM_LIMITS[0]), TERM_LIMITS
    # The edges of higher powers have no closed form, so there close pairs lengthen the series too.
    allowance = Allowance(series_powers == 1 and has_close, NEGLIGIBLE, math.inf, FEWEST_TERMS)
    if has_close and (units <= 256 or width >= 256):
        # Such a series is long, and here a failed try costs more than terms that go unused.
        return allowance, (96 if allowance.closed else 192, TERM_LIMITS[-1])
    if not has_close and width >= 256 and units >= 4096:
        return allowance, (8, *TERM_LIMITS)  # wide layers seldom need more, and tabulating so many units is dear
    return allowance, TERM_LIMITS


def _adaptive_averages(
    function: ActivationFunction,
    average: Averager,
    legs: int,
    spare: int,
    series: SeriesArgument,
    series_powers: int,
    close: Array,
    own: Array | None,
) -> tuple[Averages, int, Array]:
    """The averages, the length of the series, and the close pairs that need a correction at that length."""
    is_relu, units = relu_slope(function) is not None, len(series.inverse_std)
    allowance, limits = tries(function, series_powers, close.size > 0, units, series.cov.shape[1])
    failed = 0
    for most in limits:
        needed = _BYTES_A_TERM * units * most * series_powers
        require_memory(needed, f"a series of {most} terms in the correlation of {units} units", "Use fewer groups.")
        found = average(legs + spare, most + spare)
        if terms := series_length(series, found, failed, most, allowance, own):
            if is_relu or not close.size:
                return found, terms, close
            terms, twins = unresolved_twins(series, found, close, terms, most)
            if twins.shape[1] <= units * (_MOST_TWINS_A_UNIT if most == TERM_LIMITS[-1] else 1):
                return found, terms, twins
        failed = most
    if terms:
        harm = f"the variance of the difference of two units may be off by more than {TWIN_TOLERANCE:.0%}"
        cause = "many units are nearly equal, and the activation has a kink or a step on their scale"
    else:
        harm = f"a covariance may be off by more than {TOLERANCE:g} of its norm"
        cause = "units are almost perfectly correlated, and the activation is close to a step on their scale"
    message = f"the series in the correlation was cut at {most} terms, so {harm}: {cause}"
    warnings.warn(message, CumulantNetWarning, stacklevel=3)
    return found, most, close if is_relu else _NO_PAIRS


def _check_faint_units(
    function: ActivationFunction, mean: Tensor, spread: Spreads, found: Averages, floor: float
) -> None:
    """Below the floor a unit sees only the derivatives at its mean. Warn if the function departs from these."""
    groups, active = mean.shape

    def of_active(tensor: Tensor) -> Tensor:
        return tensor.view(groups, -1)[:, :active]

    std, slope, curvature = map(of_active, (spread.std, *found.hermite[0, :2]))
    steps = std.new_tensor([-3, -1, 1, 3])[:, None, None] * std / floor
    at_mean = values_at(function, mean)
    misses = values_at(function, mean + floor * steps) - at_mean - slope * steps - curvature * steps**2 / math.sqrt(2)
    size = at_mean.abs() + (slope * mean / floor).abs() + (_variation(function) if relu_slope(function) is None else 0)
    allowed = math.sqrt(TOLERANCE) * found.values[1, 0].max().sqrt() + 1e-13 * size
    if ((misses.abs() > allowed) & (std < floor)).any():
        warnings.warn(
            f"units with a standard deviation below {floor:.0e} lie at a kink of {function.name}, which they are too "
            f"narrow to see in this precision, so their covariances may be wrong: scale the input up, or use float64",
            CumulantNetWarning,
            stacklevel=3,
        )
