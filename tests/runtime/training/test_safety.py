"""`fit` gives a good model or raises: its checks, data in any units, names, and columns with two values."""

import copy

import numpy as np
import pytest
import torch
from finite_oracle import assert_close
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn

import cumulantnet as cn
from benchmarks import tables
from cumulantnet.runtime.training.draws import Draws, flags_of

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(400, 3))
LINE = ROWS @ [1, -2, 0.5] + 0.1 * RANDOM.normal(size=400)
CROSS = {"objective": "cross_entropy"}


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def outputs(model, rows):
    return model(torch.tensor(rows).to(next(model.parameters()))).detach().double().numpy()


@pytest.mark.parametrize("witness", ["draws", "the samples"])
def test_an_exploited_closure_raises_and_the_model_is_as_it_was(witness):
    samples, labels = load_breast_cancer(return_X_y=True)
    samples = (samples - samples.mean(0)) / samples.std(0)
    model, check = cn.mlp([30, 20, 20, 20, 1], seed=0), witness == "draws" or (samples, labels)
    before = flat(model)
    with pytest.raises(cn.AccuracyError, match=f"exploited the closure.*{witness}.*keeps the weights"):
        cn.fit(model, cn.estimate(samples, labels), 300, 1e-2, method="diagrams", check=check)
    assert torch.equal(flat(model), before) and not hasattr(model, "objective")


def test_rows_that_the_statistics_do_not_describe_raise_after_draws_too():
    model = nn.Sequential(nn.BatchNorm1d(3), cn.mlp([3, 1], seed=0))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(cn.AccuracyError, match="what the statistics leave out"):
        cn.fit(model, cn.estimate(ROWS, targets=LINE), 50, 0.1, method="draws", check=(ROWS, -LINE))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", [2, 4])
def test_a_closure_that_holds_passes(order):
    assert cn.fit(cn.mlp([2, 10, 10, 1], seed=0), cn.tasks.hills().classes(order), 2000, truncation=2).loss[-1] < 0.26


def test_a_model_that_ends_worse_than_a_constant_raises():
    stats, uphill = cn.estimate(ROWS, targets=LINE), lambda own, lr: torch.optim.SGD(own, lr, maximize=True)
    with pytest.raises(cn.AccuracyError, match=f"a constant has {LINE.var():.3g}"):
        cn.fit(cn.mlp([3, 1], seed=0), stats, 20, 0.05, backend="torch", optimiser=uphill)
    with pytest.raises(cn.AccuracyError, match=f"a constant has {LINE.var():.3g}"):
        cn.fit_samples(cn.mlp([3, 1], seed=0), ROWS, LINE, 20, 0.05, optimiser=uphill)


def test_a_series_that_nothing_checks_must_be_asked_for():
    stats, model = cn.estimate(ROWS, LINE > 0, order=4), cn.mlp([3, 4, 1], nn.Tanh(), seed=0)
    with pytest.raises(cn.AccuracyError, match="name a truncation"):
        cn.fit(model, stats, 2, backend="torch")
    for asking in ({"truncation": 2}, {"check": (ROWS, LINE > 0)}):
        assert cn.fit(model, stats, 2, backend="torch", **asking).method == "diagrams"


class Wrapped(nn.Module):
    def __init__(self, join=lambda own, x: own.last(own.first(x).tanh())):
        super().__init__()
        self.last, self.first, self.join = cn.mlp([8, 1], seed=1)[0], cn.mlp([3, 8], seed=0)[0], join

    def forward(self, x):
        return self.join(self, x)


@pytest.mark.parametrize(("offset", "unit"), [([0, 0, 0], [1, 1e-4, 1]), ([500, -3, 2e4], [10, 0.01, 3e3])])
@pytest.mark.parametrize("way", ["diagrams", "draws", "samples"])
def test_raw_units_train_as_well_as_scaled_ones(way, offset, unit):
    rows, targets, model = ROWS * unit + offset, 3e5 + 1e4 * LINE, Wrapped()
    options = {"steps": 150, "lr": 0.05, "schedule": "cosine", "snapshot_every": 150, "backend": "torch"}
    if way == "samples":
        history = cn.fit_samples(model, rows, targets, batch_size=400, **options)
    else:
        history = cn.fit(model, cn.estimate(rows, targets=targets), method=way, **options)
    error = np.square(outputs(model, rows)[:, 0] - targets).mean()
    assert error < 0.03 * targets.var() and history.loss[-20:].mean() == pytest.approx(error, rel=0.5)
    np.testing.assert_array_equal(history.parameters[-1], flat(model))


def test_a_second_training_in_raw_units_goes_on_where_the_first_ended():
    samples, labels = load_wine(return_X_y=True)
    stats, model = cn.estimate(samples, labels), cn.mlp([13, 10, 3], seed=0, dtype=torch.float64)
    cn.fit(model, stats, 100, 0.02, backend="torch")
    reached = cn.loss(model, stats, backend="torch").item()
    assert cn.fit(model, stats, 1, backend="torch").loss[0] == pytest.approx(reached)
    assert cn.tasks.accuracy(model, samples, labels) > 0.95


@pytest.mark.parametrize(
    ("model", "rows", "targets", "cause"),
    [
        (Wrapped(lambda own, x: own.last(own.first(x).tanh() + x[:, :1])), 100 * ROWS, LINE, "inputs are far"),
        (Wrapped(lambda own, x: own.last(own.first(x)).relu()), ROWS, 100 * LINE, "targets are far"),
        (cn.mlp([3, 1], seed=0), 1e7 + ROWS, LINE, "model.double"),
        (cn.mlp([3, 2], seed=0), ROWS, ROWS[:, :2] * [1, 1e3], "ignores the small ones"),
    ],
)
def test_units_that_cannot_be_handled_are_refused_with_the_remedy(model, rows, targets, cause):
    before, stats = flat(model), cn.estimate(rows, targets=targets)
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.fit(model, stats, 1, method="draws")
    assert torch.equal(flat(model), before)
    cn.fit(model, stats, 1, method="draws", scale=False)


def test_a_model_that_scales_its_own_inputs_is_left_to_it():
    own, plain = Wrapped(lambda own, x: own.last(own.first(x / 128).tanh())), Wrapped()
    cn.fit_samples(own, 128 * ROWS, LINE, 5)
    cn.fit_samples(plain, ROWS, LINE, 5)
    assert_close([flat(own)], [flat(plain)], 1e-5)


def test_a_single_logit_is_cut_at_zero_also_after_saving(tmp_path):
    labels, model = LINE + 6 * RANDOM.normal(size=400) > 0, cn.mlp([3, 1], seed=0)
    cn.fit(model, cn.estimate(ROWS, labels), 100, 0.05, backend="torch", **CROSS)
    cn.save_model(model, tmp_path / "net")
    true = np.mean((outputs(model, ROWS)[:, 0] > 0) == labels)
    assert true != np.mean((outputs(model, ROWS)[:, 0] > 0.5) == labels)
    assert [cn.tasks.accuracy(each, ROWS, labels) for each in (model, cn.load_model(tmp_path / "net"))] == [true, true]


def test_a_models_own_attributes_are_not_replaced():
    model = Wrapped()
    model.objective = nn.MSELoss()
    cn.fit_samples(model, ROWS, LINE, 1)
    assert isinstance(model.objective, nn.MSELoss)


def test_names_bind_from_the_first_training_on():
    labels, model = np.array(["ash", "elm", "fir"])[ROWS.argmax(1)], cn.mlp([3, 3], seed=0)
    cn.fit(model, cn.estimate(ROWS, labels, input_names=list("abc")), 50, 0.05, backend="torch")
    assert (model.input_names, model.class_names) == (("a", "b", "c"), ("ash", "elm", "fir"))
    some = labels != "elm"
    moved = cn.estimate(ROWS[some][:, [2, 0, 1]], labels[some], input_names=list("cab"))
    expected = np.square(outputs(model, ROWS) - np.eye(3)[ROWS.argmax(1)])[some].sum(1).mean()
    assert cn.fit(model, moved, 1, backend="torch").loss[0] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(cn.CumulantNetError, match=r"'d'.*another task"):
        cn.fit(model, cn.estimate(ROWS, labels, input_names=list("abd")), 1)


def test_the_columns_of_a_data_frame_are_matched_by_name():
    frame = pytest.importorskip("pandas").DataFrame(ROWS, columns=list("abc"))
    model, moved = cn.mlp([3, 1], seed=0), frame[list("cab")]
    cn.fit_samples(model, frame, LINE > 0, 100, 0.05, backend="torch")
    assert cn.tasks.accuracy(model, moved, LINE > 0) == cn.tasks.accuracy(model, ROWS, LINE > 0) > 0.9
    first, second = (cn.fit_samples(model, rows, LINE > 0, 1, 0.0, backend="torch").loss for rows in (moved, ROWS))
    assert first == second


@pytest.mark.parametrize(("low", "high", "components"), [(0, 1, 1), (-3, 7, 3)])
def test_draws_of_flags_take_their_two_values_and_keep_the_covariance(low, high, components):
    level = RANDOM.choice(3, 400, p=[0.5, 0.3, 0.2])
    flags = np.column_stack([np.eye(3)[level], ROWS[:, 0] > 1])
    stats = cn.estimate(
        np.column_stack([ROWS[:, 1] + level, low + (high - low) * flags]), LINE > 0, 2, None, components
    )
    found = flags_of(stats)
    assert found.columns.tolist() == [1, 2, 3, 4]
    rows, groups = Draws(stats.cumulants, stats.weights, stats.weights, 0, flags=found).take(100_000)
    drawn = (rows[:, 1:] - low) / (high - low)
    assert ((drawn - drawn.round()).abs() < 1e-6).all() and (drawn[:, :3].sum(1).round() == 1).float().mean() > 0.99
    expected = cn.estimate(np.column_stack([ROWS[:, 1] + level, flags]), LINE > 0)
    assert_close(
        cn.estimate(torch.cat([rows[:, :1], drawn], 1), stats.labels[groups]).cumulants, expected.cumulants, 0.02
    )


def test_other_columns_are_not_taken_for_flags():
    rows = np.column_stack([ROWS, 1e-7 * RANDOM.random(400), RANDOM.choice([0, 0.5, 1], 400), np.ones(400)])
    assert flags_of(cn.estimate(rows, LINE > 0, components=3), rows) is None


@pytest.mark.parametrize(("table", "most"), [(tables.credit, 0.02), (tables.switches, -0.1)])
def test_merged_sites_with_flags_do_as_well_as_logistic_regression(table, most):
    sites, (held, truth) = tables.sites_of(table, 600, seed=0)
    stats = cn.merge([cn.estimate(*rows) for rows in sites])
    model = cn.mlp([held.shape[1], 32, 2], nn.ReLU(), seed=0, bias_std=0)
    assert cn.fit(model, stats, 300, 1e-2, schedule="one_cycle", **CROSS).shrinkage <= 0.8
    samples, labels = map(np.concatenate, zip(*sites, strict=True))
    logistic = LogisticRegression().fit(samples / samples.std(0), labels).predict_proba(held / samples.std(0))
    chances = torch.tensor(outputs(model, held)).softmax(1)
    assert log_loss(truth, chances) < log_loss(truth, logistic) + most
