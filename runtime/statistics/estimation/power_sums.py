"""Sums of outer powers of one group's samples, taken around a centre that follows their mean."""

from __future__ import annotations

import copy
import functools

import numpy as np
import torch
from torch import Tensor

from cumulantnet.runtime.statistics.disclosure import Floats
from cumulantnet.runtime.statistics.moments import cumulants_from_central_moments, shifted_moments
from cumulantnet.runtime.statistics.packing import Indices, index_tuples, offsets, packed_size, selected_positions

_BLOCK_ENTRIES = 2**19  # of the products of a block of samples: they should stay in the cache
_LEAST_BLOCK = 64


class PowerSums:
    """sums[n] = sum over the samples of weight * (x - centre)^n, packed, in float64."""

    def __init__(self, centre: Floats, order: int) -> None:
        self.centre = centre
        self.sums = [np.zeros(packed_size(len(centre), lower)) for lower in range(order + 1)]

    @classmethod
    def around(cls, samples: Floats, order: int) -> PowerSums:
        """Empty sums centred on these samples. A constant column is centred exactly."""
        return cls(samples[0] + (samples - samples[0]).mean(0), order)

    @property
    def weight(self) -> float:
        return float(self.sums[0][0])

    def add(self, samples: Floats, weights: Floats | None = None) -> None:
        """Take in (count, width) samples, each with the weight 1 or its entry of `weights`."""
        width, order = len(self.centre), len(self.sums) - 1
        centred = self._centred(samples, np.ones(len(samples)) if weights is None else weights)
        block = max(_LEAST_BLOCK, _BLOCK_ENTRIES // packed_size(width, order // 2))
        block = len(samples) if order <= 2 else block
        for start in range(0, len(samples), block):
            rows = slice(start, start + block)
            self._add_block(centred[rows].T, None if weights is None else weights[rows])

    def merge(self, other: PowerSums) -> None:
        if other.weight > self.weight:  # keep the heavier centre: moving sums far costs digits
            self._move_to(other.centre)
        for total, part in zip(self.sums, other._sums_around(self.centre), strict=True):
            total += part

    def selected(self, columns: list[int]) -> PowerSums:
        other = copy.copy(self)
        other.centre = self.centre[columns]
        other.sums = [x[selected_positions(columns, n).numpy()] if n else x for n, x in enumerate(self.sums)]
        return other

    def cumulants(self) -> list[Tensor]:
        """The series of plug-in cumulants."""
        moments = [torch.from_numpy(total / self.weight) for total in self.sums]
        series = cumulants_from_central_moments(shifted_moments(moments, -moments[1]))
        series[1] = torch.from_numpy(self.centre) + moments[1]
        return series

    def _centred(self, samples: Floats, weights: Floats) -> Floats:
        """The samples minus the centre, which first moves if they take the mean far from it.

        Powers around a distant centre would cancel later. Moving is exact but slow, so it is not done always.
        """
        centred = samples - self.centre
        if len(self.sums) > 2:
            weight = self.weight + weights.sum()
            drift = (self.sums[1] + weights @ centred) / weight
            diagonal = offsets(len(drift), 2)[1:] - 1
            square = (self.sums[2][diagonal] + weights @ centred**2) / weight
            if (drift**2 > square / 2).any():
                self._move_to(self.centre + drift)
                centred = samples - self.centre
        return centred

    def _move_to(self, centre: Floats) -> None:
        self.sums, self.centre = self._sums_around(centre), centre

    def _sums_around(self, centre: Floats) -> list[Floats]:
        if not self.weight or np.array_equal(centre, self.centre):
            return self.sums
        sums = [torch.from_numpy(total) for total in self.sums]
        return [total.numpy() for total in shifted_moments(sums, torch.from_numpy(self.centre - centre))]

    def _add_block(self, columns: Floats, weights: Floats | None) -> None:
        """Each distinct entry is computed once, by matrix products; `columns` is (width, count)."""
        width, highest = len(columns), len(self.sums) - 1
        columns = np.ascontiguousarray(columns) if highest > 2 else columns
        weighted = columns if weights is None else columns * weights
        self.sums[0] += columns.shape[1] if weights is None else weights.sum()
        self.sums[1] += weighted.sum(1)
        if highest >= 2:
            self.sums[2] += (weighted @ columns.T)[np.tri(width, dtype=bool)]
        products = _products(columns, highest // 2)
        for order in range(3, highest + 1):
            heads, tails = products[(order - 1) // 2], products[order // 2]
            for pivot, (rows, starts) in enumerate(_pivot_blocks(width, order)):
                length = packed_size(pivot + 1, order // 2)
                block = (heads[rows] * weighted[pivot]) @ tails[:length].T
                self.sums[order][starts[:, None] + np.arange(length)] += block


def _products(columns: Floats, highest: int) -> dict[int, Floats]:
    """For each order, (packed_size, count): the product of the columns of every index tuple."""
    width, count = columns.shape
    products = {1: columns}
    for order in range(2, highest + 1):
        starts = offsets(width, order)
        products[order] = np.empty((starts[-1], count))
        for index, column in enumerate(columns):
            part = products[order][starts[index] : starts[index + 1]]
            np.multiply(products[order - 1][: len(part)], column, out=part)
    return products


@functools.lru_cache(maxsize=16)
def _pivot_blocks(width: int, order: int) -> list[tuple[Indices, Indices]]:
    """Split each descending tuple into a head, a pivot index in the middle, and a tail.

    A pivot goes with every head that ends at or above it, and with every tail that starts at or below it.
    Those tails come first in packed order and lie side by side in the result, so a head needs only where they
    start.
    """
    heads = index_tuples(width, (order - 1) // 2)
    head_starts = sum(offsets(width, order - slot)[index] for slot, index in enumerate(heads.T))
    pivot_starts = offsets(width, order // 2 + 1)
    blocks = []
    for pivot in range(width):
        rows = np.flatnonzero(heads[:, -1] >= pivot)
        blocks.append((rows, np.asarray(head_starts)[rows] + pivot_starts[pivot]))
    return blocks
