"""From the bytes of a text table to rows of cells: the encoding, the separator and quotes."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.data.dataset import Reading
from cumulantnet.runtime.data.table_numbers import is_number

# UTF-32 comes first because its mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# A tie goes to the earlier one: a comma or a space may be part of a number.
_SEPARATORS = "\t;|, "
_SNIFFED_LINES = 100
_SNIFFED_CELLS = 50


class Row(NamedTuple):
    """`number` is the line of the file. Cells are stripped, and empty ones at the end are left off."""

    number: int
    cells: list[str]


@dataclass(frozen=True)
class TableText:
    content: bytes
    encoding: str
    separator: str

    def lines(self) -> Iterator[str]:
        for line in io.TextIOWrapper(io.BytesIO(self.content), self.encoding):
            # Joined files carry a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")

    def rows(self) -> Iterator[Row]:
        """The rows that are not blank."""
        lines = self.lines()
        if self.separator == " ":
            lines = (line.replace("\t", " ") for line in lines)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        number = 1
        try:
            for record in reader:
                if reader.line_num > number and any(map(self._swallows_rows, record)):
                    raise CumulantNetError(f"row {number} opens a quotation mark that it does not close")
                cells = list(map(str.strip, record))
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(number, cells)
                number = reader.line_num + 1
        except csv.Error as error:
            raise CumulantNetError(f"row {number}: {error}; is a quotation mark left open?") from error

    def _swallows_rows(self, cell: str) -> bool:
        return any(_numeric_share(line, self.separator) >= 0.5 for line in cell.split("\n")[1:])


def open_table(content: bytes, reading: Reading) -> tuple[TableText, list[str]]:
    """Work out the encoding and the separator. The notes say what was guessed."""
    encoding, notes = _encoding(content) if reading.encoding is None else (reading.encoding, [])
    filled = (line for line in TableText(content, encoding, ",").lines() if line.strip())
    lines = list(itertools.islice(filled, _SNIFFED_LINES))
    if any("\0" in line for line in lines):
        raise CumulantNetError("this is no CSV, TSV, npy, npz or IDX file")
    if reading.separator is not None:
        return TableText(content, encoding, reading.separator or "\0"), notes
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\n?', lines[0])):
        return TableText(content, encoding, declared[1]), notes
    shares = {mark: sum(_numeric_share(line, mark) for line in lines) for mark in _SEPARATORS}
    # A title may split at spaces where the table, of one column, does not split at all.
    candidates = [mark for mark in _SEPARATORS if 2 * sum(mark in line for line in lines[-5:]) >= len(lines[-5:])]
    candidates += [mark for mark in _SEPARATORS if 8 * shares[mark] > len(lines)]
    separator = max(sorted(candidates, key=_SEPARATORS.index), key=shares.__getitem__, default=";")
    return TableText(content, encoding, separator), notes


def _numeric_share(line: str, separator: str) -> float:
    """The share of a line's cells that are numbers, or 0 if the separator does not split it."""
    if separator not in line.strip():
        return 0.0
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return 0.0
    filled = [cell for cell in cells[:_SNIFFED_CELLS] if cell.strip()]
    return sum(map(is_number, filled)) / len(filled) if len(cells) > 1 and filled else 0.0


def _encoding(content: bytes) -> tuple[str, list[str]]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            if not _decodes(content, encoding):
                raise CumulantNetError(f"the file starts as {encoding} text but is cut off or damaged")
            return encoding, []
    for encoding, high_bytes in (("utf-16-le", content[1:400:2]), ("utf-16-be", content[0:400:2])):
        if 2 * high_bytes.count(0) > len(high_bytes) and _decodes(content, encoding):
            return encoding, []
    if _decodes(content, "utf-8"):
        return "utf-8", []
    guess = _legacy_encoding(content)
    return guess, [f"the file is not UTF-8, and was read as {guess}"]


def _legacy_encoding(content: bytes) -> str:
    # A few accents among Latin letters are too little for a detector, which then often errs.
    if not re.search(rb"[\x80-\xff]{3}", content) and _decodes(content, "cp1252"):
        return "cp1252"
    import charset_normalizer

    words = b" ".join(dict.fromkeys(re.findall(rb"[^\x00-\x2f;]*[\x80-\xff][^\x00-\x2f;]*", content[:100_000])))
    code_pages = [*(f"cp{page}" for page in range(1250, 1259)), "cp932", "gb18030", "cp949", "cp950"]
    guesses = charset_normalizer.from_bytes(words, cp_isolation=code_pages)
    return next((guess.encoding for guess in guesses if _decodes(content, guess.encoding)), "latin-1")


def _decodes(content: bytes, encoding: str) -> bool:
    try:
        content.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True
