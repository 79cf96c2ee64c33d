"""The example notebook and the example paper, run as a user would run them."""

import ast
import json
import runpy
import shutil
import subprocess

import pytest
from places import ROOT

PAPER = ROOT / "examples/paper"


def test_the_notebook_runs_and_shows_its_results():
    cells = json.loads((ROOT / "examples/decomposition.ipynb").read_text(encoding="utf-8"))["cells"]
    namespace, results = {}, []
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        *statements, last = ast.parse("".join(cell["source"])).body
        exec(compile(ast.Module(statements, []), cell["id"], "exec"), namespace)
        results.append(eval(compile(ast.Expression(last.value), cell["id"], "eval"), namespace))
    equation, diagram, formula, network, (derived, propagated), parts, (linear, quadratic, whole) = results
    assert equation._repr_svg_().startswith("<svg") and diagram._repr_svg_().startswith("<svg")
    assert "G_{3}" in formula._repr_latex_() and "Sigma" not in formula._repr_latex_()
    assert "<svg" in network._repr_html_() and "<img" in parts._repr_html_()
    assert derived == pytest.approx(propagated, abs=1e-12)
    assert linear < quadratic and quadratic > whole - 0.03 > 0.9


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "paper"
    shutil.copytree(PAPER, folder, ignore=shutil.ignore_patterns("generated"))
    runpy.run_path(str(folder / "generate.py"))
    return folder


def test_the_papers_formulas_are_up_to_date(paper):
    """Its figures, and where its rows break, may vary with Graphviz and matplotlib."""

    def content(folder):
        texts = {path.name: path.read_text(encoding="utf-8") for path in (folder / "generated").iterdir()}
        return {
            name: [text.count(word) for word in (r"\alpha", r"\Sigma", r"\mu", "+")] for name, text in texts.items()
        }

    assert content(paper) == content(PAPER)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX with amsmath and tikz")
def test_the_paper_compiles_with_no_overfull_line(paper):
    log = subprocess.check_output(["pdflatex", "-interaction=nonstopmode", "paper"], cwd=paper, text=True)
    assert "Output written" in log and "Overfull" not in log
