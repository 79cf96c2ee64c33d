"""`decompose`: a network as a series in the cumulants of its input.

The kernel of order n is K_n = E[d^n f / dx^n] / n!, the derivative of the output's mean by the input's n-th
cumulant. Orders 1 and 2 are that derivative of `propagate` itself. Higher orders are derivatives of order 2 by the
mean, so they are exact wherever the output's mean is, and at a point, however few orders pass between layers.
Elsewhere they only start the estimate from draws.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet._base.progress import tracked
from cumulantnet.runtime.analysis import kernel_pictures
from cumulantnet.runtime.analysis.hermite import (
    HermiteSeries,
    active_directions,
    along_each_axis,
    coordinates_along,
    hermite_variance,
    leading_modes,
    square_root,
    symmetrised,
    whitening,
)
from cumulantnet.runtime.analysis.sampled_kernels import KernelSampler
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.frontend.network import read_network, sample_shape
from cumulantnet.runtime.frontend.vertices import on_samples
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.propagation.evaluation import shape_of_samples
from cumulantnet.runtime.propagation.propagation import prepared, propagate
from cumulantnet.runtime.propagation.truncation import TruncationLike
from cumulantnet.runtime.sampling.points import checked_tolerance
from cumulantnet.runtime.sampling.precision import sampled_model
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.noise import noisy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ORDER = 6
_MOST_PASSES = 20_000  # backward ones, through the propagation
_FEWEST_DRAWS, _MOST_DRAWS = 256, 10**7


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition:
    """`kernels[n]` is (outputs, d, ..., d), with n input axes. `explained[n]` is its share of the output's variance.

    Where `basis` (d, rank) is given, the kernels from order 3 on are (outputs, rank, ..., rank): the derivatives
    along its columns. `errors[n]` is the root mean square error of order n's polynomial, in standard deviations of the
    output, and `explained_error` the largest error of a share. They are 0 where exact, and NaN where unchecked.
    """

    kernels: tuple[Tensor, ...]
    explained: tuple[float, ...]
    basis: Tensor | None
    _mean: Tensor
    _cov: Tensor
    _input_shape: tuple[int, ...]
    errors: tuple[float, ...]
    explained_error: float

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
        kernels, explained, errors = self.kernels[:kept], self.explained[:kept], self.errors[:kept]
        return replace(self, kernels=kernels, explained=explained, errors=errors, basis=basis)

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
        sizes += f"; explained by {shares}" * any(self.explained)
        if math.isnan(self.explained_error):
            sizes += "; unchecked"
        elif self.explained_error or any(self.errors):
            sizes += f"; errors of up to {self.explained_error:.2%} in a share and {max(self.errors):.2g} in a kernel"
        return f"<Decomposition of order {self.order}, {sizes}>"

    def _repr_html_(self) -> str:
        return kernel_pictures.notebook_view(repr(self)[1:-1], self.figure() if self.order else None)


@without_autocast
@torch.inference_mode(False)
@torch.enable_grad()
def decompose(
    model: nn.Module,
    around: Cumulants,
    order: int = 2,
    truncation: TruncationLike | None = None,
    *,
    tolerance: float = 0.05,
    rank: int | None = None,
    input_shape: Sequence[int] | None = None,
    draws: int = 4096,
    max_samples: int = 1_000_000,
    seed: int = 0,
) -> Decomposition:
    """The kernels of `model` up to `order`, around one Gaussian. A covariance of zero gives the Taylor series.

    Kernels and shares are exact, or come from between `draws` and `max_samples` draws with errors within `tolerance`,
    or are refused with an `AccuracyError`. A named `truncation` gives its own kernels, with the errors that the draws
    show; `draws=0` leaves them unchecked. With `rank`, the orders from 3 on are taken along that many directions: those
    in which orders 1 and 2 move the output most. Without it they use the subspace of `around`, if it has one.
    """
    order, tolerance = (
        whole_number(order, "order", least=0, most=_MOST_ORDER),
        checked_tolerance(tolerance, "tolerance"),
    )
    _require_one_gaussian(around)
    if rank is not None:
        rank = whole_number(rank, "rank", most=around.width)
    max_samples = whole_number(max_samples, "max_samples", _FEWEST_DRAWS, most=_MOST_DRAWS)
    draws, seed = whole_number(draws, "draws", least=0, most=_MOST_DRAWS), whole_number(seed, "seed", 0) % 2**62
    shape = sample_shape(model, around.width, shape_of_samples(model, around, input_shape))
    around = around.aligned(getattr(model, "input_names", None))
    expansion = _Expansion(model, around, 2 if truncation is None else truncation, shape)
    basis = None if rank or order < 3 or not around.subspace else around.subspace.basis.detach().clone()
    directions = rank or (around.width if basis is None else basis.shape[1])
    kernels, variance = expansion.lower_kernels(order, directions)
    mean, cov = expansion.mean.to(kernels[0]), expansion.cov.to(kernels[0])
    keeps_kernels = truncation is not None or not draws or expansion.is_exact(1)
    if not keeps_kernels and not cov.any():
        raise AccuracyError(
            "the model's own noise passes several layers, which no draws at a point can check: name a truncation"
        )

    def sampled(kernels: list[Tensor], basis: Tensor | None) -> Decomposition:
        budget = tolerance, min(max(draws, _FEWEST_DRAWS), max_samples), max_samples
        return _sampled(model, around, replace(parts, kernels=tuple(kernels), basis=basis), budget, keeps_kernels, seed)

    parts = Decomposition(tuple(kernels), (), None, mean, cov, shape, (), 0)
    if order > 2:
        if rank:
            kernels = kernels if keeps_kernels else list(sampled(kernels, None).kernels)
            basis = active_directions(_finite(kernels), cov, rank)
        basis = None if basis is None else basis.to(cov)
        zeros = (cov.new_zeros(len(kernels[0]), *[directions] * n) for n in range(3, order + 1))
        kernels += expansion.higher_kernels(basis, order) if keeps_kernels else zeros
    if keeps_kernels:
        _finite(kernels)
    if draws and cov.any() and not expansion.is_exact(2):
        found = sampled(kernels, basis)
        return replace(found, errors=(0.0,) * (order + 1)) if expansion.is_exact(1) else found

    reduced = cov if basis is None else along_each_axis(cov[None], coordinates_along(basis, cov))[0]
    sizes = [max(hermite_variance(kernel, cov if n < 3 else reduced), 0) for n, kernel in enumerate(kernels)]
    total = max(sum(sizes), variance)
    if not math.isfinite(total + variance):
        raise CumulantNetError(f"the output's variance overflows {cov.dtype} around this input")
    error, explained_error = (0.0 if expansion.is_exact(each) else math.nan for each in (1, 2))
    explained = tuple(size / total if total else 0.0 for size in sizes)
    return Decomposition(tuple(kernels), explained, basis, mean, cov, shape, (error,) * (order + 1), explained_error)


def _finite(kernels: list[Tensor]) -> list[Tensor]:
    if not all(kernel.isfinite().all() for kernel in kernels):
        raise CumulantNetError(
            f"the kernels are not finite in {kernels[0].dtype}: the network overflows around this input"
        )
    return kernels


@torch.no_grad()
def _sampled(
    model: nn.Module,
    around: Cumulants,
    start: Decomposition,
    budget: tuple[float, int, int],
    keeps_kernels: bool,
    seed: int,
) -> Decomposition:
    """`start` with the shares and errors that draws give, and with their kernels unless it keeps its own."""
    forward, inputs = sampled_model(model, start._input_shape, around, seed, budget[0])
    centre, generator = inputs.centres[0], private_generator(seed)
    operations = read_network(forward.model, len(centre), start._input_shape)
    root = square_root(around.cov.reshape(len(centre), -1))
    factor, directions = root.T.to(centre), None

    def function(u: Tensor) -> Tensor:
        y = torch.addmm(centre, u, factor).to(forward.like)
        for operation in operations:
            y = on_samples(operation, y, generator)
        return y.to(centre)

    # For each order, the matrices that take its axes to whitened inputs, and back.
    maps = [(root, whitening(root))] * (start.order + 1)
    if start.basis is not None:
        left, sizes, right = torch.linalg.svd(coordinates_along(start.basis, start._cov).to(root).T @ root)
        held = int((sizes > 1e-6 * sizes[0]).sum())
        left, sizes, directions = left[:, :held], sizes[:held], right[:held].T.to(centre)
        maps[3:] = [(left * sizes, (left / sizes).T)] * (start.order - 2)
    pairs = zip(start.kernels, maps, strict=True)
    whitened = [along_each_axis(kernel.to(centre), there.to(centre)).contiguous() for kernel, (there, _) in pairs]
    found = KernelSampler(function, root.shape[1], directions, seed).refined(whitened, *budget, keeps_kernels)
    errors, kernels = found.errors.tolist(), list(start.kernels)
    for n, (kernel, (_, back)) in enumerate(zip(found.kernels, maps, strict=True)):
        if not keeps_kernels:
            kernels[n] = along_each_axis(kernel, back.to(kernel)).to(start._mean)
        elif distance := float((kernel - whitened[n]).double().norm()):
            spread = math.sqrt(found.variance / math.factorial(n))
            errors[n] = math.hypot(errors[n], distance / spread if spread else math.inf)
    shares = tuple(found.shares.tolist())
    return replace(
        start, kernels=tuple(kernels), explained=shares, errors=tuple(errors), explained_error=found.share_error
    )


def _require_one_gaussian(around: Cumulants) -> None:
    if not isinstance(around, Cumulants):
        hint = ": pass stats.cumulants" * hasattr(around, "cumulants")
        raise CumulantNetError(f"around must be Cumulants, not {type(around).__name__}{hint}")
    if (groups := math.prod(around.batch_shape)) != 1:
        raise CumulantNetError(f"around must be one Gaussian, not {groups}: take one group, or estimate without labels")
    if around.order > 2:
        raise CumulantNetError(f"around must be a Gaussian, but has order {around.order}: pass its mean and covariance")
    require_memory(4 * around.width**2 * around.mean.element_size(), f"the covariance of {around.width:,} inputs")


class _Expansion:
    """Kernels as derivatives of `propagate`."""

    def __init__(self, model: nn.Module, around: Cumulants, truncation: TruncationLike, shape: Sequence[int]) -> None:
        self._model, self._truncation, self._shape, self._noise = model, truncation, shape, around.noise_std
        self.mean, width = around.mean.detach().flatten().clone(), around.width
        self.cov = (
            around.cov.detach().reshape(width, width).clone() if around.order > 1 else self.mean.new_zeros(width, width)
        )
        self.is_exact = cache(self._is_exact)

    def _is_exact(self, order: int) -> bool:
        """The output's mean, and with order 2 its covariance."""
        given = self._input(self.mean, self.cov) if self.cov.any() else Cumulants.from_packed([self.mean])
        run = prepared(
            self._model, given, self._truncation, "torch", self._shape, None, order=order, allow_invalid=True
        )
        return run.lowered.schedule.is_exact

    def _input(self, mean: Tensor, cov: Tensor) -> Cumulants:
        if self._noise is not None and not cov.requires_grad:  # convolutions keep such a covariance local
            return noisy(mean[None], self._noise.detach())
        return Cumulants.from_packed([mean, (cov + cov.mT) / 2]).replace(is_gaussian=True)

    def _output(self, mean: Tensor, cov: Tensor) -> Cumulants:
        # The torch backend differentiates to any order, and compiles nothing.
        given = self._input(mean, cov)
        return propagate(self._model, given, self._truncation, "torch", input_shape=self._shape, allow_invalid=True)

    def lower_kernels(self, order: int, directions: int) -> tuple[list[Tensor], float]:
        """Those up to order 2, and the output's variance. Refuses an `order` that is out of reach."""
        leaves = self.mean.clone().requires_grad_(), self.cov.clone().requires_grad_(order > 1)
        output = self._output(*leaves)
        if output.order < 2:
            raise CumulantNetError("a decomposition needs the covariance: use a truncation of order 2 or more")
        mean = output.mean.flatten()
        _refuse_too_much(mean, len(self.mean), directions, order)
        kernels = [mean.new_empty(len(mean), *leaf.shape) for leaf in leaves[:order]]
        for unit in tracked(range(len(mean) if order else 0), "Decomposing"):
            for kernel, gradient in zip(kernels, _gradients(mean[unit], leaves[:order]), strict=True):
                kernel[unit] = gradient
        return [mean.detach(), *kernels], float(output.cov.detach().diagonal(dim1=-2, dim2=-1).sum())

    def higher_kernels(self, basis: Tensor | None, order: int) -> list[Tensor]:
        """K_n = 2 / n! d^(n - 2) K_2 / d mean^(n - 2), one slab for each set of directions."""
        mean, cov = self.mean, self.cov
        basis = (torch.eye(len(mean)) if basis is None else basis).to(mean)
        rank = basis.shape[1]
        shift, spread = mean.new_zeros(rank).requires_grad_(), mean.new_zeros(rank, rank).requires_grad_()
        output = self._output(mean + basis @ shift, cov + basis @ spread @ basis.T).mean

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
        return [symmetrised(kernel) for kernel in kernels]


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
