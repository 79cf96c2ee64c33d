"""scikit-learn estimators that keep the statistics of their rows, and train a network on those alone."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.parts import cat_rows
from cumulantnet.runtime.networks.models import mlp, named_activation
from cumulantnet.runtime.statistics.estimation.estimation import estimate
from cumulantnet.runtime.statistics.estimation.merging import merge_named
from cumulantnet.runtime.statistics.objectives import CROSS_ENTROPY, SQUARED_ERROR
from cumulantnet.runtime.statistics.statistics import Statistics
from cumulantnet.runtime.training.batches import Batch
from cumulantnet.runtime.training.draws import flags_of
from cumulantnet.runtime.training.scaling import Spread, choose_scaling
from cumulantnet.runtime.training.shrinkage import best_shrinkage, held_out_losses
from cumulantnet.runtime.training.training import DIAGRAMS, fit

__all__ = ["CumulantClassifier", "CumulantRegressor"]

_MOST_CHOSEN_COMPONENTS = 16
_ROWS_A_DIMENSION = 10  # for each component that "auto" adds
_ROWS_AT_ONCE = 4096


class _CumulantEstimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (64, 64),
        activation: str | nn.Module = "relu",
        *,
        order: int = 2,
        rank: int | None = None,
        components: int | str = "auto",
        method: str = "auto",
        steps: int = 500,
        lr: float = 1e-2,
        weight_decay: float = 0.01,
        schedule: str = "one_cycle",
        batch_size: int | None = None,
        spread: float | None = None,
        shrinkage: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.order = order
        self.rank = rank
        self.components = components
        self.method = method
        self.steps = steps
        self.lr = lr
        self.weight_decay = weight_decay
        self.schedule = schedule
        self.batch_size = batch_size
        self.spread = spread
        self.shrinkage = shrinkage
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)

    def _learn(self, samples: NDArray[Any], labels: Any, targets: Any) -> None:
        """Add the rows to the statistics, and train anew on all of them. A refusal changes nothing."""
        seed = int(check_random_state(self.random_state).randint(2**31))

        def describe(rows: Any) -> Statistics:
            classes, values = (None if each is None else each[rows] for each in (labels, targets))
            return self._with_rows(samples[rows], classes, values, seed)

        stats, losses = describe(slice(None)), None
        if self._chooses_shrinkage(stats):
            # Held-out rows of all calls count, as long as they stand for all the classes.
            classes, index = np.unique(labels, return_inverse=True)
            if len(stats.class_names) == len(getattr(self, "statistics_", stats).class_names):
                losses = getattr(self, "held_out_losses_", None)
            if len(classes) == len(stats.class_names):
                new = held_out_losses(describe, samples, index, self.steps, seed)
                losses = new if losses is None else losses if new is None else losses + new
        truth = np.unique(stats.labels).searchsorted(labels) if targets is None else targets.reshape(len(samples), -1)
        self._train(stats, samples, truth, self.shrinkage if losses is None else best_shrinkage(losses), seed)
        self.held_out_losses_ = losses

    def _chooses_shrinkage(self, stats: Statistics) -> bool:
        has_curves = len(stats.class_names) > 1 and np.size(self.hidden_layer_sizes) > 0
        return has_curves and self.shrinkage is None and self.order == 2 and self.method != DIAGRAMS and self.steps > 0

    def _with_rows(self, samples: NDArray[Any], labels: Any, targets: Any, seed: int) -> Statistics:
        rank = None if self.rank is None else min(whole_number(self.rank, "rank"), samples.shape[1])
        most = _MOST_CHOSEN_COMPONENTS if self.components == "auto" else whole_number(self.components, "components")
        components = most
        if self.components == "auto":
            rows = len(samples) // (1 if labels is None else len(np.unique(labels)))
            components = min(most, max(1, rows // (_ROWS_A_DIMENSION * ((rank or samples.shape[1]) + 1))))
        stats = estimate(
            samples,
            labels,
            targets=targets,
            order=self.order,
            rank=rank,
            components=components,
            seed=seed,
            class_names=None if labels is None else np.unique(labels),  # a batch may have one row a class
            input_names=getattr(self, "feature_names_in_", None),
        )
        if not hasattr(self, "statistics_"):
            return stats
        parts = [("the earlier data", self.statistics_), ("the new data", stats)]
        return merge_named(parts, None, rank, most, distinct=False)

    def _train(self, stats: Statistics, samples: NDArray[Any], truth: Any, shrinkage: float | None, seed: int) -> None:
        activation = named_activation(self.activation) if isinstance(self.activation, str) else self.activation
        # One class needs two logits too; the second is never read.
        outputs = stats.outputs if stats.joint else max(len(stats.class_names), 2)
        widths = [stats.cumulants.width, *np.atleast_1d(self.hidden_layer_sizes).tolist(), outputs]
        model = mlp(widths, activation, seed, bias_std=0, dtype=torch.float32)
        scaling = choose_scaling(Spread.of(stats), None, flags_of(stats, samples))
        # Only rows can check a training on higher orders.
        check = scaling.batch(Batch(*map(torch.tensor, (samples, truth)))) if stats.cumulants.order > 2 else True
        history = fit(
            model,
            scaling.statistics(stats),
            self.steps,
            self.lr,
            objective=SQUARED_ERROR if stats.joint else CROSS_ENTROPY,
            method=self.method,
            weight_decay=self.weight_decay,
            schedule=self.schedule,
            batch_size=self.batch_size,
            spread=self.spread,
            shrinkage=shrinkage,
            seed=seed,
            scale=False,
            check=check,
        )
        scaling.move_into(model.double()[0], model[-1])
        self.statistics_: Statistics = stats
        self.model_, self.loss_curve_ = model.eval(), history.loss
        self.method_, self.shrinkage_ = history.method, history.shrinkage

    @torch.no_grad()
    def _outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        samples = validate_data(self, X, reset=False)
        parts = (samples[start : start + _ROWS_AT_ONCE] for start in range(0, len(samples), _ROWS_AT_ONCE))
        return cat_rows((self.model_(torch.from_numpy(np.array(part, np.float64))) for part in parts), len(samples))


class CumulantClassifier(ClassifierMixin, _CumulantEstimator):  # type: ignore[misc]
    """A network that minimises the cross-entropy on each class's statistics.

    `order`, `rank` and `components` are those of `cumulantnet.estimate`, and the rest those of `cumulantnet.fit`.
    The default `shrinkage` is chosen on held-out rows. After fitting it has `classes_`, `statistics_`, `model_`,
    `loss_curve_`, `method_` and `shrinkage_`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        self._forget()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Take in more rows, of known or new classes. `classes` may name some that have no rows yet."""
        samples, labels = validate_data(self, X, y, reset=not hasattr(self, "model_"))
        check_classification_targets(labels)
        named = [each for each in (getattr(self, "classes_", None), classes) if each is not None]
        known = unique_labels(labels, *named)
        self._learn(samples, labels, None)
        self.classes_: NDArray[Any] = known
        return self

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        logits, seen = self._outputs(X), np.unique(self.statistics_.labels)
        logarithms = np.full((len(logits), len(self.classes_)), -np.inf)
        logarithms[:, self.classes_.searchsorted(seen)] = logits[:, : len(seen)].log_softmax(1).numpy()
        return logarithms

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        return np.asarray(np.exp(self.predict_log_proba(X)))

    def predict(self, X: Any) -> NDArray[Any]:
        best = self.predict_log_proba(X).argmax(1)
        return np.asarray(self.classes_[best])


class CumulantRegressor(RegressorMixin, _CumulantEstimator):  # type: ignore[misc]
    """A network that minimises the squared error on the joint statistics of inputs and targets.

    `order`, `rank` and `components` are those of `cumulantnet.estimate`, and the rest those of `cumulantnet.fit`.
    After fitting it has `statistics_`, `model_`, `loss_curve_` and `method_`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        self._forget()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Take in more rows."""
        is_first = not hasattr(self, "model_")
        samples, targets = validate_data(self, X, y, reset=is_first, multi_output=True, y_numeric=True)
        self._learn(samples, None, targets)
        if is_first:
            self._target_shape = targets.shape[1:]
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        return self._outputs(X).numpy().reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
