"""The plan of any activation: diagrams on distinct units, and cumulants of powers where indices coincide."""

import itertools
from collections.abc import Iterator
from fractions import Fraction

from cumulantnet._base.family import GENERAL
from cumulantnet._base.spec import Fourth, KernelSpec
from cumulantnet.codegen.activation import Definitions, entry, nest, on_units, output_name
from cumulantnet.codegen.affine import Repeats, slice_array, slice_stages
from cumulantnet.codegen.passes import needed, stage
from cumulantnet.codegen.plan import (
    GROUPS,
    UNITS,
    Access,
    Array,
    Axis,
    Gather,
    Plan,
    Product,
    Series,
    Table,
    assign,
    product,
)
from cumulantnet.diagrams.diagram import INDICES, Diagram
from cumulantnet.diagrams.formulas import Vertex
from cumulantnet.diagrams.powers import from_powers
from cumulantnet.diagrams.reduction import Atom, SummedEdge, summands
from cumulantnet.diagrams.selection import Contribution, power_diagrams

# The result does not depend on the shift of phi or on the scale of z, so no derivative is taken by them.
SHIFT, INVERSE_STD = (Array(name, (GROUPS, UNITS), constant=True) for name in ("shift", "inverse_std"))
VERTICES = Array("vertices", (Axis("powers"), Axis("legs"), GROUPS, UNITS))
HERMITE = Array("hermite", (Axis("series_powers"), GROUPS, Axis("terms"), UNITS))
SAME, APART = Array("same", (UNITS, UNITS), True), Array("apart", (UNITS, UNITS), True)


def _digits(counts: Repeats) -> str:
    return "".join(map(str, counts))


class _General(Definitions):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.counts = (2, 0, 1)
        self._arrays: dict[str, Array] = {}
        self.steps += [Table(SAME, "coincidence", 1), Table(APART, "coincidence", 0)]
        scales = (entry(INVERSE_STD, index) for index in "rs")
        self._correlation = self.define("rho", 2, [product(self.cumulant("rs"), *scales)])

    def vertex(self, power: int, legs: int, index: str) -> Access:
        self.counts = (max(self.counts[0], power), max(self.counts[1], legs), self.counts[2])
        name = f"v{legs}_{index}" if power == 1 else f"v{legs}_power{power}_{index}"
        return VERTICES.at(f"{power - 1} {legs} g {index}", name)

    def locate(self, atom: Atom) -> Access:
        if isinstance(atom, SummedEdge):
            edge = on_units(f"edge{_digits(atom.powers)}", 2)
            self.steps.append(Series(edge, self._correlation, HERMITE, atom.powers))
            self.counts = (*self.counts[:2], max(self.counts[2], *atom.powers))
            return entry(edge, "rs")
        assert isinstance(atom, Vertex) and atom.legs is not None
        return self.vertex(atom.power, atom.legs, atom.indices[-1])

    def is_on(self, diagram: Diagram | None, repeats: Repeats) -> bool:
        return Contribution(diagram, tuple(sorted(repeats, reverse=True))).id not in self.spec.mask

    def diagrams(self, powers: Repeats, masked: bool) -> list[Product]:
        """The terms of the cumulant of these powers on distinct units."""
        kept = [d for d in power_diagrams(self.spec, len(powers)) if not masked or self.is_on(d, powers)]
        return [each for d in kept for term in d.terms() for each in self.lower(summands(term, GENERAL, powers), d.id)]

    def held(self, kind: str, counts: Repeats) -> Array:
        """The cumulant of `powers`, or the slice with these `repeats`, as an array that is computed once."""
        name = f"{kind}{_digits(counts)}"
        if name in self._arrays:
            return self._arrays[name]
        if len(counts) == 2 and counts[0] < counts[1]:
            array = on_units(name, 2)
            self.steps.append(Gather(array, self.held(kind, counts[::-1]), UNITS, ("r s", "s r")))
        else:
            terms = self.diagrams(counts, masked=False) if kind == "powers" else self.slice(counts)
            array = self.define(name, len(counts), terms)
        return self._arrays.setdefault(name, array)

    def of_powers(self, powers: Repeats) -> Access:
        indices = "".join(index for index, power in zip(INDICES, powers, strict=False) if power)
        return entry(self.held("powers", tuple(power for power in powers if power)), indices)

    def slice(self, repeats: Repeats) -> list[Product]:
        """The cumulant of phi(z) on distinct units, each repeated. A mask cuts its own diagrams only."""
        terms = self.diagrams(repeats, masked=True) if self.spec.mask else [product(self.of_powers(repeats))]
        if self.is_on(None, repeats):
            terms += [product(*map(self.of_powers, parts), weight=c) for c, parts in from_powers(repeats)[1:]]
        return terms

    def output(self, order: int) -> Array:
        """Each pattern of equal neighbours among the sorted indices takes its own slice."""
        if order == 1:
            shift = [product(entry(SHIFT, "r"))] if self.is_on(Diagram(1, (), "general"), (1,)) else []
            return self.define(output_name(1), 1, shift + self.slice((1,)))
        terms = []
        for ties in itertools.product((False, True), repeat=order - 1):
            starts = [0, *(i + 1 for i, tie in enumerate(ties) if not tie)]
            repeats = tuple(end - start for start, end in itertools.pairwise([*starts, order]))
            pairs = zip(ties, itertools.pairwise(INDICES), strict=False)
            where = [(SAME if tie else APART).at(f"{a} {b}") for tie, (a, b) in pairs]
            kind = "powers" if max(repeats) == 1 and not self.spec.mask else "repeats"
            terms.append(product(*where, entry(self.held(kind, repeats), "".join(INDICES[i] for i in starts))))
        return self.define(output_name(order), order, terms)

    def traces(self) -> list[Array]:
        """The sum of G[r, r, s, s] over r and s, and the same sum of the three pairings of the covariance."""
        pairs, single = entry(self.held("repeats", (2, 2)), "rs"), entry(self.held("repeats", (4,)), "s")
        cov, variance = entry(on_units(output_name(2), 2), "rs"), self.held("repeats", (2,))
        sums = {
            "trace": [product(APART.at("r s"), pairs), product(SAME.at("r s"), single)],
            "pairings": [product(entry(variance, "r"), entry(variance, "s")), product(cov, cov, weight=2)],
        }
        totals = [Array(name, (GROUPS,)) for name in sums]
        self.steps += [assign(nest(2), total.at("g"), *sums[total.name], adding=True) for total in totals]
        return totals

    def factors(self) -> list[Array]:
        """Order 3 as (gain, spoke, repeated, hub), the form that `codegen.factors` carries on.

        Every diagram on three distinct units is a star. One whose centre is a cumulant scales each factor of
        that cumulant. One whose centre is an output is a sum, over that output, of outer products of its arms.
        The factors also have values where indices coincide, and `repeated` puts those right.
        """
        gain: list[Product] = []
        spoke: list[Product] = []
        hub: list[Product] = []
        coinciding: list[Product] = []
        for diagram in (d for d in power_diagrams(self.spec, 3) if self.is_on(d, (1, 1, 1))):
            if len(diagram.cumulants) == 1:
                gain = [product(self.vertex(1, diagram.legs[0], "r"), note=diagram.id)]
                gains = (self.vertex(1, legs, index) for legs, index in zip(diagram.legs, "rrs", strict=True))
                coinciding.append(product(*gains, self.cumulant("rrs"), weight=diagram.weight))
                continue
            centre, outer, inner = _star(diagram)
            arm = [self.vertex(1, outer, "r"), self.cumulant("r" * outer + "s" * inner), APART.at("r s")]
            spoke, hub = (
                [product(*arm, note=diagram.id)],
                [product(self.vertex(1, centre, "r"), weight=diagram.weight)],
            )
            arm_entry = entry(on_units("spoke", 2), "rs")
            coinciding.append(product(arm_entry, arm_entry, entry(on_units("hub", 1), "s")))
        parts = [self.define("gain", 1, gain), self.define("spoke", 2, spoke), self.define("hub", 1, hub)]
        wrong = entry(self.define("coinciding", 2, coinciding), "rs")
        apart, same, third = APART.at("r s"), SAME.at("r s"), Fraction(1, 3)
        terms = [
            product(apart, entry(self.held("repeats", (2, 1)), "rs")),
            product(apart, wrong, weight=-1),
            # On the diagonal the three places of a factor coincide.
            product(same, entry(self.held("repeats", (3,)), "s"), weight=third),
            product(same, wrong, weight=-third),
        ]
        return [*parts[:2], self.define("repeated", 2, terms), parts[2]]


def _star(diagram: Diagram) -> tuple[int, int, int]:
    """The legs at the central output, and those of one arm at its outer and its inner end."""
    centre = next(i for i in range(diagram.order) if all(row[i] for row in diagram.cumulants))
    arms = {(sum(row) - row[centre], row[centre]) for row in diagram.cumulants}
    if len(arms) > 1 or len(diagram.cumulants) != diagram.order - 1:
        raise NotImplementedError(f"{diagram.id} is no star of equal arms")
    return diagram.legs[centre], *arms.pop()


def _outputs(builder: _General) -> Iterator[Array]:
    for order in range(1, builder.spec.order + 1):
        yield from builder.factors() if builder.spec.factored and order == 3 else [builder.output(order)]
    if builder.spec.fourth is Fourth.TRACE:
        yield from builder.traces()


def general_plan(spec: KernelSpec) -> Plan:
    builder = _General(spec)
    outputs = list(_outputs(builder))
    steps = needed(builder.steps, outputs)
    slices, copies = builder.demand(steps, always=[(1,), (1, 1)])
    inputs = [*map(slice_array, slices), SHIFT, VERTICES, HERMITE, INVERSE_STD]
    summary = "The cumulants of phi(z). `powers21` is the cumulant of phi^2 and phi, and `repeats21` is G[r, r, s]."
    activate = stage("activate", summary, inputs, outputs, copies + steps)
    stages = (activate, *(made for repeats in slices for made in slice_stages(repeats)))
    return Plan(spec, stages, tuple(slices), vertices=builder.counts)
