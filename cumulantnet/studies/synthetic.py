"""Small networks on XOR and the alternating hills, trained in each of the thesis's ways."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import nn

import cumulantnet as cn
from cumulantnet import densities, plots, tasks
from cumulantnet.runtime.training.training import History
from cumulantnet.studies.study import ACCURACY, KL, KL_BY_CLASSES, Context, grid
from cumulantnet.sweeps.results import Sweep

TASKS = {"xor": tasks.xor, "hills": tasks.hills}
EQ_97 = cn.Truncation(3, alpha_order=1)
DATA_SIZE = 10_000

# Ways to train on class cumulants: the highest input order, and what is carried between layers.
_CLASS_METHODS: dict[str, tuple[int, int | cn.Truncation]] = {
    "classes": (2, 2),
    "order 3": (3, 2),
    "order 4": (4, 2),
    "Eq. 97": (3, EQ_97),
    "all diagrams, order 3": (3, 3),
    "all diagrams, order 4": (4, 4),
}


@functools.cache
def training_data(task: str) -> tuple[NDArray[Any], NDArray[Any]]:
    return TASKS[task]().sample(DATA_SIZE, seed=0)


def data(task: str, seed: int = 0) -> tuple[NDArray[Any], NDArray[Any]]:
    """A test set for each seed. With the thesis's single one, its luck would shift every mean alike."""
    return TASKS[task]().sample(DATA_SIZE, seed=1 + seed)


def network(seed: int, depth: int, width: int, *, cubic: bool = False) -> nn.Sequential:
    activation = cn.Polynomial([0, 1, 0.5, 0.1]) if cubic else cn.Quadratic(0.5)
    return cn.mlp([2, *[width] * depth, 1], activation, seed)


def outputs(model: nn.Module, samples: NDArray[Any] | torch.Tensor) -> NDArray[np.float64]:
    with torch.no_grad():
        return np.asarray(model(torch.as_tensor(samples).to(next(model.parameters())))[:, 0].double())


def quadrature(components: cn.Statistics, degree: int) -> cn.Statistics:
    """Gauss-Hermite nodes as point groups: they average any polynomial of this degree exactly."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(degree // 2 + 1))
    inputs = components.cumulants
    grid = torch.tensor(list(itertools.product(range(len(nodes)), repeat=inputs.width)))
    points = inputs.mean.double()[:, None] + nodes[grid] @ torch.linalg.cholesky(inputs.cov.double()).mT
    return cn.Statistics(
        cn.Cumulants(points.flatten(0, 1)),
        torch.outer(components.weights.double(), weights[grid].prod(1)).flatten(),
        components.targets.repeat_interleave(len(grid), 0),
    )


def train(model: nn.Module, task: str, method: str, seed: int, snapshot_every: int | None = None) -> History:
    """2000 steps of Adam. A negative loss does not stop it, since the thesis studies what happens then."""
    samples, labels = training_data(task)
    if method == "samples":
        return cn.fit_samples(model, samples, labels[:, None], seed=seed, check=False, snapshot_every=snapshot_every)
    truncation: int | cn.Truncation = 2
    stats = TASKS[task]().components
    if method == "estimated classes":
        stats = cn.estimate(samples, labels)
    elif method == "exact":
        stats, truncation = quadrature(stats, cn.required_orders(model)[1]), 1
    elif method != "components":
        order, truncation = _CLASS_METHODS[method]
        stats = TASKS[task]().classes(order)
    return cn.fit(model, stats, truncation=truncation, scale=False, allow_invalid=True, snapshot_every=snapshot_every)


def example(task: str, method: str, depth: int, width: int = 10) -> tuple[nn.Sequential, History]:
    """The network behind a figure of a single run. It is always seed 0."""
    model = network(0, depth, width)
    return model, train(model, task, method, seed=0)


def output_density(model: nn.Module, stats: cn.Statistics) -> densities.Density:
    with torch.no_grad():
        return densities.mixture(cn.propagate(model, stats.cumulants, 2, allow_invalid=True), stats.weights)


def scores(model: nn.Module, task: str, seed: int = 0) -> dict[str, float]:
    """Test accuracy and, for XOR, how far the Gaussian description is from the outputs; all in percent."""
    samples, labels = data(task, seed)
    values = outputs(model, samples)
    result = {ACCURACY: 100 * float(np.mean((values >= 0.5) == labels))}
    if task == "xor":
        for name, stats in ((KL, tasks.xor().components), (KL_BY_CLASSES, tasks.xor().classes())):
            try:
                result[name] = 100 * densities.relative_kl(values, output_density(model, stats))
            except cn.CumulantNetError:  # overflow: the sweep counts the run as diverged
                result[name] = np.nan
    return result


def trained_run(seed: int, task: str, method: str, depth: int, width: int, cubic: bool = False) -> dict[str, Any]:
    """A run that goes wrong still has its accuracy counted."""
    model = network(seed, depth, width, cubic=cubic)
    try:
        losses = train(model, task, method, seed).loss
    except cn.DivergenceError:
        return {**scores(model, task, seed), "diverged": "the loss overflowed"}
    reason = "the loss went negative" if losses.min() < 0 else ""
    return {**scores(model, task, seed), "first loss": losses[0], "last loss": losses[-1], "diverged": reason}


def sweep(context: Context, task: str, methods: Sequence[str], sizes: Sequence[tuple[int, int]], **more: Any) -> Sweep:
    """`trained_run` for each method and each (depth, width), over the thesis's 100 seeds."""
    return context.sweep(trained_run, grid(sizes, **more, task=[task], method=methods), context.seeds(100))


def draw_outputs(ax: Axes, model: nn.Module, task: str, stats: cn.Statistics, title: str) -> None:
    """The test outputs of each class against the mixture that `stats` predicts."""
    samples, labels = data(task)
    density = output_density(model, stats)
    curves = {f"class {label}": density.given(stats.targets[:, 0] == label) for label in (0, 1)}
    plots.histogram(outputs(model, samples), {**curves, "both": density}, labels=class_names(labels), ax=ax)
    ax.axvline(0.5, color="grey", linestyle="--", linewidth=1)
    ax.set_title(title)


def draw_regions(ax: Axes, model: nn.Module | None, task: str, title: str) -> None:
    """The network's decisions, with the best boundaries in black."""
    samples, labels = data(task)
    plots.decision_regions(model, samples, class_names(labels), ax=ax)
    if task == "xor":
        ax.axhline(0, color="black", linewidth=1)
    outer = 1 + 0.05 * np.log(3)  # Section 7.1
    for boundary in [0] if task == "xor" else [-outer, 0, outer]:
        ax.axvline(boundary, color="black", linewidth=1)
    ax.set_title(title)


def draw_limit(ax: Axes, task: str) -> None:
    ax.axhline(100 * TASKS[task]().best_accuracy, color="grey", linestyle="--", linewidth=1)
    if task == "hills":
        ax.axhline(50, color="grey", linestyle=":", linewidth=1)


def class_names(labels: NDArray[Any]) -> list[str]:
    return [f"class {label}" for label in labels]
