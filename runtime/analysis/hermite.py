"""The series sum_n K_n . He_n(x - mean), in the Hermite polynomials of a Gaussian."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.parts import cat_rows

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
