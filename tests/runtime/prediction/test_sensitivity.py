"""Sobol indices and Shapley effects, against quadrature and closed forms."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from quadrature_oracle import hidden_covariance
from torch import distributions as dist
from torch import nn
from torch.testing import assert_close

import cumulantnet as cn
from cumulantnet import plots

MEAN = np.array([0.3, -0.5, 0.1])
COVARIANCES = {
    "independent": np.diag([1.0, 0.02, 2.0]),
    "correlated": np.array([[1.0, 0.7, -0.3], [0.7, 0.8, 0.1], [-0.3, 0.1, 1.5]]),
    "singular": np.array([[1.0, 2.0, 0.5], [2.0, 4.0, 1.0], [0.5, 1.0, 1.0]]),
}
PHI = {"relu": lambda z: np.maximum(z, 0), "tanh": np.tanh, "elu": lambda z: np.where(z > 0, z, np.expm1(z))}


def by_quadrature(model, phi, cov):
    first, bias, last, _ = (p.detach().numpy() for p in model.parameters())
    std = np.sqrt((first @ cov @ first.T).diagonal())

    @functools.cache
    def closed(known):
        shared = cov[:, known] @ np.linalg.pinv(cov[np.ix_(known, known)]) @ cov[known, :] if known else 0 * cov
        return (last @ hidden_covariance(phi, first @ MEAN + bias, std, first @ shared @ first.T) @ last.T).diagonal()

    whole, shapley = closed((0, 1, 2)), np.zeros((3, len(last)))
    for order in itertools.permutations(range(3)):
        shapley[list(order)] += np.diff([closed(tuple(sorted(order[:n]))) for n in range(4)], axis=0) / 6
    totals = [whole - closed(tuple({0, 1, 2} - {i})) for i in range(3)]
    return [torch.tensor((np.array(each) / whole).T) for each in ([closed((i,)) for i in range(3)], totals, shapley)]


@pytest.mark.parametrize("cov", COVARIANCES.values(), ids=COVARIANCES)
@pytest.mark.parametrize("activation", PHI)
def test_one_hidden_layer_is_exact_and_sampling_agrees(activation, cov):
    model = cn.mlp([3, 6, 2], activation, seed=1, weight_std=1.5, dtype=torch.float64)
    expected = by_quadrature(model, PHI[activation], cov)
    exact = cn.sensitivity(model, cn.Cumulants(MEAN, cov))
    assert_close([exact.first, exact.total, exact.shapley], expected, atol=1e-6, rtol=0)
    assert exact.error == 0 and "diagrams" in exact.method
    sampled = cn.sensitivity(lambda x: model(x).numpy(), cn.Cumulants(MEAN, cov), 0.005)
    assert "samples" in sampled.method and 0 < sampled.error <= 0.005 and sampled.shapley_error <= sampled.error
    assert_close([sampled.first, sampled.total, sampled.shapley], expected, atol=3 * sampled.error, rtol=0)


def ishigami(x):
    return x[:, 0].sin() + 7 * x[:, 1].sin() ** 2 + 0.1 * x[:, 2] ** 4 * x[:, 0].sin()


CUBE = dist.Uniform(-math.pi * torch.ones(3), math.pi)
FIRST, TOTAL = torch.tensor([[0.313905, 0.442411, 0]]), torch.tensor([[0.557589, 0.442411, 0.243684]])


def test_ishigamis_indices_are_within_three_errors_for_95_seeds_in_100():
    results = [cn.sensitivity(ishigami, CUBE, seed=seed) for seed in range(100)]
    misses = [max((s.first - FIRST).abs().max(), (s.total - TOTAL).abs().max()) / s.error for s in results]
    assert sum(miss <= 3 for miss in misses) >= 95 and max(s.error for s in results) <= 0.02
    assert np.median(misses) > 0.3  # nor are the errors idly large
    assert_close(results[0].shapley, (FIRST + TOTAL) / 2, atol=3 * results[0].error, rtol=0)


def test_groups_and_names():
    s = cn.sensitivity(ishigami, CUBE, 0.005, names=["a", "$b$", "c"], groups={"outer": ["a", 2]})
    assert s.names == ("outer", "$b$") and "outer" in repr(s)
    assert_close((s.first, s.total), (TOTAL[:, :2],) * 2, atol=3 * s.error, rtol=0)
    ax = plots.sensitivity(s, shapley=True)
    assert [bar.get_width() for bar in ax.patches[:2]] == s.first[0].tolist()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["outer", r"\$b\$"]


def test_named_arguments_of_any_law():
    given = {"pair": cn.Cumulants([0.0, 0], [[1, 0.5], [0.5, 1]]), "count": dist.Poisson(2.0), "gain": 3.0}
    s = cn.sensitivity(lambda pair, count, gain: (gain * count, pair.sum(1) + count), given, 0.01)
    assert s.names == ("pair[0]", "pair[1]", "count")
    expected = torch.tensor([[[0, 0, 5], [2.25, 2.25, 2]], [[0, 0, 5], [0.75, 0.75, 2]]]).double() / 5
    assert_close(torch.stack([s.first, s.total]), expected, atol=3 * s.error, rtol=0)


def test_a_linear_model_and_a_constant_output():
    model = nn.Linear(3, 2, dtype=torch.float64)
    model.weight.data = torch.tensor([[1.0, 2, 3], [0, 0, 0]]).double()
    s = cn.sensitivity(model, cn.noisy([[0.0, 0, 0]], [2, 1, 0]))
    assert_close([s.first, s.total, s.shapley], [torch.tensor([[0.5, 0.5, 0], [0, 0, 0]]).double()] * 3)


@pytest.mark.parametrize(
    ("model", "x", "options", "words"),
    [
        (ishigami, dist.Dirichlet(torch.ones(3)), {}, "depend on each other"),
        (ishigami, cn.noisy(torch.ones(2, 3), 1), {}, "one Gaussian"),
        (nn.Dropout(), CUBE, {}, "random numbers"),
        (ishigami, CUBE, {"groups": [[0, 1], [1]]}, "shares an input"),
        (ishigami, CUBE, {"groups": [["y"]]}, "x0, x1, x2"),
        (ishigami, CUBE, {"tolerance": 1e-5, "max_samples": 10_000}, "is missed"),
        (lambda x: x.log(), CUBE, {}, "NaN"),
    ],
)
def test_refusals(model, x, options, words):
    with pytest.raises(cn.CumulantNetError, match=words):
        cn.sensitivity(model, x, **options)
