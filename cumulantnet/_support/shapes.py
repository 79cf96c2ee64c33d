"""Validation of shapes: einsum would broadcast a wrong one, and compiled loops would overrun it."""

import string
from collections.abc import Sequence
from typing import Any, TypeVar, cast

Width = TypeVar("Width")


def packed_size(width: Width, order: int) -> Width:
    """The number of tuples r >= s >= ... of `order` indices below `width`, a whole number or an array of them."""
    given: Any = width
    size: Any = 1
    for i in range(order):
        size = size * (given + i) // (i + 1)
    return cast(Width, size)


def batch_shape(shapes: Sequence[Sequence[int]], order: int) -> tuple[int, ...]:
    """The batch axes of the cumulants, given the shapes of weight, bias and cumulants."""
    weight, bias, *cumulants = map(tuple, shapes)
    if len(weight) != 2 or bias != weight[:1] or 0 in weight:
        raise ValueError(f"expected a weight (m, n) and a bias (m,), got the shapes {weight} and {bias}")
    if len(cumulants) != order:
        raise ValueError(f"expected the cumulants of orders 1 to {order}, got {len(cumulants)}")
    batch = cumulants[0][:-1]
    for n, shape in enumerate(cumulants, 1):
        if shape != batch + weight[1:] * n or 0 in shape:
            raise ValueError(f"the cumulant of order {n} has the shape {shape}, not {batch + weight[1:] * n}")
    return batch


def layouts(order: int) -> tuple[str, str]:
    """The dense and the packed layout of a cumulant, as `places` takes them."""
    word = string.ascii_lowercase[:order]
    return " ".join(word), word
