"""Vertices against adaptive quadrature and symbolic derivatives, which share no code with them."""

import math
import warnings

import numpy as np
import pytest
import sympy
import torch
from scipy import integrate, special
from torch import nn
from vertex_routes import ROUTES, compute, covariance, summed_edge, tensor

import cumulantnet as cn

ACTIVATIONS = {
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(0.2),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "silu": nn.SiLU(),
    "tanh": nn.Tanh(),
    "sigmoid": nn.Sigmoid(),
    "softplus": nn.Softplus(beta=3.0),
    "elu": nn.ELU(0.7),
    "cubic": cn.Polynomial([0.3, 1, 0.5, -0.1]),
    "clamp": cn.Elementwise(lambda z: z.clamp(-0.5, 1.0), kinks=[-0.5, 1.0]),
    "undeclared_kink": cn.Elementwise(torch.abs),
}
each_activation = pytest.mark.parametrize("module", ACTIVATIONS.values(), ids=ACTIVATIONS)
each_route = pytest.mark.parametrize("route", ROUTES)


def independent(module, means, stds, dtype=torch.float64, **extent):
    return compute(module, tensor([means]).to(dtype), torch.diag_embed(tensor([stds]) ** 2).to(dtype), **extent)


def hermite_coefficients(module, mean, std, shift, orders):
    """E[(phi - shift)^p He_k(u)] / sqrt(k!) for p = 1 to 4."""

    def integrand(u):
        value = module(tensor(mean + std * u)).item() - shift
        waves = special.eval_hermitenorm(orders, u) / np.sqrt(special.factorial(orders))
        return np.outer(value ** np.arange(1, 5), waves) * math.exp(-u * u / 2) / math.sqrt(2 * math.pi)

    points = [u for z in (-20, -3, -0.5, 0, 1, 3, 20 / 3, 20) if abs(u := (z - mean) / std) < 12]
    return integrate.quad_vec(integrand, -12, 12, points=points, epsrel=1e-11, epsabs=0)[0]


@each_activation
def test_values_match_adaptive_quadrature(module):
    means, stds, legs = [0.3, -1.2, 0.02, 2.0, -30.0], [1.0, 0.4, 0.015, 10.0, 100.0], 9
    results = [independent(module, means, stds, legs=legs, route=route) for route in ROUTES]
    orders = np.arange(41)
    for unit, (mean, std) in enumerate(zip(means, stds, strict=True)):
        expected = hermite_coefficients(module, mean, std, results[0].shift[0, unit].item(), orders)
        size = np.abs(expected).max(axis=1, keepdims=True)
        assert abs(expected[0, 0]) < 1e-8 * size[0, 0]
        norms = std ** orders[: legs + 1] / np.sqrt(special.factorial(orders[: legs + 1]))
        for result in results:
            values = result.values[:, :, 0, unit].numpy() * norms
            assert np.abs((values - expected[:, : legs + 1]) / size).max() < 1e-7
            series = result.hermite[:, 0, :40, unit].numpy()
            assert np.abs((series - expected[:2, 1 : series.shape[1] + 1]) / size[:2]).max() < 1e-7


Z = sympy.Symbol("z")


@pytest.mark.parametrize(
    ("module", "formula", "mean"),
    [
        (nn.Tanh(), sympy.tanh(Z), 0.4),
        (nn.SiLU(), Z / (1 + sympy.exp(-Z)), -1.3),
        (nn.GELU(), Z * (1 + sympy.erf(Z / sympy.sqrt(2))) / 2, 0.0),
        (nn.ELU(), sympy.exp(Z) - 1, -0.001),
        (nn.LeakyReLU(0.25), Z / 4, -2.0),
        (nn.ReLU(), Z, 1e-3),
    ],
)
@pytest.mark.parametrize("std", [0.0, 1e-12, 1e-6])
@each_route
def test_narrow_units_give_the_derivatives(module, formula, mean, std, route):
    result = independent(module, [mean], [std], legs=4, route=route)
    expected = [float(formula.diff(Z, k).subs(Z, mean)) for k in range(5)]
    assert result.shift.item() == pytest.approx(expected[0], abs=1e-11)
    assert result.values[0, 1:3, 0, 0].tolist() == pytest.approx(expected[1:3], abs=1e-9)
    assert result.values[0, 3:, 0, 0].tolist() == pytest.approx(expected[3:], abs=1e-4)
    assert result.values[1, 0].item() == pytest.approx((expected[1] * std) ** 2, rel=1e-8, abs=0)


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@each_route
def test_degenerate_units_stay_finite(module, dtype, route):
    mean = tensor([[0.0, 0.0, 0.7, 0.0, 0.0, 60.0, -60.0, 0.1, -0.1]]).to(dtype).requires_grad_()
    cov = torch.diag(tensor([0, -1e-9, 0, 1e-44, 2e-12, 1, 1, 1, 1]))
    cov[7, 8] = cov[8, 7] = -1
    cov[1, 3] = cov[3, 1] = cov[1, 7] = cov[7, 1] = 1e-9
    cov = cov[None].to(dtype).requires_grad_()
    result = compute(module, mean, cov, route=route)
    parts = [part for part in result if part is not None]
    assert all(part.isfinite().all() and part.dtype == dtype and part.is_contiguous() for part in parts)
    points = [0, 1, 2, 3]
    assert torch.allclose(result.shift[0, points], module(mean[0, points]), atol=1e-6)
    for first in range(7):
        assert (result.values[0, first, 0, :, None] * result.values[0, 6 - first, 0]).isfinite().all()
    rho = cov * result.inverse_std[:, :, None] * result.inverse_std[:, None, :]
    assert rho.abs().max() <= 1.001
    total = result.values[0, 0].sum() + covariance(result, cov).sum()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(total, (mean, cov)))


def test_relu_is_scale_free():
    large = independent(nn.ReLU(), [0.5], [1.0], legs=3)
    small = independent(nn.ReLU(), [0.5e-20], [1e-20], legs=3)
    exponents = torch.arange(1, 5)[:, None] - torch.arange(4)
    rescaled = small.values[..., 0, 0] / tensor(1e-20) ** exponents
    assert torch.allclose(rescaled, large.values[..., 0, 0])


@each_route
def test_an_impossible_correlation_keeps_the_first_term(route):
    cov = tensor([[[1.0, 0.5, 0.2], [0.5, 1.0, 0.0], [0.2, 0.0, 1e-8]]])
    mean = tensor([[0.0, 0.0, 0.0]])
    edge = summed_edge(compute(nn.ReLU(), mean, cov, route=route), cov)
    assert edge[0, 0, 2].item() == pytest.approx(0.2 / 4, rel=1e-3)
    assert edge[0, 0, 1].item() == pytest.approx(arc_cosine(0.5), rel=1e-4)


def arc_cosine(rho):
    """Covariance of ReLUs of standard normals (Cho and Saul, 2009)."""
    return (math.sqrt(1 - rho * rho) + (math.pi - math.acos(rho)) * rho - 1) / (2 * math.pi)


@each_route
def test_the_series_grows_with_the_correlation(route):
    lengths = []
    for rho in (0.0, 0.3, 0.9, 0.99, 1.0, -1.0):
        cov = tensor([[[1, 0], [0, 1]], [[1, rho], [rho, 1]]])
        result = compute(nn.ReLU(), torch.zeros(2, 2, dtype=torch.float64), cov, route=route)
        expected = tensor([[arc_cosine(1), arc_cosine(rho)], [arc_cosine(rho), arc_cosine(1)]])
        assert (covariance(result, cov)[1] - expected).norm() <= 5e-5 * expected.norm()
        lengths.append(result.hermite.shape[2])
    assert lengths[0] == 2 < lengths[1] < 8 < lengths[2] < lengths[3] < lengths[4]


@each_route
def test_equal_saturated_units_covary_as_one(route):
    cov = torch.full((1, 2, 2), 1e4, dtype=torch.float64)
    found = covariance(compute(nn.Tanh(), tensor([[0.0, 0.0]]), cov, route=route), cov)
    assert found[0, 0, 1].item() == pytest.approx(found[0, 0, 0].item(), abs=1e-12)


@each_route
def test_dead_units_need_no_long_series(route):
    with warnings.catch_warnings(action="error"):
        result = compute(nn.ReLU(), tensor([[-25.0, -25.0]]), torch.ones(1, 2, 2, dtype=torch.float64), route=route)
    assert result.hermite.shape[2] == 2


@pytest.mark.parametrize("name", ["leaky_relu", "tanh", "elu", "cubic"])
def test_first_and_second_derivatives(name):
    mean = tensor([[0.3, -0.6, 0.1], [1.0, 0.2, -0.4]]).requires_grad_()
    factor = tensor([[[1, 0.2, 0], [0.3, 0.7, 0.1], [0, 0.2, 0.5]], [[0.6, 0, 0.2], [0, 1.4, 0], [0.3, 0, 1]]])

    def invariants(mean, factor):
        """Raw moments and their derivatives, which depend on neither the shift nor the scale."""
        cov = factor @ factor.mT
        result = compute(ACTIVATIONS[name], mean, cov, powers=2, legs=2, bypass=1)
        first, second = result.values
        constant = tensor([1, 0, 0])[:, None, None] * result.shift
        square = second + 2 * result.shift * first + constant * result.shift
        mixed = summed_edge(result, cov, 1, 0) + 2 * result.shift[:, :, None] * summed_edge(result, cov)
        return first + constant, square, summed_edge(result, cov).triu(1), mixed.triu(1)

    inputs = (mean, factor.requires_grad_())
    assert torch.autograd.gradcheck(invariants, inputs, fast_mode=True)

    def gradient(mean, factor):
        total = sum(part.sin().sum() for part in invariants(mean, factor))
        return torch.autograd.grad(total, (mean, factor), create_graph=True)

    assert torch.autograd.gradcheck(gradient, inputs, fast_mode=True)


@each_route
def test_the_gradient_at_zero_covariance_is_the_linearisation(route):
    mean, cov = tensor([[0.4, -0.9]]), torch.zeros(1, 2, 2, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(covariance(compute(nn.Tanh(), mean, cov, route=route), cov).sum(), cov)
    slopes = 1 - mean[0].tanh() ** 2
    assert torch.allclose(gradient[0], torch.outer(slopes, slopes))


def test_bypass_units_have_the_identity():
    mean, cov = tensor([[0.2, -0.7], [1.0, 3.0]]), tensor([[[1, 0.5], [0.5, 4]], [[1, -1], [-1, 9]]])
    result = compute(nn.ReLU(), mean, cov, bypass=1, legs=2)
    assert torch.equal(result.shift[:, 1], mean[:, 1])
    assert result.values[:, :, 0, 1].tolist() == [[0, 1, 0], [4, 0, 2], [0, 12, 0], [48, 0, 48]]
    assert torch.allclose(covariance(result, cov)[:, 0, 1], cov[:, 0, 1] * torch.special.ndtr(mean[:, 0]))


@pytest.mark.parametrize("name", ["relu", "gelu", "elu", "cubic"])
@each_route
def test_many_units_equal_few(name, route):
    generator = torch.Generator().manual_seed(0)
    mean = torch.randn(300, 3, generator=generator, dtype=torch.float64)
    cov = torch.diag_embed((3 * torch.randn(300, 3, generator=generator, dtype=torch.float64)).exp())
    whole = compute(ACTIVATIONS[name], mean, cov, legs=1, route=route)
    last = compute(ACTIVATIONS[name], mean[-2:], cov[-2:], legs=1)
    assert torch.allclose(whole.values[:, :, -2:], last.values, atol=1e-8)
    assert torch.allclose(whole.hermite[:, -2:], last.hermite, atol=1e-8)


@pytest.mark.parametrize("name", ["relu", "tanh", "elu", "cubic", "clamp"])
@each_route
def test_non_finite_input_gives_non_finite_output(name, route):
    result = independent(ACTIVATIONS[name], [math.nan, 0.0, math.inf, 0.0], [1.0, math.nan, math.inf, 1.0], route=route)
    assert result.values[1, 0, 0].isfinite().tolist() == [False, False, False, True]


@pytest.mark.parametrize("name", ["relu", "gelu", "cubic", "clamp"])
@pytest.mark.parametrize("series_powers", [0, 2])
def test_the_meta_device_gets_shapes(name, series_powers):
    mean = torch.empty(2, 5, device="meta", requires_grad=True)
    cov = torch.empty(2, 5, 5, device="meta", requires_grad=True)
    result = compute(ACTIVATIONS[name], mean, cov, bypass=2, powers=1, legs=0, series_powers=series_powers)
    assert result.values.shape == (1, 1, 2, 5) and len(result.hermite) == series_powers
    (result.values.sum() + result.hermite.sum()).backward()
    assert cov.grad.is_meta and mean.grad.shape == (2, 5)


def test_refusals():
    with pytest.raises(cn.CumulantNetError, match="float16"):
        independent(nn.ReLU(), [0.0], [1.0], dtype=torch.float16)
    with pytest.raises(cn.CumulantNetError, match=r"torch\.autograd"):
        torch.func.grad(lambda mean: compute(nn.ReLU(), mean, tensor([[[1.0]]])).values.sum())(tensor([[0.0]]))
