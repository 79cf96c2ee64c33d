"""Vertices of any activation by quadrature: E[f^(k)] = E[f He_k(u)] / std^k, with z = mean + std u.

Each unit gets the cheapest rule that is accurate for it:

- a narrow unit, where dividing by std^k would magnify rounding, uses a local polynomial;
- a unit that sees no kink and is not very wide uses the trapezoid rule, on nodes shared by all;
- any other uses Gauss-Legendre panels that end at the kinks and follow the function's structure.

Where that structure is not known in full, each unit's result is checked on panels that are refined for it.
"""

import functools
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetWarning
from cumulantnet.runtime.gaussian import panels
from cumulantnet.runtime.gaussian.averages import (
    REACH,
    Averages,
    Extent,
    Route,
    density,
    hermite_functions,
    hermite_rows,
)
from cumulantnet.runtime.gaussian.polynomials import recentred, taylor_averages
from cumulantnet.runtime.gaussian.resolution import chebyshev_fit, resolution, values_at
from cumulantnet.runtime.networks.activations import ActivationFunction

Rule = Callable[[ActivationFunction, Tensor, Tensor, Extent], Averages]
Projection = Callable[[slice], tuple[Tensor, Tensor]]

# By precision: the degree of a local polynomial; its half width as a share of the function's length, and at least
# of the mean; and the share of the mean below which a unit's nodes would round to one number.
LOCAL_FITS = {torch.float64: (14, 1 / 4, 1e-7, 1e-13), torch.float32: (8, 1 / 2, 1e-2, 1e-4)}
WIDEST_SHARED = 8.0  # in units of the function's own length
_HOST_ENTRIES, _DEVICE_ENTRIES = 2**15, 2**23  # nodes evaluated at once
_SURVEYED_AT_ONCE = 64


def quadrature_averages(function: ActivationFunction, mean: Tensor, std: Tensor, extent: Extent) -> Averages:
    known = resolution(function, mean.dtype, mean.device)
    low, high, half = _smooth_piece(function, mean)
    clearance = torch.minimum(mean - low, high - mean)
    point = (std < extent.floor) | (std < LOCAL_FITS[mean.dtype][3] * mean.abs())
    smooth = REACH * std <= clearance
    narrow = point | (smooth & (REACH * std <= half))
    if extent.route is Route.DEVICE:
        local, wide = _local(function, mean, std, extent), _panels(function, mean, std, extent)
        return Averages(*(torch.where(narrow, *pair) for pair in zip(local, wide, strict=True)))

    shared = smooth & ~narrow & (std <= WIDEST_SHARED * known.length)
    rules: list[tuple[Rule, Tensor]] = [(_trapezoid, shared), (_local, narrow), (_panels, ~(narrow | shared))]
    found = Averages.empty(mean, extent)
    for rule, chosen in rules:
        units = chosen.nonzero()[:, 0]
        if len(units) == len(mean):
            found = rule(function, mean, std, extent)
            break
        if len(units):
            found.put(units, rule(function, mean[units], std[units], extent))
    if not known.is_complete:
        _verify(function, mean, std, extent, found, (~point & (mean + std).isfinite()).nonzero()[:, 0])
    return found


def _verify(
    function: ActivationFunction, mean: Tensor, std: Tensor, extent: Extent, found: Averages, checked: Tensor
) -> None:
    """Replace the averages of the units that a survey contradicts, and warn of those that it cannot resolve."""
    power, failed = extent.powers + extent.powers % 2, []
    for units in checked.split(_SURVEYED_AT_ONCE) if len(checked) else ():
        survey = panels.refined_survey(function, mean[units], std[units], power)
        errors = (found.shift[units] - survey.shift).abs() + (found.values[1, 0, units].sqrt() - survey.deviation).abs()
        is_wrong = survey.exceeds(errors) | errors.isnan() | (survey.ends[:, -1] > REACH)
        if len(wrong := units[is_wrong]):
            found.put(wrong, _panels(function, mean[wrong], std[wrong], extent, survey.ends[is_wrong]))
        failed += units[survey.is_inaccurate].tolist()
    if failed:
        warnings.warn(
            f"the Gaussian averages of the {function.name} activation may be off by more than {panels.ACCURACY:g} of "
            f"its standard deviation: on the scale of a unit with mean {mean[failed[0]]:.3g} and standard deviation "
            f"{std[failed[0]]:.3g} it is too rough, is not computed in float64, or grows too fast",
            CumulantNetWarning,
            stacklevel=2,
        )


def _smooth_piece(function: ActivationFunction, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The kinks on either side of each mean, and the half width of a local fit between them."""
    known, (_, of_length, of_mean, _) = resolution(function, mean.dtype, mean.device), LOCAL_FITS[mean.dtype]
    above = torch.searchsorted(known.pieces, mean).clamp(1, len(known.pieces) - 1)
    low, high = known.pieces[above - 1], known.pieces[above]
    return low, high, torch.minimum((of_mean * mean.abs()).clamp(min=of_length * known.length), (high - low) / 2)


def _local(function: ActivationFunction, mean: Tensor, std: Tensor, extent: Extent) -> Averages:
    low, high, half = _smooth_piece(function, mean)
    centre, degree = mean.clamp(low + half, high - half), LOCAL_FITS[mean.dtype][0]
    nodes, fit, monomials = chebyshev_fit(degree, mean.dtype, mean.device)
    at_mean = values_at(function, mean)
    rise = values_at(function, centre + half * nodes[:, None]) - at_mean
    taylor = recentred(monomials @ (fit @ rise), (mean - centre) / half)
    taylor[1:] /= half.expand(degree, -1).cumprod(0)
    taylor[0] = at_mean
    return taylor_averages(taylor, std, std.clamp(min=extent.floor), extent, degree)


def _weighted_powers(values: Tensor, weights: Tensor, powers: int) -> tuple[Tensor, Tensor]:
    """The mean (units,) and the weighted centred powers (powers, units, nodes) of values at the nodes."""
    shift = values @ weights if weights.ndim == 1 else (values * weights).sum(-1)
    centred = values - shift[:, None]
    weighted = centred.new_empty(powers, *centred.shape)
    for p in range(powers):
        torch.mul(weighted[p - 1] if p else weights, centred, out=weighted[p])
    return shift, weighted


def _in_chunks(project: Projection, nodes: int, std: Tensor, extent: Extent) -> Averages:
    """Collect shifts and Hermite coefficients (powers, order, units), and turn these into vertices."""
    found = Averages.empty(std, extent)
    step = max(1, (_DEVICE_ENTRIES if extent.route is Route.DEVICE else _HOST_ENTRIES) // nodes)
    for start in range(0, len(std), step):
        units = slice(start, start + step)
        found.shift[units], coefficients = project(units)
        found.values[..., units] = coefficients[:, : extent.legs + 1]
        found.hermite[..., units] = coefficients[: extent.series_powers, 1 : extent.terms + 1]
    legs = torch.arange(1, extent.legs + 1, dtype=std.dtype, device=std.device)[:, None]
    found.values[:, 1:] *= (legs.sqrt() / std).cumprod(0)
    return found


@functools.lru_cache(maxsize=32)
def _even_grid(count: int, most: int) -> tuple[Tensor, Tensor, Tensor]:
    u = torch.linspace(-REACH, REACH, count, dtype=torch.float64, device="cpu")
    weights = density(u)
    return u, weights / weights.sum(), hermite_functions(u, torch.ones_like(u), most)


def even_grid_size(widest: float, most: int) -> int:
    """The rule is exact for wave numbers below 2 pi / step: those of the function plus those of He_k."""
    return 16 * math.ceil((20 * widest + math.sqrt(most) + 7) * REACH / math.pi / 16)


def _trapezoid(function: ActivationFunction, mean: Tensor, std: Tensor, extent: Extent) -> Averages:
    most, length = max(extent.legs, extent.terms), resolution(function, mean.dtype, mean.device).length
    u, weights, polynomials = _even_grid(even_grid_size(float(std.max()) / length, most), most)

    def project(units: slice) -> tuple[Tensor, Tensor]:
        values = values_at(function, torch.addcmul(mean[units, None], std[units, None], u))
        shift, weighted = _weighted_powers(values, weights, extent.powers)
        return shift, (weighted @ polynomials.T).mT

    return _in_chunks(project, len(u), std, extent)


def _panels(
    function: ActivationFunction, mean: Tensor, std: Tensor, extent: Extent, refined: Tensor | None = None
) -> Averages:
    """Even panels follow the waves of He_k. The function's breaks, or each unit's `refined` ends, divide them."""
    most = max(extent.legs, extent.terms)
    even = panels.even_ends(most, std, REACH if refined is None else float(refined.max()))
    is_blind = extent.route is Route.DEVICE
    breaks = (
        resolution(function, std.dtype, std.device).breaks if is_blind else panels.breaks_in_reach(function, mean, std)
    )

    def project(units: slice) -> tuple[Tensor, Tensor]:
        centre, spread = mean[units, None], std[units, None]
        if refined is None:
            u, weights = panels.panel_rule(even, (breaks - centre) / spread)
        else:
            u, weights = panels.panel_rule(even, refined[units], refined[units, -1:])
        shift, weighted = _weighted_powers(
            values_at(function, torch.addcmul(centre, spread, u)), weights, extent.powers
        )
        if extent.route is Route.COMPILED:
            from cumulantnet.runtime.gaussian import loops

            return shift, torch.from_numpy(loops.hermite_sums(weighted.numpy(), u.numpy(), most))
        rows, norms = hermite_rows(u[:, None], torch.ones_like(u[:, None]), most)
        by_unit = weighted.permute(1, 2, 0)
        return shift, norms * torch.cat([torch.bmm(row, by_unit) for row in rows], 1).permute(2, 1, 0)

    own = len(breaks) if refined is None else refined.shape[1]
    return _in_chunks(project, (len(even) + own) * panels.NODES, std, extent)
