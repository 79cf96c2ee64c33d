"""A closure for softmax and the norms: each row is taken as Gaussian, and averaged over fixed points.

Its outputs are a linear function of it plus a remainder, which is uncorrelated with the bypass units.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from cumulantnet.runtime.base.modes import is_functorch_active
from cumulantnet.runtime.frontend.maps import widest_float
from cumulantnet.runtime.frontend.vertices import Rows
from cumulantnet.runtime.propagation.rules.rule import (
    RuleResult,
    VertexCost,
    gaussian_part,
    linearised,
    on_whole_cumulants,
    row_blocks,
    with_own,
)
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.state import LoweredMap, State

_FEWEST_POINTS, _POINTS_A_UNIT = 1024, 4
_REACH = 2.0  # the points resolve what happens within so many standard deviations
_NEGLIGIBLE = math.log(1e-4)  # of a class's variance, against the largest
_MOST_RIVALS, _POINTS_A_RIVAL = 16, 256
_ENTRIES_AT_ONCE = 2**20


def rows_rule(block: Block, state: State, linear: LoweredMap) -> RuleResult:
    vertex, entering = block.vertex, gaussian_part(block, state, linear)
    function = partial(rows_cumulants, vertex)
    return on_whole_cumulants(block, linear, vertex.kind.replace("_", " "), function, entering, _cost(vertex))


def _point_count(length: int) -> int:
    return max(_FEWEST_POINTS, 1 << (_POINTS_A_UNIT * length - 1).bit_length())


@lru_cache(maxsize=8)
def _cubature(length: int) -> Tensor:
    """(points, length): Sobol points and their mirror images, with the moments of N(0, 1) up to order 3."""
    with torch.inference_mode(False):
        engine = torch.quasirandom.SobolEngine(length, scramble=True, seed=0)
        uniform = engine.draw(_point_count(length) // 2, dtype=torch.float64) + 0.5 ** (engine.MAXBIT + 1)
        half = torch.special.ndtri(uniform)
        values, vectors = torch.linalg.eigh(half.T @ half / len(half))
        half = half @ (vectors * values.rsqrt()) @ vectors.T
        return torch.cat([half, -half])


def rows_cumulants(vertex: Rows, mean: Tensor, cov: Tensor) -> tuple[Tensor, Tensor]:
    shape, units = (vertex.rows, vertex.length), vertex.inputs
    precision = widest_float(mean)
    centre = mean[:, :units].unflatten(1, shape).to(precision)
    entering = row_blocks(cov, *shape).to(precision)
    # Below this floor a variance is lost in rounding: that of the covariance, or of the function's values.
    floor = torch.finfo(cov.dtype).eps * entering.diagonal(dim1=2, dim2=3).abs().amax(2)
    floor = floor + (1e-18 if precision == torch.float64 else 1e-9) * (1 + centre.amax(2).clamp(min=0) ** 2)
    root = _square_root(entering, floor.detach())
    points = _cubature(vertex.length).to(centre)
    values = vertex.function(centre[:, None] + torch.einsum("pa,grab->gprb", points, root))
    new_mean = values.mean(1)
    values = values - new_mean[:, None]
    own = torch.einsum("gpra,gprb->grab", values, values) / len(points)
    # The mean Jacobian, by Stein's lemma. Unlike an average of Jacobians, it stays bounded where a row saturates.
    explained = torch.einsum("pa,gprb->grab", points, values) / len(points)
    if vertex.kind.endswith("softmax") and vertex.length > 1 and not mean.is_meta and not is_functorch_active():
        new_mean, own, explained = _with_rare_winners(vertex, centre, root, points, (new_mean, own, explained))
    new_cov = linearised(torch.linalg.solve(root, explained).mT, cov)
    if _shares_remainders(vertex):
        remainder = own - explained.mT @ explained
        new_cov[:, :units, :units] += _shared_remainder(new_mean, remainder, own, cov[:, :units, :units])
    return with_own(new_mean, own, mean, new_cov)


def _with_rare_winners(
    vertex: Rows, centre: Tensor, root: Tensor, points: Tensor, averages: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The averages anew, for the rows in which a class owes its variance to logits that the points do not reach.

    A rival that trails by a gap of spread s has the chance min(1, exp(-gap)). The integrand of its square peaks 2 s
    deviations out, or where the gap closes if that is nearer. Copies of the points move there: importance sampling.
    """
    masked = torch.zeros_like(centre, dtype=torch.bool) if vertex.masked is None else vertex.masked.to(centre.device)
    highest, top = centre.masked_fill(masked, -math.inf).max(2, keepdim=True)
    directions = root - root.take_along_dim(top[..., None], 2)
    spreads = directions.square().sum(3).clamp(min=torch.finfo(root.dtype).tiny ** 0.5).sqrt()
    gaps = (highest - centre).clamp(0, torch.finfo(root.dtype).max ** 0.25)
    reach = torch.minimum(gaps / spreads, 2 * spreads)
    sizes = (2 * (spreads * reach - gaps + spreads.clamp(max=1).log()) - reach**2 / 2).detach()
    sizes = sizes.masked_fill(masked, -math.inf).scatter(2, top, -math.inf)
    counts = (sizes > sizes.amax(2, keepdim=True) + _NEGLIGIBLE) & (sizes > math.log(torch.finfo(root.dtype).tiny))
    if not (is_rare := (counts & (reach > _REACH)).any(2)).any():
        return averages
    rivals = sizes[is_rare].topk(min(vertex.length - 1, _MOST_RIVALS), 1).indices
    shifts = (directions * (reach / spreads)[..., None])[is_rare].take_along_dim(rivals[..., None], 1)
    parts = centre[is_rare], root[is_rare], masked.expand_as(centre)[is_rare], shifts
    step = max(1, _ENTRIES_AT_ONCE // (vertex.length * (len(points) + _POINTS_A_RIVAL * rivals.shape[1])))
    found = [_shifted_averages(vertex, points, *rows) for rows in zip(*(x.split(step) for x in parts), strict=True)]
    return [old.index_put((is_rare,), torch.cat(new)) for old, *new in zip(averages, *found, strict=True)]


def _shifted_averages(
    vertex: Rows, points: Tensor, centre: Tensor, root: Tensor, masked: Tensor, shifts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Of single rows, over the points and copies of them that are moved by `shifts` (rows, rivals, length)."""
    rows, rivals, length = shifts.shape
    few = points.view(2, -1, length)[:, : max(_POINTS_A_RIVAL // 2, len(points) // 2 >> (rivals - 1).bit_length())]
    few = few.flatten(0, 1)
    moved = torch.cat([points.expand(rows, -1, -1), (shifts[:, :, None] + few).flatten(1, 2)], 1)
    densities = moved @ shifts.mT - shifts.square().sum(2)[:, None] / 2 + math.log(len(few) / len(points))
    weights = (-functional.pad(densities, (1, 0)).logsumexp(2, keepdim=True)).softmax(1)
    vertex = replace(vertex, masked=None if vertex.masked is None else masked[:, None])
    values = vertex.function(centre[:, None] + moved @ root)
    # The linear part is fitted and then averaged exactly, which leaves only the remainder to the weights.
    design = functional.pad(moved, (1, 0), value=1.0)
    fit = torch.linalg.solve((weights * design).mT @ design, (weights * design).mT @ (values - values[:, :1]))
    remainder, explained = values - values[:, :1] - design @ fit, fit[:, 1:]
    return values[:, 0] + fit[:, 0], explained.mT @ explained + (weights * remainder).mT @ remainder, explained


def _shares_remainders(vertex: Rows) -> bool:
    return vertex.kind == "softmax" and vertex.rows > 1


def _shared_remainder(p: Tensor, remainder: Tensor, own: Tensor, cov: Tensor) -> Tensor:
    """Rows of attention share their keys, so their remainders are correlated, as the softmax's terms of degree 2 are.

    Those terms are J u^2 / 2, where J is the Jacobian at p and u = z - p z. Each row's are scaled to its remainder.
    """
    centring = torch.eye(p.shape[2], dtype=p.dtype, device=p.device) - p[:, :, None]
    jacobian, squares = p[..., None] * centring, linearised(centring, cov) ** 2
    quadratic = jacobian @ row_blocks(squares, *p.shape[1:]).to(p.dtype) @ jacobian
    tiny = max(1e-60, torch.finfo(p.dtype).tiny ** 0.5)
    floors = (torch.finfo(cov.dtype).eps * x.detach().diagonal(dim1=2, dim2=3).amax(2) + tiny for x in (own, quadratic))
    wanted, found = map(_square_root, (remainder, quadratic), floors)
    return linearised(wanted @ torch.linalg.solve(found, jacobian), squares)


def _cost(vertex: Rows) -> VertexCost:
    units, length, width = vertex.inputs, vertex.length, vertex.inputs + vertex.bypass
    values = _point_count(length) * units  # in float64, so each counts twice
    products = 6 * values * length + 26 * units * length**2 + 4 * units * length * width
    entries = 10 * values + 24 * units * length + 4 * width**2
    if _shares_remainders(vertex):
        products, entries = products + 60 * units * length**2 + 8 * units**2 * length, entries + 5 * units**2
    return VertexCost(10 * values + 3 * width**2, products, entries, entries)


def _square_root(cov: Tensor, floor: Tensor) -> Tensor:
    """The symmetric root. Autograd through eigh would divide by gaps between eigenvalues, which are often zero."""
    fixed = cov.detach()
    values, vectors = torch.linalg.eigh(fixed.nan_to_num(0, 0, 0))
    roots = (values.clamp(min=0) + floor[..., None]).sqrt()
    change, correction = cov - fixed, torch.zeros_like(fixed)
    for _ in range(2):  # (root + correction)^2 = cov; each round makes one more derivative exact
        rotated = vectors.mT @ (change - correction @ correction) @ vectors
        correction = vectors @ (rotated / (roots[..., :, None] + roots[..., None, :])) @ vectors.mT
    root: Tensor = (vectors * roots[..., None, :]) @ vectors.mT + correction
    return root
