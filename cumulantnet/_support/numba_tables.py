"""Index tables. A packed axis runs over the tuples r >= s >= ..., in lexicographic order."""

import functools
import math
from typing import Any

import numpy as np

from cumulantnet._support.numba_executor import Array, Executor, Pointer
from cumulantnet._support.shapes import packed_size


def sorted_tuples(width: int, order: int) -> list[Array]:
    """Each index of the tuples of a packed axis."""
    indices = [np.arange(width)]
    for _ in range(order - 1):
        counts = indices[-1] + 1
        starts = np.repeat(np.cumsum(counts) - counts, counts)
        indices = [*(np.repeat(index, counts) for index in indices), np.arange(len(starts)) - starts]
    return indices


@functools.lru_cache(maxsize=256)
def places(width: int, target: str, source: str) -> Array:
    """Where each entry of the `target` layout lies in the `source` layout.

    A layout has a word an axis, and a word of several letters is a packed axis: "rrs" from "r s" is a slice.
    """
    axes, index = target.split(), dict[str, Array]()
    for axis, word in enumerate(axes):
        shape = [-1 if other == axis else 1 for other in range(len(axes))]
        index.update(zip(word, (i.reshape(shape) for i in sorted_tuples(width, len(word))), strict=True))
    place: Any = 0
    for word in source.split():
        place, unsorted = place * packed_size(width, len(word)), [index[letter] for letter in word]
        while unsorted:
            largest = unsorted.pop()
            for i, other in enumerate(unsorted):
                largest, unsorted[i] = np.maximum(largest, other), np.minimum(largest, other)
            place = place + packed_size(np.arange(width), len(unsorted) + 1)[largest]
    return np.ascontiguousarray(place, np.intp)


@functools.lru_cache(maxsize=64)
def row_starts(width: int, order: int) -> Array:
    """Where the tuples of one more index start that begin with each sorted tuple, and where the last ones end."""
    counts = sorted_tuples(width, order)[-1] + 1 if order else [width]
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.intp)


@functools.lru_cache(maxsize=64)
def run_starts(width: int, order: int) -> Array:
    """[P, i] is the place of the tuple of i, 0 and the indices of P, a sorted tuple of two fewer."""
    word = "jklmnopqr"[: order - 1]
    spread = places.__wrapped__(width, f"i {word}", f"i{word}")
    return np.ascontiguousarray(spread[:, row_starts(width, order - 2)[:-1]].T)


@functools.lru_cache(maxsize=64)
def orderings(width: int, order: int, power: int, dtype: np.dtype[Any]) -> Array:
    """The number of orderings of each sorted tuple, to this power."""
    indices = sorted_tuples(width, order)
    ties = math.prod(sum(index == earlier for earlier in indices[: i + 1]) for i, index in enumerate(indices))
    return np.asarray((math.factorial(order) / ties) ** power, dtype)


@functools.lru_cache(maxsize=16)
def coincidence(width: int, equal: bool, dtype: np.dtype[Any]) -> Array:
    """1 where two indices are `equal`, or where they are not."""
    return np.asarray(np.eye(width, dtype=bool) == equal, dtype)


def _gather_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    groups, count, entries, adding = sizes[0], sizes[1], sizes[2], sizes[3]
    out, source, table = data[0], data[1], tables[2]
    start, end = count * first // step, count * (first + 1) // step
    for g in range(groups):
        to, origin = g * count, g * entries
        for i in range(start, end):
            out[to + i] = source[origin + table[i]] + out[to + i] if adding else source[origin + table[i]]


def gather(run: Executor, out: Array, source: Array, table: Array, adding: bool = False) -> None:
    """out[g, i] (+)= source[g, table[i]], over the flattened entries of each group g."""
    groups = out.size // table.size
    run.launch(_gather_loop, (groups, table.size, source.size // groups, adding), (out, source, table), 16 * out.size)


def _scatter_loop(first: int, step: int, sizes: Pointer, data: Pointer, tables: Pointer) -> None:
    groups, count, entries = sizes[0], sizes[1], sizes[2]
    out, source, table = data[0], data[1], tables[2]
    for g in range(first, groups, step):
        to, origin = g * entries, g * count
        for i in range(count):
            out[to + table[i]] += source[origin + i]


def scatter(run: Executor, out: Array, source: Array, table: Array) -> None:
    """out[g, table[i]] += source[g, i]: the adjoint of `gather`."""
    groups = source.size // table.size
    run.launch(_scatter_loop, (groups, table.size, out.size // groups), (out, source, table), 16 * source.size)


def contribute(run: Executor, matrices: Array, part: Array) -> None:
    """Add to the cotangent of square matrices. The first part becomes the cotangent, which spares clearing one."""
    if not run.adopt(matrices, part):
        gather(run, run.cotangent(matrices), part, places(part.shape[1], "r s", "r s"), adding=True)
