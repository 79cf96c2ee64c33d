"""What each way of computing vertices is asked for, and what it returns."""

from typing import NamedTuple

from torch import Tensor

# Standard deviations beyond which the Gaussian's tail is dropped.
REACH = 10.0


class Request(NamedTuple):
    """The extent of a table. `powers` is at least 2, and at least `series_powers`."""

    powers: int
    legs: int
    series_powers: int
    terms: int
    floor: float  # a unit with a smaller standard deviation is a point, and sees no kink
    on_host: bool  # whether the data may be read, to choose the work and to run compiled loops


class Table(NamedTuple):
    """Gaussian averages of f_p = (phi - shift)^p in float64. The last axis runs over the units.

    values[p - 1, k] = E[f_p^(k)], and hermite[p - 1, j - 1] = scale^j E[f_p^(j)] / sqrt(j!), where the
    scale is the standard deviation or the floor, whichever is larger.
    """

    shift: Tensor
    values: Tensor
    hermite: Tensor

    @classmethod
    def empty(cls, like: Tensor, request: Request) -> "Table":
        units = like.shape[0]
        return cls(
            like.new_empty(units),
            like.new_empty(request.powers, request.legs + 1, units),
            like.new_empty(request.series_powers, request.terms, units),
        )

    def put(self, units: Tensor, part: "Table") -> None:
        for whole, piece in zip(self, part, strict=True):
            whole.index_copy_(-1, units, piece)
