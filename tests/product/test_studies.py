"""`cumulantnet reproduce` on a few studies at a tiny size, and the pieces that the studies add."""

import csv
import importlib
import json

import numpy as np
import pytest
import torch

import cumulantnet as cn
from cumulantnet.cli import main
from cumulantnet.studies import STUDIES, disorder, mnist, polynomials, synthetic
from cumulantnet.studies.study import ACCURACY


def reproduce(study, out, *options):
    return main(["reproduce", study, "--out", str(out), *options])


def test_every_listed_study_exists():
    for study in STUDIES.values():
        assert callable(study.load())


def test_studies_share_one_summary_and_resume(tmp_path, capsys):
    tiny = ("--quick", "--seeds", "2", "--workers", "1")
    assert reproduce("relu-series", tmp_path, *tiny) == reproduce("untrained", tmp_path, *tiny) == 0
    summary = (tmp_path / "summary.md").read_text()
    assert capsys.readouterr().out.split() == [str(tmp_path / "summary.md")] * 2
    assert STUDIES["untrained"].title in summary and "| 1/2, 1/4, -1/48 | 1/2, 1/4, -1/48 |" in summary
    assert (tmp_path / "untrained/fig04.png").read_bytes().startswith(b"\x89PNG")
    with (tmp_path / "untrained/table2.csv").open() as file:
        mean, variance = (row for row in csv.DictReader(file) if row["depth"] == "1")
    for row in (mean, variance):
        assert abs(float(row["theory"]) - float(row["samples"])) < 4 * float(row["standard_error"])
    assert json.loads((tmp_path / "untrained/findings.json").read_text())["findings"][-1]["seeds"] == 2

    (runs,) = (tmp_path / "runs").iterdir()
    stored = runs.read_bytes()
    assert reproduce("untrained", tmp_path, *tiny) == 0
    assert runs.read_bytes() == stored and (tmp_path / "summary.md").read_text() == summary


def test_a_refused_study_does_not_stop_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        importlib.import_module("cumulantnet.cli.commands.reproduce"), "STUDIES", {"mnist": "", "relu-series": ""}
    )
    assert reproduce("all", tmp_path / "out", "--data-dir", str(tmp_path)) == 2
    assert "Error: mnist: " in capsys.readouterr().err
    assert STUDIES["relu-series"].title in (tmp_path / "out/summary.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hils"], "no study 'hils'"),
        (["xor", "--workers", "2", "--scheduler", "unused"], "--workers"),
        (["mnist", "--quick", "--data-dir", "."], "--data-dir"),
        (["mnist", "--data-dir", __file__], "not a folder"),
    ],
)
def test_refusals_write_nothing(tmp_path, capsys, arguments, message):
    assert reproduce(arguments[0], tmp_path / "out", *arguments[1:]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_only_higher_cumulants_solve_the_hills():
    gaussian, fourth = (
        np.median([synthetic.trained_run(seed, "hills", method, 2, 10)[ACCURACY] for seed in range(5)])
        for method in ("classes", "order 4")
    )
    assert gaussian < 65 and fourth > 90


def test_quadrature_groups_give_the_exact_loss():
    model, task = synthetic.network(0, 1, 5).double(), cn.tasks.hills()
    nodes = synthetic.quadrature(task.components, degree=4)
    by_nodes = nodes.weights @ (model(nodes.cumulants.mean) - nodes.targets)[:, 0] ** 2
    torch.testing.assert_close(by_nodes, cn.loss(model, task.components))


def test_measured_orders_are_the_degrees_of_the_output():
    assert polynomials.measured_orders(synthetic.network(0, 2, 3), limit=12) == (4, 8)
    assert polynomials.measured_orders(synthetic.network(0, 1, 3, cubic=True), limit=12) == (3, 6)


def test_the_width_study_s_closed_form_matches_quadrature():
    model = cn.mlp([2, 6, 1], seed=0, dtype=torch.float64)
    source = cn.Cumulants(np.full((1, 2), 0.4), 0.05 * np.eye(2)[None])
    nodes = synthetic.quadrature(cn.Statistics(source, [1], [[0]]), degree=8)
    values, weights = synthetic.outputs(model, nodes.cumulants.mean), nodes.weights.numpy()
    second, third, fourth = (weights @ (values - weights @ values) ** n for n in (2, 3, 4))
    assert disorder.output_cumulants(model) == pytest.approx([second, third, fourth - 3 * second**2])


def test_pixels_are_removed_from_the_edge_first():
    kept = np.isin(np.arange(784), mnist.kept_pixels(784, 0.6, seed=0)).reshape(28, 28)
    assert kept.sum() == 314 and kept[10:18, 10:18].mean() > 0.9 and kept[[0, -1]].mean() < 0.1
