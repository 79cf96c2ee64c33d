"""Merges the components that have become alike, keeping the mean and covariance of the mixture."""

import torch
from torch import Tensor

from cumulantnet.runtime.propagation.components.mixture import Mixture, root, take, tie_breakers

_WEIGHT_OF_A_WIDTH = 2  # tails decide what an activation gives, and they lie about two deviations out


def merge(mixture: Mixture, goal: int) -> Mixture:
    """Components are alike if each unit has about the same mean and standard deviation in both."""
    with torch.no_grad():
        features = torch.cat([mixture.mean, _WEIGHT_OF_A_WIDTH * root(mixture.variance)], -1)
        labels = _clusters(mixture.shares, features - mixture.shares[:, None] @ features, goal)
    shares = _totals(mixture.shares, labels, goal)
    within = (mixture.shares / take(shares, labels))[..., None]
    mean = _totals(within * mixture.mean, labels, goal)
    offset = mixture.mean - take(mean, labels)
    spread = torch.addcmul(mixture.cov, offset[..., :, None], offset[..., None, :])
    return Mixture(shares, mean, _totals(within[..., None] * spread, labels, goal))


def _totals(values: Tensor, labels: Tensor, count: int) -> Tensor:
    groups, _, *axes = values.shape
    places = labels + count * torch.arange(groups, device=labels.device)[:, None]
    totals = values.new_zeros(groups * count, *axes).index_add(0, places.flatten(), values.flatten(0, 1))
    return totals.view(groups, count, *axes)


def _clusters(shares: Tensor, features: Tensor, goal: int) -> Tensor:
    """Ward's clustering: labels below `goal`. Each round joins the cheapest pairs of mutual nearest neighbours."""
    groups, count = shares.shape
    own = torch.arange(count, device=shares.device).expand(groups, count)
    labels, nudge = own, tie_breakers(shares)
    while (surplus := (shares > 0).sum(1, keepdim=True) - goal).any():
        # The root of a pair's mass keeps the tails apart. Components that are gone have no share.
        mass = 1 / (1 / shares[:, :, None] + 1 / shares[:, None])
        cost = mass.sqrt() * torch.cdist(features, features).square_().mul_(nudge[:, None] * nudge)
        cost = torch.minimum(cost, cost.mT).nan_to_num(0).where(mass > 0, torch.inf)
        cost.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        least, nearest = cost.min(2)
        affordable = least <= least.sort(1).values.gather(1, surplus)
        leaves = (nearest.gather(1, nearest) == own) & (nearest < own) & affordable
        leaves &= least.where(leaves, torch.inf).argsort(1).argsort(1) < surplus
        target = nearest.where(leaves, own)
        sums, shares = _totals(shares[..., None] * features, target, count), _totals(shares, target, count)
        labels, features = target.gather(1, labels), sums / shares.where(shares > 0, 1)[..., None]
    return ((shares > 0).cumsum(1) - 1).gather(1, labels)
