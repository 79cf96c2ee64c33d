"""What is installed, and what imports what."""

import ast
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from places import ROOT

MOVED = ("codegen", "diagrams", "generated", "runtime")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def source_files(folder):
    """Without the links that lead the type checker to the moved folders."""
    paths = (ROOT / folder).rglob("*")
    return [path for path in paths if path.is_file() and "__pycache__" not in path.parts and not is_linked(path)]


def is_linked(path):
    return any(parent.is_symlink() for parent in path.parents if parent.is_relative_to(ROOT) and parent != ROOT)


def imports(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def modules(folder):
    return [path for path in source_files(folder) if path.suffix == ".py"]


def parts_imported(path):
    """The parts of the package that a module imports, leaving out the leaves that all may use."""
    parts = {name.split(".")[1] for name in imports(path) if name.startswith("cumulantnet.")}
    return {part for part in parts if not part.startswith("_")}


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
    declared = set(map(canonical, [*PROJECT["dependencies"], *extras["graphviz"], *extras["dask"]]))
    # These come with sympy, numba, jinja2 and dask[distributed].
    implied = {"mpmath", "llvmlite", "markupsafe", "distributed"}
    libraries = {name.split(".")[0] for f in ("cumulantnet", *MOVED) for path in modules(f) for name in imports(path)}
    homes = importlib.metadata.packages_distributions()
    for library in libraries - sys.stdlib_module_names - implied - {"cumulantnet"}:
        assert declared & set(map(canonical, homes[library])), f"pyproject.toml lacks {library}"
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert declared <= set(map(canonical, pins))


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("diagrams", {"diagrams"}),
        ("codegen", {"codegen", "diagrams", "generated"}),
        ("runtime", {"runtime", "generated", "codegen"}),
    ],
)
def test_imports_run_one_way(folder, allowed):
    for path in modules(folder):
        assert parts_imported(path) <= allowed, path


def test_the_runtime_has_one_door_to_the_compiler():
    assert len([path for path in modules("runtime") if "codegen" in parts_imported(path)]) <= 1


def test_generated_kernels_import_nothing_of_the_package():
    kernels = [path for path in modules("generated") if path.name != "__init__.py"]
    assert kernels
    for path in kernels:
        assert not any(name.startswith("cumulantnet") for name in imports(path)), path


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
