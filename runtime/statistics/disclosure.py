"""Which statistics give their rows away, and what must be known of the rows to tell."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.packing import Indices, packed_size

Floats = NDArray[np.float64]

LEAST_ROWS = 10
COUNT_SLACK = 1e-3  # a component's count is a sum of shares, and so nearly whole at best
_FIRST_ROWS = 8  # these settle most columns


def rows_needed(width: int, order: int) -> int:
    """The fewest rows that hide among their moments up to `order` on `width` varying columns.

    Moments to order 2k fix the span of the rows' monomials to degree k, which tells members from others unless the
    rows outnumber the monomials. And the rows must hold more numbers than the moments do, or these determine them.
    """
    monomials, moments = packed_size(width + 1, order // 2), packed_size(width + 1, order) - 1
    return max(LEAST_ROWS, monomials + 1, moments // max(width, 1) + 1)


@dataclass(frozen=True)
class Extremes:
    """The three least and greatest values in those columns of a group that may yet prove nearly constant.

    `least` is (2, 3, 2, columns): among all rows with a share in the group, and among those that it has the largest
    share of; ascending; of x and of -x.
    """

    columns: Indices
    least: Floats

    @classmethod
    def empty(cls, width: int) -> Extremes:
        return cls(np.arange(width), np.full((2, 3, 2, width), np.inf))

    def with_rows(self, rows: Floats, is_home: NDArray[np.bool_] | None = None) -> Extremes:
        if not len(self.columns):
            return self
        is_home = np.ones(len(rows), bool) if is_home is None else is_home
        if len(rows) > _FIRST_ROWS:
            first = self._with_rows(rows[:_FIRST_ROWS], is_home[:_FIRST_ROWS])
            return first._with_rows(rows[_FIRST_ROWS:], is_home[_FIRST_ROWS:]) if len(first.columns) else first
        return self._with_rows(rows, is_home)

    def joined(self, other: Extremes, *, may_share_rows: bool) -> Extremes:
        """A row that both have counts once, so the result may understate how many rows differ, but never overstates."""
        if not (len(self.columns) and len(other.columns)):
            return Extremes.empty(0)
        columns, here, there = np.intersect1d(self.columns, other.columns, return_indices=True)
        ours, theirs = self.least[..., here], other.least[..., there]
        least = np.sort(np.concatenate([ours, theirs], 1), 1)[:, :3]
        if may_share_rows:
            least[0] = np.minimum(least[1], np.minimum(ours[0], theirs[0]))
        return Extremes(columns, least)._unsettled()

    def renumbered(self, numbers: Indices) -> Extremes:
        return Extremes(numbers[self.columns], self.least)

    def rare_columns(self) -> Indices:
        """Those in which only one or two rows differ from the rest."""
        differing = (self.least[0] < self.least[0, 2]).sum((0, 1))
        rare: Indices = self.columns[(differing == 1) | (differing == 2)]
        return rare

    def _with_rows(self, rows: Floats, is_home: NDArray[np.bool_]) -> Extremes:
        values, least = rows[:, self.columns], self.least.copy()
        low, high = least[1, 2, 0], -least[1, 2, 1]
        moved = (low != high) | (values != low).any(0)
        signed = np.stack([values[:, moved], -values[:, moved]], 1)
        new = np.stack([signed, np.where(is_home[:, None, None], signed, np.inf)])
        least[..., moved] = np.sort(np.concatenate([least[..., moved], new], 1), 1)[:, :3]
        return Extremes(self.columns, least)._unsettled()

    def _unsettled(self) -> Extremes:
        """Once the third least value is below the third greatest, three rows differ from any rest."""
        is_open = self.least[0, 2, 0] >= -self.least[0, 2, 1]
        return Extremes(self.columns[is_open], self.least[..., is_open])


@dataclass(frozen=True)
class Provenance:
    """What is known of the rows behind statistics, beyond their cumulants."""

    sources: tuple[str, ...] = ()
    """A digest of all the rows of each estimate that went into them."""
    is_unbiased: bool = False
    shares_scale: bool | None = None
    """Whether the inputs are measured on one scale, as pixels are."""
    sample_shape: tuple[int, ...] | None = None
    is_confidential: bool = False
    is_released: bool = False
    """They follow from public data, or from statistics that give no rows away."""
    extremes: tuple[Extremes | None, ...] | None = None
    """Of each group. A file does not hold them."""


def pooled_extremes(extremes: Sequence[Extremes | None], index: NDArray[np.intp]) -> tuple[Extremes | None, ...]:
    """For each value of `index`, from 0 up, those of the groups that have it."""
    members: list[list[Extremes]] = [[] for _ in range(index.max() + 1)]
    for own, place in zip(extremes, index, strict=True):
        members[place] += [own] if own else []
    join = functools.partial(Extremes.joined, may_share_rows=True)
    return tuple(functools.reduce(join, own) if own else None for own in members)


def exposed_groups(
    groups: Cumulants, counts: Floats, extremes: Sequence[Extremes | None] | None, names: Sequence[Any]
) -> Iterator[tuple[int, str]]:
    """Each group that gives rows away, with the cause as the end of a sentence. `names` are those of the columns."""
    held = groups.subspace.cumulants if groups.subspace else groups
    means = held.mean.detach().cpu().double().numpy()
    variances = np.ones_like(means)
    if held.order > 1:
        variances = held.packed(2).detach().diagonal(dim1=1, dim2=2).cpu().double().numpy()
    for group, count in enumerate(counts):
        width, own = int((variances[group] > 0).sum()), extremes[group] if extremes else None
        rare = own.rare_columns().tolist() if own else []
        if held is groups and held.order > 1:
            rare += _rare_flags(means[group], variances[group], count).tolist()
        rows = f"has only {math.floor(count + COUNT_SLACK):,} row{'s' * (not 1 <= count + COUNT_SLACK < 2)}"
        if count < LEAST_ROWS - COUNT_SLACK:
            yield group, f"{rows}, and a group needs {LEAST_ROWS}"
        elif count < (needed := rows_needed(width, held.order)) - COUNT_SLACK:
            things = "varying columns" if held is groups else "directions"
            yield group, f"{rows}, and order {held.order} on {width} {things} needs {needed:,}"
        elif rare:
            yield group, f"has only one or two rows that differ from the rest in column {names[min(rare)]!r}"


def exposed_residual(groups: Cumulants, count: int) -> str | None:
    """Whatever the rank, a subspace with its residual gives the covariance of all rows in all columns."""
    if subspace := groups.subspace:
        width = int(((subspace.residual.diagonal() > 0) | subspace.basis.any(1)).sum())
        if count < (needed := rows_needed(width, 2)):
            return f"there are only {count:,} rows, and the covariance of {width} varying columns needs {needed:,}"
    return None


def _rare_flags(mean: Floats, variance: Floats, count: float) -> Indices:
    """The 0/1 columns with one or two zeros or ones. These show in the moments alone, so in old files too."""
    rarer = count * np.minimum(mean, 1 - mean)
    is_flag = np.abs(variance - mean * (1 - mean)) <= 1e-6 * variance
    return np.flatnonzero(is_flag & (np.minimum(np.abs(rarer - 1), np.abs(rarer - 2)) < 1e-6))
