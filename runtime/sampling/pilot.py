"""A seeded pilot sample, and whether it confirms a mean, a covariance or a loss.

Samples come in independent replicates, whose scatter is the pilot's noise. They grow until the noise leaves no doubt.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.points import ENTRIES_AT_ONCE, REPLICATES, Points
from cumulantnet.runtime.sampling.tails import SHIFTS, importance_weights, tail_shifts

# In output standard deviations, as a share of the covariance's norm, and as a share of the loss.
MEAN_LIMIT, COV_LIMIT, LOSS_LIMIT = 0.1, 0.3, 0.25
LIKELIHOOD_LIMIT = 0.05  # of |f(x)|^2, which is 0.025 nats a dimension in a trained flow

_POINTS = (64, 256, 1024, 4096)  # of a replicate, in each round
_STANDARD_ERRORS = 2.5
_DOUBT = 1.25  # how far past its limit the noise may reach, for an error that is within it
_SKETCH = 64  # wider covariances are compared between two random subspaces of this size
_MOST_GROUPS = 256
_ROUNDING = 8  # in units of the last place
_OF_A_CONSTANT = 1e-5  # an output that no sample moves has no scale but its size, or 1

Observe = Callable[[Tensor, Tensor], Tensor]
"""Rows (groups, replicates, points, width) and the numbers of the groups -> (groups, replicates, points, outputs)."""


class Claim(NamedTuple):
    """Of some outputs, with one axis of groups."""

    name: str
    mean: Tensor
    cov: Tensor | None


class Deviation(NamedTuple):
    """A distance from the truth over its scale, and the range and the standard error that the pilot's noise leaves."""

    least: Tensor
    likely: Tensor
    most: Tensor
    noise: Tensor

    def confirms(self, limit: float) -> Tensor:
        return (self.likely <= limit) & (self.most <= _DOUBT * limit)


class Verdict(NamedTuple):
    """`objection` is None if all is confirmed. `errors` then holds those of the means, (groups,) for each claim."""

    objection: str | None
    errors: Sequence[Tensor] = ()


class _Moments(NamedTuple):
    means: Tensor  # (groups, replicates, outputs)
    covs: Tensor  # (groups, replicates, sketch, sketch)
    variance: Tensor  # (groups,): the total


class Pilot:
    """`widths` cuts the outputs of `observe` into parts, one for each claim. `dtype` is that of the claims."""

    def __init__(self, observe: Observe, inputs: Inputs, widths: Sequence[int], dtype: torch.dtype) -> None:
        self._observe, self._inputs, self._widths = observe, inputs, list(widths)
        self._rounding = _ROUNDING * torch.finfo(dtype).eps
        generator = torch.Generator().manual_seed(0)
        self._sketches = [
            torch.randn(2, width, _SKETCH, generator=generator, device="cpu").double() if width > _SKETCH else None
            for width in widths
        ]

    @torch.no_grad()
    def judge(self, claims: Sequence[Claim]) -> Verdict:
        errors = torch.zeros(len(claims), len(self._inputs), dtype=torch.float64, device="cpu")
        for groups in self._batches():
            for points in _POINTS:
                confirmed = torch.ones(len(groups), dtype=torch.bool, device="cpu")
                for part, moments in enumerate(self._moments(groups, points)):
                    claim = claims[part]
                    mean, cov = self._deviations(claim, groups, moments, self._sketches[part])
                    errors[part, groups] = torch.maximum(mean.likely, mean.noise)
                    for deviation, limit, words in ((mean, MEAN_LIMIT, _of_mean), (cov, COV_LIMIT, _of_cov)):
                        if deviation is None:
                            continue
                        if (worst := _objection(deviation, limit, is_last=points == _POINTS[-1])) is not None:
                            group = f" in group {int(groups[worst])}" if len(self._inputs) > 1 else ""
                            return Verdict(f"{words(claim.name, _text(deviation, worst, limit))}{group}")
                        confirmed &= deviation.confirms(limit)
                if not len(groups := groups[~confirmed]):
                    break
        return Verdict(None, list(errors))

    @torch.no_grad()
    def judge_loss(self, loss: Tensor, shares: Tensor, rounding: float, limit: float) -> Verdict:
        """Of the mean of a single output, averaged over the groups."""
        shares, claimed = shares.cpu().double(), loss.cpu().double().reshape(1, 1)
        for points in _POINTS:
            each = max(points // len(shares), 2 * SHIFTS)
            means = torch.cat([self._moments(groups, each)[0].means for groups in self._batches()])
            totals = torch.tensordot(shares, means, 1)[None]
            deviation = _deviation(totals, claimed, totals.mean((1, 2)), rounding)
            if _objection(deviation, limit, is_last=points == _POINTS[-1]) is not None:
                noise = float(totals.std()) / REPLICATES**0.5
                return Verdict(
                    f"the loss is {float(claimed):.3g}, and {float(totals.mean()):.3g} ± {noise:.1g} on samples"
                )
            if deviation.confirms(limit):
                break
        return Verdict(None)

    def _batches(self) -> Sequence[Tensor]:
        entries = REPLICATES * SHIFTS * max(self._inputs.dimensions, sum(self._widths))
        size = min(max(ENTRIES_AT_ONCE // entries, 1), _MOST_GROUPS)
        return torch.split(torch.arange(len(self._inputs), device="cpu"), size)

    def _samples(self, groups: Tensor, points: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks of outputs and their weights. One point in nine is shifted into the tails."""
        inputs, seed, shifted = self._inputs[groups], points, max(points // SHIFTS**2, 1) * SHIFTS

        def outputs_of(normals: Tensor) -> Tensor:
            return self._observe(inputs.rows(normals.flatten(1, 2)).unflatten(1, normals.shape[1:3]), groups)

        like = inputs.mean.new_empty(len(groups), inputs.dimensions)
        shifts = tail_shifts(outputs_of, like, torch.Generator().manual_seed(seed))
        for is_tail, count in enumerate((points, shifted)):
            source = Points(len(groups), inputs.dimensions, seed + is_tail)
            for normals in source.up_to(count, torch.arange(len(groups), device="cpu"), sum(self._widths)):
                normals = normals.to(like)
                if is_tail:
                    normals += shifts[:, None, torch.arange(source.count - normals.shape[2], source.count) % SHIFTS]
                outputs = outputs_of(normals).cpu().double()
                weights = importance_weights(normals, shifts, shifted / (points + shifted)).cpu()
                if is_tail:  # far out, a root or a logarithm may leave its domain
                    weights, outputs = weights * outputs.isfinite().all(3), outputs.nan_to_num(0, 0, 0)
                yield outputs, weights

    def _moments(self, groups: Tensor, points: int) -> list[_Moments]:
        centre = None
        sums: list[Tensor] = []
        for outputs, weights in self._samples(groups, points):
            if centre is None:  # sums about a sample do not cancel, and those of a constant are zero
                centre = outputs.flatten(1, 2).median(1).values[:, None]
            block = [weights.sum(2)[..., None]]
            for part, sketch in zip((outputs - centre[:, None]).split(self._widths, 3), self._sketches, strict=True):
                weighted = weights[..., None] * part
                left, right = (weighted, part) if sketch is None else (weighted @ sketch[0], part @ sketch[1])
                block += [weighted.sum(2), left.mT @ right, (weighted * part).sum((2, 3))]
            sums = [old + new for old, new in zip(sums, block, strict=True)] if sums else block
        assert centre is not None
        total, found = sums[0], []
        for part, (origin, sketch) in enumerate(zip(centre.split(self._widths, 2), self._sketches, strict=True)):
            first, second, squares = sums[3 * part + 1 : 3 * part + 4]
            offsets = first / total
            offset = offsets.mean(1, keepdim=True)
            # Each replicate's second moment about the common mean.
            own, common = (
                (each, each) if sketch is None else (each @ sketch[0], each @ sketch[1]) for each in (offsets, offset)
            )
            covs = second / total[..., None] - _outer(own[0], common[1]) - _outer(common[0], own[1] - common[1])
            variance = (squares / total[..., 0]).mean(1) - offset.square().sum((1, 2))
            found.append(_Moments(origin + offsets, covs, variance.clamp(min=0)))
        return found

    def _deviations(
        self, claim: Claim, groups: Tensor, moments: _Moments, sketch: Tensor | None
    ) -> tuple[Deviation, Deviation | None]:
        std, size = moments.variance.sqrt(), moments.means.mean(1).norm(dim=1)
        rounding = (self._rounding * size).where(std > 0, _OF_A_CONSTANT * size.clamp(min=1))
        mean = _deviation(moments.means, claim.mean[groups].cpu().double(), std, rounding)
        if claim.cov is None:
            return mean, None
        cov, covs = claim.cov[groups].cpu().double(), moments.covs.flatten(2)
        rounding = rounding * (rounding + 2 * std).where(std > 0, size.clamp(min=1))
        if sketch is not None:
            cov, rounding = sketch[0].T @ cov @ sketch[1], rounding * _SKETCH
        norm = _deviation(covs, torch.zeros_like(covs[:, 0]), torch.ones_like(std), 0).likely
        return mean, _deviation(covs, cov.flatten(1), norm, rounding)


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left[..., None] * right[..., None, :]


def _deviation(replicates: Tensor, claimed: Tensor, scale: Tensor, rounding: Tensor | float) -> Deviation:
    """Of `claimed` (groups, entries) from what the `replicates` (groups, replicates, entries) estimate."""
    found = replicates.mean(1)
    gap, scatter = claimed - found, (replicates - found[:, None]) / (REPLICATES * (REPLICATES - 1)) ** 0.5
    noise = scatter.square().sum((1, 2))
    # The squared distance without the noise, and its variance: 4 gap' V gap + 2 |V|^2 for noise of covariance V.
    square = gap.square().sum(1) - noise
    variance = 4 * (scatter @ gap[..., None]).square().sum((1, 2)) + 2 * (scatter @ scatter.mT).square().sum((1, 2))
    spread = _STANDARD_ERRORS * variance.sqrt()
    squares = square - spread, square, square.clamp(min=0) + spread, noise
    distances = ((each.clamp(min=0).sqrt() - rounding).clamp(min=0) for each in squares)
    return Deviation(*((each / scale).where(each != 0, 0).nan_to_num(torch.inf, torch.inf) for each in distances))


def _objection(deviation: Deviation, limit: float, is_last: bool) -> int | None:
    """The worst of the groups that the pilot contradicts, or in the last round does not confirm."""
    wrong = ~deviation.confirms(limit) if is_last else deviation.least > limit
    return int(deviation.likely.where(wrong, -1).argmax()) if wrong.any() else None


def _text(deviation: Deviation, group: int, limit: float) -> str:
    likely = float(deviation.likely[group])
    return f"{likely:.3g}" if likely > limit else f"up to {float(deviation.most[group]):.3g}"


def _of_mean(name: str, amount: str) -> str:
    return f"the mean of {name} is off by {amount} standard deviations"


def _of_cov(name: str, amount: str) -> str:
    return f"the covariance of {name} is off by {amount} of its norm"
