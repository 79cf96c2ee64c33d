"""What every reader of a user's file returns, and how labels become classes. Loads no torch."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError

# The names under which labels are found without being asked for, the likeliest first.
LABEL_NAMES = ("label", "labels", "class", "classes", "target", "targets", "category", "y")
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,30})(?:[.,]0*)?")
_DECIMAL = re.compile(r"[+-]?\d*[.,]?\d+(?:[eE][+-]?\d{1,2})?")
_MISSING = {"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"}


@dataclass(frozen=True)
class Dataset:
    """Samples (count, inputs) and, if there are labels, each sample's index into `class_names`.

    In place of labels there may be `targets` (count, outputs), the values to regress on.
    `notes` tell the user of everything in the file that was skipped or guessed.
    """

    samples: NDArray[Any]
    labels: NDArray[np.int64] | None = None
    class_names: tuple[str, ...] = ()
    input_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    targets: NDArray[np.float64] | None = None
    target_names: tuple[str, ...] | None = None

    def rows(self, chosen: NDArray[np.bool_]) -> "Dataset":
        return replace(
            self,
            samples=self.samples[chosen],
            labels=None if self.labels is None else self.labels[chosen],
            targets=None if self.targets is None else self.targets[chosen],
        )


@dataclass(frozen=True)
class Reading:
    """Which parts of a file are wanted, and how its text is written. What is None is worked out from the file.

    `inputs` are the columns of a trained model, in its order. `header` is a line of the file, or 0 if there is none.
    An empty `separator` means one column.
    """

    label: str | None = None
    ignore: Sequence[str] = ()
    inputs: Sequence[str] | None = None
    decimal: str | None = None
    targets: Sequence[str] = ()
    separator: str | None = None
    header: int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.label is not None and self.targets:
            raise CumulantNetError("give --label for classes or --target for regression, not both")


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents, single spaces, no invisible marks."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\u2060\ufeff]", "", text)).split())


def loose(name: str) -> str:
    """A name without its letter case and word separators."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", tidy(name)).casefold())


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    """The positions of `wanted` among `names`: exact matches if there are any, else loose ones."""
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if name and loose(name) == loose(wanted)]


def listing(names: Sequence[object], most: int = 12) -> str:
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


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
        return text.replace(",", ".")
    return text


def encode_labels(labels: Sequence[str], origin: str) -> tuple[NDArray[np.int64], tuple[str, ...], list[str]]:
    """Class indices, sorted class names and notes. Numbers sort by value."""
    name_of = {label: class_name(label) for label in dict.fromkeys(labels)}
    names = sorted(set(name_of.values()))
    if all(_DECIMAL.fullmatch(name) for name in names):
        names.sort(key=lambda name: float(name.replace(",", ".")))
    if len(names) > max(20, len(labels) // 2):
        raise CumulantNetError(
            f"{origin} has {len(names)} different values in {len(labels)} rows, so it does not hold "
            "class labels; name the labels with --label"
        )
    first_spelling: dict[str, str] = {}
    notes = [
        f"{first!r} and {name!r} look alike, and count as two classes"
        for name in names
        if (first := first_spelling.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name))
        != name
    ]
    position = {name: index for index, name in enumerate(names)}
    return np.array([position[name_of[label]] for label in labels], dtype=np.int64), tuple(names), notes
