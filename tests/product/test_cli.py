"""`estimate`, `train` and `evaluate`, and what all commands share."""

import json
import os
import re
import signal
import statistics
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import cumulantnet as cn
from cumulantnet import tasks
from cumulantnet.cli import main

NAMES = np.array(["[bold]wren", "bär", "elk"])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(command, *more):
        status = main([*command.split(), *map(str, more), "--json"])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run


def write_table(name, columns):
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    with open(name, "w", encoding="utf-8") as file:
        file.writelines(",".join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def animals():
    """Three well separated classes, in units that are far from order one."""
    index = np.arange(150) % 3
    noise = np.random.default_rng(0).normal(size=(2, 150)) / 8
    columns = {
        "mass": 1e7 + 300 * ((index == 1) + noise[0]),
        "length": 1e-4 * ((index == 2) + noise[1]),
        "legs": np.full(150, 0.1),
        "kind": NAMES[index],
    }
    write_table("animals.csv", columns)
    return columns


@pytest.mark.parametrize("on", ["classes", "components"])
def test_xor_is_learnt_from_statistics(run, on):
    result = run("train xor --out net --on", on)
    assert (result["widths"], result["steps"], result["on"]) == ([2, 10, 1], 2000, on)
    assert result["accuracy"] >= 0.92
    assert run("evaluate net xor") == {
        "accuracy": result["accuracy"],
        "loss": result["loss"],
        "samples": 100_000,
    }


def test_xor_is_learnt_from_samples(run):
    result = run("train xor --on samples")
    assert result["accuracy"] >= 0.9
    assert result["predicted_loss"] is None


@pytest.mark.parametrize("order", [3, 4])
def test_hills_are_learnt_from_higher_orders(run, order):
    results = [run("train hills --depth 2 --input-order", order, "--seed", seed) for seed in range(20)]
    assert statistics.median(result["accuracy"] for result in results) >= 0.95


def test_hills_are_not_learnt_from_gaussian_classes(run):
    # A constant output of 1/2 is the best there is.
    assert run("train hills --on classes")["predicted_loss"] == pytest.approx(0.25, abs=0.005)


def test_equation_97_on_hills_is_stopped_unless_allowed(run, capsys):
    command = "train hills --input-order 3 --truncation 3 --alpha-order 1 --out net"
    assert main(command.split()) == 2
    assert "negative" in capsys.readouterr().err
    assert not os.path.exists("net")
    with pytest.raises(cn.ValidityError):
        cn.fit(
            cn.mlp([2, 10, 10, 1], seed=0),
            tasks.hills().classes(3),
            truncation=cn.Truncation(3, alpha_order=1),
        )
    assert run(command, "--allow-invalid")["predicted_loss"] < 0


def test_exact_takes_the_orders_that_the_network_needs(run, animals):
    result = run("train animals.csv --truncation exact --width 4 --steps 20 --backend torch")
    assert result["input_order"] == 4
    assert result["predicted_loss"] == pytest.approx(result["training_loss"], rel=1e-4)


@pytest.mark.parametrize("how", ["", "--on samples", "--components 2", "--input-order 4 --rank 2"])
def test_a_file_is_learnt_in_its_own_units(run, animals, how):
    result = run(f"train animals.csv --width 10 --steps 300 --lr 0.02 --out net {how}")
    assert (result["accuracy"], result["test_samples"], result["classes"]) == (1, 30, list(NAMES))
    model = cn.load_model("net")
    assert (model.class_names, model.input_names) == (tuple(NAMES), ("mass", "length", "legs"))
    samples = torch.tensor(np.column_stack([animals[name] for name in model.input_names]))
    assert (NAMES[model(samples).argmax(1)] == animals["kind"]).all()


@pytest.mark.parametrize("how", ["--input-order 4", "--input-order 4 --rank 2"])
def test_a_statistics_file_needs_no_samples(run, animals, how):
    assert run(f"estimate animals.csv --label KIND --out stats {how}")["classes"] == list(NAMES)
    np.testing.assert_allclose(cn.load("stats").cumulants.mean[0, 0], animals["mass"][::3].mean())
    os.rename("animals.csv", "elsewhere.csv")
    result = run("train stats --width 10 --steps 300 --lr 0.02 --out net")
    assert (result["accuracy"], result["input_order"]) == (None, 4)
    tested = run("evaluate net elsewhere.csv")
    assert tested["accuracy"] == 1
    assert tested["loss"] == pytest.approx(result["predicted_loss"], rel=1e-3)


def test_stored_components_can_be_merged_into_classes(run, animals):
    assert run("estimate animals.csv --components 2 --out stats")["groups"] == 6
    assert run("train stats --steps 2")["on"] == "components"
    merged = run("train stats --steps 2 --width 3 --input-order 4")
    assert (merged["on"], merged["input_order"]) == ("classes", 4)


def test_evaluate_matches_columns_and_classes_by_name(run, animals, capsys):
    run("train animals.csv --width 10 --steps 300 --lr 0.02 --out net")
    rows = animals["kind"] != NAMES[0]
    other = {name.upper(): animals[name][rows] for name in reversed(animals)}
    write_table("other.csv", other | {"KIND": np.char.upper(other["KIND"]), "note": ["seen"] * 100})
    assert run("evaluate net other.csv --label kind")["accuracy"] == 1
    write_table("other.csv", other | {"KIND": ["cat"] * 100})
    assert main(["evaluate", "net", "other.csv"]) == 2
    assert "does not know the class 'cat'" in capsys.readouterr().err
    assert main(["evaluate", "net", "xor"]) == 2
    assert "takes 3 inputs, but xor has 2" in capsys.readouterr().err


def test_evaluate_takes_a_model_that_was_saved_from_python(run):
    model = cn.mlp([2, 4, 1], nn.Tanh(), seed=0)
    cn.save_model(model, "net")
    assert run("evaluate net hills")["accuracy"] == tasks.accuracy(model, *tasks.hills().sample(100_000, 1))


def test_evaluate_shapes_images_for_a_convolution(run):
    model = nn.Sequential(nn.Conv2d(1, 10, 8), nn.Flatten())
    cn.save_model(model, "net", input_shape=(1, 8, 8))
    samples, labels = tasks.digits().test
    assert run("evaluate net digits")["accuracy"] == tasks.accuracy(model, samples.reshape(-1, 1, 8, 8), labels)


def test_images_with_their_axes_in_another_order_are_refused(run, capsys):
    cn.save_model(nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten()), "net", input_shape=(3, 4, 4))
    for name, shape in {"first": (3, 4, 4), "flat": (48,), "last": (4, 4, 3)}.items():
        np.savez(name, images=np.ones((2, *shape)), label=[0, 1])
    assert run("evaluate net first.npz") == run("evaluate net flat.npz")
    assert main(["evaluate", "net", "last.npz"]) == 2
    assert "shape (3, 4, 4), but the inputs have the shape (4, 4, 3)" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the limit enforced")
def test_the_memory_check_honours_ulimit(capsys):
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 500 * 10**6, before[1]))
    try:
        assert main(["train", "xor", "--width", "16000", "--depth", "2", "--steps", "1"]) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert re.search(r"but \d+ MB of memory is available", capsys.readouterr().err)


def test_few_samples_many_inputs_and_a_class_of_one(run):
    np.savez("few.npz", x=np.random.default_rng(0).normal(size=(7, 12)), y=[0, 0, 0, 1, 1, 1, 2])
    result = run("train few.npz --input-order 4 --width 8 --steps 50 --test-share 0.9")
    assert (result["test_samples"], result["classes"]) == (4, ["0", "1", "2"])
    assert result["predicted_loss"] == pytest.approx(result["training_loss"], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "value_at_minus_two"),
    [("quadratic(0.25)", -1), ("z+z^2", 2), ("1+z^3", -7), ("leaky_relu(0.25)", -0.5)],
)
def test_activations(run, text, value_at_minus_two):
    run("train xor --on samples --steps 1 --backend torch --out net --activation", text)
    assert cn.load_model("net")[1](torch.tensor(-2.0)) == value_at_minus_two


@pytest.mark.parametrize(
    ("how", "spread"), [("", 0.75), ("--activation relu", 0), ("--activation relu --bias-std 2", 2)]
)
def test_initial_biases(run, animals, how, spread):
    run(f"train animals.csv --on samples --steps 1 --lr 1e-9 --depth 2 --width 400 --out net {how}")
    assert cn.load_model("net")[2].bias.std().item() == pytest.approx(spread, rel=0.15, abs=1e-6)


def test_a_seed_fixes_the_result_on_every_backend(run):
    first, second, other = (
        run("train xor --steps 30 --backend", backend, "--seed", seed)["loss"]
        for backend, seed in (("numba", 1), ("torch", 1), ("numba", 2))
    )
    assert first == pytest.approx(second, rel=1e-4)
    assert first != pytest.approx(other, rel=1e-2)


def test_the_output_for_people(animals, capsys):
    assert main(["estimate", "animals.csv", "--out", "new/stats"]) == 0
    assert main(["train", "animals.csv", "--steps", "2", "--out", "net"]) == 0
    assert main(["train", "new/stats", "--steps", "2"]) == 0
    assert main(["evaluate", "net", "animals.csv"]) == 0
    printed = capsys.readouterr()
    for expected in ("Wrote new/stats", "3-100-3 network", "Accuracy on 30 held-out", "on 150 samples"):
        assert expected in printed.out
    assert "Note: the labels are in column 4 ('kind')" in printed.err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train xorr", "neither a file nor one of the tasks"),
        ("train .", "is a folder"),
        ("train xor --lr nan", "--lr"),
        ("train xor --truncation two", "--truncation"),
        ("train xor --on samples --input-order 4", "--input-order has no effect"),
        ("train xor --on samples --alpha-order 0", "--alpha-order has no effect"),
        ("train xor --batch-size 5", "needs --on samples"),
        ("train xor --on classes --components 3", "contradicts"),
        ("train xor --on components --input-order 4", "--on classes"),
        ("train xor --truncation exact --wide", "contradicts"),
        ("train xor --truncation exact --depth 5 --on classes", "exact"),
        ("train xor --truncation exact --activation relu --on classes", "polynomial"),
        ("train xor --alpha-order 1", "--alpha-order needs"),
        ("train xor --label kind", "built-in task"),
        ("train xor --test-share 0.5", "built-in task"),
        ("train xor --data-dir .", "for the source mnist"),
        ("train xor --activation z+b*z^2", "a number in place of b"),
        ("train xor --activation general", "no particular function"),
        ("train xor --activation __import__('os')", "cannot read the activation"),
        ("train xor --width 100000000 --depth 2", "memory"),
        ("train xor --lr 1e30 --on samples --backend torch", "finite at step 1, so training stopped and no model"),
        ("train xor --out .", "is a folder"),
        ("train xor --out animals.csv/net", "not a folder"),
        ("train mnist --data-dir absent", "not a folder"),
        ("train animals.csv --out animals.csv", "overwrite"),
        ("train animals.csv --test-share 1", "--test-share"),
        ("train animals.csv --on components", "--components"),
        ("train animals.csv --rank 9", "rank 9"),
        ("train animals.csv --ignore kind", "found no labels"),
        ("train animals.csv --ignore kind --label legs", "two classes"),
        ("train stats --on samples", "needs samples"),
        ("train stats --rank 2", "needs samples"),
        ("train stats --on components", "one group a class"),
        ("train stats --input-order 3", "above the order 2"),
        ("train net", "model"),
        ("evaluate stats xor", "statistics"),
        ("evaluate absent xor", "absent"),
        ("evaluate net stats", "not samples"),
        ("estimate digits --input-order 9 --out big", "rank"),
    ],
)
def test_a_refusal_is_one_message_and_status_2(animals, capsys, command, cause):
    tasks.xor().classes().save("stats")
    cn.save_model(cn.mlp([2, 1], seed=0), "net")
    assert main([*command.split(), "--json"]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("Error: ")) == ("", 1)
    assert cause in printed.err.partition("Error: ")[2]


def test_usage_errors_have_status_2_and_help_lists_every_command(capsys):
    assert main(["train", "xor", "--steps", "0"]) == 2
    assert "--steps" in capsys.readouterr().err
    assert main(["--help"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.partition("Commands:\n")[2].splitlines()]
    commands = (
        "selfcheck derive render generate estimate merge train evaluate predict explain ensemble reproduce machine"
    )
    assert " ".join(listed) == commands


@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_ctrl_c_stops_training_without_a_traceback(animals):
    command = [
        sys.executable,
        "-m",
        "cumulantnet",
        "train",
        "animals.csv",
        "--steps",
        "20000000",
        "--out",
        "net",
    ]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with the signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert any("scaled" in line for line in process.stderr)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(2)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()
    assert not os.path.exists("net")


def test_mnist_from_gaussian_statistics(run, mnist_dir):
    result = run("train mnist --data-dir", mnist_dir)
    assert (result["widths"], result["steps"], result["test_samples"]) == ([784, 100, 10], 1200, 10_000)
    assert result["accuracy"] >= 0.905


def test_mnist_from_samples_and_from_order_4(run, mnist_dir):
    on_samples = run("train mnist --on samples --data-dir", mnist_dir)
    assert on_samples["accuracy"] == pytest.approx(0.95, abs=0.007)
    result = run("train mnist --input-order 4 --rank 50 --data-dir", mnist_dir)
    assert result["accuracy"] >= on_samples["accuracy"] - 0.005
    assert result["predicted_loss"] == pytest.approx(result["training_loss"], rel=0.02)
