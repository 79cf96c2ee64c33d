"""Which mark separates a table's cells, and whether another would do as well."""

import dataclasses
import itertools
import re

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.io.dataset import SEPARATORS, Reading
from cumulantnet.runtime.io.table_layout import Layout
from cumulantnet.runtime.io.table_numbers import is_number
from cumulantnet.runtime.io.table_text import ONE_COLUMN, TableText, numeric_share

# A tie goes to the earlier one: a comma or a space may be part of a number.
_MARKS = "\t;|, "
_NAMES = {mark or ONE_COLUMN: name for name, mark in SEPARATORS.items()}
_SNIFFED_LINES = 100


def separated(text: TableText, reading: Reading) -> tuple[TableText, bool]:
    """The text with its separator, and whether that is a guess."""
    if reading.separator is not None:
        return dataclasses.replace(text, separator=reading.separator or ONE_COLUMN), False
    below_titles = itertools.islice(text.lines(), max(0, (reading.header or 0) - 1), None)
    filled = (line for line in below_titles if line.strip() and not line.startswith("# "))
    lines = list(itertools.islice(filled, _SNIFFED_LINES))
    if lines and (declared := re.fullmatch(r'"?sep=([^"\n])"?\n?', lines[0])):
        return dataclasses.replace(text, separator=declared[1]), False
    shares = {mark: sum(numeric_share(line, mark) for line in lines) for mark in _MARKS}
    # A title may split at spaces where the table, of one column, does not split at all.
    candidates = [mark for mark in _MARKS if 2 * sum(mark in line for line in lines[-5:]) >= len(lines[-5:])]
    candidates += [mark for mark in _MARKS if 8 * shares[mark] > len(lines)]
    separator = max(sorted(candidates, key=_MARKS.index), key=shares.__getitem__, default=ONE_COLUMN)
    return dataclasses.replace(text, separator=separator), True


def require_plain_separator(text: TableText, layout: Layout) -> None:
    """Refuse where another mark also turns the first rows into a regular table, of other numbers."""
    first_lines = "".join(itertools.islice(text.lines(), layout.sample[0].number - 1, layout.sample[-1].number))
    for mark in [*(mark for mark in _MARKS if mark in first_lines), ONE_COLUMN]:
        if mark != text.separator and (example := _other_reading(dataclasses.replace(text, separator=mark), layout)):
            number, cells, other_cells = example
            raise CumulantNetError(
                f"row {number} may hold {cells[:4]} or {other_cells[:4]}; "
                f"pass --separator {_NAMES[text.separator]} or --separator {_NAMES[mark]}"
            )


def _other_reading(other: TableText, layout: Layout) -> tuple[int, list[str], list[str]] | None:
    """A row as it was read and as `other` reads it, unless `other` makes nonsense of any row."""
    sample = {row.number: row.cells for row in layout.sample if any(map(is_number, row.cells))}
    last, example, widths = max(sample, default=0), None, set()
    try:
        for number, cells in itertools.takewhile(lambda row: row.number <= last, other.rows()):
            if layout.header and number == layout.header.number:
                if len(cells) == 1 < len(layout.header.cells):
                    return None
                widths.add(len(cells))
            elif number in sample:
                widths.add(len(cells))
                known = set(sample[number])
                if len(widths) > 1 or not all(cell in known or is_number(cell) for cell in cells):
                    return None
                if example is None and list(filter(None, cells)) != list(filter(None, sample[number])):
                    example = number, sample[number], cells
    except CumulantNetError:
        return None
    return example
