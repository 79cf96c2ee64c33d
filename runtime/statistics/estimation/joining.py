"""Components that are too small or too many join their neighbours. That keeps their class's cumulants exactly."""

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import progress
from cumulantnet.runtime.base.names import quoted
from cumulantnet.runtime.statistics.disclosure import COUNT_SLACK, Floats
from cumulantnet.runtime.statistics.statistics import Statistics


def require_classes_of(stats: Statistics, rows: int) -> None:
    assert stats.counts is not None
    totals = np.bincount(stats.class_index, stats.counts)
    if len(small := np.flatnonzero(totals < rows - COUNT_SLACK)):
        if len(totals) == 1:
            raise CumulantNetError(f"min_group_size is {rows}, but there are only {stats.count} rows")
        names = quoted([stats.class_names[index] for index in small])
        raise CumulantNetError(f"min_group_size is {rows}, but these classes have fewer rows; leave them out: {names}")


def without_exposed_components(stats: Statistics) -> Statistics:
    """Joined until only a whole class can give rows away."""
    while True:
        fewer = joined(stats, exposed=[group for group, _ in stats.exposed_groups()])
        if fewer is stats:
            return stats
        stats = fewer


def joined(
    stats: Statistics, *, least_rows: int = 0, most_groups: int | None = None, exposed: list[int] | None = None
) -> Statistics:
    """With at least so many rows a group and at most so many groups a class. Each `exposed` group joins another."""
    assert stats.counts is not None
    whole, classes, counts = stats.whole, stats.class_index.numpy(), stats.counts.numpy()
    if len(classes) == len(stats.class_names):
        return stats
    held = whole.subspace.cumulants if whole.subspace else whole
    means = held.mean.detach().cpu().double().numpy()
    index, most = np.arange(len(classes)), most_groups or len(classes)
    must_join = (counts < least_rows - COUNT_SLACK) | np.isin(index, exposed or [])
    for members in np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1]):
        if len(members) > most or must_join[members].any():
            variances = np.var(means[members], axis=0)
            if held.order > 1:
                variances += held.packed(2).detach().diagonal(dim1=1, dim2=2)[members].mean(0).cpu().numpy()
            # Principal directions share a unit. Columns and targets may not.
            unit = 1.0 if whole.subspace and not stats.joint else np.sqrt(np.where(variances > 0, variances, 1))
            homes = _ward(means[members] / unit, counts[members] + 1e-12, must_join[members], least_rows, most)
            index[members] = members[homes]
    remaining, index = np.unique(index, return_inverse=True)
    return stats if len(remaining) == len(index) else stats.pooled(index, whole.order)


def _ward(means: Floats, counts: Floats, must_join: NDArray[np.bool_], least_rows: int, most: int) -> NDArray[np.intp]:
    """For each group, the one that it ends in. Each step makes the join that adds the least variance.

    Each group remembers its cheapest join. If that partner changes, the cost stays as a lower bound, and is computed
    anew only when it is the least of all. So the time is quadratic, and the memory linear.
    """
    left = len(counts)
    home, partner, cost = np.arange(left), np.zeros(left, np.intp), np.zeros(left)
    is_alive, is_stale = np.ones(left, bool), np.ones(left, bool)

    def refresh(group: int) -> Floats:
        offsets = means - means[group]
        costs: Floats = np.einsum("gi,gi->g", offsets, offsets) * counts * counts[group] / (counts + counts[group])
        costs[~is_alive] = costs[group] = np.inf
        partner[group], cost[group], is_stale[group] = costs.argmin(), costs.min(), False
        return costs

    with progress("Joining components"):
        while left > 1 and len(candidates := np.flatnonzero(is_alive & (must_join | (left > most)))):
            group = int(candidates[cost[candidates].argmin()])
            if is_stale[group]:
                refresh(group)
                continue
            first, second = pair = sorted((group, int(partner[group])))
            means[first], counts[first] = counts[pair] @ means[pair] / counts[pair].sum(), counts[pair].sum()
            must_join[first] = counts[first] < least_rows - COUNT_SLACK
            home[home == second], is_alive[second], left = first, False, left - 1
            is_stale |= (partner == first) | (partner == second)
            costs = refresh(first)
            is_nearer = costs < cost
            partner[is_nearer], cost[is_nearer], is_stale[is_nearer] = first, costs[is_nearer], False
    return home
