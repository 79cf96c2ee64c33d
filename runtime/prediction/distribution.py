"""Chances and quantiles. No list of cumulants fixes them, so they always come from samples of the real model."""

import math
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from cumulantnet._base.progress import progress
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.parts import cat_rows
from cumulantnet.runtime.sampling.forward import Forward
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.points import ENTRIES_AT_ONCE, REPLICATES, Points

_MOST_KEPT = 2**25  # entries; more are drawn anew for each question
_FEWEST_BEYOND = 4  # samples past a quantile, for its error to be known


class SampledOutputs:
    """About `samples` outputs a group, drawn when they are first needed. Errors are those of independent samples."""

    def __init__(self, forward: Forward, inputs: Inputs, samples: int, seed: int) -> None:
        self._forward, self._inputs, self._seed = forward, inputs, seed
        self.samples = samples // REPLICATES * REPLICATES
        self._kept: list[Tensor] = []
        self._wins: Tensor | None = None

    def _batches(self) -> Iterator[Tensor]:
        """(groups, samples, outputs)."""
        if self._kept:
            yield from self._kept
            return
        entries, kept = self.samples * self._forward.outputs, []
        require_memory(24 * entries, f"sorting {self.samples:,} samples of the output", "Use a larger tolerance.")
        step = max(1, min(_MOST_KEPT // 8 // entries, ENTRIES_AT_ONCE // REPLICATES // self._inputs.dimensions))
        wins = self._inputs.mean.new_empty(len(self._inputs), self._forward.outputs)
        with progress("Sampling the outputs", len(self._inputs)) as task:
            for start in range(0, len(self._inputs), step):
                outputs = self._draw(self._inputs[start : start + step], self._seed + start)
                kept += [outputs] if len(self._inputs) * entries <= _MOST_KEPT else []
                is_largest = (outputs == outputs.amax(2, keepdim=True)).to(outputs)
                wins[start : start + step] = (is_largest / is_largest.sum(2, keepdim=True)).mean(1)  # ties are shared
                yield outputs
                task.advance(len(outputs))
        self._kept, self._wins = kept, wins

    @torch.no_grad()
    def _draw(self, inputs: Inputs, seed: int) -> Tensor:
        forward, points = self._forward.as_it_was(seed), Points(len(inputs), inputs.dimensions, seed)
        blocks = points.up_to(self.samples // REPLICATES, torch.arange(len(inputs), device="cpu"), forward.outputs)
        rows = (inputs.rows(normals.flatten(1, 2)).unflatten(1, normals.shape[1:3]) for normals in blocks)
        outputs = torch.cat([forward(part).flatten(1, 2) for part in rows], 1)
        if outputs.isnan().any():
            raise forward.not_finite()
        return outputs

    @property
    def wins(self) -> Tensor:
        """The chance of each output to be the largest. Any pass over the samples finds it."""
        if self._wins is None:
            deque(self._batches(), maxlen=0)
        assert self._wins is not None
        return self._wins.clone()

    def above(self, threshold: float) -> Tensor:
        return cat_rows(((outputs > threshold).to(outputs).mean(1) for outputs in self._batches()), len(self._inputs))

    def error_of(self, chances: Tensor) -> Tensor:
        """Not zero for what no sample met."""
        return ((chances * (1 - chances) + 2 / self.samples) / self.samples).sqrt()

    def quantiles(self, levels: list[float]) -> tuple[Tensor, Tensor]:
        """Values and errors (levels, groups, outputs). An error is a quarter of a 95% interval of order statistics."""
        places, last = [], self.samples - 1
        for level in levels:
            reach = 2 * math.sqrt(level * (1 - level) * self.samples)
            places += [min(max(round(level * last + side * reach), 0), last) for side in (-1, 0, 1)]
        found = cat_rows((_sorted(outputs)[..., places] for outputs in self._batches()), len(self._inputs))
        low, values, high = found.unflatten(2, (len(levels), 3)).permute(3, 2, 0, 1)
        errors = (high - low) / 4
        errors[[min(level, 1 - level) * self.samples < _FEWEST_BEYOND for level in levels]] = torch.inf
        return values, errors


def _sorted(outputs: Tensor) -> Tensor:
    """(groups, outputs, samples). NumPy sorts several times faster than torch."""
    ordered = outputs.mT.cpu().numpy().copy()
    ordered.sort()
    return torch.from_numpy(ordered).to(outputs.device)
