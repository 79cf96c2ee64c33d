import os

import numpy as np
import pytest
import safetensors.torch
import torch
from finite_oracle import assert_close
from places import FIXTURES

import cumulantnet as cn
from cumulantnet.runtime.base.container import container_kind, read_container, write_container

# Written by version 1 of the format from the call in `fixture_statistics`. Never rewrite it.
VERSION_1 = FIXTURES / "statistics-v1.safetensors"
VERSION_2 = FIXTURES / "statistics-v2.safetensors"  # likewise, from `wide_regression`, in float32
VERSION_3 = FIXTURES / "statistics-v3.safetensors"  # and from `small_images`, as confidential
SAMPLES = np.arange(36.0).reshape(12, 3) ** 2 % 11


def fixture_statistics():
    return cn.estimate(SAMPLES, ["oak", "élm", "ash"] * 4, order=4, rank=2, units=1, input_names=["x", "y", "z"])


def wide_regression():
    """Its residual is stored as a factor, and its covariance as a triangle."""
    samples = np.arange(6 * 70.0).reshape(6, 70) ** 2 % 13
    return cn.estimate(samples, targets=samples[:, :2] ** 2, order=3, rank=2, units=1, target_names=["a", "b"])


def small_images():
    return cn.estimate(SAMPLES.reshape(6, 2, 3), [0, 1] * 3, order=3, rank=2)


def assert_same(loaded, stats, tolerance=0):
    assert (loaded.class_names, loaded.input_names) == (stats.class_names, stats.input_names)
    assert (loaded.labels.tolist(), repr(loaded)) == (stats.labels.tolist(), repr(stats))
    expected = [stats.weights, stats.targets, *stats.cumulants]
    torch.testing.assert_close([loaded.weights, loaded.targets, *loaded.cumulants], expected, rtol=0, atol=tolerance)


def test_version_1_still_opens():
    loaded = cn.load(VERSION_1)
    assert_same(loaded, fixture_statistics(), 1e-9)
    assert loaded.cumulants.subspace is loaded.subspace
    assert loaded.count is loaded.counts is None


def test_version_2_still_opens():
    loaded, stats = cn.load(VERSION_2), wide_regression()
    assert (loaded.count, loaded.target_names, repr(loaded)) == (6, ("a", "b"), repr(stats))
    assert_close(loaded.joint, stats.joint, 1e-5)
    assert read_container(VERSION_2, "statistics", 2).tensors["residual.ranks"].tolist() == [7]


def test_version_3_still_opens():
    loaded, stats = cn.load(VERSION_3), small_images()
    assert_same(loaded, stats, 1e-9)
    assert (loaded.count, loaded.confidential, loaded.sample_shape) == (6, True, (2, 3))
    with pytest.raises(cn.CumulantNetError, match="the same rows"):
        cn.merge([loaded, stats])


def test_names_beyond_the_limit_of_the_header_are_refused(tmp_path):
    with pytest.raises(cn.CumulantNetError, match="100 MB of names"):
        cn.estimate(SAMPLES[:, 0], input_names=["x" * 10**8]).save(tmp_path / "s")


def size_of(stats, path, *dtype):
    stats.save(path, *dtype, confidential=True)
    return path.stat().st_size


def test_a_file_grows_in_step_with_the_classes(tmp_path):
    def saved(classes):
        samples = np.random.default_rng(0).normal(size=(4 * classes, 2))
        return size_of(cn.estimate(samples, np.arange(len(samples)) % classes), tmp_path / "s")

    assert saved(30) * 11 > saved(300)
    assert torch.equal(cn.load(tmp_path / "s").targets, torch.eye(300).double())


@pytest.mark.parametrize(("rows", "numbers"), [(6, 6 * 100), (300, 100 + 5050)])
def test_a_covariance_takes_the_room_of_its_factor_or_its_triangle(rows, numbers, tmp_path):
    stats = cn.estimate(1e7 + np.random.default_rng(0).normal(size=(rows, 100)) * np.logspace(-2, 6, 100))
    units = stats.cumulants.cov.diagonal(dim1=1, dim2=2).sqrt()
    for dtype, tolerance in [(torch.float64, 1e-13), (torch.float32, 1e-6)]:
        assert size_of(stats, tmp_path / "s", dtype) < numbers * dtype.itemsize + 1200
        loaded = cn.load(tmp_path / "s").cumulants
        assert torch.equal(loaded.mean, stats.cumulants.mean)
        assert ((loaded.cov - stats.cumulants.cov) / units / units.T).abs().max() < tolerance


@pytest.mark.parametrize(
    ("scale", "dtype", "cause"), [(1e12, 32, "cannot hold"), (1e-12, 32, "cannot"), (1, 16, "dtype")]
)
def test_a_type_that_would_lose_the_numbers_is_refused(scale, dtype, cause, tmp_path):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.estimate(scale * SAMPLES, order=4).save(tmp_path / "s", getattr(torch, f"float{dtype}"), confidential=True)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("residual.ranks", lambda ranks: ranks + 1),
        ("cumulant.2.ranks", lambda ranks: ranks - 1),
        ("cumulant.2", lambda entries: -entries),
        ("basis", lambda basis: basis + 1),
        ("basis", lambda basis: basis.long()),
    ],
)
def test_version_2_is_not_taken_on_trust(name, change, tmp_path):
    stored = read_container(VERSION_2, "statistics", 2)
    tensors = {**stored.tensors, name: change(stored.tensors[name])}
    write_container(tmp_path / "bad", "statistics", 2, tensors, stored.header)
    with pytest.raises(cn.CumulantNetError, match="damaged"):
        cn.load(tmp_path / "bad")


@pytest.mark.parametrize(
    "build",
    [
        fixture_statistics,
        lambda: cn.estimate(SAMPLES, order=1),
        lambda: cn.estimate(SAMPLES[:, :2], targets=SAMPLES[:, 2], order=3),
        lambda: cn.estimate(
            SAMPLES, [True, False] * 6, 5, components=2, min_group_size=1, class_names=["<a>\n", '"b"']
        ),
        lambda: cn.Statistics(
            cn.Cumulants(torch.arange(6.0).reshape(3, 2).T.requires_grad_(), torch.eye(3).expand(2, 3, 3)),
            [1, 2],
            np.arange(6.0).reshape(3, 2).T,
            [0.5, -2.25],
        ),
    ],
)
def test_a_round_trip_keeps_every_bit(build, tmp_path):
    stats, path = build(), tmp_path / "new folder" / "stats.safetensors"
    stats.save(path, confidential=True)
    loaded = cn.load(str(path))
    path.write_bytes(bytes(path.stat().st_size))  # what was loaded does not depend on the file any more
    assert_same(loaded, stats)
    assert loaded.count == stats.count


def test_no_damaged_byte_or_cut_goes_unnoticed(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "damaged.safetensors"
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 3))
    for content in [*flipped, *(whole[:at] for at in range(0, len(whole), 97)), whole + b"x"]:
        path.write_bytes(content)
        with pytest.raises(cn.CumulantNetError, match=r"damaged\.safetensors"):
            cn.load(path)


def test_foreign_and_newer_files_are_told_apart(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "foreign")
    torch.save({"weight": torch.ones(2)}, tmp_path / "pickle")
    write_container(tmp_path / "model", "model", 1, {}, {})
    write_container(tmp_path / "future", "statistics", 4, {}, {})
    for name, kind, cause in [
        ("foreign", None, "not a cumulantnet statistics file"),
        ("pickle", None, "not in the safetensors format"),
        ("model", "model", "is a model file.*load_model"),
        ("future", "statistics", "version 4, which is newer"),
        ("absent", None, "cannot read"),
        ("", None, "cannot read"),
    ]:
        assert container_kind(tmp_path / name) == kind
        with pytest.raises(cn.CumulantNetError, match=cause):
            cn.load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("cumulant.4", lambda tensor: tensor[:, 1:], "shape"),
        ("cumulant.3", lambda tensor: tensor * np.nan, "NaN"),
        ("cumulant.2", lambda tensor: -tensor, "indefinite"),
        ("basis", lambda tensor: tensor.long(), "type"),
        ("weights", lambda tensor: tensor[1:], "weights"),
    ],
)
def test_a_good_checksum_does_not_excuse_bad_content(name, change, cause, tmp_path):
    stored = read_container(VERSION_1, "statistics", 1)
    tensors = {**stored.tensors, name: change(stored.tensors[name])}
    write_container(tmp_path / "bad", "statistics", 1, tensors, stored.header)
    with pytest.raises(cn.CumulantNetError, match=f"damaged.*{cause}"):
        cn.load(tmp_path / "bad")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "stats.safetensors"
    fixture_statistics().save(path, confidential=True)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(cn.CumulantNetError, match="No space left"):
        cn.estimate(SAMPLES).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(cn.load(path), fixture_statistics())
