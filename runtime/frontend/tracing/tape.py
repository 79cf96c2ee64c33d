"""What tracing leaves: the operations in order, on numbered registers that are each written once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.graph import Index

INPUT = 0  # the probe's register
_PLAIN, _NESTED = {int, float, bool, type(None)}, (list, tuple, dict)


class Known(NamedTuple):
    """A tensor that depends neither on the input nor on a random draw."""

    register: int


@dataclass(frozen=True)
class Traced:
    """Any other tensor: the entries `index`, or all, of some registers laid end to end."""

    registers: tuple[int, ...]
    index: Index | None
    shape: tuple[int, ...]
    is_detached: bool


class Place(NamedTuple):
    name: str  # "layer 2 (ReLU)", or "relu in layer 2 (Block)"
    line: str  # the innermost line of the user's code, or nothing

    def refusal(self, reason: object) -> CumulantNetError:
        return CumulantNetError(f"cannot propagate through {self.name}: {reason}{self.line}")


@dataclass(frozen=True)
class TapeStep:
    kind: str  # ATen's name, without the underscore of a form that works in place
    operation: Callable[..., Any]
    arguments: tuple[Any, ...]  # with Known and Traced for tensors
    options: dict[str, Any]
    results: dict[int, Tensor]  # by register
    has_gradients: bool  # False under torch.no_grad()
    place: Place | None  # None for a step on Known tensors alone


@dataclass
class Tape:
    shape: tuple[int, ...]  # of one sample
    like: Tensor  # the model's dtype and device
    probe: Tensor  # (copies, *shape), one sample repeated
    steps: list[TapeStep] = field(default_factory=list)
    given: dict[int, Tensor] = field(default_factory=dict)  # parameters, buffers and other tensors from outside
    written: set[int] = field(default_factory=set)  # Known registers whose memory some step changes
    trainable: set[int] = field(default_factory=set)  # registers that pass a gradient to a given tensor
    output: Traced | None = None
    has_draws: bool = False
    reads_constants: bool = False  # into Python, so that other weights might give other steps
    has_own_gradients: bool = False  # such as those of an autograd.Function

    @property
    def stops_gradients(self) -> bool:
        """Whether some value that depends on the input is detached."""
        steps = [step for step in self.steps if step.place]
        values = items_in([self.output, *((step.arguments, step.options) for step in steps)], Traced)
        return any(value.is_detached for value in values) or not all(step.has_gradients for step in steps)


def items_in(structure: Iterable[Any], kind: Any) -> list[Any]:
    """The items of a kind in nested lists, tuples and dicts."""
    found = []
    for item in structure.values() if type(structure) is dict else structure:
        if type(item) in _PLAIN:
            continue
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _NESTED):
            found += items_in(item, kind)
    return found


def substituted(structure: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Nested lists, tuples and dicts with each item of a kind changed."""
    if isinstance(structure, kind):
        return change(structure)
    if not isinstance(structure, _NESTED):
        return structure
    if isinstance(structure, dict):
        return {key: substituted(item, kind, change) for key, item in structure.items()}
    items = [item if type(item) in _PLAIN else substituted(item, kind, change) for item in structure]
    return items if isinstance(structure, list) else tuple(items)


def tensors_in(structure: Any) -> list[Tensor]:
    return items_in(structure if type(structure) is tuple else (structure,), Tensor)


_REGISTER = 32  # a code holds an entry's register above this bit, and its position below


class Contents:
    """One block of memory, at first filled by one tensor."""

    def __init__(self, register: int, tensor: Tensor) -> None:
        self._sizes = {register: tensor.numel()}
        self._length = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._codes: Index | None = None  # None while the memory is the register, in order
        if not self._is_all(tensor):
            self._codes = np.full(self._length, register << _REGISTER)
            self.write(register, tensor)

    def write(self, register: int, view: Tensor) -> None:
        if self._is_all(view):
            self._sizes, self._codes = {}, None
        else:
            self._window(view)[...] = ((register << _REGISTER) + np.arange(view.numel())).reshape(view.shape)
        self._sizes[register] = view.numel()

    def read(self, view: Tensor, is_detached: bool) -> Traced:
        if self._codes is None and self._is_all(view):
            return Traced(tuple(self._sizes), None, tuple(view.shape), is_detached)
        codes = self._window(view).flatten()
        registers, owners = np.unique(codes >> _REGISTER, return_inverse=True)
        starts = np.cumsum([0, *(self._sizes[register] for register in registers)])
        return Traced(tuple(registers.tolist()), starts[owners] + codes % 2**_REGISTER, tuple(view.shape), is_detached)

    def _is_all(self, view: Tensor) -> bool:
        return view.numel() == self._length and view.is_contiguous()

    def _window(self, view: Tensor) -> Index:
        if self._codes is None:
            self._codes = (next(iter(self._sizes)) << _REGISTER) + np.arange(self._length)
        strides = [self._codes.itemsize * stride for stride in view.stride()]
        return np.lib.stride_tricks.as_strided(self._codes[view.storage_offset() :], view.shape, strides)
