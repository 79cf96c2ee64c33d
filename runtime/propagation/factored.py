"""A third cumulant as sums of outer products. `codegen/factors.py` describes the form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.kernels.backends import call
from cumulantnet.runtime.kernels.kernels import LINEAR
from cumulantnet.runtime.statistics.packing import pack, unpack

# (unit, spoke, rest, hub): three of shape (groups, width, rank) and one (groups, rank).
Factors = tuple[Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class FactoredThird:
    """After an activation: the factors that entered it, to be scaled by `gain`, and those that it made."""

    older: tuple[Factors, ...]
    gain: Tensor
    spoke: Tensor
    repeated: Tensor
    hub: Tensor

    def mapped(self, backend: str, weight: Tensor) -> tuple[tuple[Factors, ...], Tensor]:
        """The factors after a linear map, and G[r, r, s]."""
        unit, spoke, rest, total = call(backend, LINEAR, "open_factors", weight, self.spoke, self.repeated, self.hub)
        factors = [(unit, spoke, rest, self.hub)]
        for older in self.older:
            unit, spoke, rest, part = call(backend, LINEAR, "carry_factors", weight, self.gain, *older)
            factors.append((unit, spoke, rest, older[3]))
            total = total + part
        return tuple(factors), total


def factors_of(third: Tensor, weight: Tensor) -> Factors:
    """The factors of a packed third cumulant after a linear map: one for each pair of inputs."""
    n = weight.shape[1]
    i, j = torch.tril_indices(n, n, device=weight.device)
    fibres = unpack(third, n, 3) / 3
    # e_i e_j + e_j e_i = (e_i + e_j)^2 - e_i^2 - e_j^2
    rest = torch.where((i == j)[:, None], 2 * fibres[:, i, j] - fibres.sum(2)[:, i], fibres[:, i, j])
    unit = (weight[:, i] + weight[:, j] * (i != j)).expand(len(third), -1, -1)
    return unit, torch.zeros_like(unit), weight @ rest.mT, third.new_zeros(len(third), len(i))


def packed_third(factors: tuple[Factors, ...], like: Tensor) -> Tensor:
    """Multiply the factors out. `like` is the mean."""
    groups, width = like.shape
    what = f"the third cumulant of {width} units, multiplied out of its factors,"
    require_memory((4 * groups * like.element_size() + 8) * width**3, what, "Read only its mean and covariance.")
    once = like.new_zeros(groups, width, width, width)
    for unit, spoke, rest, hub in factors:
        pairs, singles = torch.cat([spoke, unit], 2), torch.cat([unit * hub[:, None], rest], 2)
        once = once + torch.stack([(pairs * pairs[:, r, None]) @ singles.mT for r in range(width)], 1)
    return pack(once + once.transpose(2, 3) + once.transpose(1, 3), 3)
