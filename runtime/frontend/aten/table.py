"""The table of rules.

A rule takes an AtenCall and then the ATen operation's arguments. Those that depend on the input or on a random draw are
Symbolic, the others real tensors. It returns a Symbolic, or a tuple where None is a result that must not be read.
It may return NotImplemented, to leave the call to the next rule, or raise a CumulantNetError with its reason.
Views and writes in place need no rules: "add" serves `add_` too.

An operation that other torch operations can express is easier as a decomposition: a plain function of tensors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from cumulantnet.runtime.frontend.graph import Symbolic

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[str, list[Callable[..., Any]]] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


class AtenCall(NamedTuple):
    kind: str
    name: str  # for the vertices that the rule makes
    results: tuple[Tensor, ...]  # on the probe: read only their shapes and dtypes
    overload: Any  # the operation as it was called

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.results[0].shape)

    @property
    def operation(self) -> Callable[..., Any]:
        """The form that does not work in place."""
        operation: Callable[..., Any] = getattr(torch.ops.aten, self.kind)
        return operation


def rule(*kinds: str, first: bool = False) -> Callable[[Function], Function]:
    """Enter a rule for these ATen operations, after those that they have, or `first`."""

    def enter(function: Function) -> Function:
        for kind in kinds:
            rules = RULES.setdefault(kind, [])
            rules.insert(0 if first else len(rules), function)
        return function

    return enter


def decomposition(*kinds: str) -> Callable[[Function], Function]:
    """Enter a plain torch function that is traced in place of these operations, and gives their leading results."""

    def enter(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(kinds, function))
        return function

    return enter


def any_symbolic(*operands: Any) -> bool:
    return any(
        any_symbolic(*item) if isinstance(item, list | tuple) else isinstance(item, Symbolic) for item in operands
    )
