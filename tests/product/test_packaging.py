"""What is installed, and what is loaded when."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from places import ROOT
from source_tree import MOVED, imports, modules, source_files

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def loaded_by(code):
    script = f"{code}\nimport sys\nprint('\\n' + ' '.join(sys.modules))"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split())


def canonical(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_the_wheel_holds_every_module_and_template_and_nothing_else(tmp_path):
    for folder in ("cumulantnet", *MOVED):
        shutil.copytree(ROOT / folder, tmp_path / folder, True, shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {path.relative_to(ROOT).as_posix() for path in source_files("cumulantnet")}
    expected |= {f"cumulantnet/{path.relative_to(ROOT).as_posix()}" for f in MOVED for path in source_files(f)}
    assert held == expected


def test_every_imported_library_is_declared_and_pinned():
    extras = PROJECT["optional-dependencies"]
    declared = set(map(canonical, [*PROJECT["dependencies"], *extras["graphviz"], *extras["dask"], *extras["onnx"]]))
    # These come with sympy, numba, jinja2, dask[distributed] and onnx.
    implied = {"mpmath", "llvmlite", "markupsafe", "distributed", "google"}
    libraries = {name.split(".")[0] for f in ("cumulantnet", *MOVED) for path in modules(f) for name in imports(path)}
    homes = importlib.metadata.packages_distributions()
    for library in libraries - sys.stdlib_module_names - implied - {"cumulantnet"}:
        assert declared & set(map(canonical, homes[library])), f"pyproject.toml lacks {library}"
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert declared <= set(map(canonical, pins))


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["derive", "--order", "2"]])
def test_help_and_derive_load_no_torch(arguments):
    loaded = loaded_by(f"from cumulantnet.cli import main\nassert main({arguments}) == 0")
    assert not loaded & {"torch", "numba", "sklearn", "matplotlib"}


def test_a_shipped_kernel_runs_without_the_compiler():
    loaded = loaded_by(
        "import cumulantnet as cn\n"
        "stats = cn.tasks.hills().classes(4)\n"
        "for backend in ('torch', 'numba'):\n"
        "    cn.loss(cn.mlp([2, 3, 3, 1], seed=0), stats, backend=backend).backward()"
    )
    assert any(name.startswith("cumulantnet.generated.") for name in loaded)
    assert not loaded & {"cumulantnet.diagrams", "cumulantnet.codegen"}
