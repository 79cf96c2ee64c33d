"""Which arrays, fields or columns of an npy, npz or IDX file are the samples, and which the labels or targets."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import recfunctions
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.io.dataset import (
    LABEL_NAMES,
    Dataset,
    Reading,
    encode_labels,
    is_missing,
    listing,
    loose,
    matches,
)
from cumulantnet.runtime.io.table_layout import Layout, choose_columns, find_column, first_rows
from cumulantnet.runtime.io.table_numbers import is_number
from cumulantnet.runtime.io.table_text import Row

Array = NDArray[Any]
FileReader = Callable[[Path], Array]

_CHECKED_AT_ONCE = 1 << 22


def from_archive(arrays: Mapping[str, Array], reading: Reading) -> Dataset:
    def find(name: str, option: str) -> str:
        found = matches(name, list(arrays))
        if len(found) != 1:
            raise CumulantNetError(f"{option} {name!r} names no single array among {listing(list(arrays))}")
        return list(arrays)[found[0]]

    ignored = {find(name, "--ignore") for name in reading.ignore}
    free = [name for name in arrays if name not in ignored and arrays[name].ndim]
    if reading.targets:
        answers = [find(name, "--target") for name in reading.targets]
    else:
        answers = [_label_array(arrays, free) if reading.label is None else find(reading.label, "--label")]
    others = [name for name in free if name not in answers and arrays[name].dtype.kind not in "US"]
    aligned = [name for name in others if arrays[name].shape[:1] == arrays[answers[0]].shape[:1]] or others
    candidates = [name for name in aligned if arrays[name].ndim > 1] or aligned
    if len(candidates) != 1:
        raise CumulantNetError(
            f"exactly one array must hold the samples, and the candidates are [{listing(candidates)}]; "
            "leave the others out with --ignore"
        )
    unused = [name for name in arrays if name not in (*answers, candidates[0], *ignored)]
    role = "targets" if reading.targets else "labels"
    notes = [f"the samples are the array {candidates[0]!r} and the {role} {listing(answers)}"]
    notes += [f"the arrays {listing(unused)} are not used"] if unused else []
    array = arrays[candidates[0]]
    dataset = Dataset(_samples(array), notes=tuple(notes), sample_shape=array.shape[1:])
    if reading.targets:
        return _with_targets(dataset, [(name, f"the array {name!r}", arrays[name]) for name in answers])
    return _with_labels(dataset, arrays[answers[0]], f"the array {answers[0]!r}", reading)


def _label_array(arrays: Mapping[str, Array], free: Sequence[str]) -> str:
    lengths = {len(arrays[name]) for name in free if arrays[name].ndim > 1}
    candidates = [name for name in free if loose(name) in LABEL_NAMES] or [
        name for name in free if arrays[name].ndim == 1 and len(arrays[name]) in lengths
    ]
    if len(candidates) != 1:
        raise CumulantNetError(f"say with --label which of {listing(list(arrays))} holds the labels")
    return candidates[0]


def from_array(array: Array, reading: Reading, read_file: FileReader, labels_file: Path | None) -> Dataset:
    """`read_file` reads the labels or targets that are in a file of their own. `labels_file` is the default one."""
    if array.dtype.names:
        return _from_records(array.ravel(), reading)
    table = _samples(array, check=False)
    layout = Layout(None, [""] * table.shape[1], [])
    unwanted = {find_column(column, layout, "--ignore") for column in reading.ignore}

    def column_or_file(wanted: str, option: str) -> tuple[str, Array]:
        if is_number(wanted):
            unwanted.add(column := find_column(wanted, layout, option))
            return layout.column(column), table[:, column]
        if not os.path.exists(wanted):
            raise CumulantNetError(
                f"{option} {wanted!r} must be a column's number or a file of {option[2:]}s, "
                "because the array's columns have no names"
            )
        return wanted, read_file(Path(wanted))

    targets = [("", *column_or_file(wanted, "--target")) for wanted in reading.targets]
    labels, notes = None if reading.label is None else column_or_file(reading.label, "--label"), []
    if labels is None and not targets and labels_file:
        labels, notes = (str(labels_file), read_file(labels_file)), [f"the labels are in {labels_file}"]
    kept = [index for index in range(table.shape[1]) if index not in unwanted]
    if not kept:
        raise CumulantNetError("no column is left for the inputs")
    if kept[-1] - kept[0] < len(kept):  # a slice keeps the file mapped
        samples = table[:, kept[0] : kept[-1] + 1]
    else:
        require_memory(table.nbytes, "taking out a column in the middle", "Save it as the first or last one.")
        samples = table[:, kept]
    _check_finite(samples, kept)
    dataset = Dataset(samples, notes=tuple(notes), sample_shape=None if unwanted else array.shape[1:])
    if targets:
        return _with_targets(dataset, targets)
    return _with_labels(dataset, labels[1], labels[0], reading) if labels else dataset


def _from_records(records: Array, reading: Reading) -> Dataset:
    names = list(records.dtype.names or ())
    if any(records.dtype[name].shape for name in names):
        return from_archive({name: records[name] for name in names}, reading)
    rows = (Row(number, [_text(cell) for cell in row.tolist()]) for number, row in enumerate(records, 1))
    layout = Layout(None, names, first_rows(rows))
    columns = choose_columns(layout, reading)
    for index in columns.inputs:
        if records.dtype[index].kind not in "biuf":
            raise CumulantNetError(f"{layout.column(index)} holds no numbers; leave it out with --ignore")
    input_names = [names[index] for index in columns.inputs]
    require_memory(8 * len(records) * len(input_names), "gathering the fields", "Save a plain array.")
    samples = _samples(recfunctions.structured_to_unstructured(records[input_names]), check=False)
    _check_finite(samples, columns.inputs)
    dataset = Dataset(samples, input_names=tuple(input_names), notes=tuple(columns.notes))
    if columns.targets:
        return _with_targets(dataset, [(names[i], layout.column(i), records[names[i]]) for i in columns.targets])
    if columns.label is None:
        return dataset
    return _with_labels(dataset, records[names[columns.label]], layout.column(columns.label), reading)


def _samples(array: Array, check: bool = True) -> Array:
    if array.dtype.kind not in "biuf":
        raise CumulantNetError(f"samples must be real numbers, not {array.dtype}")
    if array.ndim == 0 or array.size == 0:
        raise CumulantNetError(f"an array of shape {array.shape} holds no samples")
    samples = array.reshape(len(array), -1)
    if check:
        _check_finite(samples, range(samples.shape[1]))
    return samples


def _check_finite(samples: Array, columns: Sequence[int]) -> None:
    step = max(1, _CHECKED_AT_ONCE // samples.shape[1])
    for start in range(0, len(samples) if samples.dtype.kind == "f" else 0, step):
        finite = np.isfinite(samples[start : start + step])
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            raise CumulantNetError(
                f"row {start + row + 1}, column {columns[column] + 1} (counted from 1): "
                f"{samples[start + row, column]} is not a finite number"
            )


def _with_targets(dataset: Dataset, parts: Sequence[tuple[str, str, Array]]) -> Dataset:
    """Each part is a name, which may be empty, its place in words, and one or several columns of values."""
    count, blocks, names = len(dataset.samples), [], []
    for name, origin, values in parts:
        if values.dtype.kind not in "biuf":
            raise CumulantNetError(f"the targets in {origin} are no numbers; for classes use --label")
        if values.shape[:1] != (count,) or not values.size:
            raise CumulantNetError(
                f"there are {count} samples, but the targets in {origin} have the shape {values.shape}"
            )
        block = values.reshape(count, -1).astype(np.float64)
        if not (finite := np.isfinite(block).all(axis=1)).all():
            raise CumulantNetError(f"row {finite.argmin() + 1} of {origin}: the target is not a finite number")
        blocks.append(block)
        names += [name] if block.shape[1] == 1 else [""]
    return dataclasses.replace(dataset, targets=np.hstack(blocks), target_names=tuple(names) if all(names) else None)


def _with_labels(dataset: Dataset, labels: Array, origin: str, reading: Reading) -> Dataset:
    count = len(dataset.samples)
    if labels.ndim == 2 and 1 in labels.shape and labels.size == count:
        labels = labels.ravel()
    elif labels.ndim == 2 and labels.dtype.kind in "biuf" and _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.shape != (count,):
        raise CumulantNetError(f"there are {count} samples, but the labels in {origin} have the shape {labels.shape}")
    if labels.dtype.kind not in "biufUS":
        raise CumulantNetError(f"the labels in {origin} must be numbers or text, not {labels.dtype}")
    values, inverse = np.unique(labels, return_inverse=True)
    texts = np.array([_text(value) for value in values.tolist()], dtype=object)
    missing = np.array([is_missing(text) for text in texts])[inverse]
    if labels.dtype.kind == "f":
        missing |= np.isinf(labels)
    if missing.any():
        raise CumulantNetError(f"row {missing.argmax() + 1} of {origin}: the label is missing")
    indices, class_names, notes = encode_labels(texts[inverse].tolist(), origin, reading)
    return dataclasses.replace(dataset, labels=indices, class_names=class_names, notes=(*dataset.notes, *notes))


def _is_one_hot(labels: Array) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def _text(value: object) -> str:
    return (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
