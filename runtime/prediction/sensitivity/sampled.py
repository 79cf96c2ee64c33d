"""The indices of any model, from two quasi-random draws a and b and from mixtures of them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet._base.progress import progress
from cumulantnet._support.gaussian_averages import Numbers, on_host
from cumulantnet.runtime.prediction.sensitivity.conditioning import Conditioning, Indices, shares
from cumulantnet.runtime.prediction.sources import Transported
from cumulantnet.runtime.sampling.forward import Forward
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.points import MARGIN, Points
from cumulantnet.runtime.sampling.precision import sampled_model
from cumulantnet.runtime.statistics.cumulants import Cumulants

_REPLICATES = 8  # longer runs of Sobol's points are more even, and the largest of many errors is steady enough
_FIRST_POINTS, _MOST_GROWTH, _ENTRIES_AT_ONCE = 32, 4, 2**21
_PATIENCE = 256  # times the points that the tolerance needs, to get Shapley effects as good as the other indices

# From a and b (points, width), and more normal numbers, to the terms (indices, points, outputs) of a ratio's two sides.
Terms = Callable[[Numbers, Numbers, Numbers], tuple[Tensor, Tensor]]


class SampledCopies(Indices):
    def __init__(
        self,
        model: nn.Module,
        shape: Sequence[int],
        given: Cumulants,
        conditioning: Conditioning,
        drawn: Transported | None,
        tolerance: float,
        max_samples: int,
        seed: int,
    ) -> None:
        self._conditioning, self._drawn, self._seed = conditioning, drawn, seed
        self._tolerance, self._max_samples = tolerance, max_samples
        self._dimensions = sum(drawn.sizes) if drawn else given.width
        if drawn is None:
            self._forward = sampled_model(model, shape, given, seed, tolerance)[0]
        else:  # the precision is chosen on real draws
            whole = sampled_model(drawn, [self._dimensions], drawn.gaussian(given), seed, tolerance)[0]
            joint = whole.model.get_submodule("joint")
            self._forward = Forward(joint, shape, whole.like, Inputs.of(given, whole.like), seed)
        if self._forward.is_random:
            raise CumulantNetError(
                "the model draws random numbers, whose variance belongs to no input: call model.eval()"
            )

    def sobol(self) -> tuple[Numbers, Numbers, float]:
        conditioning, count = self._conditioning, self._conditioning.count
        alone = np.eye(count, dtype=bool)

        def terms(a: Numbers, b: Numbers, _: Numbers) -> tuple[Tensor, Tensor]:
            """Each index from a, b and the two mixtures that swap one input. Its variance comes from the same four."""
            ends, step = self._rows(np.stack([a, b])), max(_ENTRIES_AT_ONCE // a.size, 1)
            (at_a, at_b), first, total = self._outputs(ends), [], []

            def sides(mixtures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                to_a, to_b = self._outputs(mixtures)
                return at_a - to_b, to_a - at_b, (at_a - at_b) ** 2 + (to_a - to_b) ** 2

            for sets in np.split(alone, range(step, count, step)):
                if conditioning.is_independent:
                    is_swapped = torch.from_numpy(sets[:, None, conditioning.owners]).to(ends.device)
                    one, other, variance = sides(ends[:, None].where(is_swapped, ends.flip(0)[:, None]))
                else:
                    one, other, variance = sides(self._swapped(a, b, conditioning.shared(a - b, sets)))
                first.append(torch.stack([2 * one * other, variance]))
                if not conditioning.is_independent:  # now swap what all the others leave open
                    one, other, variance = sides(self._swapped(b, a, conditioning.shared(b - a, ~sets)))
                total.append(torch.stack([one**2 + other**2, variance]))
            above, below = torch.cat([*first, *total], 1)
            return above, below

        passes = 2 + count * (2 if conditioning.is_independent else 4)
        found, error, points = self._estimate(terms, passes, 0, self._tolerance)
        self.method = f"{points * passes:,} quasi-random samples"
        return found[:count], found[count:], error

    def shapley(self, error: float) -> tuple[Numbers, float]:
        conditioning, count = self._conditioning, self._conditioning.count
        self._forward = self._forward.as_it_was(self._seed)

        def terms(a: Numbers, b: Numbers, keys: Numbers) -> tuple[Tensor, Tensor]:
            """Each point goes from b to a, one group at a time in an order of its own."""
            ranks = keys.argsort(1).argsort(1)
            sets = (ranks < np.arange(count + 1)[:, None, None]).reshape(-1, count)
            steps = np.tile(a - b, (count + 1, 1))
            if conditioning.is_independent:
                steps *= sets[:, conditioning.owners]
            else:
                order = (codes := sets @ (1 << np.arange(count))).argsort()
                for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
                    steps[rows] = conditioning.shared(steps[rows], sets[rows[:1]])[0]
            outputs = self._outputs(self._rows(b + steps.reshape(count + 1, *a.shape)))
            left = (outputs - outputs[-1]).square() / 2
            gains = (-left.diff(dim=0)).take_along_dim(torch.from_numpy(ranks.T)[..., None], 0)
            return gains, left[:1].expand_as(gains)

        return self._estimate(terms, count + 1, count, error)[:2]

    def _swapped(self, a: Numbers, b: Numbers, part: Numbers) -> Tensor:
        return self._rows(np.stack([b + part, a - part]))

    def _rows(self, u: Numbers) -> Tensor:
        rows, like = self._conditioning.deviations(u) + self._conditioning.mean, self._forward.like
        return torch.from_numpy(rows).to(like.device, torch.promote_types(like.dtype, torch.float32))

    def _outputs(self, rows: Tensor) -> Tensor:
        return self._forward.of_rows(rows.flatten(0, -2)).cpu().double().view(*rows.shape[:-1], -1)

    def _draws(self, normals: Tensor) -> Iterator[Numbers]:
        a, b, keys = normals.double().tensor_split([self._dimensions, 2 * self._dimensions], 1)
        return map(on_host, [*(map(self._drawn.rows, (a, b)) if self._drawn else (a, b)), keys])

    def _estimate(self, terms: Terms, passes: int, keys: int, aim: float) -> tuple[Numbers, float, int]:
        """The ratios, their largest error, and the points that this took."""
        source, only = (
            Points(1, 2 * self._dimensions + keys, self._seed, _REPLICATES),
            torch.zeros(1, dtype=torch.long, device="cpu"),
        )
        most, wanted, sums = self._max_samples // passes // _REPLICATES, _FIRST_POINTS, 0 * only.double()
        if most < _FIRST_POINTS:
            raise CumulantNetError(f"max_samples must be at least {_FIRST_POINTS * _REPLICATES * passes:,} here")
        with torch.random.fork_rng([]), progress("Sampling the indices"):
            torch.default_generator.manual_seed(self._seed)  # for distributions that have no inverse
            while True:
                for normals in source.up_to(wanted, only, passes * max(self._forward.outputs, self._dimensions) // 4):
                    found = torch.stack(terms(*self._draws(normals.flatten(0, 2))))
                    sums = sums + found.unflatten(2, normals.shape[1:3]).sum(3)
                if not sums.isfinite().all():
                    raise self._forward.not_finite()
                estimate, error = _with_error(*on_host(sums), points=wanted * _REPLICATES)
                if error <= self._tolerance:
                    most = min(most, _PATIENCE * wanted)
                if error <= aim or 2 * wanted > most:
                    break
                wanted *= _MOST_GROWTH if error > 3 * aim and _MOST_GROWTH * wanted <= most else 2
        if error > self._tolerance:
            raise AccuracyError(
                f"the tolerance {self._tolerance:g} is missed: the error is {error:.2g}. Allow a larger tolerance, "
                f"or more than max_samples={self._max_samples:,}"
            )
        return estimate, error, wanted * _REPLICATES


def _with_error(above: Numbers, below: Numbers, *, points: int) -> tuple[Numbers, float]:
    """The ratio, from each replicate's sums (indices, replicates, outputs)."""
    variance = below.mean(1)
    estimate = shares(above.mean(1), variance)
    scatter = shares((above - estimate[:, None] * below).std(1, ddof=1), variance) / _REPLICATES**0.5
    # Where one replicate holds the variance, it rests on a few outliers, whose shares say nothing of the others'.
    doubt = shares(below.std(1, ddof=1), variance) ** 2 / _REPLICATES
    return estimate.clip(0, 1), max(MARGIN * float(np.maximum(scatter, doubt).max()), 1 / points)
