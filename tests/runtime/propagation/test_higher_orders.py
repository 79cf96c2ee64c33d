"""Orders 3 and 4 of the general and the wide path, exactly, for correlated and non-Gaussian input."""

import itertools

import numpy as np
import pytest
import torch
from finite_oracle import assert_close, cumulants_of, random_distribution
from moment_oracle import polynomial_cumulants, random_cumulants
from numpy.polynomial import polynomial
from torch import nn

import cumulantnet as cn
from cumulantnet._base.spec import general_spec
from cumulantnet.runtime.backends.kernels import kernel_module
from cumulantnet.runtime.statistics.packing import pack

pytestmark = pytest.mark.filterwarnings("ignore::cumulantnet.CumulantNetWarning")
WIDE = cn.Truncation(3, wide=True)
SERIES_TOLERANCE = 1e-4  # the accuracy to which the runtime sums an edge
QUARTIC = (0.2, 1.0, 0.3, -0.2, 0.1)


def with_full_budget(weight, bias, cumulants, order, budget):
    kernel = kernel_module(general_spec(len(cumulants), order, budget), "torch")
    return kernel.layer(weight, bias, cumulants, (lambda z: z + 0.3 * z**2,))


def test_a_quadratic_with_a_full_budget_is_exact_for_any_input():
    points, probabilities = random_distribution(0, 3, count=7)
    linear = cn.mlp([3, 4], seed=0, dtype=torch.float64)[0].requires_grad_(False)
    z = linear(points)
    found = with_full_budget(linear.weight, linear.bias, cumulants_of(points, probabilities, 6), 3, budget=4)
    assert_close(found, cumulants_of(z + 0.3 * z**2, probabilities, 3))


@pytest.mark.parametrize(("input_order", "budget"), [(2, 4), (3, 5)])
def test_a_quadratic_with_a_full_budget_is_exact_at_order_four(input_order, budget):
    z = [cumulant[None] for cumulant in random_cumulants(1, 4, input_order)]
    weight, bias = torch.eye(4, dtype=torch.float64), torch.zeros(4, dtype=torch.float64)
    found = with_full_budget(weight, bias, list(map(torch.from_numpy, z)), 4, budget)
    assert_close(found, map(torch.from_numpy, polynomial_cumulants((0, 1, 0.3), z, 4)))


def costs(cumulant):
    """Of each entry: its order less 1, or less 2 if each index occurs evenly often. A unit's own Gaussian is free."""
    found = np.empty(cumulant.shape, int)
    for units in np.ndindex(cumulant.shape):
        found[units] = len(units) - (2 if (np.bincount(units) % 2 == 0).all() else 1)
    return found


@pytest.mark.parametrize(("input_order", "order"), [(4, 2), (3, 3), (4, 3), (2, 4), (4, 4)])
def test_the_usual_budget_is_exact_up_to_its_cost(input_order, order):
    """With each entry of the input scaled by x^cost, the error is a polynomial in x that starts above the budget."""
    x = 0.4 * np.cos(np.pi * (np.arange(14) + 0.5) / 14)
    z = [each * x.reshape(-1, *[1] * each.ndim) ** costs(each) for each in random_cumulants(2, 4, input_order)]
    out = cn.propagate(
        cn.Polynomial(QUARTIC), cn.Cumulants(*z), cn.Truncation(order, wide=True), "torch", allow_invalid=True
    )
    for n, expected in enumerate(polynomial_cumulants(QUARTIC, z, order), 1):
        errors = polynomial.polyfit(x, (out[n].numpy() - expected).reshape(len(x), -1), len(x) - 1)
        for error, units in zip(errors.T, np.ndindex(expected.shape[1:]), strict=True):
            budget = max(input_order, order) - 1 if len(set(units)) <= 2 else order - 1
            assert np.abs(error[: budget + 1]).max() < 1e-7, units
        assert n < order or np.abs(errors).max() > 1e-2


def on_a_grid(mean, cov):
    """A Gaussian in two dimensions as a distribution on the nodes of the trapezoidal rule."""
    nodes = torch.cartesian_prod(*[torch.linspace(-9, 9, 91, dtype=torch.float64)] * 2)
    return mean + nodes @ torch.linalg.cholesky(cov).T, (-nodes.square().sum(1) / 2).softmax(0)


MEAN, COV = torch.tensor([0.4, -0.7]).double(), torch.tensor([[1.0, -0.5], [-0.5, 0.8]]).double()


@pytest.mark.parametrize("truncation", [3, WIDE, 4], ids=str)
@pytest.mark.parametrize("activation", [nn.Tanh(), nn.SiLU()], ids=str)
def test_two_correlated_units_match_quadrature(activation, truncation):
    points, probabilities = on_a_grid(MEAN, COV)
    found = list(cn.propagate(activation, cn.Cumulants(MEAN, COV), truncation, "torch"))
    assert_close(found, cumulants_of(activation(points), probabilities, len(found)), SERIES_TOLERANCE)


def test_with_a_long_series_they_match_to_rounding():
    points, probabilities = on_a_grid(MEAN, COV)
    layer = kernel_module(general_spec(2, 4), "torch").layer
    found = layer(torch.eye(2).double(), torch.zeros(2).double(), (MEAN, COV), (torch.tanh,))
    assert_close(found, cumulants_of(points.tanh(), probabilities, 4))


def with_traced_fourth(mean, cov, third, fourth):
    """Order 4 becomes the multiple of the three pairings that has the same full trace."""
    pairings = sum(torch.einsum(f"{pairs}->rstu", cov, cov) for pairs in ("rs,tu", "rt,su", "ru,st"))
    closure = pairings * torch.einsum("rrss", fourth) / torch.einsum("rrss", pairings)
    return cn.Cumulants.from_packed([mean, cov, pack(third, 3), pack(closure, 4)])  # no distribution need have them


@pytest.mark.parametrize("truncation", [3, WIDE], ids=str)
def test_the_next_layer_sees_the_trace_of_order_four(truncation):
    points, probabilities = on_a_grid(MEAN, COV)
    hidden = cumulants_of(points.tanh(), probabilities, 4)
    rest = cn.mlp([2, 3, 3], nn.Tanh(), 0, weight_std=2, dtype=torch.float64).requires_grad_(False)
    found = cn.propagate(
        nn.Sequential(nn.Tanh(), *rest), cn.Cumulants(MEAN, COV), truncation, "torch", allow_invalid=True
    )
    expected, without = (
        list(cn.propagate(rest, x, 3, "torch", allow_invalid=True))
        for x in (with_traced_fourth(*hidden), cn.Cumulants(*hidden[:3]))
    )
    assert_close(found, expected, SERIES_TOLERANCE)
    assert all((a - b).abs().max() > 1e-3 for a, b in zip(expected, without, strict=True))


def test_factors_of_many_layers_equal_one_dense_layer_after_another():
    """The input is correlated and skewed, and each layer's trace is taken from a run at order 4."""
    x = cn.Cumulants(*cumulants_of(*random_distribution(3, 3, count=40), 4))
    model = cn.mlp([3, 5, 4, 5, 3], nn.Tanh(), 1, dtype=torch.float64).requires_grad_(False)
    found, held = cn.propagate(model, x, WIDE, "torch", allow_invalid=True), x
    for start, end in itertools.pairwise([0, 2, 4]):
        lower, higher = (cn.propagate(model[start:end], held, order, "torch", allow_invalid=True) for order in (3, 4))
        held = with_traced_fourth(*lower, higher[4])
    assert_close(found, cn.propagate(model[4:], held, 3, "torch", allow_invalid=True), 1e-5)
