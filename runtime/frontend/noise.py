"""Noise that a model draws: tensors of independent entries, which are no units of the state."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Law = Literal["normal", "uniform", "bernoulli"]


@dataclass(frozen=True, eq=False)
class Noise:
    """offset + scale * draw, entry by entry. A draw is N(0, 1), uniform on [0, 1), or 1 with the given `chance`.

    All three tensors have the shape of the noise.
    """

    law: Law
    offset: Tensor
    scale: Tensor
    chance: Tensor | None = None

    @property
    def requires_grad(self) -> bool:
        return self.offset.requires_grad or self.scale.requires_grad

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> "Noise":
        chance = None if self.chance is None else move(self.chance)
        return replace(self, offset=move(self.offset), scale=move(self.scale), chance=chance)

    def cumulants(self, order: int) -> list[Tensor]:
        """Of each entry, up to `order`. Those after the list's end are zero."""
        if self.law == "normal":
            return [self.offset, self.scale**2][:order]
        moments = [1 / (n + 1) if self.chance is None else self.chance for n in range(order + 1)]
        found: list[Tensor | float] = []
        for n in range(1, order + 1):
            found.append(moments[n] - sum(math.comb(n - 1, m - 1) * found[m - 1] * moments[n - m] for m in range(1, n)))
        first, *higher = (cumulant * self.scale**n for n, cumulant in enumerate(found, 1))
        return [self.offset + first, *higher]

    def sample(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        """One draw for each row of `like`."""
        draw = torch.randn if self.law == "normal" else torch.rand
        device = like.device if generator is None else generator.device
        drawn = draw(len(like), *self.scale.shape, generator=generator, dtype=like.dtype, device=device).to(like)
        drawn = drawn if self.chance is None else (drawn < self.chance).to(like)
        return self.offset.to(like) + self.scale.to(like) * drawn
