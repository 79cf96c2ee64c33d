"""`predict`: the output's distribution to a stated error, by whichever method gets there first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Distribution

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.progress import progress
from cumulantnet.runtime.base.checks import finite_tensor, whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.frontend.network import sample_shape
from cumulantnet.runtime.prediction.distribution import SampledOutputs
from cumulantnet.runtime.prediction.expansions import Expansions, readable_network
from cumulantnet.runtime.prediction.sampler import Answer, Goal, Keep
from cumulantnet.runtime.prediction.search import Search
from cumulantnet.runtime.prediction.sources import Transported, as_module, transported, with_gaussians
from cumulantnet.runtime.propagation.arguments import Arguments, Joint, are_arguments, flattened
from cumulantnet.runtime.propagation.evaluation import shape_of_samples
from cumulantnet.runtime.sampling.forward import Forward
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.points import ENTRIES_AT_ONCE, REPLICATES, checked_tolerance
from cumulantnet.runtime.sampling.precision import sampled_model, weight_type
from cumulantnet.runtime.sampling.rare_events import total_variance
from cumulantnet.runtime.statistics.cumulants import Cumulants, OutputPart
from cumulantnet.runtime.statistics.objectives import SQUARED_ERROR, checked_objective, cut_of, objective_of
from cumulantnet.runtime.statistics.statistics import Statistics

_MOST_LEVELS = 10_000  # of quantiles
_FEWEST_SAMPLES, _MOST_SAMPLES = 256, 10**8
_FEWEST_FOR_QUANTILES = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """`error` and `cov_error` estimate the errors of `mean` and `cov` for each group, as `compare` defines them.

    `method` says in words what each group used. Chances and quantiles are sampled when they are first read.
    """

    mean: Tensor
    cov: Tensor
    error: Tensor
    cov_error: Tensor
    method: Any  # a str, in lists as deep as the input has batch axes
    _distribution: SampledOutputs
    _no_classes: str | None  # why a single output gives no chances
    _parts: Sequence[OutputPart]

    def part(self, key: int | str) -> Cumulants:
        """The mean and covariance of one of the model's outputs, by its place or its name."""
        return Cumulants.from_packed([self.mean, self.cov]).replace(parts=self._parts).part(key)

    @property
    def samples(self) -> Tensor:
        """(..., draws, outputs): those that chances and quantiles rest on."""
        return self._distribution.all().to(self.mean).reshape(*self.error.shape, -1, self.mean.shape[-1])

    def probability(self, event: Callable[[Tensor], Any]) -> tuple[Tensor, Tensor]:
        """For each input, the chance of `event`, which maps (draws, outputs) to truths, and its standard error.

        A rare event gets more draws. One that `max_samples` do not meet ten times raises `AccuracyError`.
        """
        value, error = self._distribution.probability(event).to(self.mean).view(2, *self.error.shape)
        return value, error

    @property
    def probabilities(self) -> Tensor:
        """(..., classes): the chance that each output is the largest. A single output tells two classes apart."""
        if self._no_classes:
            raise CumulantNetError(self._no_classes)
        return self._distribution.wins.to(self.mean).reshape(*self.error.shape, -1)

    @property
    def probability_error(self) -> Tensor:
        """The standard error of each chance."""
        return self._distribution.error_of(self.probabilities)

    def quantile(self, levels: Tensor | ArrayLike) -> Tensor:
        """(*levels.shape, ..., outputs): the value that each output stays below with each of these chances."""
        return self._quantiles(levels, in_reach=True)[0]

    def quantile_error(self, levels: Tensor | ArrayLike) -> Tensor:
        """The standard error of each quantile, in the output's units. It is infinite where `quantile` refuses."""
        return self._quantiles(levels, in_reach=False)[1]

    def _quantiles(self, levels: Tensor | ArrayLike, in_reach: bool) -> list[Tensor]:
        wanted = finite_tensor(levels, "the levels of quantiles")
        require_at_most(wanted.numel(), _MOST_LEVELS, "the number of levels")
        if not wanted.numel() or ((wanted < 0) | (wanted > 1)).any():
            raise CumulantNetError(f"the levels of quantiles must lie between 0 and 1, not {wanted.tolist()!r:.80}")
        if in_reach:
            self._distribution.require_reach(wanted.flatten().tolist())
        found = self._distribution.quantiles(wanted.flatten().tolist())
        return [part.to(self.mean).reshape(*wanted.shape, *self.mean.shape) for part in found]

    def __repr__(self) -> str:
        method = f", method={np.ravel(self.method)[0].item()!r}" if self.error.numel() == 1 else ""
        return f"Prediction(shape={tuple(self.mean.shape)}, largest error={float(self.error.max()):.2g}{method})"


@without_autocast
@torch.no_grad()
def predict(
    model: nn.Module | Callable[..., Any],
    x: Arguments | Distribution,
    tolerance: float = 0.02,
    seed: int = 0,
    *,
    variance_tolerance: float = 0.25,
    max_samples: int = 1_000_000,
    objective: str | None = None,
    input_shape: Any = None,
) -> Prediction:
    """The distribution of `model(x)`, with its mean within `tolerance` output standard deviations.

    x is Gaussian Cumulants or a distribution of torch, or a tuple or dict of such and of arguments without noise.

    Each group gets the cheapest method that meets the tolerance in `max_samples` passes through the model, or the call
    raises `AccuracyError`. Where rare events carry the variance, they are followed until its relative error is within
    `variance_tolerance`. `objective` says how to read a single output, if the model does not. It gives no gradients.
    """
    if not (isinstance(x, Cumulants | Distribution) or are_arguments(x)):
        hint = "stats.cumulants" if isinstance(x, Statistics) else "cn.noisy(inputs, std)"
        raise CumulantNetError(f"expected Cumulants, not {type(x).__name__}: pass {hint}")
    goal = Goal(
        checked_tolerance(tolerance, "tolerance"),
        checked_tolerance(variance_tolerance, "variance_tolerance"),
        whole_number(max_samples, "max_samples", _FEWEST_SAMPLES, most=_MOST_SAMPLES),
    )
    module, seed = as_module(model), whole_number(seed, "seed", 0)
    objective = objective_of(module) if objective is None else checked_objective(objective)
    x, transports = with_gaussians(x)

    def predicted(flat: nn.Module, given: Cumulants, shape: Any, batch: torch.Size | None = None) -> Prediction:
        batch = given.batch_shape if batch is None else batch
        return _predicted(flat, given, shape, batch, goal, seed, objective, _no_classes(module, objective))

    if not transports:
        return flattened(module, x, input_shape, predicted)
    drawn, whole = transported(module, x, transports, input_shape)
    return predicted(drawn, drawn.gaussian(whole), None, whole.batch_shape)


def _predicted(
    model: nn.Module,
    x: Cumulants,
    input_shape: Sequence[int] | None,
    batch: torch.Size,
    goal: Goal,
    seed: int,
    objective: str | None,
    no_classes: str | None,
) -> Prediction:
    seeds, shape = np.random.default_rng(seed), sample_shape(model, x.width, shape_of_samples(model, x, input_shape))
    x = x.aligned(getattr(model, "input_names", None))
    forward, inputs = sampled_model(model, shape, x, _next(seeds), goal.tolerance)
    count = max(math.ceil(goal.tolerance**-2), _FEWEST_FOR_QUANTILES)
    distribution = SampledOutputs(forward, inputs, count, goal.max_samples, cut_of(objective), _next(seeds))
    answer, methods = _search(forward, inputs, goal, seeds, distribution.keep)
    answer, like = _rounded(answer, forward, inputs, weight_type(model, x), goal.tolerance)
    mean, cov, error, cov_error = (part.to(like).reshape((*batch, *part.shape[1:])) for part in answer)
    method = np.array(methods).reshape(batch).tolist()
    parts = model.parts if isinstance(model, Joint | Transported) else ()
    return Prediction(
        mean, cov, error, cov_error, method, distribution, no_classes if forward.outputs == 1 else None, parts
    )


def _next(seeds: np.random.Generator) -> int:
    return int(seeds.integers(2**62))


def _no_classes(model: nn.Module, objective: str | None) -> str | None:
    if getattr(model, "target_names", None):
        return "the model predicts a number, so it has no classes to give the chances of"
    if objective is None and not getattr(model, "class_names", None):
        return (
            "the model does not say where its single output is cut between two classes: pass "
            f'objective="cross_entropy" for a logit, cut at 0, or objective="{SQUARED_ERROR}" for a cut at 0.5'
        )
    return None


def _search(
    forward: Forward, inputs: Inputs, goal: Goal, seeds: np.random.Generator, keep: Keep
) -> tuple[Answer, list[str]]:
    groups, outputs = len(inputs), forward.outputs
    step = max(1, min(ENTRIES_AT_ONCE // (4 * REPLICATES * inputs.dimensions), ENTRIES_AT_ONCE // outputs**2, 512))
    what = f"the covariance of {outputs} outputs for {groups} inputs"
    require_memory(8 * (2 * groups + 8 * min(step, groups)) * outputs**2, what, "Pass fewer inputs at a time.")
    samples = groups * min(goal.tolerance**-2, goal.max_samples)
    network = None if isinstance(forward.model, Transported) else readable_network(forward, inputs, samples)
    expansions = Expansions(network, forward.like, inputs) if network else None
    answers, methods = [], []
    with progress("Predicting", groups if groups > step else None) as task:
        for start in range(0, groups, step):
            search = Search(forward, inputs[start : start + step], goal)
            search.run(expansions, _next(seeds), start, keep)
            worst = int(search.best.error.argmax())
            if (error := float(search.best.error[worst])) > goal.tolerance:
                raise AccuracyError(
                    f"the tolerance {goal.tolerance:g} is missed for input {start + worst} (counted from 0): the error "
                    f"is {error:.2g} by {search.methods[worst]}. Allow a larger tolerance, or more than "
                    f"max_samples={goal.max_samples:,}"
                )
            answers.append(search.best)
            methods += search.methods
            task.advance(len(search.methods))
    return Answer(*map(torch.cat, zip(*answers, strict=True))), methods


def _rounded(answer: Answer, forward: Forward, inputs: Inputs, like: Tensor, tolerance: float) -> tuple[Answer, Tensor]:
    """With the errors of rounding, and the model's type if that can hold the answer.

    A mean that is right to the last digit of float64 passes: the output of a saturated softmax has no more to give.
    """
    size = (answer.mean.norm(dim=1) / total_variance(answer.cov).sqrt()).nan_to_num(0, 0)  # in standard deviations
    dtype = forward.output_dtype
    rounding = torch.finfo(dtype).eps * size
    std, step = inputs.std, torch.finfo(inputs.mean.dtype).eps * inputs.centres
    at_input = (step * (std > 0)).norm(dim=1) > tolerance * std.norm(dim=1)
    if at_input.any() or (dtype != torch.float64 and (rounding > tolerance).any()):
        remedy = "take the offset out of the inputs" if dtype == torch.float64 else "let the model run in float64"
        raise AccuracyError(f"the noise is too small beside the input or the output for {dtype}: {remedy}")
    if like.dtype != forward.like.dtype and (torch.finfo(like.dtype).eps * size > tolerance / 4).any():
        like = forward.like
    rounding = torch.maximum(rounding, torch.finfo(like.dtype).eps * size * (like.dtype != forward.like.dtype))
    error, cov_error = torch.maximum(answer.error, rounding), torch.maximum(answer.cov_error, rounding.square())
    return answer._replace(error=error, cov_error=cov_error), like
