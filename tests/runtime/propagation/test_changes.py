"""What is prepared from an input never outlives a change of it."""

import numpy as np
import pytest
import torch
from finite_oracle import assert_close
from torch import nn

import cumulantnet as cn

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
def model():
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
    x = estimated().cumulants
    cov = x.cov if held_meanwhile else None
    for _ in range(2):
        cn.propagate(model, x, backend="torch")
    assert x.storage.is_private != held_meanwhile
    CHANGES[change](x.cov if cov is None else cov)
    assert_follows(model, x)


def test_an_array_that_was_taken_earlier_still_reaches_the_result(model):
    x = estimated().cumulants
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


EDITS = {
    "mean": lambda stats: stats.cumulants.mean.add_(1),
    "cov": lambda stats: stats.cumulants.cov.mul_(2),
    "truncated": lambda stats: stats.truncated(2).cumulants.cov.mul_(2),
    "targets": lambda stats: stats.targets.add_(1),
    "weights": lambda stats: stats.weights[0].mul_(3),
    "labels": lambda stats: stats.labels.fill(0),
    "centre": lambda stats: stats.subspace and stats.subspace.centre.add_(1),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("is_regression", [False, True])
def test_changed_statistics_give_the_loss_of_what_they_show(edit, rank, is_regression):
    rows, model = np.random.default_rng(0).normal(size=(60, 5)), cn.mlp([4, 1], nn.ReLU())
    outcome = {"targets": rows[:, 4]} if is_regression else {"labels": np.arange(60) % 2}
    stats = cn.estimate(rows[:, :4], order=3, rank=rank, **outcome)
    cn.loss(model, stats, 2, backend="torch")
    EDITS[edit](stats)
    found = cn.loss(model, stats, 2, backend="torch").item()
    weight, bias = (parameter.detach().double() for parameter in model.parameters())
    errors = (stats.cumulants.mean @ weight.T + bias - stats.targets).square() + stats.cumulants.cov @ weight[
        0
    ] @ weight.T
    if is_regression:
        errors += stats.joint.cov[:, 4, 4:] - 2 * stats.joint.cov[:, 4, :4] @ weight.T
    assert stats.weights.sum().item() == pytest.approx(1)
    assert found == pytest.approx((stats.weights @ errors).item(), rel=1e-5)


def test_editing_a_result_that_passed_unchanged_changes_no_later_one():
    model, x = nn.Sequential(nn.Identity()), estimated().cumulants
    expected = cn.propagate(model, x, 2).cov.clone()
    cn.propagate(model, x, 2).cov.zero_()
    assert_close([cn.propagate(model, x, 2).cov, x.cov], [expected, expected])
