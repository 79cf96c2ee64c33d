"""Functions of one number, put together from operations on each entry alone."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from cumulantnet.runtime.networks.activations import ActivationFunction, named_function

COMPARISONS = ("gt", "ge", "lt", "le")
# For each ATen operation that may be a part, from its other arguments, where it is not smooth in its first one.
KINKS: dict[str, Callable[..., Sequence[float | None]]] = {
    **dict.fromkeys(("exp", "expm1", "exp2", "cos", "sinh", "cosh", "atan", "asinh"), lambda: ()),
    **dict.fromkeys(("erfc", "mish", "log_sigmoid", "log", "log1p", "log2", "log10"), lambda: ()),
    **dict.fromkeys(("sign", "sgn"), lambda: (0.0,)),
    **dict.fromkeys(("hardswish", "hardsigmoid"), lambda: (-3.0, 3.0)),
    **dict.fromkeys(("hardshrink", "softshrink"), lambda size=0.5: (-size, size)),
    **dict.fromkeys(COMPARISONS, lambda level: (level,)),
    "clamp": lambda low, high: (low, high),
    "threshold": lambda level, value: (level,),
}
_DIVISORS = {"div": 1, "reciprocal": 0, "rsqrt": 0}  # the argument that must not pass through zero
_HIGHEST_DEGREE = 16  # of a polynomial that is expanded as one
_REACH = 30  # a function must be finite this far from zero


@dataclass(frozen=True)
class Expression:
    """An ATen operation or an activation, on expressions and numbers. With no operation it is the variable."""

    operation: str | ActivationFunction | None = None
    operands: tuple[Any, ...] = ()

    def __call__(self, z: Tensor) -> Tensor:
        if self.operation is None:
            return z
        operands = [item(z) if isinstance(item, Expression) else item for item in self.operands]
        if isinstance(self.operation, ActivationFunction):
            return self.operation(*operands)
        if not isinstance(operands[0], Tensor):
            operands[0] = torch.full_like(z, operands[0])
        if self.operation == "where":
            chosen, other = (torch.as_tensor(item, dtype=z.dtype, device=z.device) for item in operands[1:])
            return torch.where(operands[0] != 0, chosen, other)
        result: Tensor = getattr(torch.ops.aten, self.operation)(*operands)
        return result.to(z.dtype)

    def parts(self) -> Iterator["Expression"]:
        yield self
        for item in self.operands:
            if isinstance(item, Expression):
                yield from item.parts()


VARIABLE = Expression()


def applied(function: ActivationFunction, inner: Expression) -> Expression:
    """An activation of an expression."""

    def substituted(item: Any) -> Any:
        if not isinstance(item, Expression):
            return item
        return inner if item == VARIABLE else Expression(item.operation, tuple(map(substituted, item.operands)))

    result: Expression = substituted(function.expression or Expression(function, (VARIABLE,)))
    return result


@functools.lru_cache(maxsize=256)
def as_activation(expression: Expression) -> ActivationFunction | None:
    """None unless the function is finite for all real numbers, as an average over a Gaussian needs."""
    if isinstance(expression.operation, ActivationFunction) and expression.operands == (VARIABLE,):
        return expression.operation
    if (polynomial := _polynomial(expression)) is not None:
        return named_function("polynomial", *polynomial.trim().coef.tolist())
    grid = _grid(_REACH)
    for part in expression.parts():
        is_inverse = part.operation == "pow" and not isinstance(part.operands[1], Expression) and part.operands[1] < 0
        position = 0 if is_inverse else _DIVISORS.get(str(part.operation))
        if position is not None and isinstance(divisor := part.operands[position], Expression):
            values = divisor(grid)
            if values.min() <= 0 <= values.max():
                return None
    values = expression(grid)
    if values.isnan().any() or not values[grid.abs() < 4].isfinite().all():
        return None
    kinks = {kink for part in expression.parts() for kink in _kinks(part)}
    return ActivationFunction("composed", kinks=tuple(sorted(kinks)), expression=expression)


def _polynomial(item: Any) -> Polynomial | None:
    if not isinstance(item, Expression):
        return Polynomial([item]) if isinstance(item, int | float) else None
    if item == VARIABLE:
        return Polynomial([0, 1])
    operands = [part for part in map(_polynomial, item.operands) if part is not None]
    if len(operands) < len(item.operands):
        return None
    result = None
    if isinstance(item.operation, ActivationFunction):
        result = Polynomial(item.operation.coefficients)(operands[0]) if item.operation.coefficients else None
    elif item.operation in ("add", "mul"):
        result = operands[0] + operands[1] if item.operation == "add" else operands[0] * operands[1]
    elif item.operation == "pow" and item.operands[1] in range(_HIGHEST_DEGREE + 1):
        result = operands[0] ** int(item.operands[1])
    return result if isinstance(result, Polynomial) and result.degree() <= _HIGHEST_DEGREE else None


def _kinks(part: Expression) -> list[float]:
    if isinstance(part.operation, ActivationFunction):
        levels: Sequence[float | None] = part.operation.kinks
    elif part.operation in KINKS:
        levels = KINKS[part.operation](*part.operands[1:])
    else:
        return []
    return [point for level in levels if level is not None for point in _crossings(part.operands[0], level)]


def _crossings(expression: Expression, level: float) -> list[float]:
    """Where an expression passes a level, by bisection."""
    if expression == VARIABLE:
        return [float(level)] if np.isfinite(level) else []
    grid = _grid(1e9)
    above = expression(grid) > level
    changes = above[1:] != above[:-1]
    low, high, side = grid[:-1][changes], grid[1:][changes], above[:-1][changes]
    for _ in range(52 if changes.any() else 0):
        middle = (low + high) / 2
        is_low = (expression(middle) > level) == side
        low, high = torch.where(is_low, middle, low), torch.where(is_low, high, middle)
    return [round(point, 13) + 0.0 for point in high.tolist()]


def _grid(reach: float) -> Tensor:
    """Zero, and points that lie closer near it."""
    return torch.sinh(torch.arange(-1000, 1001, dtype=torch.float64, device="cpu") * (np.arcsinh(reach) / 1000))
