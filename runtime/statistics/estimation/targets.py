"""The numeric targets of a regression, as further columns of the samples."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.statistics.estimation.chunks import Chunk, ChunkSource


def source_of(samples: Any, labels: Any, targets: Any) -> ChunkSource:
    if isinstance(samples, ChunkSource):
        return samples
    if targets is None or targets is False:
        return ChunkSource(samples, labels)
    if labels is not None:
        raise CumulantNetError("give labels to tell classes apart or targets for regression, not both")
    if targets is not True:
        return _Joined([(samples, targets)], repeatable=not isinstance(samples, Iterator))
    if isinstance(samples, Dataset) and not isinstance(samples, IterableDataset):
        samples = DataLoader(samples, batch_size=256, generator=torch.Generator())
    return _Joined(samples, repeatable=not isinstance(samples, Iterator))


class _Joined(ChunkSource):
    def __init__(self, pairs: Iterable[Any], repeatable: bool) -> None:
        self.classes, self.repeatable, self._pairs = 1, repeatable, pairs
        pieces = self._joined()
        first = next(pieces, None)
        if first is None:
            raise CumulantNetError("there are no samples")
        self._started = itertools.chain([first], pieces)

    def _pieces(self) -> Iterator[Chunk]:
        pieces, self._started = self._started or self._joined(), None
        return pieces

    def _joined(self) -> Iterator[Chunk]:
        for pair in self._pairs:
            if not (isinstance(pair, list | tuple) and len(pair) == 2):
                raise CumulantNetError("targets=True needs a stream of (samples, targets) batches")
            inputs, targets = ChunkSource(pair[0]), finite_tensor(pair[1], "targets").detach().cpu().double().numpy()
            if targets.ndim not in (1, 2) or not targets.size:
                raise CumulantNetError(f"targets must have the shape (count,) or (count, outputs), not {targets.shape}")
            targets = targets.reshape(len(targets), -1)
            widths = inputs.width + targets.shape[1], targets.shape[1]
            if self.targets and widths != (self.width, self.targets):
                raise CumulantNetError("the batches differ in their numbers of inputs or targets")
            self.width, self.targets = widths
            rows = 0
            for piece in inputs._pieces():
                if piece.labels is not None:
                    raise CumulantNetError("the stream's batches are pairs: pass targets=True to use their targets")
                own, rows = targets[rows : rows + len(piece.samples)], rows + len(piece.samples)
                if rows <= len(targets):
                    yield Chunk(np.hstack([piece.samples, own]), None)
            if rows != len(targets):
                raise CumulantNetError(f"there are {len(targets)} targets for {rows} samples")
