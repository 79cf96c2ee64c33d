"""CSV and TSV as people save them. Whatever is skipped gets a note, and whatever is unclear a refusal."""

import array
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.data.dataset import Dataset, Reading, encode_labels, is_missing, listing, loose, tidy
from cumulantnet.runtime.data.table_layout import Layout, choose_columns, find_layout, is_comment
from cumulantnet.runtime.data.table_numbers import DECIMAL_MARKS, is_number, read_number, read_numbers
from cumulantnet.runtime.data.table_text import Row, TableText, open_table

_HEAD_ROWS = 200
_SUMMARIES = {"total", "totals", "grandtotal", "sum", "mean", "average", "summe", "gesamt"}


def read_table(content: bytes, reading: Reading, guess_label: bool = True) -> Dataset:
    text, notes = open_table(content, reading)
    layout = find_layout(list(itertools.islice(text.rows(), _HEAD_ROWS + (reading.header or 0))), reading)
    inputs, label, targets, column_notes = choose_columns(layout, reading, guess_label)
    numeric = inputs + targets
    mark = reading.decimal or _decimal_mark(_data_rows(text, layout, []), layout, numeric, text.separator)

    skipped: list[Row] = []
    values = array.array("d")
    labels: list[str] = []
    blank = [index for index, name in enumerate(layout.names) if not name and not layout.values(index)]
    for row in _data_rows(text, layout, skipped):
        cells = _padded(row, layout, blank)
        numbers = read_numbers([cells[index] for index in numeric], mark)
        if numbers is None:
            raise _bad_number(row.number, cells, layout, numeric, targets, mark)
        values.extend(numbers)
        if label is not None:
            if is_missing(cell := tidy(cells[label])):
                advice = f"; if {cell!r} is a class, give it another name" if cell else ""
                raise CumulantNetError(f"row {row.number}, {layout.column(label)}: the label is missing{advice}")
            labels.append(cells[label])
    if not values:
        raise CumulantNetError("the file holds no rows of numbers")

    if reading.header is None and layout.header and any(map(is_number, layout.header.cells)):
        notes.append(f"row {layout.header.number} is taken for the header, although it holds numbers")
    notes += [*_skip_notes(skipped, text.separator), *column_notes]
    table = np.frombuffer(values).reshape(-1, len(numeric))
    samples, input_names = table[:, : len(inputs)], layout.distinct_names(inputs)
    if targets:
        return Dataset(
            samples, None, (), input_names, tuple(notes), table[:, len(inputs) :], layout.distinct_names(targets)
        )
    if label is None:
        return Dataset(samples, input_names=input_names, notes=tuple(notes))
    if loose(labels[-1]).rstrip(":") in _SUMMARIES and labels.count(labels[-1]) == 1:
        raise CumulantNetError(
            f"row {row.number}, {layout.column(label)}: {labels[-1]!r} looks like a summary of the rows "
            "above, not a sample; delete the row"
        )
    indices, class_names, label_notes = encode_labels(labels, layout.column(label))
    return Dataset(samples, indices, class_names, input_names, (*notes, *label_notes))


def _data_rows(text: TableText, layout: Layout, skipped: list[Row]) -> Iterator[Row]:
    """The rows of data. Titles, comments, repeated headers and footnotes go to `skipped`."""
    first_cells = {row.cells[0] for row in layout.sample if len(row.cells) > 1}
    heading = layout.header.cells if layout.header and not all(map(is_number, layout.header.cells)) else None
    footnotes: list[Row] = []
    for row in text.rows():
        if row == layout.header:
            continue
        if row.cells == heading or row.number < layout.sample[0].number or is_comment(row):
            skipped.append(row)
        elif len(row.cells) == 1 and not is_number(row.cells[0]) and row.cells[0] not in first_cells:
            # Lone text is a footnote only if no data follows.
            footnotes.append(row)
        else:
            yield from footnotes
            footnotes.clear()
            yield row
    skipped += footnotes


def _padded(row: Row, layout: Layout, blank: Sequence[int]) -> list[str]:
    width = len(layout.names)
    cells = row.cells + [""] * (width - len(row.cells))
    for index in (*blank, *range(width, len(cells))):
        if cells[index]:
            raise CumulantNetError(
                f"row {row.number}, column {index + 1}: {cells[index]!r} lies outside the table's "
                f"{width - len(blank)} columns; quote any cell that holds the separator"
            )
    return cells


def _decimal_mark(rows: Iterable[Row], layout: Layout, inputs: Sequence[int], separator: str) -> str:
    """The first cell that only one mark can read decides for the whole file."""
    unclear = None
    for row in rows:
        joined = "".join(row.cells)
        if joined.isascii() and "." not in joined and "," not in joined:
            continue
        for index in inputs:
            cell = row.cells[index] if index < len(row.cells) else ""
            point, comma = read_number(cell, "."), read_number(cell, ",")
            if (point is None) != (comma is None):
                return "." if comma is None else ","
            if point != comma and unclear is None and ("," in cell or separator == ";"):
                unclear = f"row {row.number}, {layout.column(index)}: {cell!r} may be {point:g} or {comma:g}"
    if unclear:
        raise CumulantNetError(f"{unclear}; pass --decimal point or --decimal comma")
    return "."


def _bad_number(
    number: int, cells: Sequence[str], layout: Layout, numeric: Sequence[int], targets: Sequence[int], mark: str
) -> CumulantNetError:
    index = next(index for index in numeric if read_number(cells[index], mark) is None)
    cell = cells[index]
    if not cell:
        problem = "the value is missing; fill it in or delete the row"
    elif is_missing(cell):
        problem = f"the value is missing ({cell!r}); fill it in or delete the row"
    elif is_number(cell):
        problem = f"{cell!r} does not fit the file's decimal {DECIMAL_MARKS[mark]}"
    elif layout.holds_text(index) and index in targets:
        problem = f"{cell[:60]!r} is not a number; for classes use --label in place of --target"
    elif layout.holds_text(index):
        problem = f"{cell[:60]!r} is not a number; leave the column out with --ignore {index + 1}"
    else:
        problem = f"{cell[:60]!r} is not a finite number"
    return CumulantNetError(f"row {number}, {layout.column(index)}: {problem}")


def _skip_notes(skipped: Sequence[Row], separator: str) -> list[str]:
    rows = sorted(skipped)
    notes = [f"skipped row {row.number}, which is no data: {separator.join(row.cells)[:60]!r}" for row in rows[:3]]
    if len(rows) > 3:
        notes.append(f"also skipped the rows {listing([row.number for row in rows[3:]])}")
    return notes
