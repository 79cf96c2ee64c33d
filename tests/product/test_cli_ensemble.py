"""Averages over weights on the command line, as formulas, and as a generated module."""

import json
import runpy
import shlex
from xml.etree import ElementTree

import numpy as np
import pytest
import sympy
import torch

import cumulantnet as cn
from cumulantnet.cli import main


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return main(shlex.split(line))


def test_critical_relus_keep_their_variance_and_fluctuate_by_the_exact_law(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("a,b\n1,0\n0,2\n0,0\n")
    line = (
        "ensemble rows.csv --activation relu --critical --width 50 --depth 2 --order 2 --json --out t.csv --plot p.svg"
    )
    assert run(line) == run(line) == 0
    printed = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (printed["weight_std"], printed["greatest_depth"]) == (pytest.approx(2**0.5), 10)
    table = np.loadtxt("t.csv", delimiter=",", skiprows=1)
    assert table[:, 1] == pytest.approx([5 / 3] * 3) and table[:2, 2] == pytest.approx([0, 1 / np.pi])
    assert table[:, 3] ** 2 == pytest.approx([0, 0.1, 0.21])
    assert [layer["fluctuation"] for layer in printed["layers"]] == table[:, 3].tolist()
    assert ElementTree.parse("p.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ensemble xor --critical --weight-std 1", "--weight-std"),
        ("ensemble xor --critical --activation sigmoid", "no critical"),
        ("ensemble xor --activation relu --width 4 --depth 20", "depth over width"),
        ("ensemble xor --plot p.jpg", ".png"),
        ("derive --ensemble --order 2 --depth 2", "--depth"),
        ("generate --ensemble --truncation 1 --backend numba --activation tanh --out k.py", "torch"),
        ("generate --ensemble --truncation 1 --backend torch --out k.py", "particular"),
    ],
)
def test_refusals(line, words, capsys):
    assert run(line) == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize("activation", ["gelu", "relu", "quadratic(0.3)"])
def test_a_generated_module_works_on_its_own(activation, tmp_path):
    line = f"generate --ensemble --truncation 2 --backend torch --activation '{activation}' --out k.py"
    assert run(line) == run(line) == 0
    assert "import cumulantnet" not in (text := (tmp_path / "k.py").read_text()) and "from cumulantnet" not in text
    x = torch.tensor([[1, 0.5], [0.2, -1], [1, 0.5]], dtype=torch.float64)
    e = cn.ensemble(cn.mlp([2, 9, 7, 1], activation), x, 1.2, 0.1, order=2)
    torch.testing.assert_close(runpy.run_path("k.py")["kernels"](x, [9, 7], 1.2, 0.1), (e.kernel_terms, e.ntk_terms))


def test_the_leading_recursions_are_hypertrees():
    """A term is a partition of the outputs, and one of the 1, 1, 4, 29 labelled hypertrees on its blocks."""
    assert [len(cn.derive_ensemble(m, m - 1).terms) for m in range(1, 5)] == [1, 1 + 1, 1 + 3 + 4, 1 + 7 + 6 * 4 + 29]


def test_a_recursion_in_every_format(tmp_path, capsys):
    recursion = cn.derive_ensemble(2, 1)
    assert [diagram.id for diagram in recursion.diagrams] == ["e:rs", "e:ra.sa"]
    assert {entry.base.name for entry in recursion.expr.atoms(sympy.Indexed)} == {"F2_0", "F1_1", "Sigma"}
    assert r"\frac{1}{n}\,F_{rs}" in recursion.latex() and "tikzpicture" in recursion.tikz()
    assert run("derive --ensemble --order 2") == 0 and capsys.readouterr().out.strip() == recursion.text()
    assert run("render --ensemble --order 1 --budget 2 --out drawn") == 0
    assert len(list((tmp_path / "drawn").glob("*.svg"))) == 8
