"""Densities and closed forms against scipy, quadrature and finite distributions."""

import itertools

import numpy as np
import pytest
import torch
from scipy import integrate, special
from scipy import stats as distributions

import cumulantnet as cn
from cumulantnet import densities


def scalar(*cumulants):
    """Cumulants of one unit; each argument is a number, or one number for each group."""
    return cn.Cumulants(*(np.reshape(k, np.shape(k) + (1,) * n) * 1.0 for n, k in enumerate(cumulants, 1)))


def statistics(outputs, weights, targets):
    return cn.Statistics(outputs, weights, np.array(targets, dtype=float))


POINTS = np.linspace(-4, 6, 21)


def test_gaussian_and_mixture_match_scipy():
    first, second = distributions.norm(1, 2), distributions.norm(-1, 0.5)
    two_units = cn.Cumulants(np.array([7.0, 1.0]), np.array([[1.0, 0.5], [0.5, 4.0]]))
    assert densities.gaussian(two_units, output=1).pdf(POINTS) == pytest.approx(first.pdf(POINTS))
    mixture = densities.mixture(scalar([1, -1], [4, 0.25], [1, 0]), [1, 3])
    assert mixture.pdf(POINTS) == pytest.approx((first.pdf(POINTS) + 3 * second.pdf(POINTS)) / 4)
    assert mixture.cdf(POINTS) == pytest.approx((first.cdf(POINTS) + 3 * second.cdf(POINTS)) / 4)
    assert mixture.given([False, True]).cdf(0.0) == pytest.approx(second.cdf(0))


def test_edgeworth_has_the_cumulants_it_was_given():
    density = densities.edgeworth(scalar(0.5, 2.0, 0.4, 1.0))
    x = np.linspace(-15, 15, 6001)
    moments = [np.trapezoid((x - 0.5) ** n * density.pdf(x), x) for n in range(5)]
    assert moments == pytest.approx([1, 0, 2.0, 0.4, 1.0 + 3 * 2.0**2], abs=1e-9)


def test_each_edgeworth_order_comes_closer_to_a_gamma_density():
    shape = 30
    x = np.linspace(10, 55, 200)
    cumulants = [shape * special.factorial(n) for n in range(4)]
    errors = [
        np.abs(densities.edgeworth(scalar(*cumulants[:order])).pdf(x) - distributions.gamma(shape).pdf(x)).max()
        for order in (2, 3, 4)
    ]
    assert errors[0] > 3 * errors[1] > 9 * errors[2]


@pytest.mark.parametrize("higher", [(2.5,), (-2.5,), (1.5, 6.0), (0.0, -1.9)])
def test_clipped_edgeworth_is_a_density(higher):
    density = densities.edgeworth(scalar(0, 1, *higher))
    x = np.linspace(-10, 10, 40_001)
    assert density.pdf(x).min() == 0
    assert density.cdf(x) == pytest.approx(integrate.cumulative_trapezoid(density.pdf(x), x, initial=0), abs=1e-6)
    assert density.cdf(np.inf) == pytest.approx(1)


@pytest.mark.parametrize("mean", [0.0, -12.0, 12.0])
def test_relative_kl_keeps_its_digits_in_both_tails(mean):
    samples = np.random.default_rng(0).exponential(size=500)
    counts, edges = np.histogram(samples, 20)
    masses = np.array([integrate.quad(distributions.norm(mean).pdf, *ends)[0] for ends in itertools.pairwise(edges)])
    p, q = counts[counts > 0] / 500, masses[counts > 0]
    result = densities.relative_kl(samples, densities.gaussian(scalar(mean, 1)), bins=20, floor=0)
    assert result == pytest.approx(np.sum(p * np.log(p / q)) / distributions.entropy(p))


def test_relative_kl_of_a_point_mass_is_finite_only_with_a_floor():
    point = densities.gaussian(scalar(0.1))
    assert densities.relative_kl([0, 1], point, bins=2, floor=0) == np.inf
    assert densities.relative_kl([0, 1], point, bins=2) == pytest.approx(np.log(1e12) / np.log(4) - 1)


def test_predicted_accuracy_of_one_output():
    outputs = scalar([0.2, 1.1], [0.09, 0.25], [0.01, -0.05])
    stats = statistics(outputs, [0.3, 0.7], [[0], [1]])
    expected = 0.3 * special.ndtr(1) + 0.7 * special.ndtr(1.2)
    assert densities.predicted_accuracy(outputs, stats) == pytest.approx(expected)
    low, high = (densities.edgeworth(outputs, stats.weights).given([group]).pdf for group in (0, 1))
    expected = 0.3 * integrate.quad(low, -3, 0.5)[0] + 0.7 * integrate.quad(high, 0.5, 6)[0]
    assert densities.predicted_accuracy(outputs, stats, edgeworth=True) == pytest.approx(expected, abs=1e-6)


def test_predicted_accuracy_of_ten_outputs_with_a_singular_covariance():
    # Removing the common shift makes the covariance singular, and changes no winner.
    outputs = cn.Cumulants(1.5 * np.eye(10), np.tile(np.eye(10) - 0.1, (10, 1, 1)))
    expected = integrate.quad(lambda x: distributions.norm(1.5).pdf(x) * special.ndtr(x) ** 9, -9, 9)[0]
    stats = statistics(outputs, np.full(10, 0.1), np.eye(10))
    assert densities.predicted_accuracy(outputs, stats) == pytest.approx(expected, abs=2e-3)


def finite_cumulants(points):
    """Orders 1 to 4 of equally likely points, (groups, count, width)."""
    x = points - points.mean(1, keepdims=True)
    cov, third, fourth = (
        np.einsum(",".join(f"gn{i}" for i in "ijkl"[:n]) + "->g" + "ijkl"[:n], *[x] * n) / x.shape[1] for n in (2, 3, 4)
    )
    pairs = sum(np.einsum(f"g{a},g{b}->gijkl", cov, cov) for a, b in (("ij", "kl"), ("ik", "jl"), ("il", "jk")))
    return cn.Cumulants(points.mean(1), cov, third, fourth - pairs)


@pytest.mark.parametrize("width", [1, 3])
def test_loss_variance_equals_that_over_every_possible_data_set(width):
    rng = np.random.default_rng(0)
    points, targets = rng.exponential(size=(4, 5, width)), rng.normal(size=(2, width)).repeat(2, 0)
    outputs = finite_cumulants(points)
    stats = statistics(outputs, np.full(4, 0.25), targets)
    errors = ((points - targets[:, None]) ** 2).sum(-1).reshape(2, -1)
    one_of_each_class = np.add.outer(*errors) / 2
    any_two = np.add.outer(errors, errors) / 2
    assert densities.loss_variance(outputs, stats, 2) == pytest.approx(one_of_each_class.var())
    assert densities.loss_variance(outputs, stats, 2, random_labels=True) == pytest.approx(any_two.var())


def test_mean_field_loss_is_the_loss_at_the_means():
    model, stats = cn.mlp([2, 4, 4, 1], seed=0, dtype=torch.float64), cn.tasks.hills().components
    expected = stats.weights @ ((model(stats.cumulants.mean) - stats.targets) ** 2).sum(1)
    result = densities.mean_field_loss(model, stats)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, model[0].weight) for value in (result, expected)))


def test_generating_function_matches_quadrature_for_a_singular_layer():
    rng = np.random.default_rng(1)
    weight, bias, sources = rng.normal(size=(4, 2)), rng.normal(size=4), 0.2 * rng.normal(size=(3, 4))
    mean, factor = np.array([0.4, -0.2]), np.array([[0.5, 0], [0.2, 0.3]])
    source = cn.Cumulants(mean, factor @ factor.T)
    nodes, masses = special.roots_hermitenorm(60)
    z = (mean + np.array(list(itertools.product(nodes, nodes))) @ factor.T) @ weight.T + bias
    expected = np.log(np.outer(masses, masses).ravel() @ np.exp((z + 0.3 * z**2) @ sources.T) / (2 * np.pi))

    def function(*values):
        return densities.generating_function(*values, source, 0.3)

    assert function(sources, weight, bias).numpy() == pytest.approx(expected)
    assert torch.autograd.gradcheck(function, [torch.tensor(v, requires_grad=True) for v in (sources, weight, bias)])


def test_generating_function_is_infinite_where_the_integral_diverges():
    # Two negative eigenvalues give a positive determinant, so its sign is no guide.
    standard = cn.Cumulants(np.zeros(2), np.eye(2))
    values = densities.generating_function([[0.9, 0.9], [1, 0], [2, 2]], np.eye(2), [0, 0], standard, 0.5)
    assert values.isinf().tolist() == [False, True, True]


def test_a_negative_variance_has_no_density():
    invalid = cn.Cumulants.from_packed([torch.zeros(1), -torch.ones(1, 1)])
    with pytest.raises(cn.ValidityError, match="variance -1"):
        densities.gaussian(invalid)


TWO = scalar([0, 1], [1, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: densities.gaussian(TWO), "2 groups"),
        (lambda: densities.gaussian(np.zeros(2)), "expected Cumulants"),
        (lambda: densities.mixture(TWO, [1]), "weights"),
        (lambda: densities.mixture(TWO, [2, -1]), "weights"),
        (lambda: densities.mixture(TWO, [1, 1], output=1), "output must be"),
        (lambda: densities.mixture(TWO, [1, 1]).given([2]), "cannot choose"),
        (lambda: densities.relative_kl([1, 1], densities.mixture(TWO, [1, 1])), "no entropy"),
        (lambda: densities.relative_kl([1, np.nan], densities.mixture(TWO, [1, 1])), "finite"),
        (lambda: densities.relative_kl(np.eye(3), densities.mixture(TWO, [1, 1])), "shape"),
        (lambda: densities.predicted_accuracy(scalar(0, 1), statistics(TWO, [1, 1], [[0], [1]])), "targets"),
        (lambda: densities.loss_variance(TWO, statistics(TWO, [1, 1], [[0], [1]]), 0), "count"),
        (lambda: densities.generating_function([1], [[1]], [0], scalar(0, 1, 1), 0.5), "Gaussian"),
        (lambda: densities.generating_function([1, 2], [[1]], [0], scalar(0, 1), 0.5), "expected sources"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(cn.CumulantNetError, match=message):
        call()
