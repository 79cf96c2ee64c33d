"""The operations of a small traced model, kept for as long as its tensors hold the same numbers."""

from collections.abc import Callable, Mapping, Sequence
from threading import Event
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cumulantnet.runtime.base.modes import is_functorch_active
from cumulantnet.runtime.frontend.maps import Affine
from cumulantnet.runtime.frontend.vertices import Activation, Operation

Given = Mapping[int, Tensor]
_MOST_ENTRIES = 2**18  # comparing more takes as long as reading the model


class _Kept(NamedTuple):
    modes: object
    numbers: Sequence[Tensor]
    operations: list[Operation]
    is_spent: Event


class Reused:
    def __init__(self) -> None:
        self._kept: _Kept | None = None  # replaced whole, since threads may share it
        self._may_keep = True

    def __call__(self, given: Given, read: Callable[[Given], list[Operation]]) -> list[Operation]:
        if not self._may_keep or is_functorch_active():
            return read(given)
        tensors, kept = list(given.values()), self._kept
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), [x.requires_grad for x in tensors]
        if kept and kept.modes == modes and not kept.is_spent.is_set() and all(map(torch.equal, tensors, kept.numbers)):
            return kept.operations
        is_small = sum(x.numel() for x in tensors) <= _MOST_ENTRIES
        if not (is_small and all(x.is_cpu and x.layout == torch.strided for x in tensors)):
            self._may_keep = False
            return read(given)
        numbers = [x.clone() for x in tensors]
        operations = read(dict(zip(given, numbers, strict=True)))
        self._may_keep = all(type(step) in (Affine, Activation) for step in operations)
        if self._may_keep:
            self._kept = _Kept(modes, numbers, operations, _share_graph(operations[::2], numbers))
        return operations


def _share_graph(maps: Sequence[Operation], sources: Sequence[Tensor]) -> Event:
    """In place. The event tells when the graph can serve no more."""
    places = [(step, name) for step in maps for name in ("weight", "bias") if _is_tracked(getattr(step, name))]
    made, is_spent = [getattr(*place) for place in places], Event()
    lasting = _Lasting.apply(is_spent, made, *filter(_is_tracked, sources)) if made else ()  # type: ignore[no-untyped-call]
    for (step, name), tensor in zip(places, lasting, strict=True):
        setattr(step, name, tensor)
    return is_spent


def _is_tracked(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


class _Lasting(torch.autograd.Function):
    """Stands for the graph from `sources` to `made`, and keeps it through any number of backward passes."""

    @staticmethod
    def forward(context: Any, is_spent: Event, made: Sequence[Tensor], *sources: Tensor) -> Any:
        context.graph, context.is_spent = (made, sources), is_spent
        return tuple(tensor.detach() for tensor in made)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        if again := torch.is_grad_enabled():  # a second derivative will run through the graph itself, and free it
            context.is_spent.set()
        made, sources = context.graph
        return None, None, *torch.autograd.grad(made, sources, gradients, True, again, allow_unused=True)
