import functools
import itertools
import math
import multiprocessing
import pickle
import re
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sympy.utilities.iterables import multiset_partitions
from torch.utils.data import DataLoader, TensorDataset

import cumulantnet as cn
from cumulantnet.runtime.base import memory
from cumulantnet.runtime.statistics.estimation.accumulator import peak_bytes as planned_bytes
from cumulantnet.runtime.statistics.estimation.power_sums import PowerSums
from cumulantnet.runtime.statistics.packing import unpack


def by_partitions(samples, order):
    """The plug-in cumulant from its definition: a sum over set partitions of products of moments."""
    if order == 1:
        return samples.mean(0)
    centred, total = samples - samples.mean(0), 0

    @functools.cache
    def moment(size):
        return np.einsum(*itertools.chain(*((centred, [0, n + 1]) for n in range(size)))) / len(samples)

    for blocks in multiset_partitions(order):
        if all(len(block) > 1 for block in blocks):
            operands = itertools.chain(*((moment(len(block)), block) for block in blocks))
            sign = (-1) ** (len(blocks) - 1) * math.factorial(len(blocks) - 1)
            total = total + sign * np.einsum(*operands, list(range(order)))
    return total


def skewed(count, width, seed=0, classes=3):
    generator = np.random.default_rng(seed)
    labels = generator.integers(classes, size=count)
    mixing = generator.normal(size=(width, width)) / width**0.5
    return generator.exponential(size=(count, width)) @ mixing + labels[:, None], labels


def assert_same(left, right, tolerance=1e-11):
    assert left.labels.tolist() == right.labels.tolist()
    pairs = [(left.weights, right.weights), *zip(left.cumulants, right.cumulants, strict=True)]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 7), st.integers(1, 4), st.integers(1, 60), st.integers(0, 99))
def test_cumulants_match_their_definition(order, width, count, seed):
    samples, labels = skewed(count, width, seed)
    stats = cn.estimate(samples, labels, order)
    for group, label in enumerate(stats.labels):
        assert stats.weights[group] == pytest.approx((labels == label).mean())
        for n in range(1, order + 1):
            expected = by_partitions(samples[labels == label], n)
            np.testing.assert_allclose(stats.cumulants[n][group], expected, atol=1e-10 * (1 + abs(expected).max()))


def test_many_chunks_and_blocks_match_the_definition():
    samples, _ = skewed(9000, 12)
    np.testing.assert_allclose(cn.estimate(samples, order=4).cumulants[4][0], by_partitions(samples, 4), atol=1e-11)


@pytest.mark.parametrize("options", [{}, {"rank": 2}])
def test_an_offset_of_1e7_changes_only_the_mean(options):
    samples, labels = skewed(20000, 3)
    samples = np.round(samples * 2**20) / 2**20  # so that adding the offset is exact
    near, far = (cn.estimate(samples + offset, labels, 4, **options).cumulants for offset in (0, 1e7))
    torch.testing.assert_close(far.mean - 1e7, near.mean, rtol=0, atol=1e-8)
    for order in (2, 3, 4):
        torch.testing.assert_close(far[order], near[order], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("how", ["update", "merge"])
def test_a_distant_first_sample_costs_no_digits(how):
    samples = np.random.default_rng(0).normal(size=(100_000, 1))
    samples[0] = 1e3
    accumulator = cn.Accumulator(6).update(samples[:1])
    for part in np.array_split(samples[1:], 20):
        accumulator.update(part) if how == "update" else accumulator.merge(cn.Accumulator(6).update(part))
    for order in (2, 4, 6):
        ours = accumulator.statistics().cumulants[order].item()
        assert ours == pytest.approx(by_partitions(samples, order).item(), rel=1e-12)


def test_k_statistics_match_scipy_along_any_direction():
    samples, _ = skewed(30, 3)
    cumulants = cn.estimate(samples, order=4, unbiased=True).cumulants
    for direction in np.random.default_rng(1).normal(size=(20, 3)):
        for order in range(1, 5):
            ours = functools.reduce(np.dot, [direction] * order, cumulants[order][0].numpy())
            assert ours == pytest.approx(scipy.stats.kstat(samples @ direction, order), rel=1e-8, abs=1e-10)


def test_shards_merge_to_the_whole_in_any_order():
    samples, labels = skewed(600, 3)
    order = np.argsort(labels + samples[:, 0] / 10)  # shards with different classes and distant means
    shards = [cn.Accumulator(5).update(samples[rows], labels[rows]) for rows in np.split(order, [1, 50, 400])]
    stored = pickle.dumps(shards)
    for sequence in (shards, shards[::-1]):
        merged = functools.reduce(cn.Accumulator.merge, [cn.Accumulator(5), *sequence], cn.Accumulator(5))
        assert repr(merged) == "Accumulator(order=5, width=3, classes=3, count=600)"
        assert_same(merged.statistics(), cn.estimate(samples, labels, 5), 1e-10)
    for shard, before in zip(shards, pickle.loads(stored), strict=True):
        assert_same(shard.statistics(), before.statistics(), 0)


def test_a_refused_update_or_merge_changes_nothing():
    samples, labels = skewed(20000, 2)
    accumulator = cn.Accumulator(3).update(samples[:50], labels[:50])
    before = accumulator.statistics()
    samples[19000, 1] = np.nan
    for refused, cause in [
        (lambda: accumulator.update(samples, labels), "row 19000, column 1"),
        (lambda: accumulator.update(np.ones((2, 3)), [0, 1]), "3 inputs"),
        (lambda: accumulator.update(np.ones((2, 2))), "without"),
        (lambda: accumulator.update(np.ones((2, 2)), ["a", "b"]), "mix text"),
        (lambda: accumulator.merge(cn.Accumulator(2)), "order"),
    ]:
        with pytest.raises(cn.CumulantNetError, match=cause):
            refused()
    assert_same(accumulator.statistics(), before, 0)


def refilled(samples, labels):
    batch, names = np.empty_like(samples[:100]), np.empty_like(labels[:100])
    for start in range(0, len(samples), 100):
        batch[:], names[:] = samples[start : start + 100], labels[start : start + 100]
        yield batch, names


def test_every_kind_of_source_gives_the_same_bits(tmp_path):
    samples, labels = skewed(8400, 4)
    np.save(tmp_path / "samples.npy", samples)
    dataset = TensorDataset(torch.tensor(samples), torch.tensor(labels))
    expected = cn.estimate(samples, labels, 3)
    for source in [
        (np.load(tmp_path / "samples.npy", mmap_mode="r"), labels),
        (torch.tensor(samples, requires_grad=True), torch.tensor(labels)),
        (samples.tolist(), labels.tolist()),
        (np.asfortranarray(samples).astype(">f8"), labels[:, None]),
        (samples.reshape(-1, 1, 2, 2), labels),
        (scipy.sparse.coo_array(samples), labels),
        (DataLoader(dataset, batch_size=333),),
        (dataset,),
        (refilled(samples, labels),),
        ([(samples[:10], labels[:10]), (samples[:0], labels[:0]), (samples[10:], labels[10:])],),
    ]:
        assert_same(cn.estimate(*source, order=3), expected, 0)
    shuffled = DataLoader(dataset, batch_size=500, shuffle=True, generator=torch.Generator().manual_seed(0))
    assert_same(cn.estimate(shuffled, order=3, rank=2), cn.estimate(samples, labels, 3, 2))


def test_labels_are_sorted_and_coded():
    samples = np.array([[250], [255], [3], [7]], dtype=np.uint8)
    two = cn.estimate(samples, ["dog", "dog", "cat", "dog"])
    assert (two.class_names, two.targets.tolist()) == (("cat", "dog"), [[0], [1]])
    assert two.cumulants.mean[:, 0].tolist() == pytest.approx([3, 512 / 3])
    three = cn.estimate(samples, [10, 9, -1, 9])
    assert (three.labels.tolist(), three.targets.tolist()) == ([-1, 9, 10], np.eye(3).tolist())
    assert cn.estimate(samples[:, 0]).weights.tolist() == [1]


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_ten_times_the_stream_takes_no_more_memory():
    def peak(batches):
        return peak_bytes(lambda: cn.estimate((skewed(1000, 6, seed) for seed in range(batches)), order=4))

    peak(1)
    assert peak(300) < 1.1 * peak(30)


def test_the_memory_estimate_bounds_the_arrays():
    samples, labels = skewed(300, 40)
    assert peak_bytes(lambda: cn.estimate(samples, labels, 4)) < planned_bytes(40, 4, 3)


def test_rank_keeps_the_principal_cumulants_and_a_pooled_residual():
    samples, labels = skewed(500, 6)
    stats = cn.estimate(samples, labels, 4, rank=2, units=1)
    centred = samples - samples.mean(0)
    directions = np.linalg.svd(centred, full_matrices=False)[2][:2]
    inside = centred @ directions.T @ directions
    residual = np.cov((centred - inside).T, bias=True)
    assert stats.cumulants.subspace is stats.subspace
    assert (stats.cumulants.width, stats.subspace.cumulants.width) == (6, 2)
    for label in range(3):
        for order, outside in enumerate([samples.mean(0), residual, 0, 0], 1):
            expected = by_partitions(inside[labels == label], order) + outside
            np.testing.assert_allclose(stats.cumulants[order][label], expected, atol=1e-10)
    assert_same(cn.estimate(samples, labels, 4, rank=6), cn.estimate(samples, labels, 4), 1e-10)
    assert_same(pickle.loads(pickle.dumps(stats)), stats, 0)
    assert stats.truncated(2).subspace.cumulants.order == 2


def test_components_recover_an_overlapping_mixture():
    generator = np.random.default_rng(0)
    first = generator.random(20000) < 0.3
    values = np.where(first, generator.normal(-1.5, 0.5, 20000), generator.normal(1, 1, 20000))
    stats = cn.estimate(1e-6 * values + 1, components=2)
    means = 1e6 * (stats.cumulants.mean[:, 0] - 1)
    order = means.argsort()
    np.testing.assert_allclose(stats.weights[order], [0.3, 0.7], atol=0.02)
    np.testing.assert_allclose(means[order], [-1.5, 1], atol=0.05)
    np.testing.assert_allclose(1e6 * stats.cumulants.cov[order, 0, 0].sqrt(), [0.5, 1], atol=0.04)


def test_components_find_clusters_in_a_small_input_beside_a_large_one():
    samples = np.random.default_rng(0).normal(size=(1000, 2)) * [1e5, 0.2]
    samples[:, 1] += np.arange(1000) % 2 * 2 - 1
    means = cn.estimate(samples, components=2).cumulants.mean[:, 1]
    np.testing.assert_allclose(sorted(means), [-1, 1], atol=0.05)


@pytest.mark.parametrize(("order", "rank"), [(2, None), (2, 2), (4, 3)])
def test_components_are_seeded_and_add_up_to_their_class(order, rank):
    samples, labels = skewed(300, 4, classes=2)
    stats = cn.estimate(samples, labels, order, rank, components=3, seed=5, min_group_size=1)
    assert stats.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert_same(stats, cn.estimate(samples, labels, order, rank, components=3, seed=5, min_group_size=1), 0)
    assert_same(stats.by_class(order), cn.estimate(samples, labels, order, rank), 1e-10)


@pytest.mark.parametrize("options", [{}, {"rank": 9}, {"components": 4}, {"rank": 3, "components": 4}])
def test_constant_columns_few_samples_and_a_class_of_one(options, tmp_path):
    samples, _ = skewed(8, 10)
    samples[:, 4], samples[5] = 0.1, samples[6]
    stats = cn.estimate(samples, [0, 0, 0, 0, 0, 1, 1, 2], 4, **options)
    assert stats.labels.tolist()[-2:] == [1, 2]
    assert stats.cumulants.cov[:, 4].abs().max() < 1e-14
    np.testing.assert_allclose(stats.weights @ stats.cumulants.mean, samples.mean(0), atol=1e-12)
    stats.save(
        tmp_path / "stats.safetensors", confidential=True
    )  # loading checks that every covariance is semidefinite
    assert cn.sample(cn.load(tmp_path / "stats.safetensors").truncated(2), 50)[0].isfinite().all()
    assert not cn.estimate(np.full((5, 10), 0.1), order=3, **options).cumulants.cov.any()


def test_the_number_of_workers_changes_no_bit():
    samples, labels = skewed(20000, 4, classes=2)
    run = functools.partial(cn.estimate, samples, labels, 4, rank=3)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(3) as three:
        expected = run(executor=one)
        assert_same(run(executor=three), expected, 0)
        assert_same(run(executor=three, components=2), run(components=2), 1e-9)
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as processes:
        assert_same(run(executor=processes), expected, 1e-13)  # their BLAS may use other threads
    assert_same(run(), expected)


def test_what_cannot_fit_is_refused_unread_with_a_rank_that_fits(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 10**9)
    unread = np.broadcast_to(np.nan, (60000, 784))
    with pytest.raises(cn.CumulantNetError, match=r"order 4 on 784 inputs .* needs [\d.]+ TB") as refusal:
        cn.estimate(unread, np.arange(60000) % 10, 4)
    rank = int(re.search(r"rank=(\d+)", str(refusal.value))[1])
    with pytest.raises(cn.CumulantNetError, match="NaN"):  # this time it starts to read
        cn.estimate(unread, np.arange(60000) % 10, 4, rank)
    with pytest.raises(cn.CumulantNetError, match="No rank would fit"):
        cn.estimate(np.broadcast_to(0.0, (3, 10**6)))
    with pytest.raises(cn.CumulantNetError, match="in the coordinates of all 150 inputs"):
        cn.estimate(skewed(5, 150)[0], order=4, rank=2).cumulants.packed(4)


def test_mnist_at_rank_50_holds_the_fourth_cumulant_along_its_subspace(mnist_dir):
    samples, labels = cn.tasks.mnist(mnist_dir).train
    subspace = cn.estimate(samples, labels, 4, rank=50).subspace
    direction = np.random.default_rng(0).normal(size=50)
    values = samples[labels == 7] @ (subspace.basis.numpy() @ direction)
    fourth = unpack(subspace.cumulants.packed(4)[7], 50, 4).numpy()
    expected = scipy.stats.moment(values, 4) - 3 * values.var() ** 2
    assert functools.reduce(np.dot, [direction] * 4, fourth) == pytest.approx(expected, rel=1e-9)


ROWS = np.arange(12.0).reshape(6, 2) ** 2


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((np.where(ROWS == 49, np.nan, ROWS),), {}, "NaN in row 3, column 1"),
        ((np.ma.masked_equal(ROWS, 49),), {}, "NaN in row 3, column 1"),
        ((iter([ROWS, np.where(ROWS == 4, np.inf, ROWS)]),), {}, "infinite value in row 7, column 0"),
        ((ROWS, [0, 1]), {}, "2 labels for 6 samples"),
        ((ROWS, [0, 1, np.nan, 0, 1, 0]), {}, "label in row 2"),
        ((ROWS, ["a", "b", np.nan, "a", None, "a"]), {}, "label in row 2"),
        ((ROWS, np.eye(6)), {}, "one-hot"),
        ((ROWS[:0],), {}, "no samples"),
        ((ROWS[:0], []), {"rank": 1}, "no samples"),
        ((iter([]),), {}, "no samples"),
        ((ROWS[:, :0],), {}, "no inputs"),
        (([[1, 2], [3]],), {}, "one length"),
        ((ROWS * 1j,), {}, "real numbers"),
        (([["a", "b"]],), {}, "real numbers"),
        ((pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}),), {}, "column 'b' holds 'x' in row 0; code it"),
        ((pd.DataFrame({"a": [1, 2], "b": pd.to_datetime([0, 1])}),), {}, "column 'b' .* such as days"),
        ((pd.DataFrame({"a": [1, 2], "b": [1, None]}),), {}, "NaN in row 1, column 'b'"),
        ((iter([np.ones((2, 2, 3)), np.ones((2, 3, 2))]),), {}, r"row 2 has the shape \(3, 2\)"),
        ((ROWS,), {"units": [1, 0]}, "units must be one positive number"),
        (("data.csv",), {}, "not a path"),
        ((None,), {}, "one value"),
        ((iter([{"x": ROWS}]),), {}, "each batch"),
        ((iter([ROWS, ROWS[:, :1]]),), {}, "row 6 has 1 inputs"),
        ((iter([ROWS]), [0] * 6), {}, "its own labels"),
        ((iter([ROWS]),), {"rank": 1}, "more than one pass"),
        ((ROWS * 1e100,), {"order": 4}, "overflow"),
        ((ROWS,), {"order": 0}, "order"),
        ((ROWS,), {"order": 2.5}, "order"),
        ((ROWS,), {"order": 10**9}, "too high"),
        ((ROWS,), {"rank": 3}, "more than the 2 inputs"),
        ((ROWS,), {"components": 0}, "components"),
        ((ROWS,), {"executor": 4}, "Executor"),
        ((ROWS,), {"order": 5, "unbiased": True}, "up to order 4"),
        ((ROWS,), {"components": 2, "unbiased": True}, "not for fitted components"),
        ((ROWS, [0, 0, 0, 0, 1, 1]), {"order": 3, "unbiased": True}, "class 1 has 2"),
    ],
)
def test_refusals_name_the_cause(arguments, options, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.estimate(*arguments, **options)


@pytest.mark.parametrize("labels", [np.linspace(0, 1, 200), np.arange(200) % 30 / 7, np.arange(200) ** 2 // 300])
def test_measurements_as_labels_are_refused_unless_named_as_classes(labels):
    samples = skewed(200, 2)[0]
    for call in (
        cn.estimate,
        lambda *pair: cn.estimate([pair]),
        lambda *pair: cn.Accumulator().update(*pair).statistics(),
    ):
        with pytest.raises(cn.CumulantNetError, match="look like measurements; for regression pass them as targets="):
            call(samples, labels)
    assert cn.estimate(samples, labels, class_names=np.unique(labels)).count == 200


def test_many_shuffled_classes_are_each_summed_once(monkeypatch):
    calls, add = [], PowerSums.add
    monkeypatch.setattr(PowerSums, "add", lambda *arguments: calls.append(add(*arguments)))
    samples, labels = skewed(30_000, 2, classes=300)
    means = cn.estimate(samples, labels, 1).cumulants.mean
    assert len(calls) == 300
    np.testing.assert_allclose(means[:, 0], np.bincount(labels, samples[:, 0]) / np.bincount(labels))
