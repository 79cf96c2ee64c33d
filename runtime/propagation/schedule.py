"""Chooses each layer's kernel. Demand runs backwards: no layer gives an order that nothing after it reads."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import groupby
from math import inf, prod
from typing import Any, NamedTuple

from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.family import GENERAL, QUADRATIC, Family, polynomial_family
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.spec import Couplings, Fourth, KernelSpec, Third, general_spec
from cumulantnet._support.gaussian_series import SERIES_TOLERANCE
from cumulantnet.runtime.backends.kernels import check_mask
from cumulantnet.runtime.frontend.network import Activation, own_shape, read_network
from cumulantnet.runtime.frontend.vertices import AddedNoise, Gate, Vertex, powers_of, segments_of
from cumulantnet.runtime.propagation.truncation import Exact, Truncation, TruncationLike, as_truncation
from cumulantnet.runtime.statistics.cumulants import Cumulants

# Compressing takes longer than it saves below this width, and with fewer layers than _LAYERS + _UNITS / width.
_NARROWEST, _LAYERS, _UNITS = 128, 8, 2048
_USUAL_COMPRESSION = 1.0


class Chain(NamedTuple):
    """Activations in a row that carry order 3 in factors, and the place of one among them."""

    length: int
    place: int
    compression: float | None  # as the user gave it

    def is_deep(self, width: int) -> bool:
        return width >= _NARROWEST and (self.length - _LAYERS) * width >= _UNITS

    def share(self, width: int) -> float:
        """Of the terms' squared norm, what may be lost to save 4 width^3 operations in a layer.

        Over the width, the loss keeps in step with the truncation's own error.
        """
        compression = _USUAL_COMPRESSION * self.is_deep(width) if self.compression is None else self.compression
        return compression / width if width >= _NARROWEST else 0.0


Mask = Collection[str] | Mapping[int, Collection[str]] | None

_HIGHEST_DEGREE = 64  # deriving a kernel takes a time that grows as a high power of the degree


@dataclass(frozen=True)
class Block:
    """A linear map and the vertex after it."""

    position: int
    vertex: Any
    held: int  # the highest order that enters
    order: int  # the highest order that it gives
    spec: KernelSpec | None  # the kernel of an activation
    parts: tuple["Block", ...] = ()  # of a gate beyond order 2: its activation and its product
    chain: Chain | None = None
    tolerance: float = SERIES_TOLERANCE  # of its summed edges


@dataclass(frozen=True)
class Schedule:
    blocks: tuple[Block, ...]
    order: int  # of the result
    lacks: int | None  # the order that an exact result needs of the input, if the input stops below it
    is_exact: bool  # the result is, up to its order. An input of order 2 counts as Gaussian, and of order 1 as a point.
    starts_exactly: bool  # the mean and covariance after the first nonlinear vertex are

    @cached_property
    def specs(self) -> tuple[KernelSpec, ...]:
        return tuple(block.spec for block in self.blocks if block.spec)

    @cached_property
    def is_safe(self) -> bool:
        """Whether every step is exact for a proper distribution, so that no variance can be negative."""
        return all(block.held <= 2 for block in self.blocks) and not any(spec.mask for spec in self.specs)


def schedule(vertices: Sequence[Any], held: int, truncation: Truncation, mask: Mask, order: int) -> Schedule:
    """The blocks that take an input of order `held` to an output of this `order`."""
    blocks = _chained(_blocks(vertices, held, truncation, order), truncation)
    if mask is not None:
        # An id is checked against every order of the rule, so that one mask serves `propagate` and `loss`.
        masks = _masks(mask, tuple(block.spec for block in _blocks(vertices, held, truncation, truncation.order)))
        blocks = [replace(b, spec=replace(b.spec, mask=masks[b.position])) if b.spec else b for b in blocks]
    needed = (
        blocks[0].order * (_degree(vertices[0], truncation) or 1) if blocks and isinstance(truncation, Exact) else 0
    )
    nonlinear = [block.position for block in blocks if _degree(block.vertex, truncation) != 1]
    first = blocks[: nonlinear[0] + 1] if nonlinear else blocks
    is_certain = held == 1 and not any(vertex.noise for vertex in vertices)
    is_split = truncation.components > 1 and (len(nonlinear) > 1 or order > 2)
    return Schedule(
        tuple(blocks),
        order,
        lacks=needed if needed > held else None,
        is_exact=(is_certain and mask is None) or (_exact_order(blocks, held, truncation) >= order and not is_split),
        starts_exactly=_exact_order(first, held, truncation) >= min(first[-1].order if first else order, 2),
    )


def _exact_order(blocks: Sequence[Block], held: int, truncation: Truncation) -> float:
    """The order up to which the cumulants after these blocks are exact. For a Gaussian there is no end to it."""
    exact = inf if held <= 2 else held
    for block in (part for whole in blocks for part in whole.parts or [whole]):
        vertex, spec, degree = block.vertex, block.spec, _degree(block.vertex, truncation)
        if spec and (spec.mask or spec.alpha_order is not None):
            return 0
        if isinstance(vertex, AddedNoise) and vertex.noise.law == "normal" and exact == inf and block.order > 1:
            continue
        if degree:
            exact = min(block.order, exact / degree) // 1
        else:  # summed edges give the mean and covariance for a Gaussian; any other vertex is a closure
            exact = min(block.order, 2) if exact == inf and isinstance(vertex, Activation | Gate) else 0
    return exact


def activation_kernels(
    model: nn.Module,
    cumulants: Cumulants,
    truncation: TruncationLike = 2,
    input_shape: Sequence[int] | None = None,
) -> list[KernelSpec | None]:
    """The kernel that `propagate` uses at each vertex; None where that is no activation."""
    truncation, vertices = as_truncation(truncation), read_network(model, cumulants.width, input_shape)[1::2]
    return [block.spec for block in schedule(vertices, cumulants.order, truncation, None, truncation.order).blocks]


def _family(activation: Activation, truncation: Truncation) -> Family:
    powers = powers_of(activation.function)
    if powers is None or truncation.wide:
        return GENERAL
    if all(function.alpha is not None for function, _ in segments_of(activation.function)):
        return QUADRATIC
    require_at_most(max(powers, default=0), _HIGHEST_DEGREE, "the degree of a Polynomial", "wrap it in cn.Elementwise")
    return _polynomial_family(powers | {1} if activation.bypass else powers or frozenset({0}))


_polynomial_family = lru_cache(maxsize=64)(polynomial_family)


def _degree(vertex: Any, truncation: Truncation) -> int | None:
    """None where the vertex is not taken as a polynomial. Vertices other than activations state their own."""
    if isinstance(vertex, Activation):
        family = _family(vertex, truncation)
        degree = max(family.degree, 1) if family.is_polynomial else None
    else:
        degree = vertex.degree
    if degree is None and (isinstance(truncation, Exact) or truncation.alpha_order is not None):
        option = 'truncation="exact"' if isinstance(truncation, Exact) else "alpha_order"
        raise CumulantNetError(f"{option} needs polynomial activations, and {vertex.name} is none")
    return degree


def _blocks(vertices: Sequence[Any], held: int, truncation: Truncation, last_order: int) -> list[Block]:
    degrees, orders, demand = [_degree(vertex, truncation) for vertex in vertices], [], last_order
    for vertex, degree in zip(vertices[::-1], degrees[::-1], strict=True):
        orders.append(truncation._carried(demand, vertex.name))
        demand = orders[-1] * degree if degree else truncation.order
    is_general = [isinstance(v, Activation) and degree is None for v, degree in zip(vertices, degrees, strict=True)]
    blocks: list[Block] = []
    for position, (vertex, degree, order) in enumerate(zip(vertices, degrees, orders[::-1], strict=True)):
        held, spec = min(held, order * degree) if degree else held, None
        if is_general[position]:
            # The trace of order 4 is as large as the leading terms of order 3, and costs as little.
            held = 4 if blocks and blocks[-1].spec and blocks[-1].spec.fourth is Fourth.TRACE else held
            third = Third.FACTORS if order == 3 and truncation.wide else Third.WHOLE
            fourth = Fourth.TRACE if order == 3 and any(is_general[position + 1 :][:1]) else Fourth.WHOLE
            spec = general_spec(max(held, 2), order, truncation.budget, third, fourth)
        elif isinstance(vertex, Activation):
            alpha_order = truncation.alpha_order if max(held, order) > 2 else None
            couplings = Couplings.PER_UNIT if vertex.bypass or vertex.function.segments else Couplings.SHARED
            spec = KernelSpec(_family(vertex, truncation), held, order, alpha_order, couplings=couplings)
        parts = (
            _blocks(vertex.parts, held, truncation, order) if isinstance(vertex, Gate) and max(held, order) > 2 else ()
        )
        blocks.append(Block(position, vertex, held, order, spec, tuple(parts)))
        held = order
    return blocks


def _chained(blocks: list[Block], truncation: Truncation) -> list[Block]:
    """Factors pass from one activation to the next. Any other vertex multiplies them out."""
    if not truncation._compresses:
        return blocks
    rows = [list(row) for _, row in groupby(blocks, lambda block: isinstance(block.vertex, Activation))]
    return [
        replace(b, chain=Chain(len(row), place, truncation.compression)) for row in rows for place, b in enumerate(row)
    ]


def _masks(mask: Mask, specs: tuple[KernelSpec | None, ...]) -> list[tuple[str, ...]]:
    if not isinstance(mask, Mapping):
        return [_checked_ids(mask, specs)] * len(specs)
    for position in mask:
        if position not in range(len(specs)):
            raise CumulantNetError(
                f"the mask names activation {position!r}, but there are {len(specs)}, counted from 0"
            )
    return [_checked_ids(mask.get(position, ()), (spec,)) for position, spec in enumerate(specs)]


def _checked_ids(ids: object, specs: tuple[KernelSpec | None, ...]) -> tuple[str, ...]:
    if isinstance(ids, str) or not isinstance(ids, Collection) or not all(isinstance(name, str) for name in ids):
        raise CumulantNetError(f'a mask is a collection of diagram ids, such as ["rr"], not {ids!r}')
    listed = tuple(sorted(set(ids)))
    if listed and not any(specs):
        raise CumulantNetError(f"the mask names {listed[0]!r}, but only an activation's diagrams can be masked")
    if listed:
        check_mask(listed, tuple(spec for spec in specs if spec))
    return listed


def required_orders(
    model: nn.Module, *, inputs: int | None = None, input_shape: Sequence[int] | None = None
) -> tuple[int, int]:
    """The highest orders of the input's cumulants that reach the output's mean and its covariance (Eqs. 104-109).

    `inputs` or `input_shape` is needed only where the first layer is not a Linear, and the model was not loaded.
    """
    first = (
        next((m for m in model.modules() if isinstance(m, nn.Linear)), None) if isinstance(model, nn.Module) else None
    )
    input_shape = input_shape or own_shape(model)
    width = prod(input_shape) if input_shape else inputs or (first.in_features if first else 1)
    degree = 1
    for vertex in read_network(model, width, input_shape)[1::2]:
        assert isinstance(vertex, Vertex)
        if vertex.degree is None:
            raise CumulantNetError(f"{vertex.name} is no polynomial, so every order reaches the output")
        degree *= max(vertex.degree, int(vertex.bypass > 0))
    return degree, 2 * degree
