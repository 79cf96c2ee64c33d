"""Samples from arrays, tensors, mapped files and streams, as checked float64 chunks of a fixed size."""

from __future__ import annotations

import datetime
import hashlib
import itertools
import math
import mmap
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import finite_tensor
from cumulantnet.runtime.base.names import Names, column_names, matched
from cumulantnet.runtime.statistics.estimation.units import MOST_TABLE_COLUMNS
from cumulantnet.runtime.statistics.labels import label_array

_CHUNK_ENTRIES = 2**21
_CHUNK_ROWS = (256, 8192)
_ROWS_A_CLASS = (16, 128)  # in a chunk, to pay for that class's calls; the fewer where they would fill the memory
_EARLIER_AND_LATER = ("the first batch", "a later batch")


class Chunk(NamedTuple):
    samples: NDArray[np.float64]
    labels: NDArray[Any] | None

    def classes(self) -> Iterator[tuple[Any, NDArray[np.float64]]]:
        """Each label with its samples. Samples without labels are the one class None."""
        if self.labels is None:
            yield None, self.samples
            return
        order = np.argsort(self.labels, kind="stable")
        classes, starts = np.unique(self.labels[order], return_index=True)
        for label, rows in zip(classes.tolist(), np.split(order, starts[1:]), strict=True):
            yield label, self.samples[rows]


def chunk_rows(width: int) -> int:
    return min(max(_CHUNK_ROWS[0], _CHUNK_ENTRIES // width), _CHUNK_ROWS[1])


def gathered_rows(width: int, classes: int) -> int:
    return min(max(_ROWS_A_CLASS[0] * classes, 2 * _CHUNK_ENTRIES // width), _ROWS_A_CLASS[1] * classes)


class ChunkSource:
    """The chunks of an array with its labels, or of a stream of batches or (batch, labels) pairs.

    Axes after the first are flattened, so images will do. With `has_targets`, numbers take the place of the labels,
    and become the last `targets` columns. Batches with named columns are put in the order of the first. `width` and
    `class_rows` are known before the first pass, though for a stream `class_rows` counts only its first batch.
    """

    def __init__(self, samples: Any, labels: Any = None, *, has_targets: bool = False) -> None:
        if isinstance(samples, Dataset) and not isinstance(samples, IterableDataset):
            samples = DataLoader(samples, batch_size=_CHUNK_ROWS[0], generator=torch.Generator())
        self.is_stream, self._has_targets = _is_stream(samples), has_targets
        if self.is_stream and labels is not None and not has_targets:
            raise CumulantNetError("a stream carries its own labels: let it yield (samples, labels) pairs")
        self._batches = samples if self.is_stream else [(samples, labels)]
        self._given_targets = _target_rows(labels) if self.is_stream and labels is not None else None
        self.repeatable = not isinstance(self._batches, Iterator)
        batches = self._parsed()
        first = next(batches, None)
        if first is None:
            raise CumulantNetError("there are no samples: the stream is empty")
        self._started: Iterator[_Batch] | None = itertools.chain([first], batches)
        self._first = None if self.is_stream else first
        self.input_names = first.input_names
        self.target_names = first.target_names or (column_names(labels) if has_targets else None)
        self.inputs = math.prod(first.samples.shape[1:])
        self.sample_shape = _axes(first.samples)
        self.targets = first.labels.shape[1] if has_targets else 0
        self.width = self.inputs + self.targets
        if not self.inputs:
            raise CumulantNetError(f"the samples have no inputs: their shape is {tuple(first.samples.shape)}")
        self._labelled = first.labels is not None
        self.class_rows = _class_rows(first.labels) if self._labelled and not has_targets else {None: 0}

    def __iter__(self) -> Iterator[Chunk]:
        return rechunked(self._pieces(), chunk_rows(self.width))

    def _parsed(self) -> Iterator[_Batch]:
        row, given = 0, self._given_targets
        for batch in self._batches:
            samples, labels = _split(batch) if self.is_stream else batch
            rows, target_names = _sample_rows(samples), column_names(labels) if self._has_targets else None
            if given is not None:
                if labels is not None:
                    raise CumulantNetError("the stream's batches are pairs: pass targets=True to use their targets")
                labels = given[row : row + rows.shape[0]]
            elif self._has_targets and labels is None:
                raise CumulantNetError("targets=True needs a stream of (samples, targets) batches")
            elif self._has_targets:
                labels = _target_rows(labels)
            elif labels is not None and not (isinstance(labels, np.ndarray | Tensor) and labels.ndim == 1):
                labels = label_array(labels)
            row += rows.shape[0]
            if labels is not None and len(labels) != rows.shape[0]:
                kind, counts = "targets" if self._has_targets else "labels", (len(labels), rows.shape[0])
                found, wanted = counts if given is None else (len(given), f"at least {row}")
                raise CumulantNetError(f"there are {found} {kind} for {wanted} samples")
            yield _Batch(rows, labels, column_names(samples), target_names)
        if given is not None and row != len(given):
            raise CumulantNetError(f"there are {len(given)} targets for {row} samples")

    def _pieces(self) -> Iterator[Chunk]:
        batches, self._started = self._started or ([self._first] if self._first else self._parsed()), None
        row, step = 0, chunk_rows(self.width)
        for samples, labels, input_names, target_names in batches:
            columns = matched(self.input_names, input_names, "input", _EARLIER_AND_LATER)
            outputs = matched(self.target_names, target_names, "target", _EARLIER_AND_LATER)
            if (inputs := math.prod(samples.shape[1:])) != self.inputs:
                raise CumulantNetError(f"row {row} has {inputs} inputs, but the rows before it have {self.inputs}")
            if self.sample_shape and _axes(samples) not in (None, self.sample_shape):
                raise CumulantNetError(
                    f"row {row} has the shape {_axes(samples)}, but earlier ones {self.sample_shape}"
                )
            if (labels is not None) != self._labelled:
                raise CumulantNetError(f"only some batches have labels: that changes at row {row}")
            if self.targets and labels.shape[1] != self.targets:
                raise CumulantNetError(f"row {row} has {labels.shape[1]} targets, but those before it {self.targets}")
            for start in range(0, samples.shape[0], step):
                piece = _finite_rows(samples[start : start + step], self.inputs, row, input_names)
                piece = piece.take(columns, 1) if columns else piece
                own = None if labels is None else labels[start : start + step]
                _release_pages(samples)
                if own is not None and self.targets:
                    yield Chunk(np.hstack([piece, own[:, outputs or slice(None)]]), None)
                else:
                    yield Chunk(piece, None if own is None else label_array(own, row).copy())
                row += len(piece)


class _Batch(NamedTuple):
    samples: Any
    labels: Any
    input_names: Names | None
    target_names: Names | None


class ColumnSurvey:
    """What a pass learns beside its sums: a digest of the rows, and the range of each of many columns."""

    def __init__(self, inputs: int = 0) -> None:
        self._hash = xxhash.xxh3_128()
        self.low, self.high = np.full(inputs, np.inf), np.full(inputs, -np.inf)

    def seeing(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            self._hash.update(np.ascontiguousarray(chunk.samples).data)
            self._hash.update(b"" if chunk.labels is None else chunk.labels.tobytes())
            if len(self.low) > MOST_TABLE_COLUMNS:
                inputs = chunk.samples[:, : len(self.low)]
                self.low, self.high = np.minimum(self.low, inputs.min(0)), np.maximum(self.high, inputs.max(0))
            yield chunk

    def digest(self, earlier: str = "") -> str:
        """Of all rows together, so that it confirms no guess of a single one."""
        return hashlib.sha256(earlier.encode() + self._hash.digest()).hexdigest()[:16]


def gathered(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Chunks with few rows of many classes are joined, or the time would grow as the rows times the classes."""
    held: list[Chunk] = []
    classes: set[Any] = set()
    rows = 0
    for chunk in chunks:
        held.append(chunk)
        rows += len(chunk.samples)
        classes.update([None] if chunk.labels is None else np.unique(chunk.labels).tolist())
        if rows >= gathered_rows(chunk.samples.shape[1], len(classes)):
            chunk, held, classes, rows = _joined(held), [], set(), 0
            yield chunk
    if held:
        yield _joined(held)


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
    if isinstance(samples, list | tuple):  # rows of numbers, unless the entries are data frames or pairs
        first = samples[0] if samples else None
        if hasattr(first, "columns"):
            return True
        return isinstance(first, list | tuple) and len(first) == 2 and getattr(first[0], "ndim", 0) >= 2
    return isinstance(samples, Iterable) and not (hasattr(samples, "shape") or isinstance(samples, range))


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple) and len(batch) in (1, 2) and getattr(batch[0], "ndim", 0) >= 1:
        return batch[0], batch[1] if len(batch) == 2 else None
    if isinstance(batch, Mapping) or getattr(batch, "ndim", 0) < 1:
        raise CumulantNetError(
            "each batch of a stream must be an array or tensor of samples, or a pair of that and its labels, "
            f"not this {type(batch).__name__}"
        )
    return batch, None


def _sample_rows(samples: Any) -> Any:
    """The samples, such that they slice by row. What may live on disk or on a device stays there."""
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
    return samples


def _axes(samples: Any) -> tuple[int, ...] | None:
    """Those of one sample that are longer than 1, if there are several."""
    axes = tuple(int(size) for size in samples.shape[1:] if size != 1)
    return axes if len(axes) > 1 else None


def _target_rows(targets: Any) -> NDArray[np.float64]:
    rows = finite_tensor(targets, "targets").detach().cpu().double().numpy()
    if rows.ndim not in (1, 2) or not rows.size:
        raise CumulantNetError(f"targets must have the shape (count,) or (count, outputs), not {rows.shape}")
    return rows.reshape(len(rows), -1)


def _class_rows(labels: Any) -> dict[Any, int]:
    rows: Counter[Any] = Counter()
    for start in range(0, len(labels), _CHUNK_ENTRIES):
        classes, counts = np.unique(label_array(labels[start : start + _CHUNK_ENTRIES], start), return_counts=True)
        rows.update(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
    return rows


def _finite_rows(rows: Any, width: int, first_row: int, names: Names | None) -> NDArray[np.float64]:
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
        raise CumulantNetError(f"samples must be real numbers: {_bad_cell(rows, first_row, names) or error}") from None
    if not np.isfinite(array).all():
        row, column = np.argwhere(~np.isfinite(array))[0]
        value = "NaN" if np.isnan(array[row, column]) else "an infinite value"
        place = f"row {first_row + row}, column {repr(names[column]) if names else column} (counted from 0)"
        raise CumulantNetError(f"the samples have {value} in {place}; fill it in, or leave the row or the column out")
    return array


def _bad_cell(rows: NDArray[Any], first_row: int, names: Names | None) -> str | None:
    """The first cell of a data frame that is no number, with the remedy."""
    for (row, column), cell in np.ndenumerate(rows) if names else ():
        if not isinstance(cell, numbers.Real | np.bool_):
            is_date = isinstance(cell, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64)
            remedy = "turn it into a number, such as days" if is_date else "fill it in"
            remedy = "code it with pandas.get_dummies" if isinstance(cell, str) else remedy
            assert names
            return f"column {names[column]!r} holds {cell!r:.60} in row {first_row + row}; {remedy}, or leave it out"
    return None


def _release_pages(samples: Any) -> None:
    """Pages that were read from a mapped file count as this process's memory until they are given back."""
    if isinstance(samples, np.memmap) and samples.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
        owner: Any = samples
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)
