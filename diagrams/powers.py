"""Cumulants with repeated indices, from cumulants of powers on distinct indices.

Diagrams of a general activation converge only where their outputs are different units. So kappa(y_r, y_r, y_s) is
found from kappa(y_r^2, y_s) and the like, each of which has one output a unit.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from math import factorial

# The power of each unit in one cumulant of powers; 0 where the unit takes no part.
Powers = tuple[int, ...]


def set_partitions(items: Sequence[int]) -> Iterator[list[list[int]]]:
    if not items:
        yield []
        return
    for blocks in set_partitions(items[1:]):
        yield [[items[0]], *blocks]
        for position, block in enumerate(blocks):
            yield [*blocks[:position], [items[0], *block], *blocks[position + 1 :]]


def pairings(indices: str) -> Counter[tuple[str, ...]]:
    """The moment of a centred Gaussian with these sorted indices, as products of covariances (Wick's theorem)."""
    partitions = (blocks for blocks in set_partitions(range(len(indices))) if set(map(len, blocks)) == {2})
    return Counter(tuple(sorted(indices[i] + indices[j] for i, j in blocks)) for blocks in partitions)


def _moment(powers: Powers) -> list[list[Powers]]:
    """E[prod_i y_i^powers[i]] as a sum of products of cumulants of powers."""
    present = [unit for unit, power in enumerate(powers) if power]
    return [
        [tuple(power * (unit in block) for unit, power in enumerate(powers)) for block in blocks]
        for blocks in set_partitions(present)
    ]


@cache
def from_powers(repeats: Powers) -> tuple[tuple[int, tuple[Powers, ...]], ...]:
    """The cumulant with unit i repeated `repeats[i]` times, as (coefficient, cumulants of powers) pairs.

    The first pair is the leading one, (1, (repeats,)).
    """
    units = [unit for unit, count in enumerate(repeats) for _ in range(count)]
    total: Counter[tuple[Powers, ...]] = Counter()
    for blocks in set_partitions(units):
        coefficient = (-1) ** (len(blocks) - 1) * factorial(len(blocks) - 1)
        moments = [_moment(tuple(block.count(unit) for unit in range(len(repeats)))) for block in blocks]
        for choice in itertools.product(*moments):
            total[tuple(sorted(itertools.chain(*choice), reverse=True))] += coefficient
    products = sorted((product for product in total if total[product]), key=lambda p: (len(p), p))
    return tuple((total[product], product) for product in products)
