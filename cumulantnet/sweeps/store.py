"""Finished runs on disk: one line of JSON each, in one file for each version of a function."""

import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import checked_path
from cumulantnet.sweeps.results import Run, plain


class RunStore:
    """The runs of one function. A run is found again only by the same source, arguments and seed."""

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
            _source(function),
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


def _source(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # typed at a prompt
        code = function.__code__
        return repr((code.co_code, code.co_consts, code.co_names))
