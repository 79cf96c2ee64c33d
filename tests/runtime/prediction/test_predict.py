"""`predict` against closed forms and plain sampling."""

import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import cumulantnet as cn

F64 = torch.float64
NORMAL = torch.distributions.Normal(0.0, 1.0)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def normals(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def deep(inputs=6, width=16):
    return cn.mlp([inputs, width, width, width, 3], nn.ReLU(), seed=0, weight_std=1.4, bias_std=0.1)


@torch.no_grad()
def sampled(model, point, std, count):
    return torch.cat([model(point + std * normals(10_000, len(point), seed=seed)) for seed in range(count // 10_000)])


@pytest.mark.parametrize("tolerance", [0.05, 0.01])
@pytest.mark.parametrize("width", [1, 12])
def test_errors_are_honest_over_many_groups(tolerance, width):
    # The sum of `width` inputs is Gaussian, so the chance that it passes a threshold is known. Some chances are small.
    model = Function(lambda x: torch.from_numpy(x.numpy().sum(1, keepdims=True) > 0))  # no expansion reads NumPy
    thresholds = torch.linspace(-2.3, 2.3, 300)
    p = cn.predict(model, cn.noisy(thresholds[:, None].expand(-1, width) / width**0.5, 1), tolerance)
    chance = NORMAL.cdf(thresholds)
    error = (p.mean[:, 0] - chance).abs() / (chance * (1 - chance)).sqrt()
    assert (p.error <= tolerance).all()
    assert (error < 1.5 * tolerance).float().mean() > 0.95
    assert (error < 3 * p.error).float().mean() > 0.99
    assert (error / p.error).median() > 0.1


def test_one_hidden_layer_is_expanded_and_its_chances_sampled():
    model, point = cn.mlp([5, 30, 3], nn.ReLU(), seed=1, bias_std=0), normals(5)
    p, y = cn.predict(model, cn.noisy(point[None], 0.8), 0.004), sampled(model, point, 0.8, 400_000)
    assert p.method == ["order 2, which is exact here"] and p.error < 1e-4
    torch.testing.assert_close(p.mean[0], y.mean(0), atol=2e-3, rtol=0)
    torch.testing.assert_close(p.cov[0], y.T.cov(), atol=2e-3, rtol=0)
    assert ((p.probabilities[0] - y.argmax(1).bincount() / len(y)).abs() < 3 * p.probability_error[0]).all()


def test_a_wide_network_takes_order_three():
    model = deep(128, 128)
    p, y = cn.predict(model, cn.noisy(torch.zeros(1, 128), 1), 0.002), sampled(model, torch.zeros(128), 1, 400_000)
    assert p.method == ["order 3"]
    assert (p.mean[0] - y.mean(0)).norm() / y.var(0).sum().sqrt() < 0.004


def test_a_mixture_is_tried_where_order_three_falls_just_short():
    model = cn.mlp([64, 64, 64, 3], nn.ReLU(), seed=0, weight_std=1.4, bias_std=0.1)
    x, y = cn.noisy(torch.zeros(1, 64), 1), sampled(model, torch.zeros(64), 1, 1_000_000)
    p = cn.predict(model, x, 0.002)
    assert p.method == ["order 3 on a mixture of 9 components"]
    assert (p.mean[0] - y.mean(0)).norm() / y.var(0).sum().sqrt() < 2 * p.error
    mixture = cn.propagate(model, x, cn.Truncation(3, wide=True, components=9), "torch")
    torch.testing.assert_close(p.mean, mixture.mean, atol=1e-5, rtol=0)


def test_the_control_variate_has_no_bias():
    model, point = cn.mlp([20, 30, 30, 2], nn.Tanh(), seed=2, weight_std=1.5), normals(20)
    p = cn.predict(model, cn.noisy(point.expand(2, -1), 1.0), 0.002)
    y = sampled(model, point, 1.0, 1_000_000)
    assert any("control variate" in method for method in p.method)
    assert (p.mean.mean(0) - y.mean(0)).norm() / y.var(0).sum().sqrt() < 0.003


def test_quantiles_and_chances_of_a_linear_model():
    mean, cov = torch.tensor([[[0.0, 0.5]], [[1.0, 0.0]]]), torch.tensor([[1.0, 0.6], [0.6, 4.0]]).expand(2, 1, 2, 2)
    p = cn.predict(nn.Identity(), cn.Cumulants(mean, cov), 0.01)
    assert (p.error.shape, len(p.method), len(p.method[0])) == ((2, 1), 2, 1)
    levels = torch.tensor([0.05, 0.5, 0.99])
    true = mean + NORMAL.icdf(levels)[:, None, None, None] * torch.tensor([1.0, 2.0])
    assert ((p.quantile(levels) - true).abs() < 3 * p.quantile_error(levels)).all()
    assert p.quantile_error(levels).max() < 0.1 and p.quantile_error(1e-6).isinf().all()
    first = NORMAL.cdf((mean[..., 0] - mean[..., 1]) / math.sqrt(3.8))
    assert ((p.probabilities[..., 0] - first).abs() < 3 * p.probability_error[..., 0]).all()


def test_singular_and_reduced_inputs():
    data = normals(500, 3) @ normals(3, 8, seed=1)
    model = Function(torch.clone)
    for x in (cn.estimate(data).cumulants, cn.estimate(data, rank=2).cumulants):
        p = cn.predict(model, x, 0.005)
        assert (p.mean - x.mean).norm() < 0.01 * x.cov[0].trace().sqrt()
        assert (p.cov - x.cov).norm() < 0.03 * x.cov.norm()


def test_an_image_too_large_for_a_covariance_or_for_sobol():
    p = cn.predict(Function(lambda x: x.mean((2, 3)) * 100), cn.noisy(torch.ones(1, 3, 100, 100), 1), 0.1)
    assert (p.mean - 100).abs().max() < 0.3 and (p.cov[0] - torch.eye(3)).abs().max() < 0.3


@pytest.mark.parametrize("draw", [torch.randn_like, lambda x: torch.randn(1)], ids=["each sample", "each call"])
def test_a_random_model_leaves_the_global_state_alone(draw):
    model, x = Function(lambda x: x + draw(x)), cn.noisy(torch.zeros(1, 1), 0)
    before = torch.get_rng_state()
    p, again = cn.predict(model, x, 0.04), cn.predict(model, x, 0.04)
    assert p.mean.abs() < 3 * p.error <= 0.12 and abs(p.cov - 1) < 0.2
    assert abs(p.quantile(0.9) - 1.28) < 0.2
    assert torch.equal(p.mean, again.mean) and torch.equal(before, torch.get_rng_state())
    assert not torch.equal(p.mean, cn.predict(model, x, 0.04, seed=1).mean)


def test_a_point_is_evaluated():
    model, points = deep().double(), normals(2, 6).double()
    p = cn.predict(model, cn.noisy(points, [[0], [1]]))
    torch.testing.assert_close(p.mean[0], model(points[0]))
    assert p.error[0] == 0 and not p.cov[0].any() and p.probabilities[0].max() == 1 and p.cov[1].all()


def test_quantiles_are_those_of_the_model_as_it_was():
    model, x = deep(), cn.noisy(normals(1, 6), 0.5)
    expected, later = cn.predict(model, x).quantile(0.3), cn.predict(model, x)
    model[-1].bias.data += 5
    x.mean.add_(1)
    assert torch.equal(later.quantile(0.3), expected)
    assert torch.equal(pickle.loads(pickle.dumps(later)).quantile(0.3), expected)


def test_a_missed_tolerance_is_refused():
    with pytest.raises(cn.AccuracyError, match=r"error is 0\.00[1-9]\d* by 2,000 quasi-random .* max_samples=2,000"):
        cn.predict(deep(), cn.noisy(normals(1, 6), 1), 1e-4, max_samples=2000)


def test_noise_that_float32_would_lose_is_kept():
    p = cn.predict(Function(lambda x: x + 1000), cn.noisy(torch.zeros(1, 1), 1e-5))
    assert p.cov.item() == pytest.approx(1e-10, rel=0.05)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(3, 1), {}, "fails on samples of shape"),
        (nn.BatchNorm1d(2), {}, "model.eval"),
        (Function(lambda x: x - x.mean(0)), {}, "other samples"),
        (Function(lambda x: (x, x.sum())), {}, "one part a sample"),
        (Function(torch.log), {}, "NaN"),
        ("relu", {}, "torch.nn.Module"),
        (nn.ReLU(), {"tolerance": 0}, "tolerance"),
        (nn.ReLU(), {"tolerance": math.nan}, "tolerance"),
        (nn.ReLU(), {"seed": -1}, "seed"),
        (nn.ReLU(), {"max_samples": 10}, "max_samples"),
        (nn.ReLU(), {"x": torch.zeros(1, 2)}, "cn.noisy"),
        (nn.ReLU(), {"x": cn.Cumulants([0.0], [[1.0]], [[[1.0]]])}, "no distribution"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(cn.CumulantNetError, match=message):
        cn.predict(model, **{"x": cn.noisy(torch.ones(1, 2), 1), **options})


def test_nothing_is_compiled():
    program = """
import sys, torch, cumulantnet as cn
model = cn.mlp([128] * 4 + [3], torch.nn.ReLU(), seed=0)
assert cn.predict(model, cn.noisy(torch.zeros(1, 128), 1), 0.001).method == ["order 3"]
assert not {"numba", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
