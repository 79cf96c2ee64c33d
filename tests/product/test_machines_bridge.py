import itertools
import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.special import erf
from torch import nn

import cumulantnet as cn
from cumulantnet import machines
from cumulantnet.machines._orthants import sign_product

SETS = [(0,), (3,), (0, 1), (4, 2), (0, 1, 2), (1, 3, 4, 5), (0, 1, 2, 3, 4, 5)]


def expectation(mean, cov):
    replicas = sign_product(np.array(mean, dtype=float), np.array(cov, dtype=float), 2**14, seed=0)
    return replicas.mean()


def gaussian(width, count, seed):
    generator = np.random.default_rng(seed)
    mean, factor = generator.normal(size=width) / 2, generator.normal(size=(width, width))
    return mean, factor @ factor.T, mean + generator.normal(size=(count, width)) @ factor.T


def assert_within_sampling_error(predicted, measured):
    deviations = (predicted.values - measured.values) / np.hypot(predicted.error, measured.error)
    assert np.abs(deviations).max() < 3.5
    assert predicted.error.max() < measured.error.max() / 2


@pytest.mark.parametrize("units", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("shift", [0, 1])
def test_one_common_factor_against_quadrature(units, shift):
    """Given the factor, the units are independent."""
    generator = np.random.default_rng(units)
    mean, loading = shift * generator.normal(size=units), 2 * generator.normal(size=units)
    expected, _ = quad(lambda t: erf((mean + loading * t) / 2**0.5).prod() * math.exp(-t * t / 2), -9, 9)
    replicas = sign_product(mean, np.outer(loading, loading) + np.eye(units), 2**16, seed=0)
    error = replicas.std(ddof=1) / len(replicas) ** 0.5
    assert abs(replicas.mean() - expected / math.sqrt(2 * math.pi)) < 4 * error + 1e-12
    assert error < 1e-3


@pytest.mark.parametrize("units", [2, 3, 5])
def test_rank_one_is_exact(units):
    generator = np.random.default_rng(0)
    for _ in range(20):
        mean, slope = generator.integers(-2, 3, units), generator.choice([-2, -1, 0, 1, 2], units)
        # Every crossing is a multiple of 1/2, so the product is constant between these edges.
        edges = [-40, *np.arange(-2, 2.5, 0.5), 40]
        expected = sum(
            np.where(mean + slope * (a + b) / 2 < 0, -1, 1).prod() * (erf(b / 2**0.5) - erf(a / 2**0.5)) / 2
            for a, b in itertools.pairwise(edges)
        )
        assert expectation(mean, np.outer(slope, slope)) == pytest.approx(expected, abs=1e-12)


def test_a_repeated_unit_cancels():
    cov = np.array([[1, 0.3, 0.5], [0.3, 1, -0.2], [0.5, -0.2, 1]])
    twice = [0, 1, 2, 2]
    assert expectation([0] * 4, cov[np.ix_(twice, twice)]) == pytest.approx(2 / math.pi * math.asin(0.3), abs=1e-3)


@pytest.mark.parametrize("width", [1, 2, 8])
def test_first_layer_with_gaussian_input_matches_sampling(width):
    """With fewer inputs than units the covariance is singular."""
    model = cn.mlp([width, 6, 1], seed=0, dtype=torch.float64)
    mean, cov, samples = gaussian(width, 200_000, seed=0)
    predicted = machines.predict_signs(model, cn.Cumulants(mean, cov), SETS)
    assert_within_sampling_error(predicted, machines.measure_signs(model, samples, SETS))


def test_the_standard_error_is_the_scatter_around_the_prediction():
    model = cn.mlp([4, 6, 1], seed=0)
    mean, cov, samples = gaussian(4, 200_000, seed=1)
    predicted = machines.predict_signs(model, cn.Cumulants(mean, cov), SETS)
    measured = [machines.measure_signs(model, part, SETS) for part in np.split(samples, 100)]
    deviations = [(result.values - predicted.values) / result.error for result in measured]
    assert np.sqrt(np.mean(np.square(deviations))) == pytest.approx(1, abs=0.15)


def test_a_mixture_matches_sampling():
    model = cn.mlp([3, 6, 1], activation=nn.Tanh(), seed=0)
    means, covs, samples = zip(gaussian(3, 50_000, seed=2), gaussian(3, 150_000, seed=3), strict=True)
    stats = cn.Statistics(cn.Cumulants(np.stack(means), np.stack(covs)), [0.25, 0.75], [[0.0], [1.0]])
    predicted = machines.predict_signs(model, stats, SETS)
    assert_within_sampling_error(predicted, machines.measure_signs(model, np.concatenate(samples), SETS))


def test_a_later_layer_that_is_gaussian_matches_sampling():
    model = cn.mlp([8, 8, 6, 1], activation=cn.Polynomial([0.2, -1.5]), seed=0, dtype=torch.float64)
    mean, cov, samples = gaussian(8, 200_000, seed=4)
    predicted = machines.predict_signs(model, cn.Cumulants(mean, cov), SETS, layer=1)
    assert_within_sampling_error(predicted, machines.measure_signs(model, samples, SETS, layer=1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten())
        self.inner, self.outer = nn.Linear(8, 3), nn.Linear(3, 8)

    def forward(self, x):
        x = self.front(x)
        return x + self.outer(torch.tanh(self.inner(x)))


def test_measuring_agrees_with_the_forward_pass_of_a_residual_network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, images = Residual().double(), torch.randn(5000, 1, 4, 4, dtype=torch.float64)
    products = model.inner(model.front(images)).sign().cumprod(dim=1).detach().numpy()
    result = machines.measure_signs(model, images, layer=1)
    assert result.sets == ((0,), (0, 1), (0, 1, 2))
    np.testing.assert_allclose(result.values, products.mean(axis=0), atol=1e-12)
    np.testing.assert_allclose(result.error, products.std(axis=0, ddof=1) / 5000**0.5, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 1}, "no hidden layer 1"),
        ({"sets": [(0, 3)]}, "no unit 3"),
        ({"sets": [(-1,)]}, "at least 0"),
        ({"sets": [(1, 1)]}, "twice"),
        ({"sets": [0, 1]}, "list of sets"),
        ({"sets": [()]}, "at least one"),
    ],
)
def test_refusals(options, message):
    model = cn.mlp([2, 3, 1], seed=0)
    with pytest.raises(cn.CumulantNetError, match=message):
        machines.measure_signs(model, np.ones((4, 2)), **options)
    with pytest.raises(cn.CumulantNetError, match=message):
        machines.predict_signs(model, cn.Cumulants(np.zeros(2), np.eye(2)), **options)


def test_bad_inputs():
    model = cn.mlp([2, 3, 1], seed=0)
    with pytest.raises(cn.CumulantNetError, match="two or more rows"):
        machines.measure_signs(model, np.ones(2))
    with pytest.raises(cn.CumulantNetError, match="no weights"):
        machines.predict_signs(model, cn.Cumulants(np.zeros((2, 2))))
    with pytest.raises(cn.CumulantNetError, match="Cumulants or Statistics"):
        machines.predict_signs(model, np.ones((4, 2)))
    nn.init.constant_(model[0].weight, math.nan)
    with pytest.raises(cn.CumulantNetError, match="not finite"):
        machines.measure_signs(model, np.ones((4, 2)))


def test_a_point_input_has_certain_signs():
    model, point = cn.mlp([2, 6, 1], seed=0), np.array([0.3, -1.0])
    measured = machines.measure_signs(model, [point] * 10, SETS)
    assert machines.predict_signs(model, cn.Cumulants(point), SETS).values.tolist() == measured.values.tolist()
    assert measured.error.tolist() == [0.2] * len(SETS)
