"""What is prepared from an input never outlives a change of it."""

import numpy as np
import pytest
import torch
from finite_oracle import assert_close
from torch import nn

import cumulantnet as cn
from cumulantnet.runtime.statistics import changes

CHANGES = {
    "in place": lambda tensor: tensor.mul_(2),
    "data": lambda tensor: tensor.data.mul_(2),
    "new data": lambda tensor: setattr(tensor, "data", 2 * tensor),
    "numpy": lambda tensor: np.multiply(tensor.numpy(), 2, out=tensor.numpy()),
}


def estimated(rank=None):
    return cn.estimate(np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 2, rank=rank)


def assert_follows(model, x):
    """The model is in float32 and the input in float64, so a converted copy is kept."""
    weight, out = model.weight.detach().double(), cn.propagate(model, x, backend="torch")
    assert_close([out.mean.double(), out.cov.double()], [x.mean @ weight.T, weight @ x.cov @ weight.T], 1e-5)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(changes, "_ALWAYS_READ_BYTES", 0)
    return nn.Linear(4, 3, bias=False)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("order", [1, 2])
def test_a_change_of_the_users_tensor_shows(change, order, model):
    given = [torch.ones(4).double(), torch.eye(4).double()]
    x = cn.Cumulants(*given)
    cn.propagate(model, x, backend="torch")
    CHANGES[change](given[order - 1])
    assert_follows(model, x)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("held_meanwhile", [False, True])
def test_a_change_of_an_estimate_shows(change, held_meanwhile, model):
    x = cn.Cumulants._trusted([form.clone() for form in estimated().cumulants])
    cov = x.cov if held_meanwhile else None
    for _ in range(2):
        cn.propagate(model, x, backend="torch")
    assert (1 in x._sealed) != held_meanwhile
    CHANGES[change](x.cov if cov is None else cov)
    assert_follows(model, x)


def test_an_array_that_was_taken_earlier_still_reaches_the_result(model):
    x = cn.Cumulants._trusted([form.clone() for form in estimated().cumulants])
    array = x.cov.numpy()
    for _ in range(2):
        cn.propagate(model, x, backend="torch")
    array *= 3
    assert_follows(model, x)


def test_a_change_of_the_residual_shows(model):
    stats = estimated(rank=2)
    cn.propagate(model, stats.cumulants, backend="torch")
    stats.subspace.residual.data.mul_(5)
    assert_follows(model, stats.cumulants)
