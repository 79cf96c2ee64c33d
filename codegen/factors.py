"""Stages that take a third cumulant in factors, and a fourth one known by its trace, through an affine map.

Let <a, c> be a x a x c summed over the three places of c. An activation adds the CP decomposition
sum_k cp_weight[k] <cp_factor[:, k], unit[:, k]> + <unit[:, k], rest[:, k]>, where `unit` starts as the identity.
A linear map acts on each of the three matrices alone, so no contraction costs more than width^3.
"""

from collections.abc import Callable, Iterable

from cumulantnet._support.interface import COMPRESSED_TERMS, LEGS
from cumulantnet.codegen.affine import WEIGHT, slice_array
from cumulantnet.codegen.ir import (
    GROUPS,
    INPUTS,
    UNITS,
    Access,
    Array,
    Axis,
    Contract,
    Gather,
    Instruction,
    StageIR,
    Summand,
    assign,
    product,
)
from cumulantnet.codegen.passes import stage
from cumulantnet.diagrams.powers import pairings
from cumulantnet.diagrams.selection import placements


def factor_stages() -> list[StageIR]:
    return [_open(), _carry(), _pair(), _trace()]


def _partners(
    terms: Iterable[tuple[list[Access], str, str]], at_r: Callable[[str], Access]
) -> dict[str, list[Summand]]:
    """In each term of G[r, r, s] one factor carries s. The product of the others is its partner."""
    partners: dict[str, list[Summand]] = {name: [] for name in LEGS}
    for weights, arm, middle in terms:
        for (at_middle, at_arms), count in placements("rrs").items():
            placed = [(middle, at_middle), *((arm, index) for index in at_arms)]
            others = (at_r(name) for name, index in placed if index == "r")
            (carrier,) = (name for name, index in placed if index == "s")
            partners[carrier].append(product(*weights, *others, weight=count))
    return partners


def _slice(rank: Axis) -> tuple[list[Array], Array, list[Instruction]]:
    """The mapped factors and G[r, r, s], the CP weights, and the instructions that give the slice."""
    mapped = {name: Array(f"mapped_{name}", (GROUPS, UNITS, rank)) for name in LEGS}
    cp_weight, z = Array("cp_weight", (GROUPS, rank)), slice_array((2, 1))
    terms = [([cp_weight.at("g k")], "cp_factor", "unit"), ([], "unit", "rest")]
    partners = _partners(terms, lambda name: mapped[name].at("g r k"))
    nest = (("g", GROUPS), ("r", UNITS), ("k", rank))
    instructions: list[Instruction] = []
    for name, factor in mapped.items():
        partner = Array(f"with_{name}", factor.axes).at("g r k")
        instructions += [
            assign(nest, partner, *partners[name]),
            Contract(z.at("g r s"), partner, factor.at("g s k"), bool(instructions)),
        ]
    return [*mapped.values(), z], cp_weight, instructions


def _open() -> StageIR:
    outputs, cp_weight, slicing = _slice(INPUTS)
    cp_factor, repeated = (Array(name, (GROUPS, INPUTS, INPUTS)) for name in ("cp_factor", "repeated"))
    instructions: list[Instruction] = [
        assign((("g", GROUPS), ("r", UNITS), ("k", INPUTS)), outputs[0].at("g r k"), product(WEIGHT.at("r k"))),
        Contract(outputs[1].at("g r k"), WEIGHT.at("r i"), cp_factor.at("g i k")),
        Contract(outputs[2].at("g r k"), WEIGHT.at("r i"), repeated.at("g k i")),
    ]
    summary = "Map the factors that the last activation made, and give their part of G[r, r, s]."
    return stage("open_factors", summary, [WEIGHT, cp_factor, repeated, cp_weight], outputs, instructions + slicing)


def _carry() -> StageIR:
    rank = Axis("rank")
    outputs, cp_weight, slicing = _slice(rank)
    factors = [Array(name, (GROUPS, INPUTS, rank)) for name in LEGS]
    gain, scaled = Array("gain", (GROUPS, INPUTS)), Array("scaled", (GROUPS, UNITS, INPUTS)).at("g r i")
    instructions: list[Instruction] = [
        assign((("g", GROUPS), ("r", UNITS), ("i", INPUTS)), scaled, product(WEIGHT.at("r i"), gain.at("g i")))
    ]
    instructions += [
        Contract(new.at("g r k"), scaled, old.at("g i k")) for old, new in zip(factors, outputs, strict=False)
    ]
    summary = "Scale older factors by the last activation's gain, map them, and give their part of G[r, r, s]."
    return stage("carry_factors", summary, [WEIGHT, gain, *factors, cp_weight], outputs, instructions + slicing)


def _pair() -> StageIR:
    rank = Axis("rank")
    legs = {name: Array(name, (GROUPS, rank, UNITS)) for name in LEGS}
    weights = Array("weights", (Axis("terms"), GROUPS, rank))
    weighted = [[weights.at(f"{term} g k", f"weight{term}")] for term in range(len(COMPRESSED_TERMS) - 1)]
    terms = [(weight, *pair) for weight, pair in zip([*weighted, []], COMPRESSED_TERMS, strict=True)]
    partners = _partners(terms, lambda name: legs[name].at("g k r"))
    outputs = [Array(f"with_{name}", leg.axes) for name, leg in legs.items()]
    nest = (("g", GROUPS), ("k", rank), ("r", UNITS))
    instructions: list[Instruction] = [
        assign(nest, output.at("g k r"), *partners[name]) for name, output in zip(LEGS, outputs, strict=True)
    ]
    summary = "The partners of compressed factors: G[r, r, s] is the sum over k of partner[k, r] leg[k, s]."
    return stage("pair_factors", summary, [*legs.values(), weights], outputs, instructions)


def _trace() -> StageIR:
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
