"""Kernels and their shares of the variance from draws, where no expansion is exact.

In whitened inputs u, n! K_n = E[f He_n(u)] = E[grad f (x) He_(n-1)(u)]. The second form has less noise by a factor of
the dimension, and the first serves where f has jumps. Each round estimates only what the kernels so far leave of f,
and takes of that correction the part that stands out from its noise.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet._base.progress import progress
from cumulantnet.runtime.analysis.hermite import HermiteSeries, hermite_tensors, symmetrised
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.sampling.points import MARGIN, REPLICATES, Points
from cumulantnet.runtime.sampling.rare_events import RareEvents

_BLOCKS = 8  # independent ones, whose scatter is the error
_FIRST_LOOK, _MOST_GROWTH = 256, 4
_MOST_WIDENED = 32  # dimensions; in more, the weights of widened draws vanish
_CHEAP_DRAWS, _CHEAP_ENTRIES = 2**16, 2**26  # so long, small kernels are refined relative to their own size
_TAIL_TOLERANCE = 0.1


class SampledKernels(NamedTuple):
    """`errors` are those of each order's polynomial, in standard deviations of the output."""

    kernels: list[Tensor]
    errors: Tensor
    shares: Tensor
    share_error: float
    variance: float


class KernelSampler:
    """`function` takes (count, dimensions). The orders above 2 read only the orthonormal `directions`, if given."""

    def __init__(
        self, function: Callable[[Tensor], Tensor], dimensions: int, directions: Tensor | None, seed: int
    ) -> None:
        self._function, self._dimensions, self._directions, self._seed = function, dimensions, directions, seed
        self._has_slopes = True
        self._fourth = 0.0
        self._rare: RareEvents | None = None
        self._least_variance: float | None = None

    @torch.no_grad()
    def refined(
        self, kernels: list[Tensor], tolerance: float, count: int, max_samples: int, only_shares: bool
    ) -> SampledKernels:
        """Rounds of growing size, from `count` on, until the errors are within the tolerance."""
        entries = sum(kernel.numel() for kernel in kernels)
        require_memory((_BLOCKS + 4) * entries * kernels[0].element_size(), "sampling the kernels", "Use a lower rank.")
        kernels, first = self._unless_harmful(kernels), count
        while True:
            found = self._round(kernels, count, tolerance)
            kernels, error = found.kernels, max(found.share_error, 0 if only_shares else float(found.errors.max()))
            if error <= tolerance:
                error = max(error, math.sqrt(self._missing_share(found, count, max_samples)))
            is_fine = only_shares or (found.errors <= tolerance * found.shares.sqrt())[1:].all()
            is_cheap = _MOST_GROWTH * count <= min(_CHEAP_DRAWS, _CHEAP_ENTRIES // entries, max_samples)
            if error <= tolerance and (is_fine or not is_cheap):
                return found
            growth = 1.2 * (error / tolerance) ** 2 if error > tolerance else _MOST_GROWTH
            # Quasi-random points, and better kernels to start from, may gain more than the root of the count.
            is_hopeless = count > first and count * entries > _CHEAP_ENTRIES and count * growth > 2 * max_samples
            if count >= max_samples or is_hopeless:
                raise AccuracyError(
                    f"after {count:,} draws the decomposition is off by {error:.2g} of the output's spread, and the "
                    f"tolerance is {tolerance:g}. Allow a larger tolerance or more than max_samples={max_samples:,}, "
                    "use a lower order or rank, or name a truncation to get its kernels with their errors"
                )
            count = min(math.ceil(count * min(max(growth, 1.5), _MOST_GROWTH)), max_samples)

    def _series(self, kernels: Sequence[Tensor]) -> HermiteSeries:
        identity = torch.eye(self._dimensions).to(kernels[0])
        return HermiteSeries(kernels, 0 * identity[0], identity, self._directions)

    def _unless_harmful(self, kernels: list[Tensor]) -> list[Tensor]:
        """A constant, if that is nearer to the function."""
        generator = torch.Generator().manual_seed(self._seed)
        u = torch.randn(_FIRST_LOOK, self._dimensions, generator=generator, device="cpu").to(kernels[0])
        y = self._function(u)
        mean = y[0] + (y - y[0]).mean(0)
        if (y - self._series(kernels)(u)).norm() < (y - mean).norm():
            return kernels
        return [mean, *map(torch.zeros_like, kernels[1:])]

    def _draws(self, count: int, widest: int, like: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """The block, its next rows, and their weights, which add up to about 1 in a block.

        In few dimensions, half of the rows are widened: the variance of a deep polynomial lies far out.
        """
        self._seed += 1
        dimensions, points = self._dimensions, math.ceil(count / REPLICATES)
        spread = 1 + 4 / dimensions**0.5 + 6 / dimensions if dimensions <= _MOST_WIDENED else 1
        scales = torch.tensor([1, spread**0.5]).to(like)[:, None, None]
        with progress("Sampling the kernels", points) as task:
            for normals in Points(1, dimensions, self._seed).up_to(points, torch.zeros(1).long(), widest // REPLICATES):
                for block, pair in enumerate(normals[0].to(like).unflatten(0, (_BLOCKS, 2))):
                    u = (scales * pair).flatten(0, 1)
                    ratio = (u.square().sum(1) * (1 - 1 / spread) / 2 - dimensions * math.log(spread) / 2).exp()
                    yield block, u, 1 / (points * (1 + ratio))
                task.advance(normals.shape[2])

    def _with_slopes(self, u: Tensor) -> tuple[Tensor, Tensor | None]:
        """(count, outputs) and (count, outputs, dimensions)."""
        with torch.enable_grad():
            y = self._function(u := u.detach().requires_grad_(self._has_slopes))
            if self._has_slopes and y.requires_grad:
                slopes = torch.stack([torch.autograd.grad(each.sum(), u, retain_graph=True)[0] for each in y.T], 1)
                return y.detach(), slopes.nan_to_num(0, 0, 0)
        self._has_slopes = False
        return y.detach(), None

    def _round(self, kernels: list[Tensor], count: int, tolerance: float) -> SampledKernels:
        series, like, dimensions = self._series(kernels), kernels[0], self._dimensions
        corrections = [like.new_zeros(_BLOCKS, *kernel.shape) for kernel in kernels]
        squares, fourth = like.new_zeros(2, _BLOCKS, dtype=torch.float64)
        stein = like.new_zeros(_BLOCKS, len(like), dimensions + 1)
        widest = max(kernel[0].numel() // (kernel.shape[-1] if self._has_slopes else 1) for kernel in kernels)
        for block, u, weights in self._draws(count, max(widest, len(like) * dimensions), like):
            y, slopes = self._with_slopes(u)
            rest = y - series(u)
            squares[block] += weights.double() @ rest.double().square().sum(1)
            fourth[block] += (weights * (y - like).double().square().sum(1)).square().sum()
            rest *= weights[:, None]
            corrections[0][block] += rest.sum(0)
            orders = list(self._orders(u, len(kernels) - 1, slopes is not None))
            if slopes is None:
                for n, _, hermite in orders:
                    corrections[n][block].view(len(like), -1).addmm_(rest.T, hermite, alpha=1 / math.factorial(n))
                continue
            for n, directions, hermite in orders:
                own = (hermite @ kernels[n].reshape(-1, hermite.shape[1]).T).unflatten(1, (len(like), -1))
                slopes -= n * (own if directions is None else own @ directions.T)
            slopes *= weights[:, None, None]
            for n, directions, hermite in orders:
                along = (slopes if directions is None else slopes @ directions).flatten(1)
                corrections[n][block].view(along.shape[1], -1).addmm_(along.T, hermite, alpha=1 / math.factorial(n))
            # Stein's lemma for u and for its squared length, which fails at a jump.
            radial = rest.T @ (u.square().sum(1) - dimensions) - (slopes * u[:, None]).sum((0, 2))
            stein[block] += torch.cat([rest.T @ u - slopes.sum(0), radial[:, None] / (2 * dimensions) ** 0.5], 1)
        if not (squares.isfinite().all() and all(each.isfinite().all() for each in corrections)):
            raise CumulantNetError(f"the network's output is NaN or overflows {like.dtype} around this input")
        self._fourth = float(fourth.sum()) * count / _BLOCKS**2
        found = _corrected(kernels, corrections, squares)
        signal, noise = _signal_and_noise(_gram(stein))
        if self._has_slopes and signal > 2 * noise and signal > (tolerance / 10) ** 2 * found.variance:
            self._has_slopes = False
            return self._round(kernels, count, tolerance)
        return found

    def _orders(self, u: Tensor, order: int, for_slopes: bool) -> Iterator[tuple[int, Tensor | None, Tensor]]:
        """Each order, the directions that it reads, and the Hermite tensor that goes with the slope or the value."""
        whole = order if self._directions is None else min(order, 2)
        for n, hermite in zip(range(1, whole + 1), hermite_tensors(u, first=1 - for_slopes), strict=False):
            yield n, None, hermite
        if self._directions is not None:
            reduced = hermite_tensors(u @ self._directions, first=3 - for_slopes)
            for n, hermite in zip(range(3, order + 1), reduced, strict=False):
                yield n, self._directions, hermite

    def _missing_share(self, found: SampledKernels, count: int, max_samples: int) -> float:
        """Of the variance, that rare events carry and the draws have not met."""
        mean, group = found.kernels[0], torch.zeros(1, dtype=torch.long, device="cpu")
        variance = torch.tensor([found.variance], dtype=torch.float64, device="cpu")

        def deviations(normals: Tensor, _: Tensor) -> Tensor:
            return (self._function(normals[0].to(mean)) - mean)[None]

        self._rare = self._rare or RareEvents(deviations, group, self._dimensions, len(mean), self._seed)
        if self._least_variance is None and self._rare.cast_doubt(group, variance, variance * 0 + self._fourth, count):
            cov, _, error = self._rare.covariance(group, variance, _TAIL_TOLERANCE, max_samples)
            self._least_variance = float(cov[0].trace() * (1 - 3 * error.clamp(max=0.3)))
        return max(1 - found.variance / self._least_variance, 0) if self._least_variance else 0


def _gram(blocks: Tensor) -> Tensor:
    return (blocks.flatten(1) @ blocks.flatten(1).T).cpu().double()


def _signal_and_noise(gram: Tensor) -> tuple[Tensor, Tensor]:
    """From the products (..., blocks, blocks): the true value's squared size, and the noise in the blocks' mean."""
    blocks, own = gram.shape[-1], gram.diagonal(dim1=-2, dim2=-1).sum(-1)
    signal = (gram.sum((-2, -1)) - own) / (blocks * (blocks - 1))
    return signal, (gram.mean((-2, -1)) - signal).clamp(min=0)


def _corrected(kernels: list[Tensor], corrections: list[Tensor], squares: Tensor) -> SampledKernels:
    """`corrections` and `squares`, the mean square of what the kernels leave, have one entry a block."""
    for blocks in corrections:
        for block in blocks:
            block.copy_(symmetrised(block))
    factorials = torch.tensor([math.factorial(n) for n in range(len(kernels))], dtype=torch.float64, device="cpu")
    grams = factorials[:, None, None] * torch.stack(list(map(_gram, corrections)))
    pairs = zip(kernels, corrections, strict=True)
    linear = torch.stack(
        [(blocks.flatten(1) @ k.flatten() * 2).double() + k.double().norm() ** 2 for k, blocks in pairs]
    )
    linear = (factorials[:, None] * linear.cpu())[1:]

    def shares_of(chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The orders are orthogonal, so their variances and that of the rest add up to the whole."""
        signals, known = _signal_and_noise(grams[:, chosen][..., chosen])[0], linear[:, chosen].mean(1)
        parts = (known + signals[1:]).clamp(min=0)
        variance = torch.maximum(known.sum() + squares.cpu()[chosen].mean() - signals[0], parts.sum())
        return torch.nn.functional.pad((parts / variance).nan_to_num(0), (1, 0)), variance

    every = torch.arange(_BLOCKS, device="cpu")
    shares, variance = shares_of(every)
    jackknife = torch.stack([shares_of(every != block)[0] for block in every])
    signal, noise = _signal_and_noise(grams)
    trusted = (signal.clamp(min=0) / (signal.clamp(min=0) + noise)).nan_to_num(0).tolist()
    return SampledKernels(
        [kernel + share * blocks.mean(0) for kernel, share, blocks in zip(kernels, trusted, corrections, strict=True)],
        MARGIN * (noise / variance).nan_to_num(0, torch.inf).sqrt(),
        shares,
        MARGIN * float(jackknife.std(0).max()) * (_BLOCKS - 1) / _BLOCKS**0.5,
        float(variance),
    )
