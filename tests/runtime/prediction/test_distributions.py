"""`predict` on torch's distributions and plain functions, and the chance of an event."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as dist
from torch.testing import assert_close

import cumulantnet as cn

ONES = torch.ones(2)
MEANS = torch.tensor([[-2.0, 0.0], [1.0, 3.0]])
SHARES = dist.Categorical(torch.tensor([0.3, 0.7]))
DISTRIBUTIONS = [
    dist.Uniform(-ONES, 3 * ONES),
    dist.Independent(dist.LogNormal(0 * ONES, 0.4), 1),
    dist.Weibull(ONES, 2 * ONES),
    dist.Gamma(2 * ONES, 3 * ONES),
    dist.Beta(2 * ONES, 5 * ONES),
    dist.StudentT(9 * ONES, 1, 2),
    dist.Bernoulli(0.3 * ONES),
    dist.Poisson(3 * ONES),
    dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0])),
    dist.Normal(torch.tensor(1.0), 2),
    dist.MultivariateNormal(ONES, torch.tensor([[1, 0.5], [0.5, 2]])),
    dist.MixtureSameFamily(SHARES.expand([2]), dist.Normal(MEANS, 0.5)),
    dist.MixtureSameFamily(SHARES, dist.MultivariateNormal(MEANS, torch.eye(2))),
    dist.Uniform(torch.zeros(2, 3), torch.arange(1.0, 7).view(2, 3)),
]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=lambda each: type(each).__name__)
def test_a_distribution_gives_its_own_mean_and_variance(distribution):
    def model(x):
        assert x.shape[1:] == distribution.mean.shape
        return 2 * x

    state = torch.get_rng_state()
    p = cn.predict(model, distribution, 0.01)
    variance = 4 * distribution.variance.flatten()
    assert (p.mean - 2 * distribution.mean.flatten()).norm() <= 3 * p.error * variance.sum().sqrt() + 1e-6
    assert_close(p.cov.diagonal(), variance, rtol=0.15, atol=0)
    assert p.error <= 0.01 and p.samples.shape == (10_000, len(variance))
    assert torch.get_rng_state().equal(state) and cn.predict(model, distribution, 0.01).mean.equal(p.mean)


def test_arguments_of_several_kinds_through_a_numpy_function():
    def load(force, area, index, factor):
        return factor * np.asarray(force / area) + np.array([0.0, 10.0])[index.numpy()]

    given = {"force": dist.Normal(6.0, 1.0), "area": dist.Uniform(1.0, 3.0), "index": SHARES, "factor": 2}
    p = cn.predict(load, given, 0.005)
    assert abs(float(p.mean) - (6 * math.log(3) + 7)) < 3 * float(p.error * p.cov.sqrt())


def test_a_distribution_beside_groups_of_gaussians():
    p = cn.predict(lambda a, b: a + b, (cn.noisy(MEANS, 0.1), dist.Uniform(0 * ONES, ONES)), 0.005)
    assert_close(p.mean, MEANS + 0.5, atol=0.01, rtol=0)
    assert_close(p.cov, (0.01 + 1 / 12) * torch.eye(2).expand(2, 2, 2), atol=0.01, rtol=0)


def test_a_gaussian_distribution_is_expanded_like_cumulants():
    model = cn.mlp([40, 30, 2], "relu", seed=0)
    assert "exact" in cn.predict(model, dist.Normal(torch.zeros(40), 1), 0.002).method


@pytest.mark.parametrize("level", [0.5, 2.0, 3.5, -3.5])
def test_a_chance_is_within_its_errors_however_rare(level):
    p = cn.predict(lambda x: x.sum(1), cn.noisy(torch.tensor([[0.0] * 4, [0.1] * 4]), 0.5))
    value, error = p.probability(lambda y: y[:, 0] > level)
    truth = torch.tensor(stats.norm.sf([level, level - 0.4]))
    assert ((value - truth).abs() < 3 * error).all() and (error < 0.2 * torch.minimum(truth, 1 - truth)).all()


def test_an_event_that_is_too_rare_is_refused_with_a_bound():
    p = cn.predict(lambda x: x, dist.Uniform(0.0, 1.0), max_samples=100_000)
    with pytest.raises(cn.AccuracyError, match=r"0 of 100,000 .* below 3e-05"):
        p.probability(lambda y: y[:, 0] > 2)
    value, error = p.probability(lambda y: y < 2)
    assert value == 1 and 0 < error < 1e-4
    for event in (lambda y: y[:, 0], lambda y: True, 0.5):
        with pytest.raises(cn.CumulantNetError, match="an event"):
            p.probability(event)


def test_the_samples_of_the_mean_serve_the_chances_too():
    rows = []

    def model(x):
        rows.append(len(x))
        return x.sign()

    x = cn.noisy(torch.zeros(3, 40), 1.0)
    p = cn.predict(model, x)
    for_the_mean = min(int(method.split()[0].replace(",", "")) for method in p.method)
    rows.clear()
    assert p.samples.shape == (3, 2496, 40) and for_the_mean >= 256
    assert sum(rows) <= 3 * max(2496 - for_the_mean, 0) + 8
    assert len(p.samples.flatten(0, 1).unique(dim=0)) == 3 * 2496
