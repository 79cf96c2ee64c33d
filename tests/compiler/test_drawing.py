import itertools
import re
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import cumulantnet as cn
from cumulantnet.cli import main
from cumulantnet.diagrams.draw.drawing import draw
from cumulantnet.diagrams.draw.picture import Curve, Disc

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


def illegibility(drawn):
    """In pixels: the longest stretch on which two lines touch, and the least gap from a line to a foreign node."""
    (picture,) = draw([drawn])
    curves = [np.array(shape.along(200)) for shape in picture.parts if isinstance(shape, Curve)]
    radii = {end: 5.0 for curve in curves for end in curve[[0, -1]]}
    radii |= {shape.centre: max(shape.radius, 5.0) for shape in picture.parts if isinstance(shape, Disc)}
    gaps = [
        np.abs(curve - node).min() - radius
        for curve in curves
        for node, radius in radii.items()
        if np.abs(curve[[0, -1]] - node).min() > 1e-6
    ]
    merged = [0.0]
    for one, other in itertools.permutations(curves, 2):
        visible = np.all([np.abs(one - node) > radius for node, radius in radii.items()], axis=0)
        touching = visible & (np.abs(one[:, None] - other).min(1) < 1.5)
        merged.append(np.abs(np.diff(one))[touching[1:]].sum())
    return max(merged), min(gaps, default=np.inf)


@pytest.mark.parametrize(
    ("arguments", "named", "step"),
    [
        ({"order": 3, "activation": "cubic"}, "t.rrst.rsst", 23),
        ({"order": 3, "activation": "general", "budget": 4}, "g:rs.rt.rrrr", 7),
        ({"order": 4}, "rstu.rstu", 9),
        ({"order": 1, "activation": "z^9"}, "rrrrrrrrr", 6),
        ({"order": 2, "depth": 2}, "n:((aa)(aa)).((aa)(aa))", 50),
    ],
)
def test_legs_can_be_counted(arguments, named, step):
    expansion = cn.derive(**arguments)
    for diagram in [expansion._find(named), *expansion.diagrams[::step]]:
        merged, gap = illegibility(expansion._entry(diagram).sketch)
        assert merged < 7 and gap > 3, diagram.id


def test_legs_of_a_second_kind_are_dashed():
    assert cn.derive(2, "product").svg("p:bs.arbras").count("stroke-dasharray") == 2


def labels(tikz):
    """The formulas beside vertices, and the words of the notes."""
    beside = re.findall(r"node\[cnmark[^{]*\{\$(.*)\$\};", tikz)
    notes = " ".join(re.findall(r"node\[cngrey[^{]*\{\$(.*)\$\};", tikz))
    return beside, " ".join(re.sub(r"\\mathrm\{([^{}]*)\}", r"\1", notes).replace("\\ ", " ").split())


@pytest.mark.parametrize("depth", [None, 1])
@pytest.mark.parametrize("equation", [False, True])
def test_a_drawing_shows_or_defines_every_coefficient(depth, equation):
    expansion = cn.derive(1, "2 - 3 z + (c2 - p/7) z^2 - q z^3", input_order=2, depth=depth)
    beside, notes = labels(expansion.tikz(equation=equation, captions=False))
    assert set(beside) == {"2", "-3", r"\hat{c}_{2}", "- q"}
    assert r"\hat{c}_{2} = c_{2} - \frac{p}{7}" in notes and r"\phi(z) = 2 - 3\,z" in notes and "cumulants of" in notes
    assert ("m = b^{(1)}" in notes) == bool(depth)


def test_one_drawing_defines_its_own_symbols(tmp_path):
    assert labels(cn.derive(1, "z + (p + q) z^2").tikz("rr", captions=False)) == (["c_{2}"], "c_{2} = p + q")
    assert labels(cn.derive(1).tikz("rr", captions=False)) == ([r"\alpha"], "")
    assert "dashed" in labels(cn.derive(1, "product").tikz("p:arbr"))[1]
    dressed = cn.derive(2, "z - q z^2", dressed=True)
    assert all(part in labels(dressed.tikz("v:rs"))[1] for part in ("v_k(r) = ", r"\phi(z) = z - q\,z^{2}"))
    assert r"$-$ $q\,z^{2}$" in dressed.latex() and labels(dressed.tikz("v:rs", notes=False))[1] == ""
    for notes in ([], ["--no-notes"]):
        out = tmp_path / f"{len(notes)}.tex"
        assert main(["render", "--order", "2", "--dressed", "--out", str(out), *notes]) == 0
        assert bool(labels(out.read_text())[1]) != bool(notes)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid", "softplus(2, 9)", "elu"])
def test_a_drawing_says_which_activation_its_vertices_average(name):
    expansion = cn.derive(2, name, input_order=2)
    for drawing in (expansion.tikz(equation=True, captions=False), expansion.tikz("g:rs")):
        assert all(part in labels(drawing)[1] for part in ("v_k(r) = ", r"\phi(z) = ", "band is k parallel lines"))


def pdf_pages(content):
    return [tuple(map(float, box)) for box in re.findall(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+) \]", content)]


def test_the_three_formats_share_one_layout(tmp_path):
    expansion = cn.derive(2)
    svg = ElementTree.fromstring(expansion.svg("s.rrs", captions=False, width=300))
    in_svg = np.array([[float(each.get(name)) for name in ("cx", "cy")] for each in svg.iter(f"{SVG}circle")])
    tikz = expansion.tikz("s.rrs", captions=False)
    in_tikz = np.array(re.findall(r"\(([\d.]+),([\d.]+)\) circle", tikz), dtype=float)
    assert len(in_tikz) == 4
    np.testing.assert_allclose(1.7 * (in_tikz - in_tikz[0]), in_svg - in_svg[0], atol=0.15)
    assert tikz.count(".. controls") == 6
    (path,) = expansion.render(tmp_path / "one.pdf", diagram="s.rrs", captions=False)
    size = np.array(re.search(r"rectangle \((.*),(.*)\)", tikz).groups(), dtype=float)
    np.testing.assert_allclose(pdf_pages(path.read_bytes()), [size * 72 / 72.27], atol=0.02)


def test_an_equation_fits_its_width_and_goes_on_pages(tmp_path):
    expansion = cn.derive(3, input_order=3)
    tikz = expansion.tikz(equation=True, captions=False, width=150)
    assert 120 < max(map(float, re.findall(r"rectangle \((.*),", tikz))) <= 150
    assert tikz.count("{$+$}") == len(expansion.diagrams) - 1
    assert re.findall(r"\{\$(\d+)\$\};\n\\draw", tikz) == [str(d.weight) for d in expansion.diagrams if d.weight != 1]
    assert re.findall(r"\$\[(\d+)\]\$", tikz) == [str(d.multiplicity) for d in expansion.diagrams if d.multiplicity > 1]
    assert "rs.rt" not in tikz

    arguments = ["render", "--order", "2", "--equation", "--width", "150", "--height", "120", "--out"]
    assert main([*arguments, str(tmp_path / "fig.pdf")]) == 0
    sizes = pdf_pages((tmp_path / "fig.pdf").read_bytes())
    assert len(sizes) > 2 and all(width <= 150 and height <= 120 for width, height in sizes)
    assert main([*arguments, str(tmp_path / "fig.svg")]) == 0
    roots = [ElementTree.parse(path).getroot() for path in tmp_path.glob("fig*.svg")]
    assert len(roots) == len(sizes) and all(float(root.get("width").removesuffix("pt")) <= 150 for root in roots)


@pytest.mark.parametrize(("name", "suffix", "start"), [("pdf", ".pdf", b"%PDF"), ("tikz", ".tex", b"\\")])
def test_a_folder_takes_any_format_and_the_same_bytes_each_time(tmp_path, name, suffix, start):
    for folder in "ab":
        assert main(["render", "--order", "1", "--format", name, "--out", str(tmp_path / folder)]) == 0
    first, second = ({path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()} for folder in "ab")
    assert first == second and set(first) == {stem + suffix for stem in ("r", "r.r", "rr", "sheet")}
    assert all(content.startswith(start) for content in first.values())


def test_text_stays_text_in_tikz():
    tikz = cn.derive(1, "my_gain z^2").tikz()
    assert r"my\_gain z\^{}2" in tikz and "my_gain" not in tikz


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("fig.png", {}, "drawings are .svg, .pdf or .tex"),
        ("fig.pdf", {"format": "svg"}, "ends in .pdf"),
        ("fig", {"format": "eps"}, "svg, pdf or tikz"),
        ("fig.svg", {"width": float("nan")}, "width is in points"),
        ("fig.tex", {"height": 200}, "no height"),
        ("fig.svg", {"equation": True, "diagram": "r"}, "all diagrams"),
    ],
)
def test_refusals_write_nothing(tmp_path, name, options, cause):
    with pytest.raises(cn.CumulantNetError, match=cause):
        cn.derive(1).render(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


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
    assert main(["render", "--order", "1", "--out", str(tmp_path / "notes"), "--force"]) == 2
    assert "name a folder" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "kept"


def test_render_needs_a_path():
    with pytest.raises(cn.CumulantNetError, match="path of a folder, not int"):
        cn.derive(1).render(3)
