"""Columns are matched by name wherever both sides have names. Loads no torch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from cumulantnet._base.errors import CumulantNetError

Names = tuple[str, ...]


def checked_names(names: Any, argument: str, count: int | None = None, things: str = "") -> Names | None:
    """With a `count`, there must be one name for each of so many `things`."""
    if names is None:
        return None
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise CumulantNetError(f"{argument} must be a list of names, not {names!r}")
    checked = tuple(map(str, names))
    if count not in (None, len(checked)):
        raise CumulantNetError(f"there are {len(checked)} {argument.replace('_', ' ')} for {count} {things}")
    return checked


def column_names(table: Any) -> Names | None:
    """Those of a data frame, or the name of a series that is one column, if they are text."""
    return _if_text(table.columns if hasattr(table, "columns") else [table.name] if hasattr(table, "iloc") else [])


def entry_names(values: Any) -> Names | None:
    """Those along the last axis: a data frame's columns, or the index of a series that is one row."""
    return _if_text(values.columns if hasattr(values, "columns") else values.index if hasattr(values, "iloc") else [])


def matched(
    wanted: Sequence[str] | None,
    held: Sequence[str] | None,
    kind: str = "input",
    sides: tuple[str, str] = ("the model", "the data"),
) -> list[int] | None:
    """Where `held` has each wanted name. None if nothing moves: the names agree, or a side has none.

    Names that only one side has are refused. `sides` says in the message who wants and who holds.
    """
    if wanted is None or held is None or tuple(wanted) == tuple(held):
        return None
    for side, names in zip(sides, (wanted, held), strict=True):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise CumulantNetError(f"{side} gives two {kind}s one name, {repeated[0]!r}, so they cannot be matched")
    extras = sorted(set(wanted) - set(held)), sorted(set(held) - set(wanted))
    if differences := [f"only {side} has {quoted(own)}" for side, own in zip(sides, extras, strict=True) if own]:
        raise CumulantNetError(f"the {kind}s differ: {'; '.join(differences)}")
    place = {name: at for at, name in enumerate(held)}
    return [place[name] for name in wanted]


def quoted(names: Sequence[object], most: int = 12) -> str:
    """For a message. Control characters are escaped."""
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _if_text(names: Iterable[Any]) -> Names | None:
    listed = tuple(names)
    return tuple(map(str, listed)) if listed and all(isinstance(name, str) for name in listed) else None
