"""Rules for the source that import-linter, whose contracts are in pyproject.toml, cannot state."""

import ast
from collections import Counter

from source_tree import MOVED, imports, modules


def test_shipped_kernels_import_only_their_support_and_the_affine_maps():
    used = {name for path in modules("generated") for name in imports(path) if name.startswith("cumulantnet")}
    allowed = ("cumulantnet._support.", "cumulantnet.generated.linear_4_")
    assert used and [name for name in used if not name.startswith(allowed)] == []


def test_the_shipped_kernels_stay_small():
    assert sum(len(path.read_text(encoding="utf-8").splitlines()) for path in modules("generated")) < 12_000


def test_a_class_name_has_one_meaning():
    written = [path for folder in ("cumulantnet", *MOVED) if folder != "generated" for path in modules(folder)]
    statements = [statement for path in written for statement in ast.parse(path.read_text(encoding="utf-8")).body]
    names = Counter(statement.name for statement in statements if isinstance(statement, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
