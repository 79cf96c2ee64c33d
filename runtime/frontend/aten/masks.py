"""Masks: huge or infinite constants that are put into a value, for a softmax, a maximum or an activation to discard."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from cumulantnet.runtime.frontend.graph import (
    Concatenation,
    Constant,
    GatherNode,
    MappedNode,
    Node,
    Sum,
    Symbolic,
    ancestry,
    apply_vertex,
    constant,
    joined,
)
from cumulantnet.runtime.frontend.maps import Rearrangement
from cumulantnet.runtime.frontend.vertices import Activation
from cumulantnet.runtime.networks.activations import ActivationFunction

Offsets = NDArray[np.float64]

_LARGE = 1e3  # a smaller constant costs no digits that matter
_INFINITE = 1e18  # the square of a larger one overflows float32
_found: weakref.WeakKeyDictionary[Node, Offsets | None] = weakref.WeakKeyDictionary()


def offsets(x: Symbolic) -> Offsets | None:
    """The large constant in each entry, or zero. None if no entry has one."""
    for node in ancestry([x.node], lambda node: node in _found or not _is_entrywise(node)):
        if node not in _found:
            with np.errstate(all="ignore"):
                _found[node] = _offsets(node)
    found = _found[x.node]
    return None if found is None or not found.any() else found.reshape(x.shape)


def is_infinite(found: Offsets) -> NDArray[np.bool_]:
    return np.abs(found) > _INFINITE


def filled(x: Symbolic, places: NDArray[np.bool_], filling: Symbolic) -> Symbolic:
    """Of the shape of `places`: the entries of `filling` where it is true, and those of x elsewhere, both in order."""
    positions = np.empty(places.shape, np.int64)
    positions[~places], positions[places] = np.arange(x.size), x.size + np.arange(filling.size)
    return joined([x, filling]).take(positions)


def zeroed(x: Symbolic, places: NDArray[np.bool_]) -> Symbolic:
    return filled(x[~places], places, constant(0.0, [int(places.sum())]))


def activated(x: Symbolic, function: ActivationFunction, name: str) -> Symbolic:
    """An activation, whose limits stand for the entries that are infinite."""
    if (found := offsets(x)) is None or not (masked := is_infinite(found)).any():
        return apply_vertex(Activation(function, x.size, name=name), [x], x.shape)
    limits = function(torch.from_numpy(found[masked]))
    return filled(activated(x[~masked], function, name) if not masked.all() else x[~masked], masked, constant(limits))


def _is_entrywise(node: Node) -> bool:
    scales = isinstance(node, MappedNode) and isinstance(node.part, Rearrangement)
    return scales or isinstance(node, GatherNode | Concatenation | Sum)


def _offsets(node: Node) -> Offsets | None:
    if isinstance(node, Constant) and not isinstance(node.entries, nn.Parameter):
        try:
            is_large = node.entries.abs() > _LARGE
            return np.array(node.entries.where(is_large, 0).tolist(), float) if is_large.any() else None
        except RuntimeError:  # on the meta device and under vmap there are no values to look at
            return None
    if not _is_entrywise(node) or all(_found[source] is None for source in node.inputs):
        return None
    parts = [np.zeros(source.size) if (found := _found[source]) is None else found for source in node.inputs]
    if isinstance(node, GatherNode):
        return parts[0][node.index]
    if isinstance(node, MappedNode) and isinstance(node.part, Rearrangement) and node.part.scale is not None:
        scaled: Offsets = parts[0] * node.part.scale.tolist()
        return scaled
    return np.concatenate(parts) if isinstance(node, Concatenation) else np.sum(parts, 0)
