"""Weka's ARFF, dense or sparse, as liac-arff parses it."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

import arff

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet.runtime.base.class_names import tidy
from cumulantnet.runtime.io.dataset import LABEL_NAMES, Dataset, Reading, loose, matches
from cumulantnet.runtime.io.table_layout import Layout, choose_columns, first_rows
from cumulantnet.runtime.io.table_text import MOST_COLUMNS, Row, TableText
from cumulantnet.runtime.io.tables import collect

_VALUE = r"""\s*+(?:"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[^\s,{}"']++)\s*+"""
_ATTRIBUTE = re.compile(
    rf"""@attribute\s++(?P<name>{_VALUE})(?:(?P<values>\{{(?:{_VALUE},)*+{_VALUE}\}})\s*+(?:%.*)?"""
    r"|(?P<type>numeric|real|integer|string|date)\b.*)",
    re.IGNORECASE,
)


def is_arff(text: TableText) -> bool:
    lines = (line.strip() for line in text.lines())
    first = next((line for line in lines if line and not line.startswith("%")), "")
    return re.match(r"@relation\s", first, re.IGNORECASE) is not None


def read_arff(text: TableText, reading: Reading) -> Dataset:
    for option in ("decimal", "separator", "header"):
        if getattr(reading, option) is not None:
            raise CumulantNetError(f"--{option} is for CSV and the like, and this is an ARFF file")
    parser = _Parser(text)
    rows = parser.rows()
    head = first_rows(rows)
    layout = Layout(None, [tidy(name) for name, _ in parser.attributes], head)
    notes = []
    is_named = any(loose(name) in LABEL_NAMES[:-1] for name in layout.names)
    if reading.label is None and not reading.targets and not is_named and _last_is_free(parser, layout, reading):
        reading = dataclasses.replace(reading, label=layout.names[-1] or "-1")
        notes.append(f"the labels are in {layout.column(len(layout.names) - 1)}, the last attribute")
    return collect(text, itertools.chain(head, rows), layout, choose_columns(layout, reading), ".", reading, notes)


def _last_is_free(parser: "_Parser", layout: Layout, reading: Reading) -> bool:
    """Weka takes the last attribute for the class, if it is nominal."""
    spoken_for = [*reading.ignore, *(reading.inputs or ())]
    numbers = {"-1", str(len(layout.names))}
    is_nominal = isinstance(parser.attributes[-1][1], list)
    return is_nominal and not numbers & set(reading.ignore) and not matches(layout.names[-1], spoken_for)


class _Parser:
    """The library's attributes and rows, with their line numbers, and its errors as refusals."""

    def __init__(self, text: TableText) -> None:
        self._number = 0
        self._lines = text.lines()
        self.attributes: list[tuple[str, Any]] = []

    def rows(self) -> Iterator[Row]:
        try:
            parsed = arff.load(self._prepared_lines(), return_type=arff.DENSE_GEN)
            self.attributes = parsed["attributes"]
            require_at_most(len(self.attributes), MOST_COLUMNS, "the number of attributes")
            for values in parsed["data"]:
                yield Row(self._number, ["?" if value is None else str(value) for value in values])
        except (arff.ArffException, ValueError, IndexError) as error:
            raise CumulantNetError(f"row {self._number} is not valid ARFF: {_cause(error)}") from error

    def _prepared_lines(self) -> Iterator[str]:
        for line in self._lines:
            self._number += 1
            start = line.lstrip()[:10].lower()
            if start.startswith("@relation"):
                yield "@relation table"
            elif start == "@attribute":
                yield self._declaration(line.strip())
            else:
                yield line.strip()

    def _declaration(self, line: str) -> str:
        """The library would cut an integer attribute's 1.5 to 1, and takes exponential time over a faulty list."""
        found = _ATTRIBUTE.fullmatch(line)
        if not found:
            raise CumulantNetError(
                f"row {self._number} is not valid ARFF: an attribute needs a name and then numeric, string, date "
                "or {a, list}; quote what holds a space"
            )
        # The cells stay text, so that all tables have one reader of numbers.
        return f"@attribute {found['name'].strip()} {found['values'] or 'string'}"


def _cause(error: Exception) -> str:
    causes = {
        arff.BadNominalValue: "a value is not in its attribute's list",
        arff.BadDataFormat: "it does not have one value for each attribute",
        arff.BadAttributeName: "two attributes have this name",
    }
    return causes.get(type(error), "the file needs @relation, @attribute lines, @data, and then values between commas")
