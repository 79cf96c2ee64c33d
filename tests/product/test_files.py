import os
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
import safetensors.torch

import cumulantnet as cn
from cumulantnet._base import files
from cumulantnet.cli import main


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_saving_over_a_file_keeps_its_permissions_and_its_link(tmp_path, mode):
    (tmp_path / "old").touch()
    (tmp_path / "old").chmod(mode)
    (tmp_path / "link").symlink_to("old")
    with files.replacing(tmp_path / "link") as scratch:
        scratch.write_text("new")
        assert not scratch.stat().st_mode & 0o077
    assert stat.S_IMODE((tmp_path / "old").stat().st_mode) == mode
    assert (tmp_path / "link").is_symlink() and (tmp_path / "old").read_text() == "new"


def test_a_pipe_is_written_to_or_refused_and_stays_a_pipe(tmp_path, monkeypatch):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    cn.tasks.xor().components.save(pipe)
    reader.join()
    cn.tasks.xor().components.save(tmp_path / "file")
    assert received == [(tmp_path / "file").read_bytes()]
    monkeypatch.setattr(files, "_SECONDS_FOR_A_READER", 0.1)
    with pytest.raises(cn.CumulantNetError, match="nobody reads"):
        files.write_atomically(pipe, "text")
    assert pipe.is_fifo()


def test_standard_output_that_goes_to_a_file_is_not_replaced(tmp_path):
    code = "from cumulantnet._base.files import *; print(1, flush=True); write_atomically('/dev/stdout', '2'); print(3)"
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "1\n23\n"


def test_a_loop_of_links_and_a_folder_are_refused(tmp_path, capsys):
    (tmp_path / "a").symlink_to("b")
    (tmp_path / "b").symlink_to("a")
    for path, message in [("a", "loop"), ("a/below", "loop"), (".", "directory")]:
        with pytest.raises(cn.CumulantNetError, match=message):
            files.write_atomically(tmp_path / path, "text")
    assert main(["estimate", "xor", "--out", str(tmp_path / "a")]) == 2
    assert "loop" in capsys.readouterr().err


def test_the_same_content_gives_the_same_bytes(tmp_path):
    stats, model, contents = cn.tasks.xor().components, cn.mlp([2, 3, 1], seed=0), set()
    for _ in range(6):
        stats.save(tmp_path / "stats")
        cn.save_model(model, tmp_path / "model", class_names=["bär", "猫"])
        contents.add(((tmp_path / "stats").read_bytes(), (tmp_path / "model").read_bytes()))
        stats = cn.load(tmp_path / "stats")
    assert len(contents) == 1
    assert safetensors.torch.load_file(tmp_path / "model")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_write_leaves_the_old_file_and_no_other(tmp_path, ending):
    code = f"""
import signal
from cumulantnet._base.files import replacing
signal.signal({ending:d}, signal.SIG_DFL)
with replacing({str(tmp_path / "file")!r}) as scratch:
    scratch.write_text("half")
    signal.raise_signal({ending:d})
"""
    (tmp_path / "file").write_text("old")
    assert subprocess.run([sys.executable, "-c", code]).returncode == -ending
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a table, a model and statistics."""
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal(size=(60, 2))
    (tmp_path / "in.csv").write_text("a,b,label\n" + "".join(f"{a},{b},{i % 2}\n" for i, (a, b) in enumerate(rows)))
    cn.save_model(cn.mlp([2, 3, 1], seed=0), "net")
    cn.estimate(rows, np.arange(60) % 2).save("stats")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("estimate in.csv --out mine", "mine"),
        ("merge stats --out mine", "mine"),
        ("train in.csv --on samples --steps 1 --backend torch --out mine", "mine"),
        ("predict net in.csv --noise 0.1 --rows 1 --out mine", "mine"),
        ("explain net in.csv --input-order 2 --components 2 --out mine", "mine"),
        ("generate --truncation 1 --backend torch --out mine.py", "mine.py"),
        *[(f"render --order 1 --out mine.{suffix}", f"mine.{suffix}") for suffix in ("svg", "tex")],
        ("render --order 1 --format tikz --equation --out .", "equation.tex"),
        *[
            (f"render --order 2 --format {kind} --out .", f"r.rs.{end}")
            for kind, end in [("svg",) * 2, ("tikz", "tex")]
        ],
    ],
)
def test_only_force_replaces_a_file_of_another_kind(folder, capsys, command, file):
    (folder / file).write_text("my own work")
    assert main(command.split()) == 2
    assert "--force" in capsys.readouterr().err and (folder / file).read_text() == "my own work"
    assert main([*command.split(), "--force"]) == 0
    assert (folder / file).read_bytes() != b"my own work"
    assert main(command.split()) == 0


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_output_may_have_the_name_of_a_task(folder):
    assert [main(["estimate", "xor", "--out", "xor"]) for _ in range(2)] == [0, 0]


def test_similar_files_are_of_another_kind(folder):
    (folder / "summary.md").write_text("# Minutes")
    (folder / "figure-2.svg").write_text("<svg/>")
    (folder / "work" / "mnist").mkdir(parents=True)
    (folder / "work" / "mnist" / "accuracy.csv").write_text("my own")
    before = contents(folder)
    for command in (
        "reproduce mnist --quick --out work",
        "estimate in.csv --out net",
        "train in.csv --out stats",
        "predict net xor --noise 1 --out in.csv",
        "reproduce all --quick --out .",
        "render --order 2 --height 72 --out figure.svg",
    ):
        assert main(command.split()) == 2
    assert contents(folder) == before


def test_not_even_force_replaces_an_input_or_its_companions(folder, capsys):
    (folder / "soft").symlink_to("in.csv")
    (folder / "hard").hardlink_to("in.csv")
    (folder / "a-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03" + b"\0\0\0\x01" * 3 + b"\0")
    (folder / "a-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x01\0")
    ends = [[onnx.helper.make_tensor_value_info(name, 1, [1, 2])] for name in "xy"]
    weights = [onnx.numpy_helper.from_array(np.eye(2, dtype="f4"), "w")]
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", "xw", "y")], "graph", *ends, weights)
    onnx.save(onnx.helper.make_model(graph), "n.onnx", save_as_external_data=True, location="w", size_threshold=0)
    before = contents(folder)
    for command in (
        *(f"estimate in.csv --out {name}" for name in ("absent/../in.csv", "soft", "hard", folder / "in.csv")),
        "estimate a-images-idx3-ubyte --out a-labels-idx1-ubyte",
        "estimate a-images-idx3-ubyte --label in.csv --out in.csv",
        "estimate mnist --data-dir . --out a-labels-idx1-ubyte",
        "merge stats --out stats",
        "predict n.onnx in.csv --noise 1 --out w",
        "explain net in.csv --out net",
    ):
        assert main([*command.split(), "--force"]) == 2
        assert "would overwrite an input" in capsys.readouterr().err
    assert contents(folder) == before


def test_control_characters_never_reach_the_terminal(folder, capsys):
    cn.save_model(cn.mlp([2, 2], seed=0), "net", class_names=["a\x1b]0;x\x07", "b\x9b2J\u202e"])
    assert main(["predict", "net", "in.csv", "--noise", "1"]) == 0
    assert main(["estimate", "absent\x1b[2J", "--out", "new"]) == 2
    printed = "".join(capsys.readouterr())
    assert printed.replace("\n", "").isprintable() and r"absent\x1b[2J" in printed
