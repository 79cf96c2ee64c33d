import itertools
import shutil
import sys
from xml.etree import ElementTree

import pytest

import cumulantnet as cn
from cumulantnet.cli import main
from cumulantnet.diagrams.layout import Skeleton, lay_out

SVG = "{http://www.w3.org/2000/svg}"


def test_render_writes_each_diagram_and_a_sheet(tmp_path):
    assert main(["render", "--order", "2", "--out", str(tmp_path / "new")]) == 0
    files = {path.stem: ElementTree.parse(path).getroot() for path in (tmp_path / "new").iterdir()}
    assert len(list(files.pop("sheet").iter(f"{SVG}svg"))) == 1 + 7
    for diagram in cn.derive(2).diagrams:
        root = files.pop(diagram.id)
        lines = [path for path in root.iter(f"{SVG}path") if path.get("fill") == "none"]
        assert len(lines) == sum(diagram.legs) + diagram.alpha_order
        assert len(list(root.iter(f"{SVG}circle"))) == len(diagram.cumulants) + diagram.alpha_order
        assert f"factor {diagram.weight} " in "".join(root.itertext())
    assert not files


@pytest.mark.parametrize(
    "arguments",
    [
        {"order": 3, "dressed": True},
        {"order": 2, "activation": "relu", "input_order": 4},
        {"order": 1, "activation": "general"},
        {"order": 1, "activation": "c + lambda z - (my_gain + x_1/2) z^2 + a__b_ z^3 + Alpha z^4"},
        {"order": 2, "input_order": 1},
    ],
)
def test_every_kind_of_vertex_is_drawn(arguments):
    expansion = cn.derive(**arguments)
    sheet = expansion.svg()
    assert len(list(ElementTree.fromstring(sheet).iter(f"{SVG}svg"))) == 1 + len(expansion.diagrams)
    assert "nan" not in sheet
    assert sheet._repr_svg_() in expansion._repr_html_()


def test_nodes_keep_apart():
    diagrams = [*cn.derive(4).diagrams, *cn.derive(2, "cubic").diagrams, *cn.derive(1, "z^9", 1).diagrams]
    for diagram, at in zip(diagrams, lay_out([Skeleton.of(diagram) for diagram in diagrams]), strict=True):
        assert min(abs(a - b) for a, b in itertools.combinations(at.values(), 2)) > 0.5, diagram.id


def test_one_drawing_by_id_is_the_same_alone_and_on_the_sheet():
    expansion = cn.derive(2)
    assert "<title>2*alpha**2*Sigma[r,s]**2</title>" in expansion.svg("rs.rs")
    assert expansion.svg("rs.rs") in expansion.svg()
    with pytest.raises(cn.CumulantNetError, match="no diagram"):
        expansion.svg("rst")


def test_pygraphviz_stands_in_for_dot(monkeypatch):
    pytest.importorskip("pygraphviz")
    monkeypatch.setenv("PATH", "")
    assert shutil.which("dot") is None
    assert cn.derive(3, input_order=2).svg().count("<svg") == 1 + 4


def test_without_graphviz_the_message_names_the_fix(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert main(["render", "--order", "1", "--out", str(tmp_path)]) == 2
    assert "pip install pygraphviz" in capsys.readouterr().err
    assert r"\mu_{y,r}" in cn.derive(1)._repr_html_()


def test_a_file_is_not_taken_for_the_folder(tmp_path, capsys):
    (tmp_path / "notes").write_text("kept")
    assert main(["render", "--order", "1", "--out", str(tmp_path / "notes")]) == 2
    assert "name a folder" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "kept"


def test_render_needs_a_path():
    with pytest.raises(cn.CumulantNetError, match="path of a folder, not int"):
        cn.derive(1).render(3)
