"""`decompose`: a network as a series in the cumulants of its input.

The kernel of order n is K_n = E[d^n f / dx^n] / n!, the derivative of the output's mean by the input's n-th
cumulant. Orders 1 and 2 are that derivative of `propagate` itself. Higher orders are derivatives of order 2 by the
mean, so they are exact wherever the output's mean is, and at a point, however few orders pass between layers.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import tracked
from cumulantnet.runtime.analysis import kernel_pictures
from cumulantnet.runtime.analysis.directions import active_directions, coordinates_along, leading_modes, square_root
from cumulantnet.runtime.analysis.hermite import HermiteSeries, along_each_axis, hermite_variance
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.base.parts import cat_rows
from cumulantnet.runtime.frontend.joint import on_samples
from cumulantnet.runtime.frontend.network import read_network
from cumulantnet.runtime.frontend.operations import Operation
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.propagation.evaluation import shape_of_samples
from cumulantnet.runtime.propagation.propagation import propagate
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.noise import noisy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ORDER = 6
_MOST_PASSES = 20_000  # backward ones, through the propagation
_MOST_DRAWS = 10**7
_DRAWS_AT_ONCE = 256
_STANDARD_ERRORS = 4  # by which draws must contradict the kernels' shares, to replace them


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition:
    """`kernels[n]` is (outputs, d, ..., d), with n input axes. `explained[n]` is its share of the output's variance.

    Where `basis` (d, rank) is given, the kernels from order 3 on are (outputs, rank, ..., rank): the derivatives
    along its columns. `explained_error` is 0, unless the shares were measured on draws: then it is their largest
    standard error.
    """

    kernels: tuple[Tensor, ...]
    explained: tuple[float, ...]
    basis: Tensor | None
    _mean: Tensor
    _cov: Tensor
    _input_shape: tuple[int, ...]
    explained_error: float = 0.0

    @property
    def order(self) -> int:
        return len(self.kernels) - 1

    @cached_property
    def model(self) -> nn.Module:
        """The polynomial of this degree that is closest to the network in mean square, under the Gaussian."""
        coordinates = None if self.basis is None else coordinates_along(self.basis, self._cov)
        return HermiteSeries(self.kernels, self._mean, self._cov, coordinates)

    def truncated(self, order: int) -> "Decomposition":
        """The orders up to this one: `truncated(1).model` is the linear part."""
        kept = whole_number(order, "order", least=0, most=self.order) + 1
        basis = self.basis if kept > 3 else None
        return replace(self, kernels=self.kernels[:kept], explained=self.explained[:kept], basis=basis)

    def modes(self, count: int = 3) -> tuple[Tensor, Tensor]:
        """The leading eigenvalues (outputs, count) and eigenvectors (outputs, count, d) of the quadratic kernel.

        They are those of cov K_2, so that an eigenvalue e explains the variance 2 e^2 and its vector is a step of
        one standard deviation. At a point they are those of K_2 itself.
        """
        if self.order < 2:
            raise CumulantNetError(
                f"modes belong to the kernel of order 2, and this decomposition ends at {self.order}"
            )
        return leading_modes(self.kernels[2], self._cov, whole_number(count, "count", most=len(self._mean)))

    def figure(self, names: Sequence[str] | None = None, *, modes: int = 3) -> "Figure":
        """A matplotlib figure of the linear kernel and the leading modes, for each output."""
        if self.order < 1:
            raise CumulantNetError("a decomposition of order 0 has no kernel to show")
        count = min(whole_number(modes, "modes"), len(self._mean))
        values, vectors = self.modes(count) if self.order > 1 else (None, None)
        return kernel_pictures.figure(self._linear_effects(), values, vectors, self._input_shape, names)

    def _linear_effects(self) -> Tensor:
        """The linear kernel for each standard deviation of an input, so that constant inputs do not stand out."""
        return self.kernels[1] * (self._cov.diagonal().clamp(min=0).sqrt() if self._cov.any() else 1)

    def __repr__(self) -> str:
        shares = ", ".join(f"order {n}: {share:.1%}" for n, share in enumerate(self.explained) if n)
        sizes = f"{len(self._mean)} inputs, {len(self.kernels[0])} outputs"
        sizes += "" if self.basis is None else f", rank {self.basis.shape[1]}"
        return f"<Decomposition of order {self.order}, {sizes}{f'; explained by {shares}' * any(self.explained)}>"

    def _repr_html_(self) -> str:
        return kernel_pictures.notebook_view(repr(self)[1:-1], self.figure() if self.order else None)


@without_autocast
@torch.inference_mode(False)
@torch.enable_grad()
def decompose(
    model: nn.Module,
    around: Cumulants,
    order: int = 2,
    truncation: TruncationLike = 2,
    *,
    rank: int | None = None,
    input_shape: Sequence[int] | None = None,
    draws: int = 4096,
    seed: int = 0,
) -> Decomposition:
    """The kernels of `model` up to `order`, around one Gaussian. A covariance of zero gives the Taylor series.

    With `rank`, the orders from 3 on are taken along that many directions: those in which orders 1 and 2 move the
    output most. Without it they use the subspace of `around`, if it has one. Beyond one activation the truncation
    may misjudge the explained shares, so they are checked on `draws` samples, and replaced if these contradict them.
    The rest is as for `propagate`.
    """
    order = whole_number(order, "order", least=0, most=_MOST_ORDER)
    mean, cov = _one_gaussian(around)
    if rank is not None:
        rank = whole_number(rank, "rank", most=len(mean))
    draws, generator = whole_number(draws, "draws", least=0, most=_MOST_DRAWS), private_generator(seed)
    shape = shape_of_samples(model, around, input_shape)

    def output_of(mean: Tensor, cov: Tensor) -> Cumulants:
        given = Cumulants._trusted([mean, (cov + cov.mT) / 2])
        given._is_gaussian = True
        if around._noise is not None and not cov.requires_grad:  # convolutions keep such a covariance local
            given = noisy(mean[None], around._noise.detach())
        # The torch backend differentiates to any order, and compiles nothing.
        return propagate(model, given, truncation, "torch", input_shape=shape)

    output = output_of(mean.requires_grad_(), cov.requires_grad_(order > 1))
    if output.order < 2:
        raise CumulantNetError("a decomposition needs the covariance: use a truncation of order 2 or more")
    basis = None if rank or order < 3 or not around._reduced else around._reduced.basis.detach().clone()
    _refuse_too_much(output.mean.flatten(), len(mean), rank or (len(mean) if basis is None else basis.shape[1]), order)
    total = float(output.cov.detach().diagonal(dim1=-2, dim2=-1).sum())
    kernels = _lower_kernels(output.mean.flatten(), (mean, cov)[:order])
    del output  # and with it the graph
    mean, cov = mean.detach().to(kernels[0]), cov.detach().to(kernels[0])
    covs = [cov] * len(kernels)
    if order > 2:
        basis = active_directions(kernels, cov, rank) if rank else basis
        basis = None if basis is None else basis.to(cov)
        kernels += _higher_kernels(output_of, mean, cov, basis, order)
        covs += [cov if basis is None else along_each_axis(cov[None], coordinates_along(basis, cov))[0]] * (order - 2)
    if not all(kernel.isfinite().all() for kernel in kernels):
        raise CumulantNetError(f"the kernels are not finite in {cov.dtype}: the network overflows around this input")

    explained = [hermite_variance(*each) / total if total > 0 else 0.0 for each in zip(kernels, covs, strict=True)]
    shown = tuple(shape or getattr(model, "input_shape", None) or mean.shape)
    parts = Decomposition(tuple(kernels), tuple(explained), basis, mean, cov, shown)
    with torch.no_grad():
        if draws and order and truncation != "exact" and cov.any():
            operations = read_network(model, len(mean), shape)
            if len(operations) > 3:  # more than one vertex between two linear maps
                return _checked_on_draws(parts, operations, max(draws, 2), generator)
    return parts


def _checked_on_draws(
    parts: Decomposition, operations: Sequence[Operation], draws: int, generator: torch.Generator
) -> Decomposition:
    """The share of an order is then by how much it lowers the polynomial's mean squared error."""
    polynomials = [parts.truncated(order).model for order in range(parts.order + 1)]
    factor = square_root(parts._cov).T.to(parts._cov)

    def squared_errors(start: int) -> Tensor:
        normal = torch.randn(min(_DRAWS_AT_ONCE, draws - start), len(factor), generator=generator)
        y = x = parts._mean + normal.to(factor) @ factor
        for operation in operations:
            y = on_samples(operation, y, generator)
        return torch.stack([(y - polynomial(x)).square().sum(1) for polynomial in polynomials], 1).cpu()

    starts = tracked(range(0, draws, _DRAWS_AT_ONCE), "Checking on draws")
    squares = cat_rows(map(squared_errors, starts), draws).T.double()
    gains, total = -squares.diff(dim=0), squares[0].mean()
    if not total > 0:
        return parts
    shares = gains.mean(1) / total
    standard_errors = (gains - shares[:, None] * squares[0]).std(1) / (total * math.sqrt(draws))
    if ((shares - torch.tensor(parts.explained[1:])).abs() <= _STANDARD_ERRORS * standard_errors + 1e-6).all():
        return parts
    return replace(parts, explained=(0.0, *shares.tolist()), explained_error=float(standard_errors.max()))


def _one_gaussian(around: Cumulants) -> tuple[Tensor, Tensor]:
    """Copies of its mean and covariance, without batch axes."""
    if not isinstance(around, Cumulants):
        hint = ": pass stats.cumulants" * hasattr(around, "cumulants")
        raise CumulantNetError(f"around must be Cumulants, not {type(around).__name__}{hint}")
    if (groups := math.prod(around.batch_shape)) != 1:
        raise CumulantNetError(f"around must be one Gaussian, not {groups}: take one group, or estimate without labels")
    if around.order > 2:
        raise CumulantNetError(f"around must be a Gaussian, but has order {around.order}: pass its mean and covariance")
    mean, width = around.mean.detach().flatten().clone(), around.width
    require_memory(4 * width**2 * mean.element_size(), f"the covariance of {width:,} inputs")
    return mean, around.cov.detach().reshape(width, width).clone() if around.order > 1 else mean.new_zeros(width, width)


def _refuse_too_much(output: Tensor, width: int, rank: int, order: int) -> None:
    advice = "Use a lower order, or take the orders above 2 in a subspace, with a lower rank=."
    entries = len(output) * sum((width if n < 3 else rank) ** n for n in range(order + 1))
    require_memory(4 * entries * output.element_size(), f"a decomposition of order {order}", advice)
    if order > 2 and (passes := len(output) * math.comb(rank + order - 2, order - 2)) > _MOST_PASSES:
        raise CumulantNetError(
            f"order {order} in {rank} directions takes {passes:,} backward passes, and the limit is "
            f"{_MOST_PASSES:,}. {advice}"
        )


def _gradients(value: Tensor, leaves: Sequence[Tensor], *, again: bool = False) -> Sequence[Tensor]:
    if not value.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(value, leaves, retain_graph=True, create_graph=again, materialize_grads=True)


def _lower_kernels(output: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    kernels = [output.new_empty(len(output), *leaf.shape) for leaf in leaves]
    for unit in tracked(range(len(output) if leaves else 0), "Decomposing"):
        for kernel, gradient in zip(kernels, _gradients(output[unit], leaves), strict=True):
            kernel[unit] = gradient
    return [output.detach(), *kernels]


def _higher_kernels(
    output_of: Callable[[Tensor, Tensor], Cumulants], mean: Tensor, cov: Tensor, basis: Tensor | None, order: int
) -> list[Tensor]:
    """K_n = 2 / n! d^(n - 2) K_2 / d mean^(n - 2), one slab for each set of directions."""
    basis = torch.eye(len(mean)).to(mean) if basis is None else basis
    rank = basis.shape[1]
    shift, spread = mean.new_zeros(rank).requires_grad_(), mean.new_zeros(rank, rank).requires_grad_()
    output = output_of(mean + basis @ shift, cov + basis @ spread @ basis.T).mean

    def slabs(value: Tensor, directions: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        if directions:
            yield directions, _gradients(value, [spread])[0]
        if len(directions) < order - 2:
            (slopes,) = _gradients(value, [shift], again=True)
            for direction in range(max(directions, default=0), rank):
                yield from slabs(slopes[direction], (*directions, direction))

    kernels = [output.new_zeros(len(output), *[rank] * n) for n in range(3, order + 1)]
    found = ((unit, *slab) for unit, value in enumerate(output) for slab in slabs(value, ()))
    count = len(output) * (math.comb(rank + order - 2, order - 2) - 1)
    for unit, directions, slab in tracked(found, "Decomposing", count):
        for arranged in set(itertools.permutations(directions)):
            kernels[len(directions) - 1][unit, *arranged] = 2 / math.factorial(len(directions) + 2) * slab
    return [_symmetrised(kernel) for kernel in kernels]


def _symmetrised(kernel: Tensor) -> Tensor:
    for last in range(2, kernel.ndim):
        kernel = sum((kernel.transpose(axis, last) for axis in range(1, last)), kernel) / last
    return kernel
