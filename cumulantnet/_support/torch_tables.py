"""Index tables, made on the device. A packed axis runs over the tuples r >= s >= ..., in lexicographic order."""

import functools
import math

import torch
from torch import Tensor

from cumulantnet._support.shapes import packed_size


# Tables outlive the call that makes them, so they must not be inference tensors.
@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def sorted_tuples(width: int, order: int, device: torch.device) -> list[Tensor]:
    """Each index of the tuples of a packed axis."""
    rest, indices = torch.arange(packed_size(width, order), device=device), []
    for left in range(order, 0, -1):
        starts = packed_size(torch.arange(width, device=device), left)
        indices.append(torch.searchsorted(starts, rest, right=True) - 1)
        rest = rest - starts[indices[-1]]
    return indices


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def places(width: int, target: str, source: str, device: torch.device) -> Tensor:
    """Where each entry of the `target` layout lies in the `source` layout.

    A layout has a word an axis, and a word of several letters is a packed axis: "rrs" from "r s" is a slice.
    """
    axes, index = target.split(), dict[str, Tensor]()
    for axis, word in enumerate(axes):
        shape = [-1 if other == axis else 1 for other in range(len(axes))]
        index.update(zip(word, (i.reshape(shape) for i in sorted_tuples(width, len(word), device)), strict=True))
    place = torch.zeros((), dtype=torch.long, device=device)
    for word in source.split():
        place, unsorted = place * packed_size(width, len(word)), [index[letter] for letter in word]
        while unsorted:
            largest = unsorted.pop()
            for i, other in enumerate(unsorted):
                largest, unsorted[i] = torch.maximum(largest, other), torch.minimum(largest, other)
            place = place + packed_size(largest, len(unsorted) + 1)
    return place


def gather(source: Tensor, width: int, target: str, layout: str) -> Tensor:
    """The entries of `source`, whose last axes have this `layout`, in the `target` layout."""
    table = places(width, target, layout, source.device)
    entries = source.flatten(-len(layout.split()))
    leading = entries.shape[:-1]
    return entries.gather(-1, table.flatten().expand(*leading, -1)).reshape(*leading, *table.shape)


def orderings(width: int, order: int, like: Tensor) -> Tensor:
    """The number of orderings of each sorted tuple."""
    indices = sorted_tuples(width, order, like.device)
    count = like.new_full(indices[0].shape, math.factorial(order))
    for i, index in enumerate(indices):
        count = count / sum(index == earlier for earlier in indices[: i + 1])
    return count


def coincidence(width: int, equal: bool, like: Tensor) -> Tensor:
    """1 where two indices are `equal`, or where they are not."""
    identity = torch.eye(width, dtype=like.dtype, device=like.device)
    return identity if equal else 1 - identity


def mode_product(weight: Tensor, source: Tensor, mapped: int, remaining: int) -> Tensor:
    """Map one more index of a packed tensor (groups, mapped tuples, remaining tuples), keeping both sorted."""
    (m, n), done, left = weight.shape, "abcdefghijkl"[:mapped], "opqrstuvwxyz"[:remaining]
    if remaining == 1:
        return gather(source @ weight.T, m, f"{done}s", f"{done} s")
    spread = gather(source, n, f"{left[0]} {left[1:]}", left)
    product = torch.einsum("si,...ij->...sj", weight, spread)
    return product.flatten(1, 2)[:, places(m, f"{done}s", f"{done} s", weight.device)] if mapped else product
