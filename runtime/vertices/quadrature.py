"""Vertices of any activation by quadrature: E[f^(k)] = E[f He_k(u)] / std^k, with z = mean + std u.

Each unit gets the cheapest rule that is accurate for it:

- a narrow unit, where dividing by std^k would magnify rounding, uses a local polynomial;
- a unit that sees no kink and is not very wide uses the trapezoid rule, on nodes shared by all;
- any other uses Gauss-Legendre panels that end at the kinks and follow the function's structure.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.jit import compiled
from cumulantnet.runtime.networks.activations import ActivationFunction
from cumulantnet.runtime.vertices.polynomials import recentred, taylor_table
from cumulantnet.runtime.vertices.resolution import chebyshev_fit, resolution
from cumulantnet.runtime.vertices.table import REACH, Request, Table

Array = NDArray[np.float64]
Rule = Callable[[ActivationFunction, Tensor, Tensor, Request], Table]

_LOCAL_DEGREE = 14
_PANEL_NODES = 16
_WIDEST_SHARED = 8.0  # in units of the function's own length
_HOST_ENTRIES, _DEVICE_ENTRIES = 2**15, 2**23  # nodes evaluated at once


def quadrature_table(function: ActivationFunction, mean: Tensor, std: Tensor, request: Request) -> Table:
    length = resolution(function, mean.device).length
    low, high, half = _smooth_piece(function, mean)
    clearance = torch.minimum(mean - low, high - mean)
    # Below 1e-13 of the mean, the nodes would round to one number.
    point = (std < request.floor) | (std < 1e-13 * mean.abs())
    smooth = REACH * std <= clearance
    narrow = point | (smooth & (REACH * std <= half))
    if not request.on_host:
        local, wide = _local(function, mean, std, request), _panels(function, mean, std, request)
        return Table(*(torch.where(narrow, *pair) for pair in zip(local, wide, strict=True)))

    shared = smooth & ~narrow & (std <= _WIDEST_SHARED * length)
    rules: list[tuple[Rule, Tensor]] = [(_trapezoid, shared), (_local, narrow), (_panels, ~(narrow | shared))]
    table = Table.empty(mean, request)
    for rule, chosen in rules:
        units = chosen.nonzero()[:, 0]
        if len(units) == len(mean):
            return rule(function, mean, std, request)
        if len(units):
            table.put(units, rule(function, mean[units], std[units], request))
    return table


def _smooth_piece(function: ActivationFunction, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The kinks on either side of each mean, and the half width of a local fit between them."""
    _, pieces, length = resolution(function, mean.device)
    above = torch.searchsorted(pieces, mean).clamp(1, len(pieces) - 1)
    low, high = pieces[above - 1], pieces[above]
    return low, high, torch.minimum((1e-7 * mean.abs()).clamp(min=length / 4), (high - low) / 2)


def _local(function: ActivationFunction, mean: Tensor, std: Tensor, request: Request) -> Table:
    low, high, half = _smooth_piece(function, mean)
    centre = mean.clamp(low + half, high - half)
    nodes, fit, monomials = chebyshev_fit(_LOCAL_DEGREE, mean.device)
    at_mean = function(mean).double()
    rise = function(centre + half * nodes[:, None]) - at_mean
    taylor = recentred(monomials @ (fit @ rise), (mean - centre) / half)
    taylor[1:] /= half.expand(_LOCAL_DEGREE, -1).cumprod(0)
    taylor[0] = at_mean
    return taylor_table(taylor, std, std.clamp(min=request.floor), request, _LOCAL_DEGREE)


def _weighted_powers(values: Tensor, weights: Tensor, powers: int) -> tuple[Tensor, Tensor]:
    """The mean (units,) and the weighted centred powers (powers, units, nodes) of values at the nodes."""
    shift = values @ weights if weights.ndim == 1 else (values * weights).sum(-1)
    centred = values - shift[:, None]
    weighted = centred.new_empty(powers, *centred.shape)
    for p in range(powers):
        torch.mul(weighted[p - 1] if p else weights, centred, out=weighted[p])
    return shift, weighted


def _in_chunks(
    project: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    nodes: int,
    mean: Tensor,
    std: Tensor,
    request: Request,
) -> Table:
    """Collect shifts and Hermite coefficients (powers, order, units), and turn these into vertices."""
    table = Table.empty(mean, request)
    step = max(1, (_HOST_ENTRIES if request.on_host else _DEVICE_ENTRIES) // nodes)
    for start in range(0, len(mean), step):
        units = slice(start, start + step)
        table.shift[units], coefficients = project(mean[units, None], std[units, None])
        table.values[..., units] = coefficients[:, : request.legs + 1]
        table.hermite[..., units] = coefficients[: request.series_powers, 1 : request.terms + 1]
    legs = torch.arange(1, request.legs + 1, dtype=std.dtype, device=std.device)[:, None]
    table.values[:, 1:] *= (legs.sqrt() / std).cumprod(0)
    return table


def _hermite_polynomials(u: Tensor, most: int) -> Iterator[Tensor]:
    """He_k(u) / sqrt(k!) for k = 0 to `most`."""
    before, last = torch.zeros_like(u), torch.ones_like(u)
    for k in range(most + 1):
        yield last
        before, last = last, (u * last - math.sqrt(k) * before) / math.sqrt(k + 1)


def _density(u: Tensor) -> Tensor:
    return torch.exp(-0.5 * u * u) / math.sqrt(2 * math.pi)


@functools.lru_cache(maxsize=32)
def _even_grid(count: int, most: int) -> tuple[Tensor, Tensor, Tensor]:
    u = torch.linspace(-REACH, REACH, count, dtype=torch.float64, device="cpu")
    weights = _density(u)
    return u, weights / weights.sum(), torch.stack(list(_hermite_polynomials(u, most)))


def _trapezoid(function: ActivationFunction, mean: Tensor, std: Tensor, request: Request) -> Table:
    most = max(request.legs, request.terms)
    # The rule is exact for wave numbers below 2 pi / step: those of the function plus those of He_k.
    wave_number = 20 * float(std.max()) / resolution(function, mean.device).length + math.sqrt(most) + 7
    u, weights, polynomials = _even_grid(16 * math.ceil(wave_number * REACH / math.pi / 16), most)

    def project(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        shift, weighted = _weighted_powers(function(torch.addcmul(mean, std, u)), weights, request.powers)
        return shift, (weighted @ polynomials.T).mT

    return _in_chunks(project, len(u), mean, std, request)


@functools.lru_cache(maxsize=16)
def _legendre(device: torch.device) -> tuple[Tensor, Tensor]:
    """Gauss-Legendre nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(_PANEL_NODES)
    return torch.tensor((nodes + 1) / 2, device=device), torch.tensor(weights / 2, device=device)


def _panels(function: ActivationFunction, mean: Tensor, std: Tensor, request: Request) -> Table:
    most = max(request.legs, request.terms)
    # Even panels follow the waves of He_k; the function's own breaks divide them further.
    even = torch.linspace(-REACH, REACH, math.ceil(math.sqrt(most)) + 6, dtype=std.dtype, device=std.device)
    breaks = resolution(function, mean.device).breaks
    if request.on_host:
        lowest, highest = (mean - REACH * std).nan_to_num().min(), (mean + REACH * std).nan_to_num().max()
        breaks = breaks[(breaks > lowest) & (breaks < highest)]
    nodes, node_weights = _legendre(mean.device)

    def project(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        ends = torch.cat([even.expand(len(mean), -1), ((breaks - mean) / std).clamp(-REACH, REACH)], dim=1)
        ends = ends.sort(dim=1).values[..., None]
        lengths = ends.diff(dim=1)
        u = torch.addcmul(ends[:, :-1], lengths, nodes).flatten(1)
        weights = (lengths * node_weights).flatten(1) * _density(u)
        shift, weighted = _weighted_powers(function(torch.addcmul(mean, std, u)), weights, request.powers)
        if request.on_host:
            return shift, torch.from_numpy(_hermite_sums(weighted.numpy(), u.numpy(), most))
        return shift, torch.stack([(weighted * he).sum(-1) for he in _hermite_polynomials(u, most)], dim=1)

    return _in_chunks(project, (len(even) + len(breaks)) * _PANEL_NODES, mean, std, request)


@compiled
def _hermite_sums(weighted: Array, u: Array, most: int) -> Array:
    """sums[p, k, r] = sum over q of weighted[p, r, q] He_k(u[r, q]) / sqrt(k!)."""
    powers, units, nodes = weighted.shape
    sums = np.empty((powers, most + 1, units))
    before, last = np.empty(nodes), np.empty(nodes)
    for r in range(units):
        points = u[r]
        for q in range(nodes):
            before[q], last[q] = 0.0, 1.0
        for k in range(most + 1):
            for p in range(powers):
                row, total = weighted[p, r], 0.0
                for q in range(nodes):
                    total += row[q] * last[q]
                sums[p, k, r] = total
            first, second = 1 / math.sqrt(k + 1), math.sqrt(k / (k + 1))
            for q in range(nodes):
                before[q], last[q] = last[q], first * points[q] * last[q] - second * before[q]
    return sums
