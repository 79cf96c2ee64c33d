"""The plots are read back: what is drawn must be the data."""

import io
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import matplotlib
import numpy as np
import pytest
import torch
from scipy.stats import norm
from sweep_functions import draw, fragile

import cumulantnet as cn
from cumulantnet import densities, plots


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_histogram_gives_each_class_and_its_curve_the_same_area():
    labels = np.repeat([0, 1], [5000, 15000])
    samples = np.random.default_rng(0).normal(3.0 * labels)
    both = densities.mixture(cn.Cumulants([[0.0], [3.0]], np.ones((2, 1, 1))), [1, 3])
    ax = plots.histogram(samples, {1: both.given([1]), "both": both}, labels=labels)
    areas = [patch.get_data().values @ np.diff(patch.get_data().edges) for patch in ax.patches]
    assert areas == pytest.approx([0.25, 0.75], abs=2e-3)
    x, y = ax.lines[0].get_data()
    assert y == pytest.approx(0.75 * norm(3).pdf(x))
    assert legend(ax) == ["0", "1", "both"]


def test_a_name_is_not_read_as_a_formula_and_no_global_state_changes():
    before = dict(matplotlib.rcParams)
    ax = plots.histogram([0, 1, 2], labels=[r"$\nonsense{$", "_hidden", "_hidden"])
    ax.figure.savefig(io.BytesIO(), format="png")
    assert len(legend(ax)) == 2
    assert ax.figure.canvas.manager is None
    assert dict(matplotlib.rcParams) == before


def test_decision_regions_follow_the_model_and_leave_its_mode():
    model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.Dropout())
    model[0].weight.data = torch.tensor([[0.0, 1.0]])
    ax = plots.decision_regions(model, [[-1, 0], [1, 2]], [0, 1])
    above = np.linspace(0, 2, 300) > 0.5
    assert (ax.images[0].get_array() == above[:, None]).all()
    assert ax.images[0].origin == "lower" and model[1].training


def test_training_joins_histories():
    first = SimpleNamespace(loss=np.array([4.0, 2.0]), parameters=np.array([[0, 0], [3, 4], [3, 5]]))
    second = SimpleNamespace(loss=np.array([1.0, -1.0]), parameters=None)
    ax = plots.training(first, second)
    assert ax.lines[0].get_ydata().tolist() == [4, 2, 1, -1] and ax.get_yscale() == "symlog"
    assert ax.figure.axes[1].lines[0].get_xydata().tolist() == [[1, 5], [2, 1]]


def test_sweep_draws_standard_errors_and_counts_divergence():
    with ThreadPoolExecutor(1) as pool:
        results = cn.sweep(draw, {"scale": [2, 1]}, 4, executor=pool)
        failing = cn.sweep(lambda seed, size: fragile(seed), {"size": ["small"]}, 5, executor=pool)
    values = results.where(scale=1).values("value")
    error = values.std(ddof=1) / 2
    (bars,) = plots.sweep(results, "scale", "value").collections
    assert bars.get_segments()[0] == pytest.approx(np.array([[1, values.mean() - error], [1, values.mean() + error]]))
    assert legend(plots.sweep(failing, "size", "value")) == ["value (3 diverged)"]
    with pytest.raises(cn.CumulantNetError, match="no setting 'width'"):
        plots.sweep(results, "width", "value")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.histogram([1, 2], labels=[0]), "labels"),
        (lambda: plots.decision_regions(None, np.eye(3), [0, 1, 2]), r"\(count, 2\)"),
        (lambda: plots.decision_regions(torch.nn.Linear(3, 1), np.eye(2), [0, 1]), "two inputs"),
        (plots.training, "histories"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(cn.CumulantNetError, match=message):
        call()
