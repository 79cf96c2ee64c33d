"""A room imports only from itself and from lower levels, and no import runs in a circle."""

import ast
from collections import Counter

import networkx as nx
import pytest
from places import ROOT
from source_tree import MOVED, imports, modules

LEVELS = [
    ["_support"],
    ["_base"],
    ["diagrams"],
    ["generated"],
    ["codegen"],
    ["runtime.base"],
    ["runtime.networks"],
    ["runtime.statistics", "runtime.frontend", "runtime.backends"],
    ["runtime.gaussian", "runtime.io", "runtime.sampling"],
    ["runtime.statistics.estimation"],
    ["runtime.propagation"],
    ["runtime.training", "runtime.analysis", "runtime.prediction"],
    ["sweeps"],
]
LEVEL = {f"cumulantnet.{room}": level for level, rooms in enumerate(LEVELS) for room in rooms}
# It imports the public names on first use.
FORWARDERS = {"cumulantnet"}


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "cumulantnet" else ("cumulantnet", *parts)).removesuffix(".__init__")


PATHS = {name_of(path): path for folder in ("cumulantnet", *MOVED) for path in modules(folder)}


def home_of(name):
    """The module that a dotted name lies in."""
    return name if name in PATHS or not name else home_of(name.rpartition(".")[0])


def named_in_strings(path):
    """Any text that spells a module of the package counts as importing it."""
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return {text.rstrip(".") for text in texts if text.startswith("cumulantnet.") and text.rstrip(".") in PATHS}


def imported_by(path):
    return {home_of(name) for name in imports(path) | named_in_strings(path)} - {""}


def room_of(module):
    return max((room for room in LEVEL if f"{module}.".startswith(f"{room}.")), key=len, default=None)


@pytest.fixture(scope="module")
def graph():
    edges = {name: imported_by(path) - {name, "cumulantnet"} for name, path in PATHS.items() if name not in FORWARDERS}
    return nx.DiGraph(edges)


def test_an_import_by_string_is_seen(tmp_path):
    (tmp_path / "sly.py").write_text("import importlib\nimportlib.import_module('cumulantnet.codegen.compiler')")
    assert imported_by(tmp_path / "sly.py") == {"cumulantnet.codegen.compiler"}


def test_every_part_of_the_runtime_has_a_level():
    assert [name for name in PATHS if name.startswith("cumulantnet.runtime.") and not room_of(name)] == []


def test_imports_run_downwards(graph):
    rooms = {(user, used): (room_of(user), room_of(used)) for user, used in graph.edges}
    wrong = [edge for edge, (a, b) in rooms.items() if a and a != b and LEVEL.get(b, len(LEVELS)) >= LEVEL[a]]
    assert wrong == []


def test_no_import_runs_in_a_circle(graph):
    assert [sorted(circle) for circle in nx.strongly_connected_components(graph) if len(circle) > 1] == []


def test_the_runtime_has_one_door_to_the_compiler(graph):
    beyond = {f"cumulantnet.{room}" for room in ("codegen", "diagrams", "generated")}
    doors = {user for user, used in graph.edges if user.startswith("cumulantnet.runtime") and room_of(used) in beyond}
    assert doors == {"cumulantnet.runtime.backends.kernels"}


def test_shipped_kernels_import_only_their_support_and_the_affine_maps(graph):
    used = {used for user, used in graph.edges if user.startswith("cumulantnet.generated.")}
    maps = {f"cumulantnet.generated.linear_4_{backend}" for backend in ("torch", "numba")}
    assert set(map(room_of, used - maps)) == {"cumulantnet._support"}


def test_a_class_name_has_one_meaning():
    written = [path for name, path in PATHS.items() if room_of(name) != "cumulantnet.generated"]
    statements = [statement for path in written for statement in ast.parse(path.read_text(encoding="utf-8")).body]
    names = Counter(statement.name for statement in statements if isinstance(statement, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_the_shipped_kernels_stay_small():
    assert sum(len(path.read_text(encoding="utf-8").splitlines()) for path in modules("generated")) < 12_000
