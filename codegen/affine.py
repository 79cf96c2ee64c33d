"""The stages of the affine map z = W x + b: one for each slice of a cumulant, and those of the loss (Eq. 55)."""

import string
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache

from cumulantnet.codegen.ir import (
    GROUPS,
    INPUTS,
    UNITS,
    Array,
    Axis,
    Contract,
    Gather,
    Instruction,
    ModeProduct,
    Nest,
    StageIR,
    Symmetrise,
    Tabulate,
    assign,
    cumulant_axes,
    layout,
    product,
)
from cumulantnet.codegen.passes import by_symmetry, reverse, stage
from cumulantnet.diagrams.diagram import INDICES, letters

WEIGHT, BIAS = Array("weight", (UNITS, INPUTS)), Array("bias", (UNITS,))
_INPUT_INDICES = "ijkpqefhoz"

Repeats = tuple[int, ...]


def is_full(repeats: Repeats) -> bool:
    return max(repeats) == 1


def slice_array(repeats: Repeats) -> Array:
    """What the stage of this slice returns: packed if it is the whole cumulant, else one axis an index."""
    axes = cumulant_axes(UNITS, len(repeats)) if is_full(repeats) else (GROUPS, *[UNITS] * len(repeats))
    return Array(f"z_{letters(repeats)}", axes)


@cache
def slice_stages(repeats: Repeats) -> Sequence[StageIR]:
    order = sum(repeats)
    if order == 1:
        return [_mean()]
    if not is_full(repeats):
        return [_arrangement(repeats), _chain(repeats)]
    return [_chain(repeats) if order == 2 else _packed_map(order)]


def _mean() -> StageIR:
    x, z = Array("x", cumulant_axes(INPUTS, 1)), slice_array((1,))
    shift = assign((("g", GROUPS), ("r", UNITS)), z.at("g r", "mu_r"), product(BIAS.at("r")))
    instructions: list[Instruction] = [shift, Contract(z.at("g r"), x.at("g i"), WEIGHT.at("r i"), adding=True)]
    return stage("slice_r", "The mean of z = W x + b (Eq. 7).", [WEIGHT, x, BIAS], [z], instructions, separate=True)


def _arranged(repeats: Repeats) -> Array:
    return Array("x", (GROUPS, *(Axis(INPUTS.size, count) for count in repeats)))


def _arrangement(repeats: Repeats) -> StageIR:
    """Its own stage, so that constant statistics are arranged once and not at every step of training."""
    order, names = sum(repeats), iter(string.ascii_letters)
    words = ["".join(next(names) for _ in range(count)) for count in repeats]
    mean = Array("mean", cumulant_axes(INPUTS, 1), constant=True)
    cumulant, arranged = Array("cumulant", cumulant_axes(INPUTS, order)), _arranged(repeats)
    summary = f"An input cumulant of order {order}, with one packed axis for each index of `slice_{letters(repeats)}`."
    instructions = [Gather(arranged, cumulant, INPUTS, (" ".join(words), layout("".join(words))))]
    return stage(f"arrange_{letters(repeats)}", summary, [mean, cumulant], [arranged], instructions)


def _lift(count: int) -> tuple[Array, list[Instruction]]:
    """Products of `count` weights of one unit: a repeated index of z is a single index over tuples of x."""
    if count == 1:
        return WEIGHT, []
    tuples, word = Axis(INPUTS.size, count), _INPUT_INDICES[:count]
    lifted, orderings = Array(f"lifted{count}", (UNITS, tuples)), Array(f"orderings{count}", (tuples,), True)
    entry = product(orderings.at(word), *(WEIGHT.at(f"r {letter}") for letter in word))
    return lifted, [
        Tabulate(orderings, "orderings", 1),
        assign((("r", UNITS), (word, tuples)), lifted.at(f"r {word}"), entry),
    ]


def _chain(repeats: Repeats) -> StageIR:
    """Map one axis after another. The longest comes first, since mapping it shrinks the tensor most."""
    lifts = {count: _lift(count) for count in repeats}
    lifting = [instruction for _, instructions in lifts.values() for instruction in instructions]
    x, z = _arranged(repeats), slice_array(repeats)
    current = x.at(" ".join("g" + _INPUT_INDICES[: len(repeats)]))
    chain = []
    for axis, count in enumerate(repeats, 1):
        axes = (*current.array.axes[:axis], UNITS, *current.array.axes[axis + 1 :])
        indices = [*current.indices[:axis], INDICES[axis - 1], *current.indices[axis + 1 :]]
        mapped = (z if axis == len(repeats) else Array(f"partial{axis}", axes)).at(" ".join(indices))
        chain.append(Contract(mapped, lifts[count][0].at(f"{indices[axis]} {current.indices[axis]}"), current))
        current = mapped
    adjoint = reverse(chain)
    if len(repeats) == 2 and repeats[0] == repeats[1]:
        chain[-1] = replace(chain[-1], symmetric=True)
        adjoint = _congruence_adjoint(*chain)
    elif len(repeats) > 2 and len(set(repeats)) == 1:
        d_lifted = chain[-1].left.array.cotangent
        by_cumulant = [
            instruction
            for instruction in adjoint
            if isinstance(instruction, Contract) and instruction.target.array != d_lifted
        ]
        adjoint = [*_symmetric_derivative(chain[-1]), *by_cumulant]
    summary = f"G[{', '.join(letters(repeats))}] of z = W x + b (Eq. 6)."
    instructions, adjoint = [*lifting, *chain], [*adjoint, *reverse(lifting)]
    return stage(f"slice_{letters(repeats)}", summary, [WEIGHT, x], [z], instructions, adjoint, separate=True)


def _congruence_adjoint(first: Contract, last: Contract) -> list[Instruction]:
    """Of W X W^T. Only the symmetric part of a cotangent means anything, and it goes back as a symmetric product."""
    d_z, factor = last.target.array.cotangent, last.left.array
    both, halved = replace(d_z, name="symmetrised"), replace(factor, name="halved")
    word = _INPUT_INDICES[: factor.axes[1].order]
    half = product(factor.at(f"r {word}"), weight=Fraction(1, 2))
    return [
        Symmetrise(both, d_z),
        by_symmetry(last, factor, both),
        assign((("r", UNITS), (word, factor.axes[1])), halved.at(f"r {word}"), half),
        Contract(last.right.cotangent, replace(last.target, array=both), replace(last.left, array=halved)),
        Contract(first.right.cotangent, first.target.cotangent, first.left, adding=True, symmetric=True),
    ]


def _symmetric_derivative(last: Contract) -> list[Instruction]:
    d_z, indices = last.target.array.cotangent, last.target.indices[1:]
    both = replace(d_z, name="symmetrised")
    instructions: list[Instruction] = []
    for index in reversed(indices):
        swapped = [{index: indices[-1], indices[-1]: index}.get(other, other) for other in indices]
        instructions.append(Gather(both, d_z, UNITS, (" ".join(indices), " ".join(swapped)), adding=bool(instructions)))
    return [*instructions, by_symmetry(last, last.left.array, both)]


def _packed_instructions(
    source: Array, target: Array, order: int, transposed: bool
) -> tuple[list[Instruction], Contract]:
    """Map a packed tensor, never making an entry twice. Also gives its last step as a dense contraction."""
    old, new = (UNITS, INPUTS) if transposed else (INPUTS, UNITS)
    prefix = "back" if transposed else "partial"
    instructions: list[Instruction] = []
    for mapped in range(1, order):
        partial = Array(f"{prefix}{mapped}", (GROUPS, Axis(new.size, mapped), Axis(old.size, order - mapped)))
        instructions.append(ModeProduct(partial, WEIGHT, source, mapped - 1, order - mapped + 1, transposed))
        source = partial
    whole = Array(f"{prefix}{order}", (GROUPS, new, source.axes[1]))
    last = Contract(whole.at("g t p"), source.at("g p i"), WEIGHT.at("i t" if transposed else "t i"))
    return [*instructions, last, ModeProduct(target, WEIGHT, source, order - 1, 1, transposed)], last


def _packed_map(order: int) -> StageIR:
    x, z, word = Array("x", cumulant_axes(INPUTS, order)), slice_array((1,) * order), INDICES[:order]
    instructions, last = _packed_instructions(x, z, order, transposed=False)

    # A packed cotangent is that of all orderings of its tuple together; `entries` shares it out among them.
    entries, mapped_back = replace(z, name="entries"), replace(x, name="mapped_back")
    spread = replace(last.target.array, name="spread")
    weighted = replace(spread, name="weighted")
    shares, rows, columns = (
        Array(name, (a.axes[-1],), True) for name, a in (("shares", z), ("rows", spread), ("columns", x))
    )

    def nest(array: Array) -> Nest:
        return tuple(zip("gtp" if array == spread else "gp", array.axes, strict=True))

    adjoint: list[Instruction] = [
        Tabulate(shares, "orderings", -1),
        assign(nest(z), entries.at("g p"), product(shares.at("p"), z.cotangent.at("g p"))),
        Tabulate(rows, "orderings", 1),
        Gather(spread, entries, UNITS, (f"{word[0]} {word[1:]}", word)),
        assign(nest(spread), weighted.at("g t p"), product(rows.at("p"), spread.at("g t p"), weight=order)),
        by_symmetry(last, WEIGHT, weighted),
        *_packed_instructions(entries, mapped_back, order, transposed=True)[0],
        Tabulate(columns, "orderings", 1),
        assign(nest(x), x.cotangent.at("g p"), product(columns.at("p"), mapped_back.at("g p")), adding=True),
    ]
    summary = f"The whole cumulant of order {order} of z = W x + b (Eq. 6), packed."
    return stage(f"slice_{word}", summary, [WEIGHT, x], [z], instructions, adjoint, separate=True)


def readout_stages() -> list[StageIR]:
    """The loss needs only the mean and the trace of the output's covariance."""
    mean, cov = Array("mean", cumulant_axes(INPUTS, 1)), Array("cov", cumulant_axes(INPUTS, 2))
    shares, targets = Array("shares", (GROUPS,), True), Array("targets", (GROUPS, UNITS), True)
    error, gram = Array("error", (GROUPS, UNITS)), Array("gram", (INPUTS, INPUTS))
    distance, variance = Array("distance", ()), Array("variance", ())
    outputs = (("g", GROUPS), ("r", UNITS))
    of_mean: list[Instruction] = [
        assign(outputs, error.at("g r"), product(BIAS.at("r")), product(targets.at("g r"), weight=-1)),
        Contract(error.at("g r"), mean.at("g i"), WEIGHT.at("r i"), adding=True),
        assign(outputs, distance.at(), product(shares.at("g"), error.at("g r"), error.at("g r")), adding=True),
    ]
    # W^T W is shared by all groups, and W S W^T is never formed.
    spread = product(shares.at("g"), gram.at("i j"), cov.at("g i j"))
    of_cov: list[Instruction] = [
        Contract(gram.at("i j"), WEIGHT.at("r i"), WEIGHT.at("r j")),
        assign((("g", GROUPS), ("i", INPUTS), ("j", INPUTS)), variance.at(), spread, adding=True),
    ]
    return [
        stage(
            "mean_loss",
            "The groups' average of |W mean + b - target|^2.",
            [WEIGHT, mean, BIAS, shares, targets],
            [distance],
            of_mean,
        ),
        stage(
            "variance_loss",
            "The groups' average of tr(W cov W^T).",
            [WEIGHT, cov, shares],
            [variance],
            of_cov,
        ),
    ]
