"""Gates a phi(b). Their mean and covariance are exact where a and b are jointly Gaussian."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cumulantnet._base.errors import AccuracyError
from cumulantnet._base.spec import GateSpec
from cumulantnet._support.interface import KernelInput
from cumulantnet._support.torch_series import series
from cumulantnet.runtime.backends.kernels import product_kernel
from cumulantnet.runtime.frontend.vertices import Gate, segments_of
from cumulantnet.runtime.gaussian.vertices import Vertices, gaussian_vertices
from cumulantnet.runtime.propagation.rules.activation import dense_activation
from cumulantnet.runtime.propagation.rules.product import product_rule
from cumulantnet.runtime.propagation.rules.rule import (
    RuleResult,
    VertexCost,
    on_whole_cumulants,
)
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.state import LoweredMap, State

_TERM_LIMITS = (32, 128, 512)  # tried in turn
_TOLERANCE = 1e-7  # of the variance, for what a series leaves out
_CLOSE = 0.982  # the longest series leaves 1e-4 of what it lacks at a correlation of 1
_ACCURACY = 1e-3  # of a variance, for the quadrature of close pairs
_PAIRS_AT_ONCE = 128
_BENDS = (-16, -4, -1, 0, 1, 4, 16)  # ends of panels, which resolve a smooth function under a wide Gaussian
_USUAL_TERMS = 16  # of a series; its length follows from the correlations, which a plan does not know
_MOST_DERIVATIVES = 2  # each of the two legs of colour a can end on the same b


def gate_rule(block: Block, state: State, linear: LoweredMap) -> RuleResult:
    if block.parts:
        activation, product = block.parts
        activated = dense_activation(activation, state, linear)
        multiplied = product_rule(product, activated.state, LoweredMap(linear.builder, linear.outputs))
        return activated._replace(state=multiplied.state)
    function, entering = partial(gate_cumulants, block.vertex), state.whole(linear, 2)
    return on_whole_cumulants(block, linear, "gate", function, entering, _cost(block.vertex))


def gate_cumulants(vertex: Gate, mean: Tensor, cov: Tensor) -> tuple[Tensor, Tensor]:
    gate = _Gate(vertex, mean, cov)
    outer = gate.total(1, 0)
    inner = gate.total(1, 1).diagonal_scatter(gate.variance(), dim1=1, dim2=2)
    if gate.terms == _TERM_LIMITS[-1]:
        inner = _with_close_pairs(vertex, mean, cov, inner, (gate.lengths == gate.terms)[:, None, None] * gate.rho)
    passed = cov[:, vertex.inputs :, vertex.inputs :]
    new_cov = torch.cat([torch.cat([inner, outer], 2), torch.cat([outer.mT, passed], 2)], 1)
    return torch.cat([gate.total(1), mean[:, vertex.inputs :]], 1), new_cov


def _cost(vertex: Gate) -> VertexCost:
    pairs, width = vertex.units**2, vertex.inputs + vertex.bypass
    terms = product_kernel(GateSpec((1, 1))).terms * pairs
    terms += product_kernel(GateSpec((1, 0))).terms * vertex.units * vertex.bypass
    return VertexCost(4 * terms + 4 * 3 * _USUAL_TERMS * pairs, 0, 10 * pairs + 2 * width**2, 3 * terms)


def _averages(vertex: Gate, mean: Tensor, cov: Tensor) -> tuple[Vertices, Tensor, Tensor]:
    """The vertices of phi, the correlations of different units, and how many terms each group's series needs."""
    b, a = slice(vertex.units), slice(vertex.units, vertex.inputs)
    lengths = torch.full(mean.shape[:1], _TERM_LIMITS[-1], device=mean.device)
    for most in _TERM_LIMITS:
        units, terms = (mean[:, b], cov[:, b, b]), most + _MOST_DERIVATIVES
        found = gaussian_vertices(
            vertex.function, *units, powers=2, legs=_MOST_DERIVATIVES, series_powers=1, terms=terms
        )
        rho = cov[:, b, b] * found.inverse_std[:, :, None] * found.inverse_std[:, None, :]
        rho = rho.diagonal_scatter(torch.zeros_like(found.shift), dim1=1, dim2=2)
        with torch.no_grad():
            tails = _tails(found.hermite[0], rho, mean[:, a], cov[:, a, a].diagonal(dim1=1, dim2=2))
        needed = ((tails > _TOLERANCE).sum(1) + 1).clamp(min=_MOST_DERIVATIVES)
        lengths = needed.where((needed <= most * 3 // 4) & (lengths == _TERM_LIMITS[-1]), lengths)
        if mean.is_meta or lengths.max() < _TERM_LIMITS[-1]:
            break
    return found, rho, lengths


def _tails(hermite: Tensor, rho: Tensor, mean_a: Tensor, variance_a: Tensor) -> Tensor:
    """What a group's series have left after each term, relative to its first terms. That of phi' is the slowest."""
    lines = torch.arange(1, hermite.shape[1] + 1, dtype=hermite.dtype, device=hermite.device)[:, None]
    weighted = (mean_a[:, None] ** 2 + lines * variance_a[:, None].abs()) * hermite**2
    sizes = weighted * rho.abs().amax(2).clamp(max=1)[:, None] ** lines
    tails = sizes.sum(2).flip(1).cumsum(1).flip(1)[:, 1:]
    return tails / weighted[:, : _TERM_LIMITS[0]].sum((1, 2))[:, None].clamp(min=torch.finfo(hermite.dtype).tiny)


def _with_close_pairs(vertex: Gate, mean: Tensor, cov: Tensor, inner: Tensor, rho: Tensor) -> Tensor:
    """Between sharp gates that are near-collinear no series converges, so their covariance is integrated directly."""
    close = (rho.abs() > _CLOSE).tril(-1).nonzero().cpu()
    if not len(close):
        return inner
    mean, cov, summed = (x.cpu().double() for x in (mean, cov, inner))
    group, units = close[:, :1], close[:, 1:]
    legs = torch.cat([units, units + vertex.units], 1)
    moments = units, mean[group, legs], cov[group[..., None], legs[..., None], legs[:, None]]
    is_tracked = inner.requires_grad and not vertex.function.torch_only  # a user's function is never differentiated
    integrated: Callable[..., Tensor] = partial(_pair_covariances, vertex)
    if is_tracked and len(close) > _PAIRS_AT_ONCE:  # or autograd would keep all nodes
        integrated = partial(checkpoint, integrated, use_reentrant=False, preserve_rng_state=False)
    with torch.set_grad_enabled(is_tracked):
        batches = zip(*(x.split(_PAIRS_AT_ONCE) for x in moments), strict=True)
        found = torch.cat([integrated(*batch) for batch in batches])
        correction = torch.zeros_like(summed).index_put(tuple(close.T), found[:, 0, 1] - summed[*close.T])
    variances, largest = summed[group, units, units], summed.diagonal(dim1=1, dim2=2).amax(1)[group]
    if ((found.diagonal(dim1=1, dim2=2) - variances).abs() > _ACCURACY * (variances + 1e-3 * largest)).any():
        raise AccuracyError(
            f"{vertex.name} has gates that are almost perfectly correlated, and too rough to integrate. "
            f"Declare the kinks of their function, or use predict"
        )
    return inner + (correction + correction.mT).to(inner)


def _pair_covariances(vertex: Gate, units: Tensor, mean: Tensor, cov: Tensor) -> Tensor:
    """(pairs, 2, 2), from the moments of (b_r, b_s, a_r, a_s). u runs along the ridge of both b, and v across."""
    std = cov.diagonal(dim1=1, dim2=2)[:, :2].sqrt()
    rho = cov[:, 0, 1] / std.prod(1)
    scales = torch.stack([torch.ones_like(rho), rho.sign()], 1) / std
    widths = torch.stack([2 + 2 * rho.abs(), (2 - 2 * rho.abs()).clamp(min=1e-12)], 1).sqrt()
    slopes = (cov[:, :, :2] * scales[:, None]) @ cov.new_tensor([[1, 1], [1, -1]]) / widths[:, None]
    v, across = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(12))
    centres, along = mean[..., None] + slopes[..., 1:] * v, slopes[..., :1, None]  # (pairs, 4, v)

    segments = segments_of(vertex.function, vertex.units)
    kinks = {kink for function, _ in segments for kink in function.kinks}
    bends = any(function.slope is None and function.coefficients is None for function, _ in segments)
    breaks = cov.new_tensor(sorted(kinks.union(_BENDS * bends)))
    ends = [*((breaks - centres[:, :2, :, None]) / along[:, :2]).unbind(1)]
    ends.append(torch.linspace(-9, 9, 7, dtype=cov.dtype).expand(len(cov), len(v), -1))
    edges = torch.cat(ends, 2).clamp(-9, 9).sort(2).values[..., None]
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(12))
    u = (edges[:, :, :-1] + edges.diff(dim=2) * (nodes + 1) / 2).flatten(2)
    weights = ((edges.diff(dim=2) * weights).flatten(2) * (-u * u / 2).exp() * across[:, None]).flatten(1)[:, None]
    weights = weights / weights.sum(2, keepdim=True)

    b, a = (centres[..., None] + along * u[:, None]).flatten(2).split(2, 1)
    phi, start = torch.empty_like(b), 0
    for function, count in segments:
        own, start = (start <= units) & (units < start + count), start + count
        phi[own] = function(b[own])
    y = a * phi - (weights * a * phi).sum(2, keepdim=True)
    rest = cov[:, 2:, 2:] - slopes[:, 2:] @ slopes[:, 2:].mT  # of a, given both b
    return torch.addcmul((weights * y) @ y.mT, rest, (weights * phi) @ phi.mT)


class _Gate:
    """Gives the kernels their inputs. Output 0 runs along axis 1 of a result, and output 1 along axis 2."""

    def __init__(self, vertex: Gate, mean: Tensor, cov: Tensor) -> None:
        self.mean, self.cov = mean, cov
        self.units = {
            "b": slice(vertex.units),
            "a": slice(vertex.units, vertex.inputs),
            "z": slice(vertex.inputs, None),
        }
        self.found, self.rho, self.lengths = _averages(vertex, mean, cov)
        self.terms = _TERM_LIMITS[0] if mean.is_meta else int(self.lengths.max())
        # The averages are of f = phi - shift and of its square.
        self.values = [self.found.values[0, 0] + self.found.shift, *self.found.values[0, 1:]]
        self.edges: dict[tuple[int, ...], Tensor] = {}

    def total(self, *powers: int, values: Tensor | None = None) -> Tensor:
        """The cumulant of the outputs a^powers[i] phi(b). `values` are the vertices of another function than phi."""
        kernel = product_kernel(GateSpec(powers))
        (result,) = kernel.stage.function(*(self.block(block, values) for block in kernel.blocks))
        return cast(Tensor, result)

    def block(self, block: KernelInput, values: Tensor | None = None) -> Tensor:
        if block.kind == "vertex":
            return (self.values if values is None else values)[int(block.legs)]
        if block.kind == "edge":
            return self.edge(*map(int, block.legs))
        units = [self.units[colour] for colour in block.legs]
        x = self.mean[:, units[0]] if len(units) == 1 else self.cov[:, units[0], units[1]]
        return x.diagonal(dim1=1, dim2=2) if block.kind == "diagonal" else x

    def edge(self, left: int, right: int) -> Tensor:
        """Cov(phi^(left)(b_r), phi^(right)(b_s)) for two different units."""
        if left < right:
            return self.edge(right, left).mT
        if (left, right) not in self.edges:
            self.edges[left, right] = series(self.rho, self.hermite(left), self.hermite(right))
        return self.edges[left, right]

    def hermite(self, derivatives: int) -> Tensor:
        """The Hermite coefficients of a derivative of phi, which are later ones of phi itself."""
        terms = self.terms
        roots = self.mean.new_tensor([math.sqrt(math.perm(j + derivatives, derivatives)) for j in range(1, terms + 1)])
        later = self.found.hermite[0, :, derivatives : derivatives + terms]
        roots = roots * (torch.arange(terms, device=roots.device) < self.lengths[:, None])
        return later * roots[..., None] * self.found.inverse_std[:, None] ** derivatives

    def variance(self) -> Tensor:
        """Of a shift + a f, as the series is slow on one unit. The parts are small wherever their sum is."""
        shift, (of_f, of_square) = self.found.shift, self.found.values
        mean_a, variance_a = self.block(KernelInput("cumulant", "a")), self.block(KernelInput("diagonal", "aa"))
        first = self.total(1, values=of_f)
        with_a = self.total(2, values=of_f) - mean_a * first
        return shift**2 * variance_a + 2 * shift * with_a + self.total(2, values=of_square) - first**2
