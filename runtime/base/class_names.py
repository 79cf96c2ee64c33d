"""Labels as text: which spellings name one class, and which labels are no classes at all. Loads no torch."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,30})(?:[.,]0*)?")
_DECIMAL = re.compile(r"[+-]?(?:\d*+[.,])?\d++(?:[eE][+-]?\d{1,2})?")
# Grades and ratings have up to this many values.
FEW_CLASSES = 20


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents, single spaces, no invisible marks."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\u2060\ufeff]", "", text)).split())


def folded(name: str) -> str:
    """A name without its letter case and spacing. A dash or underscore counts as a space only between two words."""
    return re.sub(r" |(?<=[^\W\d_])[_-](?=[^\W\d_])", "", unicodedata.normalize("NFKC", tidy(name)).casefold())


def class_name(label: str) -> str:
    """Labels that spell one number, such as 1, 1.0 and 1.000e+00, name one class."""
    text = tidy(label)
    signed = text.replace("\u2212", "-")
    if whole := _WHOLE_NUMBER.fullmatch(signed):
        return str(int(whole[1]))
    if _DECIMAL.fullmatch(signed):
        value = float(signed.replace(",", "."))
        if value.is_integer():
            # Not a code such as 1E3.
            return str(int(value)) if "." in text or "," in text else text
        return signed.replace(",", ".")
    return text


def numeric_values(names: Sequence[str]) -> list[float] | None:
    """The values of class names, if all of them are numbers."""
    return [float(name.replace(",", ".")) for name in names] if all(map(_DECIMAL.fullmatch, names)) else None


def positions_among(labels: Iterable[str], names: Sequence[str]) -> list[int | None]:
    """The class that each label names: as it is spelt, or else in another spelling or letter case that only one has."""
    spellings: list[Callable[[str], str]] = [str, class_name, lambda text: class_name(text).casefold()]
    tables: list[dict[str, list[int]]] = [defaultdict(list) for _ in spellings]
    for position, name in enumerate(names):
        for spell, table in zip(spellings, tables, strict=True):
            table[spell(name)].append(position)

    def find(label: str) -> int | None:
        found = (table[spell(label)] for spell, table in zip(spellings, tables, strict=True))
        return next((positions[0] for positions in found if len(positions) == 1), None)

    return [find(label) for label in labels]


def look_measured(values: Sequence[float], counts: Sequence[int]) -> bool:
    """Whether these sorted, distinct labels look like measurements. `counts` are the rows that each has."""
    singles = sum(count == 1 for count in counts)
    if not all(float(value).is_integer() for value in values):
        return len(values) > FEW_CLASSES or (len(values) > 4 and 2 * singles > len(values))
    is_numbering = len(values) > 0 and values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    return len(values) > FEW_CLASSES and (not is_numbering or 10 * singles > len(values))
