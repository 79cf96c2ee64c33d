"""The squared error and the cross-entropy of a network's outputs: on samples, and where the outputs are Gaussian."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.networks.invertible import InFloat64, Invertible, require_flow
from cumulantnet.runtime.statistics.cumulants import Cumulants
from cumulantnet.runtime.statistics.statistics import Statistics

SQUARED_ERROR, CROSS_ENTROPY = "squared_error", "cross_entropy"
OBJECTIVES = (SQUARED_ERROR, CROSS_ENTROPY)  # those that have targets
LIKELIHOOD = "likelihood"

_MOST_POINTS, _LEAST_POINTS = 2**12, 2**5
_LOGITS_AT_ONCE, _LOGITS_A_STEP = 2**24, 2**18
_REACH, _NODES = 8.0, 513  # of the trapezoid rule, in standard deviations


def checked_objective(objective: Any, *others: str) -> str:
    if not isinstance(objective, str) or objective not in (*OBJECTIVES, *others):
        choices = " or ".join(f'"{name}"' for name in (*OBJECTIVES, *others))
        raise CumulantNetError(f"objective must be {choices}, not {objective!r}")
    return objective


def against_zero(model: nn.Module, given: Any) -> Statistics:
    """A flow's likelihood is its squared error against zero, whatever the classes. Groups of Cumulants count alike."""
    if isinstance(given, Cumulants):
        groups = given.batch_shape.numel()
        packed = (given.packed(n).reshape(groups, -1) for n in range(1, given.order + 1))
        tensors = [each.view(groups, given.width, -1) if n == 2 else each for n, each in enumerate(packed, 1)]
        cumulants = Cumulants.from_packed(tensors).replace(is_gaussian=given.is_gaussian, names=given.names)
        weights = given.mean.new_ones(groups)
    elif isinstance(given, Statistics):
        cumulants, weights = given.cumulants, given.given_weights
    else:
        raise CumulantNetError(f"expected Statistics or Cumulants, not {type(given).__name__}")
    require_flow(model, cumulants.width)
    return Statistics(cumulants, weights, torch.zeros_like(cumulants.mean))


def in_own_terms(objective: str, model: nn.Module, value: Tensor) -> Tensor:
    """From what the diagrams give to the objective."""
    return cast(Invertible, model).in_nats(value).to(next(model.parameters())) if objective == LIKELIHOOD else value


def as_read(objective: str, model: nn.Module) -> nn.Module:
    """The model whose diagrams give the objective."""
    return InFloat64(model) if objective == LIKELIHOOD else model


def objective_of(model: nn.Module) -> str | None:
    """What `fit` trained the model for, or its file says."""
    known = vars(model).get("objective")
    return known if isinstance(known, str) and known in OBJECTIVES else None


def names_of(model: nn.Module) -> tuple[Any, Any, Any]:
    """The model's input_names, class_names and target_names, each None unless it is a list of texts."""
    found = [getattr(model, name, None) for name in ("input_names", "class_names", "target_names")]
    inputs, classes, targets = (
        tuple(each) if isinstance(each, list | tuple) and each and all(isinstance(x, str) for x in each) else None
        for each in found
    )
    return inputs, classes, targets


def remember(model: nn.Module, objective: str, **names: Sequence[str] | None) -> None:
    """Note a model's task on it. An attribute that it already has stays, unless it is an earlier objective."""
    if objective_of(model) or getattr(model, "objective", None) is None:
        vars(model)["objective"] = objective
    vars(model).update({key: own for key, own in names.items() if own and getattr(model, key, None) is None})


@contextlib.contextmanager
def evaluating(model: nn.Module, kind: type[nn.Module] = nn.Module) -> Iterator[None]:
    """Within the block, the model's layers of this kind are in evaluation mode."""
    training = [layer for layer in model.modules() if layer.training and isinstance(layer, kind)]
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        for layer in training:
            layer.training = True


def cut_of(objective: str | None) -> float:
    """Above this value, a single output names the second of two classes."""
    return 0.0 if objective == CROSS_ENTROPY else 0.5


def require_objective_of(stats: Statistics, objective: Any) -> None:
    if checked_objective(objective, LIKELIHOOD) == CROSS_ENTROPY:
        if stats.joint:
            raise CumulantNetError("cross-entropy is for classes, and these are the statistics of a regression")
        if (targets := stats.own_targets) is not None:
            require_probabilities(targets)


def require_probabilities(targets: Tensor) -> None:
    """One column is the chance of the second of two classes."""
    total = targets.detach().sum(1)
    if ((targets < 0).any(1) | (total > 1 if targets.shape[1] == 1 else (total - 1).abs() > 1e-3)).any():
        raise CumulantNetError(
            "cross-entropy needs targets that are probabilities: one column between 0 and 1, or rows that sum to 1"
        )


def require_outputs(outputs: int, targets: int, objective: str) -> None:
    """Cross-entropy tells two classes apart by one logit or by two."""
    if outputs != targets and not (objective == CROSS_ENTROPY and {outputs, targets} == {1, 2}):
        raise CumulantNetError(f"the model has {outputs} outputs, but the targets have {targets}")


def sample_losses(outputs: Tensor, targets: Tensor, objective: str) -> Tensor:
    """(count, outputs) and their targets -> (count,)."""
    require_outputs(outputs.shape[1], targets.shape[1], objective)
    if objective != CROSS_ENTROPY:
        return (outputs - targets).square().sum(1)
    return functional.cross_entropy(as_logits(outputs), _as_probabilities(targets).to(outputs), reduction="none")


def as_logits(outputs: Tensor) -> Tensor:
    """One for each class. A single output is the second class's, against a zero for the first."""
    return functional.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs


def apparent_objective(outputs: Tensor, targets: Tensor) -> str:
    """Cross-entropy if the outputs, read as logits, are nearer their targets than as they are, and beat a guess."""
    truth, chances = _as_probabilities(targets), as_logits(outputs).softmax(1)
    compared = slice(-targets.shape[1], None)
    as_given, as_chances, guessed = (
        float((each - targets).square().sum(1).mean()) for each in (outputs, chances[:, compared], targets.mean(0))
    )
    # A single logit is cut elsewhere than a single output, so that reading must beat the guess clearly.
    guessed *= 0.75 if outputs.shape[1] == 1 else 1
    # An overconfident classifier can be further from its targets than a guess is, and still be right more often.
    is_often_right = (chances.argmax(1) == truth.argmax(1)).double().mean() > (1 + 3 * truth.mean(0).max()) / 4
    return CROSS_ENTROPY if as_chances < as_given and (as_chances < guessed or is_often_right) else SQUARED_ERROR


def gaussian_cross_entropy(
    mean: Tensor, cov: Tensor | None, targets: Tensor, fresh: torch.Generator | None = None
) -> Tensor:
    """(groups,): the expected cross-entropy of Gaussian logits, or NaN where `cov` is indefinite. Differentiable.

    Two classes need one dimension, and get the trapezoid rule. More get fixed Sobol points. Training on very many
    gets fewer points, from `fresh`, so that it cannot learn where they lie.
    """
    if cov is None:
        return sample_losses(mean, targets, CROSS_ENTROPY)
    require_outputs(mean.shape[1], targets.shape[1], CROSS_ENTROPY)
    if mean.shape[1] > 1:  # only the differences from the first logit matter
        mean, cov = mean[:, 1:] - mean[:, :1], cov[:, 1:, 1:] - cov[:, :1, 1:] - cov[:, 1:, :1] + cov[:, :1, :1]
    limits, variances = torch.finfo(cov.dtype), cov.detach().diagonal(dim1=1, dim2=2)
    jitter = 64 * limits.eps * variances.abs().sum(1, keepdim=True) + limits.tiny**0.5
    factor, failed = torch.linalg.cholesky_ex(cov + torch.diag_embed(jitter.expand_as(variances)))
    points, weights = (each.to(mean) for each in _rule(len(mean), mean.shape[1], fresh))
    logits = functional.pad(mean[:, None] + points @ factor.mT, (1, 0))
    value = logits.logsumexp(2) @ weights - (_as_probabilities(targets).to(mean)[:, 1:] * mean).sum(1)
    return torch.where(failed == 0, value, torch.nan)


def point_count(groups: int, width: int, is_training: bool) -> int:
    """For each group, in `width` differences of logits."""
    if width <= 1:
        return _NODES
    room = (_LOGITS_A_STEP if is_training else _LOGITS_AT_ONCE) // (groups * width)
    return min(_MOST_POINTS, 1 << max(room, _LEAST_POINTS).bit_length() - 1)


def _as_probabilities(targets: Tensor) -> Tensor:
    return torch.cat([1 - targets, targets], 1) if targets.shape[1] == 1 else targets


@torch.inference_mode(False)
def _rule(groups: int, width: int, fresh: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """Points (count, width) and weights (count,) for a standard Gaussian."""
    if width == 1:
        nodes = torch.linspace(-_REACH, _REACH, _NODES, dtype=torch.float64, device="cpu")
        return nodes[:, None], (-nodes.square() / 2).softmax(0)
    count = point_count(groups, width, fresh is not None)
    if fresh is None or count == _MOST_POINTS:
        half = _sobol(count // 2, width)
    else:
        half = torch.randn(count // 2, width, generator=fresh, device="cpu")
    return torch.cat([half, -half]), half.new_full((count,), 1 / count)


@functools.lru_cache(maxsize=8)
def _sobol(count: int, width: int) -> Tensor:
    uniform = torch.quasirandom.SobolEngine(width, scramble=True, seed=0).draw(count, dtype=torch.float64)
    normal: Tensor = torch.special.ndtri(uniform.clamp(1e-12, 1 - 1e-12))
    return normal / normal.square().mean(0).sqrt()
