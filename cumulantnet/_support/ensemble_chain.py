"""Averages over weights: the chain of a few inputs through the layers. Each array has one axis of such groups.

An input has a field z, and tangents t and s whose covariance is the tangent kernel. Given the layer before, a unit's
fields are Gaussian, and their covariances are the chain's variables. A colour names a kind: "zz" is the kernel.
Each layer measures z in its own `basis`, in which the kernel's fluctuations are of order one.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cumulantnet._support.gaussian_averages import Numbers
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet._support.interface import Colours, EnsembleKernel, Part, passes_tangents


class RandomLayer(NamedTuple):
    """An activation on `width` units, and the scales of the linear map after it."""

    function: Integrand
    width: int
    weight_std: Tensor
    bias_std: Tensor


class Fields(ABC):
    """The Gaussian fields of `inputs` inputs at infinite width, before one activation."""

    inputs: int
    is_hard: Tensor | None = None  # marks the groups for which this way of averaging fails

    @abstractmethod
    def covariance(self, colour: str) -> Tensor:
        """(groups, inputs, inputs): the kernel, or for "tt" the tangent kernel."""

    @property
    @abstractmethod
    def basis(self) -> Tensor:
        """(groups, inputs, inputs): z = basis u."""

    @abstractmethod
    def following(self, layer: RandomLayer) -> Self:
        """Those of the next layer. After this call, `averages` are those of this `layer`."""

    @abstractmethod
    def averages(self, outer: Colours, derivatives: Numbers) -> Tensor:
        """(groups, *variables, len(derivatives)): the mean of a product of two features for each outer variable.

        The feature of z is weight_std phi(z), in the next basis, and that of a tangent weight_std phi'(z). Each row of
        `derivatives` counts those by each u.
        """

    def between(self, colour: str) -> Tensor:
        """(groups,): the covariance of the first input and the last."""
        return self.covariance(colour)[:, 0, -1]


class ChainState(NamedTuple):
    fields: Fields
    parts: dict[Part, Tensor]  # none before the first activation

    def cumulant(self, colours: Colours, power: int) -> Tensor:
        """(groups, *variables): the part of this power of 1/width."""
        if not self.parts or power < len(colours) - 1:
            sizes = (len(variables(colour, self.fields.inputs)[0]) for colour in colours)
            return self.fields.basis.new_zeros(len(self.fields.basis), *sizes)
        found = self.parts[Part(colours, power)]
        for axis in range(1, colours.count("zz") + 1):
            found = _out_of_basis(found, axis, self.fields.basis)
        return found

    def mean_terms(self, colour: str, order: int) -> Tensor:
        """(order + 1, groups), between the first input and the last."""
        later = (self.cumulant((colour,), power)[:, self.fields.inputs - 1] for power in range(1, order + 1))
        return torch.stack([self.fields.between(colour), *later])


@functools.cache
def variables(colour: str, inputs: int) -> tuple[Numbers, ...]:
    """The two inputs of each variable."""
    return np.triu_indices(inputs) if colour[0] == colour[1] else np.divmod(np.arange(inputs**2), inputs)


def chain(kernel: EnsembleKernel | None, fields: Fields, layers: Sequence[RandomLayer]) -> Iterator[ChainState]:
    """The state after each linear map. Without a `kernel` it has only infinite width."""
    state = ChainState(fields, {})
    yield state
    for layer in layers:
        following = state.fields.following(layer)
        state = ChainState(following, _next_parts(kernel, state, following, layer.width) if kernel else {})
        yield state


def _next_parts(kernel: EnsembleKernel, state: ChainState, following: Fields, width: int) -> dict[Part, Tensor]:
    vertices = _Vertices(state.fields)

    def vertex(outer: Colours, legs: Colours) -> Tensor:
        if legs and not state.parts:  # the first kernel does not fluctuate
            return vertices.zeros(outer + legs)
        return vertices.cumulant(outer, legs) * float(width) ** (1 - len(outer))

    given = [state.parts[part] if state.parts else vertices.zeros(part.colours) for part in kernel.parts]
    results = kernel.recursion(*itertools.starmap(vertex, kernel.vertices), *given)
    parts = {part: _symmetrised(each, part.colours) for part, each in zip(kernel.parts, results, strict=True)}
    for colour in ("tt", "ss"):  # the layer's own weights add the kernel to each tangent's covariance
        for part in (part for part in kernel.parts if colour in part.colours):
            axis = part.colours.index(colour)
            other = parts[Part(("zz", *part.colours[:axis], *part.colours[axis + 1 :]), part.power)]
            parts[part] = parts[part] + _out_of_basis(other, 1, following.basis).movedim(1, axis + 1)
    if (is_hard := state.fields.is_hard) is not None:  # or they would overflow, and spoil the gradient
        return {part: each.masked_fill(is_hard.view(-1, *[1] * len(part.colours)), 0) for part, each in parts.items()}
    return parts


def _out_of_basis(values: Tensor, axis: int, basis: Tensor) -> Tensor:
    """From u to z, on one axis of kernels."""
    a, b = variables("zz", basis.shape[1])
    left, right = basis[:, a], basis[:, b]
    change = (left[..., a] * right[..., b] + left[..., b] * right[..., a]) / torch.from_numpy(1.0 + (a == b))
    moved = values.movedim(axis, 1)
    return (change @ moved.reshape(*change.shape[:2], -1)).view(moved.shape).movedim(1, axis)


def _symmetrised(values: Tensor, kinds: Sequence[Any]) -> Tensor:
    """The mean over the orders of axes of one kind."""
    for last, kind in enumerate(kinds):
        if alike := [axis for axis in range(last) if kinds[axis] == kind]:
            values = sum((values.transpose(axis + 1, last + 1) for axis in alike), values) / (len(alike) + 1)
    return values


class _Vertices:
    """Derivatives of moments and cumulants of the next layer's variables, as arrays (groups, *outer, *legs)."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._found: dict[tuple[Any, ...], Tensor] = {}

    def zeros(self, colours: Colours) -> Tensor:
        return self._fields.basis.new_zeros(()).expand(len(self._fields.basis), *map(self._size, colours))

    def _size(self, colour: str) -> int:
        return len(variables(colour, self._fields.inputs)[0])

    def _moment(self, outer: Colours, legs: Colours) -> Tensor:
        """By Price's theorem, a derivative by a covariance is one by each of its two fields."""
        if (key := ("moment", outer, legs)) not in self._found:
            derivatives, places, factor, pairs = _layout(outer, legs, self._fields.inputs)
            if (shared := (outer, int(derivatives[0].sum()))) not in self._found:
                self._found[shared] = self._fields.averages(outer, derivatives)
            moment = self._found[shared][..., places] * factor
            for a, b in pairs:
                moment = moment * self._fields.covariance("tt")[:, a, b]
            self._found[key] = moment
        return self._found[key]

    def cumulant(self, outer: Colours, legs: Colours) -> Tensor:
        if len(outer) == 1:
            return self._moment(outer, legs)
        if (key := ("cumulant", outer, legs)) not in self._found:
            colours, total = outer + legs, self._moment(outer, legs)
            for count, sides, first, second in _splits(outer, legs):
                shapes = (
                    [self._size(c) if at == side else 1 for c, at in zip(colours, sides, strict=True)]
                    for side in (0, 1)
                )
                left, right = self.cumulant(*first), self._moment(*second)
                total = total - count * left.reshape(-1, *next(shapes)) * right.reshape(-1, *next(shapes))
            self._found[key] = _symmetrised(total, [(axis < len(outer), c) for axis, c in enumerate(colours)])
        return self._found[key]


@functools.cache
def _splits(outer: Colours, legs: Colours) -> list[tuple[Any, ...]]:
    """A moment is a sum of cumulants that hold its first factor, times moments of the rest. Legs go to either side."""
    counts, examples = Counter[Any](), {}
    for others in itertools.product((0, 1), repeat=len(outer) + len(legs) - 1):
        sides = (0, *others)
        places = (outer, sides[: len(outer)]), (legs, sides[len(outer) :])
        halves = tuple(
            tuple(tuple(c for c, at in zip(*place, strict=True) if at == side) for place in places) for side in (0, 1)
        )
        if halves[1][0] and all(passes_tangents(*half) for half in halves):
            counts[halves] += 1
            examples[halves] = sides
    return [(count, examples[halves], *halves) for halves, count in counts.items()]


@functools.lru_cache(maxsize=512)
def _layout(outer: Colours, legs: Colours, inputs: int) -> tuple[Numbers, Tensor, Tensor, list[list[Numbers]]]:
    """The distinct derivatives by u, and the place among them of each entry of the legs. Then what the tangents give.

    That is a number for each entry, and the covariance of each tangent that no leg differentiates.
    """
    axes = len(outer) + len(legs)
    ends: dict[tuple[bool, str], list[Numbers]] = {(is_leg, f): [] for is_leg in (False, True) for f in "zts"}
    factor: Any = np.ones(())
    for axis, colour in enumerate(outer + legs):
        a, b = (each.reshape([-1 if i == axis else 1 for i in range(axes)]) for each in variables(colour, inputs))
        ends[axis >= len(outer), colour[0]].append(a)
        ends[axis >= len(outer), colour[1]].append(b)
        if axis >= len(outer) and colour[0] == colour[1]:
            factor = factor / (1 + (a == b))
    pairs = []
    for tangent in "ts":
        if taken := ends[True, tangent]:
            orders = itertools.permutations(ends[False, tangent])
            factor = factor * sum(functools.reduce(np.multiply, map(np.equal, taken, order)) * 1.0 for order in orders)
        elif ends[False, tangent]:
            pairs.append(ends[False, tangent])
    shape = [len(variables(colour, inputs)[0]) for colour in legs]
    by_u = [np.broadcast_to(end[(0,) * len(outer)], shape).ravel() for end in ends[True, "z"]]
    listed = np.sort(np.array(by_u, np.int16).reshape(len(by_u), int(np.prod(shape))), 0)
    codes = inputs ** np.arange(len(by_u)) @ listed
    _, first, places = np.unique(codes, return_index=True, return_inverse=True)
    derivatives = (listed[:, first, None] == np.arange(inputs)).sum(0)
    with torch.inference_mode(False):
        return derivatives, torch.tensor(places.reshape(shape)), torch.tensor(factor), pairs


def slope_of(function: Integrand, z: Tensor) -> Tensor:
    """phi'(z), as training sees it."""
    with torch.inference_mode(False), torch.enable_grad():
        point = z if z.requires_grad else z.clone().requires_grad_()
        if not (values := function.phi(point)).requires_grad:
            return torch.zeros_like(z)
        return torch.autograd.grad(values.sum(), point, create_graph=z.requires_grad)[0]
