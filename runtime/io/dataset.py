"""What every reader of a user's file returns, and how labels become classes. Loads no torch."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.class_names import FEW_CLASSES, class_name, look_measured, numeric_values, tidy

# The names under which labels are found without being asked for, the likeliest first.
LABEL_NAMES = ("label", "labels", "class", "classes", "target", "targets", "category", "y")
SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "space": " ", "pipe": "|", "none": ""}
_QUOTES = "\"'\u00ab\u00bb\u2018-\u201e"
_QUOTED = re.compile(f"(?s)[{_QUOTES}](.*)[{_QUOTES}]")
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
    sample_shape: tuple[int, ...] | None = None  # in the file, where it has arrays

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
    An empty `separator` means one column. With `classes_are_known`, a model vouches that the labels are classes.
    `keep` names columns that are inputs although they seem to number the rows.
    """

    label: str | None = None
    ignore: Sequence[str] = ()
    inputs: Sequence[str] | None = None
    decimal: str | None = None
    targets: Sequence[str] = ()
    separator: str | None = None
    header: int | None = None
    encoding: str | None = None
    classes_are_known: bool = False
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.label is not None and self.targets:
            raise CumulantNetError("give --label for classes or --target for regression, not both")


def loose(name: str) -> str:
    """A name without its letter case and word separators."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", tidy(name)).casefold())


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    return finder(names)(wanted)


def finder(names: Sequence[str]) -> Callable[[str], list[int]]:
    """Gives the positions of a name among `names`: exact matches if there are any, else loose ones."""
    exact, similar = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names):
        exact[name].append(index)
        if name:
            similar[loose(name)].append(index)
    return lambda wanted: exact[wanted] or similar[loose(wanted)]


def listing(names: Sequence[object], most: int = 12) -> str:
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def unquoted(text: str) -> str:
    """Without the quotation marks that a CSV reader leaves: single, typographic or doubled ones."""
    found = _QUOTED.fullmatch(text.strip())
    return found[1] if found else text


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def encode_labels(
    labels: Sequence[str], origin: str, reading: Reading
) -> tuple[NDArray[np.int64], tuple[str, ...], list[str]]:
    """Class indices, sorted class names and notes. Numbers sort by value."""
    name_of = {label: class_name(unquoted(label)) for label in dict.fromkeys(labels)}
    names = sorted(set(name_of.values()))
    if values := numeric_values(names):
        names = [name for _, name in sorted(zip(values, names, strict=True))]
    position = {name: index for index, name in enumerate(names)}
    indices = np.array([position[name_of[label]] for label in labels], dtype=np.int64)
    notes = [] if reading.classes_are_known else _doubts(names, np.bincount(indices).tolist(), origin, reading)
    first_spelling: dict[str, str] = {}
    alike = [
        f"{first!r} and {name!r} look alike, and count as two classes"
        for name in names
        if (first := first_spelling.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name))
        != name
    ]
    return indices, tuple(names), notes + alike


def _doubts(names: Sequence[str], counts: Sequence[int], origin: str, reading: Reading) -> list[str]:
    """Refuse labels that are hardly classes, and note those that may be none."""
    values = numeric_values(names)
    finding = f"{origin} has {len(names)} different values in {sum(counts)} rows"
    if len(names) > max(FEW_CLASSES, sum(counts) // 2):
        regression = ", or use --target for regression" if values else ""
        raise CumulantNetError(f"{finding}, so it does not hold class labels; name the labels with --label{regression}")
    if not values or not look_measured(values, counts):
        return []
    finding += ", which look like measurements; for regression pass --target"
    if reading.label is None and len(names) > FEW_CLASSES and 4 * counts.count(1) > len(names):
        raise CumulantNetError(f"{finding}, and for classes --label")
    return [finding]
