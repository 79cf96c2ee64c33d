import numpy as np
import pytest
import torch
from finite_oracle import assert_close
from places import FIXTURES
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.datasets import load_wine

import cumulantnet as cn

NAMES = np.array(["p", "q", "r", "s"])


def table(rows=240, width=4, seed=0):
    random = np.random.default_rng(seed)
    labels = random.choice(["ash", "elm", "oak", "yew"], rows)
    samples = random.gamma(2, size=(rows, width)) @ random.normal(size=(width, width))
    return samples + 3 * random.normal(size=(4, width))[np.unique(labels, return_inverse=True)[1]], labels


def sites_of(labels):
    """One site has a single class, and two share classes."""
    site = np.where(labels == "yew", 0, np.where(labels == "ash", 1, 1 + np.arange(len(labels)) % 2))
    return [site == number for number in range(3)]


def overall(stats, order=2):
    return cn.mixture_cumulants(stats.joint or stats.cumulants, stats.weights, order)


@pytest.mark.parametrize("order", [1, 2, 5])
@pytest.mark.parametrize("indexed", [False, True])
def test_sites_merge_to_the_estimate_from_their_pooled_rows(order, indexed):
    (samples, labels), parts = table(), []
    for rows, columns in zip(sites_of(labels), ([0, 1, 2, 3], [2, 0, 3, 1], [3, 2, 1, 0]), strict=True):
        names, own = np.unique(labels[rows], return_inverse=True) if indexed else (None, labels[rows])
        parts.append(cn.estimate(samples[rows][:, columns], own, order, class_names=names, input_names=NAMES[columns]))
    pooled = cn.estimate(samples, labels, order)
    for merged in (cn.merge(parts), cn.merge([cn.merge(parts[:2]), parts[2]])):
        assert (merged.class_names, merged.input_names) == (pooled.class_names, tuple(NAMES))
        assert merged.counts.tolist() == np.unique(labels, return_counts=True)[1].tolist()
        assert_close([merged.targets, *merged.cumulants], [pooled.targets, *pooled.cumulants])


def test_numbers_name_one_class_however_they_are_spelt_and_sort_by_value():
    samples = table(12)[0]
    spelt = cn.estimate(samples, [0, 1] * 6, class_names=["2", "10"])
    merged = cn.merge([spelt, cn.estimate(samples, [9.0, 10.0] * 6)])
    assert (merged.class_names, merged.counts.tolist()) == (("2", "9.0", "10"), [6, 6, 12])
    assert cn.merge([cn.estimate(samples, [7, 9] * 6), cn.estimate(samples, [-7, 9] * 6)]).labels.tolist() == [-7, 7, 9]


@pytest.mark.parametrize("other", ["Red oak", "red oak ", " red  oak", "red_oak", "redoak"])
def test_classes_that_differ_in_case_or_spacing_are_refused_unless_a_part_has_both(other):
    samples = table(12)[0]
    parts = [
        cn.estimate(samples, labels * (12 // len(labels))) for labels in (["red oak"], [other], [other, "red oak"])
    ]
    with pytest.raises(cn.CumulantNetError, match=f"'red oak' and parts.1. has '{other}'"):
        cn.merge(parts[:2])
    assert cn.merge(parts).counts.tolist() == [18, 18]


def test_signs_tell_classes_apart():
    assert cn.merge([cn.estimate(table(12)[0], [grade] * 12) for grade in ("A", "A-", "A+")]).count == 36


def test_rows_that_a_part_already_holds_are_refused(tmp_path):
    samples, labels = table()
    north, south = cn.estimate(samples[:120], labels[:120]), cn.estimate(samples[120:], labels[120:])
    north.save(tmp_path / "north", torch.float32)
    cn.merge([north, south]).save(tmp_path / "both")
    old = [cn.load(FIXTURES / "statistics-v2.safetensors") for _ in range(2)]
    for parts in [
        [north, north],
        [north, cn.load(tmp_path / "north")],
        [cn.load(tmp_path / "both"), cn.load(tmp_path / "north")],
        [south, cn.estimate(samples[120:], labels[120:], rank=2, components=2)],
        [south, cn.Accumulator().update(samples[120:], labels[120:]).statistics()],
        old,
        [cn.merge(old[:1]), old[1]],
    ]:
        with pytest.raises(cn.CumulantNetError, match=r"parts\[0\] and parts\[1\] hold the same rows"):
            cn.merge(parts)


def test_images_with_other_axes_are_refused(tmp_path):
    images = np.random.default_rng(0).random((2, 40, 2, 2, 3))
    cn.estimate(images[0]).save(tmp_path / "last")
    with pytest.raises(cn.CumulantNetError, match=r"\(2, 2, 3\) and .* \(3, 2, 2\)"):
        cn.merge([cn.load(tmp_path / "last"), cn.estimate(images[1].transpose(0, 3, 1, 2))])


def test_components_join_as_in_wards_clustering():
    means = np.random.default_rng(0).normal(size=(60, 3))
    means /= means.std(0)
    points = cn.Statistics(cn.Cumulants(means), np.ones(60), None, np.zeros(60), count=60)
    clusters = fcluster(ward(means), 5, "maxclust")
    expected = sorted(means[clusters == cluster, 0].mean() for cluster in range(1, 6))
    assert sorted(cn.merge([points], components=5).cumulants.mean[:, 0].tolist()) == pytest.approx(expected)


def test_small_parts_of_different_ranks_lose_nothing():
    samples, labels = table()
    settings = zip(sites_of(labels), (1, 2, 3), (2, 1, 3), strict=True)
    parts = [cn.estimate(samples[rows], labels[rows], 3, *rest, min_group_size=3) for rows, *rest in settings]
    merged = cn.merge(parts)
    assert merged.subspace is None
    assert_close(merged.cumulants, [torch.cat([part.cumulants[n] for part in parts]) for n in (1, 2, 3)])
    fewer = cn.merge(parts, components=2)
    assert np.unique(fewer.labels, return_counts=True)[1].tolist() == [1, 2, 2, 2]
    assert_close(fewer.by_class(3).cumulants, merged.by_class(3).cumulants)


def test_large_parts_meet_in_the_principal_directions_of_the_pooled_rows():
    samples, labels = table(600, 300)
    parts = [
        cn.estimate(samples[rows], labels[rows], 3, rank)
        for rows, rank in zip(sites_of(labels), (4, 6, 5), strict=True)
    ]
    merged, pooled = cn.merge(parts), cn.estimate(samples, labels, 3, 6)
    assert_close(
        [merged.subspace.basis, merged.subspace.residual], [pooled.subspace.basis, pooled.subspace.residual], 1e-8
    )
    assert_close(overall(merged), [torch.tensor(samples.mean(0)), torch.tensor(np.cov(samples.T, bias=True))])


def test_parts_without_a_rank_merge_to_the_pooled_estimate_with_one():
    samples, labels = table()
    merged = cn.merge([cn.estimate(samples[rows], labels[rows], 4) for rows in sites_of(labels)], rank=2)
    assert_close(merged.cumulants, cn.estimate(samples, labels, 4, 2).cumulants)


def test_directions_found_in_standardised_columns_stay_so():
    samples, labels = table()
    samples *= [1e4, 1, 1e-3, 1]

    def estimated(rows, rank):
        return cn.estimate(samples[rows], labels[rows], rank=rank)

    merged, unit = cn.merge([estimated(rows, 4) for rows in sites_of(labels)], rank=2), torch.tensor(samples.std(0))
    assert_close([merged.cumulants.mean / unit], [estimated(slice(None), 2).cumulants.mean / unit])


@pytest.mark.parametrize("rank", [None, 2])
def test_regressions_merge_by_the_names_of_their_targets(rank):
    samples = table()[0]
    targets = np.sin(samples[:, :2])
    first = cn.estimate(samples[:90], targets=targets[:90], order=4, target_names=["u", "v"])
    second = cn.estimate(samples[90:], targets=targets[90:, ::-1], order=4, target_names=["v", "u"])
    assert_close(
        cn.merge([first, second], rank=rank).joint, cn.estimate(samples, targets=targets, order=4, rank=rank).joint
    )


def test_a_version_1_file_needs_its_count():
    old = cn.load(FIXTURES / "statistics-v1.safetensors")
    new = cn.estimate(table(30, 3)[0], ["oak"] * 30, 4, input_names=["z", "y", "x"])
    with pytest.raises(cn.CumulantNetError, match=r"parts\[0\] does not say how many rows"):
        cn.merge([old, new])
    assert cn.merge([old, new], counts=[12, None]).counts.tolist() == [4, 34, 4]


def test_targets_of_ones_own_are_kept():
    def part(targets):
        return cn.Statistics(cn.Cumulants([[0.0], [1.0]]), [1, 1], targets, ["a", "b"], count=10)

    assert cn.merge([part([-1, 1])] * 2).targets.tolist() == [[-1], [1]]
    with pytest.raises(cn.CumulantNetError, match="class 'a' different targets"):
        cn.merge([part([-1, 1]), part(None)])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"order": 3}, r"parts\[0\] has order 2, but parts\[1\] has order 3"),
        ({"input_names": list("pqrt")}, r"only parts\[0\] has 's'; only parts\[1\] has 't'"),
        ({"input_names": None}, "names its inputs"),
        ({"input_names": list("pqrr")}, "two inputs one name"),
        ({"class_names": list("aabc")}, "two classes one name"),
        ({"unbiased": True}, "k-statistics"),
        ({"labels": None, "targets": np.arange(240)}, "regression"),
    ],
)
def test_what_cannot_be_merged_is_refused_with_the_difference(options, cause, tmp_path):
    samples, labels = table()
    usual = {"labels": labels, "input_names": NAMES}
    cn.estimate(samples, **usual | options).save(tmp_path / "other")
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.merge([cn.estimate(samples + 1, **usual), cn.load(tmp_path / "other")])


@pytest.mark.filterwarnings("error")
def test_small_components_are_joined():
    samples, labels = load_wine(return_X_y=True)
    assert cn.estimate(samples, labels, components=8, min_group_size=1).counts.min() < 2.5
    stats = cn.estimate(samples, labels, 3, components=8)
    assert stats.counts.min() > 9.99 and len(stats.labels) > 6
    assert_close(stats.by_class(3).cumulants, cn.estimate(samples, labels, 3).cumulants)
    with pytest.raises(cn.CumulantNetError, match="fewer rows; leave them out: '2'"):
        cn.estimate(samples, labels, min_group_size=50)
    with pytest.raises(cn.CumulantNetError, match="components is 1,001, above the limit"):
        cn.estimate(samples, labels, components=1001)
