"""From CSV files at several sites to an evaluated model."""

import json

import numpy as np
import pytest
from places import FIXTURES
from sklearn.datasets import load_diabetes, load_wine

import cumulantnet as cn
from benchmarks import tables
from cumulantnet.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    def command(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    return command


def write(path, columns):
    np.savetxt(path, np.array(list(columns.values()), dtype=object).T, "%s", ",", header=",".join(columns), comments="")


def test_three_sites_train_one_classifier(run):
    samples, index = load_wine(return_X_y=True)
    columns = {f"c{at}": column for at, column in enumerate(samples.T)} | {"kind": np.array(["z", "x", "y"])[index]}
    write("all.csv", columns)
    for site, rows in enumerate(np.split(np.arange(178), [40, 100])):
        write(f"{site}.csv", {name: columns[name][rows] for name in np.roll(list(columns), site)})
        run(f"estimate {site}.csv --label kind --min-group-size 10 --float32 --out {site}.st")
    merged = run("merge 0.st 1.st 2.st --out all.st")
    assert (merged["samples"], merged["classes"]) == (178, ["x", "y", "z"])
    descent = "--weight-decay 0.1 --schedule one-cycle"
    trained = run(f"train all.st --objective cross-entropy --activation relu --steps 100 --lr 1e-2 {descent} --out net")
    assert trained["method"] == "draws"
    result, logits = run("evaluate net all.csv --label kind"), cn.load_model("net")(cn.Cumulants(samples).mean)
    assert result["accuracy"] > 0.98 and result["objective"] == "cross_entropy"
    assert result["loss"] == pytest.approx(-logits.log_softmax(1)[range(178), (index + 2) % 3].mean().item())


@pytest.mark.parametrize("source", ["data.st", "data.csv --target u --target v --test-share 0"])
def test_a_regression_reports_in_the_targets_own_units(run, source):
    samples, targets = load_diabetes(return_X_y=True, scaled=False)
    write("data.csv", {"v": samples[:, 0], "u": targets} | {f"c{at}": samples[:, at] for at in (2, 3, 8)})
    run("estimate data.csv --target u --target v --out data.st")
    trained = run(f"train {source} --depth 0 --steps 200 --lr 0.1 --backend torch --out net")
    both = np.column_stack([targets, samples[:, 0]])
    errors = np.linalg.lstsq(np.column_stack([samples[:, [2, 3, 8]], np.ones(442)]), both)[1] / 442
    for result in (run("evaluate net data.csv"), run("evaluate net data.csv --target v --target u")):
        assert result["loss"] == pytest.approx(errors.sum()) == trained["predicted_loss"]
        assert result["r2"] == pytest.approx(1 - np.mean(errors / both.var(0)))


def test_a_version_1_file_merges_once_its_count_is_given(run, capsys, tmp_path):
    (tmp_path / "old").write_bytes((FIXTURES / "statistics-v1.safetensors").read_bytes())
    cn.estimate(np.random.default_rng(0).normal(size=(30, 3)), ["fir"] * 30, input_names=list("xyz")).save("new")
    for line, cause in [
        ("merge old new --input-order 2", "old does not say how many rows"),
        ("merge old new --count old=12", "old has order 4, but new has order 2"),
        ("merge old new --count other=12", "--count takes"),
        ("merge new ./new", "named twice"),
    ]:
        assert main([*line.split(), "--out", "both"]) == 2 and cause in capsys.readouterr().err
    assert run("merge old new --count old=120 --input-order 2 --out both")["samples"] == 150


def test_a_table_with_flags_is_shrunk_by_what_held_out_rows_say(run):
    found = {}
    for table in (tables.credit, tables.switches):
        samples, labels = table(np.random.default_rng(0), 1000, 0)
        np.savez("rows.npz", samples=samples, labels=labels)
        found[table] = run("train rows.npz --label labels --activation relu --steps 200 --lr 1e-2")
    assert found[tables.credit]["shrinkage"] >= 0.5 and found[tables.switches]["shrinkage"] <= 0.2
    assert found[tables.switches]["method"] == "draws" and found[tables.switches]["accuracy"] > 0.75


@pytest.mark.parametrize(
    ("interrupted", "said"), [("fit", "No model was saved, and net is as"), ("score", "is in net")]
)
def test_ctrl_c_says_what_became_of_the_model(run, monkeypatch, capsys, interrupted, said):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    cn.save_model(cn.mlp([1, 1]), "net")
    monkeypatch.setattr(f"cumulantnet.cli.training_run.{interrupted}", interrupt)
    assert main(["train", "xor", "--steps", "1", "--out", "net"]) == 130 and said in capsys.readouterr().err
    assert cn.load_model("net")[0].in_features == (1 if interrupted == "fit" else 2)
