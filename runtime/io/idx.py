"""The IDX format of MNIST and its relatives."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.memory import require_memory

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(content: bytes) -> bool:
    return len(content) >= 4 and content[:2] == b"\0\0" and content[2] in _TYPES and 1 <= content[3] <= 8


def parse_idx(content: bytes) -> NDArray[Any]:
    """The array in an IDX file. Images of bytes are scaled to [0, 1]."""
    start = 4 + 4 * content[3] if is_idx(content) else None
    if start is None or len(content) < start:
        raise CumulantNetError("this is no IDX file")
    shape = tuple(np.frombuffer(content[4:start], ">u4").tolist())
    dtype = np.dtype(_TYPES[content[2]])
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected or 0 in shape:
        raise CumulantNetError(
            f"the IDX file is empty, cut off or damaged: its shape {shape} needs {expected} bytes, "
            f"and it has {len(content)}"
        )
    values = np.frombuffer(content, dtype, offset=start).reshape(shape)
    is_image = dtype == np.uint8 and len(shape) > 2
    require_memory(4 * values.size if is_image else values.nbytes, f"an array of the shape {shape}")
    if is_image:
        return np.divide(values, 255, dtype=np.float32)
    return values.astype(dtype.newbyteorder("="))


def labels_beside(images: Path) -> Path | None:
    """The labels that go with `train-images-idx3-ubyte.gz`, however the two are punctuated or packed."""

    def stem(path: Path) -> str:
        return re.sub(r"idx\d|ubyte|gz$|[\W_]", "", path.name.lower())

    if "images" not in stem(images):
        return None
    wanted = stem(images).replace("images", "labels")
    # Some archives unpack each file into a folder of its own name.
    folder = images.parent.parent if stem(images.parent) == stem(images) else images.parent
    candidates = sorted([*folder.glob("*"), *folder.glob("*[Ll]abels*/*")])
    return next((path for path in candidates if stem(path) == wanted and path.is_file()), None)
