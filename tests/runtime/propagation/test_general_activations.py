"""Propagation through activations that are not polynomials, against quadrature and sampling."""

import functools

import numpy as np
import pytest
import torch
from example_models import Custom, ResidualNet, randomised
from torch import nn

import cumulantnet as cn

NAMED = [
    nn.ReLU(),
    nn.LeakyReLU(0.1),
    nn.GELU(),
    nn.SiLU(),
    nn.Tanh(),
    nn.Sigmoid(),
    nn.Softplus(2),
    nn.ELU(0.5),
]
WRAPPED = [cn.Elementwise(torch.abs, [0.0]), cn.Elementwise(nn.functional.hardtanh, [-1.0, 1.0])]
each_activation = pytest.mark.parametrize("activation", NAMED + WRAPPED, ids=lambda a: str(a)[:20])

NODES, WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(10))


def normal_rule(breaks):
    """Nodes and weights for a standard normal, in panels that also end at `breaks` (..., count)."""
    even = torch.linspace(-7, 7, 7, dtype=torch.float64).expand(*breaks.shape[:-1], -1)
    ends = torch.cat([even, breaks.nan_to_num().clamp(-7, 7)], -1).sort().values[..., None]
    halves = ends.diff(dim=-2) / 2
    nodes = (ends[..., :-1, :] + halves * (NODES + 1)).flatten(-2)
    return nodes, (halves * WEIGHTS).flatten(-2) * torch.exp(-(nodes**2) / 2) / (2 * np.pi) ** 0.5


def quadrature(activation, mean, cov):
    """Mean and covariance of activation(z): over z_r, and within that over z_s given z_r."""
    breaks = torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64)
    std = cov.diagonal().sqrt()
    first, second = torch.empty_like(mean), torch.empty_like(cov)
    for r in range(len(mean)):
        slope, centre = (cov[r, r:] / std[r])[:, None], mean[r:, None]
        spread = (std[r:, None] ** 2 - slope**2).clamp(min=0).sqrt()
        own = ((breaks - mean[r]) / std[r]).expand(len(slope), -1)
        u, outer = normal_rule(torch.cat([own, (breaks - centre) / slope], -1))
        given = (centre + slope * u)[..., None]
        v, inner = normal_rule((breaks - given) / spread[..., None])
        conditional = (inner * activation(given + spread[..., None] * v)).sum(-1)
        weighted = outer * activation(mean[r] + std[r] * u)
        first[r] = weighted[0].sum()
        second[r, r:] = second[r:, r] = (weighted * conditional).sum(-1)
    return first, second - torch.outer(first, first)


def gaussian(width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    factor = torch.randn(width, 2 * width, generator=generator, dtype=torch.float64) / (2 * width) ** 0.5
    return torch.randn(width, generator=generator, dtype=torch.float64) / 2, factor @ factor.T


def network(widths, activation):
    return cn.mlp(widths, activation, seed=0, weight_std=1.4, dtype=torch.float64)


def relative_error(result, expected):
    return float((result.detach() - expected).norm() / expected.norm())


@each_activation
@pytest.mark.parametrize(("inputs", "units"), [(8, 12), (2, 50)])
def test_one_layer_matches_quadrature(activation, inputs, units):
    model = network([inputs, units, 3], activation).requires_grad_(False)
    (mean, cov), weight, readout = gaussian(inputs), model[0].weight, model[2].weight
    expected_mean, expected_cov = quadrature(activation, model[0](mean), weight @ cov @ weight.T)
    for backend in ["torch"] if activation in WRAPPED else ["torch", "numba"]:
        hidden, output = cn.propagate_layers(model, cn.Cumulants(mean, cov), backend=backend)
        assert relative_error(hidden.after.mean, expected_mean) < 1e-6
        assert relative_error(hidden.after.cov, expected_cov) < 1e-4
        assert relative_error(output.after.mean, model[2](expected_mean)) < 1e-6
        assert relative_error(output.after.cov, readout @ expected_cov @ readout.T) < 1e-4


@each_activation
@pytest.mark.parametrize("order", [2, 3])
def test_zero_variance_is_the_forward_pass(activation, order):
    model, mean = network([3, 4, 4, 2], activation), gaussian(3)[0]
    cov = torch.zeros(3, 3, dtype=torch.float64, requires_grad=True)
    result, expected = cn.propagate(model, cn.Cumulants(mean, cov), order, "torch"), model(mean)
    torch.testing.assert_close(result.mean, expected)
    assert result[order].abs().max() < 1e-20
    ours = torch.autograd.grad(result.mean.sum(), model[0].weight, retain_graph=True)
    torch.testing.assert_close(ours, torch.autograd.grad(expected.sum(), model[0].weight))
    slope = torch.autograd.functional.jacobian(model, mean).sum(0)
    torch.testing.assert_close(torch.autograd.grad(result.cov.sum(), cov)[0], torch.outer(slope, slope))


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_far_tails_and_perfect_correlations(activation, dtype):
    mean = torch.tensor([0.0, 0.0, 0.3, 50.0, -50.0], dtype=torch.float64)
    direction = torch.tensor([1.0, -1.0, 2.0, 1.0, -1.0], dtype=torch.float64)
    cov = torch.outer(direction, direction)
    expected_mean, expected_cov = quadrature(activation, mean, cov)
    model = nn.Sequential(nn.Linear(5, 5, dtype=dtype), activation)
    model[0].weight.data, model[0].bias.data = torch.eye(5, dtype=dtype), torch.zeros(5, dtype=dtype)
    result = cn.propagate(model, cn.Cumulants(mean, cov))
    assert result.cov.dtype == dtype
    assert relative_error(result.mean, expected_mean) < 1e-6
    assert relative_error(result.cov, expected_cov) < 1e-4
    assert torch.autograd.grad(result.mean.sum() + result.cov.sum(), model[0].weight)[0].isfinite().all()


@pytest.mark.filterwarnings("ignore::cumulantnet.CumulantNetWarning")
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh(), WRAPPED[1]], ids=["relu", "tanh", "hardtanh"])
@pytest.mark.parametrize("order", [2, 3, 4])
def test_gradients_match_finite_differences(activation, order):
    model, cumulants = network([4, 3, 3, 2], activation), cn.Cumulants(*gaussian(4))

    def total():
        result = cn.propagate(model, cumulants, order, "torch")
        return sum(result[n].sin().sum() for n in range(1, order + 1))

    generator = torch.Generator().manual_seed(0)
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(total(), parameters), strict=True):
        direction = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
        with torch.no_grad():
            parameter += 1e-6 * direction
            ahead = total()
            parameter -= 2e-6 * direction
            behind = total()
            parameter += 1e-6 * direction
        assert float((gradient * direction).sum()) == pytest.approx(float(ahead - behind) / 2e-6, rel=1e-5, abs=1e-8)


@pytest.mark.parametrize("order", [3, 4])
def test_higher_cumulants_of_independent_units_are_exact(order):
    mean, std = torch.tensor([[0.3, -0.5], [1.0, 1.5]], dtype=torch.float64)
    u, weights = normal_rule((-mean / std)[:, None])
    values = torch.relu(mean[:, None] + std[:, None] * u)
    centred = values - (weights * values).sum(1, keepdim=True)
    moment = {n: (weights * centred**n).sum(1) for n in (2, 3, 4)}
    expected = torch.zeros((2,) * order, dtype=torch.float64)
    expected[(torch.arange(2),) * order] = moment[3] if order == 3 else moment[4] - 3 * moment[2] ** 2
    result = cn.propagate(nn.ReLU(), cn.Cumulants(mean, torch.diag(std**2)), order, "torch")
    assert relative_error(result[order], expected) < 1e-6


def sampled_errors(model, shape, order):
    """The output's errors against 400,000 samples through the model's own forward."""
    mean, cov = gaussian(int(np.prod(shape)))
    noise = torch.randn(400_000, len(mean), generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    with torch.no_grad():
        inputs = (mean + noise @ torch.linalg.cholesky(cov).T).reshape(-1, *shape)
        outputs = torch.cat([model(chunk) for chunk in inputs.split(4096)])
        result = cn.propagate(model, cn.Cumulants(mean, cov), order, "torch", input_shape=shape, allow_invalid=True)
    spread = outputs.T.cov()
    return float((result.mean - outputs.mean(0)).norm() / spread.trace().sqrt()), relative_error(result.cov, spread)


CONVOLUTIONAL = nn.Sequential(
    nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.GELU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(3, 3)
)


@pytest.mark.parametrize(
    ("model", "shape"),
    [(CONVOLUTIONAL, (1, 3, 3)), (Custom(lambda self, x: x + self.b(self.a(x).relu())), (4,))],
)
def test_models_with_one_activation_agree_with_sampling(model, shape):
    mean_error, cov_error = sampled_errors(randomised(model), shape, 2)
    assert mean_error < 0.005 and cov_error < 0.01  # three times the noise of the samples


@functools.cache
def residual_errors(seed):
    model = randomised(ResidualNet(), seed)
    return [sampled_errors(model, (1, 4, 4), order) for order in (2, 3)]


def test_a_deep_residual_network_is_near_its_samples():
    second, third = residual_errors(0)
    assert max(third[0], second[0]) < 0.1 and third[1] < second[1] < 0.2


OVERSHOOTS = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="the last ReLU sees a skewness of 6, and the mean's series overshoots"
)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=OVERSHOOTS), 1, 2, 3])
def test_a_deep_residual_network_improves_with_the_order(seed):
    second, third = residual_errors(seed)
    assert third[0] < second[0] and third[1] < second[1]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU(), WRAPPED[0]], ids=["relu", "gelu", "abs"])
def test_training_on_statistics_classifies_samples(activation):
    task = cn.tasks.xor()
    samples, labels = task.sample(20_000, 0)
    accuracies = []
    for seed in range(3):  # a single run may end in a local minimum
        model = cn.mlp([2, 10, 1], activation, seed=seed, dtype=torch.float64)
        history = cn.fit(model, task.components, steps=200, lr=0.02)
        outputs = model(torch.from_numpy(samples).double()).detach().numpy()[:, 0]
        assert history.loss[-1] == pytest.approx(np.mean((outputs - labels) ** 2), rel=0.05)
        accuracies.append(cn.tasks.accuracy(model, samples, labels))
    assert np.median(accuracies) > 0.9
