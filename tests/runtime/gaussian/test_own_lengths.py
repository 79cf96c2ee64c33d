"""Among many units, each group's series is as long as that group needs."""

import math

import pytest
import torch
from torch import nn
from vertex_routes import ROUTES, compute, covariance

from cumulantnet.runtime.gaussian import series


@pytest.fixture(autouse=True)
def few_units_suffice(monkeypatch):
    monkeypatch.setattr(series, "_MOST_UNITS_ALIKE", 0)
    monkeypatch.setattr(series, "_LEAST_WIDTH_APART", 0)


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
