"""Stages for the loss of Eq. 55, which needs only the mean and the trace of the output's covariance."""

from cumulantnet.codegen.affine import BIAS, WEIGHT
from cumulantnet.codegen.listing import (
    GROUPS,
    INPUTS,
    UNITS,
    Array,
    Contract,
    Instruction,
    StageListing,
    assign,
    cumulant_axes,
    product,
)
from cumulantnet.codegen.passes import stage


def readout_stages() -> list[StageListing]:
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
