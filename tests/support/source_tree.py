"""The package's files, and what they import."""

import ast

from places import ROOT

MOVED = ("codegen", "diagrams", "generated", "runtime")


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
