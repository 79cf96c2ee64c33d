"""The diagrams of a whole network, composed from those of its layers.

A cumulant vertex of one layer is a cumulant of z = W y + b, so it is replaced by each term of the layer before:
a weight leads from each of its legs to one output of that term. Products that are the same graph are then merged.
"""

import itertools
import math
import string
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, cached_property
from typing import TypeAlias

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.family import Family
from cumulantnet._base.progress import tracked
from cumulantnet.diagrams.canonical import Incidence, canonical_form
from cumulantnet.diagrams.diagram import Diagram, Shown, Term
from cumulantnet.diagrams.enumeration import MAX_ORDER, bare_diagrams
from cumulantnet.diagrams.selection import within_alpha_order

# What a leg ends on: a unit of the layer before, given by the ends of its own legs; the bias, None; or, in the first
# layer, a cumulant of the input, by its number. The mean of the first layer includes its bias.
End: TypeAlias = "tuple[End, ...] | int | None"
Ends: TypeAlias = "tuple[End, ...]"

_MOST_PRODUCTS = 30_000  # before they are merged
# Entries of an incidence that no count of legs reaches.
_PARENT, _CHILD, _BIAS, _OUTPUT = 100, 101, 102, 103


@dataclass(frozen=True)
class NetworkTerm:
    """One tree of units for each output. `weight` is the number in front of its couplings, weights and cumulants."""

    outputs: Ends
    weight: Fraction

    @cached_property
    def cumulant_orders(self) -> Counter[int]:
        """The order of each cumulant of the input, by its number."""
        return Counter(end for end in _below(self.outputs) if isinstance(end, int))

    @property
    def input_order(self) -> int:
        return max(self.cumulant_orders.values(), default=0)

    @property
    def legs(self) -> tuple[int, ...]:
        """The number of legs of each unit."""
        return tuple(len(end) for end in _below(self.outputs) if isinstance(end, tuple))

    @property
    def spelling(self) -> str:
        """The outputs between dots: a unit in parentheses, 0 for a bias, 1 for a mean, a letter for each cumulant."""
        names = dict(
            zip((e for e, legs in self.cumulant_orders.items() if legs > 1), string.ascii_letters, strict=False)
        )

        def spelt(end: End) -> str:
            if isinstance(end, tuple):
                return f"({''.join(map(spelt, end))})"
            return "0" if end is None else names.get(end, "1")

        return ".".join(map(spelt, self.outputs))


@dataclass(frozen=True)
class NetworkDiagram(NetworkTerm, Shown):
    """All terms that differ only in the labels of their outputs, held as the canonical one."""

    multiplicity: int

    @property
    def id(self) -> str:
        return f"n:{self.spelling}"

    def terms(self) -> Iterator[NetworkTerm]:
        """Each distinct labelling once, the canonical one first."""
        seen, queue = {_canonical(self.outputs, labelled=True)[0]}, [self.outputs]
        for outputs in queue:
            yield NetworkTerm(outputs, self.weight)
            for i in range(len(outputs) - 1 if len(seen) < self.multiplicity else 0):
                swapped = (*outputs[:i], outputs[i + 1], outputs[i], *outputs[i + 2 :])
                if (key := _canonical(swapped, labelled=True)[0]) not in seen:
                    seen.add(key)
                    queue.append(swapped)


@dataclass(frozen=True)
class Layers:
    """Which diagrams each activation keeps. Layers are counted from 1."""

    family: Family
    input_order: int | None
    truncation: int | None = None
    alpha_order: int | None = None
    budget: int | None = None
    ceiling: int | None = field(default=None, kw_only=True)  # on the orders between layers, for a first count

    def diagrams(self, layer: int, order: int) -> list[Diagram]:
        limits = (self.input_order,) if layer == 1 else (self.truncation, self.ceiling)
        held = min(limit for limit in (*limits, order * self.family.degree) if limit)
        return [
            diagram
            for diagram in bare_diagrams(order, self.family.powers, held)
            if within_alpha_order(diagram, self.alpha_order) and (self.budget is None or diagram.cost <= self.budget)
        ]


def network_diagrams(order: int, depth: int, layers: Layers) -> list[NetworkDiagram]:
    _refuse_too_many(order, depth, layers)

    @cache
    def terms(layer: int, order: int) -> list[NetworkTerm]:
        """Those of the cumulant that the activation after this layer reads."""
        if not layer:
            return [NetworkTerm((0,) * order, Fraction(1))]
        labelled = (term for diagram in layers.diagrams(layer, order) for term in diagram.terms())
        return [*_bias(order), *(each for term in labelled for each in _composed(term, layer, terms))]

    # Each product of a diagram's first term stands for as many as the diagram has terms.
    products = [(1, term) for term in _bias(order)]
    products += [(d.multiplicity, term) for d in layers.diagrams(depth, order) for term in _composed(d, depth, terms)]
    masses: dict[tuple[Incidence, int], Fraction] = {}
    for count, term in tracked(products, "Composing diagrams"):
        key = _canonical(term.outputs)
        masses[key] = masses.get(key, Fraction(0)) + count * term.weight
    diagrams = []
    for (incidence, symmetries), mass in masses.items():
        outputs = _decoded(incidence)
        multiplicity = math.factorial(order) * _canonical(outputs, labelled=True)[1] // symmetries
        diagrams.append(NetworkDiagram(outputs, mass / multiplicity, multiplicity))
    return sorted(diagrams, key=lambda d: (max(d.input_order, 2), sum(d.legs), len(d.legs), d.input_order, d.id))


def product_count(order: int, depth: int, layers: Layers) -> int:
    """The products that `network_diagrams` forms, counted without forming them."""

    @cache
    def count(layer: int, order: int) -> int:
        if not layer:
            return 1
        return (order == 1) + sum(
            (diagram.multiplicity if layer < depth else 1)
            * math.prod(count(layer - 1, sum(row)) for row in diagram.cumulants)
            for diagram in layers.diagrams(layer, order)
        )

    return count(depth, order)


def _refuse_too_many(order: int, depth: int, layers: Layers) -> None:
    """Low orders between the layers are quick to count, and most often show already that all would be too many."""
    advice = "lower the order, the depth or the input order, or give a truncation"
    products = 0
    for ceiling in (*range(2, MAX_ORDER), None):
        try:
            products = product_count(order, depth, replace(layers, ceiling=ceiling))
        except CumulantNetError:
            raise CumulantNetError(
                f"order {order} at depth {depth} has over {products:,} products of the layers' diagrams, and one layer "
                f"alone has too many to list; {advice}"
            ) from None
        if products > _MOST_PRODUCTS:
            count = f"{products:,}" if products < 10**15 else f"10^{len(str(products)) - 1}"
            raise CumulantNetError(
                f"order {order} at depth {depth} has at least {count} products of the layers' diagrams, and the limit "
                f"is {_MOST_PRODUCTS:,}; {advice}"
            )


def _bias(order: int) -> list[NetworkTerm]:
    return [NetworkTerm((None,), Fraction(1))] * (order == 1)


def _composed(term: Term, layer: int, terms: Callable[[int, int], list[NetworkTerm]]) -> Iterator[NetworkTerm]:
    for inner in itertools.product(*(terms(layer - 1, sum(row)) for row in term.cumulants)):
        units: list[list[End]] = [[] for _ in range(term.order)]
        numbered = 0
        for row, each in zip(term.cumulants, inner, strict=True):
            ends = iter(_shifted(each.outputs, numbered))
            numbered += len(each.cumulant_orders)
            for unit, legs in zip(units, row, strict=True):
                unit += itertools.islice(ends, legs)
        yield NetworkTerm(tuple(map(tuple, units)), term.weight * math.prod(each.weight for each in inner))


def _shifted(ends: Ends, by: int) -> Ends:
    return tuple(_shifted(end, by) if isinstance(end, tuple) else end if end is None else end + by for end in ends)


def _below(ends: Ends) -> Iterator[End]:
    for end in ends:
        yield end
        if isinstance(end, tuple):
            yield from _below(end)


def _canonical(outputs: Ends, *, labelled: bool = False) -> tuple[Incidence, int]:
    """The canonical form of a diagram with one column for each output and unit, and one row for each link."""
    rows: list[dict[int, int]] = []
    cumulants: dict[int, Counter[int]] = {}
    columns = itertools.count()

    def add(column: int, ends: Ends) -> None:
        for end in ends:
            if isinstance(end, tuple):
                rows.append({column: _PARENT, (child := next(columns)): _CHILD})
                add(child, end)
            elif end is None:
                rows.append({column: _BIAS})
            else:
                cumulants.setdefault(end, Counter())[column] += 1

    for label, end in enumerate(outputs):
        rows.append({(column := next(columns)): _OUTPUT + label * labelled})
        add(column, (end,))
    count = next(columns)
    return canonical_form(
        tuple(tuple(row.get(c, 0) for c in range(count)) for row in (*rows, *cumulants.values())), count
    )


def _decoded(incidence: Incidence) -> Ends:
    numbers: dict[int, int] = {}

    def ends(column: int) -> Ends:
        found: list[End] = []
        for position, row in enumerate(incidence):
            if row[column] == _PARENT:
                found.append(ends(row.index(_CHILD)))
            elif row[column] == _BIAS:
                found.append(None)
            elif 0 < row[column] < _PARENT:
                found += [numbers.setdefault(position, len(numbers))] * row[column]
        return tuple(found)

    return tuple(ends(row.index(_OUTPUT))[0] for row in incidence if _OUTPUT in row)
