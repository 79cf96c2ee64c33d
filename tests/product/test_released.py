"""What users kept from a release still works. The pickles were written by 5fb2171, with `torch.save`."""

import subprocess
import sys

import pytest
import torch
from finite_oracle import assert_close
from places import FIXTURES

import cumulantnet as cn

PICKLES = FIXTURES / "released" / "objects-5fb2171.pt"


@pytest.fixture(scope="module")
def held():
    return torch.load(PICKLES, weights_only=False)


def test_pickles_load_where_nothing_was_imported_before():
    subprocess.run(
        [sys.executable, "-c", f"import torch; torch.load({str(PICKLES)!r}, weights_only=False)"], check=True
    )


def test_public_functions_and_classes_are_todays(held):
    names = [name for name in held["public"] if name in cn.__all__]
    assert len(names) == 30
    assert all(held["public"][name] is getattr(cn, name) for name in names)
    assert held["truncation"] == cn.Truncation(3, wide=True)
    assert hash(held["truncation"]) == hash(cn.Truncation(3, wide=True))


def test_a_model_and_cumulants_give_what_they_gave(held):
    assert_close([held["model"](held["samples"])], [held["outputs"]])
    assert_close(cn.propagate(held["model"], held["cumulants"], backend="torch"), held["propagated"], 1e-4)
    assert_close([held["subspace_cumulants"].cov], [held["subspace_cov"]])
    assert cn.propagate(held["model"], held["subspace_cumulants"], backend="torch").mean.shape == (2, 4)


def test_statistics_and_an_accumulator_go_on_working(held, tmp_path):
    samples, labels = held["samples"], held["labels"]
    held["statistics"].save(tmp_path / "again.safetensors")
    assert_close(cn.load(tmp_path / "again.safetensors").cumulants, cn.estimate(samples, labels, order=3).cumulants)
    more = held["accumulator"].update(2 * samples, labels).statistics()
    assert_close(more.cumulants, cn.estimate(torch.cat([samples, 2 * samples]), labels.repeat(2), order=3).cumulants)


def test_results_still_print(held):
    assert "operations, peak memory" in repr(held["plan"])
    assert "Propagation against 100 samples" in repr(held["comparison"])
    assert held["history"].loss.shape == (2,) and held["layers"][-1].name == "output"
    assert str(held["expansion"]) == str(cn.derive(2))
