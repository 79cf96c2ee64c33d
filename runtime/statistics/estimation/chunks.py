"""Samples from arrays, tensors, mapped files and streams, as checked float64 chunks of a fixed size."""

import itertools
import math
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.statistics.labels import label_array

_CHUNK_ENTRIES = 2**21
_CHUNK_ROWS = (256, 8192)


class Chunk(NamedTuple):
    samples: NDArray[np.float64]
    labels: NDArray[Any] | None

    def classes(self) -> Iterator[tuple[Any, NDArray[np.float64]]]:
        """Each label with its samples. Samples without labels are the one class None."""
        if self.labels is None:
            yield None, self.samples
            return
        classes, index = np.unique(self.labels, return_inverse=True)
        for number, label in enumerate(classes.tolist()):
            yield label, self.samples[index == number]


def chunk_rows(width: int) -> int:
    return min(max(_CHUNK_ROWS[0], _CHUNK_ENTRIES // width), _CHUNK_ROWS[1])


class ChunkSource:
    """The chunks of an array with its labels, or of a stream of batches or (batch, labels) pairs.

    Axes after the first are flattened, so images will do. `width` and `classes` are known before the first
    pass, though for a stream `classes` counts only those of its first batch.
    """

    targets = 0  # how many of the last columns are the targets of a regression

    def __init__(self, samples: Any, labels: Any = None) -> None:
        if isinstance(samples, Dataset) and not isinstance(samples, IterableDataset):
            samples = DataLoader(samples, batch_size=_CHUNK_ROWS[0], generator=torch.Generator())
        if _is_stream(samples):
            if labels is not None:
                raise CumulantNetError("a stream carries its own labels: let it yield (samples, labels) pairs")
            self._batches = samples
        else:
            self._batches = [_paired(samples, labels)]
        self.repeatable = not isinstance(self._batches, Iterator)
        batches = iter(self._batches)
        first = next(batches, None)
        if first is None:
            raise CumulantNetError("there are no samples: the stream is empty")
        self._started: Iterator[Any] | None = itertools.chain([first], batches)
        rows, labels = _split(first)
        self.width = math.prod(rows.shape[1:])
        if not self.width:
            raise CumulantNetError(f"the samples have no inputs: their shape is {tuple(rows.shape)}")
        self._labelled = labels is not None
        self.classes = 1 if labels is None else _class_count(labels)

    def __iter__(self) -> Iterator[Chunk]:
        return rechunked(self._pieces(), chunk_rows(self.width))

    def _pieces(self) -> Iterator[Chunk]:
        batches, self._started = self._started or self._batches, None
        row, step = 0, chunk_rows(self.width)
        for batch in batches:
            samples, labels = _split(batch)
            if (width := math.prod(samples.shape[1:])) != self.width:
                raise CumulantNetError(f"row {row} has {width} inputs, but the rows before it have {self.width}")
            if (labels is not None) != self._labelled:
                raise CumulantNetError(f"only some batches have labels: that changes at row {row}")
            for start in range(0, samples.shape[0], step):
                piece = _finite_rows(samples[start : start + step], self.width, row)
                names = None if labels is None else label_array(labels[start : start + step], row).copy()
                _release_pages(samples)
                yield Chunk(piece, names)
                row += len(piece)


def rechunked(pieces: Iterable[Chunk], rows: int) -> Iterator[Chunk]:
    """Chunks of exactly `rows` rows, but for the last, so that no result depends on a stream's batch size."""
    held: list[Chunk] = []
    count = 0
    for samples, labels in pieces:
        start = 0
        while start < len(samples):
            part = slice(start, start + rows - count)
            held.append(Chunk(samples[part], None if labels is None else labels[part]))
            start, count = part.stop, count + len(held[-1].samples)
            if count == rows:
                chunk, held, count = _joined(held), [], 0
                yield chunk
    if held:
        yield _joined(held)


def _joined(pieces: list[Chunk]) -> Chunk:
    if len(pieces) == 1:
        return pieces[0]
    labels = [piece.labels for piece in pieces if piece.labels is not None]
    if len({names.dtype.kind == "U" for names in labels}) > 1:
        raise CumulantNetError("labels mix text with other values, so they cannot be sorted")
    return Chunk(np.concatenate([piece.samples for piece in pieces]), np.concatenate(labels) if labels else None)


def _is_stream(samples: Any) -> bool:
    if isinstance(samples, str | bytes | os.PathLike):
        raise CumulantNetError("samples must be numbers, not a path or text: `cumulantnet estimate` reads files")
    if isinstance(samples, list | tuple):  # rows of numbers, unless the entries are (batch, labels) pairs
        first = samples[0] if samples else None
        return isinstance(first, list | tuple) and len(first) == 2 and getattr(first[0], "ndim", 0) >= 2
    return isinstance(samples, Iterable) and not (hasattr(samples, "shape") or isinstance(samples, range))


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple) and len(batch) in (1, 2) and getattr(batch[0], "ndim", 0) >= 1:
        return _paired(batch[0], batch[1] if len(batch) == 2 else None)
    if isinstance(batch, Mapping) or getattr(batch, "ndim", 0) < 1:
        raise CumulantNetError(
            "each batch of a stream must be an array or tensor of samples, or a pair of that and its labels, "
            f"not this {type(batch).__name__}"
        )
    return _paired(batch, None)


def _paired(samples: Any, labels: Any) -> tuple[Any, Any]:
    """Both in a form that slices by row. What may live on disk or on a device stays there."""
    given = samples
    if hasattr(samples, "tocsr"):
        samples = samples.tocsr()
    elif hasattr(samples, "to_numpy") or not hasattr(samples, "shape"):
        try:
            samples = np.asarray(samples)
        except (TypeError, ValueError, RuntimeError) as error:
            raise CumulantNetError(f"samples must be rows of numbers, all of one length: {error}") from None
    if not samples.shape:
        raise CumulantNetError(f"samples must have the shape (count, inputs), but are one value: {given!r:.60}")
    if labels is not None:
        if not (isinstance(labels, np.ndarray | Tensor) and labels.ndim == 1):
            labels = label_array(labels)
        if len(labels) != samples.shape[0]:
            raise CumulantNetError(f"there are {len(labels)} labels for {samples.shape[0]} samples")
    return samples, labels


def _class_count(labels: Any) -> int:
    classes: set[Any] = set()
    for start in range(0, len(labels), _CHUNK_ROWS[1]):
        classes.update(np.unique(label_array(labels[start : start + _CHUNK_ROWS[1]], start)).tolist())
    return len(classes)


def _finite_rows(rows: Any, width: int, first_row: int) -> NDArray[np.float64]:
    """Always a copy, since a stream may refill its buffer."""
    if isinstance(rows, Tensor):
        rows = rows.detach().cpu().to_dense()
        rows = (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy()
    elif hasattr(rows, "toarray"):
        rows = rows.toarray()
    elif isinstance(rows, np.ma.MaskedArray):
        rows = np.where(rows.mask, np.nan, rows.data)
    rows = np.asarray(rows)
    try:
        if rows.dtype.kind not in "biufO":
            raise TypeError(f"their type is {rows.dtype}")
        array = np.array(rows, dtype=np.float64, order="C").reshape(-1, width)
    except (TypeError, ValueError) as error:
        raise CumulantNetError(f"samples must be real numbers: {error}") from None
    if not np.isfinite(array).all():
        row, column = np.argwhere(~np.isfinite(array))[0]
        value = "NaN" if np.isnan(array[row, column]) else "an infinite value"
        raise CumulantNetError(f"the samples have {value} in row {first_row + row}, column {column} (counted from 0)")
    return array


def _release_pages(samples: Any) -> None:
    """Pages that were read from a mapped file count as this process's memory until they are given back."""
    if isinstance(samples, np.memmap) and samples.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
        owner: Any = samples
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)
