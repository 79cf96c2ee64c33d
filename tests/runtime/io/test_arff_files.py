import gzip

import pytest

from cumulantnet import CumulantNetError
from cumulantnet.runtime.io.data_files import read_dataset
from cumulantnet.runtime.io.dataset import Reading

HEAD = """@relation trees
@attribute height numeric
@attribute 'girth cm' integer
@attribute kind {oak,'red ulmé'}
@data
"""
TREES = HEAD + "1.5,2.5,oak\n0,4,'red ulmé'\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **reading):
        (tmp_path / "trees").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(tmp_path / "trees", Reading(**reading))

    return read


@pytest.mark.parametrize(
    "content",
    [
        TREES,
        "% notes, 1, 2\n" * 300 + TREES + "%\n\n",
        TREES.replace("@attribute ", "@ATTRIBUTE\t")
        .replace("@relation trees", "@RELATION my trees")
        .replace(",", ", "),
        TREES.replace("}", "} % the species").replace("numeric", "REAL [0, 9]").replace("\n", "\r\n"),
        HEAD + "{0 1.5, 1 2.5}\n{1 4, 2 'red ulmé'}\n",
        gzip.compress(TREES.encode("utf-8-sig"), mtime=0),
    ],
    ids=["plain", "comments", "tabs and capitals", "remarks", "sparse", "packed"],
)
def test_arff_reads_the_same_however_it_was_written(read, content):
    dataset = read(content)
    assert (dataset.samples.tolist(), dataset.input_names) == ([[1.5, 2.5], [0, 4]], ("height", "girth cm"))
    assert (dataset.labels.tolist(), dataset.class_names) == ([0, 1], ("oak", "red ulmé"))


def test_a_last_nominal_attribute_is_the_class_unless_told_otherwise(read):
    table = "@relation r\n@attribute day date 'yyyy'\n@attribute a real\n@attribute sick {0,1}\n@data\n"
    table += "'1999',5,1\n'2000',6,0"
    assert read(table, ignore=["day"]).labels.tolist() == [1, 0]
    assert read(table, ignore=["sick"]).labels is None
    assert read(table, inputs=["a", "sick"]).samples.tolist() == [[5, 1], [6, 0]]
    assert read(table, targets=["a"]).targets.tolist() == [[5], [6]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TREES.replace("2.5", "?"), r"row 6, column 2 \('girth cm'\): the value is missing"),
        (TREES.replace("2.5,oak", "2.5,?"), "row 6, column 3 .* label is missing"),
        (TREES.replace("2.5,oak", "2.5,ash"), "row 6 is not valid ARFF: a value is not in"),
        (TREES.replace("2.5,oak", "2.5,oak,{3}"), "row 6 is not valid ARFF"),
        (TREES.replace("2.5,oak", "2.5,7,oak"), "row 6 is not valid ARFF: .* one value for each"),
        (TREES.replace("{oak,", "{" + "a," * 60 + "old oak,"), "row 4 is not valid ARFF: .* quote"),
        (TREES.replace("@data", ""), "not valid ARFF: .* @data"),
        (HEAD, "no rows"),
    ],
)
def test_faulty_arff_is_refused_with_its_place(read, content, message):
    with pytest.raises(CumulantNetError, match=message):
        read(content)
