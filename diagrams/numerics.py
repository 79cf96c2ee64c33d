"""Formulas as numbers. What is evaluated is the very `Formula` that is printed."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import sympy

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.family import GENERAL, Family
from cumulantnet._base.progress import tracked
from cumulantnet._support.gaussian_averages import Extent, VertexError
from cumulantnet._support.gaussian_quadrature import Integrand
from cumulantnet._support.gaussian_series import MOST_TERMS
from cumulantnet._support.gaussian_vertices import Request, dress, integrated
from cumulantnet.diagrams.diagram import INDICES, Diagram
from cumulantnet.diagrams.formulas import Factor, Formula, VertexFactor, formula
from cumulantnet.diagrams.powers import Powers, from_powers, set_partitions
from cumulantnet.diagrams.symbols import Expr
from cumulantnet.diagrams.vertex_values import Array

# The array of a factor and the index of each of its axes; None for a cumulant that the input does not hold.
Operand = tuple[Array, Sequence[str]] | None
_MOST_ENTRIES = 10**8
_MOST_INDICES = 52  # of numpy's einsum
_MOST_GENERAL_ORDER = 6
_EDGE_TOLERANCE = 1e-7  # of the product of the two standard deviations


def as_array(values: Any, name: str) -> Array:
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values, dtype=float)
    except (TypeError, ValueError) as error:
        raise CumulantNetError(f"{name} must be an array of real numbers: {error}") from None
    if not np.isfinite(array).all():
        raise CumulantNetError(f"{name} must be finite")
    return array


def for_each_group(cumulants: Any, highest: int, evaluate: Callable[[list[Array]], Array]) -> Array:
    """`cumulants` is Cumulants, or a sequence of the mean, the covariance, and so on, with any batch axes."""
    if isinstance(cumulants, str | Mapping) or not hasattr(cumulants, "__len__") or not len(cumulants):
        raise CumulantNetError("expected Cumulants, or a list of the mean, the covariance and any higher cumulants")
    orders = zip(range(1, max(highest, 1) + 1), cumulants, strict=False)
    mean, *higher = (as_array(values, f"the cumulant of order {order}") for order, values in orders)
    if not mean.ndim or not mean.size:
        raise CumulantNetError(f"the mean must have the shape (..., units), not {mean.shape}")
    for order, array in enumerate(higher, 2):
        if array.shape != (shape := mean.shape + mean.shape[-1:] * (order - 1)):
            raise CumulantNetError(f"the cumulant of order {order} has the shape {array.shape}, not {shape}")
    results = [evaluate([array[group] for array in (mean, *higher)]) for group in np.ndindex(mean.shape[:-1])]
    return np.reshape(results, mean.shape[:-1] + results[0].shape)


def coupling_values(family: Family, given: Mapping[str, Any]) -> dict[Expr, Expr]:
    for name, value in given.items():
        if name not in family.couplings:
            raise CumulantNetError(
                f"{name} is no coupling; this activation has {', '.join(family.couplings) or 'none'}"
            )
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise CumulantNetError(f"{name} must be a finite number, not {value!r}")
    if missing := [name for name in family.couplings if name not in given]:
        raise CumulantNetError(f"give a number for {', '.join(missing)}, as in {missing[0]}=0.5")
    return {sympy.Symbol(name): sympy.Float(value) for name, value in given.items()}


def cumulant_operand(cumulants: Sequence[Array], factor: Factor) -> Operand:
    order = len(factor.indices)
    return (cumulants[order - 1], factor.indices) if order <= len(cumulants) else None


def zeros(units: int, order: int) -> Array:
    if units**order > _MOST_ENTRIES:
        raise CumulantNetError(
            f"order {order} of {units:,} units has {units**order:,} entries, and the limit is {_MOST_ENTRIES:,}"
        )
    return np.zeros((units,) * order)


def contracted(value: Formula, order: int, operand: Callable[[Factor], Operand], couplings: dict[Expr, Expr]) -> Any:
    """An array with one axis for each output, or a number that stands for all its entries."""
    numbered = {name: number for number, name in enumerate(INDICES[:order])}
    arguments: list[Any] = []
    for factor, power in value.factors:
        if (found := operand(factor)) is None:
            return 0.0
        arguments += [found[0], [numbered.setdefault(name, len(numbered)) for name in found[1]]] * power
    if len(numbered) > _MOST_INDICES:
        raise CumulantNetError(f"a term has {len(numbered)} indices, and at most {_MOST_INDICES} can be evaluated")
    coefficient = float(value.coefficient.xreplace(couplings))
    path = ("greedy", _MOST_ENTRIES) if len(numbered) > order else False
    return coefficient * (np.einsum(*arguments, range(order), optimize=path) if arguments else 1)


def summed(values: Iterable[tuple[int, Any]], units: int, order: int) -> Array:
    """From each diagram's multiplicity and first term: the mean over all relabellings restores the other terms."""
    total = zeros(units, order)
    for multiplicity, value in values:
        total += multiplicity * value
    for last in range(1, order):
        total = sum((total.swapaxes(axis, last) for axis in range(last)), total) / (last + 1)
    return total


class _GaussianAverages:
    """The vertices and summed edges that a cumulant of this order can hold, by the runtime's array route."""

    def __init__(self, function: Integrand, mean: Array, cov: Array, order: int) -> None:
        request = Request(
            [(function, len(mean))], max(2 * order - 2, 2), 0, order - 1, terms=MOST_TERMS if order > 1 else None
        )
        with _as_refusals():
            self.dressing = dress(request, np, mean[None], cov[None])
        self.cov, self.values = cov, self.dressing.found.values
        if not np.isfinite(self.values).all():
            raise CumulantNetError("phi must map an array to finite values of the same shape")

    def vertex(self, power: int, legs: int) -> Array:
        if legs >= self.values.shape[1]:
            with _as_refusals():
                self.values = self.dressing.averages(Extent(len(self.values), legs, 0, 0)).values
        return np.asarray(self.values[power - 1, legs])

    def summed_edge(self, first: int, second: int) -> Array:
        """Between these powers. Pairs for which the series is too slow are integrated."""
        dressing, (_, values, hermite) = self.dressing, self.dressing.found
        rho = (self.cov / dressing.scale / dressing.scale[:, None]).clip(-1, 1)
        total = np.zeros_like(rho)
        for left, right in zip(hermite[first - 1, ::-1], hermite[second - 1, ::-1], strict=True):
            total = (total + left[:, None] * right) * rho
        with _as_refusals():
            variances = [values[2 * power - 1, 0] - values[power - 1, 0] ** 2 for power in (first, second)]
            rests = [
                (1 - np.square(hermite[p - 1]).sum(0) / v).clip(0)
                for p, v in zip((first, second), variances, strict=True)
            ]
            rests = [
                np.where((v > 0) & (dressing.std >= dressing.scale), rest, 0)
                for v, rest in zip(variances, rests, strict=True)
            ]
            is_slow = abs(rho) ** (MOST_TERMS + 1) * np.sqrt(np.outer(*rests)) > _EDGE_TOLERANCE
            pairs = np.array(np.nonzero(is_slow & ~np.eye(len(rho), dtype=bool)))
            total[*pairs] = integrated(dressing, pairs, rho[*pairs], (first, second))[0]
        return total


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except VertexError as error:
        raise CumulantNetError(str(error)) from None


def general_cumulant(
    order: int, diagrams: Callable[[int], Sequence[Diagram]], phi: Callable[[Array], Any], cumulants: list[Array]
) -> Array:
    """`diagrams(m)` are those on m distinct units. Entries with repeated indices come from powers of phi."""
    if order > _MOST_GENERAL_ORDER:
        raise CumulantNetError(f"a general activation is evaluated up to order {_MOST_GENERAL_ORDER}, not {order}")
    mean, units = cumulants[0], len(cumulants[0])
    result, cov = zeros(units, order), cumulants[1] if len(cumulants) > 1 else zeros(units, 2)
    averages = _GaussianAverages(phi if isinstance(phi, Integrand) else Integrand(np, phi), mean, cov, order)

    def operand(factor: Factor) -> Operand:
        if not isinstance(factor, VertexFactor):
            return cumulant_operand(cumulants, factor)
        assert factor.legs is not None
        return averages.vertex(factor.power, factor.legs), factor.indices

    @cache
    def of_powers(powers: Powers) -> Array:
        present = tuple(power for power in powers if power)
        total = zeros(units, len(present))
        for term in (term for diagram in diagrams(len(present)) for term in diagram.terms()):
            value = formula(term, GENERAL, present)
            total += averages.summed_edge(*present) if value.is_series else contracted(value, len(present), operand, {})
        return total.reshape([units if power else 1 for power in powers])

    # Coarser patterns of equal indices come later, and overwrite the entries that they share with finer ones.
    for blocks in tracked(sorted(set_partitions(range(order)), key=len, reverse=True), "Evaluating"):
        products = from_powers(tuple(map(len, blocks)))
        grids = np.indices((units,) * len(blocks), sparse=True)
        where = tuple(grid for output in range(order) for grid, b in zip(grids, blocks, strict=True) if output in b)
        result[where] = sum(count * math.prod(map(of_powers, factors)) for count, factors in products)
    return result + averages.dressing.found.shift if order == 1 else result
