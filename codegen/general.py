"""The IR of any activation: diagrams on distinct units, and cumulants of powers where indices coincide."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from cumulantnet._base.family import GENERAL
from cumulantnet._base.spec import Fourth, KernelSpec, general_spec
from cumulantnet.codegen.activation import Definitions, entry, nest, on_units, output_name, require_few_terms
from cumulantnet.codegen.affine import Repeats
from cumulantnet.codegen.ir import (
    GROUPS,
    UNITS,
    Access,
    Array,
    Axis,
    Gather,
    KernelIR,
    Series,
    StageIR,
    Summand,
    Tabulate,
    assign,
    product,
)
from cumulantnet.diagrams.diagram import INDICES, Diagram
from cumulantnet.diagrams.formulas import Factor, VertexFactor
from cumulantnet.diagrams.powers import from_powers, pairings
from cumulantnet.diagrams.reduction import Atom, ReducedTerm, SummedEdge, summands
from cumulantnet.diagrams.selection import MaskablePart, heavier_stars, placements, power_diagrams, stars

# The result does not depend on the shift of phi or on the scale of z, so no derivative is taken by them.
SHIFT, INVERSE_STD = (Array(name, (GROUPS, UNITS), constant=True) for name in ("shift", "inverse_std"))
VERTICES = Array("vertices", (Axis("powers"), Axis("legs"), GROUPS, UNITS))
HERMITE = Array("hermite", (Axis("series_powers"), GROUPS, Axis("terms"), UNITS))
SAME, APART = Array("same", (UNITS, UNITS), True), Array("apart", (UNITS, UNITS), True)


def _id(diagram: Diagram | None, repeats: Repeats) -> str:
    return MaskablePart(diagram, tuple(sorted(repeats, reverse=True))).id


def _digits(counts: Repeats) -> str:
    return "".join(map(str, counts))


class _General(Definitions):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.counts = (2, 0, 1)
        self._arrays: dict[str, Array] = {}
        self.instructions += [Tabulate(SAME, "coincidence", 1), Tabulate(APART, "coincidence", 0)]

    def locate(self, atom: Atom) -> Access:
        if isinstance(atom, SummedEdge):
            edge = on_units(f"edge{_digits(atom.powers)}", 2)
            self.instructions.append(Series(edge, self.cumulant("rs").array, INVERSE_STD, HERMITE, atom.powers))
            self.counts = (*self.counts[:2], max(self.counts[2], *atom.powers))
            return entry(edge, "rs")
        assert isinstance(atom, VertexFactor) and atom.legs is not None
        power, legs, index = atom.power, atom.legs, atom.indices[-1]
        self.counts = (max(self.counts[0], power), max(self.counts[1], legs), self.counts[2])
        name = f"v{legs}_{index}" if power == 1 else f"v{legs}_power{power}_{index}"
        return VERTICES.at(f"{power - 1} {legs} g {index}", name)

    def kept(self, repeats: Repeats, masked: bool = True) -> list[Diagram]:
        diagrams = power_diagrams(self.spec, len(repeats))
        require_few_terms(diagrams, self.spec, sum(repeats))
        return [diagram for diagram in diagrams if not masked or _id(diagram, repeats) not in self.spec.mask]

    def diagrams(self, powers: Repeats, masked: bool) -> list[Summand]:
        """The terms of the cumulant of these powers on distinct units."""
        terms = []
        for diagram in self.kept(powers, masked):
            found = (summand for term in diagram.terms() for summand in summands(term, GENERAL, powers))
            terms += self.lower(found, _id(diagram, powers))
        return terms

    def held(self, kind: str, counts: Repeats) -> Array:
        """The cumulant of `powers`, or the slice with these `repeats`, as an array that is computed once."""
        name = f"{kind}{_digits(counts)}"
        if name in self._arrays:
            return self._arrays[name]
        if len(counts) == 2 and counts[0] < counts[1]:
            array = on_units(name, 2)
            self.instructions.append(Gather(array, self.held(kind, counts[::-1]), UNITS, ("r s", "s r")))
        else:
            terms = self.diagrams(counts, masked=False) if kind == "powers" else self.slice(counts)
            array = self.define(name, len(counts), terms)
        return self._arrays.setdefault(name, array)

    def of_powers(self, powers: Repeats) -> Access:
        indices = "".join(index for index, power in zip(INDICES, powers, strict=False) if power)
        return entry(self.held("powers", tuple(power for power in powers if power)), indices)

    def slice(self, repeats: Repeats) -> list[Summand]:
        """The cumulant of phi(z) on distinct units, each repeated. A mask cuts its own diagrams only."""
        note = _id(None, repeats)
        lower = () if note in self.spec.mask else from_powers(repeats)[1:]
        rest = [product(*map(self.of_powers, parts), weight=weight, note=note) for weight, parts in lower]
        return rest + (self.diagrams(repeats, masked=True) if self.spec.mask else [product(self.of_powers(repeats))])

    def on_any_units(self, repeats: Repeats) -> list[Summand]:
        """A slice whose sorted indices may coincide: each pattern of equal neighbours takes its own."""
        terms = []
        for ties in itertools.product((False, True), repeat=len(repeats) - 1):
            starts = [0, *(i + 1 for i, tie in enumerate(ties) if not tie)]
            merged = tuple(sum(repeats[start:end]) for start, end in itertools.pairwise([*starts, len(repeats)]))
            pairs = zip(ties, itertools.pairwise(INDICES), strict=False)
            where = [(SAME if tie else APART).at(f"{a} {b}") for tie, (a, b) in pairs]
            kind = "powers" if max(merged) == 1 and not self.spec.mask else "repeats"
            terms.append(product(*where, entry(self.held(kind, merged), "".join(INDICES[i] for i in starts))))
        return terms

    def output(self, order: int) -> Array:
        if order > 1:
            return self.define(output_name(order), order, self.on_any_units((1,) * order))
        # The vertices are those of phi - shift, so the shift belongs to the diagram that is a vertex alone.
        shift = [product(entry(SHIFT, "r"), note=diagram.id) for diagram in self.kept((1,)) if not diagram.cumulants]
        return self.define(output_name(1), 1, shift + self.slice((1,)))

    def traces(self) -> list[Array]:
        """The sum of G[r, r, s, s] over r and s, and the same sum of the pairings of the covariance."""

        def covariance(pair: str) -> Access:
            if pair[0] == pair[1]:
                return entry(self.held("repeats", (2,)), pair[0])
            return entry(on_units(output_name(2), 2), pair)

        sums = {
            "trace": self.on_any_units((2, 2)),
            "pairings": [product(*map(covariance, pairs), weight=n) for pairs, n in pairings("rrss").items()],
        }
        totals = [Array(name, (GROUPS,)) for name in sums]
        self.instructions += [assign(nest(2), total.at("g"), *sums[total.name], adding=True) for total in totals]
        return totals

    def factors(self) -> list[Array]:
        """Order 3 as (gain, cp_factor, repeated, cp_weight), the form that `codegen.factors` carries on.

        Every diagram on three distinct units is a star. One whose centre is a cumulant scales each factor of
        that cumulant. One whose centre is an output is a sum, over that output, of outer products of its arms.
        The factors also have values where indices coincide, and `repeated` puts those right.
        """
        gain, cp_factor, cp_weight = on_units("gain", 1), on_units("cp_factor", 2), on_units("cp_weight", 1)
        parts: dict[Array, list[Summand]] = {gain: [], cp_factor: [], cp_weight: []}
        coinciding: list[Summand] = []  # what the factors give for G[r, r, s]
        for diagram in self.kept((1, 1, 1)):
            note = diagram.id
            if len(diagram.cumulants) == 1:
                parts[gain] += self.part(diagram, "r", note)
                gains = (entry(gain, index) for index in "rrs")
                coinciding.append(product(*gains, self.cumulant("rrs"), weight=diagram.weight, note=note))
                continue
            around = dict(stars(diagram))
            (arm,) = self.part(around["s"], "rs", note)
            parts[cp_factor].append(product(*arm.factors, APART.at("r s"), note=note))
            parts[cp_weight] += [replace(each, weight=diagram.weight) for each in self.part(around["r"], "r", note)]
            for (middle, arms), count in placements("rrs").items():
                if middle not in arms:  # no arm joins a unit to itself
                    placed = (entry(cp_factor, index + middle) for index in arms)
                    coinciding.append(product(*placed, entry(cp_weight, middle), weight=count, note=note))
        for array, terms in parts.items():
            self.define(array.name, len(array.axes) - 1, terms)
        wrong = entry(self.define("coinciding", 2, coinciding), "rs")
        terms = []
        for where, indices, repeats in ((APART, "rrs", (2, 1)), (SAME, "rrr", (3,))):
            # <unit, rest> has a value wherever both arms lie on one unit.
            share = Fraction(1, sum(n for (_, arms), n in placements(indices).items() if arms == "rr"))
            right = entry(self.held("repeats", repeats), INDICES[: len(repeats)])
            terms += [product(where.at("r s"), right, weight=share), product(where.at("r s"), wrong, weight=-share)]
        return [gain, cp_factor, self.define("repeated", 2, terms), cp_weight]

    def part(self, term: Diagram, indices: str, note: str) -> list[Summand]:
        """The factors of a term that have the index r, and none but these."""
        (whole,) = summands(term, GENERAL)
        own = [a for a in whole.atoms if isinstance(a, Factor) and "r" in a.indices and set(a.indices) <= set(indices)]
        return self.lower([ReducedTerm(Fraction(1), tuple(own))], note)


def _outputs(builder: _General) -> Iterator[Array]:
    for order in range(1, builder.spec.order + 1):
        yield from builder.factors() if builder.spec.factored and order == 3 else [builder.output(order)]
    if builder.spec.fourth is Fourth.TRACE:
        yield from builder.traces()


def heavier_stage() -> StageIR:
    """What deep networks fold into their factors."""

    def joined(atom: Atom) -> Atom:
        assert isinstance(atom, Factor)
        return replace(atom, indices=tuple(index.replace("t", "s") for index in atom.indices))

    builder, terms = _General(general_spec(4, 3)), []
    for star in heavier_stars():
        found = (replace(each, atoms=tuple(map(joined, each.atoms))) for each in summands(star, GENERAL))
        terms += builder.lower(found, star.id)
    summary = "The stars of cost 3 on three units, with the centre at r and both arms on s."
    stage, _ = builder.activate(summary, [], [VERTICES], [builder.define("heavier", 2, terms)])
    return replace(stage, name="heavier_stars")


def general_ir(spec: KernelSpec) -> KernelIR:
    builder = _General(spec)
    outputs = list(_outputs(builder))
    summary = "The cumulants of phi(z). `powers21` is the cumulant of phi^2 and phi, and `repeats21` is G[r, r, s]."
    activate, slices = builder.activate(summary, [(1,), (1, 1)], [SHIFT, VERTICES, HERMITE, INVERSE_STD], outputs)
    return KernelIR(spec, (activate,), slices, vertices=builder.counts)
