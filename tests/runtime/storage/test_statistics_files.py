import os

import numpy as np
import pytest
import safetensors.torch
import torch
from places import FIXTURES

import cumulantnet as cn
from cumulantnet.runtime.base.container import container_kind, read_container, write_container

# Written by version 1 of the format from the call in `fixture_statistics`. Never rewrite it.
VERSION_1 = FIXTURES / "statistics-v1.safetensors"
SAMPLES = np.arange(36.0).reshape(12, 3) ** 2 % 11


def fixture_statistics():
    return cn.estimate(SAMPLES, ["oak", "élm", "ash"] * 4, order=4, rank=2, input_names=["x", "y", "z"])


def assert_same(loaded, stats, tolerance=0):
    assert (loaded.class_names, loaded.input_names) == (stats.class_names, stats.input_names)
    assert (loaded.labels.tolist(), repr(loaded)) == (stats.labels.tolist(), repr(stats))
    expected = [stats.weights, stats.targets, *stats.cumulants]
    torch.testing.assert_close([loaded.weights, loaded.targets, *loaded.cumulants], expected, rtol=0, atol=tolerance)


def test_version_1_still_opens():
    loaded = cn.load(VERSION_1)
    assert_same(loaded, fixture_statistics(), 1e-9)
    assert loaded.cumulants._reduced is loaded.subspace


@pytest.mark.parametrize(
    "build",
    [
        fixture_statistics,
        lambda: cn.estimate(SAMPLES, order=1),
        lambda: cn.estimate(SAMPLES, [True, False] * 6, 5, components=2, class_names=["<a>\n", '"b"']),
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
    stats.save(path)
    loaded = cn.load(str(path))
    path.write_bytes(bytes(path.stat().st_size))  # what was loaded does not depend on the file any more
    assert_same(loaded, stats)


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
    write_container(tmp_path / "future", "statistics", 2, {}, {})
    for name, kind, cause in [
        ("foreign", None, "not a cumulantnet statistics file"),
        ("pickle", None, "not in the safetensors format"),
        ("model", "model", "is a model file.*load_model"),
        ("future", "statistics", "version 2, which is newer"),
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
    fixture_statistics().save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(cn.CumulantNetError, match="No space left"):
        cn.estimate(SAMPLES).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(cn.load(path), fixture_statistics())
