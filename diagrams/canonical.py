"""One labelling of the outputs for each diagram, found by colour refinement. Diagram ids depend on it."""

from collections.abc import Iterator, Sequence
from typing import Any

# One row a cumulant vertex, in descending order; a row counts its legs to each output.
Incidence = tuple[tuple[int, ...], ...]


def relabel(cumulants: Incidence, outputs: Sequence[int]) -> Incidence:
    """The same diagram with `outputs[i]` as its output i."""
    return tuple(sorted((tuple([row[i] for i in outputs]) for row in cumulants), reverse=True))


def canonical_form(cumulants: Incidence, order: int) -> tuple[Incidence, int]:
    """The canonical labelling, and the number of relabellings that leave the diagram as it is."""
    cumulants = relabel(cumulants, range(order))
    legs = [sum(row[i] for row in cumulants) for i in range(order)]
    candidates = list(_labellings(cumulants, _ranks(legs)))
    best = max(labelling for labelling, _ in candidates)
    return best, sum(count for labelling, count in candidates if labelling == best)


def _ranks(signatures: Sequence[Any]) -> list[int]:
    rank = {signature: position for position, signature in enumerate(sorted(set(signatures)))}
    return [rank[signature] for signature in signatures]


def _refine(cumulants: Incidence, colours: list[int]) -> list[int]:
    """Split the colours of outputs until those of one colour have the same surroundings."""
    while len(set(colours)) < len(colours):
        rows = [tuple(sorted([(colours[i], m) for i, m in enumerate(row) if m])) for row in cumulants]
        surroundings = [
            (colour, *sorted([(row[i], seen) for row, seen in zip(cumulants, rows, strict=True) if row[i]]))
            for i, colour in enumerate(colours)
        ]
        refined = _ranks(surroundings)
        if refined == colours:
            break
        colours = refined
    return colours


def _labellings(cumulants: Incidence, colours: list[int]) -> Iterator[tuple[Incidence, int]]:
    """Every labelling that respects the colours, with the number of equal ones that it stands for."""
    colours = _refine(cumulants, colours)
    outputs = range(len(colours))
    tied = min((colour for colour in colours if colours.count(colour) > 1), default=None)
    if tied is None:
        yield relabel(cumulants, sorted(outputs, key=lambda i: -colours[i])), 1
        return

    def interchangeable(i: int, j: int) -> bool:
        return relabel(cumulants, [{i: j, j: i}.get(k, k) for k in outputs]) == cumulants

    # Interchangeable outputs give equal labellings; trying one of them avoids order! branches.
    twins: dict[int, int] = {}
    for i in (i for i in outputs if colours[i] == tied):
        first = next((j for j in twins if interchangeable(i, j)), i)
        twins[first] = twins.get(first, 0) + 1
    for chosen, count in twins.items():
        split = _ranks([(colour, i == chosen) for i, colour in enumerate(colours)])
        for labelling, equal in _labellings(cumulants, split):
            yield labelling, count * equal
