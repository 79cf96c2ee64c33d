"""The examples and the manual's code run as a user would run them."""

import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch
from places import ROOT

from cumulantnet.cli import main


def test_the_training_example_gains_from_higher_orders(capsys):
    runpy.run_path(str(ROOT / "examples/train_on_statistics.py"), run_name="__main__")
    gaussian, fourth = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert 90 < gaussian < fourth


def test_the_example_of_a_generated_module(tmp_path, monkeypatch):
    source = (ROOT / "examples/use_generated_module.py").read_text()
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/script.py").write_text(source + "import sys\nassert 'cumulantnet' not in sys.modules\n")
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(re.search(r"cumulantnet (generate .*)", source)[1])) == 0
    printed = subprocess.check_output([sys.executable, "examples/script.py"], text=True)
    mean_error, cov_error = (float(line.split()[-1]) for line in printed.splitlines())
    assert max(mean_error, cov_error) < 5e-3


def test_the_example_of_a_new_layer_rule():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/new_layer_rule.py"], text=True)
    assert printed.split() == ["mean", "50.01,", "variance", "1.03"]  # 50 + 1 / 100, and 1 + (30 / 50)^2 / 12


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    text = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], f"{file}#{anchor}"


def run_python_blocks(page):
    text = page.read_text(encoding="utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert blocks
    namespace = {"__name__": "__main__"}
    with torch.random.fork_rng():
        for block in blocks:
            # The blank lines make a traceback point at the page's own line.
            code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(code, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    run_python_blocks(page)


def test_the_commands_of_the_sites_page_print_what_it_shows(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/sites.md"
    text = page.read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    run_python_blocks(page)
    for command in re.findall(r"^cumulantnet (.*)", text, re.MULTILINE):
        assert main(shlex.split(command)) == 0, command
    assert re.search(r"Accuracy [\d.]+%", text)[0] in capsys.readouterr().out
