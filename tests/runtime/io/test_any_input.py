"""Whatever a reader is given, it returns a sound result or raises a CumulantNetError."""

import contextlib
import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from idx_files import IMAGES, idx_bytes

import cumulantnet as cn
from cumulantnet._base.activation_text import parse_activation
from cumulantnet.runtime.base.container import read_container, write_container
from cumulantnet.runtime.io.data_files import read_dataset
from cumulantnet.runtime.io.dataset import Reading

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLES = 150


def seeded(examples=EXAMPLES):
    return settings(derandomize=True, deadline=None, max_examples=examples, database=None)


def texts(*pieces, most=25):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


@st.composite
def damaged(draw, content):
    """With a few bytes changed, put in or cut out."""
    content = bytearray(content)
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(content)))
        new = draw(st.binary(max_size=2) | st.sampled_from([b"9", b"-", b",", b"'", b"(", b"{", b"\n", b"9" * 12]))
        content[start : start + draw(st.sampled_from([len(new), len(new), 0, 5, len(content)]))] = new
    return bytes(content)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


NUMBERS = np.arange(12.0).reshape(4, 3)
FILES = {
    "csv": 'Trees\nhöhe;b;label\n1,5;2;"oak"\n# more\n3,5;1.004;elm\n'.encode(),
    "utf-16": "a\tb\tlabel\n1.5\t2\toak\n3.5\t4\telm\n".encode("utf-16"),
    "arff": b"@relation r\n@attribute a real\n@attribute 'b' {1,2}\n@attribute c {x,'y z'}\n"
    b"@data\n1,2,x\n{0 5, 2 'y z'}\n",
    "gzip": gzip.compress(b"a,b,label\n1,2,x\n3,4,y\n", mtime=0),
    "npy": saved(np.save, NUMBERS),
    "records": saved(np.save, np.rec.fromarrays([*NUMBERS.T, list("xyxy")], names="a,b,c,label")),
    "npz": saved(np.savez, a=NUMBERS, label=np.arange(4)),
    "packed npz": saved(np.savez_compressed, a=NUMBERS, label=np.arange(4)),
    "idx": idx_bytes(IMAGES),
}
COLUMNS = st.sampled_from(["a", "label", "1", "-1", "0", "99", "1.5", ""])
READINGS = st.just(Reading()) | st.builds(
    lambda answer, **text: Reading(**answer, **text),
    answer=st.fixed_dictionaries({"label": st.none() | COLUMNS})
    | st.fixed_dictionaries({"targets": st.tuples(COLUMNS)}),
    ignore=st.lists(COLUMNS, max_size=1),
    inputs=st.sampled_from([None, None, ["a"]]),
    header=st.sampled_from([None, None, None, 0, 1, 2, 9]),
    separator=st.sampled_from([None, None, None, "", " ", ";"]),
    encoding=st.sampled_from([None, None, None, "cp850", "utf-16", "idna"]),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("any") / "input"


def read_or_refuse(path, content, reading):
    path.unlink(missing_ok=True)  # the last one may still be mapped
    path.write_bytes(content)
    try:
        dataset = read_dataset(path, reading)
    except cn.CumulantNetError as error:
        assert str(path) in str(error)
        return
    count, width = dataset.samples.shape
    assert count and width and np.isfinite(dataset.samples).all()
    if dataset.labels is not None:
        assert len(dataset.labels) == count and set(dataset.labels) == set(range(len(dataset.class_names)))
    if dataset.targets is not None:
        assert len(dataset.targets) == count and np.isfinite(dataset.targets).all()


@seeded(4 * EXAMPLES)
@given(text=texts(*'1,;\t "#\n\n\n.-é\0\r', "2.5", "1,2\n", "label", "NA", "a", "0", "sep=;\n"), reading=READINGS)
def test_any_text(path, text, reading):
    read_or_refuse(path, text.encode(), reading)


@pytest.mark.parametrize("kind", FILES)
@seeded()
@given(data=st.data(), reading=READINGS)
def test_any_damage_to_a_data_file(path, kind, data, reading):
    read_or_refuse(path, data.draw(damaged(FILES[kind])), reading)


@seeded(4 * EXAMPLES)
@given(texts(*"zzz+-*/^()(), .0129ae", "**", "1e9", "relu", "elu", "relu_polynomial", "quadratic", "é", "²", most=12))
def test_any_activation_text(text):
    with contextlib.suppress(cn.CumulantNetError):
        parsed = parse_activation(text)
        assert not parsed.family.is_polynomial or all(np.isfinite(parsed.numeric_coefficients()))


@pytest.fixture(scope="module", params=["statistics", "model"])
def stored(request, tmp_path_factory):
    """The kind, its reader, and a sound file."""
    file = tmp_path_factory.mktemp("stored") / "file"
    if request.param == "model":
        cn.save_model(cn.mlp([2, 3, 1], seed=0), file, class_names=["a", "b"])
        return request.param, cn.load_model, file
    cn.estimate(np.random.default_rng(0).normal(size=(20, 3)), [0, 1] * 10, order=3, rank=2).save(file)
    return request.param, cn.load, file


@seeded()
@given(data=st.data())
def test_damage_to_a_saved_file_is_refused_or_harmless(path, stored, data):
    _, load, file = stored
    path.write_bytes(data.draw(damaged(file.read_bytes())))
    with contextlib.suppress(cn.CumulantNetError):
        assert repr(load(path)) == repr(load(file))


def places(value):
    """Each container within a JSON value, with each of its keys."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@seeded()
@given(data=st.data(), value=st.sampled_from([None, -1, 0, 2, 10**30, 1.5, "", "x", [], [0], [[]], {}, True]))
def test_any_header_under_a_right_checksum(path, stored, data, value):
    kind, load, file = stored
    container = read_container(file, kind, 99)
    header = json.loads(json.dumps(container.header))
    owner, key = places(header)[data.draw(st.integers(0, len(places(header)) - 1))]
    owner[key] = value
    write_container(path, kind, container.version, container.tensors, header)
    with contextlib.suppress(cn.CumulantNetError):
        assert type(load(path)) is type(load(file))
