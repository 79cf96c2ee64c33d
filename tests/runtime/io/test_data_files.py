import gzip
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from idx_files import IMAGES, LABELS, idx_bytes

from cumulantnet import CumulantNetError
from cumulantnet.runtime.base import memory
from cumulantnet.runtime.io.data_files import read_dataset
from cumulantnet.runtime.io.dataset import Reading

SAMPLES = np.arange(12.0).reshape(4, 3) / 4
CLASSES = np.array([10, 2, 2, 10])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, **reading):
    return read_dataset(path, Reading(**reading))


def assert_is_the_example(dataset):
    np.testing.assert_array_equal(dataset.samples, SAMPLES)
    assert (dataset.labels.tolist(), dataset.class_names) == ([1, 0, 0, 1], ("2", "10"))


@pytest.mark.parametrize("column", [0, 1, 3])
def test_npy_with_labels_in_a_column(tmp_path, column):
    np.save("a.npy", np.insert(SAMPLES, column, CLASSES, axis=1))
    assert_is_the_example(read((tmp_path / "a.npy").rename("misnamed.csv"), label=str(column + 1)))


def test_npy_with_labels_in_another_file(tmp_path):
    np.save("a.npy", np.asfortranarray(SAMPLES).astype(">f4"))
    np.save("y.npy", CLASSES[:, None])
    (tmp_path / "y.txt").write_text("label\n10\n2\n2.0\n10\n\n")
    assert_is_the_example(read("a.npy", label="y.npy"))
    assert_is_the_example(read("a.npy", label="y.txt"))
    assert read("a.npy").labels is None


def test_npy_with_named_fields():
    np.save("a.npy", np.rec.fromarrays([*SAMPLES.T, CLASSES], names="a,b,c,Target"))
    assert_is_the_example(read("a.npy"))
    assert read("a.npy", inputs=["c", "a"]).samples.tolist() == SAMPLES[:, [2, 0]].tolist()


def test_a_large_npy_is_mapped_not_loaded():
    np.save("a.npy", np.zeros((5000, 1001)))
    tracemalloc.start()
    dataset = read("a.npy", label="-1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.samples.shape == (5000, 1000)
    assert peak < dataset.samples.nbytes / 3


@pytest.mark.parametrize("names", [("X", "y"), ("data", "target"), ("arr_0", "arr_1")])
def test_npz(names):
    np.savez_compressed("a.npz", **dict(zip(names, (SAMPLES, CLASSES), strict=True)))
    assert_is_the_example(read("a.npz"))


def test_npz_with_text_or_one_hot_labels_and_images():
    np.savez("a.npz", x=IMAGES, y=np.array([b"b", b"a"] * 3))
    assert (read("a.npz").samples.shape, read("a.npz").class_names) == ((6, 4), ("a", "b"))
    np.savez("a.npz", x=SAMPLES, y=np.eye(3)[[2, 0, 1, 0]])
    assert read("a.npz").labels.tolist() == [2, 0, 1, 0]


def test_npz_with_several_sets_needs_a_choice():
    np.savez("a.npz", x_train=SAMPLES, y_train=CLASSES, x_test=SAMPLES[:2], y_test=CLASSES[:2])
    with pytest.raises(CumulantNetError, match="--label which of 'x_train', 'y_train'"):
        read("a.npz")
    dataset = read("a.npz", label="y_train")
    assert_is_the_example(dataset)
    assert "'x_test', 'y_test' are not used" in dataset.notes[-1]


def test_idx_finds_its_labels_and_scales_images(tmp_path):
    (tmp_path / "a-images.idx3-ubyte").write_bytes(idx_bytes(IMAGES))
    (tmp_path / "a-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(LABELS)))
    dataset = read("a-images.idx3-ubyte")
    np.testing.assert_allclose(dataset.samples, IMAGES.reshape(6, 4) / 255, rtol=1e-6)
    assert [int(dataset.class_names[index]) for index in dataset.labels] == LABELS.tolist()


def test_idx_of_other_types(tmp_path):
    (tmp_path / "x").write_bytes(idx_bytes(SAMPLES))
    (tmp_path / "y").write_bytes(idx_bytes(CLASSES.astype(np.int32)))
    assert_is_the_example(read("x", label="y"))


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_nothing_is_unpickled(tmp_path):
    np.save("a.npy", np.array([Trap()]))
    np.savez("a.npz", x=SAMPLES, y=np.array([Trap()] * 4))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Trap()))
    for name in ("a.npy", "a.npz", "a.pkl"):
        with pytest.raises(CumulantNetError, match="pickle"):
            read(name)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.where(SAMPLES == 1.25, np.nan, SAMPLES), "y": CLASSES}, "row 2, column 3"),
        ({"x": SAMPLES, "y": [1, 2, np.nan, 1]}, "row 3 of the array 'y': the label is missing"),
        ({"x": SAMPLES, "y": CLASSES[:3]}, "4 samples, but the labels"),
        ({"x": SAMPLES * 1j, "y": CLASSES}, "real numbers"),
        ({"x": SAMPLES[:0], "y": CLASSES[:0]}, "no samples"),
        ({"x": SAMPLES, "z": SAMPLES, "y": CLASSES}, "--ignore"),
    ],
)
def test_bad_arrays(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(CumulantNetError, match=message):
        read("a.npz")


def test_files_that_are_cut_off_missing_or_foreign(tmp_path):
    np.save("a.npy", SAMPLES)
    np.savez("a.npz", x=SAMPLES, y=CLASSES)
    for content in ((tmp_path / "a.npy").read_bytes(), (tmp_path / "a.npz").read_bytes(), idx_bytes(IMAGES)):
        for length in range(7, len(content), 9):
            (tmp_path / "cut").write_bytes(content[:length])
            with pytest.raises(CumulantNetError, match=r"cut off|no IDX"):
                read("cut")
    with zipfile.ZipFile("a.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(CumulantNetError, match="save the sheet as CSV"):
        read("a.xlsx")
    with pytest.raises(CumulantNetError, match="cannot read absent"):
        read("absent")


def test_targets_in_columns_files_arrays_and_fields(tmp_path):
    values = np.array([[0.5, 1], [1.5, 2], [2.5, 3], [3.5, 4]])
    np.save("wide.npy", np.hstack([SAMPLES, values]))
    np.save("x.npy", SAMPLES)
    np.save("y.npy", values)
    (tmp_path / "y.csv").write_text("u;target\n0,5;1\n1,5;2\n2,5;3\n3,5;4\n")
    np.savez("a.npz", x=SAMPLES, y=values)
    np.save("fields.npy", np.rec.fromarrays([*SAMPLES.T, *values.T], names="a,b,c,u,v"))
    cases = [("wide.npy", "4 -1"), ("x.npy", "y.npy"), ("x.npy", "y.csv"), ("a.npz", "y"), ("fields.npy", "u v")]
    for file, targets in cases:
        dataset = read(file, targets=targets.split())
        assert (dataset.samples.tolist(), dataset.targets.tolist()) == (SAMPLES.tolist(), values.tolist())
    assert dataset.target_names == ("u", "v")
    np.savez("a.npz", x=SAMPLES, y=[1, 2, np.inf, 4])
    with pytest.raises(CumulantNetError, match="row 3 of the array 'y'"):
        read("a.npz", targets=["y"])


@pytest.mark.filterwarnings("ignore:Stored array in format 2.0")
def test_npy_with_thousands_of_fields():
    values = np.arange(6000.0).reshape(2, 3000)
    np.save("a.npy", np.rec.fromarrays(values.T, names=[f"wavelength_{index}" for index in range(3000)]))
    np.testing.assert_array_equal(read("a.npy").samples, values)


def test_what_would_not_fit_in_memory_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 0)
    (tmp_path / "a.gz").write_bytes(gzip.compress(bytes(2**22), 1) * 100)
    np.savez_compressed("a.npz", x=np.zeros((5000, 1000)), y=np.zeros(5000))
    attributes = "".join(f"@attribute a{index} real\n" for index in range(2000))
    (tmp_path / "a.arff").write_text(f"@relation r\n{attributes}@data\n" + "{}\n" * 10**5)
    for name in ("a.gz", "a.npz", "a.arff"):
        with pytest.raises(CumulantNetError, match=r"memory.* npy file"):
            read(name)


@pytest.mark.parametrize("kind", ["<U1", ">U1"])
def test_text_with_a_code_that_is_no_character_is_called_damaged(kind, tmp_path):
    records = np.array([(1.0, "a"), (2.0, "b")], [("x", "f8"), ("label", kind)])
    np.save(tmp_path / "records.npy", records)
    assert read(tmp_path / "records.npy").class_names == ("a", "b")
    records.view(np.uint8)[-4:] = 0x7F
    np.save(tmp_path / "records.npy", records)
    with pytest.raises(CumulantNetError, match=r"damaged.*no character"):
        read(tmp_path / "records.npy")
