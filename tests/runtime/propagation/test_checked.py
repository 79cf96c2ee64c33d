"""With no truncation named, a result is exact, confirmed by a pilot sample, or refused."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import cumulantnet as cn


def relu_network(widths, seed, **options):
    return cn.mlp(widths, nn.ReLU(), seed=seed, weight_std=2**0.5, bias_std=0.1, **options)


def standard(width, groups=1, std=1.0):
    return cn.noisy(torch.zeros(groups, width), std)


@torch.no_grad()
def errors(model, out, centre, std, count=100_000):
    noise = torch.randn(count, len(centre), generator=torch.Generator().manual_seed(5))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        samples = model(centre + std * noise).double()
    mean, cov = samples.mean(0), torch.atleast_2d(samples.T.cov())
    return float((out[0] - mean).norm() / cov.trace().sqrt()), float((out[1] - cov).norm() / cov.norm())


class Counting(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.rows = model, []
        self.register_forward_pre_hook(lambda _, given, note=self.rows.append: note(len(given[0])))

    def forward(self, x):
        return self.model(x)


def rare_event(width, threshold):
    """0.01 x0 + 1000 relu(|x1| - threshold), whose inner kink lets no Gaussian closure see the event."""
    model = nn.Sequential(nn.Linear(width, 3), nn.ReLU(), nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 1))
    first = torch.eye(width)[[0, 1, 1]] * torch.tensor([[1.0], [1], [-1]])
    values = [first, [10, 0, 0], [[1, 0, 0], [0, 1, 1]], [0, -threshold], [[0.01, 1000]], [0]]
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.data = torch.as_tensor(value).float()
    return model


def test_an_exact_result_draws_nothing():
    model = Counting(relu_network([3, 8, 2], 0))
    out = cn.propagate(model, standard(3, groups=2))
    assert sum(model.rows) < 64
    assert out.truncation == cn.Truncation(2) and out.error.tolist() == [0, 0]


def test_a_named_truncation_is_not_checked():
    model = Counting(rare_event(2, 4.0))
    out = cn.propagate(model, standard(2), 2)
    assert sum(model.rows) < 64
    assert out.truncation == cn.Truncation(2) and out.error is None


@pytest.mark.parametrize(("width", "outputs", "seed"), [(8, 1, 11), (8, 3, 12), (12, 1, 13), (24, 100, 14)])
def test_an_answer_is_near_the_truth_and_knows_its_error(width, outputs, seed):
    model, centres = relu_network([3, width, width, width, outputs], seed), torch.tensor([[0.0, 0, 0], [1, -1, 0.5]])
    out = cn.propagate(model, cn.noisy(centres, 1.0), backend="torch")
    assert out.order == 2
    for group, centre in enumerate(centres):
        mean_error, cov_error = errors(model, (out.mean[group], out.cov[group]), centre, 1.0)
        assert mean_error < 0.125 and cov_error < 0.38
        assert float(out.error[group]) == pytest.approx(mean_error, abs=0.04)


def test_a_finer_expansion_is_taken_where_order_two_fails_and_stays_differentiable():
    model, x = cn.mlp([16, 16, 16, 16, 10], seed=0), standard(16)
    assert errors(model, [part[0] for part in cn.propagate(model, x, 2, "torch")], torch.zeros(16), 1.0)[1] > 0.35
    out = cn.propagate(model, x, backend="torch")
    named = cn.propagate(model, x, out.truncation, "torch", order=2)
    assert out.truncation != cn.Truncation(2) and torch.equal(out.cov, named.cov)
    assert torch.equal(*(torch.autograd.grad(each.cov.sum(), model[0].weight)[0] for each in (out, named)))


def test_the_check_repeats_and_leaves_the_random_state_alone():
    model = nn.Sequential(*relu_network([3, 16, 16], 1), nn.Dropout(0.2), nn.ReLU(), nn.Linear(16, 2))
    state = torch.get_rng_state()
    first, second = (cn.propagate(model, standard(3), backend="torch") for _ in range(2))
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(first.error, second.error)


class Bayesian(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight + 0.1 * torch.randn_like(self.weight), self.bias)


def test_weights_that_a_batch_shares_are_drawn_anew_for_each_row():
    torch.manual_seed(0)
    model, centre = (
        nn.Sequential(Bayesian(3, 24), nn.Tanh(), Bayesian(24, 24), nn.Tanh(), Bayesian(24, 1)),
        torch.ones(1, 3),
    )
    out = cn.propagate(model, cn.noisy(centre, 0.1), backend="torch")
    with torch.no_grad():
        samples = torch.cat([model(centre + 0.1 * torch.randn(1, 3)) for _ in range(3000)])
    assert out.error < 0.1 and 0.7 < out.cov / samples.var() < 1.3


@pytest.mark.parametrize("width", [2, 300])
def test_an_event_too_rare_for_the_pilot_is_not_missed(width):
    threshold = 4.5
    tail, density = math.erfc(threshold / 2**0.5), 2 * math.exp(-(threshold**2) / 2) / (2 * math.pi) ** 0.5
    variance = 1e-4 + 1e6 * ((1 + threshold**2) * tail - threshold * density)
    model = rare_event(width, threshold)
    assert float(cn.propagate(model, standard(width), 2).cov.detach()) < 0.01 * variance
    with pytest.raises(cn.AccuracyError, match=r"covariance of the output is off by .* cn\.predict.* truncation"):
        cn.propagate(model, standard(width), backend="torch")


def test_the_refusal_names_the_group():
    centres = torch.tensor([[0.0, 0], [0, 0]])
    with pytest.raises(cn.AccuracyError, match="in group 1"):
        cn.propagate(rare_event(2, 4.5), cn.noisy(centres, torch.tensor([[0.1], [1.0]])), backend="torch")


def test_the_mean_alone_is_checked_alone():
    model = cn.mlp([4, 128, 128, 128, 1], seed=1)
    x = cn.noisy(0.5 * torch.randn(1, 4, generator=torch.Generator().manual_seed(1)), 1.0)
    assert cn.propagate(model, x, backend="torch", order=1).order == 1


@pytest.mark.parametrize("std", [0.0, 1e-9, 1e-4])
def test_noise_at_the_level_of_rounding_is_no_reason_to_refuse(std):
    model, centre = cn.mlp([3, 8, 8, 2], nn.Tanh(), seed=2), torch.tensor([[1.0, -2, 3]])
    out = cn.propagate(model, cn.noisy(centre, std), backend="torch")
    torch.testing.assert_close(out.mean, model(centre))


def test_an_output_that_is_off_on_every_sample_is_answered():
    model = nn.Sequential(*relu_network([3, 8, 2], 3), nn.ReLU())
    model[2].bias.data -= 20
    assert not cn.propagate(model, standard(3, std=0.5), backend="torch").mean.abs().max() > 1e-6


def test_every_layer_is_checked():
    hidden = rare_event(2, 4.5)
    model = nn.Sequential(*hidden, nn.Tanh(), nn.Linear(1, 1))
    model[-1].weight.data.zero_()
    cn.propagate(model, standard(2), backend="torch")
    with pytest.raises(cn.AccuracyError, match="layer"):
        cn.propagate_layers(model, standard(2), backend="torch")
    layers = cn.propagate_layers(relu_network([3, 32, 32, 2], 4), standard(3), backend="torch")
    assert len(layers) == 3 and all(0 < layer.after.error < 0.125 for layer in layers)


def test_the_check_runs_in_inference_mode():
    with torch.inference_mode():
        assert cn.propagate(relu_network([3, 32, 32, 2], 4), standard(3), backend="torch").error < 0.125


def test_a_transform_cannot_be_checked():
    model = cn.mlp([2, 4, 4, 1], seed=0)
    with pytest.raises(cn.AccuracyError, match="name a truncation"):
        torch.func.grad(lambda mean: cn.propagate(model, cn.Cumulants(mean, torch.eye(2))).mean.sum())(torch.zeros(2))


class TestHigherInputCumulants:
    skewed = np.random.default_rng(0).lognormal(0, 1, (4000, 3))
    even = np.random.default_rng(0).uniform(-0.5, 0.5, (4000, 3))

    @pytest.mark.parametrize("layer", [nn.Tanh(), nn.ReLU(), nn.LayerNorm(3), nn.Softmax(1)], ids=str)
    def test_a_first_layer_that_is_not_exact_asks_for_a_truncation(self, layer):
        with pytest.raises(cn.AccuracyError, match="name a truncation"):
            cn.propagate(layer.double(), cn.estimate(self.skewed, None, order=4).cumulants)

    def test_orders_that_are_missing_are_not_taken_as_zero(self):
        model, given = cn.mlp([3, 4, 1], seed=0), cn.estimate(self.skewed, None, order=3).cumulants
        with pytest.raises(cn.AccuracyError, match="up to order 3"):
            cn.propagate(model, given)
        assert cn.propagate(model, given, order=1).error == 0

    def test_one_polynomial_layer_is_exact(self):
        model = cn.mlp([3, 4, 1], seed=0, dtype=torch.float64)
        out = cn.propagate(model, cn.estimate(self.skewed, None, order=4).cumulants)
        assert out.error == 0
        torch.testing.assert_close(out.cov[0, 0], model(torch.from_numpy(self.skewed)).var(0, correction=0))

    def test_the_rest_is_checked_where_they_do_little(self):
        model = cn.mlp([3, 16, 16, 2], seed=0, dtype=torch.float64)
        out, truth = (
            cn.propagate(model, cn.estimate(self.even, None, order=4).cumulants),
            model(torch.tensor(self.even)),
        )
        assert (out.cov[0] - truth.T.cov()).norm() < 0.3 * truth.T.cov().norm()
        with pytest.raises(cn.AccuracyError):
            cn.propagate(model, cn.estimate(self.skewed - 1.6, None, order=4).cumulants)


class TestLoss:
    @pytest.mark.parametrize("objective", ["squared_error", "cross_entropy"])
    def test_a_loss_is_near_that_of_draws(self, objective):
        stats, model = cn.tasks.xor().components, cn.mlp([2, 8, 8, 8, 1], nn.ReLU(), seed=3, weight_std=2)
        rows, groups = cn.sample(stats, 100_000, seed=1)
        outputs, targets = model(rows.float()), stats.targets[groups].float()
        losses = nn.MSELoss() if objective == "squared_error" else nn.BCEWithLogitsLoss()
        value = cn.loss(model, stats, backend="torch", objective=objective)
        assert value.requires_grad and 0.7 < value / losses(outputs, targets) < 1.3

    def test_a_loss_that_the_tails_carry_is_refused(self):
        stats = cn.Statistics(standard(2), [1.0], [[0.1]])
        with pytest.raises(cn.AccuracyError, match=r"the loss is .* on samples"):
            cn.loss(rare_event(2, 4.5), stats, backend="torch")
        assert cn.loss(rare_event(2, 4.5), stats, 2, "torch") < 0.01

    def test_a_regression_is_checked_with_its_targets(self):
        model = cn.mlp([3, 16, 16, 1], nn.Tanh(), seed=5, dtype=torch.float64)
        rows = torch.randn(20_000, 3, generator=torch.Generator().manual_seed(0)).double()
        targets = rows @ torch.tensor([[1.0], [-2], [0.5]]).double()
        value = cn.loss(model, cn.estimate(rows, targets=targets), backend="torch")
        assert 0.9 < value / (model(rows) - targets).square().mean() < 1.1
