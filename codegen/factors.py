"""Stages that take a third cumulant in factors, and a fourth one known by its trace, through an affine map.

Let <a, c> be a x a x c summed over the three places of c. An activation adds
sum_k hub[k] <spoke[:, k], unit[:, k]> + <unit[:, k], rest[:, k]>, where `unit` starts as the identity. A linear map
acts on each of the three matrices alone, so no contraction costs more than width^3.
"""

from cumulantnet.codegen.affine import WEIGHT, slice_array
from cumulantnet.codegen.listing import (
    GROUPS,
    INPUTS,
    UNITS,
    Array,
    Axis,
    Contract,
    Gather,
    Instruction,
    Product,
    Stage,
    assign,
    product,
)
from cumulantnet.codegen.passes import stage
from cumulantnet.diagrams.powers import pairings
from cumulantnet.diagrams.stars import placements

_FACTORS = ("unit", "spoke", "rest")


def factor_stages() -> list[Stage]:
    return [_open(), _carry(), _trace()]


def _slice(rank: Axis) -> tuple[list[Array], Array, list[Instruction]]:
    """The mapped factors and G[r, r, s], the hub, and the instructions that give the latter from the former."""
    mapped = {name: Array(f"mapped_{name}", (GROUPS, UNITS, rank)) for name in _FACTORS}
    hub, z = Array("hub", (GROUPS, rank)), slice_array((2, 1))
    # One factor of each term carries s. The product of the others is its partner.
    partners: dict[str, list[Product]] = {name: [] for name in _FACTORS}
    for weights, arm, middle in (([hub.at("g k")], "spoke", "unit"), ([], "unit", "rest")):
        for (at_middle, at_arms), count in placements("rrs").items():
            placed = [(middle, at_middle), *((arm, index) for index in at_arms)]
            others = (mapped[name].at("g r k") for name, index in placed if index == "r")
            (carrier,) = (name for name, index in placed if index == "s")
            partners[carrier].append(product(*weights, *others, weight=count))
    nest = (("g", GROUPS), ("r", UNITS), ("k", rank))
    instructions: list[Instruction] = []
    for name, factor in mapped.items():
        partner = Array(f"with_{name}", factor.axes).at("g r k")
        instructions += [
            assign(nest, partner, *partners[name]),
            Contract(z.at("g r s"), partner, factor.at("g s k"), bool(instructions)),
        ]
    return [*mapped.values(), z], hub, instructions


def _open() -> Stage:
    outputs, hub, slicing = _slice(INPUTS)
    spoke, repeated = (Array(name, (GROUPS, INPUTS, INPUTS)) for name in ("spoke", "repeated"))
    instructions: list[Instruction] = [
        assign((("g", GROUPS), ("r", UNITS), ("k", INPUTS)), outputs[0].at("g r k"), product(WEIGHT.at("r k"))),
        Contract(outputs[1].at("g r k"), WEIGHT.at("r i"), spoke.at("g i k")),
        Contract(outputs[2].at("g r k"), WEIGHT.at("r i"), repeated.at("g k i")),
    ]
    summary = "Map the factors that the last activation made, and give their part of G[r, r, s]."
    return stage("open_factors", summary, [WEIGHT, spoke, repeated, hub], outputs, instructions + slicing)


def _carry() -> Stage:
    rank = Axis("rank")
    outputs, hub, slicing = _slice(rank)
    factors = [Array(name, (GROUPS, INPUTS, rank)) for name in _FACTORS]
    gain, scaled = Array("gain", (GROUPS, INPUTS)), Array("scaled", (GROUPS, UNITS, INPUTS)).at("g r i")
    instructions: list[Instruction] = [
        assign((("g", GROUPS), ("r", UNITS), ("i", INPUTS)), scaled, product(WEIGHT.at("r i"), gain.at("g i")))
    ]
    instructions += [
        Contract(new.at("g r k"), scaled, old.at("g i k")) for old, new in zip(factors, outputs, strict=False)
    ]
    summary = "Scale older factors by the last activation's gain, map them, and give their part of G[r, r, s]."
    return stage("carry_factors", summary, [WEIGHT, gain, *factors, hub], outputs, instructions + slicing)


def _trace() -> Stage:
    """The scale mixture of Gaussians is the simplest law with a given trace, and it respects each unit's scale."""
    level, cov, variance = Array("level", (GROUPS,)), slice_array((1, 1)), slice_array((2,))
    lines = {"rr": variance.at("g r", "S_rr"), "ss": variance.at("g s", "S_ss"), "rs": cov.at("g r s", "S_rs")}
    instructions: list[Instruction] = [Gather(variance, cov, UNITS, ("r", "r r"))]
    outputs = [slice_array((2, 2)), slice_array((3, 1))]
    for z, indices in zip(outputs, ("rrss", "rrrs"), strict=True):
        terms = [product(level.at("g"), lines[a], lines[b], weight=n) for (a, b), n in pairings(indices).items()]
        instructions.append(assign((("g", GROUPS), ("r", UNITS), ("s", UNITS)), z.at("g r s"), *terms))
    summary = "G[r, r, s, s] and G[r, r, r, s] where order 4 is `level` times the three pairings of the covariance."
    return stage("trace_slices", summary, [cov, level], outputs, instructions)
