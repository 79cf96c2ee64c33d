"""Batches of samples: the axes of one sample, and results that are computed a few rows at a time."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError


def require_same_axes(given: Sequence[int] | None, wanted: Sequence[int] | None) -> None:
    """Refuse samples that a reshape would scramble. Axes of length 1 do not count, and flat samples fit any shape."""
    ours, theirs = ([size for size in shape or () if size != 1] for shape in (given, wanted))
    if len(ours) > 1 and len(theirs) > 1 and ours != theirs:
        advice = "; transpose them" if sorted(ours) == sorted(theirs) else ""
        raise CumulantNetError(
            f"the model takes samples of shape {tuple(wanted or ())}, "
            f"but the inputs have the shape {tuple(given or ())}{advice}"
        )


def cat_rows(parts: Iterable[Tensor], rows: int) -> Tensor:
    """`torch.cat` of lazy parts with so many rows in all, keeping no part while later ones are made.

    A small part that is kept splits the block that its large temporaries freed. The next ones then take new memory,
    and the heap grows as if all rows were computed at once.
    """
    remaining = iter(parts)
    part = next(remaining)
    if len(part) == rows or part.requires_grad:  # a graph keeps every part anyway
        others = list(remaining)
        return torch.cat([part, *others]) if others else part
    whole, filled = part.new_empty(rows, *part.shape[1:]), len(part)
    whole[:filled] = part
    for part in remaining:
        whole[filled : filled + len(part)] = part
        filled += len(part)
    return whole[:filled]
