"""How a gradient becomes a step: the optimiser, its weight decay, and the course of the learning rate."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cumulantnet._base.errors import CumulantNetError

OptimiserLike = Optimizer | Callable[..., Optimizer] | None
ScheduleLike = str | Callable[[float], float]

_WARM_UP = 0.1


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": _cosine,
    "one_cycle": lambda done: done / _WARM_UP if done < _WARM_UP else _cosine((done - _WARM_UP) / (1 - _WARM_UP)),
}


def size_of(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise CumulantNetError(f"{name} must be a finite number that is not negative, not {value!r}")
    return float(value)


@dataclass(frozen=True)
class Descent:
    steps: int
    lr: float
    weight_decay: float
    schedule: ScheduleLike
    optimiser: OptimiserLike

    def __post_init__(self) -> None:
        size_of(self.lr, "lr")
        size_of(self.weight_decay, "weight_decay")
        if not (callable(self.schedule) or (isinstance(self.schedule, str) and self.schedule in SCHEDULES)):
            names = ", ".join(f'"{name}"' for name in SCHEDULES)
            raise CumulantNetError(f"schedule must be {names} or a function on [0, 1], not {self.schedule!r}")
        if isinstance(self.optimiser, Optimizer) and self.weight_decay:
            raise CumulantNetError("an optimiser that is already made has its own weight decay: set it there")

    @property
    def is_plain_adam(self) -> bool:
        return self.optimiser is None and not self.weight_decay and self.schedule == "constant"

    def factor(self, step: int) -> float:
        """On the learning rate. It is read at the middle of the step, so that no step is wasted at zero."""
        course = SCHEDULES[self.schedule] if isinstance(self.schedule, str) else self.schedule
        return size_of(course((step + 0.5) / self.steps), "the schedule's value")

    def start(self, parameters: list[Tensor]) -> Optimizer:
        if self.optimiser is None:
            # The fused kernel ignores strides.
            fused = all((p.is_cpu or p.is_cuda) and p.is_contiguous() for p in parameters)
            kind = torch.optim.AdamW if self.weight_decay else torch.optim.Adam
            return kind(parameters, float(self.lr), weight_decay=float(self.weight_decay), fused=fused)
        made: Any = self.optimiser
        if callable(made):
            try:
                made = made(
                    parameters, lr=self.lr, **({"weight_decay": self.weight_decay} if self.weight_decay else {})
                )
            except (TypeError, ValueError) as error:
                raise CumulantNetError(f"cannot make the optimiser: {error}") from error
        if not isinstance(made, Optimizer):
            raise CumulantNetError(f"optimiser must be a torch optimiser or its class, not {self.optimiser!r:.60}")
        if set(map(id, parameters)).isdisjoint(id(p) for group in made.param_groups for p in group["params"]):
            raise CumulantNetError("the optimiser holds none of this model's trainable parameters")
        return made
