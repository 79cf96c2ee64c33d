"""`merge`: one description of the rows of many sites, joined by the names of their classes and columns."""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.class_names import class_name
from cumulantnet.runtime.io.dataset import listing, loose
from cumulantnet.runtime.statistics.estimation.frames import in_one_frame
from cumulantnet.runtime.statistics.estimation.group_sizes import with_groups_a_class
from cumulantnet.runtime.statistics.statistics import Statistics

Named = Sequence[tuple[str, Statistics]]

_MOST_PARTS = 100_000


def merge(
    parts: Iterable[Statistics],
    *,
    counts: Sequence[int | None] | None = None,
    rank: int | None = None,
    components: int | None = None,
) -> Statistics:
    """The statistics of all the parts' rows, in the first part's order of columns.

    Where each part has one group a class, so has the result; otherwise all groups are kept, or joined down to
    `components` a class. `rank` defaults to the parts' largest, and to none where the result is small without one.
    `counts` gives the rows of each part, with None for one that knows its own.
    """
    if not isinstance(parts, Iterable) or isinstance(parts, str):
        raise CumulantNetError(f"merge takes a list of Statistics, not {type(parts).__name__}")
    listed = itertools.islice(parts, _MOST_PARTS + 1)
    return merge_named([(f"parts[{at}]", part) for at, part in enumerate(listed)], counts, rank, components)


@torch.no_grad()
def merge_named(
    parts: Named, counts: Sequence[int | None] | None, rank: int | None, components: int | None
) -> Statistics:
    """Messages call each part by its name."""
    if len(parts) > _MOST_PARTS:
        raise CumulantNetError(f"the number of parts is above the limit of {_MOST_PARTS:,}; merge in several rounds")
    rank = None if rank is None else whole_number(rank, "rank")
    components = None if components is None else whole_number(components, "components")
    _require_alike(parts)
    rows, first = _row_counts(parts, counts), parts[0][1]
    weights = torch.cat([part.weights.cpu().double() * own for (_, part), own in zip(parts, rows, strict=True)])
    weights /= weights.sum()
    aligned = [
        part.whole.selected(_column_order(parts[0], (name, part))).to("cpu", torch.float64) for name, part in parts
    ]
    whole = in_one_frame(aligned, weights, rank, first.whole.width - first.cumulants.width)
    about: dict[str, Any] = {"input_names": first.input_names, "count": sum(rows)}
    if first.joint:
        stats = Statistics._for_regression(whole, weights, first.outputs, first.target_names, **about)
    else:
        labels, names = _classes(parts)
        stats = Statistics(whole, weights, _targets(parts, labels), labels, class_names=names, **about)
    if all(len(part.labels) == len(part.class_names) for _, part in parts) and components in (None, 1):
        return stats.by_class(whole.order)
    return stats if components is None else with_groups_a_class(stats, components)


def _require_alike(parts: Named) -> None:
    if not parts:
        raise CumulantNetError("there are no statistics to merge")
    first_name, first = parts[0]
    for name, part in parts:
        if not isinstance(part, Statistics):
            raise CumulantNetError(f"{name} must be Statistics, not {type(part).__name__}; cn.load reads a file")
        if part._unbiased:
            raise CumulantNetError(f"{name} holds k-statistics, which do not add up: estimate it without unbiased")
        if bool(part.joint) != bool(first.joint):
            numeric, labelled = (name, first_name) if part.joint else (first_name, name)
            raise CumulantNetError(f"{numeric} has the targets of a regression, but {labelled} has classes")
        if (order := part.cumulants.order) != first.cumulants.order:
            lower = min(order, first.cumulants.order)
            raise CumulantNetError(
                f"{first_name} has order {first.cumulants.order}, but {name} has order {order}: "
                f"cut them to the lower one with stats.truncated({lower}) or --input-order {lower}"
            )


def _row_counts(parts: Named, counts: Sequence[int | None] | None) -> list[int]:
    given = [None] * len(parts) if counts is None else list(counts) if isinstance(counts, Iterable) else []
    if len(given) != len(parts):
        raise CumulantNetError(f"counts must be a list with an entry for each of the {len(parts)} parts")
    rows = []
    for (name, part), count in zip(parts, given, strict=True):
        known = part.count if count is None else whole_number(count, f"the count of {name}")
        if known is None:
            raise CumulantNetError(
                f"{name} does not say how many rows it describes, as files of format version 1 do not: "
                "give the number in counts=[...] or with --count FILE=ROWS"
            )
        rows.append(known)
    return rows


def _column_order(first: tuple[str, Statistics], other: tuple[str, Statistics]) -> list[int]:
    """Where `other` has each of the first part's inputs, and then each of its numeric targets."""
    (one, wanted), (another, held) = first, other

    def positions(kind: str, names: Sequence[Sequence[str] | None], widths: Sequence[int]) -> list[int]:
        ours, theirs = names
        if ours is None or theirs is None:
            if ours != theirs:
                named, unnamed = (another, one) if ours is None else (one, another)
                raise CumulantNetError(f"{named} names its {kind}s, but {unnamed} does not, so they cannot be matched")
            if widths[0] != widths[1]:
                raise CumulantNetError(f"{one} has {widths[0]} {kind}s, but {another} has {widths[1]}")
        if ours == theirs:
            return list(range(widths[0]))
        assert ours is not None and theirs is not None
        for name, own in ((one, ours), (another, theirs)):
            if len(set(own)) < len(own):
                raise CumulantNetError(f"{name} gives two {kind}s one name, so they cannot be matched")
        extras = {one: sorted(set(ours) - set(theirs)), another: sorted(set(theirs) - set(ours))}
        if differences := [f"only {name} has {listing(extra)}" for name, extra in extras.items() if extra]:
            raise CumulantNetError(f"the {kind}s differ: {'; '.join(differences)}")
        place = {name: at for at, name in enumerate(theirs)}
        return [place[name] for name in ours]

    inputs = positions("input", (wanted.input_names, held.input_names), (wanted.cumulants.width, held.cumulants.width))
    if not wanted.joint:
        return inputs
    targets = positions("target", (wanted.target_names, held.target_names), (wanted.outputs, held.outputs))
    return inputs + [len(inputs) + at for at in targets]


def _classes(parts: Named) -> tuple[NDArray[Any], list[str]]:
    """Each group's label, and the names of the sorted labels. Labels are kept where the parts agree on them."""
    spelling: dict[str, str] = {}
    names: list[str] = []
    for part_name, part in parts:
        if len(set(part.class_names)) < len(part.class_names):
            raise CumulantNetError(f"{part_name} gives two classes one name, so they cannot be matched")
        # 1 and 1.0 are one class, unless they are text or a part tells them apart.
        keys = [name if part.labels.dtype.kind == "U" else class_name(name) for name in part.class_names]
        keys = keys if len(set(keys)) == len(keys) else list(part.class_names)
        own = [spelling.setdefault(key, name) for key, name in zip(keys, part.class_names, strict=True)]
        names += [own[index] for index in part.class_index.tolist()]
    _warn_of_lookalikes(list(spelling.values()))
    if len({part.labels.dtype.kind == "U" for _, part in parts}) == 1:
        labels = np.concatenate([part.labels for _, part in parts])
        pairs = set(zip(labels.tolist(), names, strict=True))
        if len(pairs) == len(spelling) == len(np.unique(labels)):
            return labels, [name for _, name in sorted(pairs)]
    try:
        ordered = sorted(spelling.values(), key=float)
    except ValueError:
        ordered = sorted(spelling.values())
    place = {name: at for at, name in enumerate(ordered)}
    return np.array([place[name] for name in names]), ordered


def _warn_of_lookalikes(names: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name in names:
        key = loose(name) if name[:1].isalpha() else name  # -1 and 1 do not look alike
        if (other := first.setdefault(key, name)) != name:
            message = f"{other!r} and {name!r} look alike, and count as two classes"
            warnings.warn(message, CumulantNetWarning, stacklevel=6)


def _targets(parts: Named, labels: NDArray[Any]) -> Tensor | None:
    """None for the usual coding, which follows the merged classes."""
    if all(part.own_targets is None for _, part in parts):
        return None
    first_name, first = parts[0]
    for name, part in parts:
        if part.outputs != first.outputs:
            raise CumulantNetError(f"{first_name} has {first.outputs} outputs, but {name} has {part.outputs}")
    targets = torch.cat([part.targets.cpu().double() for _, part in parts])
    ends = np.cumsum([len(part.labels) for _, part in parts])
    by_class: dict[Any, tuple[str, set[tuple[float, ...]]]] = {}
    for (name, part), own in zip(parts, np.split(labels, ends[:-1]), strict=True):
        for label in np.unique(own):
            found = set(map(tuple, part.targets[own == label].tolist()))
            if (earlier := by_class.setdefault(label, (name, found)))[1] != found:
                shown = part.class_names[int(part.class_index[own == label][0])]
                raise CumulantNetError(f"{earlier[0]} and {name} give the class {shown!r} different targets")
    return targets
