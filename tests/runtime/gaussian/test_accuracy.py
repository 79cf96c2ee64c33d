"""At any scale and correlation, for any function, the stated accuracy is met or the call is refused."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import integrate, special
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from vertex_routes import ROUTES, compute, covariance, tensor

import cumulantnet as cn

pytestmark = pytest.mark.filterwarnings("error")
each_route = pytest.mark.parametrize("route", ROUTES)


def order_two(module, mean, cov, route="arrays", bypass=0):
    return covariance(compute(module, mean, cov, 2, 0, 1, bypass, route), cov)


def pair(means, stds, rho):
    return tensor([means]), tensor([[[1, rho], [rho, 1]]]) * torch.outer(tensor(stds), tensor(stds))


def ramp(mean, std):
    """E[relu] of a Gaussian."""
    if std == 0:
        return max(mean, 0)
    return mean * special.ndtr(mean / std) + std * math.exp(-0.5 * (mean / std) ** 2) / math.sqrt(2 * math.pi)


def ramp_covariance(ramps, means, stds, rho):
    """For the sum of weight relu(z - knot) over `ramps`: the second unit given the first, then scipy."""
    rest = stds[1] * math.sqrt(1 - rho * rho)

    def averaged(mean, std):
        return sum(weight * ramp(mean - knot, std) for weight, knot in ramps)

    def integrand(u):
        first = averaged(means[0] + stds[0] * u, 0) - averaged(means[0], stds[0])
        return first * averaged(means[1] + stds[1] * rho * u, rest) * math.exp(-u * u / 2) / math.sqrt(2 * math.pi)

    points = [(knot - means[0]) / stds[0] for _, knot in ramps]
    points += [(knot - means[1] + k * rest) / (stds[1] * rho) for _, knot in ramps for k in (-8, 0, 8)]
    return integrate.quad(integrand, -12, 12, points=[u for u in points if abs(u) < 12], epsabs=1e-13, limit=200)[0]


@each_route
@pytest.mark.parametrize("rho", [0.9901, -0.995, 0.9999, 1 - 1e-9, 1.0, -1.0])
def test_close_relus_have_the_closed_form(rho, route):
    random = np.random.default_rng(0)
    cases = [(random.normal(0, 2, 2), random.uniform(0.5, 2, 2)) for _ in range(6)]
    for means, stds in [*cases, ([0, 0], [1, 1]), ([0.7, math.copysign(1.41, rho)], [1, 2]), ([50, 0.1], [1, 1])]:
        found = order_two(nn.LeakyReLU(0.2), *pair(list(means), list(stds), rho), route)[0]
        expected = ramp_covariance([(0.2, -100), (0.8, 0)], means, stds, rho)
        assert [found[0, 1].item(), found[1, 0].item()] == pytest.approx([expected] * 2, abs=1e-9)


@each_route
def test_many_close_relus_equal_few_and_bypass_units_stay_linear(route):
    generator = torch.Generator().manual_seed(0)
    mean, factor = torch.randn(3, 90, 3, dtype=torch.float64, generator=generator).split([1, 2], 2)
    factor = factor * tensor([1, 0.02])
    mean, cov = mean[..., 0], factor @ factor.mT
    whole = order_two(nn.ReLU(), mean, cov, route, bypass=1)
    close = cov[2, 88].abs() > 0.995 * (cov[2, 88, 88] * cov[2].diagonal()).sqrt()
    for unit in close[:88].nonzero()[:5, 0]:
        units = [int(unit), 88]
        alone = order_two(nn.ReLU(), mean[2:, units], cov[2:, units][:, :, units], route)
        assert abs(whole[2, 88, unit] - alone[0, 0, 1]) < 1e-13
    slopes = torch.special.ndtr(mean / cov.diagonal(dim1=1, dim2=2).sqrt())
    assert close.sum() > 5 and torch.allclose(whole[:, 89, :89], (cov[:, 89] * slopes)[:, :89], atol=1e-13)


@each_route
@pytest.mark.parametrize("means", [[0.3, -0.5, 0.7], [0.0, 0.0, 0.0]])
def test_derivatives_of_close_relus(means, route):
    inputs = tensor([means]).requires_grad_(), tensor([[[1, 0.05], [-2, 0.1], [0.7, -0.01]]]).requires_grad_()

    def function(mean, factor):
        return order_two(nn.LeakyReLU(0.1), mean, factor @ factor.mT, route)

    assert torch.autograd.gradcheck(function, inputs, atol=1e-6, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@each_route
def test_derivatives_of_relus_of_one_input(route):
    inputs = tensor([[0.3, -0.6, 0.0, 0.4]]).requires_grad_(), tensor([[[1], [-2], [0.7], [0.5]]]).requires_grad_()
    assert torch.autograd.gradcheck(lambda mean, w: order_two(nn.ReLU(), mean, w @ w.mT, route), inputs)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("order", [2, 3])
def test_the_difference_of_nearly_equal_relus(backend, order):
    model = nn.Sequential(nn.ReLU(), nn.Linear(2, 1, bias=False, dtype=torch.float64))
    model[1].weight.data = tensor([[100.0, -100.0]])
    for rho in (0.9999, 1.0) if backend == "torch" or order == 2 else ():
        expected = 1e4 * (1 - (math.sqrt(1 - rho * rho) + (math.pi - math.acos(rho)) * rho) / math.pi)
        x = cn.Cumulants(*pair([0.0, 0.0], [1, 1], rho))
        assert cn.propagate(model, x, order, backend).cov.item() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("rho", [0.995, 0.9999, -0.999999, 1.0])
@pytest.mark.parametrize("apart", [0.0, 0.01])
def test_the_difference_of_near_collinear_units_of_another_function(rho, apart):
    hardtanh, ramps = cn.Elementwise(nn.Hardtanh(), [-1, 1]), [(1, -1), (-1, 1)]
    means, stds, sign = [0.4, math.copysign(0.4 + apart, rho)], [1.0, 1.0], math.copysign(1, rho)
    found = order_two(hardtanh, *pair(means, stds, rho))[0]
    variances = sum(ramp_covariance(ramps, [mean] * 2, stds, 1.0) for mean in means)
    expected = variances - 2 * sign * ramp_covariance(ramps, means, stds, rho)
    assert found.trace() - 2 * sign * found[0, 1] == pytest.approx(expected, rel=0.01, abs=1e-11)


@pytest.mark.parametrize("std", [0.1, 1.0, 5.0])
def test_equal_smooth_units_have_no_difference(std):
    found = order_two(nn.Tanh(), *pair([0.2, 0.2], [std, std], 1.0))[0]
    assert abs(found[0, 1] / found[0, 0] - 1) < 1e-11


def test_many_equal_units_have_no_difference():
    found = order_two(cn.Elementwise(torch.relu, [0]), tensor([[0.0] * 40]), torch.ones(1, 40, 40, dtype=torch.float64))
    assert (found - (1 - 1 / math.pi) / 2).abs().max() < 1e-12


@each_route
@pytest.mark.parametrize("std", [1e4, 1e6, 1e20])
def test_a_saturated_tanh_is_the_sign(std, route):
    found = order_two(nn.Tanh(), *pair([0.0, 0.0], [std, std], 0.9), route)
    assert found[0, 0, 1] == pytest.approx(2 * math.asin(0.9) / math.pi, abs=5e-5)


@each_route
@pytest.mark.parametrize("size", [1e-25, 1e100])
def test_the_series_does_not_depend_on_the_scale(size, route):
    mean, cov = pair([0.3, -0.2], [1.0, 2.0], 0.9)
    assert torch.allclose(
        order_two(nn.ReLU(), size * mean, size**2 * cov, route) / size**2, order_two(nn.ReLU(), mean, cov)
    )
    scaled = cn.Elementwise(lambda z: size * z.tanh())
    assert torch.allclose(order_two(scaled, mean, cov, route) / size**2, order_two(nn.Tanh(), mean, cov))


@each_route
@pytest.mark.parametrize(("mean", "std"), [(-40.0, 1.0), (0.0, 4.0), (0.0, 8.0)])
def test_the_exponential_is_log_normal(mean, std, route):
    found = order_two(cn.Elementwise(torch.exp), *pair([mean, mean], [std, std], 0.95), route)[0]
    expected = math.exp(2 * mean + std**2) * torch.expm1(std**2 * tensor([[1, 0.95], [0.95, 1]]))
    assert (found - expected).norm() < 5e-5 * expected.norm() and abs(found[0, 0] / expected[0, 0] - 1) < 1e-6


def bump(z):
    return torch.exp(-(((z - 2.2) / 0.001) ** 2) / 2)


@pytest.mark.parametrize(
    ("function", "mean", "std", "first", "second"),
    [
        (bump, 2.2, 0.001, 2**-0.5, 3**-0.5),
        (lambda z: (z - 5000).relu(), 5000.0, 2.0, 2 / math.sqrt(2 * math.pi), 2.0),
        (lambda z: z > 0.3, 0.3, 1e-4, 0.5, 0.5),
        (
            lambda z: z.abs().sqrt(),
            0.0,
            1e-6,
            1e-3 * 2**0.25 * math.gamma(0.75) / math.pi**0.5,
            1e-6 * (2 / math.pi) ** 0.5,
        ),
        (lambda z: (300 * z).cos(), 0.0, 2.0, 0.0, 0.5),
        (lambda z: z.cos(), 1e5, 3.0, math.cos(1e5) * math.exp(-4.5), (1 + math.cos(2e5) * math.exp(-18)) / 2),
    ],
    ids=["narrow bump", "far kink", "undeclared step", "cusp", "fast wave", "far wave"],
)
def test_structure_that_was_not_declared(function, mean, std, first, second):
    result = compute(cn.Elementwise(function), tensor([[mean]]), tensor([[[std**2]]]), 2, 0, 1, route="arrays")
    deviation = math.sqrt(second - first**2)
    assert result.shift.item() == pytest.approx(first, abs=1e-6 * deviation)
    assert result.values[1, 0].sqrt().item() == pytest.approx(deviation, rel=1e-6)


def test_a_steep_softplus_is_resolved():
    mean, cov = pair([0.3, -0.2], [1.0, 2.0], 0.5)
    steep = order_two(nn.Softplus(1e9), 1e-9 * mean, 1e-18 * cov)
    assert torch.allclose(1e18 * steep, order_two(nn.Softplus(), mean, cov), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "std"), [(torch.sin, 1e5), (lambda z: 1 / (z - 0.123), 1.0), (lambda z: (z * z / 4).exp(), 1.0)]
)
def test_what_cannot_be_resolved_is_refused(function, std):
    with pytest.raises(cn.CumulantNetError, match="too rough"):
        compute(cn.Elementwise(function), tensor([[0.0]]), tensor([[[std**2]]]), 2, 0, 1, route="arrays")


@each_route
def test_units_too_narrow_to_see_their_kink_get_a_lower_floor_or_are_refused(route):
    mean, cov = (part.float() for part in pair([0.0, 0.0], [1e-8, 1e-8], 0.5))
    found = order_two(nn.ReLU(), mean, cov, route)[0, 0, 1]
    assert found / 1e-16 == pytest.approx(ramp_covariance([(1, 0)], [0, 0], [1, 1], 0.5), rel=1e-4)
    with pytest.raises(cn.CumulantNetError, match="too narrow"):
        order_two(nn.ReLU(), mean, cov * 1e-18, route)
    with pytest.raises(cn.CumulantNetError, match="too narrow"):
        compute(nn.ReLU(), mean, cov, route=route)
    assert torch.allclose(order_two(nn.ReLU(), mean + 1, cov, route), cov, atol=0)
    assert torch.allclose(order_two(nn.Tanh(), mean, cov, route), cov, atol=0)


@pytest.mark.parametrize("module", [nn.ReLU(), nn.Tanh(), nn.ELU()], ids=str)
def test_both_routes_choose_the_same_length(module):
    generator, lengths = torch.Generator().manual_seed(0), set()
    for rank in (2, 3, 5, 10, 100):
        mean, factor = torch.randn(2, 12, rank + 1, dtype=torch.float64, generator=generator).split([1, rank], 2)
        mean, cov = mean[..., 0], factor @ factor.mT * 3 / rank
        compiled, host = (compute(module, mean, cov, 2, 0, 1, route=route) for route in ROUTES[:2])
        torch.testing.assert_close(tuple(compiled), tuple(host), atol=1e-11, rtol=0)
        lengths.add(host.hermite.shape[2])
    assert len(lengths) > 3


def test_the_torch_backend_does_not_import_numba():
    code = """
import sys, torch, cumulantnet as cn
for activation in (torch.nn.ReLU(), torch.nn.Tanh(), torch.nn.ELU(), cn.Elementwise(torch.abs)):
    model = cn.mlp([1, 4, 4, 1], activation, seed=0)
    cn.propagate(model, cn.Cumulants([0.], [[1.]]), 2, "torch").cov.sum().backward()
sys.exit("numba" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


SINGLE = [nn.ReLU(), nn.LeakyReLU(0.1), nn.Tanh(), nn.Sigmoid(), nn.GELU(), nn.SiLU(), nn.ELU(), nn.Softplus()]


@pytest.mark.parametrize("module", SINGLE, ids=str)
def test_vertices_in_single_precision(module):
    means, stds = torch.cartesian_prod(tensor([-4, -1, -0.2, 0, 0.5, 3]), torch.logspace(-4, 2, 19).double()).T
    mean, cov = means[:, None].float(), (stds**2)[:, None, None].float()
    single = compute(module, mean, cov, 2, 4, 1, route="device")
    double = compute(module, mean.double(), cov.double(), 2, 4, 1, route="device")
    size = (double.shift.abs() + double.values[1, 0].sqrt()).clamp(min=1)
    norms = stds[:, None] ** torch.arange(5)[:, None, None] / tensor([1, 1, 2, 6, 24]).sqrt()[:, None, None]
    assert ((single.shift - double.shift).abs() / size).max() < 2e-6
    assert ((single.values[0] - double.values[0]).abs() * norms / size).max() < 2e-6
    assert ((single.hermite[0] - double.hermite[0]).abs() / size[:, None]).max() < 2e-6
    assert (single.values[0, 1] - double.values[0, 1]).abs().max() < 1e-4


class WithoutFloat64(TorchDispatchMode):
    """The meta device, refusing float64 as Apple's does."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return result


@pytest.mark.parametrize("module", [nn.ReLU(), nn.Tanh(), cn.Polynomial([0, 1, 0.5])], ids=str)
def test_a_device_without_float64(module):
    model = cn.mlp([2, 3, 3, 1], module, seed=0, dtype=torch.float32).to("meta")
    x = cn.Cumulants(torch.zeros(2), torch.eye(2))
    with WithoutFloat64():
        cn.propagate(model, x, cn.Truncation(3, wide=True)).cov.sum().backward()
    assert model[0].weight.grad.is_meta


def test_what_close_pairs_keep_for_the_gradient_is_within_the_plan():
    model, kept = cn.mlp([1, 64, 64, 2], nn.ReLU(), seed=0, bias_std=0), {}
    x = cn.Cumulants(torch.linspace(-2, 2, 10)[:, None], torch.full((10, 1, 1), 100.0))

    def note(saved):
        kept[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        cn.propagate(model, x, 2, "torch")
    assert 10 * 64 * 64 * 4 < sum(kept.values()) < cn.plan(model, x, 2, backend="torch").peak_bytes
