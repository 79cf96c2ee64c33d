"""Collects the calls of a Program while a network is lowered."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cumulantnet._support.interface import Cost, Shape, Stage, StageCost
from cumulantnet.runtime.propagation.program.program import (
    Call,
    Feed,
    KernelStage,
    Program,
    Recipe,
    Routine,
    Slot,
    TorchFunction,
)


class Builder:
    """Calls that no result needs are dropped in the end, so a lowering may offer more than is read."""

    def __init__(self, operands: Any, like: Tensor) -> None:
        self.operands, self.dtype, self.device = operands, like.dtype, like.device
        self.block = 0
        self._feeds: list[Feed] = []
        self._calls: list[Call] = []
        self._count = 0

    def _slot(self, shape: Shape, tracked: bool, recipe: Recipe | None = None) -> Slot:
        self._count += 1
        tracked = tracked and torch.is_grad_enabled()
        return Slot(self._count - 1, tuple(shape), tracked, recipe)

    def feed(self, fetch: Callable[[Any], Any], shape: Shape, tracked: bool, recipe: Recipe | None = None) -> Slot:
        """Something that is not the model's. It is not fetched before the Program runs."""
        self._feeds.append(Feed(self._slot(shape, tracked, recipe), fetch, is_parameter=False))
        return self._feeds[-1].slot

    def parameter(self, fetch: Callable[[Any], Tensor]) -> Slot:
        tensor = fetch(self.operands)
        self._feeds.append(Feed(self._slot(tensor.shape, tensor.requires_grad), fetch, is_parameter=True))
        return self._feeds[-1].slot

    def run(self, routine: Routine, *inputs: Slot, keep: bool = False, tracked: bool = False) -> tuple[Slot, ...]:
        """Add a call. With `keep`, a result that follows from the input's cumulants alone is kept with them.

        `tracked` says that the routine holds parameters of its own.
        """
        cost = routine.cost(*(slot.shape for slot in inputs))
        tracked, recipe = tracked or any(slot.tracked for slot in inputs), None
        recipes = [slot.recipe for slot in inputs if slot.recipe]
        if keep and len(recipes) == len(inputs):
            recipe = Recipe((routine.name, *recipes), any(part.is_pooled for part in recipes))
        outputs = tuple(self._slot(shape, tracked, recipe) for shape in cost.outputs)
        self._calls.append(Call(routine, inputs, outputs, cost, self.block))
        return outputs

    def stage(self, stage: Stage, *inputs: Slot, keep: bool = False) -> tuple[Slot, ...]:
        return self.run(KernelStage(stage), *inputs, keep=keep)

    def compute_many(
        self,
        name: str,
        function: Callable[..., Any],
        *inputs: Slot,
        shapes: Sequence[Shape],
        operations: int = 0,
        products: int = 0,
        scratch: int = 0,
        sides: tuple[tuple[int, ...], ...] | None = None,
        keep: bool = False,
        tracked: bool = False,
    ) -> tuple[Slot, ...]:
        """Call a torch function. `products` are its operations in matrix products, and `operations` the others.

        `scratch` counts the entries of its temporaries. `sides` lists the inputs that each side of the products depends
        on: by default the first on one side, and the others opposite.
        """
        forward = [Cost("elementwise", operations, sum(map(math.prod, shapes)) + scratch)]
        if products:
            sides = sides or (tuple(range(len(inputs))[:1]), tuple(range(1, len(inputs))))
            forward.append(Cost("contract", products, operands=sides))
        adjoint = [Cost("", entries=sum(math.prod(slot.shape) for slot in inputs if slot.tracked) + scratch)]
        routine = TorchFunction(name, function, StageCost(shapes, forward, adjoint), tracked)
        return self.run(routine, *inputs, keep=keep, tracked=tracked)

    def compute(self, name: str, function: Callable[..., Any], *inputs: Slot, shape: Shape, **options: Any) -> Slot:
        """As `compute_many`, for one result."""
        return self.compute_many(name, function, *inputs, shapes=[shape], **options)[0]

    def full(self, shape: Shape, value: float) -> Slot:
        dtype, device = self.dtype, self.device
        return self.compute("constant", lambda: torch.full(shape, value, dtype=dtype, device=device), shape=shape)

    def program(self) -> Program:
        """Every call so far. An objective adds calls to earlier blocks, and these move there to free memory early."""
        calls = sorted(self._calls, key=lambda call: call.block)
        return Program(tuple(self._feeds), tuple(calls), (), self._count, self.dtype.itemsize)
