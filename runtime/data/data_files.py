"""A user's file of samples, recognised by its content. Nothing is unpickled, and no torch is loaded."""

import contextlib
import dataclasses
import io
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import recfunctions
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.data.dataset import (
    LABEL_NAMES,
    Dataset,
    Request,
    encode_labels,
    is_missing,
    listing,
    loose,
    matches,
)
from cumulantnet.runtime.data.idx import decompressed, is_idx, labels_beside, parse_idx
from cumulantnet.runtime.data.table_layout import Layout, choose_columns, find_column
from cumulantnet.runtime.data.table_numbers import is_number
from cumulantnet.runtime.data.table_text import Row, open_table
from cumulantnet.runtime.data.tables import read_table

Array = NDArray[Any]

_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"PAR1": "a Parquet file; save the table as CSV or npz",
    b"\x89HDF": "an HDF5 file; save the arrays as npz",
    **{bytes([0x80, protocol]): "a pickle, which could run code; save it as npz" for protocol in range(2, 6)},
}
_CHECKED_AT_ONCE = 1 << 22


def read_dataset(path: str | os.PathLike[str], request: Request | None = None) -> Dataset:
    """Read CSV, TSV, npy, npz or IDX, gzipped or not. An npy file is mapped, not loaded."""
    file, request = Path(path), request or Request()
    with _naming(file):
        content = _open(file)
        if isinstance(content, bytes):
            return read_table(content, request)
        if request.decimal:
            raise CumulantNetError("--decimal is for text tables, and this file holds binary numbers")
        if isinstance(content, Mapping):
            return _from_archive(content, request)
        return _from_array(content, request, file)


def is_safetensors(path: str | os.PathLike[str]) -> bool:
    """Whether a file starts as safetensors do: the header's length, then JSON."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(9)
    return start[4:] == b"\0\0\0\0{" and not is_idx(start)


@contextlib.contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except CumulantNetError as error:
        raise CumulantNetError(f"{file}: {error}") from error
    except OSError as error:
        raise CumulantNetError(f"cannot read {file}: {error.strerror or error}") from error


def _open(file: Path) -> bytes | Array | dict[str, Array]:
    """Text as bytes, or the file's array, or its arrays by name."""
    if is_safetensors(file):
        raise CumulantNetError("this is a safetensors file, which holds statistics or a model, not samples")
    with file.open("rb") as stream:
        start = stream.read(len(_NPY))
        if start == _NPY and file.is_file():
            return _load_numpy(file)
        content = decompressed(start + stream.read())
    if content.startswith((_NPY, _ZIP)):
        return _load_numpy(io.BytesIO(content))
    if is_idx(content):
        return parse_idx(content)
    for magic, kind in _FOREIGN.items():
        if content.startswith(magic):
            raise CumulantNetError(f"this is {kind}")
    return content


def _load_numpy(source: Path | io.BytesIO) -> Array | dict[str, Array]:
    try:
        loaded = np.load(source, mmap_mode="r" if isinstance(source, Path) else None, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if not all(name.endswith(".npy") for name in loaded.zip.namelist()):
                raise CumulantNetError("this is a zip archive or a workbook; unpack it, or save the sheet as CSV")
            return {name: np.asarray(array) for name, array in loaded.items()}
    except (ValueError, EOFError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            raise CumulantNetError(
                "it holds pickled Python objects, which could run code; save numbers, and labels as labels.astype(str)"
            ) from error
        raise CumulantNetError(f"the file is cut off or damaged ({error})") from error


def _from_archive(arrays: Mapping[str, Array], request: Request) -> Dataset:
    def find(name: str, option: str) -> str:
        found = matches(name, list(arrays))
        if len(found) != 1:
            raise CumulantNetError(f"{option} {name!r} names no single array among {listing(list(arrays))}")
        return list(arrays)[found[0]]

    if len(arrays) == 1:
        return _from_array(next(iter(arrays.values())), request, None)
    ignored = {find(name, "--ignore") for name in request.ignore}
    free = [name for name in arrays if name not in ignored and arrays[name].ndim]
    if request.label is not None:
        label = find(request.label, "--label")
    else:
        lengths = {len(arrays[name]) for name in free if arrays[name].ndim > 1}
        candidates = [name for name in free if loose(name) in LABEL_NAMES] or [
            name for name in free if arrays[name].ndim == 1 and len(arrays[name]) in lengths
        ]
        if len(candidates) != 1:
            raise CumulantNetError(f"say with --label which of {listing(list(arrays))} holds the labels")
        label = candidates[0]
    others = [name for name in free if name != label and arrays[name].dtype.kind not in "US"]
    aligned = [name for name in others if arrays[name].shape[:1] == arrays[label].shape[:1]] or others
    candidates = [name for name in aligned if arrays[name].ndim > 1] or aligned
    if len(candidates) != 1:
        raise CumulantNetError(
            f"exactly one array must hold the samples, and the candidates are [{listing(candidates)}]; "
            "leave the others out with --ignore"
        )
    unused = [name for name in arrays if name not in (label, candidates[0], *ignored)]
    notes = [f"the samples are the array {candidates[0]!r} and the labels {label!r}"]
    notes += [f"the arrays {listing(unused)} are not used"] if unused else []
    return _labelled(_samples(arrays[candidates[0]]), arrays[label], f"the array {label!r}", notes)


def _from_array(array: Array, request: Request, file: Path | None) -> Dataset:
    if array.dtype.names:
        return _from_records(array.ravel(), request)
    samples = _samples(array, check=False)
    layout = Layout(None, [""] * samples.shape[1], [])
    unwanted = {find_column(column, layout, "--ignore") for column in request.ignore}
    labels, origin, notes = None, "", []
    if request.label is not None and is_number(request.label):
        column = find_column(request.label, layout, "--label")
        labels, origin = samples[:, column], layout.column(column)
        unwanted.add(column)
    elif request.label is not None:
        if not os.path.exists(request.label):
            raise CumulantNetError(
                f"--label {request.label!r} must be a column's number or a file of labels, "
                "because the array's columns have no names"
            )
        labels, origin = _read_labels(Path(request.label)), request.label
    elif file and (beside := labels_beside(file)):
        labels, origin, notes = _read_labels(beside), str(beside), [f"the labels are in {beside}"]
    kept = [index for index in range(samples.shape[1]) if index not in unwanted]
    if not kept:
        raise CumulantNetError("no column is left for the inputs")
    # A slice keeps the file mapped.
    samples = samples[:, kept[0] : kept[-1] + 1] if kept[-1] - kept[0] < len(kept) else samples[:, kept]
    _check_finite(samples, kept)
    return Dataset(samples) if labels is None else _labelled(samples, labels, origin, notes)


def _from_records(records: Array, request: Request) -> Dataset:
    names = list(records.dtype.names or ())
    if any(records.dtype[name].shape for name in names):
        return _from_archive({name: records[name] for name in names}, request)
    head = [Row(number, [_text(cell) for cell in row]) for number, row in enumerate(records[:200].tolist(), 1)]
    layout = Layout(None, names, head)
    label, inputs, notes = choose_columns(layout, request)
    for index in inputs:
        if records.dtype[index].kind not in "biuf":
            raise CumulantNetError(f"{layout.column(index)} holds no numbers; leave it out with --ignore")
    input_names = [names[index] for index in inputs]
    samples = _samples(recfunctions.structured_to_unstructured(records[input_names]), check=False)
    _check_finite(samples, inputs)
    dataset = Dataset(samples, notes=tuple(notes))
    if label is not None:
        dataset = _labelled(samples, records[names[label]], layout.column(label), notes)
    return dataclasses.replace(dataset, input_names=tuple(input_names))


def _samples(array: Array, check: bool = True) -> Array:
    if array.dtype.kind not in "biuf":
        raise CumulantNetError(f"samples must be real numbers, not {array.dtype}")
    if array.ndim == 0 or array.size == 0:
        raise CumulantNetError(f"an array of shape {array.shape} holds no samples")
    samples = array.reshape(len(array), -1)
    if check:
        _check_finite(samples, list(range(samples.shape[1])))
    return samples


def _check_finite(samples: Array, columns: list[int]) -> None:
    step = max(1, _CHECKED_AT_ONCE // samples.shape[1])
    for start in range(0, len(samples) if samples.dtype.kind == "f" else 0, step):
        finite = np.isfinite(samples[start : start + step])
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            raise CumulantNetError(
                f"row {start + row + 1}, column {columns[column] + 1} (counted from 1): "
                f"{samples[start + row, column]} is not a finite number"
            )


def _read_labels(file: Path) -> Array:
    with _naming(file):
        content = _open(file)
        if isinstance(content, bytes):
            lines = [line.strip() for line in open_table(content)[0].lines()]
            while lines and not lines[-1]:
                lines.pop()
            return np.array(lines[1:] if lines and loose(lines[0]) in LABEL_NAMES[:-1] else lines, dtype=str)
        if isinstance(content, Mapping):
            raise CumulantNetError("a file of labels holds one array (npy or IDX), or one label a line")
        return content


def _labelled(samples: Array, labels: Array, origin: str, notes: list[str]) -> Dataset:
    if labels.ndim == 2 and 1 in labels.shape and labels.size == len(samples):
        labels = labels.ravel()
    elif labels.ndim == 2 and labels.dtype.kind in "biuf" and _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.shape != (len(samples),):
        raise CumulantNetError(
            f"there are {len(samples)} samples, but the labels in {origin} have the shape {labels.shape}"
        )
    values, inverse = np.unique(labels, return_inverse=True)
    texts = np.array([_text(value) for value in values.tolist()], dtype=object)
    missing = np.array([is_missing(text) for text in texts])[inverse]
    if missing.any():
        raise CumulantNetError(f"row {missing.argmax() + 1} of {origin}: the label is missing")
    indices, class_names, label_notes = encode_labels(texts[inverse].tolist(), origin)
    return Dataset(samples, indices, class_names, notes=(*notes, *label_notes))


def _is_one_hot(labels: Array) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def _text(value: object) -> str:
    return (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
