"""The user's cumulants in the model's dtype. What follows from them alone is prepared once, and kept with them."""

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cumulantnet.runtime.base.modes import as_operand, is_transformed
from cumulantnet.runtime.propagation.program.program import Recipe
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics

Value = TypeVar("Value")


class InputSource:
    def __init__(self, given: Cumulants | Statistics, like: Tensor) -> None:
        self.stats = given if isinstance(given, Statistics) else None
        self.cumulants = cumulants = given.cumulants if isinstance(given, Statistics) else given
        self.like, self.subspace = like, cumulants.subspace
        self.held = self.subspace.cumulants if self.subspace else cumulants
        self.groups, self.width = math.prod(cumulants.batch_shape), cumulants.width
        self.is_constant = all(isinstance(x, Tensor) and not x.requires_grad for x in cumulants.storage.sources)
        self._memos: list[dict[Recipe, Any]] | None = None

    @property
    def outline(self) -> Hashable:
        held, stats, noise = self.held, self.stats, self.cumulants.noise_std
        sizes = self.groups, self.width, held.width, held.order, bool(self.subspace), noise is not None and len(noise)
        targets = stats and (stats.targets.shape, stats.targets.requires_grad, stats.given_weights.requires_grad)
        return sizes, targets, self.is_constant, self.like.dtype, self.like.device

    @property
    def shares(self) -> Tensor:
        assert self.stats is not None
        return as_operand(self.stats.weights, self.like)

    @property
    def targets(self) -> Tensor:
        assert self.stats is not None
        return as_operand(self.stats.targets, self.like)

    def stored(self, order: int) -> Tensor:
        """One axis of groups, and packed from order 3 on."""

        def convert() -> Tensor:
            x = self.held.packed(order)
            return as_operand(x.reshape(self.groups, *x.shape[len(self.held.batch_shape) :]), self.like).contiguous()

        return self.kept(Recipe(order), convert)

    def kept(self, recipe: Recipe, make: Callable[[], Value]) -> Value:
        if not self.is_constant:
            return make()
        if self._memos is None:
            self._memos = self._valid_memos()
        memo = self._memos[recipe.is_pooled]
        if recipe not in memo:
            memo[recipe] = make()
        value: Value = memo[recipe]
        return value

    def _valid_memos(self) -> list[dict[Recipe, Any]]:
        """What is still true of earlier runs: for the groups apart, and pooled with today's weights."""
        found, memo = None if is_transformed() else self.cumulants.storage.fingerprint(), self.cumulants.storage.memo
        if found is None:
            return [{}, {}]
        state = found, self.like.dtype, self.like.device, torch.is_inference_mode_enabled()
        if memo.get("state") != state:
            memo.update(state=state, apart={}, weights=None)
        if self.stats is None or not self.stats.weights.is_cpu:
            return [memo["apart"], {}]
        if memo["weights"] != (weights := self.stats.weights.tolist()):
            memo.update(weights=weights, pooled={})
        return [memo["apart"], memo["pooled"]]
