"""Which diagrams a truncation keeps."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.spec import Fourth, KernelSpec
from cumulantnet.diagrams.diagram import BARE, INDICES, Diagram, letters
from cumulantnet.diagrams.enumeration import (
    bare_diagrams,
    dressed_diagrams,
    general_diagrams,
    integer_partitions,
    product_diagrams,
)


def within_alpha_order(diagram: Diagram, alpha_order: int | None) -> bool:
    """The rule of Eq. 97: only terms with a higher cumulant as input or output are cut."""
    is_gaussian = diagram.order <= 2 and diagram.input_order <= 2
    return alpha_order is None or is_gaussian or diagram.alpha_order <= alpha_order


def polynomial_diagrams(spec: KernelSpec, order: int) -> list[Diagram]:
    """The diagrams that a polynomial's kernel sums: dressed where nothing inside is cut, else bare."""
    assert spec.family is not None
    if order > 1 and spec.alpha_order is None and not spec.mask:
        return list(dressed_diagrams(order, spec.family.degree, spec.input_order))
    by_skeleton: dict[Diagram, list[Diagram]] = {}
    for diagram in bare_diagrams(order, spec.family.powers, spec.input_order):
        by_skeleton.setdefault(diagram.skeleton(), []).append(diagram)
    chosen = []
    for skeleton, members in by_skeleton.items():
        if skeleton.id in spec.mask:
            continue
        kept = [d for d in members if within_alpha_order(d, spec.alpha_order) and d.id not in spec.mask]
        chosen += [skeleton] if order > 1 and kept == members else kept
    return chosen


def power_diagrams(spec: KernelSpec, units: int) -> tuple[Diagram, ...]:
    """The diagrams of a general activation on this many distinct units."""
    assert spec.budget is not None
    return general_diagrams(units, spec.budget.on(units), spec.input_order)


def noise_diagrams(order: int, input_order: int, noise_order: int, bypass: bool) -> list[Diagram]:
    """The diagrams of y = a b where b is independent of all else, and has cumulants up to `noise_order`."""

    def is_possible(legs: str) -> bool:
        return set(legs) == {"b"} and len(legs) <= noise_order if "b" in legs else len(legs) <= input_order

    return [d for d in product_diagrams(order, order, bypass) if all(is_possible("".join(node)) for node in d.nodes)]


def centre(diagram: Diagram) -> int | None:
    """Of the outputs that all nodes reach, the one with the most legs. A diagram that has one is a *star*."""
    reached = [i for i in range(diagram.order) if all(node[i] for node in diagram.nodes)]
    busiest = [i for i in reached if diagram.legs[i] == max(diagram.legs[j] for j in reached)]
    return busiest[0] if len(busiest) == 1 else None


def stars(diagram: Diagram) -> Iterator[tuple[str, Diagram]]:
    """Each term with the index of its centre, if it has one."""
    return ((INDICES[found], term) for term in diagram.terms() if (found := centre(term)) is not None)


def heavier_stars() -> list[Diagram]:
    """The terms on three units that have their centre at r, and cost one more than those which factors hold."""
    heavier = (diagram for diagram in general_diagrams(3, 3, input_order=4) if diagram.cost == 3)
    return [term for diagram in heavier for index, term in stars(diagram) if index == "r"]


def placements(indices: str) -> Counter[tuple[str, str]]:
    """The terms of the star of covariances at these three indices, as the centre's index and those of the arms."""
    (star,) = general_diagrams(3, 2, input_order=2)
    places = (INDICES.index(index) for index, _ in stars(star))
    return Counter((indices[i], indices[:i] + indices[i + 1 :]) for i in places)


@dataclass(frozen=True)
class MaskablePart:
    """A part of an output cumulant that a mask can switch off. The parts of one order add up to it.

    For a general activation, entries with repeated indices are parts of their own: output i of the diagram
    stands for `repeats[i]` equal indices and carries that power of the activation. There `diagram` is None for
    the products of lower orders that turn a cumulant of powers into a cumulant.
    """

    diagram: Diagram | None
    repeats: tuple[int, ...]

    @property
    def order(self) -> int:
        return sum(self.repeats)

    @property
    def id(self) -> str:
        name = self.diagram.id if self.diagram else "g:rest"
        return name if max(self.repeats) == 1 else f"{name}@{letters(self.repeats)}"


def kernel_diagrams(spec: KernelSpec) -> list[MaskablePart]:
    """The parts that add up to the kernel's cumulants, by rising output order."""
    assert spec.family is not None
    parts = []
    for order in range(1, spec.order + 1):
        if spec.family.is_polynomial:
            diagrams = bare_diagrams(order, spec.family.powers, spec.input_order)
            parts += [MaskablePart(d, (1,) * order) for d in diagrams if within_alpha_order(d, spec.alpha_order)]
            continue
        for repeats in reversed(list(integer_partitions(order, order))):
            parts += _slice_parts(spec, repeats)
    return parts


def _slice_parts(spec: KernelSpec, repeats: tuple[int, ...]) -> list[MaskablePart]:
    rest = [None] if max(repeats) > 1 else []
    return [MaskablePart(diagram, repeats) for diagram in (*power_diagrams(spec, len(repeats)), *rest)]


def mask_ids(spec: KernelSpec) -> list[str]:
    """All that `spec.mask` may name. A dressed diagram stands for the bare ones that are summed into it."""
    parts = kernel_diagrams(spec)
    if spec.fourth is Fourth.TRACE:
        parts += [part for repeats in ((2, 2), (4,)) for part in _slice_parts(spec, repeats)]
    bare = [part.diagram for part in parts if part.diagram and part.diagram.rules == BARE]
    return list(dict.fromkeys([*(part.id for part in parts), *(diagram.skeleton().id for diagram in bare)]))


def check_mask(ids: Iterable[str], specs: Iterable[KernelSpec]) -> None:
    """Refuse an id that none of these kernels has, since a misspelt mask would silently do nothing."""
    known = list(dict.fromkeys(name for spec in dict.fromkeys(specs) for name in mask_ids(spec)))
    for name in ids:
        if name not in known:
            listed = ", ".join(known[:24]) + (", ..." if len(known) > 24 else "")
            raise CumulantNetError(f"the mask names {name!r}, but the diagrams in use there are: {listed}")
