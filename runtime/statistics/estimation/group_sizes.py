"""Groups that are too small or too many. Joining two groups keeps their class's cumulants exactly."""

import warnings

import numpy as np

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet.runtime.io.dataset import listing
from cumulantnet.runtime.statistics.estimation.power_sums import Floats
from cumulantnet.runtime.statistics.statistics import Statistics

_REVEALING = 2.5  # rows; a component's count is a sum of shares, and so nearly whole at best
_SLACK = 1e-3


def warn_of_small_groups(stats: Statistics) -> None:
    """A mean is its one row, and a mean with a covariance is two."""
    assert stats.counts is not None
    small = stats.counts < _REVEALING
    if count := int(small.sum()):
        names = [stats.class_names[index] for index in stats.class_index[small].unique()]
        where = f" (in the class{'es' * (len(names) > 1)} {listing(names)})" if len(stats.class_names) > 1 else ""
        warnings.warn(
            f"{count} group{'s hold' if count > 1 else ' holds'} only one or two rows{where}, and anyone with the "
            "statistics can read those rows back; before you share them, set min_group_size (--min-group-size)",
            CumulantNetWarning,
            stacklevel=3,
        )


def with_groups_of_at_least(stats: Statistics, rows: int) -> Statistics:
    assert stats.counts is not None
    totals = np.bincount(stats.class_index, stats.counts)
    if len(small := np.flatnonzero(totals < rows - _SLACK)):
        if len(totals) == 1:
            raise CumulantNetError(f"min_group_size is {rows}, but there are only {stats.count} rows")
        names = listing([stats.class_names[index] for index in small])
        raise CumulantNetError(f"min_group_size is {rows}, but these classes have fewer rows; leave them out: {names}")
    return _joined(stats, rows - _SLACK, len(stats.labels))


def with_groups_a_class(stats: Statistics, most: int) -> Statistics:
    return _joined(stats, 0, most)


def _joined(stats: Statistics, least_rows: float, most_groups: int) -> Statistics:
    assert stats.counts is not None
    whole, classes, counts = stats.whole, stats.class_index.numpy(), stats.counts.numpy()
    held = whole.subspace.cumulants if whole.subspace else whole
    means = held.mean.detach().cpu().double().numpy()
    index = np.arange(len(classes))
    for members in np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1]):
        if len(members) > most_groups or counts[members].min() < least_rows:
            variances = np.var(means[members], axis=0)
            if held.order > 1:
                variances += held.cov.detach().diagonal(dim1=1, dim2=2)[members].mean(0).cpu().numpy()
            # Principal directions share a unit. Columns and targets may not.
            unit = 1.0 if whole.subspace and not stats.joint else np.sqrt(np.where(variances > 0, variances, 1))
            index[members] = members[_ward(means[members] / unit, counts[members], least_rows, most_groups)]
    kept, index = np.unique(index, return_inverse=True)
    return stats if len(kept) == len(index) else stats._pooled(index, whole.order)


def _ward(means: Floats, counts: Floats, least_rows: float, most_groups: int) -> list[int]:
    """For each group, the one that it ends in. Each step makes the join that adds the least variance."""
    counts, home = counts + 1e-12, np.arange(len(counts))

    def costs_of(group: int) -> Floats:
        costs = np.square(means - means[group]).sum(1) * counts * counts[group] / (counts + counts[group])
        return np.where((home == np.arange(len(home))) & (home != group), costs, np.inf)

    costs = np.stack([costs_of(group) for group in range(len(home))])
    while len(alive := np.unique(home)) > 1:
        candidates = alive[counts[alive] < least_rows] if len(alive) <= most_groups else alive
        if not len(candidates):
            break
        row, other = np.unravel_index(costs[candidates].argmin(), (len(candidates), len(home)))
        kept, gone = sorted((int(candidates[row]), int(other)))
        means[kept] = np.average(means[[kept, gone]], axis=0, weights=counts[[kept, gone]])
        counts[kept] += counts[gone]
        home[home == gone] = kept
        costs[:, gone] = np.inf
        costs[kept] = costs[:, kept] = costs_of(kept)
    return list(home)
