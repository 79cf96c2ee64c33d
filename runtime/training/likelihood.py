"""Training a flow: where it starts, and the check at its end. Losses are in nats."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from cumulantnet._base.errors import AccuracyError, CumulantNetError
from cumulantnet.runtime.networks.invertible import Invertible, InvertibleAffine, QuadraticCoupling
from cumulantnet.runtime.networks.models import private_generator
from cumulantnet.runtime.propagation.evaluation import Evaluation
from cumulantnet.runtime.propagation.outcomes import loss_of
from cumulantnet.runtime.statistics.objectives import LIKELIHOOD, in_own_terms
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.batches import Batch
from cumulantnet.runtime.training.checks import drawn_loss, in_parts, mean_loss

_WIDEST_BENT_START = 64
_MOST_STARTS, _MOST_TRIED, _ROUNDS, _OPERATIONS_A_ROUND = 64, 6, 300, 2**24
_NATS_A_DIMENSION = 0.05  # that a check allows
_LEAST_EIGENVALUE = 1e-12  # of the correlation matrix
_MOST_ROUNDING = 0.01  # of the whitened fourth cumulant
_LEAST_RESIDUALS = (0.3, 0.03, 1e-5)  # variances left across a bend, which the third cumulant alone may underrate


def order_for_a_start(width: int) -> int:
    return 3 if width <= _WIDEST_BENT_START else 2


class Start:
    """The flows that the data's first three cumulants suggest."""

    @torch.no_grad()
    def __init__(self, stats: Statistics) -> None:
        order = order_for_a_start(stats.cumulants.width)
        data = stats.pooled(np.zeros(len(stats.weights), int), order).cumulants
        self._mean, cov = data.mean[0].cpu().double(), data.cov[0].cpu().double()
        std = cov.diagonal().sqrt()
        values, vectors = torch.linalg.eigh((cov / std / std[:, None]).nan_to_num(0))
        if values[0] < max(_LEAST_EIGENVALUE, 4 * torch.finfo(data.mean.dtype).eps):
            raise CumulantNetError(
                "the data has no density: a column is constant, or a linear function of the others. Leave it out"
            )
        if stats.cumulants.order > 3 and torch.finfo(stats.cumulants.mean.dtype).eps > _MOST_ROUNDING * values[0] ** 2:
            raise AccuracyError(
                f"the columns are so closely correlated that rounding to {stats.cumulants.mean.dtype} hides their "
                "fourth cumulant: decorrelate the rows before estimating, or train on them"
            )
        self.gaussian_loss = float(len(std) * (1 + math.log(2 * math.pi)) + values.log().sum()) / 2
        self.gaussian_loss += float(std.log().sum())
        self._whitening = (vectors / values.sqrt()).T / std
        self._skew = _turned(data[3][0].cpu().double(), self._whitening) if order == 3 else None

    @torch.no_grad()
    def take(self, flow: Invertible, loss: Callable[[], float]) -> float:
        """Leave the flow at the best of these and its own weights. Later layers start as rotations.

        Gives the loss that it had.
        """
        affine, coupling, *_ = flow.parts()
        assert isinstance(affine, InvertibleAffine) and isinstance(coupling, QuadraticCoupling)
        kept = coupling.kept

        def noted() -> tuple[float, dict[str, Tensor]]:
            value = loss()
            return math.inf if math.isnan(value) else value, {k: x.clone() for k, x in flow.state_dict().items()}

        best = before = noted()
        for parameter in flow.parameters():
            parameter.zero_()
        affine.centre[:], affine.frame[:] = self._mean, self._whitening
        best = min(best, noted(), key=lambda each: each[0])
        for directions, skew in () if self._skew is None else _bending_directions(self._skew):
            # Where h1 is Gaussian, this is the regression of h2 on its squares.
            bend, frame = skew[kept:, :kept, :kept] / 2, directions @ self._whitening
            explained, vectors = torch.linalg.eigh(2 * bend.flatten(1) @ bend.flatten(1).T)
            for least in _LEAST_RESIDUALS:
                stretch = (vectors / (1 - explained).clamp(min=least).sqrt()).T
                affine.frame[:kept], affine.frame[kept:] = frame[:kept], stretch @ frame[kept:]
                coupling.chi.copy_(-torch.tensordot(stretch, bend, 1))
                affine.bias[kept:] = -coupling.chi.diagonal(dim1=1, dim2=2).sum(1)
                best = min(best, noted(), key=lambda each: each[0])
        flow.load_state_dict(best[1])
        return before[0]

    def check(self, loss: float) -> None:
        if not loss <= self.gaussian_loss + _NATS_A_DIMENSION * len(self._mean):
            raise AccuracyError(
                f"training ended at a loss of {loss:.3g}, and a Gaussian has {self.gaussian_loss:.3g}. Try a lower "
                "learning rate, larger batches, or a new flow with scale=True"
            )


@torch.no_grad()
def likelihood_now(model: nn.Module, stats: Statistics, run: Evaluation | None) -> float:
    """By the diagrams of `run`, or else by draws."""
    if run is None:
        return drawn_loss(model, stats, LIKELIHOOD, [stats.cumulants.width], None)
    run = run.on(stats)
    return float(in_own_terms(LIKELIHOOD, model, loss_of(run).value))


def check_likelihood(
    model: nn.Module, stats: Statistics, run: Evaluation | None, predicted: float, samples: Batch | None
) -> None:
    if samples:
        witness, measured = "the samples", mean_loss(model, in_parts(samples), LIKELIHOOD)
    elif run is None or run.lowered.schedule.is_exact:
        return
    else:  # higher cumulants cannot be drawn from, so both sides leave them out
        stats, witness = stats.truncated(2), "draws"
        predicted, measured = likelihood_now(model, stats, run), likelihood_now(model, stats, None)
    if not measured <= predicted + _NATS_A_DIMENSION * stats.cumulants.width:
        raise AccuracyError(
            f"the statistics predict a loss of {predicted:.3g}, but {witness} give {measured:.3g}. Try depth 1 on "
            'order 4, or more components and method="draws"'
        )


def _turned(third: Tensor, matrix: Tensor) -> Tensor:
    return torch.einsum("ai,ijk->ajk", matrix, matrix @ third @ matrix.T)


def _bending_directions(skew: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Orthonormal rows, first those of h1 and then those of h2, and the third cumulant along them.

    The third cumulant of a flow of depth 1 is unchanged by the reflection of h1. From many starts, a shifted power
    iteration finds the reflections that change it least.
    """
    width, generator = len(skew), private_generator(0)
    signs = torch.ones_like(skew[0, 0])
    signs[: (width + 1) // 2] = -1
    starts = max(min(_MOST_STARTS, _OPERATIONS_A_ROUND // width**4), 1)
    pull = torch.randn(starts, width, width, generator=generator, dtype=skew.dtype, device="cpu")
    # The reflection commutes with the cumulant's square, so half of the starts do.
    squares, axes = torch.linalg.eigh(skew.flatten(1) @ skew.flatten(1).T)
    pull[::2] = (axes * pull[::2, :1]) @ axes.T
    for round_ in range(_ROUNDS):
        directions: Tensor = torch.linalg.eigh(pull + pull.mT).eigenvectors
        reflection = (directions * signs) @ directions.mT
        overlap = (reflection[:, None] @ skew @ reflection[:, None]).flatten(2) @ skew.flatten(1).T
        pull = overlap + squares[-1] * round_ / _ROUNDS / 2 * reflection
    scores, ranking = ((overlap * reflection).sum((1, 2)) / skew.square().sum()).sort(descending=True)
    for start in ranking[np.unique(-scores.numpy().round(4), return_index=True)[1][:_MOST_TRIED]]:
        yield directions[start].T, _turned(skew, directions[start].T)
