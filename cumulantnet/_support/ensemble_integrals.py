"""The fields of any few inputs, averaged by quadrature: for pairs whose summed edge fails, and for more than two.

The basis whitens z. A derivative by u is then a Hermite polynomial, so nothing is singular where inputs coincide.
"""

import functools
import math
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from numpy.polynomial import laguerre
from torch import Tensor

from cumulantnet._support.ensemble_chain import Fields, RandomLayer, slope_of, variables
from cumulantnet._support.gaussian_averages import Numbers
from cumulantnet._support.gaussian_quadrature import REACH, Integrand, legendre_rule
from cumulantnet._support.interface import Colours

# From the basis and the activation to points u (groups, points, inputs) and their weights (groups, points).
Rule = Callable[[Tensor, Integrand], tuple[Tensor, Tensor]]

MOST_LATTICE_AXES = 4
_SAME_INPUT = 1e-14  # a squared sine below this is rounding
_NODES_A_PANEL = 12
_ACROSS_A_RIDGE = (-7.0, -4.0, -2.0, 2.0, 4.0, 7.0)
_PRODUCTS_AT_ONCE = 2**20


class IntegratedFields(Fields):
    def __init__(self, covariances: dict[str, Tensor], rule: Rule) -> None:
        """`covariances` has the kernel (groups, inputs, inputs), and with tangents their kernel."""
        self._covariances, self._rule, self.inputs = covariances, rule, covariances["zz"].shape[1]

    def covariance(self, colour: str) -> Tensor:
        return self._covariances[colour]

    @functools.cached_property
    def basis(self) -> Tensor:
        """Cholesky's factor. An input that those before it determine has a column of zeros."""
        rest = kernel = self._covariances["zz"]
        columns = []
        for a in range(self.inputs):
            is_new = rest[:, a, a, None] > _SAME_INPUT * kernel[:, a, a, None]
            column = rest[:, a] * rest[:, a, a, None].where(is_new, 1).rsqrt() * is_new
            columns.append(column * (torch.arange(self.inputs, device="cpu") >= a))
            rest = rest - column[:, :, None] * column[:, None]
        return torch.stack(columns, 2)

    def following(self, layer: RandomLayer) -> Self:
        self._points, self._weights = self._rule(self.basis, layer.function)
        z = self._points @ self.basis.mT
        y = layer.weight_std * layer.function.phi(z)
        covariances, self._features = {"zz": layer.bias_std**2 + y.mT @ (self._weights[..., None] * y)}, {}
        if "tt" in self._covariances:
            slope = self._features["t"] = self._features["s"] = layer.weight_std * slope_of(layer.function, z)
            gain = slope.mT @ (self._weights[..., None] * slope)
            covariances["tt"] = covariances["zz"] + gain * self._covariances["tt"]
        following = type(self)(covariances, self._rule)
        is_absent = following.basis.diagonal(0, 1, 2) == 0
        invertible = following.basis + torch.diag_embed(is_absent.to(y))
        identity = torch.eye(self.inputs, dtype=y.dtype, device="cpu")
        inverse = torch.linalg.solve_triangular(invertible, identity, upper=False)
        self._features["z"] = y @ (inverse * ~is_absent[..., None]).mT
        return following

    def averages(self, outer: Colours, derivatives: Numbers) -> Tensor:
        """One matrix product over the points, between two sides of about equal size."""
        sizes = [*(len(variables(colour, self.inputs)[0]) for colour in outer), len(derivatives)]
        cut = min(range(1, len(sizes)), key=lambda cut: math.prod(sizes[:cut]) + math.prod(sizes[cut:]))
        groups, count = self._weights.shape
        step = max(_PRODUCTS_AT_ONCE // groups // max(math.prod(sizes[:cut]), math.prod(sizes[cut:])), 256)
        total = self._weights.new_zeros(())
        for part in (slice(start, start + step) for start in range(0, count, step)):
            features = {field: self._features[field][:, part].mT.contiguous() for field in set("".join(outer))}
            factors = []
            for colour in outer:
                a, b = variables(colour, self.inputs)
                factors.append(features[colour[0]][:, a] * features[colour[1]][:, b])
            factors.append(_hermite_products(self._points[:, part], self._weights[:, part], derivatives))
            left, right = (functools.reduce(_all_products, side) for side in (factors[:cut], factors[cut:]))
            total = total + left @ right.mT
        return total.view(groups, *sizes)


def _all_products(left: Tensor, right: Tensor) -> Tensor:
    return (left[:, :, None] * right[:, None]).flatten(1, 2)


def _hermite_products(points: Tensor, weights: Tensor, derivatives: Numbers) -> Tensor:
    """(groups, len(derivatives), points), times the weights."""
    u, found = points.mT, weights[:, None]
    rows = [torch.ones_like(u), u]
    for k in range(1, derivatives.max()):
        rows.append(u * rows[k] - k * rows[k - 1])
    table = torch.stack(rows, 2)
    # Each derivative has few axes, however many there are.
    for axes in np.argsort(derivatives == 0, 1, kind="stable").T[: (derivatives > 0).sum(1).max()]:
        found = found * table[:, axes, derivatives[np.arange(len(axes)), axes]]
    return found


def _panels(ends: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Gauss-Legendre nodes and weights. They move with the ends, so a gradient sees a kink move."""
    (nodes, weights), lengths = torch.tensor(legendre_rule(count), device="cpu"), ends.diff()[..., None]
    return (ends[..., :-1, None] + lengths * nodes).flatten(-2), (lengths * weights).flatten(-2)


def pair_rule(order: int, basis: Tensor, function: Integrand) -> tuple[Tensor, Tensor]:
    """For two inputs, on panels that end where either activation bends."""
    if function.slope is not None:
        return _polar_rule(order, basis)
    first, along, across = basis[:, 0, :1], basis[:, 1, :1], basis[:, 1, 1:]
    breaks = torch.from_numpy(function.resolution.breaks)
    breaks = breaks[breaks.abs() < REACH * float(basis.detach().norm(dim=2).max())]
    kinks, widths = basis.new_tensor(function.kinks or [0.0]), basis.new_tensor(_ACROSS_A_RIDGE)
    ridges = (kinks[:, None] + across[..., None] * widths).flatten(1)
    u, weights = _normal_panels(_over(breaks, first), _over(breaks, along), _over(ridges, along))
    w, inner_weights = _normal_panels(_over(breaks - (along * u)[..., None], across[..., None]))
    points = torch.stack([u[..., None].expand_as(w), w], 3)
    return points.flatten(1, 2), (weights[..., None] * inner_weights).flatten(1)


def _over(z: Tensor, scale: Tensor) -> Tensor:
    is_flat = scale.abs() < 1e-100
    return (z / scale.where(~is_flat, 1)).where(~is_flat, REACH).clamp(-REACH, REACH)


def _normal_panels(*ends: Tensor) -> tuple[Tensor, Tensor]:
    even = torch.linspace(-REACH, REACH, 11, dtype=torch.float64, device="cpu").expand(*ends[0].shape[:-1], -1)
    merged = torch.cat([even, *ends], -1).sort(-1).values
    # Ends beyond the reach give empty panels. Each row keeps as many as the fullest needs.
    is_inside = merged.abs() < REACH
    inside = merged.where(is_inside, REACH).sort(-1).values[..., : int(is_inside.sum(-1).max()) + 1]
    u, weights = _panels(torch.cat([even[..., :1], inside], -1), _NODES_A_PANEL)
    return u, weights * (-u * u / 2).exp() / math.sqrt(2 * math.pi)


def _polar_rule(order: int, basis: Tensor) -> tuple[Tensor, Tensor]:
    """ReLUs are polynomials on four sectors."""
    along, across = basis[:, 1].unbind(1)
    angle = torch.atan2(across, along.where((along != 0) | (across != 0), 1))
    ends = torch.stack([0 * angle, angle, 0 * angle + math.pi, angle + math.pi, 0 * angle + 2 * math.pi], 1)
    angles, arcs = _panels(ends - math.pi / 2, 12 + 4 * order)
    squares, shares = map(torch.from_numpy, laguerre.laggauss(order + 1))
    points = (2 * squares).sqrt()[:, None] * torch.stack([angles.cos(), angles.sin()], 2)[:, :, None]
    return points.flatten(1, 2), (arcs[..., None] * shares).flatten(1) / (2 * math.pi)


def space_rule(refinement: int, basis: Tensor, function: Integrand) -> tuple[Tensor, Tensor]:
    """For one group of any size: a lattice in up to four dimensions, and else Sobol's points."""
    is_present = basis[0].diagonal() != 0
    points, weights = _space_points(max(int(is_present.sum()), 1), refinement)
    whole = points.new_zeros(len(points), len(is_present))
    whole[:, is_present] = points
    return whole[None], weights[None]


def space_size(dimensions: int, refinement: int) -> int:
    return int(2 ** (13 + 1.5 * dimensions if dimensions <= MOST_LATTICE_AXES else 17) * 4**refinement)


@functools.lru_cache(maxsize=4)
def _space_points(dimensions: int, refinement: int) -> tuple[Tensor, Tensor]:
    count = space_size(dimensions, refinement)
    with torch.inference_mode(False), torch.device("cpu"):
        if dimensions > MOST_LATTICE_AXES:
            cube = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0).draw(count, dtype=torch.float64)
            points = torch.special.ndtri(cube + 2.0**-31)
            return points, points.new_full((count,), 1 / count)
        radius = REACH if dimensions < MOST_LATTICE_AXES else 8.0  # there the step matters more than the tails
        ball = math.pi ** (dimensions / 2) / math.gamma(dimensions / 2 + 1) * radius**dimensions
        step, generator = (ball / count) ** (1 / dimensions), np.random.default_rng(0)
        line = step * np.arange(-(reach := math.ceil(radius / step)), reach + 1)
        grid = np.stack(np.meshgrid(*[line] * dimensions), -1).reshape(-1, dimensions) + step * generator.random(
            dimensions
        )
        # Turned, so that no kink runs along its planes.
        turn = np.linalg.qr(generator.normal(size=(dimensions, dimensions)))[0]
        points = torch.from_numpy(grid[np.square(grid).sum(1) < radius**2] @ turn)
        return points, (-points.square().sum(1) / 2).softmax(0)
