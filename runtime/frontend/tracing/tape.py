"""What a run of a model leaves: its operations in order, on numbered slots that are each written once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.frontend.graph import Index

INPUT = 0  # the probe's slot
_PLAIN, _NESTED = {int, float, bool, type(None)}, (list, tuple, dict)


class Known(NamedTuple):
    """A tensor that depends neither on the input nor on a random draw."""

    slot: int


@dataclass(frozen=True)
class Traced:
    """Any other tensor: the entries `index`, or all, of some slots laid end to end."""

    slots: tuple[int, ...]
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
    results: dict[int, Tensor]  # by slot
    has_gradients: bool  # False under torch.no_grad()
    place: Place | None  # None for a step on Known tensors alone


@dataclass
class Tape:
    shape: tuple[int, ...]  # of one sample
    like: Tensor  # the model's dtype and device
    probe: Tensor  # (copies, *shape), one sample repeated
    steps: list[TapeStep] = field(default_factory=list)
    given: dict[int, Tensor] = field(default_factory=dict)  # parameters, buffers and other tensors from outside
    written: set[int] = field(default_factory=set)  # Known slots whose memory some step changes
    trainable: set[int] = field(default_factory=set)  # slots that pass a gradient to a given tensor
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
