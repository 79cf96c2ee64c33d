"""The operations of a small traced model, kept for as long as its tensors hold the same numbers."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cumulantnet.runtime.base.modes import is_functorch_active
from cumulantnet.runtime.frontend.maps import Affine
from cumulantnet.runtime.frontend.vertices import Activation, Operation

Given = Mapping[int, Tensor]
_MOST_ENTRIES = 2**18  # comparing more takes as long as reading the model


class Reused:
    def __init__(self) -> None:
        self._modes: object = None
        self._numbers: Sequence[Tensor] = ()
        self._operations: list[Operation] | None = None
        self._may_keep = True

    def __call__(self, given: Given, read: Callable[[Given], list[Operation]]) -> list[Operation]:
        if not self._may_keep or is_functorch_active():
            return read(given)
        tensors = list(given.values())
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), [x.requires_grad for x in tensors]
        if self._operations and modes == self._modes and all(map(torch.equal, tensors, self._numbers)):
            return self._operations
        is_small = sum(x.numel() for x in tensors) <= _MOST_ENTRIES
        if not (is_small and all(x.is_cpu and x.layout == torch.strided for x in tensors)):
            self._may_keep = False
            return read(given)
        self._modes, self._numbers, self._operations = modes, [x.clone() for x in tensors], None
        operations = read(dict(zip(given, self._numbers, strict=True)))
        maps = [step for step in operations if isinstance(step, Affine)]
        self._may_keep = all(type(step) in (Affine, Activation) for step in operations)
        if self._may_keep:
            self._share_graph(maps)
            self._operations = operations
        return operations

    def _share_graph(self, maps: Sequence[Affine]) -> None:
        places = [(step, name) for step in maps for name in ("weight", "bias") if _is_tracked(getattr(step, name))]
        if places:
            made, sources = [getattr(*place) for place in places], filter(_is_tracked, self._numbers)
            for (step, name), tensor in zip(places, _Lasting.apply(self._forget(), made, *sources), strict=True):
                setattr(step, name, tensor)

    def _forget(self) -> Callable[[], None]:
        reference = weakref.ref(self)  # the graph must not hold its own outputs
        return lambda: setattr(owner, "_operations", None) if (owner := reference()) else None


def _is_tracked(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


class _Lasting(torch.autograd.Function):
    """Stands for the graph from `sources` to `made`, and keeps it through any number of backward passes."""

    @staticmethod
    def forward(context: Any, forget: Callable[[], None], made: Sequence[Tensor], *sources: Tensor) -> Any:
        context.graph, context.forget = (made, sources), forget
        return tuple(tensor.detach() for tensor in made)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        if again := torch.is_grad_enabled():  # a second derivative will run through the graph itself, and free it
            context.forget()
        return None, None, *torch.autograd.grad(*context.graph, gradients, True, again, allow_unused=True)
