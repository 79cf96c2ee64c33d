"""Cross-entropy, regression, draws and optimisers, against quadrature, the rows themselves, and torch's own loops."""

import copy
import itertools

import numpy as np
import pytest
import torch
from finite_oracle import assert_close
from torch import nn

import cumulantnet as cn
from cumulantnet.runtime.training.draws import Draws

RANDOM = np.random.default_rng(0)
SAMPLES = RANDOM.gamma(2, 0.5, size=(300, 3)) - 1
TARGETS = np.stack([SAMPLES[:, 0] * SAMPLES[:, 1], np.sin(SAMPLES[:, 2])], 1) + 0.1 * RANDOM.normal(size=(300, 2))
CROSS = {"objective": "cross_entropy"}


def network(widths, activation=None):
    return cn.mlp(widths, activation or cn.Quadratic(0.5), seed=0, dtype=torch.float64)


def with_gradient(value, model):
    return [value, *torch.autograd.grad(value, list(model.parameters()))]


def by_quadrature(stats, function, nodes=60):
    """The mean of function(rows, group) over Gaussian groups, by Gauss-Hermite's rule."""
    points, weights = (
        torch.tensor(np.array(list(itertools.product(each, repeat=stats.whole.width))))
        for each in np.polynomial.hermite_e.hermegauss(nodes)
    )
    weights = weights.prod(1) / weights.prod(1).sum()
    rows = [mean + points @ torch.linalg.cholesky(cov).T for mean, cov in zip(*stats.whole, strict=True)]
    return sum(stats.weights[group] * weights @ function(own, group) for group, own in enumerate(rows))


@pytest.mark.parametrize(("classes", "outputs", "tolerance"), [(2, 1, 1e-9), (2, 2, 1e-9), (5, 5, 1e-3)])
def test_the_cross_entropy_of_a_linear_head(classes, outputs, tolerance):
    stats, model = cn.estimate(SAMPLES[:, :2], np.argsort(SAMPLES[:, 0]) % classes), network([2, outputs])

    def losses(rows, group):
        logits = nn.functional.pad(model(rows), (classes - outputs, 0))
        return -logits.log_softmax(1)[:, group]

    expected = with_gradient(by_quadrature(stats, losses), model)
    assert_close(with_gradient(cn.loss(model, stats, backend="torch", **CROSS), model), expected, tolerance)


@pytest.mark.parametrize("options", [{}, {"components": 3}, {"rank": 3}])
@pytest.mark.parametrize("widths", [[3, 2], [3, 5, 2]])
def test_regression_from_order_4_gives_the_loss_on_the_rows(widths, options):
    stats, model = cn.estimate(SAMPLES, targets=TARGETS, order=4, **options), network(widths)
    expected = (model(torch.tensor(SAMPLES)) - torch.tensor(TARGETS)).square().sum(1).mean()
    found = cn.loss(model, stats, backend="torch")
    assert_close(with_gradient(found, model), with_gradient(expected, model), 1e-11)


def test_regression_through_a_convolution():
    model = nn.Sequential(nn.Conv1d(1, 2, 2), cn.Quadratic(0.3), nn.AvgPool1d(2), nn.Flatten()).double()
    expected = (model(torch.tensor(SAMPLES)[:, None]) - torch.tensor(TARGETS)).square().sum(1).mean()
    stats = cn.estimate(SAMPLES, targets=TARGETS, order=4)
    assert_close([cn.loss(model, stats, backend="torch", input_shape=(1, 3))], [expected], 1e-11)


class Skipping(nn.Module):
    """Its skip branch shares the kept units with the targets."""

    def __init__(self, join):
        super().__init__()
        self.left, self.right, self.join = network([3, 4, 2]), network([3, 2]), join

    def forward(self, x):
        return self.join(self, x)


@pytest.mark.parametrize(
    "join", [lambda own, x: own.left(x) + own.right(x), lambda own, x: own.right(x) * x[:, :2] + x[:, 1:]]
)
def test_regression_beside_skip_branches_and_products(join):
    model, stats = Skipping(join), cn.estimate(SAMPLES, targets=TARGETS, order=4)
    expected = (model(torch.tensor(SAMPLES)) - torch.tensor(TARGETS)).square().sum(1).mean()
    assert_close([cn.loss(model, stats, backend="torch")], [expected], 1e-11)


def test_a_perfect_fit_in_float32_is_no_negative_variance():
    model = cn.mlp([3, 5, 1], seed=0)
    stats = cn.estimate(SAMPLES, targets=network([3, 5, 1])(torch.tensor(SAMPLES)).detach(), order=4)
    assert abs(cn.fit(model, stats, 20, 1e-8, backend="torch").loss).max() < 1e-5
    with pytest.raises(cn.CumulantNetError, match="targets vary"):
        cn.densities.predicted_accuracy(cn.propagate(model, stats.cumulants, backend="torch"), stats)


def test_regression_on_gaussian_groups_is_exact_through_any_one_activation():
    stats, model = cn.estimate(SAMPLES[:, 2:], targets=TARGETS[:, 1], components=2), network([1, 4, 1], nn.Tanh())
    expected = by_quadrature(stats, lambda rows, _: (model(rows[:, :1]) - rows[:, 1:])[:, 0] ** 2)
    assert_close([cn.loss(model, stats, backend="torch")], [expected], 1e-6)


@pytest.mark.parametrize("rank", [None, 2])
def test_draws_have_each_groups_weight_mean_and_covariance(rank):
    samples = np.column_stack([SAMPLES * [1, 2, 0.5], np.ones(300)])
    stats = cn.estimate(samples, SAMPLES[:, 0] > 0.5, rank=rank)
    draws = Draws(stats.cumulants, stats.weights, stats.weights, seed=0, spread=0.5)
    rows, groups = map(torch.cat, zip(*(draws.take(500) for _ in range(200)), strict=True))
    found = cn.estimate(rows, groups)
    assert len(rows.unique(dim=0)) == len(rows) and (rows[:, 3] - 1).abs().max() < 1e-12
    assert_close(
        [found.weights, *found.cumulants], [stats.weights, stats.cumulants.mean, stats.cumulants.cov / 4], 0.02
    )


def test_draws_around_noisy_inputs():
    centres, std = torch.tensor([[0.0, 5], [9, 1]]), torch.tensor([0.5, 2])
    rows, groups = Draws(cn.noisy(centres, std), torch.ones(2), centres, seed=0, spread=2).take(50_000)
    assert_close([(rows - centres[groups]).T.cov() / std / std[:, None]], [4 * torch.eye(2)], 0.06)


@pytest.mark.parametrize(
    ("objective", "classes"), [("cross_entropy", 3), ("squared_error", 3), ("squared_error", None)]
)
def test_draws_and_diagrams_reach_one_minimum(objective, classes):
    labels = np.digitize(SAMPLES[:, 0] + TARGETS[:, 1], [-0.5, 0.5])
    stats, losses = cn.estimate(SAMPLES, labels) if classes else cn.estimate(SAMPLES, targets=TARGETS), []
    for method in ("diagrams", "draws"):
        model = network([3, classes or 2])
        cn.fit(model, stats, 200, 0.1, backend="torch", objective=objective, method=method, schedule="cosine")
        losses.append(cn.loss(model, stats, backend="torch", objective=objective).item())
    assert losses[1] == pytest.approx(losses[0], rel=0.03)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


@pytest.mark.parametrize(
    ("model", "order", "options", "expected"),
    [
        (network([3, 4, 4, 1]), 2, {}, "draws"),
        (network([3, 4, 4, 1]), 2, {"truncation": 2}, "diagrams"),
        (network([3, 4, 4, 1]), 1, {}, "diagrams"),
        (network([3, 4, 1]), 2, {}, "diagrams"),
        (network([3, 4, 1]), 2, {"batch_size": 8}, "draws"),
        (network([3, 1]), 2, CROSS, "diagrams"),
        (network([3, 4, 1]), 2, CROSS, "draws"),
        (network([3, 4, 1]), 4, CROSS, "diagrams"),
        (network([3, 4, 1]), 2, {"truncation": 1, **CROSS}, "diagrams"),
        (Branching(3, 1), 2, CROSS, "draws"),
    ],
)
def test_the_method_is_chosen_and_told(model, order, options, expected):
    history = cn.fit(model, cn.estimate(SAMPLES, SAMPLES[:, 0] > 0, order), 1, backend="torch", **options)
    assert history.method == expected and history.reason


def test_draws_follow_their_seed_and_leave_the_global_generator_alone():
    stats, state = cn.tasks.xor().components, torch.get_rng_state()
    first, again, other = (cn.fit(network([2, 3, 1]), stats, 5, method="draws", seed=seed).loss for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.allclose(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", [None, torch.optim.SGD])
def test_decay_and_schedule_follow_torchs_own(kind):
    labels, model = torch.arange(300) % 3, network([3, 4, 3])
    twin = copy.deepcopy(model)
    optimiser = (kind or torch.optim.AdamW)(twin.parameters(), 0.05, weight_decay=0.2)
    course = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: np.cos(np.pi * (step + 0.5) / 20) ** 2)
    for _ in range(10):
        optimiser.zero_grad()
        nn.functional.cross_entropy(twin(torch.tensor(SAMPLES)), labels).backward()
        optimiser.step()
        course.step()
    options = {"weight_decay": 0.2, "schedule": "cosine", "optimiser": kind, "batch_size": 300}
    cn.fit_samples(model, SAMPLES, labels, 10, 0.05, **options, **CROSS)
    assert_close(model.parameters(), twin.parameters())


def test_lbfgs_finds_the_least_squares_line():
    model = network([3, 2])
    optimiser = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    cn.fit(model, cn.estimate(SAMPLES, targets=TARGETS), 3, backend="torch", optimiser=optimiser, schedule="cosine")
    line = np.linalg.lstsq(np.column_stack([SAMPLES, np.ones(300)]), TARGETS)[0]
    assert_close(model.parameters(), [torch.tensor(line[:3].T), torch.tensor(line[3])], 1e-4)
    assert optimiser.param_groups[0]["lr"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"objective": "hinge"}, "objective must be"),
        ({"method": "guess"}, "method must be"),
        ({"method": "draws", "mask": ["rr"]}, "mask has no effect"),
        ({"method": "diagrams", "spread": 2}, "spread has no effect"),
        ({"shrinkage": 2}, "shrinkage is a share"),
        ({"spread": -1}, "spread must be"),
        ({"weight_decay": float("inf")}, "weight_decay"),
        ({"schedule": "steep"}, "schedule must be"),
        ({"schedule": lambda done: -1}, "schedule's value"),
        ({"optimiser": "adam"}, "optimiser must be"),
        ({"optimiser": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of this model's"),
        ({"check": SAMPLES}, "check must be"),
        ({"stats": cn.tasks.xor().classes(4), "method": "draws"}, "no distribution"),
        ({"stats": cn.estimate(SAMPLES[:, :2], targets=TARGETS)}, "1 outputs, but the targets have 2"),
        ({"stats": cn.estimate(SAMPLES[:, :2], targets=TARGETS[:, 0]), **CROSS}, "for classes"),
        ({"stats": cn.Statistics(cn.Cumulants(torch.eye(2)), [1, 1], [-1, 1]), **CROSS}, "probabilities"),
    ],
)
def test_what_makes_no_sense_is_refused(options, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.fit(network([2, 3, 1]), **{"stats": cn.tasks.xor().components, "backend": "torch"} | options)
