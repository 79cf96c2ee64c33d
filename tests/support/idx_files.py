import struct

import numpy as np


def idx_bytes(array):
    code = {"u1": 0x08, "i4": 0x0C, "f8": 0x0E}[array.dtype.str[1:]]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


IMAGES = (np.arange(24, dtype=np.uint8) * 11).reshape(6, 2, 2)
LABELS = np.array([3, 1, 2, 1, 3, 2], dtype=np.uint8)
