"""A group's series and panels depend on that group alone."""

import math

import pytest
import torch
from torch import nn
from vertex_routes import ROUTES, compute, covariance

import cumulantnet as cn
from cumulantnet.runtime.gaussian.launches.vertices import has_launches
from cumulantnet.runtime.gaussian.vertices import gaussian_vertices
from cumulantnet.runtime.networks.activations import activation_function


def correlated(strengths, width=9):
    """Unit variances, and correlations of about these sizes."""
    noise = torch.randn(len(strengths), width, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    strength = torch.tensor(strengths, dtype=torch.float64)[:, None, None]
    rows = nn.functional.normalize(strength.sqrt() * noise[:, :1] + (1 - strength).sqrt() * noise.roll(1, 2), dim=2)
    return rows @ rows.mT


STRENGTHS = [0.9, 0.0, 0.5, 0.97, 0.2, 0.995, 0.1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_group_meets_the_tolerance_with_the_terms_that_it_needs_alone(dtype):
    cov = correlated(STRENGTHS)
    rho, mean = cov.clamp(max=1), torch.zeros(cov.shape[:2], dtype=dtype)
    expected = ((1 - rho * rho).sqrt() + (math.pi - rho.acos()) * rho - 1) / (2 * math.pi)  # Cho and Saul, 2009
    cov = cov.to(dtype)
    compiled, host = (compute(nn.ReLU(), mean, cov, 2, 0, 1, route=route) for route in ROUTES[:2])
    torch.testing.assert_close(tuple(compiled), tuple(host))
    errors = (covariance(compiled, cov) - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
    assert errors.max() < 5e-5
    for group in (1, 2, 4, 6):
        alone = compute(nn.ReLU(), mean[:1], cov[group, None], 2, 0, 1).hermite[0, 0]
        torch.testing.assert_close(compiled.hermite[0, group, : len(alone)], alone)
        assert len(alone) < 12 and not compiled.hermite[0, group, len(alone) :].any()


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("module", [nn.ReLU(), nn.Tanh()], ids=str)
def test_derivatives_stop_at_each_groups_length(route, module):
    cov = correlated([0.9, 0.0, 0.5], 3)
    mean = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3).requires_grad_()

    def coefficients(mean):
        return compute(module, mean, cov, 2, 0, 1, route=route).hermite

    assert not coefficients(mean)[0, 1, -1].any()
    assert torch.autograd.gradcheck(coefficients, [mean], fast_mode=True)
    assert torch.autograd.gradgradcheck(coefficients, [mean], fast_mode=True)


@pytest.mark.parametrize("strength", [0.5, 0.995])
def test_a_covariance_that_all_groups_share(strength):
    mean, cov = torch.linspace(-2, 2, 27, dtype=torch.float64).view(3, 9), correlated([strength]).expand(3, 9, 9)
    shared, copied = (compute(nn.ReLU(), mean, matrices, 2, 0, 1) for matrices in (cov, cov.contiguous()))
    torch.testing.assert_close(tuple(shared), tuple(copied), atol=0, rtol=0)


def test_many_wide_groups_whose_short_first_try_fails():
    cov = correlated([0.1, 0.9], 256).repeat(8, 1, 1)
    rho = cov.clamp(max=1)
    expected = ((1 - rho * rho).sqrt() + (math.pi - rho.acos()) * rho - 1) / (2 * math.pi)
    found = compute(nn.ReLU(), torch.zeros(16, 256, dtype=cov.dtype), cov, 2, 0, 1)
    assert found.hermite[0, 1, 8:].any() and not found.hermite[0, 0, 8:].any()
    assert ((covariance(found, cov) - expected).norm(dim=(1, 2)) < 5e-5 * expected.norm(dim=(1, 2))).all()


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("series_powers", [1, 2])
@pytest.mark.parametrize(
    "module", [nn.ReLU(), nn.Tanh(), nn.ELU(), cn.Elementwise(lambda z: (z / 3).round().tanh())], ids=str
)
def test_a_group_does_not_depend_on_the_others(module, series_powers, route):
    sizes = torch.tensor([1, 30, 1e-4, 4, 1e-70, 400], dtype=torch.float64)[:, None, None]
    cov = sizes * correlated([0.0, 0.5, 0.9, 0.9995, 0.3, 0.999], 3)
    mean = torch.randn(6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    together = compute(module, mean, cov, 3, 2, series_powers, route=route)
    for group in range(6):
        alone = compute(module, mean[[group]], cov[[group]], 3, 2, series_powers, route=route)
        torch.testing.assert_close(together.values[:, :, [group]], alone.values, atol=1e-10, rtol=1e-10)
        assert not together.hermite[:, group, alone.hermite.shape[2] :].any()
        found, expected = covariance(together, cov)[group], covariance(alone, cov[[group]])[0]
        assert (found - expected).norm() <= 1e-11 * expected.norm()


def test_thousands_of_units_have_launches():
    model = cn.mlp([3, 16, 2], nn.ReLU(), seed=0, dtype=torch.float64).requires_grad_(False)
    x = cn.noisy(torch.randn(160, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)), 0.5)
    assert has_launches(activation_function(model[1]), 160 * 16)
    torch.testing.assert_close(cn.propagate(model, x, 2, "numba").cov, cn.propagate(model, x, 2, "torch").cov)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("module", [nn.ReLU(), nn.LeakyReLU(0.2)], ids=str)
def test_the_series_of_linear_units_ends_and_loses_only_rounding(module, dtype):
    std = torch.logspace(-0.5, 0, 130, dtype=torch.float64).roll(40)
    mean, cov = std * torch.linspace(-4, 4, 130) ** 3, correlated([0.9], 130) * std * std[:, None]
    mean, cov = mean[None].to(dtype), cov.to(dtype)
    compiled, host = (compute(module, mean, cov, 2, 0, 1, route=route) for route in ROUTES[:2])
    assert compiled.hermite.shape == host.hermite.shape and host.hermite.shape[2] > 5
    is_far, is_ended = (mean[0] / std).abs() > 13, ~host.hermite[0, 0, 2:].any(0)
    assert is_ended[is_far].all() and compiled.hermite[0, 0, 2:, is_ended].any()
    assert (compiled.hermite[0, 0, 2:].double().norm(dim=0) < torch.finfo(dtype).eps * std)[is_ended].all()


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("bent", [[], [0, 1], [3, 30, 31, 36], list(range(1, 37, 4))], ids=str)
def test_linear_units_do_not_change_the_length(route, bent):
    cov, mean = correlated([0.9], 37), torch.full((1, 37), 12.0, dtype=torch.float64)
    mean[0, bent] = 0
    found = compute(nn.ReLU(), mean, cov, 2, 0, 1, route=route)
    long = gaussian_vertices(activation_function(nn.ReLU()), mean, cov, powers=2, legs=0, series_powers=1, terms=200)
    assert (covariance(found, cov) - covariance(long, cov)).norm() < 5e-5 * covariance(long, cov).norm()
    assert (found.hermite.shape[2] > 5) == bool(bent)
