"""Saturated and nearly parallel units, and steps away from zero: in the runtime, in generated modules and in derive."""

import importlib.util
import math

import numpy as np
import pytest
import torch
from scipy import integrate, special
from torch import nn
from vertex_routes import ROUTES, compute, covariance, tensor

import cumulantnet as cn
from cumulantnet.cli import main
from cumulantnet.runtime.networks.activations import activation_function, named_function, side_by_side

pytestmark = pytest.mark.filterwarnings("error")
LEVEL = 0.7
ANGLES, WEIGHTS = map(tensor, np.polynomial.legendre.leggauss(600))


def step(z):
    return 1.0 * (z > LEVEL)


def steps_covariance(mean, cov):
    """Of the steps at zero of Gaussians, by Plackett's integral over the angle. It is differentiable."""
    std = cov.diagonal().sqrt()
    h, k = (mean / std)[:, None, None], (mean / std)[:, None]
    top = ((cov / std / std[:, None]).fill_diagonal_(0)).asin()[..., None]
    angle = top * (ANGLES + 1) / 2
    density = torch.exp(-(h * h + k * k - 2 * h * k * angle.sin()) / (2 * angle.cos() ** 2)) / (2 * math.pi)
    chance = torch.special.ndtr(mean / std)
    return (density * top / 2) @ WEIGHTS + torch.diag(chance * (1 - chance))


def erf_covariance(mean, cov):
    """erf(z) is the mean of sign(z + noise), for noise of variance 1 / 2."""
    copies = torch.cat([cov, cov], 1).repeat(2, 1) + torch.eye(2 * len(mean)) / 2
    return 4 * steps_covariance(mean.repeat(2), copies)[: len(mean), len(mean) :]


def fan(std, spread, seed=0):
    """Five units whose weights lie within about `spread` of one line, in both of its directions."""
    generator = torch.Generator().manual_seed(seed)
    weight = spread * torch.randn(5, 3, dtype=torch.float64, generator=generator)
    weight[:, 0] += tensor([1, 0.8, -1.3, 1, -1])
    bias = torch.randn(5, dtype=torch.float64, generator=generator) * tensor([0.01, 0.01, 0.01, 0.5, 0.1])
    return (std * weight).requires_grad_(), (std * bias).requires_grad_()


def assert_same_with_gradients(found, expected, inputs):
    assert (found - expected).norm() < 5e-5 * expected.norm()
    seeds = torch.randn(found.shape, dtype=found.dtype, generator=torch.Generator().manual_seed(0))
    for own, true in zip(*(torch.autograd.grad(y, inputs, seeds, True) for y in (found, expected)), strict=True):
        assert (own - true).norm() < 0.01 * true.norm()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("std", "spread"), [(30, 0), (40, 0.02), (1000, 0.003), (1000, 0.1), (1e5, 0.03)])
def test_saturated_units_and_their_gradients(std, spread, route):
    weight, bias = fan(std, spread)
    cov = weight @ weight.T
    found = covariance(compute(named_function("erf"), bias[None], cov[None], 2, 0, 1, route=route), cov[None])[0]
    assert_same_with_gradients(found, erf_covariance(bias, cov), (weight, bias))


@pytest.mark.parametrize("kinks", [[], [LEVEL]])
@pytest.mark.parametrize("spread", [0.002, 0.08])
def test_nearly_parallel_steps(kinks, spread):
    weight, bias = fan(2.0, spread, seed=1)
    cov = weight @ weight.T
    found = cn.propagate(cn.Elementwise(step, kinks), cn.Cumulants(bias + LEVEL, cov), 2).cov
    assert_same_with_gradients(found, steps_covariance(bias, cov), (weight, bias))


@pytest.mark.parametrize("route", ROUTES[1:])
def test_unlike_functions_of_one_variable(route):
    modules = [nn.ReLU(), nn.LeakyReLU(0.3), nn.ReLU6(), cn.Elementwise(step), cn.Polynomial([0, 1, 0, 1]), nn.Tanh()]
    parts = [cn.Elementwise(module, [0, 6]) if isinstance(module, nn.ReLU6) else module for module in modules]
    mean, std = tensor([[0.4] * 7]), tensor([3, 3, 3, -3, 0.3, 20, 1])
    cov, function = torch.outer(std, std)[None], side_by_side((activation_function(part), 1) for part in parts)

    def moments(u):
        z = mean[0] + std * u
        y = tensor([1, *(float(module(z[r])) for r, module in enumerate(modules)), z[6]])
        return torch.outer(y, y).numpy() * math.exp(-u * u / 2) / math.sqrt(2 * math.pi)

    raw = integrate.quad_vec(moments, -10, 10, points=[-0.4 / 3, 5.6 / 3, -0.1, -0.02], epsrel=1e-9)[0]
    expected = tensor(raw[1:, 1:] - np.outer(raw[0, 1:], raw[0, 1:]))
    found = covariance(compute(function, mean, cov, 2, 0, 1, bypass=1, route=route), cov)[0]
    assert (found - expected).norm() < 5e-5 * expected.norm()
    difference = tensor([1, 0, -1, 0, 0, 0, 0])
    assert difference @ found @ difference == pytest.approx(float(difference @ expected @ difference), rel=0.01)


def test_too_many_pairs_to_integrate_are_refused():
    weight = torch.cat([torch.ones(700, 1), torch.linspace(0, 0.1, 700)[:, None]], 1).double() * 1e3
    with pytest.raises(cn.CumulantNetError, match="scale the input down"):
        cn.propagate(nn.Tanh(), cn.Cumulants(0 * weight[:, 0], weight @ weight.T), 2, "torch")


def generated(folder, backend, activation):
    path, words = folder / f"{backend}.py", ["generate", "--truncation", "2", "--backend", backend]
    assert main([*words, "--activation", activation, "--out", str(path)]) == 0
    spec = importlib.util.spec_from_file_location(f"saturated_{backend}", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("activation", ["erf", "general"])
def test_generated_modules(activation, tmp_path):
    weight, bias = fan(50.0, 0.01, seed=2)
    given, couplings = [torch.zeros(3).double(), torch.eye(3).double()], (step,) * (activation == "general")
    cov = weight @ weight.T
    expected = steps_covariance(bias - LEVEL, cov) if couplings else erf_covariance(bias, cov)
    found = generated(tmp_path, "torch", activation).layer(weight, bias, given, couplings)[1]
    assert_same_with_gradients(found, expected, (weight, bias))

    module = importlib.import_module("cumulantnet.generated.general_2_to_2_budget1_numba")
    arguments = weight.detach().numpy(), bias.detach().numpy(), [x.numpy() for x in given], couplings or (special.erf,)
    np.testing.assert_allclose(module.layer(*arguments)[1], expected.detach(), atol=5e-5)
    seeds = np.random.default_rng(0).normal(size=(5, 5))
    slopes = module.layer_adjoint(*arguments, [np.zeros(5), seeds])
    for own, true in zip(slopes, torch.autograd.grad(expected, (weight, bias), tensor(seeds)), strict=False):
        assert (tensor(own) - true).norm() < 0.01 * true.norm()


def test_evaluate():
    weight, bias = (part.detach() for part in fan(20.0, 0.02, seed=3))
    given, chance = [bias, weight @ weight.T], torch.special.ndtr((bias - LEVEL) / weight.norm(dim=1))
    expected = steps_covariance(bias - LEVEL, given[1])
    np.testing.assert_allclose(cn.derive(1, "general").evaluate(given, step), chance, atol=1e-6)
    np.testing.assert_allclose(cn.derive(2, "general").evaluate(given, step), expected, atol=1e-6)
    np.testing.assert_allclose(cn.derive(2, "erf").evaluate(given), erf_covariance(*given), atol=1e-6)
    # A step is its own square, which gives the entries of order 3 on two units.
    third = cn.derive(3, "general", input_order=2).evaluate(given, step)
    np.testing.assert_allclose(np.einsum("rrs->rs", third), (1 - 2 * chance[:, None]) * expected, atol=1e-6)
    with pytest.raises(cn.CumulantNetError, match="too rough"):
        cn.derive(1, "general").evaluate(given, lambda z: 1 / (z - 0.123))
