"""Wherever both sides name their columns or classes, they are matched by name or refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from finite_oracle import assert_close

import cumulantnet as cn

TABLE = pd.DataFrame(np.random.default_rng(0).exponential(size=(300, 5)), columns=list("abcyz"))
INPUTS, SHUFFLED = ["a", "b", "c"], ["c", "a", "b"]
PETS = np.array(["cat", "dog", "eel"] * 100)


@pytest.mark.parametrize("rank", [None, 2])
def test_statistics_take_the_order_of_a_models_inputs_and_targets(rank):
    given = cn.estimate(TABLE[SHUFFLED], targets=TABLE[["z", "y"]], order=4, rank=rank)
    found = given.aligned(INPUTS, target_names=["y", "z"])
    expected = cn.estimate(TABLE[INPUTS], targets=TABLE[["y", "z"]], order=4, rank=rank)
    assert (found.input_names, found.cumulants.names, found.target_names) == (tuple(INPUTS), tuple(INPUTS), ("y", "z"))
    assert_close(
        [*found.joint, *found.cumulants, found.targets], [*expected.joint, *expected.cumulants, expected.targets], 1e-9
    )
    assert given.aligned(SHUFFLED) is given.aligned() is given


def test_classes_are_coded_as_a_models_outputs():
    stats = cn.estimate(TABLE, PETS)
    assert stats.aligned(class_names=["eel", "Cat", "dog"]).targets.argmax(1).tolist() == [1, 2, 0]
    two = cn.estimate(TABLE[PETS != "dog"], PETS[PETS != "dog"])
    assert two.aligned(class_names=["eel", "dog", "cat"]).targets.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert two.aligned(class_names=["eel", "cat"]).targets.tolist() == [[1], [0]]
    numbered = cn.estimate(TABLE, np.arange(300) % 2 * 2)
    assert numbered.aligned(class_names=["eel", "dog", "cat"]).targets.argmax(1).tolist() == [0, 2]
    with pytest.raises(cn.CumulantNetError, match="does not know the class 'eel'"):
        stats.aligned(class_names=["cat", "dog", "fox"])


def test_noise_follows_the_names_of_the_columns():
    x = cn.noisy(TABLE[SHUFFLED][:2], pd.Series({"a": 1.0, "b": 2.0, "c": 3.0}))
    assert (x.names, x.cov[0].diagonal().tolist()) == (tuple(SHUFFLED), [9, 1, 4])
    aligned = x.aligned(INPUTS)
    assert aligned.noise_std.tolist() == [[1, 2, 3]]
    assert torch.equal(aligned.mean, torch.tensor(TABLE[INPUTS][:2].to_numpy()))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cn.noisy(TABLE[INPUTS], TABLE[["a", "b", "y"]].std()), "only inputs has 'c'; only std has 'y'"),
        (lambda: cn.noisy(TABLE[INPUTS], 1.0).aligned(["a", "b", "y"]), "only the model has 'y'"),
        (lambda: cn.noisy(TABLE[["a", "a"]], 1.0).aligned(["a", "b"]), "one name, 'a'"),
        (lambda: cn.noisy(np.ones((1, 2)), 1.0, names=["a"]), "1 names for 2 inputs"),
        (lambda: cn.Cumulants(TABLE[INPUTS].mean(), TABLE[SHUFFLED].cov()), "different orders"),
    ],
)
def test_names_that_do_not_match_are_refused(call, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        call()


def batches(targets=None):
    for rows, columns, outputs in [(slice(100), INPUTS, ["y", "z"]), (slice(100, None), SHUFFLED, ["z", "y"])]:
        yield TABLE[columns][rows], TABLE[outputs][rows] if targets else PETS[rows]


def test_streams_and_accumulators_follow_the_names_of_their_first_batch():
    expected = cn.estimate(TABLE[INPUTS], PETS, 3)
    first, second = batches()
    for stats in [
        cn.estimate(batches(), order=3),
        cn.estimate(TABLE[SHUFFLED], PETS, 3, input_names=INPUTS),
        cn.Accumulator(3).update(*first).update(*second).statistics(),
        cn.Accumulator(3).merge(cn.Accumulator(3).update(*first)).merge(cn.Accumulator(3).update(*second)).statistics(),
    ]:
        assert stats.input_names == tuple(INPUTS)
        assert_close(stats.cumulants, expected.cumulants)
    regression = cn.estimate(batches(targets=True), targets=True)
    assert regression.target_names == ("y", "z")
    assert_close(regression.joint, cn.estimate(TABLE).cumulants)
    with pytest.raises(cn.CumulantNetError, match="only a later batch has 'y'"):
        cn.estimate([TABLE[INPUTS], TABLE[["a", "b", "y"]]])
    with pytest.raises(cn.CumulantNetError, match="only the new data has 'y'"):
        cn.Accumulator().update(TABLE[INPUTS]).update(TABLE[["a", "b", "y"]])
