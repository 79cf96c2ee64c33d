"""Products and added noise, at every order. Cumulants have one axis of groups, and are packed from order 3 on."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cumulantnet._base.contractions import GROUPS, OUTPUT_LETTERS, Contraction, Operand
from cumulantnet.runtime.backends.kernels import product_kernel
from cumulantnet.runtime.frontend.joint import AddedNoise, Product
from cumulantnet.runtime.gaussian.joint.work import Work
from cumulantnet.runtime.statistics.packing import offsets, pack, packed_size, unpack


def through_product(vertex: Product, cumulants: Sequence[Tensor], order: int) -> tuple[Tensor, ...]:
    blocks = _Blocks(vertex, cumulants, order)
    return tuple(_cumulant(vertex, blocks, _kernel(vertex, n, len(cumulants)), n) for n in range(1, order + 1))


def product_work(vertex: Product, input_order: int, order: int) -> Work:
    sizes = {
        letter: size for own in OUTPUT_LETTERS for letter, size in zip(own, (*vertex.sizes, vertex.kept), strict=True)
    }

    def size(*words: str) -> int:
        return math.prod(sizes.get(letter, 1) for letter in set("".join(words)))

    operations, products, partials = 0, 0, [0]
    for contraction in itertools.chain(*(_kernel(vertex, n, input_order) for n in range(1, order + 1))):
        held = _partial_products(contraction)
        for before, operand, after in zip(held, contraction.operands[1:], held[1:], strict=False):
            terms = size(before, operand.subscripts)
            products, operations = products + 2 * terms * (terms > size(after)), operations + size(after)
        operations += 2 * size(held[-1])
        partials += map(size, held)
    # An unpacked cumulant comes with a table of as many 64-bit positions, and the making of that table.
    unpacked = 6 * (vertex.inputs + vertex.kept) ** input_order * (input_order > 2)
    dense = (vertex.outputs + vertex.kept) ** order
    entries = (
        unpacked + (7 if order > 2 else 3) * dense + 4 * max(partials) + 4 * order * size(OUTPUT_LETTERS[0].of("b"))
    )
    return Work(operations + math.comb(order + 1, 2) * dense, products, entries, sum(partials))


def _kernel(vertex: Product, order: int, input_order: int) -> list[Contraction]:
    """The diagrams of one order that are not zero."""
    kernel = product_kernel(order, input_order, passing=vertex.kept > 0, noisy=vertex.noise is not None)
    most = 2 if vertex.noise and vertex.noise.law == "normal" else order
    return [each for each in kernel if all(len(part.sides) <= most for part in each.operands if part.is_noise)]


def _partial_products(contraction: Contraction) -> list[str]:
    """The subscripts that are open after each operand."""
    result = _distinct(GROUPS + "".join(contraction.results))
    words = [_subscripts(operand) for operand in contraction.operands]
    needed = [result + "".join(words[position:]) for position in range(1, len(words))]
    met = [_distinct("".join(words[:position])) for position in range(1, len(words))]
    return [*("".join(filter(later.__contains__, word)) for word, later in zip(met, needed, strict=True)), result]


def _subscripts(operand: Operand) -> str:
    return operand.subscripts if operand.is_noise else GROUPS + operand.subscripts


def _distinct(letters: str) -> str:
    return "".join(dict.fromkeys(letters))


class _Blocks:
    """Views of the input's cumulants, with three axes for a leg of a or b and one for a unit that passes."""

    def __init__(self, vertex: Product, cumulants: Sequence[Tensor], order: int) -> None:
        self.like = cumulants[0]
        width, first = self.like.shape[1], math.prod(vertex.sizes.a)
        self._dense = [x if n < 3 else unpack(x, width, n) for n, x in enumerate(cumulants[: 2 * order], 1)]
        self._noise = [x.to(self.like) for x in vertex.noise.cumulants(order)] if vertex.noise else []
        self._units = {"a": slice(first), "b": slice(first, vertex.inputs), "z": slice(vertex.inputs, width)}
        self._shapes = {"a": vertex.sizes.a, "b": vertex.sizes.b, "z": (vertex.kept,)}
        self._views: dict[str, Tensor] = {}

    def __getitem__(self, operand: Operand) -> Tensor:
        sides = operand.sides
        if operand.is_noise:
            return self._noise[len(sides) - 1]
        if sides not in self._views:
            block = self._dense[len(sides) - 1][(slice(None), *(self._units[side] for side in sides))]
            self._views[sides] = block.reshape(len(block), *(size for side in sides for size in self._shapes[side]))
        return self._views[sides]


def _cumulant(vertex: Product, blocks: _Blocks, kernel: Sequence[Contraction], order: int) -> Tensor:
    sums: dict[tuple[str, ...], Tensor] = {}
    for contraction in kernel:
        term, results = _contract(contraction, blocks), contraction.results
        weight = contraction.weight
        sums[results] = sums[results].add(term, alpha=weight) if results in sums else weight * term
    total = blocks.like.new_zeros(len(blocks.like), *[vertex.outputs + vertex.kept] * order)
    for results, term in sums.items():
        _entries(total, vertex, results, term.shape).add_(term)
    for last in range(2, order + 1):  # every order of the outputs, in order^2 / 2 transpositions
        total = sum((total.transpose(axis, last) for axis in range(1, last)), total)
    return total if order < 3 else pack(total, order)


def _contract(contraction: Contraction, blocks: _Blocks) -> Tensor:
    (first, *others), (held, *later) = contraction.operands, _partial_products(contraction)
    term = torch.einsum(f"{_subscripts(first)}->{held}", blocks[first])
    for operand, result in zip(others, later, strict=True):
        term, held = torch.einsum(f"{held},{_subscripts(operand)}->{result}", term, blocks[operand]), result
    return term


def _entries(total: Tensor, vertex: Product, results: Sequence[str], shape: torch.Size) -> Tensor:
    """The view of a dense cumulant that has one axis for each distinct letter of `results`."""
    _, rows, columns = vertex.sizes.y
    strides, offset = {GROUPS: total.stride(0)}, 0
    for word, stride in zip(results, total.stride()[1:], strict=True):
        is_passing = len(word) == 1
        offset += vertex.outputs * stride * is_passing
        for letter, step in zip(word, (1,) if is_passing else (rows * columns, columns, 1), strict=True):
            strides[letter] = strides.get(letter, 0) + step * stride
    return total.as_strided(shape, tuple(strides.values()), offset)


def through_added_noise(vertex: AddedNoise, cumulants: Sequence[Tensor], order: int) -> tuple[Tensor, ...]:
    """Cumulants of independent values add."""
    like, results = cumulants[0], []
    groups, width = like.shape
    for n, x, added in itertools.zip_longest(range(1, order + 1), cumulants[:order], vertex.noise.cumulants(order)):
        if x is None:
            x = like.new_zeros((groups, width, width) if n == 2 else (groups, packed_size(width, n)))
        if added is not None:
            # Of the packed tuples that start with r, (r, ..., r) is the last.
            diagonal = np.arange(width) * (width + 1) if n == 2 else offsets(width, n)[1:] - 1
            places = torch.as_tensor(diagonal[: vertex.inputs], device=like.device)
            x = x.flatten(1).index_add(1, places, added.to(like).expand(groups, -1)).view(x.shape)
        results.append(x)
    return tuple(results)
