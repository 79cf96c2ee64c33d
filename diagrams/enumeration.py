"""All connected diagrams of an output order.

Diagrams grow one output at a time. A connected diagram always has an output whose removal leaves it connected,
so only connected diagrams need to be extended, and only one labelling of each. While they grow, legs are only counted.

Colours come afterwards: a phi(b) is the derivative of Phi(b + t a) by t, where Phi' = phi, so its diagrams are those of
one colour with one leg of each vertex turned to a. The product a b is the case Phi = z^2 / 2.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.diagrams.canonical import canonical_form
from cumulantnet.diagrams.diagram import (
    BARE,
    DRESSED,
    GATE,
    GAUSSIAN,
    INDICES,
    PLAIN,
    PRODUCT,
    Counts,
    Diagram,
    Node,
    Rules,
    plain,
)

MAX_ORDER, MAX_PRODUCT_ORDER = len(INDICES), 6
# About ten seconds of work. Order 7 of the quadratic, with any input, still fits.
_MAX_CANDIDATES = 120_000
_MOST_COLOURINGS = 60_000

# How many legs each cumulant has to each output, in descending order.
Incidence = tuple[Counts, ...]
# Every way to add an output to a diagram, given the number of outputs that it has.
_Growth = Callable[[Incidence, int], Iterator[Incidence]]


@cache
def bare_diagrams(order: int, powers: tuple[int, ...], input_order: int | None = None) -> tuple[Diagram, ...]:
    """The diagrams of a polynomial with these powers of z. `input_order=None` allows any cumulant."""
    degree = max(powers, default=0)

    def growth(cumulants: Incidence, outputs: int) -> Iterator[Incidence]:
        for legs in powers:
            yield from _attach(cumulants, outputs, legs, input_order or order * degree)

    return _diagrams(order, BARE, _grow(order, growth, f"vertices of up to {degree} legs", "degree"))


@cache
def dressed_diagrams(order: int, degree: int, input_order: int | None = None) -> tuple[Diagram, ...]:
    """The diagrams of a polynomial in which every cumulant joins two or more outputs."""

    def growth(cumulants: Incidence, outputs: int) -> Iterator[Incidence]:
        attach, counts = (_close, [degree]) if outputs == order - 1 else (_attach, list(range(degree + 1)))
        for legs in counts:
            yield from attach(cumulants, outputs, legs, input_order or order * degree)

    return _diagrams(order, DRESSED, _grow(order, growth, f"vertices of up to {degree} legs", "degree"))


@cache
def general_diagrams(
    order: int, budget: int, input_order: int | None = None, rules: Rules = GAUSSIAN
) -> tuple[Diagram, ...]:
    """The diagrams with vertices of any number of legs, up to a total cost in the power counting of these rules.

    A node's cost must not fall as it gains legs, and must be positive unless a vertex absorbs the node.
    """

    def is_absorbed(row: Counts) -> bool:
        return 0 < sum(row) <= rules.absorbed and not _joins_outputs(row)

    @cache
    def least_cost(row: Counts) -> int:
        """An absorbed cumulant must still gain a leg."""
        return rules.counting(plain((*row, 1) if is_absorbed(row) else row)) if any(row) else 0

    def growth(cumulants: Incidence, outputs: int) -> Iterator[Incidence]:
        is_barred = is_absorbed if outputs == order - 1 else lambda row: False
        return _afford(cumulants, outputs, budget, input_order or budget + 2, least_cost, is_barred)

    diagrams = _diagrams(order, rules, _grow(order, growth, f"a budget of {budget}", "budget"))
    return tuple(d for d in diagrams if len(d.nodes) < 2 or set(d.nodes) != {rules.summed_edge})


@cache
def product_diagrams(order: int, input_order: int | None = None, bypass: bool = False) -> tuple[Diagram, ...]:
    """The diagrams of y = a b. With `bypass`, also those in which some outputs are bypass units."""
    if not 1 <= order <= MAX_PRODUCT_ORDER:
        raise CumulantNetError(f"a product gives cumulants of orders 1 to {MAX_PRODUCT_ORDER}, not {order}")
    uncoloured = bare_diagrams(order, (1, 2) if bypass else (2,), input_order)
    if sum(2**diagram.alpha_order for diagram in uncoloured) > _MOST_COLOURINGS:
        raise CumulantNetError(f"order {order} of a product has too many diagrams; lower the order or the input order")
    first: dict[Diagram, Diagram] = {}
    for diagram in uncoloured:
        for term in _colourings(diagram, [legs - 1 for legs in diagram.legs], PRODUCT):
            first.setdefault(term.canonical(), term)
    return tuple(first.values())


def gate_terms(powers: Counts) -> Iterator[Diagram]:
    """The terms of a cumulant of one or two outputs a^powers[i] phi(b), for Gaussian a and b. 0 is a bypass unit."""
    for diagram in bare_diagrams(len(powers), tuple(range(1, sum(powers) + len(powers) + max(powers))), 2):
        for term in diagram.terms():
            if all(power or legs == 1 for power, legs in zip(powers, term.legs, strict=True)):
                for coloured in _colourings(term, powers, GATE):
                    if coloured.has_summed_edge or all(set("".join(node)) != {"b"} for node in coloured.nodes):
                        yield coloured


def _colourings(term: Diagram, marks: Sequence[int], rules: Rules) -> Iterable[Diagram]:
    """Each way to colour `marks[i]` legs of output i with a, and its others with b. With none it stays plain."""
    columns: list[list[Node]] = []
    for count, column in zip(marks, zip(*term.cumulants, strict=True), strict=True):
        ends = [e for e, legs in enumerate(column) for _ in range(legs)]
        columns.append(
            [
                tuple(("a" * chosen.count(e)).ljust(legs, "b" if count else PLAIN) for e, legs in enumerate(column))
                for chosen in sorted(set(itertools.combinations(ends, count)))
            ]
        )
    graphs = (tuple(sorted(zip(*chosen, strict=True), reverse=True)) for chosen in itertools.product(*columns))
    return [Diagram(term.order, nodes, rules) for nodes in dict.fromkeys(graphs)]


def _joins_outputs(row: Counts) -> bool:
    return max(row, default=0) < sum(row)


def _diagrams(order: int, rules: Rules, grown: Sequence[Incidence]) -> tuple[Diagram, ...]:
    diagrams = [Diagram(order, tuple(map(plain, cumulants)), rules) for cumulants in grown]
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
        layer = {canonical_form(cumulants, _degrees(cumulants, outputs + 1))[0] for cumulants in candidates}
    return sorted(layer)


def _degrees(cumulants: Incidence, outputs: int) -> list[int]:
    return [sum(row[i] for row in cumulants) for i in range(outputs)]


def _attach(cumulants: Incidence, outputs: int, legs: int, largest: int) -> Iterator[Incidence]:
    """Every way for a new output to send its legs to old and new cumulants, and stay connected."""
    for shares in _shares(cumulants, legs, largest):
        if outputs and not any(shares):
            continue
        old = [(*row, share) for row, share in zip(cumulants, shares, strict=True)]
        for sizes in integer_partitions(legs - sum(shares), largest):
            yield tuple(sorted([*old, *((0,) * outputs + (size,) for size in sizes)], reverse=True))


def _close(cumulants: Incidence, outputs: int, legs: int, largest: int) -> Iterator[Incidence]:
    """Every way for the last output, with up to `legs` legs, to leave no cumulant on one output alone."""
    reached = tuple((*row, int(not _joins_outputs(row))) for row in cumulants)
    left = legs - sum(row[-1] for row in reached)
    if left >= 0 and all(sum(row) <= largest for row in reached):
        for shares in _shares(reached, left, largest):
            rows = [(*row[:-1], row[-1] + share) for row, share in zip(reached, shares, strict=True)]
            if not outputs or any(row[-1] for row in rows):
                yield tuple(sorted(rows, reverse=True))


def _afford(
    cumulants: Incidence,
    outputs: int,
    budget: int,
    largest: int,
    least_cost: Callable[[Counts], int],
    is_barred: Callable[[Counts], bool],
) -> Iterator[Incidence]:
    """Every way for a new output to attach within the budget, and to leave no cumulant that `is_barred`."""

    def options(row: Counts, most: int, left: int) -> Iterator[tuple[Counts, int]]:
        for share in range(min(most, largest - sum(row)) + 1):
            rest = left + least_cost(row) - least_cost((*row, share))
            if rest < 0:
                return
            if not is_barred((*row, share)):
                yield (*row, share), rest

    def deal(done: Incidence, left: int) -> Iterator[Incidence]:
        """To the old cumulants, then to new ones. Identical ones take their legs in falling order."""
        is_new = len(done) >= len(cumulants)
        if is_new:
            if outputs and not any(row[-1] for row in done):
                return
            yield tuple(sorted(done, reverse=True))
        row = (0,) * outputs if is_new else cumulants[len(done)]
        for grown, rest in options(row, done[-1][-1] if done and done[-1][:-1] == row else largest, left):
            if any(grown):
                yield from deal((*done, grown), rest)

    return deal((), budget - sum(map(least_cost, cumulants)))


def _shares(cumulants: Incidence, legs: int, largest: int, most: int | None = None) -> Iterator[tuple[int, ...]]:
    """At most `legs` legs, dealt to the cumulants; identical ones take theirs in falling order."""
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
