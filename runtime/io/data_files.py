"""A user's file of samples, recognised by its content. Nothing is unpickled, and no torch is loaded."""

import contextlib
import dataclasses
import functools
import io
import os
import string
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.io.arff_files import is_arff, read_arff
from cumulantnet.runtime.io.arrays import Array, from_archive, from_array
from cumulantnet.runtime.io.content import STREAMING_ADVICE, decompressed, read_whole
from cumulantnet.runtime.io.dataset import LABEL_NAMES, Dataset, Reading, loose, unquoted
from cumulantnet.runtime.io.idx import is_idx, labels_beside, parse_idx
from cumulantnet.runtime.io.table_text import TableText
from cumulantnet.runtime.io.tables import encoding_notes, read_table

_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"PAR1\x15": "a Parquet file; save the table as CSV or npz",
    b"\x89HDF": "an HDF5 file; save the arrays as npz",
    **{bytes([0x80, protocol]): "a pickle, which could run code; save it as npz" for protocol in range(2, 6)},
}
# The header lists the fields of a structured array. This is room for 50,000 with names of 25 letters.
_LONGEST_NPY_HEADER = 2_000_000
# What numpy and zipfile raise for a damaged file.
_DAMAGE = (
    *(ValueError, EOFError, RuntimeError, OverflowError, TypeError, SyntaxError, LookupError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def read_dataset(path: str | os.PathLike[str], reading: Reading | None = None) -> Dataset:
    """Read CSV, TSV, ARFF, npy, npz or IDX, gzipped or not. An npy file is mapped, not loaded."""
    file, reading = Path(path), reading or Reading()
    with _naming(file):
        content = _open(file)
        if isinstance(content, bytes):
            text = TableText.of(content, reading.encoding)
            return read_arff(text, reading) if is_arff(text) else read_table(text, reading)
        if not any(os.path.isfile(name) for name in (reading.label or "", *reading.targets)):
            _refuse_text_options(reading)
        notes: list[str] = []
        read_column = functools.partial(_read_column, reading=reading, notes=notes)
        if not isinstance(content, Mapping):
            dataset = from_array(content, reading, read_column, labels_beside(file))
        elif len(content) == 1:
            dataset = from_array(next(iter(content.values())), reading, read_column, None)
        else:
            dataset = from_archive(content, reading)
        return dataclasses.replace(dataset, notes=(*dataset.notes, *notes))


def companions(file: Path) -> list[Path]:
    """The files that are read along with this one: the labels of IDX images, or an ONNX model's external weights."""
    if file.suffix.lower() == ".onnx":
        from cumulantnet.runtime.io.onnx_files.loading import external_weights

        return external_weights(file)
    return [labels] if (labels := labels_beside(file)) else []


def _refuse_text_options(reading: Reading) -> None:
    for option in ("decimal", "separator", "header", "encoding"):
        if getattr(reading, option) is not None:
            raise CumulantNetError(f"--{option} is for text tables, and this file holds binary numbers")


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
        require_memory(2 * os.fstat(stream.fileno()).st_size, "reading it", STREAMING_ADVICE)
        content = decompressed(read_whole(stream, start))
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
        mode: Literal["r"] | None = "r" if isinstance(source, Path) else None
        loaded = np.load(source, mmap_mode=mode, allow_pickle=False, max_header_size=_LONGEST_NPY_HEADER)
        if isinstance(loaded, np.ndarray):
            return _with_valid_text(loaded)
        with loaded:
            if not all(name.endswith(".npy") for name in loaded.zip.namelist()):
                raise CumulantNetError("this is a zip archive or a workbook; unpack it, or save the sheet as CSV")
            require_memory(sum(entry.file_size for entry in loaded.zip.infolist()), "unpacking it", STREAMING_ADVICE)
            return {name: _with_valid_text(np.asarray(array)) for name, array in loaded.items()}
    except MemoryError as error:
        raise CumulantNetError(f"its array does not fit in memory, or the file is damaged ({error})") from error
    except _DAMAGE as error:
        if "max_header_size" in str(error):
            raise CumulantNetError(
                f"its list of fields is longer than the limit of {_LONGEST_NPY_HEADER:,} bytes; save a plain array"
            ) from error
        if "object" in str(error).lower():
            raise CumulantNetError(
                "it holds pickled Python objects, which could run code; save numbers, and labels as labels.astype(str)"
            ) from error
        raise CumulantNetError(f"the file is cut off or damaged ({str(error)[:200]})") from error


def _with_valid_text(array: Array) -> Array:
    """NumPy stores text as bare code points, and fails only when one that is no character is read."""
    for name in array.dtype.names or ():
        _with_valid_text(array[name])
    if array.dtype.kind == "U" and array.nbytes:
        points = np.frombuffer(array.tobytes(), np.dtype(np.uint32).newbyteorder(array.dtype.byteorder))
        if points.max() > sys.maxunicode:
            raise ValueError("its text holds a code that is no character")
    return array


def _read_column(file: Path, reading: Reading, notes: list[str]) -> Array:
    """A file of nothing but labels or targets. What there is to say of it is added to `notes`."""
    with _naming(file):
        content = _open(file)
        if isinstance(content, Mapping):
            raise CumulantNetError("a file of labels or targets holds one array (npy or IDX), or one of them a line")
        if not isinstance(content, bytes):
            return content
        text = TableText.of(content, reading.encoding)
        if reading.targets:
            table = read_table(
                text, dataclasses.replace(reading, ignore=(), inputs=None, targets=()), guess_label=False
            )
            notes += [f"{file}: {note}" for note in table.notes]
            return table.samples
        lines = [line.strip(string.whitespace) for line in text.lines()]
        while lines and not lines[-1].strip():
            lines.pop()
        has_heading = bool(lines) and loose(unquoted(lines[0])) in LABEL_NAMES[:-1]
        labels = lines[int(has_heading) if reading.header is None else reading.header :]
        notes += [f"{file}: {note}" for note in encoding_notes(text, dict.fromkeys(labels))]
        require_memory(4 * len(labels) * max(map(len, labels), default=0), "holding its lines as labels")
        return np.array(labels, dtype=str)
