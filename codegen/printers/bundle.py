"""Gives a module the support code that it uses: as imports, or as a copy, so that it works alone."""

import ast
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cumulantnet import _support
from cumulantnet.codegen.printers.printing import COLUMNS, wrapped

_FOLDER = Path(_support.__file__).parent
# Each file comes after those that it imports.
_GAUSSIAN = [f"gaussian_{name}" for name in ("averages", "quadrature", "series", "pairs", "vertices")]
_FILES = {
    "torch": (
        "interface",
        "shapes",
        *_GAUSSIAN,
        *(f"torch_{name}" for name in ("tables", "series", "contractions", "vertices", "layer")),
        *(f"ensemble_{name}" for name in ("chain", "edges", "integrals", "pairs")),
    ),
    "numba": (
        "shapes",
        *_GAUSSIAN,
        "numba_cache",
        *(
            f"numba_{name}"
            for name in ("lanes", "tracing", "executor", "tables", "transposes", "products", "series", "layer")
        ),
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
            local |= {inner.name for inner in ast.walk(node) if isinstance(inner, ast.FunctionDef)}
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
    """Sorted as isort does: the standard library first, ours last, and plain imports before the others."""
    sections: defaultdict[int, list[str]] = defaultdict(list)
    members = defaultdict(list)
    for module, name in sorted(wanted):
        if module:
            members[module].append(name)
        else:
            sections[_section(name.split()[0])].append(f"import {name}")
    for module, listed in members.items():
        listed.sort(key=lambda name: (not name.isupper(), name[0].islower(), name.lower()))
        line = f"from {module} import {', '.join(listed)}"
        broken = [f"from {module} import (", *(f"    {name}," for name in listed), ")"]
        sections[_section(module)] += [line] if len(line) <= COLUMNS else broken
    return "\n\n".join("\n".join(lines) for _, lines in sorted(sections.items()))


def _section(module: str) -> int:
    top = module.split(".")[0]
    return 0 if top in sys.stdlib_module_names else 2 if top == "cumulantnet" else 1


def _free_names(definitions: list[list[str]]) -> set[str]:
    """The names that the code uses and does not define."""
    pieces = _parse("", "\n".join(line for lines in definitions for line in lines), {})
    return {name for piece in pieces for name in piece.uses} - {name for piece in pieces for name in piece.defines}


def _module(backend: str, header: list[str], imports: list[tuple[str, str]], definitions: list[list[str]]) -> str:
    top = "\n".join([*wrapped(header), *(["", _PARTLY_TYPED] if backend == "numba" else [])])
    top = "\n\n".join([top, "from __future__ import annotations", _import_block(imports)])
    return "\n\n\n".join([top, *("\n".join(wrapped(lines)) for lines in definitions)])


def importing(backend: str, header: list[str], definitions: list[list[str]], elsewhere: dict[str, str]) -> str:
    """The text of a module that takes its support from the package, and other names from their module `elsewhere`."""
    pieces, imports = _support_pieces(backend)
    homes = imports | {name: (f"{_support.__name__}.{piece.file}", name) for piece in pieces for name in piece.defines}
    homes |= {name: (module, name) for name, module in elsewhere.items()}
    return _module(backend, header, [homes[n] for n in _free_names(definitions) if n in homes], definitions) + "\n"


def bundled(backend: str, header: list[str], definitions: list[list[str]], last: Sequence[str] = ()) -> str:
    """The text of a module with a copy of its support. The derivation comes first, and what runs at once `last`."""
    pieces, imports = _support_pieces(backend)
    used, chosen = _free_names([*definitions, [*last]]), set[_Piece]()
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
    support += "\n\n\n" * bool(last) + "\n".join(wrapped(last))
    rule = "# ---- Support: storage, linear algebra and Gaussian averages. Nothing below knows a diagram. ----"
    return _module(backend, header, [imports[n] for n in imports if n in used], [*definitions, [rule]]) + support + "\n"
