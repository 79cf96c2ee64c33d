"""`predict`: the output's distribution to a stated error, by whichever method gets there first."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from cumulantnet._base.errors import CumulantNetError, CumulantNetWarning
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.progress import progress
from cumulantnet.runtime.base.checks import finite_tensor, whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.base.modes import without_autocast
from cumulantnet.runtime.frontend.network import sample_shape
from cumulantnet.runtime.networks.activations import finite_number
from cumulantnet.runtime.prediction.answers import Answer, rounding_error
from cumulantnet.runtime.prediction.choosing import Search
from cumulantnet.runtime.prediction.distribution import SampledOutputs
from cumulantnet.runtime.prediction.expansions import Expansions, readable_network
from cumulantnet.runtime.propagation.evaluation import shape_of_samples
from cumulantnet.runtime.sampling.forward import Forward, require_finite_parameters, tensors_of
from cumulantnet.runtime.sampling.inputs import Inputs
from cumulantnet.runtime.sampling.points import ENTRIES_AT_ONCE, REPLICATES
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics

_MOST_LEVELS = 10_000  # of quantiles
_FEWEST_SAMPLES, _MOST_SAMPLES = 256, 10**8
_FEWEST_FOR_QUANTILES = 1024
_SMALLEST_TOLERANCE = 1e-12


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

    @property
    def probabilities(self) -> Tensor:
        """(..., outputs): the chance that each output is the largest."""
        return self._distribution.wins.to(self.mean).reshape(self.mean.shape)

    @property
    def probability_error(self) -> Tensor:
        """The standard error of each chance."""
        return self._distribution.error_of(self.probabilities)

    def quantile(self, levels: Tensor | ArrayLike) -> Tensor:
        """(*levels.shape, ..., outputs): the value that each output stays below with each of these chances."""
        return self._quantiles(levels)[0]

    def quantile_error(self, levels: Tensor | ArrayLike) -> Tensor:
        """The standard error of each quantile, in the output's units. It is infinite past the samples' reach."""
        return self._quantiles(levels)[1]

    def _quantiles(self, levels: Tensor | ArrayLike) -> list[Tensor]:
        wanted = finite_tensor(levels, "the levels of quantiles")
        require_at_most(wanted.numel(), _MOST_LEVELS, "the number of levels")
        if not wanted.numel() or ((wanted < 0) | (wanted > 1)).any():
            raise CumulantNetError(f"the levels of quantiles must lie between 0 and 1, not {wanted.tolist()!r:.80}")
        found = self._distribution.quantiles(wanted.flatten().tolist())
        return [part.to(self.mean).reshape(*wanted.shape, *self.mean.shape) for part in found]

    def __repr__(self) -> str:
        method = f", method={np.ravel(self.method)[0].item()!r}" if self.error.numel() == 1 else ""
        return f"Prediction(shape={tuple(self.mean.shape)}, largest error={float(self.error.max()):.2g}{method})"


@without_autocast
@torch.no_grad()
def predict(
    model: nn.Module,
    x: Cumulants,
    tolerance: float = 0.02,
    seed: int = 0,
    *,
    max_samples: int = 1_000_000,
    input_shape: Sequence[int] | None = None,
) -> Prediction:
    """The distribution of `model(x)` for Gaussian x, with its mean within `tolerance` output standard deviations.

    Each group gets the cheapest method that meets the tolerance. It may cost `max_samples` passes through the model;
    a group that needs more gets the best answer so far, and a warning. Nothing is differentiable.
    """
    if not isinstance(x, Cumulants):
        hint = "stats.cumulants" if isinstance(x, Statistics) else "cn.noisy(inputs, std)"
        raise CumulantNetError(f"expected Cumulants, not {type(x).__name__}: pass {hint}")
    if not _SMALLEST_TOLERANCE <= (tolerance := finite_number(tolerance, "tolerance")) <= 1:
        raise CumulantNetError(f"tolerance must lie between {_SMALLEST_TOLERANCE:g} and 1, not {tolerance:g}")
    max_samples = whole_number(max_samples, "max_samples", _FEWEST_SAMPLES, most=_MOST_SAMPLES)
    seeds = np.random.default_rng(whole_number(seed, "seed", 0))
    shape = sample_shape(model, x.width, shape_of_samples(model, x, input_shape))
    like = _like(model, x)
    inputs = Inputs.of(x, like)
    forward = Forward(model, shape, like, inputs, _next(seeds))
    distribution = SampledOutputs(
        forward, inputs, min(max(math.ceil(tolerance**-2), _FEWEST_FOR_QUANTILES), max_samples), _next(seeds)
    )
    answer, methods = _search(forward, inputs, tolerance, max_samples, seeds)
    rounding = rounding_error(answer, like.dtype)
    answer = answer._replace(error=torch.maximum(answer.error, rounding))
    _warn_of_misses(answer.error, rounding, tolerance, max_samples, like.dtype)
    mean, cov, error, cov_error = (part.to(like).reshape((*x.batch_shape, *part.shape[1:])) for part in answer)
    return Prediction(mean, cov, error, cov_error, np.array(methods).reshape(x.batch_shape).tolist(), distribution)


def _next(seeds: np.random.Generator) -> int:
    return int(seeds.integers(2**62))


def _like(model: nn.Module, x: Cumulants) -> Tensor:
    tensors = tensors_of(model).values()
    if any(map(nn.parameter.is_lazy, tensors)):
        require_finite_parameters(model)
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), x.mean)
    if like.is_meta:
        raise CumulantNetError("the model is on the meta device, and has no weights to run")
    return like.new_empty(0)


def _search(
    forward: Forward, inputs: Inputs, tolerance: float, max_samples: int, seeds: np.random.Generator
) -> tuple[Answer, list[str]]:
    groups, outputs = len(inputs), forward.outputs
    step = max(1, min(ENTRIES_AT_ONCE // (4 * REPLICATES * inputs.dimensions), ENTRIES_AT_ONCE // outputs**2, 512))
    what = f"the covariance of {outputs} outputs for {groups} inputs"
    require_memory(8 * (2 * groups + 5 * min(step, groups)) * outputs**2, what, "Pass fewer inputs at a time.")
    network = readable_network(forward, inputs, groups * min(tolerance**-2, max_samples))
    expansions = Expansions(network, forward.like, inputs) if network else None
    answers, methods = [], []
    with progress("Predicting", groups if groups > step else None) as task:
        for start in range(0, groups, step):
            search = Search(forward, inputs[start : start + step], tolerance, max_samples)
            search.run(expansions, _next(seeds))
            answers.append(search.best)
            methods += search.methods
            task.advance(len(search.methods))
    return Answer(*map(torch.cat, zip(*answers, strict=True))), methods


def _warn_of_misses(error: Tensor, rounding: Tensor, tolerance: float, max_samples: int, dtype: torch.dtype) -> None:
    if missed := int((error > tolerance).sum()):
        cause = f"max_samples={max_samples:,} allows no better"
        if (rounding > tolerance).any():
            cause = f"the noise is too small beside the output for {dtype}"
        message = f"the tolerance {tolerance:g} is missed for {missed} of {len(error)} inputs, with errors up to"
        warnings.warn(f"{message} {float(error.max()):.2g}: {cause}", CumulantNetWarning, stacklevel=5)
