"""Another checkout of cumulantnet, in a process of its own that times the speed benchmark's calls."""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.timing import turn

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
HERE = Path(__file__).parents[1]
# The library is theirs, and the benchmarks are ours.
_START = """
import sys
sys.path.insert(0, {theirs!r})
import cumulantnet
sys.path[0] = {ours!r}
from benchmarks.against_release import serve
serve()
"""


def checkout(text: str) -> Path:
    if not Path(text, "cumulantnet", "__init__.py").exists():
        raise argparse.ArgumentTypeError(f"{text} is no checkout of cumulantnet")
    return Path(text).resolve()


def serve() -> None:
    """A line with a name prepares that call. An empty one takes a turn, and "?" asks for means and variances."""
    from benchmarks.calls import named

    warnings.simplefilter("ignore")
    for line in sys.stdin:
        answer: Any = None
        if (name := line.strip()) not in ("", "?"):
            call = named(name)
            call.warm()
        elif name:
            mean, cov = call()
            answer = [mean.tolist(), cov.diagonal().tolist()]
        else:
            answer = turn(call, time.process_time)
        print(json.dumps(answer), flush=True)


class Release(subprocess.Popen):
    def __init__(self, folder: Path) -> None:
        command = [sys.executable, "-P", "-c", _START.format(theirs=str(folder), ours=str(HERE))]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(command, text=True, env=os.environ | ONE_THREAD, **pipes)

    def prepared(self, name: str) -> Callable[[], float]:
        """What takes a turn at this call, and gives its CPU time."""
        self._ask(name)
        return lambda: self._ask("")

    def moments(self) -> list[list[float]]:
        """The means and the variances that the prepared call gives."""
        return self._ask("?")

    def _ask(self, line: str) -> Any:
        print(line, file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())
