"""All connected diagrams of an output order.

Diagrams grow one output at a time. A connected diagram always has an output whose removal leaves it connected,
so only connected diagrams need to be extended, and only one labelling of each.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.diagrams.canonical import Incidence, canonical_form
from cumulantnet.diagrams.diagram import INDICES, Diagram, Form, vertex_cost

MAX_ORDER = len(INDICES)
# About ten seconds of work. Order 7 of the quadratic, with any input, still fits.
_MAX_CANDIDATES = 120_000


# Every way to add an output to a diagram, given the number of outputs that it has.
_Growth = Callable[[Incidence, int], Iterator[Incidence]]


@cache
def bare_diagrams(order: int, powers: tuple[int, ...], input_order: int | None = None) -> tuple[Diagram, ...]:
    """The diagrams of a polynomial with these powers of z. `input_order=None` allows any cumulant."""
    degree = max(powers, default=0)

    def growth(cumulants: Incidence, outputs: int) -> Iterator[Incidence]:
        for legs in powers:
            yield from _attach(cumulants, outputs, legs, input_order or order * degree)

    return _diagrams(order, "bare", _grow(order, growth, f"vertices of up to {degree} legs", "degree"))


@cache
def dressed_diagrams(order: int, degree: int, input_order: int | None = None) -> tuple[Diagram, ...]:
    """The diagrams of a polynomial in which every cumulant joins two or more outputs."""

    def growth(cumulants: Incidence, outputs: int) -> Iterator[Incidence]:
        attach, counts = (_close, [degree]) if outputs == order - 1 else (_attach, list(range(degree + 1)))
        for legs in counts:
            yield from attach(cumulants, outputs, legs, input_order or order * degree)

    return _diagrams(order, "dressed", _grow(order, growth, f"vertices of up to {degree} legs", "degree"))


@cache
def general_diagrams(order: int, budget: int, input_order: int | None = None) -> tuple[Diagram, ...]:
    """The diagrams of any activation, up to a total cost. A lone bundle of covariance lines counts once."""

    def growth(cumulants: Incidence, outputs: int) -> Iterator[Incidence]:
        return _afford(cumulants, outputs, budget, input_order or budget + 2, is_last=outputs == order - 1)

    grown = _grow(order, growth, f"a budget of {budget}", "budget")
    return _diagrams(order, "general", [rows for rows in grown if len(rows) < 2 or set(rows) != {(1, 1)}])


def _joins_outputs(row: tuple[int, ...]) -> bool:
    return max(row, default=0) < sum(row)


def _is_absorbed(row: tuple[int, ...]) -> bool:
    return sum(row) <= 2 and not _joins_outputs(row)


def _diagrams(order: int, form: Form, grown: Sequence[Incidence]) -> tuple[Diagram, ...]:
    diagrams = [Diagram(order, cumulants, form) for cumulants in grown]
    return tuple(sorted(diagrams, key=lambda d: (max(d.input_order, 2), sum(d.legs), d.factors)))


def _grow(order: int, growth: _Growth, setting: str, remedy: str) -> list[Incidence]:
    """Canonical diagrams with `order` outputs. The last two arguments word the refusal of too many."""
    if not 1 <= order <= MAX_ORDER:
        raise CumulantNetError(f"the output order must be between 1 and {MAX_ORDER}, not {order}")
    layer: set[Incidence] = {()}
    work = 0
    for outputs in range(order):
        candidates = set()
        for grown in (grown for cumulants in layer for grown in growth(cumulants, outputs)):
            work += 1
            if work > _MAX_CANDIDATES:
                raise CumulantNetError(
                    f"output order {order} with {setting} has too many diagrams to list; "
                    f"lower the order, the input order or the {remedy}"
                )
            candidates.add(grown)
        layer = {canonical_form(cumulants, outputs + 1)[0] for cumulants in candidates}
    return sorted(layer)


def _attach(cumulants: Incidence, outputs: int, legs: int, largest: int) -> Iterator[Incidence]:
    """Every way for a new output to send its legs to old and new cumulant vertices, and stay connected."""
    for shares in _shares(cumulants, legs, largest):
        if outputs and not any(shares):
            continue
        old = [(*row, share) for row, share in zip(cumulants, shares, strict=True)]
        for sizes in integer_partitions(legs - sum(shares), largest):
            yield tuple(sorted([*old, *((0,) * outputs + (size,) for size in sizes)], reverse=True))


def _close(cumulants: Incidence, outputs: int, legs: int, largest: int) -> Iterator[Incidence]:
    """Every way for the last output, with up to `legs` legs, to leave no cumulant vertex on one output alone."""
    reached = tuple((*row, int(not _joins_outputs(row))) for row in cumulants)
    left = legs - sum(row[-1] for row in reached)
    if left >= 0 and all(sum(row) <= largest for row in reached):
        for shares in _shares(reached, left, largest):
            rows = [(*row[:-1], row[-1] + share) for row, share in zip(reached, shares, strict=True)]
            if not outputs or any(row[-1] for row in rows):
                yield tuple(sorted(rows, reverse=True))


def _afford(cumulants: Incidence, outputs: int, budget: int, largest: int, is_last: bool) -> Iterator[Incidence]:
    """Every way for a new output to attach within the budget. The last one leaves no cumulant vertex absorbed."""

    def options(row: tuple[int, ...], most: int, left: int) -> Iterator[tuple[tuple[int, ...], int]]:
        for share in range(min(most, largest - sum(row)) + 1):
            rest = left + _least_cost(row) - _least_cost((*row, share))
            if rest < 0:
                return
            if not (is_last and _is_absorbed((*row, share))):
                yield (*row, share), rest

    def deal(done: Incidence, left: int) -> Iterator[Incidence]:
        """To the old cumulant vertices, then to new ones. Identical ones take their legs in falling order."""
        is_new = len(done) >= len(cumulants)
        if is_new:
            if outputs and not any(row[-1] for row in done):
                return
            yield tuple(sorted(done, reverse=True))
        row = (0,) * outputs if is_new else cumulants[len(done)]
        for grown, rest in options(row, done[-1][-1] if done and done[-1][:-1] == row else largest, left):
            if any(grown):
                yield from deal((*done, grown), rest)

    return deal((), budget - sum(map(_least_cost, cumulants)))


def _least_cost(row: tuple[int, ...]) -> int:
    """An absorbed cumulant must still gain a leg, and then costs at least its present size."""
    return sum(row) if _is_absorbed(row) else vertex_cost(row)


def _shares(cumulants: Incidence, legs: int, largest: int, most: int | None = None) -> Iterator[tuple[int, ...]]:
    """At most `legs` legs, dealt to the cumulant vertices; identical vertices take theirs in falling order."""
    if not cumulants or not legs:
        yield (0,) * len(cumulants)
        return
    first, rest = cumulants[0], cumulants[1:]
    for share in range(min(legs, largest - sum(first), legs if most is None else most) + 1):
        for others in _shares(rest, legs - share, largest, share if rest[:1] == (first,) else None):
            yield (share, *others)


def integer_partitions(total: int, largest: int) -> Iterator[tuple[int, ...]]:
    """The ways to write `total` as a falling sum of parts up to `largest`."""
    if total == 0:
        yield ()
    for first in range(min(total, largest), 0, -1):
        for rest in integer_partitions(total - first, first):
            yield (first, *rest)
