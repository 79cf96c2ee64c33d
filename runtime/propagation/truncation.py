"""Which cumulants and diagrams pass from layer to layer."""

from dataclasses import dataclass
from typing import Literal

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.base.checks import whole_number


@dataclass(frozen=True)
class Truncation:
    """Carry the cumulants up to `order` after each activation.

    `alpha_order` cuts the terms that have a higher cumulant as input or output after this many nonlinear
    vertices; Eq. 97 is `Truncation(3, alpha_order=1)`. `wide` keeps the diagrams that lead in 1/width, and at
    order 3 holds them in factors.
    """

    order: int
    alpha_order: int | None = None
    wide: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", whole_number(self.order, "the order of a truncation"))
        if self.alpha_order is not None:
            object.__setattr__(self, "alpha_order", whole_number(self.alpha_order, "alpha_order", least=0))
        if not isinstance(self.wide, bool):
            raise CumulantNetError(f"wide must be True or False, not {self.wide!r}")
        if self.wide and self.alpha_order is not None:
            raise CumulantNetError("alpha_order and wide are two rules for choosing diagrams: give one of them")


TruncationLike = int | Truncation | Literal["exact"]


def as_truncation(truncation: TruncationLike) -> Truncation | None:
    """None stands for "exact"."""
    if isinstance(truncation, str):
        if truncation != "exact":
            raise CumulantNetError(f'truncation must be an order, a Truncation or "exact", not {truncation!r}')
        return None
    return truncation if isinstance(truncation, Truncation) else Truncation(truncation)
