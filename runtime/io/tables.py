"""CSV and TSV as people save them. Whatever is skipped gets a note, and whatever is unclear a refusal."""

import array
import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import progress, tracked
from cumulantnet.runtime.base.class_names import tidy
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.io.content import STREAMING_ADVICE
from cumulantnet.runtime.io.dataset import Dataset, Reading, encode_labels, is_missing, listing, unquoted
from cumulantnet.runtime.io.table_layout import (
    SPREADSHEET_ERROR,
    Columns,
    Layout,
    choose_columns,
    find_column,
    find_layout,
    first_rows,
    header_notes,
    is_comment,
)
from cumulantnet.runtime.io.table_numbers import DECIMAL_MARKS, has_unit, is_date, is_number, read_number, read_numbers
from cumulantnet.runtime.io.table_separators import require_plain_separator, separated
from cumulantnet.runtime.io.table_text import Row, TableText

_SUMMARY = re.compile(
    r"(?i)\b((grand|sub|overall)?[ -]?tota(l|ls|le|al)|sum|mean|average|avg|median|(zwischen|gesamt)?summe|(ins)?gesamt"
    r"|mittelwert|somme|moyenne|suma|итого|всего|合計|合计|总计)\b:?"
)
_FEWEST_COUNTED_ROWS = 20


def read_table(text: TableText, reading: Reading, guess_label: bool = True) -> Dataset:
    with progress("Working out the table's layout"):
        text, separator_is_guessed = separated(text, reading)
        layout = find_layout(first_rows(text.rows(), reading.header), reading)
        if separator_is_guessed:
            require_plain_separator(text, layout)
        columns = choose_columns(layout, reading, guess_label)
        notes = header_notes(layout) if reading.header is None else []
    numeric = columns.inputs + columns.targets
    mark = reading.decimal or _decimal_mark(_data_rows(text, layout, []), layout, numeric, text.separator)
    skipped: list[Row] = []
    dataset = collect(text, _data_rows(text, layout, skipped), layout, columns, mark, reading, [])
    return dataclasses.replace(dataset, notes=(*notes, *_skip_notes(skipped, text.separator), *dataset.notes))


def collect(
    text: TableText,
    rows: Iterable[Row],
    layout: Layout,
    columns: Columns,
    mark: str,
    reading: Reading,
    notes: list[str],
) -> Dataset:
    """The numbers and labels in these columns of the rows."""
    inputs, label, targets, column_notes = columns
    numeric, lines = inputs + targets, max(map(text.content.count, b"\r\n"))
    require_memory(
        8 * lines * len(numeric), f"a table of {lines:,} rows and {len(numeric):,} columns", STREAMING_ADVICE
    )
    values = array.array("d")
    labels: list[str] = []
    spellings: dict[str, str] = {}
    blank = [index for index, name in enumerate(layout.names) if not name and not layout.values(index)]
    worded = sorted(set(range(len(layout.names))) - {*numeric, *blank})
    row_numbers = array.array("q")
    summaries: dict[int, tuple[int, str]] = {}  # by position, the column and cell that hold a word such as Total
    with progress("Reading the table", lines) as task:
        for row in rows:
            task.done = row.number
            cells = _padded(row, layout, blank)
            numbers = read_numbers([cells[index] for index in numeric], mark)
            if numbers is None:
                raise _bad_number(row.number, cells, layout, numeric, targets, mark)
            for index in worded:
                if _has_summary_word(cells[index]):
                    summaries[len(row_numbers)] = index, cells[index]
            values.extend(numbers)
            row_numbers.append(row.number)
            if label is not None:
                if (cell := cells[label]) not in spellings:
                    _check_label(cell, f"row {row.number}, {layout.column(label)}")
                labels.append(spellings.setdefault(cell, cell))  # one string a class
    if not values:
        raise CumulantNetError("the file holds no rows of numbers")

    table = np.frombuffer(values).reshape(-1, len(numeric))
    _refuse_summaries(table, summaries, row_numbers, layout)
    dataset = Dataset(table[:, : len(inputs)], input_names=layout.distinct_names(inputs))
    notes = notes + column_notes
    if targets:
        dataset = dataclasses.replace(
            dataset, targets=table[:, len(inputs) :], target_names=layout.distinct_names(targets)
        )
    elif label is not None:
        indices, class_names, label_notes = encode_labels(labels, layout.column(label), reading)
        dataset = dataclasses.replace(dataset, labels=indices, class_names=class_names)
        notes += label_notes
    notes += [] if reading.inputs else _counter_notes(dataset, inputs, layout, reading)
    return dataclasses.replace(dataset, notes=(*notes, *encoding_notes(text, spellings, layout.names)))


@functools.lru_cache(maxsize=4096)
def _has_summary_word(cell: str) -> bool:
    return _SUMMARY.search(cell) is not None


def _refuse_summaries(
    table: NDArray[np.float64], worded: dict[int, tuple[int, str]], row_numbers: Sequence[int], layout: Layout
) -> None:
    """A word alone counts only once and at the table's ends, since "average" may be a class. Sums count anywhere."""
    last, uses, start = len(table) - 1, Counter(worded.values()), 0
    for position, (index, cell) in worded.items():
        stands_alone = _SUMMARY.fullmatch(cell) and uses[index, cell] == 1 and position > last - 3
        if stands_alone or _is_sum(table[position], table[start:position], 2):
            raise CumulantNetError(
                f"row {row_numbers[position]}, {layout.column(index)}: {cell!r} looks like a summary of the rows "
                "above, not a sample; delete all such rows"
            )
        start = position + 1
    for position, others in ((last, table[:-1]), (0, table[1:])):
        if _is_sum(table[position], others, 2 if position in worded else 8):
            raise CumulantNetError(
                f"row {row_numbers[position]} holds the totals of the other rows, and is no sample; delete it"
            )


def _is_sum(row: NDArray[np.float64], others: NDArray[np.float64], fewest: int) -> bool:
    """In most columns, up to the rounding of a spreadsheet. A single column has to agree more closely."""
    if len(others) < fewest:
        return False
    with np.errstate(all="ignore"):
        agrees = np.isclose(others.sum(0), row, rtol=2e-3 if len(row) > 1 else 1e-6, atol=0)
    stands_out = (row > others.max(0)) | (row < others.min(0))
    return bool(2 * (agrees & stands_out).sum() > np.count_nonzero(row))


def _counter_notes(dataset: Dataset, inputs: Sequence[int], layout: Layout, reading: Reading) -> list[str]:
    """A column that counts up under another heading may be a time. It is refused where it gives the answers away."""
    samples, labels, targets = dataset.samples, dataset.labels, dataset.targets
    if len(samples) < _FEWEST_COUNTED_ROWS or len(inputs) == 1:
        return []
    if labels is not None:
        is_sorted = 0 < int(np.count_nonzero(np.diff(labels))) < min(2 * len(dataset.class_names), len(labels) / 2)
    else:
        is_sorted = targets is not None and len(set(np.sign(np.diff(targets[:, 0]))) - {0}) == 1
    kept, notes = {find_column(name, layout, "--keep") for name in reading.keep}, []
    for position in np.flatnonzero(samples[1] == samples[0] + 1).tolist():
        if (index := inputs[position]) not in kept and (np.diff(samples[:, position]) == 1).all():
            notes.append(f"{layout.column(index)} counts the rows; pass --ignore {index + 1}, or --keep {index + 1}")
            if is_sorted or (not layout.names[index] and not index and samples[0, position] in (0, 1)):
                raise CumulantNetError(f"{notes[-1]} if it is a measurement")
    return notes


def _check_label(cell: str, place: str) -> None:
    if is_missing(name := tidy(unquoted(cell))):
        advice = f"; if {name!r} is a class, give it another name" if name else ""
        raise CumulantNetError(f"{place}: the label is missing{advice}")


def encoding_notes(text: TableText, labels: Iterable[str], columns: Sequence[str] = ()) -> list[str]:
    """Show what a file that is not UTF-8 was read as, and refuse where a guess would merge classes."""
    if text.is_utf8:
        return []
    spellings: dict[str, str] = {}
    for label in labels:
        first = spellings.setdefault(tidy(label), label)
        if text.has_guessed_code_page and first.count("\xa0") != label.count("\xa0"):
            raise CumulantNetError(
                f"the labels {first!r} and {label!r} are one class if the file is {text.encoding}, "
                "but that is a guess; pass --encoding"
            )
    shown = {"classes": sorted(spellings, key=lambda name: (name.isascii(), name))}
    shown["columns"] = [name for name in columns if not name.isascii()]
    found = " and ".join(f"the {what} {listing(names)}" for what, names in shown.items() if names)
    advice = "; if that is wrong, pass --encoding" if text.has_guessed_code_page else ""
    return [f"the file is not UTF-8, and was read as {text.encoding}{', with ' + found if found else ''}{advice}"]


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
    for row in tracked(rows, "Looking for the decimal mark in the rows"):
        cells = [row.cells[index] if index < len(row.cells) else "" for index in inputs]
        joined = "".join(cells)
        if joined.isascii() and "." not in joined and "," not in joined:
            continue
        for index, cell in zip(inputs, cells, strict=True):
            point, comma = read_number(cell, "."), read_number(cell, ",")
            if (point is None) != (comma is None):
                return "." if comma is None else ","
            if point != comma and unclear is None and ("," in cell or separator != ","):
                unclear = f"row {row.number}, {layout.column(index)}: {cell!r} may be {point:g} or {comma:g}"
    if unclear:
        raise CumulantNetError(f"{unclear}; pass --decimal point or --decimal comma")
    return "."


def _bad_number(
    number: int, cells: Sequence[str], layout: Layout, numeric: Sequence[int], targets: Sequence[int], mark: str
) -> CumulantNetError:
    index = next(index for index in numeric if read_number(cells[index], mark) is None)
    cell, ignore = cells[index], f"leave the column out with --ignore {index + 1}"
    shown, is_text = repr(cell[:60]), layout.holds_text(index)
    words = [word for at, word in enumerate(cells) if _SUMMARY.fullmatch(word) and layout.values(at).count(word) < 2]
    if words and not is_text:
        problem = f"{words[0]!r} looks like a summary of the rows above, not a sample; delete all such rows"
    elif not cell and not layout.values(index):
        problem = f"the value is missing; if all are, {ignore}"
    elif is_missing(cell) or SPREADSHEET_ERROR.fullmatch(cell):
        problem = f"the value is missing{f' ({shown})' * bool(cell)}; fill it in, delete the row, or {ignore}"
    elif is_number(cell):
        problem = f"{shown} does not fit the file's decimal {DECIMAL_MARKS[mark]}"
    elif is_date(cell):
        problem = f"{shown} is a date or a time; turn it into a number, such as days since a start, or {ignore}"
    elif has_unit(cell):
        problem = f"{shown} is not a number; take off its unit, or {ignore}"
    elif is_text and index in targets:
        problem = f"{shown} is not a number; for classes use --label"
    elif is_text:
        problem = f"{shown} is text; give each category a column of 0 and 1 (pandas.get_dummies), or {ignore}"
    elif layout.header and number == layout.sample[0].number and not any(map(is_number, cells)):
        problem = f"{shown} is not a number; if this row names the columns, pass --header {number}"
    else:
        problem = f"{shown} is not a finite number"
    return CumulantNetError(f"row {number}, {layout.column(index)}: {problem}")


def _skip_notes(skipped: Sequence[Row], separator: str) -> list[str]:
    rows = sorted(skipped)
    notes = [f"skipped row {row.number}, which is no data: {separator.join(row.cells)[:60]!r}" for row in rows[:3]]
    if len(rows) > 3:
        notes.append(f"also skipped the rows {listing([row.number for row in rows[3:]])}")
    return notes
