"""What two copies of the input share, and what both ways to the indices give."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from cumulantnet._support.gaussian_averages import Numbers, on_host
from cumulantnet.runtime.sampling.inputs import covariance_root
from cumulantnet.runtime.statistics.cumulants import Cumulants

_LEAST_RANK = 1e-7


class Conditioning:
    """x = mean + root u. To know some groups of x is to know a projection of u.

    u is standard normal, but in an entry that `is_drawn` from another distribution it is x itself.
    """

    def __init__(self, given: Cumulants, owners: Numbers, is_drawn: Numbers | bool = False) -> None:
        self.owners, self.count = owners, int(owners.max()) + 1
        self.mean = np.where(is_drawn, 0.0, on_host(given.mean.double()).ravel())
        self._unit: Numbers | None = None  # the root of the correlations, unless the inputs are independent
        std = np.zeros(given.width) if given.noise_std is None else on_host(given.noise_std.double()).ravel()
        if given.order > 1 and given.noise_std is None:
            cov = on_host(given.cov.double()).reshape(given.width, -1)
            std = np.sqrt(cov.diagonal().clip(0))
            if np.count_nonzero(cov) > np.count_nonzero(cov.diagonal()):
                self._unit, block = np.eye(len(cov)), np.ix_(std > 0, std > 0)
                self._unit[block] = covariance_root(torch.from_numpy(cov[block] / np.outer(std, std)[block])[None])[0]
                self._dual = np.linalg.inv(self._unit).T if np.linalg.cond(self._unit) < 1 / _LEAST_RANK else None
        self._std = np.where(is_drawn, 1.0, std)

    @property
    def is_independent(self) -> bool:
        return self._unit is None

    def shared(self, u: Numbers, sets: Numbers) -> Numbers:
        """(sets, rows, width): the part of each row of u that the groups in each set determine."""
        known = sets[:, self.owners]
        return u * known[:, None] if self._unit is None else np.stack([self._projected(u, each) for each in known])

    def _projected(self, u: Numbers, known: Numbers) -> Numbers:
        assert self._unit is not None
        unknown = self._dual[~known] if self._dual is not None and 2 * known.sum() > len(known) else None
        _, strengths, directions = np.linalg.svd(self._unit[known] if unknown is None else unknown, full_matrices=False)
        directions = directions[strengths > _LEAST_RANK]
        part: Numbers = u @ directions.T @ directions
        return part if unknown is None else u - part

    def loads(self, weight: Numbers) -> Numbers:
        """weight x as a map of u."""
        scaled: Numbers = weight * self._std
        return scaled if self._unit is None else scaled @ self._unit

    def deviations(self, u: Numbers) -> Numbers:
        """x less `mean`."""
        found: Numbers = (u if self._unit is None else u @ self._unit.T) * self._std
        return found


class Indices(ABC):
    """Each gives shares (groups, outputs), and their largest standard error."""

    method: str

    @abstractmethod
    def sobol(self) -> tuple[Numbers, Numbers, float]: ...

    @abstractmethod
    def shapley(self, error: float) -> tuple[Numbers, float]:
        """It aims at this `error`."""


def shares(parts: Numbers, variance: Numbers) -> Numbers:
    """A constant output owes nothing to any input."""
    return np.divide(parts, variance, out=np.zeros(np.broadcast(parts, variance).shape), where=variance > 0)
