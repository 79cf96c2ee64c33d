"""One labelling of the vertices for each graph, found by partition refinement. Diagram ids depend on it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

# A graph has one row a node, in descending order. A row gives its legs to each vertex: their number, or their colours.
Legs = TypeVar("Legs", int, str)
Rows = tuple[tuple[Legs, ...], ...]


def relabel(rows: Iterable[Sequence[Legs]], vertices: Sequence[int]) -> Rows[Legs]:
    """The same graph with `vertices[i]` as its vertex i."""
    return tuple(sorted((tuple([row[i] for i in vertices]) for row in rows), reverse=True))


def canonical_form(rows: Iterable[Sequence[Legs]], degrees: Sequence[Any]) -> tuple[Rows[Legs], int]:
    """The canonical labelling, and the number of relabellings that leave the graph as it is.

    `degrees` has a key for each vertex that does not depend on the labels.
    """
    candidates = list(_labellings(relabel(rows, range(len(degrees))), _ranks(degrees)))
    best = max(labelling for labelling, _ in candidates)
    return best, sum(count for labelling, count in candidates if labelling == best)


def _ranks(keys: Sequence[Any]) -> list[int]:
    rank = {key: position for position, key in enumerate(sorted(set(keys)))}
    return [rank[key] for key in keys]


def _refine(rows: Sequence[Sequence[Any]], cells: list[int]) -> list[int]:
    """Split the cells of vertices until those of one cell have the same surroundings."""
    while len(set(cells)) < len(cells):
        views = [tuple(sorted([(cells[i], legs) for i, legs in enumerate(row) if legs])) for row in rows]
        surroundings = [
            (cell, *sorted([(row[i], view) for row, view in zip(rows, views, strict=True) if row[i]]))
            for i, cell in enumerate(cells)
        ]
        refined = _ranks(surroundings)
        if refined == cells:
            break
        cells = refined
    return cells


def _labellings(rows: Rows[Legs], cells: list[int]) -> Iterator[tuple[Rows[Legs], int]]:
    """Every labelling that respects the cells, with the number of equal ones that it stands for."""
    cells = _refine(rows, cells)
    vertices = range(len(cells))
    tied = min((cell for cell in cells if cells.count(cell) > 1), default=None)
    if tied is None:
        yield relabel(rows, sorted(vertices, key=lambda i: -cells[i])), 1
        return

    def interchangeable(i: int, j: int) -> bool:
        return relabel(rows, [{i: j, j: i}.get(k, k) for k in vertices]) == rows

    # Interchangeable vertices give equal labellings; trying one of them avoids a factorial number of branches.
    classes: dict[int, int] = {}
    for i in (i for i in vertices if cells[i] == tied):
        first = next((j for j in classes if interchangeable(i, j)), i)
        classes[first] = classes.get(first, 0) + 1
    for chosen, count in classes.items():
        split = _ranks([(cell, i == chosen) for i, cell in enumerate(cells)])
        for labelling, equal in _labellings(rows, split):
            yield labelling, count * equal
