"""The cross-entropy as an objective. The logits of each group are taken as Gaussian."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cumulantnet.runtime.propagation.objectives import Course, LossSlots, SquaredError, variance_check, variance_checks
from cumulantnet.runtime.propagation.storage.inputs import feed_shares
from cumulantnet.runtime.propagation.truncation import Rule
from cumulantnet.runtime.propagation.validity import nearest_valid
from cumulantnet.runtime.statistics.objectives import (
    CROSS_ENTROPY,
    gaussian_cross_entropy,
    point_count,
    require_objective_of,
    require_outputs,
)
from cumulantnet.runtime.statistics.statistics import Statistics


@dataclass(frozen=True)
class CrossEntropy:
    """`checked` is as for the squared error, and `fresh` as for `gaussian_cross_entropy`."""

    checked: bool
    fresh: torch.Generator | None = None
    project = False
    pools = False
    skips_constant_inputs = True

    def order(self, rule: Rule) -> int:
        return min(rule.order, 2)

    def lower(self, course: Course) -> LossSlots:
        builder, readout, given = course.builder, course.readout, course.builder.operands.source.targets
        require_outputs(readout.outputs, given.shape[1], CROSS_ENTROPY)
        shares = feed_shares(builder)
        targets = builder.input(lambda operands: operands.source.targets, given.shape, given.requires_grad)
        mean, *cov = course.state.whole(readout, course.schedule.order)
        place, is_safe = f"of the output, after {readout.name},", course.schedule.is_safe

        def expected(shares: Tensor, targets: Tensor, mean: Tensor, cov: Tensor | None = None) -> Tensor:
            cov = cov if cov is None or is_safe else nearest_valid(cov)
            return shares @ gaussian_cross_entropy(mean, cov, targets, self.fresh)

        groups, width = mean.shape
        logits = groups * width * point_count(groups, width - 1, self.fresh is not None)
        costs = {"operations": 20 * logits, "products": 2 * width * logits, "scratch": 4 * logits}
        value = builder.compute("cross-entropy", expected, shares, targets, mean, *cov, shape=(), **costs)
        checks = []
        if self.checked and not is_safe:
            checks = [variance_check(builder, place, each) for each in cov]
            checks = variance_checks(course, shares) + checks
        return LossSlots([value], checks, place, targets)


def loss_objective(
    name: str, stats: Statistics, checked: bool, fresh: torch.Generator | None = None
) -> SquaredError | CrossEntropy:
    require_objective_of(stats, name)
    return CrossEntropy(checked, fresh) if name == CROSS_ENTROPY else SquaredError(checked)
