"""Which cumulants and diagrams pass from layer to layer."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.pickling import public
from cumulantnet.runtime.base.checks import whole_number

_MOST_EXACT_ORDER = 4
_MOST_COMPONENTS = 1000
_MOST_BUDGET = 8


@public()
@dataclass(frozen=True)
class Truncation:
    """Carry the cumulants up to `order` after each activation.

    `alpha_order` cuts the terms that have a higher cumulant as input or output after this many nonlinear
    vertices; Eq. 97 is `Truncation(3, alpha_order=1)`. `wide` keeps the diagrams that lead in 1/width, and at
    order 3 holds them in factors. With `components`, each group travels as a mixture of at most that many, and
    results are pooled. `budget` is the cost up to which the diagrams of an activation that is no polynomial are kept;
    by default, the least that lets every order through. `compression` says how much of the factors a wide
    network may drop for speed. 0 keeps all. The default is 1 where the network is deep enough to gain by it, else 0.
    """

    order: int
    alpha_order: int | None = None
    wide: bool = False
    components: int = 1  # a default on the class, which also serves pickles that lack the field
    budget: int | None = None
    compression: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", whole_number(self.order, "the order of a truncation"))
        if self.alpha_order is not None:
            object.__setattr__(self, "alpha_order", whole_number(self.alpha_order, "alpha_order", least=0))
        object.__setattr__(self, "components", whole_number(self.components, "components", most=_MOST_COMPONENTS))
        if self.budget is not None:
            object.__setattr__(self, "budget", whole_number(self.budget, "budget", most=_MOST_BUDGET))
            if self.alpha_order is not None:
                raise CumulantNetError("alpha_order is for polynomials and budget for other activations: give one")
            if self.wide and self.order == 3 and self.budget < 2:
                raise CumulantNetError("the factors of order 3 cost 2: give a budget of 2 or more, or leave out wide")
        if not isinstance(self.wide, bool):
            raise CumulantNetError(f"wide must be True or False, not {self.wide!r}")
        if self.wide and self.alpha_order is not None:
            raise CumulantNetError("alpha_order and wide are two rules for choosing diagrams: give one of them")
        if self.compression is not None:
            value = self.compression
            if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
                raise CumulantNetError(f"compression must be a finite number of at least 0, not {value!r}")
            object.__setattr__(self, "compression", float(value))
            if not self._compresses:
                raise CumulantNetError("compression is for Truncation(3, wide=True) with one component")

    @property
    def _compresses(self) -> bool:
        return self.order == 3 and self.wide and self.components == 1

    def _carried(self, demand: int, after: str) -> int:
        """The order to carry where later layers would read up to `demand`."""
        return min(demand, self.order)


@dataclass(frozen=True)
class Exact(Truncation):
    """Carry all that the output's mean and covariance need."""

    order: int = 2

    def _carried(self, demand: int, after: str) -> int:
        if demand > _MOST_EXACT_ORDER:
            raise CumulantNetError(
                f'truncation="exact" would need cumulants of order {demand} after {after}, and the limit is '
                f"{_MOST_EXACT_ORDER}, which the quadratic reaches at depth 2. Give an order to carry instead"
            )
        return demand


TruncationLike = int | Truncation | Literal["exact"]


def as_truncation(truncation: TruncationLike) -> Truncation:
    if isinstance(truncation, str):
        if truncation != "exact":
            raise CumulantNetError(f'truncation must be an order, a Truncation or "exact", not {truncation!r}')
        return Exact()
    return truncation if isinstance(truncation, Truncation) else Truncation(truncation)
