"""How the runtime meets a kernel. A torch module describes itself in `KERNEL`; its numba twin has the same stages."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

Shape = tuple[int, ...]


class Cost(NamedTuple):
    """One step of a stage. Memory is counted in entries, and the stage's inputs by their position."""

    label: str
    operations: int = 0
    entries: int = 0  # of new arrays
    tables: int = 0  # of index tables
    saved: int = 0  # of torch's temporaries that autograd keeps
    live: int = 0  # of torch's temporaries that exist at once
    operands: tuple[tuple[int, ...], ...] = ()  # a matrix product: the inputs that each side depends on
    in_torch: int = 0  # the operations where torch needs more
    serves: tuple[int, ...] = ()  # an adjoint step that only the derivatives by these inputs need


class StageCost(NamedTuple):
    outputs: Sequence[Shape]
    forward: Sequence[Cost] = ()
    adjoint: Sequence[Cost] = ()


class Stage(NamedTuple):
    """One function of a kernel. `cost` takes the shapes of its inputs."""

    function: Callable[..., tuple[Any, ...]]
    cost: Callable[..., StageCost]


class Slice(NamedTuple):
    """Part of a cumulant of z = W x + b, such as G[r, r, s] for "rrs"."""

    indices: str
    map: Stage
    arrange: Stage | None = None  # puts the cumulant of x in the layout that `map` takes; a whole one needs none

    @property
    def order(self) -> int:
        return len(self.indices)


class VertexCounts(NamedTuple):
    powers: int
    legs: int
    series_powers: int  # the powers that have a summed edge


class ActivationKernel(NamedTuple):
    """`activate` takes the slices, then the couplings of a polynomial or the vertices of any other activation."""

    slices: tuple[Slice, ...]
    activate: Stage
    statements: int  # the multiplications written out in `activate`; numba's compile time grows with them
    pooled: tuple[int, ...] = ()  # input orders that a loss may average over the groups first
    vertices: VertexCounts | None = None


class LinearKernel(NamedTuple):
    """Whole cumulants by rising order, the loss, and the formats in which orders 3 and 4 of wide networks travel."""

    slices: tuple[Slice, ...]
    mean_loss: Stage
    variance_loss: Stage
    open_factors: Stage
    carry_factors: Stage
    pair_factors: Stage
    trace_slices: Stage
    heavier_stars: Stage


class KernelInput(NamedTuple):
    """An input of the kernel of a product or a gate.

    `legs` has the colour of each leg of a cumulant: a, b, or z for a bypass unit. Of noise, and in a diagonal, all legs
    meet one entry. For a vertex it is the number of derivatives of phi, and for a summed edge that at either end.
    """

    kind: Literal["cumulant", "diagonal", "noise", "vertex", "edge"]
    legs: str


class ProductKernel(NamedTuple):
    """A cumulant of a product is the sum of the results with so many outputs, summed again over their orders.

    Each of the `results` has a word of subscripts for each output. A letter that stands in two marks a diagonal.
    """

    stage: Stage
    blocks: tuple[KernelInput, ...]
    results: tuple[tuple[str, ...], ...]
    terms: int


# In averages over weights, a variable is the covariance of two fields: z, or one of its tangents t and s.
COLOURS = ("zz", "tt", "ss", "zt", "zs", "ts")
Colours = tuple[str, ...]


class Part(NamedTuple):
    """One power of 1/width in a cumulant of variables."""

    colours: Colours
    power: int


class EnsembleKernel(NamedTuple):
    """`recursion` takes the `vertices`, named by the colours of outer lines and legs, and then the `parts`."""

    recursion: Callable[..., tuple[Any, ...]]
    vertices: tuple[tuple[Colours, Colours], ...]
    parts: tuple[Part, ...]


def is_even(colours: Sequence[str]) -> bool:
    """A tangent is as likely as its negative, so whatever is odd in it vanishes."""
    return not any("".join(colours).count(tangent) % 2 for tangent in "ts")


def passes_tangents(outer: Sequence[str], legs: Sequence[str]) -> bool:
    """A layer is linear in each tangent, so a vertex vanishes if its legs take more of one than it gives."""
    return is_even([*outer, *legs]) and all("".join(legs).count(each) <= "".join(outer).count(each) for each in "ts")


# Compressed factors are the sum of <arm, middle> over these pairs of legs. Each but the last has weights.
LEGS = ("unit", "cp_factor", "rest")
COMPRESSED_TERMS = (("cp_factor", "unit"), ("unit", "cp_factor"), ("unit", "unit"), ("unit", "rest"))
