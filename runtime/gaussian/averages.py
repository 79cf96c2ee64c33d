"""What each way of computing vertices is asked for, what it returns, and what they all use."""

import enum
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Standard deviations beyond which the Gaussian's tail is dropped.
REACH = 10.0


class Route(enum.Enum):
    COMPILED = enum.auto()  # the data is read to choose the work, and numba's loops do it
    HOST = enum.auto()  # the same choices, with nothing to compile
    DEVICE = enum.auto()  # the data is never read


class Extent(NamedTuple):
    """How many averages are wanted. `powers` is at least 2, and at least `series_powers`."""

    powers: int
    legs: int
    series_powers: int
    terms: int
    floor: float  # a unit with a smaller standard deviation is a point, and sees no kink
    route: Route


class Averages(NamedTuple):
    """Gaussian averages of f_p = (phi - shift)^p, in float64 where the device has it. The last axis is the units'.

    values[p - 1, k] = E[f_p^(k)], and hermite[p - 1, j - 1] = scale^j E[f_p^(j)] / sqrt(j!), where the
    scale is the standard deviation or the floor, whichever is larger.
    """

    shift: Tensor
    values: Tensor
    hermite: Tensor

    @classmethod
    def empty(cls, like: Tensor, extent: Extent) -> "Averages":
        units = like.shape[0]
        return cls(
            like.new_empty(units),
            like.new_empty(extent.powers, extent.legs + 1, units),
            like.new_empty(extent.series_powers, extent.terms, units),
        )

    def put(self, units: Tensor, part: "Averages") -> None:
        for whole, piece in zip(self, part, strict=True):
            whole.index_copy_(-1, units, piece)


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)  # it outlives the call, and autograd may have to keep it
def constants(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A column, sent to the device once."""
    return torch.tensor(numbers, dtype=dtype, device=device)[:, None]


def density(u: Tensor) -> Tensor:
    return torch.exp(-0.5 * u * u) / math.sqrt(2 * math.pi)


@functools.lru_cache(maxsize=64)
def hermite_recurrence(most: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """With He_k / sqrt(k!) = norms[k] y_k, one operation gives y_(k+1) = y_(k-1) + steps[k] u y_k."""
    norms = [1.0, 1.0]
    for k in range(1, most):
        norms.append(-math.sqrt(k / (k + 1)) * norms[k - 1])
    return tuple(norms[: most + 1]), tuple(norms[k] / norms[k + 1] / math.sqrt(k + 1) for k in range(most))


def hermite_rows(u: Tensor, weight: Tensor, most: int) -> tuple[Iterator[Tensor], Tensor]:
    """Rows for k = 0 to `most`, and the column of norms that turns them into weight He_k(u) / sqrt(k!)."""
    norms, steps = hermite_recurrence(most)

    def rows() -> Iterator[Tensor]:
        before, last = torch.zeros_like(u), weight
        yield last
        for step in steps:
            before, last = last, torch.addcmul(before, u, last, value=step)
            yield last

    return rows(), constants(norms, u.dtype, u.device)


def hermite_functions(u: Tensor, weight: Tensor, most: int) -> Tensor:
    """weight He_k(u) / sqrt(k!) for k = 0 to `most`, as (most + 1, len(u))."""
    rows, norms = hermite_rows(u, weight, most)
    return norms * torch.stack(list(rows))
