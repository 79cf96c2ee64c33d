"""`decompose`, against autograd, quadrature, least squares and sampling."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import cumulantnet as cn

DOUBLE = torch.float64


def gaussian(width, seed=0, scale=0.5, rank=None):
    generator = torch.Generator().manual_seed(seed)
    root = scale * torch.randn(width, rank or width, generator=generator, dtype=DOUBLE)
    return cn.Cumulants(torch.randn(width, generator=generator, dtype=DOUBLE), root @ root.T), root


def grid(around, root, nodes):
    """Gauss-Hermite points and weights, exact for polynomials below the degree 2 * nodes."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    chosen = np.array(list(itertools.product(range(nodes), repeat=root.shape[1])))
    weights = torch.tensor(weights[chosen].prod(1))
    return around.mean + torch.tensor(points[chosen]) @ root.T, weights / weights.sum()


def averaged_derivatives(model, points, weights, order):
    function = model
    for n in range(order + 1):
        yield torch.tensordot(weights, torch.vmap(function)(points), 1).detach() / math.factorial(n)
        function = torch.func.jacrev(function)


def variance(values, weights):
    return float(weights @ (values.detach() - weights @ values.detach()).square().sum(1))


@pytest.mark.parametrize(
    ("widths", "activation", "truncation", "order"),
    [
        ([3, 5, 4, 2], cn.Quadratic(0.4), 2, 3),
        ([2, 3, 3, 2], cn.Quadratic(-0.3), "exact", 5),
        ([3, 4, 2], cn.Polynomial([0.2, 1, -0.5, 0.3, 0.1]), 2, 4),
        ([3, 2], cn.Quadratic(0.4), 2, 3),
    ],
)
def test_kernels_are_averaged_derivatives(widths, activation, truncation, order):
    model, (around, root) = cn.mlp(widths, activation, seed=1, dtype=DOUBLE), gaussian(widths[0])
    parts = cn.decompose(model, around, order, truncation)
    expected = averaged_derivatives(model, *grid(around, root, 3), order)
    for kernel, derivative in zip(parts.kernels, expected, strict=True):
        torch.testing.assert_close(kernel, derivative, rtol=0, atol=1e-11)


def test_each_degree_is_the_least_squares_fit_and_explains_its_share():
    model, (around, root) = cn.mlp([2, 4, 3, 2], seed=2, dtype=DOUBLE), gaussian(2, seed=1)
    parts = cn.decompose(model, around, 4, "exact")
    x, weights = grid(around, root, 6)
    y = model(x).detach()
    assert sum(parts.explained) == pytest.approx(1, abs=1e-10)
    for degree in range(5):
        features = torch.stack(
            [x[:, 0] ** a * x[:, 1] ** b for a in range(degree + 1) for b in range(degree + 1 - a)], 1
        )
        roots = weights.sqrt()[:, None]
        fitted = features @ torch.linalg.lstsq(roots * features, roots * y).solution
        torch.testing.assert_close(parts.truncated(degree).model(x), fitted, rtol=1e-7, atol=1e-7)
        assert sum(parts.explained[: degree + 1]) == pytest.approx(variance(fitted, weights) / variance(y, weights))


@pytest.mark.parametrize("zero", [True, False])
def test_a_point_gives_the_taylor_series_at_any_depth(zero):
    model, mean = cn.mlp([3, 5, 5, 4, 2], nn.Tanh(), seed=3, dtype=DOUBLE), gaussian(3)[0].mean
    with torch.inference_mode():
        parts = cn.decompose(model, cn.Cumulants(mean, torch.zeros(3, 3, dtype=DOUBLE) if zero else None), 3)
    expected = averaged_derivatives(model, mean[None], torch.ones(1, dtype=DOUBLE), 3)
    for kernel, derivative in zip(parts.kernels, expected, strict=True):
        torch.testing.assert_close(kernel, derivative, rtol=0, atol=1e-7)
    assert parts.explained == (0, 0, 0, 0)
    torch.testing.assert_close(parts.model(mean + 0.01), model(mean + 0.01), rtol=0, atol=1e-7)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_relu_kernels_agree_with_sampling():
    """By Stein's lemma, n! K_n is the mean of the output times a Hermite polynomial."""
    model, (around, root) = cn.mlp([2, 12, 2], nn.ReLU(), seed=4, dtype=DOUBLE), gaussian(2, seed=2, scale=1)
    u = torch.randn(400_000, 2, generator=torch.Generator().manual_seed(0), dtype=DOUBLE)
    parts = cn.decompose(model, around, 3)
    y = model(around.mean + u @ root.T).detach()
    hermite = [torch.ones_like(u), u, u**2 - 1, u**3 - 3 * u]
    for n, kernel in enumerate(parts.kernels):
        for first in range(n + 1):
            values = (y - y.mean(0) * (n > 0)) * (hermite[first][:, 0] * hermite[n - first][:, 1])[:, None]
            whitened = kernel
            for axis in [0] * first + [1] * (n - first):
                whitened = whitened @ root[:, axis]
            assert ((math.factorial(n) * whitened - values.mean(0)).abs() < 4 * values.std(0) / len(u) ** 0.5).all()


@pytest.mark.parametrize("covariance_rank", [4, 3])
def test_higher_orders_in_a_subspace(covariance_rank):
    model = cn.mlp([4, 6, 2], cn.Polynomial([0, 1, 0.3, 0.5]), seed=5, dtype=DOUBLE)
    around, root = gaussian(4, seed=3, rank=covariance_rank)
    whole, reduced, all_directions = (cn.decompose(model, around, 3, rank=rank) for rank in (None, 2, covariance_rank))
    projected = torch.einsum("oabc,ai,bj,ck->oijk", whole.kernels[3], *[reduced.basis] * 3)
    torch.testing.assert_close(reduced.kernels[3], projected)
    assert 0.3 * whole.explained[3] < reduced.explained[3] < whole.explained[3]
    x, weights = grid(around, root, 4)
    unexplained = variance(model(x) - reduced.model(x), weights) / variance(model(x), weights)
    assert unexplained == pytest.approx(1 - sum(reduced.explained))
    torch.testing.assert_close(all_directions.model(x), model(x))


def test_the_third_kernel_says_how_a_third_cumulant_moves_the_mean():
    samples = torch.randn(500, 5, generator=torch.Generator().manual_seed(1), dtype=DOUBLE).exp()
    model = cn.mlp([5, 4, 2], cn.Polynomial([0, 1, 0.3, 0.5]), seed=6, dtype=DOUBLE)
    stats = cn.estimate(samples, order=3, rank=2)
    parts = cn.decompose(model, stats.truncated(2).cumulants, 3)
    moved = parts.kernels[0] + torch.tensordot(parts.kernels[3], stats.subspace.cumulants[3][0], 3)
    torch.testing.assert_close(moved, cn.propagate(model, stats.cumulants, 2, "torch").mean[0].detach())


def test_draws_replace_the_shares_only_where_the_truncation_misjudges_them():
    model, (around, _) = cn.mlp([2, 3, 3, 2], cn.Quadratic(0.8), seed=2, dtype=DOUBLE), gaussian(2, seed=1, scale=0.7)
    exact = cn.decompose(model, around, 2, "exact").explained
    unchecked, checked = (cn.decompose(model, around, draws=draws) for draws in (0, 40_000))
    assert np.abs(np.subtract(unchecked.explained, exact)).max() > 8 * checked.explained_error > 0
    assert checked.explained == pytest.approx(exact, abs=4 * checked.explained_error)
    assert cn.decompose(model, around, 2, 4).explained == pytest.approx(exact, abs=1e-12)


def test_modes_rebuild_the_quadratic_kernel_and_its_variance():
    model, (around, _) = cn.mlp([3, 6, 2], seed=7, dtype=DOUBLE), gaussian(3)
    parts = cn.decompose(model, around)
    values, vectors = parts.modes(3)
    rebuilt = torch.einsum("ok,oki,okj->oij", values, vectors, vectors)
    torch.testing.assert_close(rebuilt, around.cov @ parts.kernels[2] @ around.cov)
    assert (values.abs().diff() < 0).all()


def test_images_are_shown_and_the_result_pickles():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3))
    around = cn.noisy(torch.rand(1, 1, 5, 6), 0.5)
    parts = cn.decompose(model, around)
    torch.testing.assert_close(cn.decompose(model, around, 1).kernels, parts.kernels[:2])
    images = torch.randn(7, 1, 5, 6)
    torch.testing.assert_close(pickle.loads(pickle.dumps(parts)).model(images), parts.model(images.flatten(1)))
    figure = parts.figure(["a", "$b^$", "c"], modes=2)
    assert [axes.images[0].get_array().shape for axes in figure.axes] == [(5, 6, 3)] * 9
    assert "data:image/png" in parts._repr_html_() and f"{parts.explained[2]:.1%}" in repr(parts)


@pytest.mark.parametrize(
    ("around", "options", "cause"),
    [
        (np.zeros(3), {}, "must be Cumulants"),
        (cn.Cumulants(np.zeros((2, 300))), {}, "one Gaussian, not 2"),
        (cn.Cumulants([0.0], [[1.0]], [[[0.5]]]), {}, "has order 3"),
        (cn.Cumulants(np.zeros(300)), {"order": 4}, "rank="),
        (cn.Cumulants(np.zeros(300)), {"order": 10**9}, "order"),
        (cn.Cumulants(np.zeros(300)), {"order": 3, "rank": 301}, "rank"),
        (cn.Cumulants(np.zeros(300)), {"truncation": 1}, "needs the covariance"),
    ],
)
def test_refusals(around, options, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.decompose(cn.mlp([300, 2, 1], seed=0), around, **options)
