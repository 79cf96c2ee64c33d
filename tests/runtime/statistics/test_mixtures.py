import functools
import math

import numpy as np
import pytest
import sympy
import torch

import cumulantnet as cn


def random_components(count, width, *batch):
    generator = np.random.default_rng(0)
    factors = generator.normal(size=(*batch, count, width, width))
    return generator.normal(size=(*batch, count, width)), factors @ factors.mT / width


def test_mixture_cumulants_are_the_derivatives_of_the_generating_function():
    means, covs = random_components(3, 2)
    cumulants = cn.mixture_cumulants(cn.Cumulants(means, covs), [2, 3, 5], 8)
    # Taylor coefficients of log E exp(t u.x), by Cauchy's integral over a small circle.
    points = 0.4 * np.exp(2j * np.pi * np.arange(64) / 64)[:, None]
    for direction in np.random.default_rng(1).uniform(-1, 1, size=(12, 2)):
        exponents = points * (means @ direction) + points**2 * (covs @ direction @ direction) / 2
        coefficients = np.fft.fft(np.log(np.exp(exponents) @ [0.2, 0.3, 0.5])).real / 64
        for order in range(1, 9):
            ours = functools.reduce(np.dot, [direction] * order, cumulants[order].numpy())
            assert ours == pytest.approx(coefficients[order] * math.factorial(order) / 0.4**order, abs=1e-7)


def test_a_fair_coin_has_bernoulli_numbers_as_cumulants_at_any_offset():
    cumulants = cn.mixture_cumulants(cn.Cumulants([[1e7 - 1], [1e7 + 1]]), [1, 1], 32)
    for order in range(2, 33, 2):
        expected = 2**order * (2**order - 1) * sympy.bernoulli(order) / order
        assert cumulants[order].item() == pytest.approx(float(expected), rel=1e-10)


def test_mixing_the_classes_gives_the_cumulants_of_all_the_data():
    samples = np.random.default_rng(0).exponential(size=(50, 3))
    stats = cn.estimate(samples, np.arange(50) % 3, 5)
    mixed = cn.mixture_cumulants(stats.cumulants, stats.weights, 5)
    for ours, pooled in zip(mixed, cn.estimate(samples, order=5).cumulants, strict=True):
        torch.testing.assert_close(ours, pooled[0], rtol=1e-11, atol=1e-11)


def test_mixtures_are_batched_and_differentiable():
    means, covs = map(torch.tensor, random_components(2, 2, 3))
    weights = torch.tensor([0.3, 0.7], dtype=torch.float64)

    def fourth(means, covs, weights):
        return cn.mixture_cumulants(cn.Cumulants(means, (covs + covs.mT) / 2), weights, 4)[4]

    torch.testing.assert_close(fourth(means, covs, weights)[1], fourth(means[1], covs[1], weights))
    assert torch.autograd.gradcheck(
        fourth, [given.requires_grad_() for given in (means, covs, weights)], fast_mode=True
    )


def test_by_class_merges_components_and_keeps_names():
    components = cn.Cumulants([[-1.0], [5], [3], [7]], np.ones((4, 1, 1)))
    stats = cn.Statistics(components, [3, 0, 1, 0], [1, 0, 1, 0], ["b", "a", "b", "a"], input_names=["x"]).by_class(3)
    assert (stats.class_names, stats.input_names) == (("a", "b"), ("x",))
    assert (stats.weights.tolist(), stats.targets.tolist()) == ([0, 1], [[0], [1]])
    np.testing.assert_allclose([dense.flatten() for dense in stats.cumulants], [[6, 0], [2, 4], [0, 6]])


def assert_draws_follow(stats, count=100_000):
    samples, groups = cn.sample(stats, count, seed=1)
    for group, weight in enumerate(stats.weights):
        mean, cov, drawn = stats.cumulants.mean[group], stats.cumulants.cov[group], samples[groups == group]
        std, error = cov.diagonal().sqrt(), 6 / len(drawn) ** 0.5
        assert abs(len(drawn) / count - weight) < 3 / count**0.5
        assert ((drawn.mean(0) - mean).abs() <= error * std).all()
        assert ((drawn.T.cov() - cov).abs() <= error * std * std[:, None]).all()


def test_draws_follow_components_of_very_different_scales():
    means, covs = random_components(2, 3)
    scale = np.array([1e-4, 1, 1e5])
    assert_draws_follow(cn.Statistics(cn.Cumulants(means * scale, covs * scale * scale[:, None]), [1, 3], [0, 1]))


def test_draws_follow_a_subspace_and_its_residual():
    samples = np.random.default_rng(0).exponential(size=(60, 5))
    assert_draws_follow(cn.estimate(samples, np.arange(60) % 2, rank=2, components=2))


def test_singular_draws_stay_in_their_plane_and_are_seeded():
    stats = cn.Statistics(cn.Cumulants([[0, 1, 7]], [[[1, 3, 0], [3, 9, 0], [0, 0, 0]]]), [1], [0])
    state = torch.get_rng_state()
    samples, _ = cn.sample(stats, 1000)
    torch.testing.assert_close(samples[:, 1], 3 * samples[:, 0] + 1, rtol=0, atol=1e-13)
    assert (samples[:, 2] == 7).all()
    assert torch.equal(samples, cn.sample(stats, 1000)[0])
    assert not torch.equal(samples, cn.sample(stats, 1000, seed=1)[0])
    assert torch.equal(state, torch.get_rng_state())


def test_refusals_name_the_cause():
    stats, wide = cn.estimate(np.eye(3), order=3), cn.Cumulants(np.zeros((2, 784)))
    for refused, cause in [
        (lambda: cn.sample(stats, 5), r"truncated\(2\)"),
        (lambda: cn.sample(stats.truncated(2), -1), "count"),
        (lambda: cn.sample(stats.truncated(2), 10**15), "PB"),
        (lambda: cn.mixture_cumulants(cn.Cumulants([0.0]), [1], 3), "batch axis"),
        (lambda: cn.mixture_cumulants(wide, [1, 1, 1], 2), "weights"),
        (lambda: cn.mixture_cumulants(wide, [1, 1], 5), "rank"),
        (lambda: cn.Statistics(wide, [1, 1], [0, 1], ["a", "a"]).by_class(), "different targets"),
    ]:
        with pytest.raises(cn.CumulantNetError, match=cause):
            refused()
