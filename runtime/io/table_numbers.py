"""Numbers as people write them: either decimal mark, thousands separators, typographic signs."""

import math
import re
from collections.abc import Sequence

DECIMAL_MARKS = {".": "point", ",": "comma"}
TRUTH_VALUES = {"true": 1.0, "false": 0.0}

# Typographic minus signs, spaces and apostrophes, and the full-width forms of East Asian keyboards.
_PLAIN = {
    **{code + 0xFEE0: code for code in range(0x21, 0x7F)},
    **dict.fromkeys((0x2212, 0x2013), ord("-")),
    **dict.fromkeys((0xA0, 0x2009, 0x202F), ord(" ")),
    0x2019: ord("'"),
    **dict.fromkeys((0x200B, 0x200E, 0x200F, 0x2060, 0xFEFF)),
}
_GRAMMAR = {
    mark: re.compile(
        rf"[+-]?(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
        rf"|[+-]?[1-9]\d{{0,2}}(?P<separator>[{other} '])\d{{3}}(?:(?P=separator)\d{{3}})*(?:[{mark}]\d*)?"
    )
    for mark, other in (".,", ",.")
}


_DATE = re.compile(
    r"\d{4}([-/.])\d\d?\1\d|\d\d?([-/.]) ?\d\d?\2 ?(\d\d|\d{4})\b|\d{4}-[01]\d$|\d\d?:\d\d"
    r"|(\d\d?\W{0,2})?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W{1,2}\d",
    re.IGNORECASE,
)
_WITH_UNIT = re.compile(r"[-+]?(?:[^\w\s]|[A-Z]{3} )? ?[-+]?\d[\d.,' ]*+[^\d]{0,8}")


def is_date(cell: str) -> bool:
    """Or a time of day."""
    return _DATE.match(cell) is not None and not is_number(cell)


def has_unit(cell: str) -> bool:
    """As in 5 cm, 12% or $1,200."""
    return _WITH_UNIT.fullmatch(cell) is not None and not is_number(cell)


def read_number(cell: str, mark: str) -> float | None:
    """The value of a cell under this decimal mark, or None if it is no finite number."""
    text = (cell if cell.isascii() else cell.translate(_PLAIN)).strip()
    found = _GRAMMAR[mark].fullmatch(text)
    if not found:
        return TRUTH_VALUES.get(text.lower())
    if found["separator"]:
        text = text.replace(found["separator"], "")
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return read_number(cell, ".") is not None or read_number(cell, ",") is not None


def read_numbers(cells: Sequence[str], mark: str) -> list[float] | None:
    """The values of a row, or None if a cell is no finite number."""
    joined = "\0".join(cells)
    if "_" not in joined and (mark == "." or "." not in joined):
        try:
            plain = cells if mark == "." else joined.replace(",", ".").split("\0")
            values = list(map(float, plain))
            if math.isfinite(sum(values)):
                return values
        except ValueError:
            pass
    values = [value for cell in cells if (value := read_number(cell, mark)) is not None]
    return values if len(values) == len(cells) else None
