"""A user's file of samples, recognised by its content. Nothing is unpickled, and no torch is loaded."""

import contextlib
import dataclasses
import functools
import io
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.data.arrays import Array, from_archive, from_array
from cumulantnet.runtime.data.dataset import LABEL_NAMES, Dataset, Reading, loose
from cumulantnet.runtime.data.idx import decompressed, is_idx, labels_beside, parse_idx
from cumulantnet.runtime.data.table_text import open_table
from cumulantnet.runtime.data.tables import read_table

_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"PAR1": "a Parquet file; save the table as CSV or npz",
    b"\x89HDF": "an HDF5 file; save the arrays as npz",
    **{bytes([0x80, protocol]): "a pickle, which could run code; save it as npz" for protocol in range(2, 6)},
}


def read_dataset(path: str | os.PathLike[str], reading: Reading | None = None) -> Dataset:
    """Read CSV, TSV, npy, npz or IDX, gzipped or not. An npy file is mapped, not loaded."""
    file, reading = Path(path), reading or Reading()
    with _naming(file):
        content = _open(file)
        if isinstance(content, bytes):
            return read_table(content, reading)
        if not any(os.path.isfile(name) for name in (reading.label or "", *reading.targets)):
            _refuse_text_options(reading)
        read_column = functools.partial(_read_column, reading=reading)
        if not isinstance(content, Mapping):
            return from_array(content, reading, read_column, labels_beside(file))
        if len(content) == 1:
            return from_array(next(iter(content.values())), reading, read_column, None)
        return from_archive(content, reading)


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


def _read_column(file: Path, reading: Reading) -> Array:
    """A file of nothing but labels or targets."""
    with _naming(file):
        content = _open(file)
        if isinstance(content, Mapping):
            raise CumulantNetError("a file of labels or targets holds one array (npy or IDX), or one of them a line")
        if not isinstance(content, bytes):
            return content
        if reading.targets:
            return read_table(content, dataclasses.replace(reading, ignore=(), inputs=None, targets=()), False).samples
        lines = [line.strip() for line in open_table(content, reading)[0].lines()]
        while lines and not lines[-1]:
            lines.pop()
        return np.array(lines[1:] if lines and loose(lines[0]) in LABEL_NAMES[:-1] else lines, dtype=str)
