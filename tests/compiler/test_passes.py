"""Each pass on its own, on a few instructions."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from cumulantnet.codegen.activation import entry, nest, on_units
from cumulantnet.codegen.ir import UNITS, Contract, Gather, Loop, accumulates, assign, product, writes
from cumulantnet.codegen.passes import by_symmetry, fuse, needed, reverse, stage, without_copies

a, b, c, d = (on_units(name, 1) for name in "abcd")
X, Y, Z = (on_units(name, 2) for name in "XYZ")
W = replace(X, name="W")
SIZE = 3


def define(array, *terms):
    indices = "rs"[: len(array.axes) - 1]
    return assign(nest(len(indices)), entry(array, indices), *terms)


def evaluated(instructions, values):
    """Entry by entry, in the order of the loops, so that a wrong fusion shows. There is one group."""
    values = {array: value.copy() for array, value in values.items()}

    def read(access, at):
        return values[access.array][tuple(at[letter] for letter in access.letters[1:])]

    for instruction in instructions:
        for array in writes(instruction):
            values.setdefault(array, np.zeros([SIZE] * (len(array.axes) - 1), complex))
        if isinstance(instruction, Loop):
            for indices in itertools.product(range(SIZE), repeat=len(instruction.nest) - 1):
                at = dict(zip(instruction.letters[1:], indices, strict=True))
                for each in instruction.assigns:
                    total = sum(float(t.weight) * np.prod([read(f, at) for f in t.factors]) for t in each.terms)
                    place = tuple(at[letter] for letter in each.target.letters[1:])
                    values[each.target.array][place] = total + each.adding * read(each.target, at)
            continue
        (target,) = writes(instruction)
        if isinstance(instruction, Contract):
            formula = f"{instruction.left.letters},{instruction.right.letters}->{instruction.target.letters}".replace(
                "g", ""
            )
            result = np.einsum(formula, values[instruction.left.array], values[instruction.right.array])
        else:
            here, there = instruction.layouts[:: -1 if instruction.scattering else 1]
            result = np.einsum(f"{there}->{here}", values[instruction.source])
        values[target] = result + accumulates(instruction, target) * values[target]
    return values


def random_values(seed, *arrays):
    random = np.random.default_rng(seed)
    return {array: random.standard_normal([SIZE] * (len(array.axes) - 1)) + 0j for array in arrays}


def slope(instructions, values, direction, output, seed):
    """Of <seed, output> along `direction`, by a complex step."""
    moved = {array: value + 1e-20j * direction.get(array, 0) for array, value in values.items()}
    return (evaluated(instructions, moved)[output] * seed).sum().imag / 1e-20


INSTRUCTIONS = [
    define(b, product(entry(a, "r"), entry(a, "r"), weight=3), product(weight=1)),
    define(Y, product(entry(b, "r"), entry(a, "s"), entry(X, "rs"), entry(X, "rs"), weight=-2)),
    Gather(W, Y, UNITS, ("r s", "s r")),
    Contract(entry(Z, "rs"), entry(W, "ri"), entry(X, "si")),
]


def test_dead_instructions_go():
    dead = define(c, product(entry(b, "r")))
    assert needed([INSTRUCTIONS[0], dead, *INSTRUCTIONS[1:]], [Z]) == INSTRUCTIONS
    assert needed(INSTRUCTIONS, [Y]) == INSTRUCTIONS[:2]


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_adjoint_gives_the_derivative(is_fused):
    values, direction, seed = random_values(0, a, X), random_values(1, a, X), random_values(2, Z.cotangent)
    adjoint = (
        [instruction for _, instruction in stage("", "", [a, X], [Z], INSTRUCTIONS).adjoint]
        if is_fused
        else reverse(INSTRUCTIONS)
    )
    found = evaluated(adjoint, evaluated(INSTRUCTIONS, values) | seed)
    along = sum((found[array.cotangent] * change).sum().real for array, change in direction.items())
    assert along == pytest.approx(slope(INSTRUCTIONS, values, direction, Z, seed[Z.cotangent]))


def test_a_separate_adjoint_names_the_inputs_that_need_each_instruction():
    instructions = [
        Contract(entry(Y, "rs"), entry(W, "ri"), entry(X, "si")),
        define(Z, product(entry(Y, "rs"), weight=2)),
    ]
    guarded = stage("", "", [W, X], [Z], instructions, separate=True).adjoint
    assert [(users, *writes(instruction)) for users, instruction in guarded] == [
        ((), Y.cotangent),
        ((W,), W.cotangent),
        ((X,), X.cotangent),
    ]


def test_symmetry_gives_the_derivative_from_the_last_contraction():
    instructions = [
        Contract(entry(Y, "rj"), entry(W, "ri"), entry(X, "ij")),
        Contract(entry(Z, "rs"), entry(W, "sj"), entry(Y, "rj")),
    ]
    values, direction, seed = random_values(0, W, X), random_values(1, W), random_values(2, Z)[Z]
    values[X] = values[X] + values[X].T
    both = replace(Z, name="both")
    found = evaluated([by_symmetry(instructions[-1], W, both)], evaluated(instructions, values) | {both: seed + seed.T})
    assert (found[W.cotangent] * direction[W]).sum().real == pytest.approx(
        slope(instructions, values, direction, Z, seed)
    )


SQUARE = define(Y, product(entry(X, "rs"), entry(X, "rs")))


@pytest.mark.parametrize(
    ("later", "count"),
    [
        ([define(Z, product(entry(Y, "rs"), entry(a, "s")))], 1),
        ([define(b, product(entry(a, "r"))), define(Z, product(entry(Y, "rs")))], 2),
        # These read what is not complete in the same iteration, or overwrite what is still read.
        ([define(Z, product(entry(Y, "sr")))], 2),
        ([Gather(W, Y, UNITS, ("r s", "s r")), define(Z, product(entry(W, "rs")))], 3),
        ([define(X, product(entry(a, "r"), entry(a, "s")))], 2),
        ([Gather(Z, W, UNITS, ("r s", "s r")), define(W, product(entry(X, "rs")))], 3),
        ([assign(nest(2), entry(b, "r"), product(entry(X, "rs")), adding=True), define(Z, product(entry(b, "r")))], 2),
    ],
)
def test_fusion_keeps_the_values(later, count):
    instructions, values = [SQUARE, *later], random_values(0, a, X, W)
    assert len(fuse(instructions)) == count
    np.testing.assert_equal(evaluated(fuse(instructions), values), evaluated(instructions, values))


def test_copies_go_and_hand_on_their_notes():
    instructions = [
        define(b, product(entry(a, "r"), note="first")),
        define(c, product(entry(b, "r"), weight=2)),
        define(Y, product(entry(X, "rs"))),
        Gather(W, Y, UNITS, ("r s", "s r")),
        define(Z, product(entry(b, "s"), entry(c, "r"), entry(W, "rs"), note="own")),
        define(d, product(entry(c, "r"))),
    ]
    left, values = without_copies(instructions, [Z, d]), random_values(0, a, X)
    assert [array for instruction in left for array in writes(instruction)] == [c, W, Z, d]
    assert [left[i].assigns[0].terms[0].note for i in (0, 2)] == ["first", "own"]
    assert left[2].assigns[0].factors[0] == entry(a, "s")
    np.testing.assert_equal(evaluated(left, values)[Z], evaluated(instructions, values)[Z])
