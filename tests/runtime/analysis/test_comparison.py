import numpy as np
import pytest
import torch
from example_models import ResidualNet, randomised
from torch import nn

import cumulantnet as cn
from cumulantnet.runtime.analysis import comparison

GAUSSIAN = cn.Cumulants([0.3, -0.2, 0.0], [[1, 0.4, 0], [0.4, 2, 0.1], [0, 0.1, 0.5]])


def network(*widths, activation=None):
    return cn.mlp(widths, activation or nn.ReLU(), seed=0, weight_std=1.4, dtype=torch.float64)


def skewed(count, *shape):
    return np.random.default_rng(0).exponential(size=(count, *shape))


def test_an_exact_layer_is_within_noise_and_a_later_one_is_not():
    result = cn.compare(network(3, 6, 6, 6, 2), GAUSSIAN, count=200_000)
    first, *_, last = result.layers
    assert [layer.name for layer in result.layers] == [*(f"layer {n} (ReLU)" for n in (1, 3, 5)), "output"]
    assert first.mean_error < 3 * first.mean_standard_error
    assert first.cov_error < 3 * first.cov_standard_error
    assert last is result.output and last.cov_error > 5 * last.cov_standard_error
    table = str(result).splitlines()
    assert "200,000" in table[0] and table[-2].split()[:2] == ["output", f"{last.mean_error:.2e}"]


def test_standard_errors_match_the_spread_over_seeds():
    runs = [cn.compare(network(3, 6, 4), GAUSSIAN, count=2000, seed=seed).output for seed in range(100)]
    for error, standard_error in (("mean_error", "mean_standard_error"), ("cov_error", "cov_standard_error")):
        squares = np.mean([(getattr(run, error) / getattr(run, standard_error)) ** 2 for run in runs])
        assert squares == pytest.approx(1, abs=0.4)


def test_streamed_moments_of_sorted_data_with_an_offset(monkeypatch):
    monkeypatch.setattr(comparison, "_PUSHED_ENTRIES", 90)
    data = np.sort(skewed(500, 3), axis=0) + 1e4
    layer = cn.compare(nn.Identity(), data).output
    centred = data - data.mean(0)
    products = centred[:, :, None] * centred[:, None, :]
    np.testing.assert_allclose(layer.sampled.mean, data.mean(0))
    np.testing.assert_allclose(layer.sampled.cov, products.mean(0))
    np.testing.assert_allclose(layer.standard_errors[0], data.std(0, ddof=1) / 500**0.5)
    np.testing.assert_allclose(layer.standard_errors[1], products.std(0, ddof=1) / 500**0.5)


def test_enough_input_orders_remove_the_error():
    model, data = network(3, 5, 2, activation=cn.Quadratic(0.5)), skewed(1000, 3)
    assert cn.compare(model, data).output.cov_error > 0.05
    assert cn.compare(model, data, input_order=4).output.cov_error < 1e-10
    by_class = cn.estimate(data, data[:, 0] > 1, order=4)
    assert cn.compare(model, by_class, samples=data).output.cov_error < 1e-10


def test_mixtures_are_drawn_by_weight():
    groups = cn.Cumulants([[2.0, 0, 0], [-1, 1, 0]], torch.stack([torch.eye(3), 0.2 * torch.eye(3)]))
    for source in (cn.Statistics(groups, [0.1, 0.9], [0, 1]), groups):
        output = cn.compare(network(3, 6, 2).float(), source, count=50_000).output
        assert output.mean_error < 4 * output.mean_standard_error
        assert output.cov_error < 4 * output.cov_standard_error


def test_images_give_their_own_shape():
    model, images = randomised(ResidualNet()), torch.from_numpy(skewed(300, 1, 4, 4))
    result = cn.compare(model, images)
    assert len(result.layers) == 4
    torch.testing.assert_close(result.output.sampled.mean, model(images).mean(0))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (cn.estimate(skewed(50, 3), order=3), {}, "samples="),
        (GAUSSIAN, {"count": 1}, "count"),
        (GAUSSIAN, {"truncation": 1}, "order 2 or more"),
        (GAUSSIAN, {"input_order": 3}, "input_order"),
        (GAUSSIAN, {"samples": skewed(50, 4)}, "3 features"),
        (GAUSSIAN, {"samples": np.full((50, 3), np.nan)}, "NaN"),
        (skewed(50, 3), {"count": 20}, "count"),
        (skewed(3, 3), {}, "at least 10"),
        ("xor", {}, "array of real numbers"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(cn.CumulantNetError, match=message):
        cn.compare(network(3, 4, 2), source, **options)
