"""Symmetric tensors with each distinct entry stored once.

The last axis of a packed tensor of order k runs over the descending tuples i1 >= ... >= ik in lexicographic
order, so a tuple sits at sum_j C(i_j + k - j, k - j + 1), whatever the width. Entries carry no multiplicity.
The index tables are shared between callers: never write to one.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cumulantnet._support.shapes import packed_size as packed_size

Indices = NDArray[np.int64]
Table = Callable[[int, int], NDArray[Any]]

_LARGEST_KEPT_TABLE = 16 * 2**20


def pack(dense: Tensor, order: int) -> Tensor:
    """(..., width, ..., width) -> (..., packed_size). The gradient by `dense` is symmetric."""
    width, flat = dense.shape[-1], dense.flatten(-order)
    if dense.requires_grad and torch.is_grad_enabled():
        # The mean over equal entries, so that an optimiser's step keeps the tensor symmetric.
        positions = torch.as_tensor(dense_positions(width, order), device=dense.device)
        total = flat.new_zeros(*flat.shape[:-1], packed_size(width, order)).index_add(-1, positions, flat)
        return total / torch.as_tensor(multiplicities(width, order)).to(total)
    return flat.index_select(-1, torch.as_tensor(_flat_indices(width, order), device=dense.device))


def unpack(packed: Tensor, width: int, order: int) -> Tensor:
    """(..., packed_size) -> (..., width, ..., width)."""
    positions = torch.as_tensor(dense_positions(width, order), device=packed.device)
    return packed.index_select(-1, positions).reshape(*packed.shape[:-1], *(width,) * order)


def selected_positions(columns: list[int], order: int) -> Tensor:
    """Where each packed entry of x[columns] is among those of x."""
    tuples = -np.sort(-np.array(columns)[index_tuples(len(columns), order)], axis=1)
    width = max(columns) + 1
    return torch.as_tensor(sum(offsets(width, order - place)[index] for place, index in enumerate(tuples.T)))


def _kept_when_small(build: Table) -> Table:
    kept: dict[tuple[int, int], NDArray[Any]] = {}

    @functools.wraps(build)
    def table(width: int, order: int) -> NDArray[Any]:
        found = kept.get((width, order))
        if found is None:
            found = build(width, order)
            if found.nbytes <= _LARGEST_KEPT_TABLE:
                if sum(other.nbytes for other in list(kept.values())) > 4 * _LARGEST_KEPT_TABLE:
                    kept.clear()
                kept[width, order] = found
        return found

    return table


@_kept_when_small
def offsets(width: int, order: int) -> Indices:
    """(width + 1,): where the tuples that start with each index begin, and where the last ones end."""
    return np.array([packed_size(index, order) for index in range(width + 1)], dtype=np.int64)


@_kept_when_small
def index_tuples(width: int, order: int) -> Indices:
    """(packed_size, order): the descending tuple at each position."""
    tuples = np.empty((packed_size(width, order), order), dtype=np.int64)
    rest = np.arange(len(tuples))
    for slot in range(order):
        starts = offsets(width, order - slot)
        tuples[:, slot] = np.searchsorted(starts, rest, side="right") - 1
        rest -= starts[tuples[:, slot]]
    return tuples


@_kept_when_small
def multiplicities(width: int, order: int) -> NDArray[np.float64]:
    """(packed_size,): how many dense entries each packed entry stands for."""
    tuples = index_tuples(width, order)
    counts, run = np.ones(len(tuples)), np.ones(len(tuples))
    for slot in range(1, order):
        run = np.where(tuples[:, slot] == tuples[:, slot - 1], run + 1, 1)
        counts = counts * (slot + 1) / run
    return counts


@_kept_when_small
def insertions(width: int, order: int) -> Indices:
    """(packed_size, width): the position, one order up, of each tuple with one more index put in."""
    tuples = index_tuples(width, order)
    bounds = np.pad(tuples, ((0, 0), (1, 1)), constant_values=(width, 0))
    positions = np.zeros((len(tuples), width), dtype=np.int64)
    for slot in range(order + 1):
        # Each slot of the longer tuple holds the new index, clipped to the old indices on either side.
        index = np.clip(np.arange(width), bounds[:, slot + 1, None], bounds[:, slot, None])
        positions += offsets(width, order + 1 - slot)[index]
    return positions


@_kept_when_small
def dense_positions(width: int, order: int) -> Indices:
    """(width ** order,): the packed position of each dense entry."""
    positions = np.zeros(1, dtype=np.int64)
    for lower in range(order):
        positions = insertions(width, lower)[positions].ravel()
    return positions


@_kept_when_small
def _flat_indices(width: int, order: int) -> Indices:
    return index_tuples(width, order) @ width ** np.arange(order - 1, -1, -1)
