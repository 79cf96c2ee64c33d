"""A pairwise contraction, seen as a product of stacks of matrices with no entry moved."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from cumulantnet.codegen.listing import Access, Array, Axis, Contract


@dataclass(frozen=True)
class Stack:
    """An array reshaped to three axes, each a run of its own axes, and perhaps transposed."""

    array: Array
    axes: tuple[tuple[Axis, ...], ...]
    transposed: bool


def as_matrices(instruction: Contract) -> tuple[Stack, Stack, Stack]:
    """(c, a, b) with c = a @ b. The runs are as long as the layouts allow, which makes the fewest products."""
    a, b, c = instruction.left, instruction.right, instruction.target
    if c.letters[-1] not in b.letters:
        a, b = b, a
    columns = _suffix(c.letters, b.letters, a.letters)
    rows = _suffix(c.letters.removesuffix(columns), a.letters, b.letters)
    if instruction.symmetric:
        rows = c.letters[-2]
    summed = "".join(letter for letter in a.letters if letter not in c.letters)
    for row_run, depth in itertools.product(_suffixes(rows), _suffixes(summed)):
        found = [_stack(*view) for view in ((c, row_run, columns), (a, row_run, depth), (b, depth, columns))]
        if found[0] and found[1] and found[2] and len({batch for _, batch in filter(None, found)} - {""}) <= 1:
            return found[0][0], found[1][0], found[2][0]
    raise NotImplementedError(f"{instruction} is no product of matrices")


def _suffix(letters: str, within: str, outside: str) -> str:
    run = itertools.takewhile(lambda letter: letter in within and letter not in outside, reversed(letters))
    return "".join(run)[::-1]


def _suffixes(letters: str) -> Iterator[str]:
    return (letters[start:] for start in range(max(len(letters), 1)))


def _stack(access: Access, rows: str, columns: str) -> tuple[Stack, str] | None:
    axis = dict(zip(access.letters, access.array.axes, strict=True))
    for first, second, transposed in ((rows, columns, False), (columns, rows, True)):
        if access.letters.endswith(first + second):
            batch = access.letters.removesuffix(first + second)
            runs = tuple(tuple(axis[letter] for letter in run) for run in (batch, first, second))
            return Stack(access.array, runs, transposed), batch
    return None
