"""Finished runs on disk: one line of JSON each, in one file for each version of a function."""

import ast
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import checked_path
from cumulantnet.sweeps.results import Run, plain


class RunStore:
    """The runs of one function. A run is found again only by the same module, arguments and seed."""

    def __init__(self, folder: str | os.PathLike[str], function: Callable[..., Any]) -> None:
        bound = []
        while isinstance(function, functools.partial):
            bound.append([function.args, function.keywords])
            function = function.func
        if not inspect.isfunction(function) or "<" in function.__qualname__:
            raise CumulantNetError(
                "a stored sweep needs a module-level function, or a functools.partial of one: "
                "the values that a closure or an object holds could change unseen"
            )
        defaults = {
            name: parameter.default
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.default is not parameter.empty
        }
        identity = [
            version("cumulantnet"),
            function.__module__,
            _module_text(function),
            _reached(function, set()),
            plain([bound, defaults], "the default and bound arguments of a stored sweep"),
        ]
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
        self._path = Path(checked_path(folder, "a folder")) / f"{function.__name__}-{digest}.jsonl"
        self._records = self._read()

    def find(self, settings: Mapping[str, Any], seed: int) -> Run | None:
        record = self._records.get(_key(settings, seed))
        return Run(settings, seed, *record) if record else None

    def add(self, run: Run) -> None:
        # The line break comes first, to close a line that a crash left unfinished.
        self._append("\n" + json.dumps(vars(run)))

    def _append(self, text: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(text.encode())
        except OSError as error:
            raise CumulantNetError(f"cannot store runs in {self._path.parent}: {error.strerror}") from error

    def _read(self) -> dict[str, tuple[dict[str, Any], str]]:
        self._append("")  # refuse a folder that cannot be written before any work is done
        records = {}
        for line in self._path.read_bytes().splitlines():
            try:
                run = Run(**json.loads(line))
                records[_key(run.settings, run.seed)] = (dict(run.result), run.diverged)
            except (TypeError, ValueError):
                continue  # a damaged record: its run is made again
        return records


def _key(settings: Mapping[str, Any], seed: int) -> str:
    return json.dumps([settings, seed], sort_keys=True)


def _module_text(function: FunctionType) -> list[str]:
    """Without comments, and without the main block: more seeds or settings there extend a sweep."""
    try:
        statements = ast.parse(Path(function.__globals__["__file__"]).read_bytes()).body
    except (KeyError, OSError, SyntaxError, TypeError, ValueError):  # a notebook or a prompt
        return []
    texts = map(ast.unparse, statements)
    return [text for text in texts if not text.startswith("if __name__ == '__main__':")]


def _reached(function: FunctionType, seen: set[str]) -> list[Any]:
    """Its source, and the present constants and functions of its module that it names, wherever they were set."""
    codes = list(_with_nested(function.__code__))
    try:
        found: list[Any] = [inspect.getsource(function)]
    except OSError:  # typed at a prompt
        found = [repr([code.co_code, code.co_names, *filter(_is_constant, code.co_consts)]) for code in codes]
    for name in sorted({name for code in codes for name in code.co_names} & function.__globals__.keys()):
        value = function.__globals__[name]
        if _is_constant(value):
            found.append([name, repr(value)])
        elif inspect.isfunction(value) and value.__globals__ is function.__globals__ and name not in seen:
            seen.add(name)
            found.append(_reached(value, seen))
    return found


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _is_constant(value: object) -> bool:
    """Lists and dicts are left out: they may be caches that the runs fill."""
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, Number | str | bytes | None)
