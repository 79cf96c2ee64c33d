"""The fields of single inputs and of pairs, averaged by vertex values and summed edges.

A monomial (p, q) is phi^p phi'^q. The basis only divides each z by its scale.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from cumulantnet._support.ensemble_chain import Fields, RandomLayer, slope_of, variables
from cumulantnet._support.gaussian_averages import Numbers, VertexError, on_host
from cumulantnet._support.gaussian_quadrature import REACH, Integrand
from cumulantnet._support.gaussian_vertices import Request
from cumulantnet._support.interface import Colours
from cumulantnet._support.torch_series import series
from cumulantnet._support.torch_vertices import tensor_vertices

Monomial = tuple[int, int]

_TABLE_LENGTHS = (96, 256, 768, 2048)
_EDGE_TOLERANCE = 1e-10  # of the product of the two root mean squares
_CUT_TAILS, _MOST_NOISE = 1e-11, 1e-8  # what the quadrature's reach leaves in a coefficient, over phi out there
_NOISE_TOLERANCE = 1e-7  # likewise, for the terms that are lost in that noise
_LEAST_VARIANCE = 1e-60
_MOST_GAIN = 1e6  # of rounding, by the singular derivatives of two close ReLUs


@functools.lru_cache(maxsize=256)
def _integrand(function: Integrand, monomial: Monomial) -> Integrand:
    p, q = monomial

    @torch.no_grad()
    def power(z: Tensor) -> Tensor:
        values: Tensor = function.phi(z) ** p
        return values * slope_of(function, z) ** q if q else values

    phi = Polynomial(function.coefficients) if function.coefficients else None
    coefficients = None if phi is None else tuple(map(float, (phi**p * phi.deriv() ** q).coef))
    return Integrand(torch, power, function.kinks, coefficients=coefficients, is_familiar=function.is_familiar)


@functools.cache
def _half_moment(m: int) -> float:
    """E[max(u, 0)^m] / m!. Below zero these are the derivatives of the step, and Stein's lemma links them all."""
    if m in (0, -1):
        return 0.5 if m == 0 else (2 * math.pi) ** -0.5
    return _half_moment(m - 2) / m if m > 0 else (m + 2) * _half_moment(m + 2)


def _halves(slope: float, monomial: Monomial, derivatives: int) -> tuple[float, float]:
    """A monomial of a ReLU is a power on each half line. These are their factors."""
    (p, q), size = monomial, math.factorial(monomial[0])
    return size, size * slope ** (p + q) * (-1) ** (p + derivatives)


def _finite(kernel: Tensor) -> Tensor:
    if not kernel.isfinite().all():
        raise VertexError("the kernel overflows: lower the scales, the depth or the inputs")
    return kernel


class _Table(NamedTuple):
    coefficients: Tensor  # Hermite's, (terms, inputs)
    sizes: Numbers  # the largest of each term, over the root mean square; 0 where that is below the `noise`
    noise: float
    mean_square: Tensor


class SingleInputs:
    """Every input on its own before one activation, at infinite width. Pairs share what is tabulated here."""

    def __init__(self, variance: Tensor, layers: Sequence[RandomLayer]) -> None:
        """`layers` start with this one."""
        self.variance, self._layers = _finite(variance), layers
        self.tangent = variance  # until the layer before passes its own
        self.function = layers[0].function if layers else None
        self.scale = variance.clamp(min=_LEAST_VARIANCE).sqrt()
        if not (self.function and self.function.slope is not None):
            self.scale = self.scale.detach()  # as the vertices hold it
        self._tables: dict[Monomial, _Table] = {}

    def following(self) -> "SingleInputs":
        layer = self._layers[0]
        return SingleInputs(layer.bias_std**2 + layer.weight_std**2 * self.average((2, 0), 0), self._layers[1:])

    def pass_tangent(self, following: "SingleInputs") -> None:
        gain = self._layers[0].weight_std ** 2 * self.average((0, 2), 0)
        following.tangent = _finite(following.variance + gain * self.tangent)

    def size(self, monomial: Monomial) -> Tensor:
        """Of a monomial of a ReLU."""
        return (self.scale * (self.variance > _LEAST_VARIANCE)) ** monomial[0]

    def average(self, monomial: Monomial, derivatives: int) -> Tensor:
        """(inputs,): the mean of a derivative by u."""
        assert self.function is not None
        if monomial == (0, 0):
            return torch.full_like(self.variance, float(not derivatives))
        if (slope := self.function.slope) is not None:
            moment = _half_moment(monomial[0] - derivatives)
            return sum(_halves(slope, monomial, derivatives)) * moment * self.size(monomial)
        if monomial in ((2, 0), (0, 2)) and not derivatives:
            return self.table((monomial[0] // 2, monomial[1] // 2)).mean_square
        return self.table(monomial).coefficients[derivatives] * math.sqrt(math.factorial(derivatives))

    def table(self, monomial: Monomial, length: int = _TABLE_LENGTHS[0]) -> _Table:
        if monomial not in self._tables or len(self._tables[monomial].sizes) <= length:
            assert self.function is not None
            function, variance = _integrand(self.function, monomial), self.variance[:, None, None]
            request = Request([(function, 1)], 2, 0, 1, terms=length)
            shift, values, hermite, *_ = tensor_vertices(request, torch.zeros_like(variance[..., 0]), variance)
            table = torch.cat([shift + values[0, 0], hermite[0, ..., 0]], 1).T.contiguous()
            mean_square = (values[1, 0] + shift * (shift + 2 * values[0, 0]))[:, 0]
            norms = np.maximum(abs(on_host(table[:4])).max(0), np.sqrt(on_host(mean_square).clip(0))).clip(1e-300)
            sizes = abs(on_host(table)) / norms
            far = abs(function(np.outer((-REACH, REACH), on_host(self.scale)))).max(0) / norms
            noise = np.fmin(_CUT_TAILS * (1 + far), _MOST_NOISE) * (function.coefficients is None)
            self._tables[monomial] = _Table(table, (sizes * (sizes >= noise)).max(1), noise.max(), mean_square)
        return self._tables[monomial]


class PairFields(Fields):
    """Each of the `rows` with each of the `columns`, or alone. `singles` holds this layer and those after it."""

    def __init__(
        self,
        singles: Sequence[SingleInputs],
        sides: Sequence[slice],
        across: dict[str, Tensor],
        is_hard: Tensor | None = None,
        known: dict[SingleInputs, Tensor] | None = None,
    ) -> None:
        """`across` has the kernel (rows, columns), and any tangent kernel. `known` collects the later kernels."""
        self._singles, self._sides, self._across, self.inputs = singles, sides, across, len(sides)
        self._shape = [len(singles[0].variance[side]) for side in sides]
        self._hard, self._known = is_hard, {} if known is None else known
        self._edges: dict[tuple[object, ...], Tensor] = {}

    @property
    def is_hard(self) -> Tensor | None:  # type: ignore[override]
        return None if self._hard is None else self._hard.flatten().clone()

    def _ends(self, values: Tensor) -> list[Tensor]:
        """For each side, the values of its inputs in a shape that broadcasts."""
        return [values[side].view(-1, *[1] * (self.inputs - 1 - axis)) for axis, side in enumerate(self._sides)]

    def _stacked(self, entries: Sequence[Tensor]) -> Tensor:
        return torch.stack([entry.expand(self._shape) for entry in entries], -1).view(-1, len(entries))

    def _matrix(self, diagonal: Tensor, across: Tensor) -> Tensor:
        first, *others = self._ends(diagonal)
        return self._stacked([first, across, across, *others] if others else [first]).view(-1, *[self.inputs] * 2)

    def covariance(self, colour: str) -> Tensor:
        if (key := ("covariance", colour)) not in self._edges:
            own = self._singles[0].tangent if colour == "tt" else self._singles[0].variance
            self._edges[key] = self._matrix(own, self._across.get(colour, own))
        return self._edges[key]

    def between(self, colour: str) -> Tensor:
        return self._across[colour].reshape(-1) if self._across else super().between(colour)

    @functools.cached_property
    def basis(self) -> Tensor:
        return self._matrix(self._singles[0].scale, self._singles[0].scale.new_zeros(()))

    def following(self, layer: RandomLayer) -> Self:
        self._weight_std, gain, across = layer.weight_std, layer.weight_std**2, {}
        if self._across:
            if (key := self._singles[1]) not in self._known:
                self._known[key] = torch.addcmul(layer.bias_std**2, gain, self._edge((1, 0), 0, (1, 0), 0))
            across["zz"] = self._known[key]
        if "tt" in self._across:
            across["tt"] = torch.addcmul(across["zz"], gain * self._across["tt"], self._edge((0, 1), 0, (0, 1), 0))
        return type(self)(self._singles[1:], self._sides, across, self._hard, self._known)

    def averages(self, outer: Colours, derivatives: Numbers) -> Tensor:
        monomials, places = _monomials(outer, self.inputs)
        entries = [self._average(each, counts) for each in monomials for counts in derivatives.tolist()]
        found = self._stacked(entries).view(-1, len(monomials), len(derivatives))[:, places]
        inverse = 1 / self._stacked(self._ends(self._singles[1].scale))
        for axis, colour in enumerate(outer):
            ends = zip(colour, variables(colour, self.inputs), strict=True)
            factor = math.prod((inverse[:, end] for field, end in ends if field == "z"), start=self._weight_std**2)
            found = found * (
                factor.view(len(found), *[1] * axis, -1, *[1] * (len(outer) - axis)) if "z" in colour else factor
            )
        return found

    def _average(self, monomials: Sequence[Monomial], derivatives: Sequence[int]) -> Tensor:
        if len(monomials) == 2 and (0, 0) not in monomials:
            return self._edge(monomials[0], derivatives[0], monomials[1], derivatives[1])
        alone = map(self._singles[0].average, monomials, derivatives)
        return functools.reduce(torch.mul, (self._ends(values)[side] for side, values in enumerate(alone)))

    @functools.cached_property
    def _rho(self) -> Tensor:
        first, second = self._ends(1 / self._singles[0].scale)
        rho = (self._across["zz"] * first).mul_(second)
        assert self._hard is not None
        return rho.masked_fill_(self._hard.clone(), 0)  # the mask grows, and autograd keeps it

    @functools.cached_property
    def _largest(self) -> float:
        return min(max(abs(float(end)) for end in self._rho.detach().aminmax()), 1.0)

    def _give_up_beyond(self, correlation: float) -> None:
        if self._largest > correlation:
            assert self._hard is not None
            self._hard |= self._rho.abs() > correlation

    def _edge(self, first: Monomial, i: int, second: Monomial, j: int) -> Tensor:
        """The mean of the i-th derivative of one monomial times the j-th of the other."""
        if (key := (first, i, second, j)) not in self._edges:
            function = self._singles[0].function
            assert function is not None
            self._edges[key] = self._summed(*key) if function.slope is None else self._closed(function.slope, *key)
        return self._edges[key]

    def _summed(self, first: Monomial, i: int, second: Monomial, j: int) -> Tensor:
        """Mehler's series. It is as long as the largest correlation needs."""
        size = math.sqrt(math.factorial(i) * math.factorial(j))
        for length in _TABLE_LENGTHS:
            left, right = self._singles[0].table(first, length), self._singles[0].table(second, length)
            count = min(len(left.sizes) - i, len(right.sizes) - j)
            weights = np.sqrt((np.arange(count) + np.r_[1 : i + 1, 1 : j + 1][:, None] * 1.0).prod(0))
            bounds = left.sizes[i : i + count] * right.sizes[j : j + count] * weights / size
            # Coefficients oscillate, so the last eighth speaks for those after it.
            excess = bounds[-count // 8 :].max() * count / _EDGE_TOLERANCE
            if excess * self._largest**count <= 1:
                break
        if not excess:  # the tables end in their noise, which high derivatives magnify
            count = int(np.flatnonzero(bounds).max(initial=0)) + 1
            excess = left.noise * right.noise * weights[count] / size * count / _NOISE_TOLERANCE
        if excess > 1:
            self._give_up_beyond(excess ** (-1 / count))
        count = max(int(((bounds * self._largest ** np.arange(len(bounds)))[::-1].cumsum() > _EDGE_TOLERANCE).sum()), 3)
        rows = left.coefficients[i : i + count, self._sides[0]] * torch.from_numpy(weights[:count, None])
        columns = right.coefficients[j : j + count, self._sides[1]]
        summed = series(self._rho[None], rows[None, 1:], columns[None, 1:])[0]
        return torch.addcmul(summed, rows[0, :, None], columns[0])

    def _closed(self, slope: float, first: Monomial, i: int, second: Monomial, j: int) -> Tensor:
        (above, below), (other_above, other_below) = _halves(slope, first, i), _halves(slope, second, j)
        m, n, singles = first[0] - i, second[0] - j, self._singles[0]
        total = (above * other_above + below * other_below) * self._orthant(1, m, n)
        if slope:
            total = total + (above * other_below + below * other_above) * self._orthant(-1, m, n)
        return (
            total * self._ends(singles.size(first))[0] * self._ends(singles.size(second))[1] if m + n + i + j else total
        )

    def _orthant(self, sign: int, m: int, n: int) -> Tensor:
        """As `_half_moment`, for u and a second normal number whose correlation has this sign."""
        if (key := (sign, m, n)) in self._edges:
            return self._edges[key]
        rho, inner = self._inner_rho if sign > 0 else -self._inner_rho, functools.partial(self._orthant, sign)
        if n == -1:
            self._give_up_beyond(math.sqrt(1 - _MOST_GAIN ** (2 / min(m, -1))))
            found = self._sine**m * (_half_moment(m) * _half_moment(-1))
        elif n < -1:
            found = -rho * inner(m - 1, n + 1) + ((n + 2) * inner(m, n + 2) if n < -2 else 0)
        elif m < n:
            found = inner(n, m)
        elif m:
            found = torch.addcmul(inner(m - 2, n), rho, inner(m - 1, n - 1)) / m
        else:
            found = torch.asin(rho) / (2 * math.pi) + 0.25
        return self._edges.setdefault(key, found)

    @functools.cached_property
    def _inner_rho(self) -> Tensor:
        largest = math.sqrt(1 - _MOST_GAIN**-2)
        self._give_up_beyond(largest)
        return self._rho.clamp(-largest, largest) if self._largest > largest else self._rho

    @functools.cached_property
    def _sine(self) -> Tensor:
        return (1 - self._inner_rho**2).sqrt()


@functools.cache
def _monomials(outer: Colours, inputs: int) -> tuple[list[tuple[Monomial, ...]], Numbers]:
    """The distinct products of features, as a monomial for each input, and the place of each entry among them."""
    listed = [list(zip(*variables(colour, inputs), strict=True)) for colour in outer]
    distinct: dict[tuple[Monomial, ...], int] = {}
    places = []
    for chosen in itertools.product(*listed):
        features = [(end, field == "z") for end, field in zip(itertools.chain(*chosen), "".join(outer), strict=True)]
        powers = tuple((features.count((end, True)), features.count((end, False))) for end in range(inputs))
        places.append(distinct.setdefault(powers, len(distinct)))
    return list(distinct), np.reshape(places, list(map(len, listed)))
