"""The mean and covariance of a phi(b), exact where a and b are jointly Gaussian."""

import math
import warnings

import torch
from torch import Tensor

from cumulantnet._base.contractions import GateTerm
from cumulantnet._base.errors import CumulantNetWarning
from cumulantnet._support.torch_series import series
from cumulantnet.runtime.backends.kernels import gate_kernel
from cumulantnet.runtime.frontend.joint import Gate
from cumulantnet.runtime.gaussian.joint.work import Work
from cumulantnet.runtime.gaussian.vertices import Vertices, gaussian_vertices

_TERM_LIMITS = (32, 128, 512)  # tried in turn
_TOLERANCE, _WORTH_A_WARNING = 1e-7, 1e-3
_USUAL_TERMS = 16  # of a series; its length follows from the correlations, which a plan does not know
_MOST_DERIVATIVES = 2  # each of the two legs of colour a can end on the same b


def through_gate(vertex: Gate, mean: Tensor, cov: Tensor) -> tuple[Tensor, Tensor]:
    gate = _Gate(vertex, mean, cov)
    outer = gate.total(1, 0)
    inner = gate.total(1, 1).diagonal_scatter(gate.variance(), dim1=1, dim2=2)
    passed = cov[:, vertex.inputs :, vertex.inputs :]
    new_cov = torch.cat([torch.cat([inner, outer], 2), torch.cat([outer.mT, passed], 2)], 1)
    return torch.cat([gate.total(1)[..., 0], mean[:, vertex.inputs :]], 1), new_cov


def gate_work(vertex: Gate) -> Work:
    pairs, width = vertex.units**2, vertex.inputs + vertex.kept
    terms = len(gate_kernel(1, 1)) * pairs + len(gate_kernel(1, 0)) * vertex.units * vertex.kept
    return Work(4 * terms + 4 * 3 * _USUAL_TERMS * pairs, 0, 10 * pairs + 2 * width**2, 3 * terms)


def _averages(vertex: Gate, mean: Tensor, cov: Tensor) -> tuple[Vertices, Tensor, int]:
    """The vertices of phi, the correlations of different units, and how many terms their series need."""
    for most in _TERM_LIMITS if mean.is_cpu else _TERM_LIMITS[1:2]:
        found = gaussian_vertices(
            vertex.function,
            mean,
            cov,
            powers=2,
            legs=_MOST_DERIVATIVES,
            series_powers=1,
            terms=most + _MOST_DERIVATIVES,
        )
        rho = cov * found.inverse_std[:, :, None] * found.inverse_std[:, None, :]
        rho = rho.diagonal_scatter(torch.zeros_like(mean), dim1=1, dim2=2)
        if not mean.is_cpu:  # choosing would need a copy to the host
            return found, rho, most
        tails = _tails(found.hermite[0].detach(), rho.detach())
        if (terms := int((tails > _TOLERANCE).sum()) + 1) <= most * 3 // 4:
            return found, rho, max(terms, _MOST_DERIVATIVES)
    if tails[most // 2] > _WORTH_A_WARNING:
        warnings.warn(
            f"the series of {vertex.name} was cut at {most} terms, so a covariance may be off by about "
            f"{float(tails[most // 2]):.0e} of the variances: some gates are almost perfectly correlated, and sharp",
            CumulantNetWarning,
            stacklevel=2,
        )
    return found, rho, most


def _tails(hermite: Tensor, rho: Tensor) -> Tensor:
    """What the slowest series, that of phi' with phi', has left after each term, relative to the gates' variance."""
    lines = torch.arange(1, hermite.shape[1] + 1, dtype=hermite.dtype)[:, None]
    weighted = lines * hermite**2
    sizes = weighted * rho.abs().amax(2).clamp(max=1)[:, None] ** lines
    tails = sizes.sum(2).flip(1).cumsum(1).flip(1)[:, 1:]
    return (tails / weighted.sum((1, 2))[:, None].clamp(min=torch.finfo(hermite.dtype).tiny)).amax(0)


class _Gate:
    """Sums the terms of the kernel. Output 0 runs along axis 1 of a result, and output 1 along axis 2."""

    def __init__(self, vertex: Gate, mean: Tensor, cov: Tensor) -> None:
        self.mean, self.cov = mean, cov
        self.units = {
            "b": slice(vertex.units),
            "a": slice(vertex.units, vertex.inputs),
            "z": slice(vertex.inputs, None),
        }
        b = self.units["b"]
        self.found, self.rho, self.terms = _averages(vertex, mean[:, b], cov[:, b, b])
        # The averages are of f = phi - shift and of its square.
        self.values = [self.found.values[0, 0] + self.found.shift, *self.found.values[0, 1:]]
        self.edges: dict[tuple[int, ...], Tensor] = {}

    def total(self, *marks: int) -> Tensor:
        return sum((self.term(term, self.vertices(term)) for term in gate_kernel(*marks)), self.mean.new_zeros(()))

    def term(self, term: GateTerm, vertices: Tensor) -> Tensor:
        return math.prod(map(self.line, term.lines), start=term.weight * vertices)

    def line(self, legs: tuple[tuple[str, int], ...]) -> Tensor:
        units, outputs = [self.units[side] for side, _ in legs], {output for _, output in legs}
        x = self.mean[:, units[0]] if len(legs) == 1 else self.cov[:, units[0], units[1]]
        if len(outputs) == 2:
            return x
        return _along(x if len(legs) == 1 else x.diagonal(dim1=1, dim2=2), *outputs)

    def vertices(self, term: GateTerm) -> Tensor:
        if term.is_series:
            return self.edge(*term.derivatives)
        first, *others = (_along(self.values[k], output) for output, k in enumerate(term.derivatives))
        return math.prod(others, start=first)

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
        return later * roots[:, None] * self.found.inverse_std[:, None] ** derivatives

    def variance(self) -> Tensor:
        """Of a shift + a f, as the series is slow on one unit. The parts are small wherever their sum is."""
        shift, (of_f, of_square) = self.found.shift[..., None], self.found.values[:, :, :, :, None]

        def moment(marks: int, values: Tensor) -> Tensor:
            return sum((self.term(term, values[term.derivatives[0]]) for term in gate_kernel(marks)), 0 * shift)

        mean_a, variance_a = self.line((("a", 0),)), self.line((("a", 0), ("a", 0)))
        first = moment(1, of_f)
        with_a = moment(2, of_f) - mean_a * first
        return (shift**2 * variance_a + 2 * shift * with_a + moment(2, of_square) - first**2)[..., 0]


def _along(x: Tensor, output: int) -> Tensor:
    return x[:, None, :] if output else x[:, :, None]
