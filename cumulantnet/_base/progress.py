"""Progress on standard error, for work that turns out to take long. Quick work shows nothing."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

Item = TypeVar("Item")

_SECONDS_BEFORE_A_BAR = 2.0
_SECONDS_BEFORE_A_LINE = 8.0
_logs_are_wanted = ContextVar("logs_are_wanted", default=False)
_display = threading.Lock()


@dataclass
class Task:
    """`total` is None where the amount of work is unknown. Any field may change while the task runs."""

    description: str
    total: float | None
    done: float = 0
    _ended: threading.Event = field(default_factory=threading.Event)
    _started: float = field(default_factory=time.monotonic)

    def advance(self, amount: float = 1) -> None:
        self.done += amount


@contextlib.contextmanager
def progress(description: str, total: float | None = None, *, shown: bool = True) -> Iterator[Task]:
    """A terminal gets a bar, which vanishes at the end. Of nested tasks the outermost is shown."""
    task = Task(description, total)
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    is_wanted = shown and (is_terminal or _logs_are_wanted.get()) and not _is_worker()
    if not (is_wanted and _display.acquire(blocking=False)):
        yield task
        return
    watcher = threading.Thread(target=_draw_bar if is_terminal else _write_lines, args=(task,), daemon=True)
    try:
        watcher.start()
        yield task
    finally:
        task._ended.set()
        _display.release()
        watcher.join()


def tracked(items: Iterable[Item], description: str, total: float | None = None) -> Iterator[Item]:
    """The items, with the progress of the loop over them. Put it in the `for` itself: it shows while it is held."""
    with progress(description, len(items) if total is None and isinstance(items, Sized) else total) as task:
        for item in items:
            yield item
            task.advance()


@contextlib.contextmanager
def logging_progress() -> Iterator[None]:
    """Within this block, a standard error that is a file or a pipe gets a line now and then."""
    token = _logs_are_wanted.set(True)
    try:
        yield
    finally:
        _logs_are_wanted.reset(token)


def _is_worker() -> bool:
    """The workers of a pool would draw over each other."""
    return "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None


def _draw_bar(task: Task) -> None:
    if task._ended.wait(_SECONDS_BEFORE_A_BAR):
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}")
    console = Console(stderr=True)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        row = bar.add_task(task.description, total=task.total, state=_state(task))
        while not task._ended.wait(0.2):
            bar.update(row, description=task.description, total=task.total, completed=task.done, state=_state(task))
            bar.refresh()


def _write_lines(task: Task) -> None:
    pause = _SECONDS_BEFORE_A_LINE
    while not task._ended.wait(pause):
        print(f"{task.description}: {_state(task)}", file=sys.stderr, flush=True)
        pause = min(2 * pause, 120)


def _state(task: Task) -> str:
    seconds = time.monotonic() - task._started
    if not task.done:
        return f"running for {seconds:.0f} s"
    if not task.total:
        return f"{task.done:,.0f} after {seconds:.0f} s"
    share = min(task.done / task.total, 1)
    return f"{share:.0%} after {seconds:.0f} s, about {seconds / share - seconds:.0f} s to go"
