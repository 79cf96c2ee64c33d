"""Chooses each layer's kernel. Demand runs backwards: no layer gives an order that nothing after it reads."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from torch import nn

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.family import GENERAL, QUADRATIC, Family, polynomial_family
from cumulantnet._base.spec import KernelSpec
from cumulantnet.runtime.kernels.kernels import check_mask
from cumulantnet.runtime.networks.network import Activation, Affine, read_network
from cumulantnet.runtime.propagation.truncation import Truncation, TruncationLike, as_truncation
from cumulantnet.runtime.statistics.cumulants import Cumulants

Mask = Collection[str] | Mapping[int, Collection[str]] | None
_MAX_EXACT_ORDER = 4


@dataclass(frozen=True)
class Block:
    affine: Affine
    activation: Activation
    spec: KernelSpec

    @property
    def couplings(self) -> list[tuple[float, float]]:
        """Each coupling of a polynomial, and its value on the units that pass unchanged."""
        function, family = self.activation.function, self.spec.family
        if function.alpha is not None:
            return [(function.alpha, 0.0)]
        assert family is not None and function.coefficients is not None
        coefficients = (*function.coefficients, 0.0)
        return [(coefficients[power], float(power == 1)) for power in family.powers]


@dataclass(frozen=True)
class Schedule:
    blocks: tuple[Block, ...]
    readout: Affine
    order: int  # of the result
    widths: tuple[int, ...]  # of the input and after each affine map

    @property
    def specs(self) -> tuple[KernelSpec, ...]:
        return tuple(block.spec for block in self.blocks)

    @property
    def is_safe(self) -> bool:
        """Whether every step is exact for a proper distribution, so that no variance can be negative."""
        return all(spec.input_order <= 2 and not spec.mask for spec in self.specs)


def schedule(
    model: nn.Module,
    cumulants: Cumulants,
    truncation: TruncationLike,
    input_shape: Sequence[int] | None = None,
    mask: Mask = None,
    *,
    for_loss: bool = False,
) -> Schedule:
    rule = as_truncation(truncation)
    operations = read_network(model, cumulants.width, input_shape)
    affines = [operation for operation in operations if isinstance(operation, Affine)]
    activations = [operation for operation in operations if isinstance(operation, Activation)]
    layers = tuple((_family(activation, rule), activation.kept > 0, activation.name) for activation in activations)
    order = rule.order if rule else 2
    specs = _specs(layers, cumulants.order, rule, min(order, 2) if for_loss else order)
    if mask is not None:
        masks = _masks(mask, _specs(layers, cumulants.order, rule, order))
        specs = tuple(replace(spec, mask=ids) for spec, ids in zip(specs, masks, strict=True))
    widths = [cumulants.width]
    for affine in affines:
        widths.append(widths[-1] if affine.weight is None else len(affine.weight))
    blocks = tuple(map(Block, affines, activations, specs))
    return Schedule(blocks, affines[-1], min(order, 2) if for_loss else order, tuple(widths))


def activation_kernels(
    model: nn.Module,
    cumulants: Cumulants,
    truncation: TruncationLike = 2,
    input_shape: Sequence[int] | None = None,
) -> list[KernelSpec]:
    """The kernel that `propagate` uses at each activation."""
    return list(schedule(model, cumulants, truncation, input_shape).specs)


def _family(activation: Activation, rule: Truncation | None) -> Family:
    coefficients = activation.function.coefficients
    if coefficients is None and (rule is None or rule.alpha_order is not None):
        option = "alpha_order" if rule else 'truncation="exact"'
        raise CumulantNetError(f"{option} needs polynomial activations, and {activation.name} is none")
    if coefficients is None or (rule and rule.wide):
        return GENERAL
    if activation.function.alpha is not None:
        return QUADRATIC
    powers = {power for power, value in enumerate(coefficients) if value}
    return _polynomial_family(frozenset(powers | {1} if activation.kept else powers or {0}))


_polynomial_family = lru_cache(maxsize=64)(polynomial_family)


@lru_cache(maxsize=256)
def _specs(
    layers: tuple[tuple[Family, bool, str], ...], held: int, rule: Truncation | None, last_order: int
) -> tuple[KernelSpec, ...]:
    orders, demand = [], last_order
    for family, _, name in reversed(layers):
        if rule is None and demand > _MAX_EXACT_ORDER:
            raise CumulantNetError(
                f'truncation="exact" would need cumulants of order {demand} after {name}, and the limit is '
                f"{_MAX_EXACT_ORDER}, which the quadratic reaches at depth 2. Give an order to carry instead"
            )
        orders.append(min(demand, rule.order) if rule else demand)
        demand = orders[-1] * max(family.degree, 1) if family.is_polynomial or not rule else rule.order
    specs: list[KernelSpec] = []
    for position, ((family, has_skip, _), order) in enumerate(zip(layers, reversed(orders), strict=True)):
        if family.is_polynomial:
            held = min(held, order * max(family.degree, 1))
            alpha_order = rule.alpha_order if rule and max(held, order) > 2 else None
            specs.append(KernelSpec(family, held, order, alpha_order, per_unit=has_skip))
        else:
            # The trace of order 4 is as large as the leading terms of order 3, and costs as little.
            held = 4 if specs and specs[-1].trace else held
            gives_trace = order == 3 and any(not after.is_polynomial for after, _, _ in layers[position + 1 :][:1])
            factored = order == 3 and rule is not None and rule.wide
            budget = max(held, order, 2) - 1
            specs.append(KernelSpec(family, max(held, 2), order, None, budget, gives_trace, factored))
        held = order
    return tuple(specs)


def _masks(mask: Mask, specs: tuple[KernelSpec, ...]) -> list[tuple[str, ...]]:
    if not isinstance(mask, Mapping):
        return [_checked_ids(mask, specs)] * len(specs)
    for position in mask:
        if position not in range(len(specs)):
            raise CumulantNetError(
                f"the mask names activation {position!r}, but there are {len(specs)}, counted from 0"
            )
    return [_checked_ids(mask.get(position, ()), (spec,)) for position, spec in enumerate(specs)]


def _checked_ids(ids: object, specs: tuple[KernelSpec, ...]) -> tuple[str, ...]:
    if isinstance(ids, str) or not isinstance(ids, Collection) or not all(isinstance(name, str) for name in ids):
        raise CumulantNetError(f'a mask is a collection of diagram ids, such as ["rr"], not {ids!r}')
    listed = tuple(sorted(set(ids)))
    if listed:
        check_mask(listed, specs)
    return listed


def required_orders(
    model: nn.Module, *, inputs: int | None = None, input_shape: Sequence[int] | None = None
) -> tuple[int, int]:
    """The highest orders of the input's cumulants that reach the output's mean and its covariance (Eqs. 104-109).

    `inputs` or `input_shape` is needed only where the first layer is not a Linear.
    """
    first = (
        next((m for m in model.modules() if isinstance(m, nn.Linear)), None) if isinstance(model, nn.Module) else None
    )
    width = prod(input_shape) if input_shape else inputs or (first.in_features if first else 1)
    degree = 1
    for operation in read_network(model, width, input_shape):
        if isinstance(operation, Activation):
            if operation.function.coefficients is None:
                raise CumulantNetError(f"{operation.name} is no polynomial, so every order reaches the output")
            degree *= max(len(operation.function.coefficients) - 1, int(operation.kept > 0))
    return degree, 2 * degree
