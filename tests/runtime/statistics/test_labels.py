from decimal import Decimal

import numpy as np
import pytest
import torch
from torch import nn

import cumulantnet as cn


class NotAvailable:
    """Behaves as pandas.NA does."""

    def __ne__(self, other):
        return self

    def __bool__(self):
        raise TypeError("boolean value of NA is ambiguous")


@pytest.mark.parametrize(
    "labels",
    [
        [1, 2, None, 1],
        [1, 2, np.ma.masked, 1],
        ["a", "b", np.float32("nan"), "a"],
        ["a", "b", NotAvailable(), "a"],
        ["a", "b", " ", "a"],
        np.array([1, 2, Decimal("NaN"), 1]),
        np.array([1, 2, np.inf, 1], dtype=object),
        np.array(["a", "b", np.nan, "a"]),
        np.array([b"a", b"b", b"", b"a"]),
        np.array(["a", "b", None, "a"], dtype=np.dtypes.StringDType(na_object=None)),
        np.ma.masked_equal([1, 2, -999, 1], -999),
        np.ma.masked_equal([[1], [2], [-999], [1]], -999),
        torch.tensor([1, 2, torch.nan, 1]),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_a_missing_label_is_refused_however_it_is_marked(labels):
    with pytest.raises(cn.CumulantNetError, match=r"row 2 .* missing"):
        cn.estimate(np.eye(4), labels)
    with pytest.raises(cn.CumulantNetError, match=r"row 2 .* missing"):
        cn.tasks.accuracy(nn.Linear(4, 1), np.eye(4), labels)


def named_identity(*names):
    model = nn.Sequential(nn.Identity())
    model.class_names = names
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (("1", "2", "3"), [1, 2]),
        (("1", "2", "3"), [1.0, 2.0]),
        (("1", "2", "3"), [0, 1]),
        (("30", "10", "20"), [30, 10, 20]),
        (("1", "0"), [1, 0]),
        (("True", "False"), [True, False]),
        (("yes", "no"), ["Yes", "no "]),
        (("a", "A"), ["a", "A"]),
        (("cat", "dog"), [-1, 1]),
    ],
)
def test_labels_are_scored_against_the_classes_that_they_name(names, labels):
    assert cn.tasks.accuracy(named_identity(*names), np.eye(len(names))[: len(labels)], labels) == 1


def test_labels_that_the_model_does_not_know():
    with pytest.raises(cn.CumulantNetError, match="does not know the class '7'"):
        cn.tasks.accuracy(named_identity("1", "2", "3"), np.eye(3)[:2], [1, 7])
    with pytest.raises(cn.CumulantNetError, match="does not know the class 'neg'"):
        cn.tasks.accuracy(named_identity("no", "yes"), np.eye(2), ["neg", "pos"])


def test_labels_that_look_like_measurements_point_to_regression():
    values = np.random.default_rng(0).normal(150, 30, 400).round()
    with pytest.raises(cn.CumulantNetError, match="look like measurements; for regression"):
        cn.estimate(np.ones((400, 1)), values)
    with pytest.warns(cn.CumulantNetWarning, match="look like measurements; for regression"):
        cn.estimate(np.ones((800, 1)), np.repeat(values, 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [np.arange(100), np.arange(1, 41), [0.5, 1.5, 2.5, 3.5, 4.5], [-1, 7, 1000]])
def test_ordinary_classes_get_no_warning(classes):
    cn.estimate(np.ones((4 * len(classes), 1)), np.repeat(classes, 4))
