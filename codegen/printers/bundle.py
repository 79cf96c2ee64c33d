"""Makes a module self-contained: it gains the support code that it uses, and one block of imports."""

import ast
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cumulantnet import _support
from cumulantnet.codegen.printers.printing import identifiers

_FOLDER = Path(_support.__file__).parent
# Each file comes after those that it imports.
_FILES = {
    "torch": ("shapes", "torch_tables", "torch_series", "torch_vertices", "torch_door"),
    "numba": (
        "shapes",
        "numba_cache",
        *(f"numba_{name}" for name in ("lanes", "machine", "tables", "products", "series", "vertices", "door")),
    ),
}
# numba and llvmlite are only partly annotated, and a user's project should need no settings for that.
_PARTLY_TYPED = '# mypy: disable-error-code="import-untyped, no-untyped-call, unused-ignore"'
_ALWAYS_KNOWN = "import math\nfrom collections.abc import Sequence\nfrom typing import Any"


@dataclass(frozen=True)
class _Piece:
    """A top-level statement with the comments above it. One that defines no name goes with its file."""

    file: str
    text: str
    defines: frozenset[str]
    uses: frozenset[str]
    is_block: bool


def _parse(file: str, source: str, imports: dict[str, tuple[str, str]]) -> list[_Piece]:
    lines, pieces, start = source.splitlines(), [], 0
    for node in ast.parse(source).body:
        text, start = "\n".join(lines[start : node.end_lineno]).strip("\n"), node.end_lineno or 0
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            if not module.startswith("cumulantnet"):
                imports.update({alias.asname or alias.name: (module, ast.unparse(alias)) for alias in node.names})
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            found = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
            stored = {name.id for name in found if isinstance(name.ctx, ast.Store)}
            local = stored | {argument.arg for argument in ast.walk(node) if isinstance(argument, ast.arg)}
            is_block = isinstance(node, ast.FunctionDef | ast.ClassDef)
            defines = {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else stored
            pieces.append(_Piece(file, text, frozenset(defines), frozenset({n.id for n in found} - local), is_block))
    return pieces


@cache
def _support_pieces(backend: str) -> tuple[list[_Piece], dict[str, tuple[str, str]]]:
    imports: dict[str, tuple[str, str]] = {}
    _parse("", _ALWAYS_KNOWN, imports)
    sources = {file: (_FOLDER / f"{file}.py").read_text(encoding="utf-8") for file in _FILES[backend]}
    return [piece for file, source in sources.items() for piece in _parse(file, source, imports)], imports


def _import_block(wanted: list[tuple[str, str]]) -> str:
    """Sorted as isort does: the standard library first, and plain imports before the others."""
    sections: dict[bool, list[str]] = {True: [], False: []}
    members = defaultdict(list)
    for module, name in sorted(wanted):
        if module:
            members[module].append(name)
        else:
            sections[name.split()[0] in sys.stdlib_module_names].append(f"import {name}")
    for module, listed in members.items():
        sections[module.split(".")[0] in sys.stdlib_module_names].append(f"from {module} import {', '.join(listed)}")
    return "\n\n".join("\n".join(lines) for lines in sections.values() if lines)


def bundle(backend: str, header: list[str], definitions: list[list[str]], extra: set[str]) -> str:
    """The module's text, with the `extra` support names too. The derivation comes first, for the reader."""
    pieces, imports = _support_pieces(backend)
    code = re.sub(r'""".*?"""', "", "\n".join(line for lines in definitions for line in lines), flags=re.DOTALL)
    used, chosen = identifiers(code.splitlines()) | extra, set[_Piece]()
    while True:
        files = {piece.file for piece in chosen}
        more = [p for p in pieces if p not in chosen and (p.defines & used if p.defines else p.file in files)]
        if not more:
            break
        chosen.update(more)
        used.update(*(piece.uses for piece in more))
    support, previous = "", None
    for piece in (piece for piece in pieces if piece in chosen):
        is_run = previous and previous.file == piece.file and not (previous.is_block or piece.is_block)
        support, previous = support + ("\n" if is_run else "\n\n\n") + piece.text, piece
    top = [
        "\n".join([*header, *(["", _PARTLY_TYPED] if backend == "numba" else [])]),
        "from __future__ import annotations",
        _import_block([imports[n] for n in imports if n in used]),
    ]
    rule = "# ---- Support: storage, index tables and linear algebra. Nothing below knows a diagram. ----"
    return "\n\n\n".join(["\n\n".join(top), *map("\n".join, definitions), rule]) + support + "\n"
