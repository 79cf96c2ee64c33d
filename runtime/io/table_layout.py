"""Where a table's header and data start, and which of its columns hold labels and inputs."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import NamedTuple

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.class_names import FEW_CLASSES, tidy
from cumulantnet.runtime.io.dataset import LABEL_NAMES, Reading, finder, is_missing, listing, loose, unquoted
from cumulantnet.runtime.io.table_numbers import TRUTH_VALUES, has_unit, is_date, is_number, read_number, read_numbers
from cumulantnet.runtime.io.table_text import Row

_FIRST_ROWS = 200
# Of a wide table, fewer rows tell as much.
_FEWEST_FIRST_ROWS, _FIRST_CELLS = 8, 100_000
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(id|no|nr|#)\W?|id[\W_].*|index|idx|row(_?(id|num|number|names?))?|unnamed: 0.*)"
    r"|.*[a-z](Id|ID|No|Nr)"
)
# These name a numbering only if the column counts up: the sample, the number, and so on.
_COUNTER = re.compile(r"(?i)n|.*(id|index|num|number|nummer|sample|case|obs|observation|record|patient|subject|serial)")
SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]?|#{3,}")


@dataclass(frozen=True)
class Layout:
    """`names` has one entry a column, empty where the column has no name. `sample` is the first data."""

    header: Row | None
    names: list[str]
    sample: list[Row]

    def column(self, index: int) -> str:
        name = self.names[index] if index < len(self.names) else ""
        return f"column {index + 1} ({name!r})" if name else f"column {index + 1}"

    @functools.cached_property
    def find(self) -> Callable[[str], list[int]]:
        return finder(self.names)

    def distinct_names(self, columns: Sequence[int]) -> tuple[str, ...] | None:
        names = tuple(self.names[index] for index in columns)
        return names if all(names) and len(set(names)) == len(names) else None

    def values(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.sample if index < len(row.cells) and row.cells[index]]

    def holds_text(self, index: int) -> bool:
        values = [value for value in self.values(index) if not is_missing(value)]
        return 2 * sum(map(is_number, values)) < len(values)


class Columns(NamedTuple):
    """Positions in a row, from 0."""

    inputs: list[int]
    label: int | None
    targets: list[int]
    notes: list[str]


def is_comment(row: Row) -> bool:
    """A row that starts with #, unless it is data with a label like #f00 or an error like #N/A."""
    first, *rest = row.cells
    if not first.startswith("#") or (SPREADSHEET_ERROR.fullmatch(first) and rest):
        return False
    return not (first[1:2].strip() and any(map(is_number, rest)))


def first_rows(rows: Iterable[Row], header: int | None = None) -> list[Row]:
    """Enough rows to judge the table by. Comments, and rows down to a given header, do not count."""
    head, counted, cells = [], 0, 0
    for row in rows:
        head.append(row)
        if row.number > (header or 0) and not is_comment(row):
            counted, cells = counted + 1, cells + len(row.cells)
        if counted == _FIRST_ROWS or (counted >= _FEWEST_FIRST_ROWS and cells >= _FIRST_CELLS):
            break
    return head


def find_layout(head: Sequence[Row], reading: Reading) -> Layout:
    """Tell titles, header and data apart, from the first rows of the file."""
    if reading.header is not None:
        return _given_layout(head, reading.header)
    start = _first_data_row(head)
    data = [row for row in head[start:] if not is_comment(row)]
    width = _usual_width(data)
    wanted = {
        *LABEL_NAMES,
        *(loose(name) for name in (reading.label, *reading.targets) if name and not is_number(name)),
    }

    def names_labels(row: Row) -> bool:
        return any(loose(cell) in wanted for cell in _header_cells(row))

    filled = sum(map(bool, next(row for row in data if len(row.cells) == width).cells))
    candidates = [
        row
        for row in head[:start]
        if sum(map(bool, row.cells)) >= max(filled - 1, min(filled, 2))
        and not (is_comment(row) and (row is not head[start - 1] or len(row.cells) != width))
    ]
    candidates.sort(key=lambda row: (not names_labels(row), is_comment(row), len(row.cells) < width))
    header = candidates[0] if candidates else None
    if header is None and len(data) > 1 and _is_numeric_header(data, wanted):
        header = data[0]
    if header is None:
        return Layout(None, [""] * width, data)
    return _below(header, head, data, width)


def _given_layout(head: Sequence[Row], line: int) -> Layout:
    header = next((row for row in head if row.number == line), None)
    if line and header is None:
        raise CumulantNetError(f"--header {line}: that row is blank, or the file ends before it")
    data = [row for row in head if row.number > line and not is_comment(row)]
    if not data:
        raise CumulantNetError("the file holds no rows of numbers")
    width = _usual_width(data)
    return _below(header, head, data, width) if header else Layout(None, [""] * width, data)


def _usual_width(data: Sequence[Row]) -> int:
    return mode(sorted((len(row.cells) for row in data), reverse=True))


def _below(header: Row, head: Sequence[Row], data: Sequence[Row], width: int) -> Layout:
    names = [tidy(unquoted(cell)) for cell in _header_cells(header)]
    if len(names) == width - 1 and _are_row_names([row.cells[0] for row in data]):
        names.insert(0, "")  # R writes no heading over its row names.
    below = [row for row in head if row.number > header.number and not is_comment(row)]
    return Layout(header, names + [""] * (width - len(names)), below)


def _header_cells(row: Row) -> list[str]:
    """numpy.savetxt writes the header as a comment."""
    first = row.cells[0].removeprefix("#").strip()
    return [first or row.cells[0], *row.cells[1:]]


def _first_data_row(head: Sequence[Row]) -> int:
    """The first row that looks like the last ones, or that is faulty data and must not pass for a title."""
    numeric = [row for row in head[-20:] if any(map(is_number, row.cells)) and not is_comment(row)]
    if not numeric:
        raise CumulantNetError("the file holds no rows of numbers" if head else "the file is empty")
    usual_cells = mode(sum(map(bool, row.cells)) for row in reversed(numeric))
    usual_numbers = mode(sum(map(is_number, row.cells)) for row in reversed(numeric))

    def is_data(row: Row) -> bool:
        cells, numbers = sum(map(bool, row.cells)), sum(map(is_number, row.cells))
        missing = sum(is_missing(cell) for cell in row.cells if cell)
        is_full = cells >= usual_cells and (2 * numbers >= usual_numbers or numbers + missing >= usual_numbers)
        return (is_full or numbers == cells > 1) and not is_comment(row)

    start = next((index for index, row in enumerate(head) if is_data(row)), head.index(numeric[0]))
    labels = {entry for row in head[start:] if is_data(row) for entry in enumerate(row.cells[:1] + row.cells[-1:])}
    while start and any(map(is_number, (cells := head[start - 1].cells))):
        if not any(entry in labels and not is_number(entry[1]) for entry in enumerate([cells[0], cells[-1]])):
            break
        start -= 1
    return start


def _is_numeric_header(data: Sequence[Row], label_names: set[str]) -> bool:
    """Columns named by numbers, as wavelengths are, or as pandas numbers them."""
    first, *rest = data
    later = {cell for row in rest for cell in row.cells}
    if any(loose(cell) in label_names - {"y"} and cell not in later for cell in first.cells):
        return True
    if _heads_a_column_of_classes(first, rest):
        return True
    cells = first.cells[1:] if not first.cells[0] else first.cells
    counts_up = len(cells) > 2 and cells == [str(index) for index in range(len(cells))]
    return counts_up and not all(cell.isdigit() for cell in rest[0].cells)


def _heads_a_column_of_classes(first: Row, rest: Sequence[Row]) -> bool:
    """A word that no later row repeats, beside rising numbers that each lie outside the range of their column."""
    if len(rest) < _FEWEST_FIRST_ROWS - 1 or any(len(row.cells) != len(first.cells) for row in rest):
        return False
    numbers = []
    for cell, column in zip(first.cells, zip(*(row.cells for row in rest), strict=True), strict=True):
        value, values = read_number(cell, "."), read_numbers(column, ".")
        if value is None and (cell in column or 2 * len(set(column)) > len(column)):
            return False
        if value is not None:
            if values is None or min(values) <= value <= max(values):
                return False
            numbers.append(value)
    return 1 < len(numbers) < len(first.cells) and numbers == sorted(set(numbers))


def header_notes(layout: Layout) -> list[str]:
    """What was guessed about the first row, unless it is plainly names."""
    if layout.header is None:
        number = layout.sample[0].number
        return [f"row {number} is taken for a sample; if it names the columns, pass --header {number}"]
    cells = layout.header.cells
    if any(map(is_number, cells)):
        doubt = "it holds numbers"
    elif repeated := [cell for index, cell in enumerate(cells) if cell in _values_of_samples(layout, index)]:
        doubt = f"{repeated[0]!r} is also a value in its column"
    else:
        return []
    return [
        f"row {layout.header.number} is taken for the header, although {doubt}; if it is a sample, pass --header none"
    ]


def _values_of_samples(layout: Layout, index: int) -> set[str]:
    heading = layout.header and layout.header.cells
    return {cell for row in layout.sample if row.cells != heading for cell in row.cells[index : index + 1] if cell}


def _are_row_names(values: Sequence[str]) -> bool:
    distinct = len(set(values)) == len(values)
    return distinct and (all(map(str.isdigit, values)) or not any(map(is_number, values)))


def find_column(wanted: str, layout: Layout, option: str) -> int:
    """A column by its name or, failing that, by its number from 1; negative numbers count from the end."""
    found = layout.find(wanted)
    if len(found) > 1:
        raise CumulantNetError(
            f"{option} {wanted!r} could be {' or '.join(map(layout.column, found))}; give its number"
        )
    if found:
        return found[0]
    width = len(layout.names)
    if re.fullmatch(r"-?[0-9]{1,9}", wanted) and 1 <= abs(int(wanted)) <= width:
        return int(wanted) - 1 if int(wanted) > 0 else width + int(wanted)
    known = f"the columns are {listing(layout.names)}" if any(layout.names) else "the columns have no names"
    raise CumulantNetError(f"{option} {wanted!r} is no column: {known}, numbered 1 to {width}")


def choose_columns(layout: Layout, reading: Reading, guess_label: bool = True) -> Columns:
    notes = []
    ignored = {find_column(name, layout, "--ignore") for name in reading.ignore}
    label = None if reading.label is None else find_column(reading.label, layout, "--label")
    targets = [find_column(name, layout, "--target") for name in reading.targets]
    if label in ignored:
        raise CumulantNetError(f"--label and --ignore both name {layout.column(label)}")
    taken = set(ignored)
    for index in targets:
        if index in taken:
            both = "--target and --ignore both name" if index in ignored else "--target twice names"
            raise CumulantNetError(f"{both} {layout.column(index)}")
        taken.add(index)
    free = [
        index
        for index, name in enumerate(layout.names)
        if index not in taken and index != label and (name or layout.values(index))
    ]
    inputs = _model_columns(layout, free, reading.inputs) if reading.inputs and any(layout.names) else None
    spoken_for = {*(inputs or ()), *(find_column(name, layout, "--keep") for name in reading.keep)}
    for index in [index for index in free if index not in spoken_for and _numbers_the_rows(layout, index, free[0])]:
        how = "only" if layout.names[index] else "has no heading and only"
        notes.append(f"{layout.column(index)} {how} names the rows, so it is no input; else pass --keep {index + 1}")
        free.remove(index)
    rest = sorted(set(free) - set(inputs or ()))
    if guess_label and not targets and label is None and (label := _guess_label(layout, rest)) is not None:
        notes.append(f"the labels are in {layout.column(label)}")
        rest.remove(label)
    if inputs is None:
        inputs = rest
        notes += [
            f"{layout.column(index)} is used as an input; if it only numbers the rows, pass --ignore"
            for index in inputs
            if index not in spoken_for and _IDENTIFIER.fullmatch(layout.names[index])
        ]
    elif rest:
        more = f" and {len(rest) - 12} more" if len(rest) > 12 else ""
        notes.append(f"the model does not use {', '.join(map(layout.column, rest[:12]))}{more}")
    if not inputs:
        raise CumulantNetError("no column is left for the inputs")
    return Columns(inputs, label, targets, notes)


def _numbers_the_rows(layout: Layout, index: int, first: int) -> bool:
    """By its heading and its first values. Joined tables count up more than once."""
    name = layout.names[index]
    is_identifier = _IDENTIFIER.fullmatch(name) or (not name and index == first and any(layout.names))
    if not (is_identifier or _COUNTER.fullmatch(name)):
        return False
    values = layout.values(index)
    numbers = [number for value in values if (number := read_number(value, ".")) is not None]
    steps_of_one = sum(later - earlier == 1 for earlier, later in itertools.pairwise(numbers))
    if steps_of_one >= max(0.8 * len(values), _FEWEST_FIRST_ROWS):
        return True
    are_whole = all(number.is_integer() for number in numbers) and 2 * len(numbers) >= sum(map(is_number, values))
    return bool(is_identifier) and are_whole and 0 < len(set(values)) == len(values)


def _model_columns(layout: Layout, free: Sequence[int], inputs: Sequence[str]) -> list[int]:
    find = finder([layout.names[index] for index in free])
    columns: dict[int, None] = {}
    for name in inputs:
        found = [free[position] for position in find(name)]
        if len(found) != 1 or found[0] in columns:
            problem = "is there more than once" if len(found) > 1 else "is missing"
            raise CumulantNetError(f"the model's input {name!r} {problem}; the columns are {listing(layout.names)}")
        columns[found[0]] = None
    return list(columns)


def _guess_label(layout: Layout, columns: Sequence[int]) -> int | None:
    named = [index for index in columns if loose(layout.names[index]) in set(LABEL_NAMES) - {"y"}]
    candidates = named or [index for index in columns if _holds_categories(layout, index)]
    if len(candidates) > 1:
        raise CumulantNetError(
            f"the labels could be in {' or '.join(map(layout.column, candidates[:5]))}; choose with --label"
        )
    if candidates:
        return candidates[0]
    # A column named y is as often a coordinate, and one of True and False an input.
    for index in columns:
        whole = (re.fullmatch(r"(?i)[+-]?\d+([.,]0*)?|true|false", value) for value in layout.values(index))
        if loose(layout.names[index]) == "y" and all(whole):
            return index
    truths = [index for index in columns if (cell := layout.values(index)[:1]) and cell[0].lower() in TRUTH_VALUES]
    return truths[0] if truths and truths in (columns[:1], columns[-1:]) else None


def _holds_categories(layout: Layout, index: int) -> bool:
    if not layout.holds_text(index):
        return False
    values = set(layout.values(index))
    return not all(map(is_date, values)) and not (len(values) > FEW_CLASSES and all(map(has_unit, values)))
