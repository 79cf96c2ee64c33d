"""A diagram, and the terms that stand for it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from math import factorial, prod
from typing import TYPE_CHECKING, Any, Literal

from cumulantnet.diagrams.canonical import Incidence, canonical_form, relabel

if TYPE_CHECKING:
    import networkx as nx

INDICES = "rstuvwxyabcd"

# bare: an output with k legs stands for c_k k!.
# dressed: it stands for v_k = E[phi^(k)(z)], which has absorbed every cumulant that touches it alone.
# general: v_k is taken under a Gaussian, so it has absorbed only the unit's mean and variance.
Form = Literal["bare", "dressed", "general"]
_ID_PREFIX = {"bare": "", "dressed": "v:", "general": "g:"}


def letters(cumulant: tuple[int, ...]) -> str:
    """The indices of a cumulant vertex: (1, 2) is "rss"."""
    return "".join(index * legs for index, legs in zip(INDICES, cumulant, strict=False))


def vertex_cost(cumulant: tuple[int, ...]) -> int:
    """The power of 1/width in the square of this cumulant, for wide random weights."""
    return sum(cumulant) - (2 if all(legs % 2 == 0 for legs in cumulant) else 1)


def symmetry_factor(counts: Mapping[tuple[int, ...], Any], factorial: Callable[[Any], Any] = factorial) -> Any:
    """The ways to swap parallel legs and identical cumulants. With sympy's factorial, a count may be a symbol."""
    return prod(prod(map(factorial, cumulant)) ** count * factorial(count) for cumulant, count in counts.items())


@dataclass(frozen=True)
class Term:
    """A diagram with labelled outputs: cumulant vertex e has `cumulants[e][i]` legs to output i."""

    order: int
    cumulants: Incidence
    form: Form = "bare"

    @cached_property
    def legs(self) -> tuple[int, ...]:
        """The number of legs at each output: 1 is an external line, 2 an alpha-vertex."""
        return tuple(sum(cumulant[i] for cumulant in self.cumulants) for i in range(self.order))

    @property
    def symmetry(self) -> int:
        """The number of ways to swap parallel legs and identical cumulant vertices."""
        return int(symmetry_factor(Counter(self.cumulants)))

    @property
    def weight(self) -> Fraction:
        """The number in front of the cumulants and of the c_k (bare) or the v_k (otherwise)."""
        return Fraction(prod(map(factorial, self.legs)) if self.form == "bare" else 1, self.symmetry)

    @property
    def factors(self) -> tuple[str, ...]:
        """The indices of each cumulant, such as ("r", "rss")."""
        return tuple(sorted(map(letters, self.cumulants), key=lambda indices: (len(indices), indices)))

    @property
    def input_order(self) -> int:
        return max(map(sum, self.cumulants), default=0)

    @property
    def alpha_order(self) -> int:
        """The number of nonlinear vertices, which for z + alpha z^2 is the power of alpha."""
        return sum(legs > 1 for legs in self.legs)

    @property
    def cost(self) -> int:
        return sum(map(vertex_cost, self.cumulants))

    @property
    def is_summed_edge(self) -> bool:
        """Whether this stands for any number of parallel covariance lines between two units."""
        return self.form == "general" and self.cumulants == ((1, 1),)

    def graph(self) -> "nx.MultiGraph[Any]":
        """Nodes are ("output", i) and ("cumulant", e), with one edge a leg."""
        import networkx as nx

        graph: nx.MultiGraph[Any] = nx.MultiGraph()
        for i, legs in enumerate(self.legs):
            graph.add_node(("output", i), kind="output", index=INDICES[i], legs=legs)
        for e, cumulant in enumerate(self.cumulants):
            graph.add_node(("cumulant", e), kind="cumulant", order=sum(cumulant))
            for i, legs in enumerate(cumulant):
                graph.add_edges_from([(("output", i), ("cumulant", e))] * legs)
        return graph


@dataclass(frozen=True)
class Shown:
    """A diagram that a notebook can show, once its expansion has said how it is drawn."""

    _as_svg: Callable[[Any], str] | None = field(default=None, compare=False, repr=False, kw_only=True)

    def _repr_svg_(self) -> str | None:
        return self._as_svg(self) if self._as_svg else None


@dataclass(frozen=True)
class Diagram(Term, Shown):
    """All terms that differ only in the labels of their outputs, held as the canonical one."""

    @classmethod
    def of(cls, term: Term) -> "Diagram":
        return cls(term.order, canonical_form(term.cumulants, term.order)[0], term.form)

    @property
    def id(self) -> str:
        """A stable name, such as "r.rs" for mu_r Sigma_rs. Masks are made of these."""
        return _ID_PREFIX[self.form] + (".".join(self.factors) or "1")

    @cached_property
    def multiplicity(self) -> int:
        """The number of distinct terms, counted without listing them."""
        return factorial(self.order) // canonical_form(self.cumulants, self.order)[1]

    def terms(self) -> Iterator[Term]:
        """Each distinct labelling once, the canonical one first."""
        seen, queue = {self.cumulants}, [self.cumulants]
        for cumulants in queue:
            yield Term(self.order, cumulants, self.form)
            for i, j in itertools.pairwise(range(self.order)):
                swapped = relabel(cumulants, [*range(i), j, i, *range(j + 1, self.order)])
                if swapped not in seen:
                    seen.add(swapped)
                    queue.append(swapped)

    def skeleton(self) -> "Diagram":
        """The dressed diagram into which this bare one is summed."""
        shared = tuple(cumulant for cumulant in self.cumulants if max(cumulant) < sum(cumulant))
        return Diagram.of(Term(self.order, shared, "dressed"))
