"""Finds the cheapest way to the tolerance for a batch of groups."""

import torch
from torch import Tensor

from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.prediction.expansions import Expansions, with_errors
from cumulantnet.runtime.prediction.sampler import Answer, Control, Goal, Keep, Sampler, first_points, has_control
from cumulantnet.runtime.sampling.forward import Forward
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.points import REPLICATES
from cumulantnet.runtime.sampling.rare_events import total_variance

# Expansions that may fail get this share of the samples that are still needed, and this of plain sampling's.
_SHARE_OF_THE_REST, _SHARE_OF_PLAIN = 0.6, 0.25
_COMPONENTS = (1, 9)
# Order 3 is tried where order 2 is within this many tolerances, and a mixture where order 3 is within that many.
_REACH_OF_ORDER_3, _REACH_OF_A_MIXTURE = 20, 2
_SAMPLES_WORTH_A_CONTROL = 8192
_CONTROLLED = ", with order 2 of the first layer as control variate"
_WITH_TAIL = ", and importance sampling of rare events"


class Search:
    """Tries one method after another on the groups that are still `open`, and keeps the best answer of each."""

    def __init__(self, forward: Forward, inputs: Inputs, goal: Goal) -> None:
        self._forward, self._inputs, self._goal = forward, inputs, goal
        self._tolerance, self._max_samples = goal.tolerance, goal.max_samples
        groups, outputs = len(inputs), forward.outputs
        shapes = (outputs,), (outputs, outputs), (), ()
        self.best = Answer(*(torch.zeros(groups, *shape, dtype=torch.float64, device="cpu") for shape in shapes))
        self.best.error.fill_(torch.inf)
        self.methods = [""] * groups
        self._open = torch.arange(groups, device="cpu")

    def run(self, expansions: Expansions | None, seed: int, first: int, keep: Keep) -> None:
        self._evaluate_points()
        if self._open.numel() and expansions and expansions.is_exact:
            self._expand_exactly(expansions)
        if not self._open.numel():
            return
        sampler = Sampler(self._forward, self._inputs, self._goal, seed, first, keep)
        most_points = self._max_samples // REPLICATES
        errors = self._sample(sampler, min(first_points(self._tolerance), most_points))
        if self._open.numel() and expansions:
            needed = min(sampler.samples * (float(errors.median()) / self._tolerance) ** 2, self._max_samples)
            if expansions.is_wide and not expansions.is_exact:
                allowance = min(_SHARE_OF_THE_REST * needed, _SHARE_OF_PLAIN / self._tolerance**2)
                self._expand(expansions, self._open[~sampler.in_doubt[self._open]], allowance)
            is_worth_it = needed > max(_SAMPLES_WORTH_A_CONTROL, 4 * sampler.samples)
            if self._open.numel() and is_worth_it and has_control(expansions.network):
                sampler.control = Control(expansions.network, self._inputs, private_generator(seed + 1))
        while self._open.numel() and sampler.samples < most_points * REPLICATES:
            errors = self._sample(sampler, min(sampler.next_points(errors), most_points))

    def _offer(self, groups: Tensor, answer: Answer, method: str | list[str]) -> None:
        better = answer.error < self.best.error[groups]
        for kept, found in zip(self.best, answer, strict=True):
            kept[groups[better]] = found[better]
        for place in better.nonzero().flatten().tolist():
            self.methods[groups[place]] = method if isinstance(method, str) else method[place]
        self._open = self._open[self.best.error[self._open] > self._tolerance]

    def _evaluate_points(self) -> None:
        groups = self._open[self._inputs.is_point.cpu()]
        if groups.numel() and not self._forward.is_random:
            mean = self._forward.of_rows(self._inputs[groups].centres).cpu().double()
            if not mean.isfinite().all():
                raise self._forward.not_finite()
            answer = self.best.of(groups)._replace(mean=mean, error=mean.new_zeros(len(mean)))
            self._offer(groups, answer, "the model itself, as the input has no noise")

    def _expand_exactly(self, expansions: Expansions) -> None:
        inputs, plain = self._inputs[self._open], min(self._tolerance**-2, self._max_samples)
        if expansions.samples_as_dear(inputs, 2) < plain and (found := expansions.expand(inputs, 2)):
            (answer,) = found
            is_sound = (answer.mean.sum(1) + answer.cov.sum((1, 2))).isfinite() & (total_variance(answer.cov) >= 0)
            self._offer(self._open[is_sound], answer.of(is_sound), "order 2, which is exact here")
            self._open = self._open[self.best.error[self._open].isinf()]  # no sample would do better

    def _sample(self, sampler: Sampler, points: int) -> Tensor:
        """The errors of sampling in the groups that stay open."""
        groups, method = self._open, f"{points * REPLICATES:,} quasi-random samples"
        answer, is_controlled = sampler.advance(groups, points)
        # More samples replace fewer even where they state a larger error: they have met something new.
        was_sampled = torch.tensor(["samples" in self.methods[group] for group in groups.tolist()], device="cpu")
        self.best.error[groups[was_sampled]] = torch.inf
        methods = [
            method + _CONTROLLED * controlled + _WITH_TAIL * has_tail
            for controlled, has_tail in zip(is_controlled.tolist(), sampler.has_tail(groups).tolist(), strict=True)
        ]
        self._offer(groups, answer, methods)
        return answer.error[torch.isin(groups, self._open)]

    def _expand(self, expansions: Expansions, groups: Tensor, allowance: float) -> None:
        """`allowance` is in samples a group."""
        pilot, tolerance = self.best.of(groups), self._tolerance
        for components in _COMPONENTS:
            if not groups.numel():
                return
            for order in (2, 3):
                allowance -= expansions.samples_as_dear(self._inputs[groups], order, components)
                if allowance < 0:
                    return
            if not (seconds := expansions.expand(self._inputs[groups], 2, components)):
                return
            is_near = pilot.distances(seconds[0])[0] < _REACH_OF_ORDER_3 * tolerance + 2 * pilot.error
            groups, pilot, seconds = groups[is_near], pilot.of(is_near), [part.of(is_near) for part in seconds]
            if not groups.numel() or not (thirds := expansions.expand(self._inputs[groups], 3, components)):
                return
            third = with_errors(thirds, seconds, pilot)
            is_met = third.error <= tolerance
            method = "order 3" if components == 1 else f"order 3 on a mixture of {components} components"
            self._offer(groups[is_met], third.of(is_met), method)
            is_near = ~is_met & (third.error < _REACH_OF_A_MIXTURE * tolerance)
            groups, pilot = groups[is_near], pilot.of(is_near)
