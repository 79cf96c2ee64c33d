"""Chances and quantiles. No list of cumulants fixes them, so they always come from samples of the real model."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet._base.progress import progress, tracked
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.parts import cat_rows
from cumulantnet.runtime.sampling.forward import Forward
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.points import ENTRIES_AT_ONCE, REPLICATES, Points

_MOST_KEPT = 2**25  # entries; more are drawn anew for each question
_FEWEST_BEYOND, _WANTED_BEYOND = 10, 20  # samples past a quantile
_WANTED_HITS, _MOST_GROWTH = 50, 16


class SampledOutputs:
    """About `samples` outputs a group, completed when first needed. Errors are those of independent samples.

    Above `cut`, a single output names the second of two classes.
    """

    def __init__(self, forward: Forward, inputs: Inputs, samples: int, max_samples: int, cut: float, seed: int) -> None:
        self._forward, self._inputs, self._max_samples, self._seed = forward, inputs, max_samples, seed
        self.samples, self._cut = min(samples, max_samples) // REPLICATES * REPLICATES, cut
        self._kept: list[Tensor] = []
        self._wins: Tensor | None = None
        self._drawn: defaultdict[int, list[Tensor]] = defaultdict(list)  # by the search for the mean

    def keep(self, groups: Tensor, outputs: Tensor, before: int) -> None:
        """Take outputs (groups, replicates, points, outputs) that follow `before` points, and spare drawing as many."""
        room, forward = self.samples // REPLICATES - before, self._forward
        if room > 0 and not forward.is_random and len(self._inputs) * self.samples * forward.outputs <= _MOST_KEPT:
            for group, own in zip(groups.tolist(), outputs[:, :, :room].transpose(1, 2).flatten(1, 2), strict=True):
                self._drawn[group].append(own)

    def _batches(self) -> Iterator[Tensor]:
        """(groups, samples, outputs)."""
        if self._kept:
            yield from self._kept
            return
        entries, kept = self.samples * self._forward.outputs, []
        require_memory(24 * entries, f"sorting {self.samples:,} samples of the output", "Use a larger tolerance.")
        step = max(1, min(_MOST_KEPT // 8 // entries, ENTRIES_AT_ONCE // REPLICATES // self._inputs.dimensions))
        wins = self._inputs.mean.new_empty(len(self._inputs), max(self._forward.outputs, 2))
        with progress("Sampling the outputs", len(self._inputs)) as task:
            for start in range(0, len(self._inputs), step):
                outputs = self._draw(range(len(self._inputs))[start : start + step])
                kept += [outputs] if len(self._inputs) * entries <= _MOST_KEPT else []
                wins[start : start + step] = self._winners(outputs).mean(1)
                yield outputs
                task.advance(len(outputs))
        self._kept, self._wins = kept, wins
        self._drawn.clear()

    def _draw(self, groups: range) -> Tensor:
        parts = [self._drawn[group] for group in groups]
        held = min(sum(map(len, own)) for own in parts)
        blocks = [torch.stack([torch.cat(own)[:held] for own in parts])] if held else []
        if held < self.samples:
            inputs = self._inputs[groups.start : groups.stop]
            blocks += self._blocks(inputs, self.samples - held, self._seed + groups.start)
        return torch.cat(blocks, 1)

    @torch.no_grad()
    def _blocks(self, inputs: Inputs, samples: int, seed: int) -> Iterator[Tensor]:
        forward, points = self._forward.as_it_was(seed), Points(len(inputs), inputs.dimensions, seed)
        for normals in points.up_to(samples // REPLICATES, torch.arange(len(inputs), device="cpu"), forward.outputs):
            outputs = forward(inputs.rows(normals.flatten(1, 2)).unflatten(1, normals.shape[1:3])).flatten(1, 2)
            if outputs.isnan().any():
                raise forward.not_finite()
            yield outputs

    def all(self) -> Tensor:
        entries = len(self._inputs) * self.samples * self._forward.outputs
        require_memory(16 * entries, "holding all samples of the output", "Pass fewer inputs, or a larger tolerance.")
        return torch.cat(list(self._batches()))

    def probability(self, event: Callable[[Tensor], Any]) -> Tensor:
        """(2, groups): the chance, and its standard error."""
        found, most = [], self._max_samples // REPLICATES * REPLICATES
        is_certain = self._inputs.is_point & (not self._forward.is_random)
        for group, outputs in enumerate(outputs for batch in self._batches() for outputs in batch):
            count, hits = self.samples, _hits(event, outputs)
            while min(hits, count - hits) < _WANTED_HITS and count < most and not is_certain[group]:
                growth = min(2 * _WANTED_HITS // max(min(hits, count - hits), 1), _MOST_GROWTH)
                count = min(count * growth, most)
                blocks = self._blocks(self._inputs[group : group + 1], count, self._seed + group + count)
                hits = sum(_hits(event, block[0]) for block in tracked(blocks, "Sampling a rare event"))
            if hits < _FEWEST_BEYOND and not is_certain[group]:
                raise _too_rare(hits, count, f" for input {group} (counted from 0)" * (len(self._inputs) > 1))
            error = math.sqrt(hits * (count - hits) / count + 2) / count
            found.append((hits / count, 0.0 if is_certain[group] else error))
        return torch.tensor(found, dtype=torch.float64, device="cpu").T.contiguous()

    @property
    def wins(self) -> Tensor:
        """The chance of each class. Any pass over the samples finds it."""
        if self._wins is None:
            deque(self._batches(), maxlen=0)
        assert self._wins is not None
        return self._wins.clone()

    def _winners(self, outputs: Tensor) -> Tensor:
        if outputs.shape[2] == 1:
            return torch.cat([outputs <= self._cut, outputs > self._cut], 2).to(outputs)
        is_largest = (outputs == outputs.amax(2, keepdim=True)).to(outputs)
        return is_largest / is_largest.sum(2, keepdim=True)  # ties are shared

    def error_of(self, chances: Tensor) -> Tensor:
        """Not zero for what no sample met."""
        return ((chances * (1 - chances) + 2 / self.samples) / self.samples).sqrt()

    def require_reach(self, levels: list[float]) -> None:
        if beyond := [level for level in levels if not self._reaches(level)]:
            raise AccuracyError(
                f"the quantile at {beyond[0]:.12g} lies beyond the reach of max_samples={self._max_samples:,}: "
                f"it needs {_FEWEST_BEYOND} samples on either side"
            )

    def quantiles(self, levels: list[float]) -> tuple[Tensor, Tensor]:
        """Values and errors (levels, groups, outputs). Far levels get more samples, and infinite errors past reach."""
        rarest = min((min(level, 1 - level) for level in levels if self._reaches(level)), default=0.5)
        count = min(math.ceil(_WANTED_BEYOND / rarest), self._max_samples)
        larger = SampledOutputs(self._forward, self._inputs, count, count, self._cut, self._seed)
        values, errors = max(self, larger, key=lambda each: each.samples)._order_statistics(levels)
        errors[[not self._reaches(level) for level in levels]] = torch.inf
        return values, errors

    def _reaches(self, level: float) -> bool:
        return min(level, 1 - level) * self._max_samples >= 0.999 * _FEWEST_BEYOND  # 1 - level is rounded

    def _order_statistics(self, levels: list[float]) -> tuple[Tensor, Tensor]:
        """An error is a quarter of a 95% interval."""
        places, last = [], self.samples - 1
        for level in levels:
            reach = 2 * math.sqrt(level * (1 - level) * self.samples)
            places += [min(max(round(level * last + side * reach), 0), last) for side in (-1, 0, 1)]
        found = cat_rows((_sorted(outputs)[..., places] for outputs in self._batches()), len(self._inputs))
        low, values, high = found.unflatten(2, (len(levels), 3)).permute(3, 2, 0, 1)
        return values, (high - low) / 4


def _hits(event: Callable[[Tensor], Any], outputs: Tensor) -> int:
    if not callable(event):
        raise CumulantNetError(
            f"an event is a function of the outputs, such as lambda y: y[:, 0] > 1, not {event!r:.60}"
        )
    truths = event(outputs.clone())
    truths = torch.as_tensor(truths) if isinstance(truths, np.ndarray) else truths
    if (
        not isinstance(truths, Tensor)
        or truths.dtype != torch.bool
        or truths.shape not in ((len(outputs),), (len(outputs), 1))
    ):
        found = f"{truths.dtype} of shape {tuple(truths.shape)}" if isinstance(truths, Tensor) else f"{truths!r:.60}"
        raise CumulantNetError(f"an event must give True or False for each row of {tuple(outputs.shape)}, not {found}")
    return int(truths.sum())


def _too_rare(hits: int, count: int, where: str) -> AccuracyError:
    from scipy.special import betaincinv

    return AccuracyError(
        f"the event is too rare to measure{where}: {hits} of {count:,} samples meet it, so its chance is below "
        f"{betaincinv(hits + 1, count - hits, 0.95):.2g} with 95% confidence. Allow more max_samples"
    )


def _sorted(outputs: Tensor) -> Tensor:
    """(groups, outputs, samples). NumPy sorts several times faster than torch."""
    ordered = outputs.mT.cpu().numpy().copy()
    ordered.sort()
    return torch.from_numpy(ordered).to(outputs.device)
