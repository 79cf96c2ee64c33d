"""The series sum_n K_n . He_n(x - mean) in the Hermite polynomials of a Gaussian, and its leading directions."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.parts import cat_rows
from cumulantnet.runtime.statistics.draws import covariance_factor

_ENTRIES_AT_ONCE = 2**23


def along_each_axis(kernel: Tensor, matrix: Tensor) -> Tensor:
    """(outputs, d, ..., d) and (d, m) -> (outputs, m, ..., m)."""
    for _ in range(kernel.ndim - 1):
        kernel = kernel.movedim(1, -1) @ matrix
    return kernel


def hermite_variance(kernel: Tensor, cov: Tensor) -> float:
    """That of one order, summed over the outputs. Different orders are uncorrelated."""
    order = kernel.ndim - 1
    return math.factorial(order) * float((along_each_axis(kernel, cov) * kernel).sum()) if order else 0.0


def symmetrised(kernel: Tensor) -> Tensor:
    """Over the axes after the first."""
    for last in range(2, kernel.ndim):
        kernel = sum((kernel.transpose(axis, last) for axis in range(1, last)), kernel) / last
    return kernel


def hermite_tensors(u: Tensor, first: int) -> Iterator[Tensor]:
    """He_n(u) of whitened rows, flattened, for n from `first` on. They are right once they are symmetrised."""
    identity, lower, hermite = torch.eye(u.shape[1]).to(u), u[:, :0], torch.ones_like(u[:, :1])
    for n in itertools.count():
        if n >= first:
            yield hermite
        higher = (hermite[:, :, None] * u[:, None]).flatten(1)
        if n:
            higher -= n * (lower[:, :, None] * identity.flatten()).flatten(1)
        lower, hermite = hermite, higher


class HermiteSeries(nn.Module):
    """(count, ...) -> (count, outputs). With `coordinates` (d, rank), the orders above 2 read only those of x."""

    centre: Tensor
    coordinates: Tensor | None

    def __init__(self, kernels: Sequence[Tensor], mean: Tensor, cov: Tensor, coordinates: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("centre", mean.clone())
        self.register_buffer("coordinates", coordinates)
        whole = {n: kernel for n, kernel in enumerate(kernels) if n < 3 or coordinates is None}
        self.powers, self.reduced_powers = _powers(whole, cov), nn.ParameterList()
        if coordinates is not None:
            self.reduced_powers = _powers(dict(enumerate(kernels[3:], 3)), coordinates.T @ cov @ coordinates)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape == self.centre.shape:
            return self.forward(x[None])[0]
        if x.ndim < 2 or math.prod(x.shape[1:]) != len(self.centre):
            raise CumulantNetError(f"expected samples of {len(self.centre)} inputs, not the shape {tuple(x.shape)}")
        offsets = x.flatten(1) - self.centre
        total = _horner(list(self.powers), offsets)
        if self.coordinates is not None:
            total = total + _horner(list(self.reduced_powers), offsets @ self.coordinates)
        return total


def _powers(kernels: Mapping[int, Tensor], cov: Tensor) -> nn.ParameterList:
    """The coefficients of the plain powers: He_n is the n-th power less its contractions by the covariance."""
    outputs = len(kernels[max(kernels)])
    powers = [cov.new_zeros(outputs, *[len(cov)] * n) for n in range(max(kernels) + 1)]
    for order, kernel in kernels.items():
        for pairs in range(order // 2 + 1):
            kernel = torch.tensordot(kernel, cov, 2) if pairs else kernel
            powers[order - 2 * pairs] += math.perm(order, 2 * pairs) / ((-2) ** pairs * math.factorial(pairs)) * kernel
    return nn.ParameterList(powers)


def _horner(powers: list[Tensor], x: Tensor) -> Tensor:
    *lower, highest = powers
    if not lower:
        return highest.expand(len(x), -1)

    def of_rows(rows: Tensor) -> Tensor:
        value: Tensor = torch.tensordot(rows, highest, ([1], [-1])) + lower[-1]
        for coefficient in reversed(lower[:-1]):
            value = torch.einsum("b...i,bi->b...", value, rows) + coefficient
        return value

    return cat_rows(map(of_rows, x.split(max(1, _ENTRIES_AT_ONCE // lower[-1].numel()))), len(x))


def square_root(cov: Tensor) -> Tensor:
    """L with L L^T = cov and no idle columns, in float64 on the CPU. At a point, the identity."""
    return covariance_factor(cov).T if cov.any() else torch.eye(len(cov), dtype=torch.float64)


def whitening(root: Tensor) -> Tensor:
    """W with W root = 1. It is found in each input's own units, so that small inputs keep their digits."""
    scale = (1 / root.norm(dim=1)).nan_to_num(0, 0)
    inverse: Tensor = torch.linalg.pinv(scale[:, None] * root) * scale
    return inverse


def _signed(vectors: Tensor) -> Tensor:
    """Each with its largest entry positive."""
    return vectors * vectors.gather(-1, vectors.abs().argmax(-1, keepdim=True)).sign()


def active_directions(kernels: Sequence[Tensor], cov: Tensor, rank: int) -> Tensor:
    """Steps of one standard deviation, along which the quadratic part has the largest mean squared slope."""
    root = square_root(cov)
    if rank > root.shape[1]:
        raise CumulantNetError(f"the rank is {rank}, but the covariance has only {root.shape[1]} directions")
    slopes = kernels[1].to(root) @ root
    curvatures = 2 * along_each_axis(kernels[2].to(root), root).flatten(0, 1)
    vectors: Tensor = torch.linalg.eigh(slopes.T @ slopes + curvatures.T @ curvatures).eigenvectors
    return _signed((root @ vectors.flip(1)[:, :rank]).T).T


def coordinates_along(basis: Tensor, cov: Tensor) -> Tensor:
    """A (d, rank), for which x - mean = basis s + rest, with s = A^T (x - mean) independent of the rest."""
    inverse = whitening(square_root(cov))
    coordinates: Tensor = torch.linalg.pinv(inverse @ basis.to(inverse)) @ inverse
    return coordinates.T.to(cov)


def leading_modes(quadratic: Tensor, cov: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The eigenvalues of cov K_2 that are largest in size, and their vectors."""
    root = square_root(cov)
    values, vectors = torch.linalg.eigh(along_each_axis(quadratic.to(root), root))
    leading = values.abs().argsort(descending=True)[:, :count]
    vectors = (root @ vectors.take_along_dim(leading[:, None], 2)).mT
    values, missing = values.gather(1, leading), count - leading.shape[1]  # a singular covariance has fewer
    values, vectors = nn.functional.pad(values, (0, missing)), nn.functional.pad(vectors, (0, 0, 0, missing))
    return values.to(cov), _signed(vectors).to(cov)
