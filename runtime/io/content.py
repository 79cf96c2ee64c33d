"""The bytes of a file, unpacked, and never more of them than memory holds."""

import gzip
import io
import zlib

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import progress
from cumulantnet.runtime.base.memory import fits, format_bytes

STREAMING_ADVICE = "Save the samples as an npy file, which `estimate` reads piece by piece."
_READ_AT_ONCE = 1 << 24


def read_whole(stream: io.BufferedIOBase, start: bytes = b"") -> bytes:
    """`start` and the rest of the stream. As much memory again must stay free, for the numbers."""
    content = io.BytesIO()
    content.write(start)
    with progress("Reading bytes") as task:
        while piece := stream.read(_READ_AT_ONCE):
            task.advance(content.write(piece))
            if not fits(content.tell()):
                raise CumulantNetError(
                    f"its content of {format_bytes(content.tell())} or more does not fit in memory. {STREAMING_ADVICE}"
                )
    return content.getvalue()


def decompressed(content: bytes) -> bytes:
    """The content of a gzip stream, or anything else as it is."""
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        return read_whole(gzip.GzipFile(fileobj=io.BytesIO(content)))
    except (OSError, EOFError, zlib.error) as error:
        raise CumulantNetError(f"the gzip file is cut off or damaged ({error})") from error
