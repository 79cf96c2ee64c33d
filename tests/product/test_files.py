import os
import stat
import subprocess
import sys
import threading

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
