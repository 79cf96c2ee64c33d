"""`merge`: one description of the rows of many sites, joined by the names of their classes and columns."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.class_names import class_name, folded
from cumulantnet.runtime.base.names import Names, matched
from cumulantnet.runtime.statistics.disclosure import Provenance
from cumulantnet.runtime.statistics.estimation.joining import joined
from cumulantnet.runtime.statistics.estimation.subspaces import in_one_frame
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
    `counts` gives the rows of each part, with None for one that knows its own. Parts that hold the same
    estimate are refused, and so are classes that the parts spell differently.
    """
    if not isinstance(parts, Iterable) or isinstance(parts, str):
        raise CumulantNetError(f"merge takes a list of Statistics, not {type(parts).__name__}")
    listed = itertools.islice(parts, _MOST_PARTS + 1)
    return merge_named([(f"parts[{at}]", part) for at, part in enumerate(listed)], counts, rank, components)


@torch.no_grad()
def merge_named(
    parts: Named, counts: Sequence[int | None] | None, rank: int | None, components: int | None, distinct: bool = True
) -> Statistics:
    """Messages call each part by its name. Parts that are not `distinct` are batches of one table, and may repeat."""
    if len(parts) > _MOST_PARTS:
        raise CumulantNetError(f"the number of parts is above the limit of {_MOST_PARTS:,}; merge in several rounds")
    rank = None if rank is None else whole_number(rank, "rank")
    components = None if components is None else whole_number(components, "components")
    _require_alike(parts)
    if distinct:
        _require_distinct_rows(parts)
        _require_one_spelling(parts)
    rows, first = _row_counts(parts, counts), parts[0][1]
    weights = torch.cat([part.weights.cpu().double() * own for (_, part), own in zip(parts, rows, strict=True)])
    weights /= weights.sum()
    aligned = [_aligned(parts[0], part) for part in parts]
    provenance, targets = _provenance(aligned, rows), first.whole.width - first.cumulants.width
    wholes = [part.whole.to("cpu", torch.float64) for part in aligned]
    whole = in_one_frame(wholes, weights, rank, targets, bool(provenance.shares_scale))
    about: dict[str, Any] = {"input_names": first.input_names, "count": sum(rows)}
    if first.joint:
        stats = Statistics.for_regression(whole, weights, targets, first.target_names, **about)
    else:
        labels, names = _classes(parts)
        stats = Statistics(whole, weights, _targets(parts, labels), labels, class_names=names, **about)
    stats.provenance = provenance
    if all(len(part.labels) == len(part.class_names) for _, part in parts) and components in (None, 1):
        return stats.by_class(whole.order)
    return stats if components is None else joined(stats, most_groups=components)


def _provenance(parts: Sequence[Statistics], rows: Sequence[int]) -> Provenance:
    known = [part.provenance for part in parts]
    votes = [count * (1 if _shares_scale(part) else -1) for part, count in zip(parts, rows, strict=True)]
    extremes = (own.extremes or (None,) * len(part.weights) for part, own in zip(parts, known, strict=True))
    return Provenance(
        sources=tuple(sorted({source for own in known for source in own.sources})),
        sample_shape=next(filter(None, (own.sample_shape for own in known)), None),
        shares_scale=sum(votes) > 0,
        is_confidential=any(own.is_confidential for own in known),
        is_released=all(part.count is not None and part.disclosure() is None for part in parts),
        extremes=tuple(itertools.chain.from_iterable(extremes)),
    )


def _shares_scale(part: Statistics) -> bool:
    """Where a file does not say, directions that are orthonormal show that they were found in the data's own units."""
    if part.provenance.shares_scale is None and part.subspace:
        gram = part.subspace.basis.T @ part.subspace.basis
        return torch.allclose(gram, torch.eye(len(gram)).to(gram), atol=1e-5)
    return bool(part.provenance.shares_scale)


def _require_distinct_rows(parts: Named) -> None:
    holder: dict[str, str] = {}
    for name, part in parts:
        for source in part.provenance.sources:
            if source in holder:
                raise CumulantNetError(
                    f"{holder[source]} and {name} hold the same rows, which would count twice: "
                    "one is a copy of the other, or already went into it"
                )
            holder[source] = name


def _require_one_spelling(parts: Named) -> None:
    """Names that differ only in case or spacing are two classes only where one part has both."""
    holders: dict[str, dict[str, dict[str, None]]] = {}
    for name, part in parts:
        for own in part.class_names:
            holders.setdefault(folded(own), {}).setdefault(own, {})[name] = None
    for spellings in holders.values():
        for (one, here), (other, there) in itertools.combinations(spellings.items(), 2):
            if here.keys().isdisjoint(there):
                raise CumulantNetError(
                    f"{next(iter(here))} has the class {one!r} and {next(iter(there))} has {other!r}, which differ "
                    "only in case or spacing: spell them alike, or clearly differently, and estimate again"
                )


def _require_alike(parts: Named) -> None:
    if not parts:
        raise CumulantNetError("there are no statistics to merge")
    first_name, first = parts[0]
    shapes: dict[tuple[int, ...], str] = {}
    for name, part in parts:
        if not isinstance(part, Statistics):
            raise CumulantNetError(f"{name} must be Statistics, not {type(part).__name__}; cn.load reads a file")
        if part.provenance.is_unbiased:
            raise CumulantNetError(f"{name} holds k-statistics, which do not add up: estimate it without unbiased")
        if part.sample_shape and shapes.setdefault(part.sample_shape, name) and len(shapes) > 1:
            found = " and ".join(f"{owner} has samples of shape {shape}" for shape, owner in shapes.items())
            raise CumulantNetError(f"{found}: transpose them alike")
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


def _aligned(first: tuple[str, Statistics], other: tuple[str, Statistics]) -> Statistics:
    """`other`, with its inputs and numeric targets in the first part's order."""
    (one, wanted), (another, held) = first, other

    def require_match(kind: str, ours: Names | None, theirs: Names | None, widths: tuple[int, int]) -> None:
        if (ours is None) != (theirs is None):
            named, unnamed = (another, one) if ours is None else (one, another)
            raise CumulantNetError(f"{named} names its {kind}s, but {unnamed} does not, so they cannot be matched")
        matched(ours, theirs, kind, (one, another))
        if widths[0] != widths[1]:
            raise CumulantNetError(f"{one} has {widths[0]} {kind}s, but {another} has {widths[1]}")

    require_match("input", wanted.input_names, held.input_names, (wanted.cumulants.width, held.cumulants.width))
    if wanted.joint:
        require_match("target", wanted.target_names, held.target_names, (wanted.outputs, held.outputs))
    return held.aligned(wanted.input_names, target_names=wanted.target_names)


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
