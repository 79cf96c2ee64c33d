"""From the bytes of a text table to rows of cells: the encoding, lines and quotes."""

import codecs
import csv
import functools
import io
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet.runtime.io.table_numbers import is_number

ONE_COLUMN = "\0"
MOST_COLUMNS = 1_000_000
_LONGEST_LINE = 30_000_000
_SNIFFED_CELLS = 50
_SNIFFED_CHARACTERS = 5000
# In a table's few words, the Central European and Baltic pages cannot be told from the far commoner Western one.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "big5", "euc-kr"),
    *("cp850", "cp866", "mac-roman"),
)


class Row(NamedTuple):
    """`number` is the line of the file. Cells are stripped, and empty ones at the end are left off."""

    number: int
    cells: list[str]


@dataclass(frozen=True)
class TableText:
    content: bytes
    encoding: str
    encoding_is_given: bool
    separator: str = ONE_COLUMN

    @classmethod
    def of(cls, content: bytes, encoding: str | None) -> "TableText":
        try:
            name = detect_encoding(content) if encoding is None else encoding
            "".encode(name)  # refuses codecs that are no text encodings, such as hex
        except (LookupError, ValueError) as error:
            raise CumulantNetError(f"--encoding {encoding!r} is unknown; try utf-8, cp1252 or cp850") from error
        return cls(content, codecs.lookup(name).name, encoding is not None)

    @property
    def is_utf8(self) -> bool:
        return self.encoding in ("ascii", "utf-8", "utf-8-sig")

    @property
    def has_guessed_code_page(self) -> bool:
        return not (self.encoding_is_given or self.is_utf8 or self.encoding.startswith("utf"))

    def lines(self) -> Iterator[str]:
        stream = io.TextIOWrapper(io.BytesIO(self.content), self.encoding)
        try:
            for line in iter(functools.partial(stream.readline, _LONGEST_LINE + 1), ""):
                if "\0" in line:
                    raise self._no_text("it holds a NUL character")
                if len(line) > _LONGEST_LINE:
                    raise CumulantNetError(f"a line is longer than the limit of {_LONGEST_LINE:,} characters")
                # Joined files carry a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")
        except UnicodeError as error:
            raise self._no_text("it is cut off or damaged") from error

    def _no_text(self, cause: str) -> CumulantNetError:
        return CumulantNetError(
            f"this is no CSV, ARFF or other text in {self.encoding}, or {cause}; name its encoding with --encoding"
        )

    def rows(self) -> Iterator[Row]:
        """The rows that are not blank."""
        lines = self.lines()
        if self.separator == " ":
            lines = (line.replace("\t", " ") for line in lines)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        strip = _strip_ascii if self.has_guessed_code_page else str.strip
        number = 1
        try:
            for record in reader:
                if reader.line_num > number and any(map(self._swallows_rows, record)):
                    raise CumulantNetError(f"row {number} opens a quotation mark that it does not close")
                if len(record) > MOST_COLUMNS:
                    require_at_most(len(record), MOST_COLUMNS, f"the number of columns in row {number}")
                cells = list(map(strip, record))
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(number, cells)
                number = reader.line_num + 1
        except csv.Error as error:
            too_long = f"a cell is longer than the limit of {csv.field_size_limit():,} characters"
            cause = too_long if "limit" in str(error) else error
            raise CumulantNetError(f"row {number}: {cause}; is a quotation mark left open?") from error

    def _swallows_rows(self, cell: str) -> bool:
        return any(numeric_share(line, self.separator) >= 0.5 for line in cell.split("\n")[1:])


def detect_encoding(content: bytes) -> str:
    import chardet

    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False)
    if found["encoding"] is None:
        raise CumulantNetError(
            "this is no CSV, TSV, ARFF, npy, npz or IDX file; if it is text with control characters, pass --encoding"
        )
    return found["encoding"]


def _strip_ascii(cell: str) -> str:
    """One code page's no-break space is another's letter, so it must reach the check of the labels."""
    return "" if cell.isspace() else cell.strip(string.whitespace)


def numeric_share(line: str, separator: str) -> float:
    """The share of a line's first cells that are numbers, or 0 if the separator does not split it."""
    line = line[:_SNIFFED_CHARACTERS]
    if separator not in line.strip():
        return 0.0
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return 0.0
    filled = [cell for cell in cells[:_SNIFFED_CELLS] if cell.strip()]
    return sum(map(is_number, filled)) / len(filled) if len(cells) > 1 and filled else 0.0
