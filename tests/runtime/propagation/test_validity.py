"""Results that cannot be right are refused, and right ones pass. The budget of a general activation."""

import pickle
import re
import warnings

import pytest
import torch
from finite_oracle import cumulants_of
from torch import nn

import cumulantnet as cn

pytestmark = pytest.mark.filterwarnings("error::cumulantnet.CumulantNetWarning")
STANDARD = cn.Cumulants(torch.zeros(2), torch.eye(2))


def of_one_entry(*cumulants):
    return [torch.full((1,) * n, float(value), dtype=torch.float64) for n, value in enumerate(cumulants, 1)]


def test_an_impossible_kurtosis_is_refused():
    model = cn.mlp([2, 40, 1], nn.Tanh(), seed=1, weight_std=1.5)
    with pytest.raises(cn.ValidityError, match=r"no distribution has .* the output") as seen:
        cn.propagate(model, STANDARD, 4, "torch")
    out = cn.propagate(model, STANDARD, 4, "torch", allow_invalid=True)
    stated = float(re.search("kurtosis of (.+?),", str(seen.value))[1])
    assert stated == pytest.approx((out[4] / out.cov**2).item(), rel=0.01)
    cn.propagate(cn.mlp([2, 8, 1], nn.Tanh(), seed=1, weight_std=0.3), STANDARD, 4, "torch")


@pytest.mark.parametrize(
    ("cumulants", "cause"),
    [((0, 4, 0, -33), "kurtosis of -2.06"), ((0, 1, 2, 1), "least possible is 2"), ((0, 1, 0, 0, 0, -7), "order 6")],
)
def test_impossible_input_is_refused(cumulants, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.Cumulants(*of_one_entry(*cumulants))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("chance", [0.5, 0.1, 1e-4])
def test_two_points_lie_on_the_edge_and_pass(chance, dtype):
    points = torch.tensor([[0.0, 5.0, 1.0], [1.0, 5.0, 1.0 + 1e-9]], dtype=torch.float64)
    found = cumulants_of(points, torch.tensor([1 - chance, chance], dtype=torch.float64), 6)
    given = cn.Cumulants(*(cumulant.to(dtype) for cumulant in found))
    assert cn.propagate(cn.mlp([3, 2], seed=0, dtype=dtype), given, 4, "torch").order == 4


def test_exact_is_refused_without_the_orders_that_it_needs():
    model, samples = (
        cn.mlp([2, 3, 3, 1], seed=0, dtype=torch.float64),
        torch.rand(50, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) ** 3,
    )
    held = cumulants_of(samples, torch.full((50,), 1 / 50, dtype=torch.float64), 4)
    for order in (2, 4):
        with pytest.raises(cn.ValidityError, match=f"up to order 8, and it holds order {order}"):
            cn.propagate(model, cn.Cumulants(*held[:order]), "exact", "torch")
    shallow = model[2:]
    with pytest.raises(cn.ValidityError, match=r"up to order 4.*gaussian=True"):
        cn.loss(shallow, cn.estimate(model[0](samples).detach(), [0, 1] * 25), "exact", "torch")
    cn.loss(shallow, cn.estimate(model[0](samples).detach(), [0, 1] * 25, order=4), "exact", "torch")


def test_exact_is_silent_for_a_stated_gaussian():
    model = cn.mlp([2, 3, 3, 1], seed=0)
    stated = pickle.loads(pickle.dumps(cn.Cumulants(torch.zeros(2), torch.eye(2), gaussian=True)))
    found = cn.propagate(model, stated, "exact", "torch")
    torch.testing.assert_close(
        cn.propagate(model, cn.noisy(torch.zeros(1, 2), 1.0), "exact", "torch").cov[0], found.cov
    )
    cn.loss(model, cn.tasks.xor().components, "exact", "torch")
    with pytest.raises(cn.CumulantNetError, match="only a mean and a covariance"):
        cn.Cumulants(*of_one_entry(0, 1, 0), gaussian=True)


@pytest.mark.parametrize(("order", "input_order", "budgets"), [(2, 4, (1, None)), (3, 2, (1, None, 3))])
def test_a_full_budget_makes_a_wrapped_quadratic_exact(order, input_order, budgets):
    points = torch.randn(6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x = cn.Cumulants(*cumulants_of(points, torch.full((6,), 1 / 6, dtype=torch.float64), input_order))
    with warnings.catch_warnings(action="ignore"):
        expected = cn.propagate(cn.Quadratic(0.3), x, order, "torch")[order]
        wrapped = cn.Elementwise(lambda z: z + 0.3 * z * z)
        errors = [
            float((cn.propagate(wrapped, x, cn.Truncation(order, budget=budget), "torch")[order] - expected).norm())
            for budget in budgets
        ]
    assert errors == sorted(errors, reverse=True) and errors[-2] > 1e-4 and errors[-1] < 1e-7


def test_small_budgets_pass_through_several_layers():
    model = cn.mlp([2, 4, 4, 1], nn.Tanh(), seed=0)
    with warnings.catch_warnings(action="ignore"):
        least, dense, wide = (
            cn.propagate(model, STANDARD, cn.Truncation(3, wide=wide, budget=budget), "torch")
            for budget, wide in ((1, False), (2, False), (2, True))
        )
    torch.testing.assert_close(least.cov, cn.propagate(model, STANDARD, 2, "torch").cov)
    torch.testing.assert_close(list(wide), list(dense))
    assert not torch.allclose(least.cov, dense.cov)


@pytest.mark.parametrize(
    "options",
    [{"budget": 0}, {"budget": 2.5}, {"budget": 99}, {"budget": 1, "wide": True}, {"budget": 2, "alpha_order": 1}],
)
def test_a_bad_budget_is_refused(options):
    with pytest.raises(cn.CumulantNetError, match="budget"):
        cn.Truncation(3, **options)


def test_a_slightly_indefinite_covariance_becomes_the_nearest_valid_one():
    model = cn.mlp([8, 64, 64, 64], nn.ReLU(), seed=1, weight_std=2**0.5, bias_std=0, dtype=torch.float64)
    given = model, cn.Cumulants(torch.zeros(8), torch.eye(8)), cn.Truncation(3, wide=True)
    values, vectors = torch.linalg.eigh(cn.propagate(*given, allow_invalid=True).cov)
    assert values[0] < -1e-3 * values[-1]
    torch.testing.assert_close(cn.propagate(*given).cov, vectors * values.clamp(min=0) @ vectors.T)
