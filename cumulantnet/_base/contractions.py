"""The kernels of products and gates, as the compiler hands them to the runtime. They hold no sizes."""

from typing import NamedTuple

GROUPS = "g"


class Letters(NamedTuple):
    """The indices of one output: y[n, i, j] = sum_k a[n, i, k] b[n, k, j], or a unit z that passes unchanged."""

    n: str
    i: str
    k: str
    j: str
    z: str

    def of(self, side: str) -> str:
        n, i, k, j, z = self
        return {"a": n + i + k, "b": n + k + j, "y": n + i + j, "z": z}[side]


OUTPUT_LETTERS = tuple(Letters(*word) for word in ("abcde", "hijkl", "mnopq", "ABCDE", "HIJKL", "MNOPQ"))


class Operand(NamedTuple):
    """A block of a cumulant, with one of "a", "b" and "z" for each leg. Of noise, only the diagonal is held."""

    sides: str
    subscripts: str
    is_noise: bool = False


class Contraction(NamedTuple):
    """One diagram. A cumulant is the sum of its contractions, summed again over all orders of its outputs.

    The operands are multiplied from left to right. A letter that stands in two `results` marks a diagonal.
    """

    id: str
    weight: float
    operands: tuple[Operand, ...]
    results: tuple[str, ...]


class GateTerm(NamedTuple):
    """`weight` times means and covariances, whose legs are (side, output), times the vertices.

    Output i has the vertex E[phi^(k)(b)] with k = derivatives[i]. In a series, the two vertices are joined by any
    number of covariance lines, at least one.
    """

    weight: float
    lines: tuple[tuple[tuple[str, int], ...], ...]
    derivatives: tuple[int, ...]
    is_series: bool
