"""Contractions of many tensors. Their best order depends on the sizes, so opt_einsum finds it when they are known."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cumulantnet._support.interface import Cost, Shape

# A symmetric product goes in strips that end at the diagonal. Fewer strips would waste what the library gains.
STRIP_ROWS, FEWEST_STRIPS = 128, 4


def _sizes(equation: str, shapes: tuple[Shape, ...]) -> dict[str, int]:
    letters = equation.partition("->")[0].replace(",", "")
    return dict(zip(letters, (size for shape in shapes for size in shape), strict=True))


@functools.lru_cache(maxsize=16_384)
def _steps(equation: str, shapes: tuple[Shape, ...]) -> list[tuple[tuple[int, ...], str]]:
    """The operands that each step takes from the list, and its equation. Its result joins the list's end."""
    if len(shapes) <= 2:
        return [((0,) * len(shapes), equation)]
    import opt_einsum  # type: ignore[import-untyped]

    # As for one group, so that a group's result does not depend on how many there are.
    sizes = _sizes(equation, shapes) | {"g": 1}
    alone = [tuple(map(sizes.get, word)) for word in equation.partition("->")[0].split(",")]
    path = opt_einsum.contract_path(equation, *alone, shapes=True, optimize="greedy")[1]
    return [(places, step) for places, _, step, *_ in path.contraction_list]


def contract(equation: str, *tensors: Tensor) -> Tensor:
    """`torch.einsum`, with the order remembered. The letter g runs over the groups."""
    operands = list(tensors)
    for places, step in _steps(equation, tuple([tensor.shape for tensor in tensors])):
        operands.append(torch.einsum(step, *[operands.pop(place) for place in places]))
    return operands[0]


def symmetric_product(half: Tensor, weight: Tensor) -> Tensor:
    """half @ weight.T, where that is symmetric. For autograd, and on a GPU, one whole product is quicker."""
    m, is_tracked = len(weight), half.requires_grad or torch._C._are_functorch_transforms_active()
    if m < FEWEST_STRIPS * STRIP_ROWS or is_tracked or not half.is_cpu:
        return torch.einsum("sj,grj->grs", weight, half)
    result = half.new_empty(len(half), m, m)
    for top in range(0, m, STRIP_ROWS):
        rows = slice(top, top + STRIP_ROWS)
        result[:, rows, : rows.stop] = strip = half[:, rows] @ weight[: rows.stop].T
        result[:, :top, rows] = strip[..., :top].mT
    return result


def contraction_costs(equation: str, *shapes: Shape) -> Iterator[Cost]:
    """One for each step. A step that sums over an index is a matrix product."""
    sizes = _sizes(equation, shapes)
    for _, step in _steps(equation, shapes):
        terms, entries = (math.prod(sizes[i] for i in set(part) - {","}) for part in step.split("->"))
        is_product = "," in step and terms > entries
        yield Cost(step, terms * (1 + is_product), entries, operands=((), ()) * is_product)
