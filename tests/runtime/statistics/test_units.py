"""Columns in unlike units must not change what the commands and the report find."""

import numpy as np
import pytest
import scipy.stats
import torch

import cumulantnet as cn
from cumulantnet.cli import main

UNITS = np.array([1e-3, 2e-3, 1, 50, 1e4, 7])


@pytest.fixture(scope="module")
def table():
    """XOR in the first two columns, three copies of one noise, and a constant."""
    samples, labels = cn.tasks.xor().sample(600, seed=0)
    generator = np.random.default_rng(0)
    noise = generator.normal(size=(600, 1)) + 0.1 * generator.normal(size=(600, 3))
    return np.column_stack([samples, noise, np.ones(600)]), labels


@pytest.mark.parametrize("rank", [None, 6])
def test_cumulants_come_back_in_the_units_of_the_samples(table, rank):
    samples, labels = table[0] * UNITS, table[1]
    stats = cn.estimate(samples, labels, units=UNITS, order=3, rank=rank)
    centred = samples[labels == 1] - samples[labels == 1].mean(0)
    third = np.einsum("ni,nj,nk->ijk", centred, centred, centred) / len(centred)
    sizes = np.einsum("i,j,k->ijk", UNITS, UNITS, UNITS)
    np.testing.assert_allclose(stats.cumulants.mean[1], samples[labels == 1].mean(0))
    np.testing.assert_allclose(stats.cumulants[3][1].numpy() / sizes, third / sizes, atol=1e-12)


@pytest.mark.parametrize("width", [6, 50])
@pytest.mark.parametrize("draw", ["normal", "exponential", "uniform", "flags"])
def test_directions_and_mixtures_do_not_depend_on_the_units(width, draw):
    generator, labels = np.random.default_rng(0), np.arange(400) % 2
    rows = generator.random((400, width)).round() if draw == "flags" else getattr(generator, draw)(size=(400, width))
    rows[:, :3] = generator.normal(size=(400, 3)) / 10 + labels[:, None] / 3
    units = np.where(np.arange(width) < 3, 1e-3, 1)
    for options in ({"rank": 2}, {"components": 2})[: 1 + (width == 6)]:
        plain, other = (
            cn.estimate(rows * unit, labels, **options).cumulants.mean.numpy() / unit for unit in (units**2, units)
        )
        torch.testing.assert_close(other, plain)
        assert (other[-1] - other[0])[:3].mean() > 0.25
    parts = [cn.estimate(rows[half] * units, labels[half]) for half in np.split(np.arange(400), 2)]
    torch.testing.assert_close(
        cn.merge(parts, rank=2).cumulants.mean, cn.estimate(rows * units, labels, rank=2).cumulants.mean
    )


@pytest.mark.parametrize("change", [lambda x: x, lambda x: 255 - 255 * x, lambda x: x - x.mean(0)])
def test_pixels_keep_their_common_scale(change, tmp_path):
    samples, labels = cn.tasks.digits().train
    samples, expected = change(samples), cn.estimate(change(samples), labels, rank=5, units=1).cumulants.mean
    torch.testing.assert_close(cn.estimate(samples, labels, rank=5).cumulants.mean, expected)
    cn.estimate(samples, labels).save(tmp_path / "stats", confidential=True)
    torch.testing.assert_close(cn.merge([cn.load(tmp_path / "stats")], rank=5).cumulants.mean, expected)


@pytest.mark.parametrize("noise", [0, 1])
def test_wide_data_gets_the_directions_of_its_singular_values(noise, tmp_path):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(40, 3)) @ generator.normal(size=(3, 800)) + noise * generator.normal(size=(40, 800))
    cn.estimate(rows, rank=3).save(tmp_path / "stats", confidential=True)
    stats, std = cn.load(tmp_path / "stats"), rows.std(0)
    directions = np.linalg.svd((rows - rows.mean(0)) / std, full_matrices=False)[2][:3]
    np.testing.assert_allclose(np.abs(directions / std @ stats.subspace.basis.numpy()), np.eye(3), atol=1e-9)
    np.testing.assert_allclose(stats.cumulants.cov[0], np.cov(rows.T, bias=True), atol=1e-9)


@pytest.mark.parametrize("rank", [None, 2])
def test_a_tiny_column_keeps_its_digits_in_float32_files_and_in_draws(rank, tmp_path):
    rows = np.random.default_rng(0).exponential(size=(2000, 2)) @ [[1, 1], [0, 1]] * [1e-20, 1e3]
    cn.estimate(rows, order=4, rank=rank).save(tmp_path / "stats", torch.float32)
    stats = cn.load(tmp_path / "stats")
    kurtosis = stats.cumulants[4][0, 0, 0, 0, 0] / stats.cumulants.cov[0, 0, 0] ** 2
    assert kurtosis.item() == pytest.approx(scipy.stats.kurtosis(rows[:, 0]), rel=1e-5)
    drawn = cn.sample(stats.truncated(2), 20_000)[0].numpy()
    np.testing.assert_allclose(np.cov(drawn.T), np.cov(rows.T), rtol=0.05)


def test_estimate_keeps_small_columns_in_its_subspace(table, tmp_path):
    samples, labels = table[0] * UNITS, table[1]
    np.savez(tmp_path / "data.npz", x=samples, label=labels)
    assert main(["estimate", str(tmp_path / "data.npz"), "--rank", "3", "--out", str(tmp_path / "stats")]) == 0
    expected = [np.cov(samples[labels == k, :2].T, bias=True) for k in (0, 1)]
    np.testing.assert_allclose(cn.load(tmp_path / "stats").cumulants.cov[:, :2, :2], expected, rtol=0.02)


def test_an_explanation_does_not_depend_on_the_units(table):
    samples, labels = table
    model = cn.mlp([6, 10, 1], seed=0, dtype=torch.float64)
    cn.fit(model, cn.estimate(samples, labels, 4), steps=200, lr=2e-2, backend="torch")
    with torch.no_grad():
        model[0].weight[:, 4] = 0
        plain = cn.explain(model, samples, labels, order=2, rank=3, components=2)
        model[0].weight /= torch.from_numpy(UNITS)
    scaled = cn.explain(model, samples * UNITS, labels, order=2, rank=3, components=2)
    assert scaled.separated_by == plain.separated_by == "covariance"
    for name, description in plain.descriptions.items():
        assert scaled.descriptions[name].loss == pytest.approx(description.loss, rel=1e-6)
