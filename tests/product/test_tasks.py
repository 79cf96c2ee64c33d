import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
import torch
from idx_files import IMAGES, LABELS, idx_bytes
from scipy.stats import norm
from torch import nn

from cumulantnet import CumulantNetError, tasks
from cumulantnet.runtime.io import mnist as _mnist


@pytest.mark.parametrize(("task", "published"), [(tasks.xor, 0.92907), (tasks.hills, 0.97977)])
def test_best_accuracy_is_the_integral_of_the_likelier_class(task, published):
    stats = task().components
    grid, step = np.linspace(-3, 3, 1501, retstep=True)
    across, up = norm.pdf(grid, stats.cumulants.mean.numpy().T[..., None], 0.05**0.5)
    weights = stats.weights.numpy()[:, None]
    densities = [(weights * across)[stats.labels == k].T @ up[stats.labels == k] for k in (0, 1)]
    assert task().best_accuracy == pytest.approx(np.maximum(*densities).sum() * step**2, abs=1e-5)
    assert task().best_accuracy == pytest.approx(published, abs=1e-5)


def test_the_classes_of_hills_differ_first_at_order_three():
    mean, cov, third = tasks.hills().classes(3).cumulants
    np.testing.assert_allclose(mean, 0, atol=1e-14)
    np.testing.assert_allclose(cov, [np.diag([0.8, 0.05])] * 2, atol=1e-14)
    np.testing.assert_allclose(third[:, 0, 0, 0], [-0.75, 0.75])


def test_samples_of_xor_reach_the_best_accuracy_by_their_quadrant():
    task = tasks.xor()
    samples, labels = task.sample(40_000, seed=3)
    assert np.mean((samples.prod(axis=1) > 0) == labels) == pytest.approx(task.best_accuracy, abs=0.005)
    np.testing.assert_array_equal(samples, task.sample(40_000, seed=3)[0])


def test_digits():
    task = tasks.digits()
    assert (task.train[0].shape, task.test[0].shape) == ((1438, 64), (359, 64))
    assert (task.train[0].min(), task.train[0].max()) == (0, 1)
    assert set(task.test[1]) == set(range(10))


def test_accuracy():
    outputs = np.array([[0.1], [0.9], [0.6], [np.float32(0.2)]])
    assert tasks.accuracy(nn.Identity(), outputs, [0, 1, 0, 0]) == 0.75
    assert tasks.accuracy(nn.Identity(), outputs, ["cat", "dog", "dog", "cat"]) == 1
    assert tasks.accuracy(nn.Identity(), outputs, [1, 1, 1, 1]) == 0.5
    dropout = nn.Dropout(0.9)
    assert tasks.accuracy(dropout, torch.eye(5)[[4, 2, 2]], [4, 2, 2]) == 1
    assert dropout.training
    with pytest.raises(CumulantNetError, match="4 classes, but the model tells 2 apart"):
        tasks.accuracy(nn.Identity(), outputs, [0, 1, 2, 3])
    with pytest.raises(CumulantNetError, match="3 labels"):
        tasks.accuracy(nn.Identity(), outputs, [0, 1, 0])
    with pytest.raises(CumulantNetError, match="cannot take samples"):
        tasks.accuracy(nn.Linear(3, 1), outputs, [0, 1, 0, 0])


def test_accuracy_matches_text_labels_with_the_names_of_a_model():
    model = nn.Identity()
    model.class_names = ("2", "10", "x")
    assert tasks.accuracy(model, np.eye(3), ["2", "10", "x"]) == 1
    assert tasks.accuracy(model, np.eye(3), ["2", "x", "x"]) == pytest.approx(2 / 3)
    with pytest.raises(CumulantNetError, match="does not know the class 'y'"):
        tasks.accuracy(model, np.eye(3), ["2", "10", "y"])


def test_accuracy_never_scrambles_the_axes_of_a_sample():
    model, images = nn.Sequential(nn.Flatten()), np.eye(12).reshape(12, 3, 2, 2)
    model.input_shape = (3, 2, 2)
    assert tasks.accuracy(model, images, range(12)) == tasks.accuracy(model, np.eye(12), range(12)) == 1
    with pytest.raises(CumulantNetError, match=r"shape \(2, 2, 3\); transpose"):
        tasks.accuracy(model, images.transpose(0, 2, 3, 1), range(12))


def write_set(folder, pattern="{part}-{kind}-idx{axes}-ubyte.gz", test="t10k"):
    for part, rows in (("train", slice(6)), (test, slice(2))):
        for kind, array in (("images", IMAGES[rows]), ("labels", LABELS[rows])):
            path = folder / pattern.format(part=part, kind=kind, axes=array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(idx_bytes(array)) if path.suffix == ".gz" else idx_bytes(array))


def assert_is_the_set(task):
    np.testing.assert_allclose(task.train[0], IMAGES.reshape(6, 4) / 255, rtol=1e-6)
    assert (task.train[1].tolist(), task.test[1].tolist()) == (LABELS.tolist(), LABELS[:2].tolist())


@pytest.mark.parametrize(
    ("pattern", "test"),
    [
        ("{part}-{kind}-idx{axes}-ubyte.gz", "t10k"),
        ("{part}-{kind}.idx{axes}-ubyte", "t10k"),
        ("emnist-digits-{part}-{kind}-idx{axes}-ubyte", "test"),
        ("MNIST/raw/{part}-{kind}-idx{axes}-ubyte", "t10k"),
        ("{part}-{kind}-idx{axes}-ubyte/{part}-{kind}-idx{axes}-ubyte", "t10k"),
    ],
)
def test_mnist_under_its_usual_names(tmp_path, pattern, test):
    write_set(tmp_path, pattern, test)
    assert_is_the_set(tasks.mnist(tmp_path))


def test_a_folder_may_hold_packed_and_unpacked_files_but_only_one_set(tmp_path):
    with pytest.raises(CumulantNetError, match="no train images"):
        tasks.mnist(tmp_path)
    write_set(tmp_path)
    write_set(tmp_path, "{part}-{kind}-idx{axes}-ubyte")
    assert_is_the_set(tasks.mnist(tmp_path))
    write_set(tmp_path, "other-{part}-{kind}")
    with pytest.raises(CumulantNetError, match="several sets"):
        tasks.mnist(tmp_path)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A small set on a loopback server, in MNIST's place. The first mirror has no files."""
    served = tmp_path / "served"
    write_set(served / "good")
    digests = {
        path.name: hashlib.sha256(gzip.decompress(path.read_bytes())).hexdigest()
        for path in (served / "good").iterdir()
    }
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(_mnist, "_MIRRORS", (f"{base}/empty/", f"{base}/good/"))
        monkeypatch.setattr(_mnist, "_SHA256", digests)
        monkeypatch.setenv("CUMULANTNET_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served / "good"
        server.shutdown()


def test_mnist_is_downloaded_once_and_again_if_damaged(mirror, tmp_path, capsys):
    assert_is_the_set(tasks.mnist())
    assert capsys.readouterr().out == ""
    (tmp_path / "cache/mnist/train-images-idx3-ubyte.gz").write_bytes(b"damaged")
    assert_is_the_set(tasks.mnist())
    for path in mirror.iterdir():
        path.unlink()
    assert_is_the_set(tasks.mnist())


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    (mirror / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(IMAGES + 1)))
    with pytest.raises(CumulantNetError, match=r"wrong checksum.*--data-dir"):
        tasks.mnist()
    assert all(path.name.endswith(".gz") for path in (tmp_path / "cache/mnist").iterdir())
    assert not (tmp_path / "cache/mnist/train-images-idx3-ubyte.gz").exists()


def test_the_real_mnist_has_the_checksums_of_the_download(mnist_dir):
    found = {path for name in ("*-idx?-ubyte*", "*.idx?-ubyte*") for path in mnist_dir.glob(name)}
    for digest in _mnist._SHA256.values():
        assert any(_mnist._is_intact(path, digest) for path in sorted(found))
