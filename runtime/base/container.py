"""The envelope of statistics and model files: safetensors with a format, a version and a checksum."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import checked_path, replacing
from cumulantnet.runtime.base.memory import require_memory

FilePath = str | os.PathLike[str]

_PREFIX = "cumulantnet."
_READERS = {"statistics": "cumulantnet.load or `train`", "model": "cumulantnet.load_model, `evaluate` or `explain`"}


@dataclass(frozen=True)
class Container:
    version: int
    tensors: dict[str, Tensor]
    header: dict[str, Any]
    checksum: str


def write_container(
    path: FilePath,
    kind: str,
    version: int,
    tensors: Mapping[str, Tensor],
    header: Mapping[str, Any],
    private: bool = False,
) -> None:
    """Write `tensors` and the JSON value `header`. An old file stays whole until the new one is on disk.

    Only its owner may read a `private` file.
    """
    checked_path(path)
    # safetensors refuses tensors that share memory, as tied weights do.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    metadata = {"format": _PREFIX + kind, "format_version": str(version), "header": json.dumps(dict(header))}
    metadata["sha256"] = _checksum(metadata, copies)
    try:
        content = safetensors.torch.save(copies, metadata)
    except safetensors.SafetensorError as error:
        raise CumulantNetError(
            f"cannot write {os.fspath(path)}: {error}. A safetensors file holds at most 100 MB of names and labels"
        ) from error
    with replacing(path, private=private) as scratch, scratch.open("wb") as file:
        file.writelines(_in_one_order(content))
        file.flush()
        os.fsync(file.fileno())


def _in_one_order(content: bytes) -> tuple[bytes, bytes, memoryview]:
    """The header's length, the header and the tensors. safetensors orders the metadata anew at each call."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little"), header, memoryview(content)[end:]


def read_container(path: FilePath, kind: str, newest_version: int) -> Container:
    """Read a file of this kind, or say whether it is missing, foreign, newer or damaged."""
    name = checked_path(path)
    with _opened(path, kind) as file:
        metadata = file.metadata() or {}
        found = _kind_in(metadata)
        if found != kind:
            if found in _READERS:
                raise CumulantNetError(f"{name} is a {found} file, not a {kind} file: {_READERS[found]} reads it")
            raise CumulantNetError(f"{name} is a safetensors file, but not a cumulantnet {kind} file")
        with interpreting(path):
            version = int(metadata["format_version"])
        if version > newest_version:
            raise CumulantNetError(
                f"{name} has format version {version}, which is newer than this cumulantnet can read "
                f"(up to {newest_version}). Upgrade cumulantnet."
            )
        require_memory(os.path.getsize(path), f"reading {name}")
        # Copies, because a mapped tensor would change with the file.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    with interpreting(path):
        if metadata["sha256"] != _checksum(metadata, tensors):
            raise ValueError("its content does not match its checksum")
        header = json.loads(metadata["header"])
        if version < 1 or not isinstance(header, dict):
            raise ValueError("its version or header is not valid")
    return Container(version, tensors, header, metadata["sha256"])


def container_kind(path: FilePath) -> str | None:
    """Whether a file claims to hold "statistics" or a "model"; None for any other file."""
    try:
        with _opened(path, "") as file:
            return _kind_in(file.metadata() or {})
    except CumulantNetError:
        return None


@contextlib.contextmanager
def interpreting(path: FilePath) -> Iterator[None]:
    """Report whatever goes wrong while a file's content is decoded as damage to that file."""
    try:
        yield
    except KeyError as error:
        raise CumulantNetError(f"{os.fspath(path)} is damaged: it lacks {error}") from error
    except (CumulantNetError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise CumulantNetError(f"{os.fspath(path)} is damaged: {error}") from error


@contextlib.contextmanager
def _opened(path: FilePath, kind: str) -> Iterator[Any]:
    name = os.fspath(path)
    try:
        with Path(path).open("rb") as raw:
            start = raw.read(9)
        # A safetensors file starts with the length of its header in eight bytes, and then that JSON object.
        if start[8:] != b"{":
            cause = "it is damaged, or not in the safetensors format" if start else "it is empty"
            raise CumulantNetError(f"{name} is not a cumulantnet {kind} file: {cause}")
        with safetensors.safe_open(name, framework="pt") as file:
            yield file
    except OSError as error:
        raise CumulantNetError(f"cannot read {name}: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise CumulantNetError(f"{name} is damaged or cut short: {error}") from error


def _kind_in(metadata: Mapping[str, str]) -> str | None:
    claimed = metadata.get("format", "")
    return claimed.removeprefix(_PREFIX) if claimed.startswith(_PREFIX) else None


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    """Part of the file format, as docs/formats.md gives it: stored files depend on every byte hashed here."""
    digest = hashlib.sha256()
    for key in ("format", "format_version", "header"):
        digest.update(f"{metadata[key]}\n".encode())
    for name, tensor in sorted(tensors.items()):
        dtype, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
        digest.update(f"{name} {dtype} {shape}\n".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
