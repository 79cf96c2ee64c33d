"""Writes the formulas and figures of paper.tex: `python generate.py`, then `pdflatex paper`."""

from pathlib import Path

import cumulantnet as cn

COLUMN, PAGE = 246, 510  # points
folder = Path(__file__).parent / "generated"
folder.mkdir(exist_ok=True)

covariance, third = cn.derive(2), cn.derive(3)
relu = cn.derive(3, "relu", input_order=3)
network = cn.derive(1, input_order=2, depth=2)
in_column = {"width": COLUMN, "environment": "align"}
files = {
    "covariance": covariance.latex(**in_column),
    "third": third.latex(short=True, **in_column),
    "relu": relu.latex(**in_column),
    "network": network.latex(**in_column),
    "covariance-diagrams": covariance.tikz(equation=True, captions=False, width=COLUMN),
    "relu-diagrams": relu.tikz(equation=True, captions=False, width=COLUMN),
    "network-diagrams": network.tikz(equation=True, captions=False, width=PAGE),
    "dressed-sheet": cn.derive(2, dressed=True).tikz(width=COLUMN),
    "tadpole": cn.derive(1).tikz("rr", captions=False),
}
for name, content in files.items():
    (folder / f"{name}.tex").write_text(content, encoding="utf-8")
