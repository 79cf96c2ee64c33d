"""`cumulantnet predict`."""

import csv
import json

import pytest
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet.cli import main
from cumulantnet.cli.prediction_table import as_spreadsheet_text


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("b,a\n0,1\n1,0\n")


def save(weight, **attributes):
    model = nn.Sequential(nn.Linear(2, len(weight), bias=False))
    model[0].weight.data = torch.tensor(weight)
    vars(model).update(input_names=("a", "b"), **attributes)
    cn.save_model(model, "net.safetensors")


def predict(*more):
    return main(["predict", "net.safetensors", "rows.csv", *more])


def test_the_table_has_chances_and_keeps_names_as_text(capsys):
    save([[1.0, 0], [0, 1]], class_names=("=1+1", "bär"))
    assert predict("--noise", "0.6", "--noise", "0.8", "--tolerance", "0.01", "--out", "out.csv") == 0
    assert "Row 2: class bär with chance 0.8" in capsys.readouterr().out
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["row"], first["class"], second["class"]) == ("1", "'=1+1", "bär")
    figures = [float(first[name]) for name in ("chance_bär", "mean_=1+1", "std_bär", "q95_bär")]
    assert figures == pytest.approx([0.159, 1, 0.8, 1.316], abs=0.02)


def test_one_output_tells_two_classes_apart_or_is_a_target(capsys):
    save([[1.0, 0]], class_names=("no", "yes"))
    assert predict("--noise", "0.5", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert found["class"] == ["yes", "no"] and found["probabilities"][0] == pytest.approx([0.159, 0.841], abs=0.02)
    save([[1.0, 0]], target_names=("price",))
    assert predict("--noise", "0.5", "--json", "--rows", "1") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["rows"], found["outputs"], "class" in found) == (1, ["price"], False)


@pytest.mark.parametrize(
    ("more", "message"),
    [(["--noise", "-1"], "--noise"), (["--noise", "1"] * 3, "3 times"), (["--noise=1", "--out=rows.csv"], "overwrite")],
)
def test_refusals(capsys, more, message):
    save([[1.0, 0]])
    assert predict(*more) == 2
    assert message in capsys.readouterr().err


def test_only_names_that_a_spreadsheet_changes_are_marked():
    for name in ("@x", "+1", "-a", " x", "007", "1E5", "1.10", "3/4", "MARCH1", "TRUE", "'a", "123456789012345678"):
        assert as_spreadsheet_text(name) == f"'{name}"
    assert as_spreadsheet_text("\tx") == "'\\tx"
    for name in ("setosa", "7", "-1", "class 2", "marten", "true crime"):
        assert as_spreadsheet_text(name) == name
