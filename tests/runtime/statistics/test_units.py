"""Columns in unlike units must not change what the commands and the report find."""

import numpy as np
import pytest
import torch

import cumulantnet as cn
from cumulantnet.cli import main
from cumulantnet.runtime.statistics.estimation.units import estimate_in_units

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
    stats = estimate_in_units(torch.from_numpy(UNITS), samples, labels, order=3, rank=rank)
    centred = samples[labels == 1] - samples[labels == 1].mean(0)
    third = np.einsum("ni,nj,nk->ijk", centred, centred, centred) / len(centred)
    sizes = np.einsum("i,j,k->ijk", UNITS, UNITS, UNITS)
    np.testing.assert_allclose(stats.cumulants.mean[1], samples[labels == 1].mean(0))
    np.testing.assert_allclose(stats.cumulants[3][1].numpy() / sizes, third / sizes, atol=1e-12)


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
