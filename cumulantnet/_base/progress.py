"""Progress on standard error, for work that turns out to take long. Quick work shows nothing."""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from cumulantnet._base.text import printable

Item = TypeVar("Item")

_SECONDS_BEFORE_A_BAR = 2.0
_SECONDS_BEFORE_A_LINE = 8.0
_SECONDS_BETWEEN_LOOKS = 0.2
_FEWEST_READINGS = 3
_logs_are_wanted = ContextVar("logs_are_wanted", default=False)
_display = threading.Lock()
_displayed: list["Task"] = []  # the holder of that lock


@dataclass
class Task:
    """`total` is None where the amount of work is unknown. Any field may change while the task runs."""

    description: str
    total: float | None
    done: float = 0
    _ended: threading.Event = field(default_factory=threading.Event)
    _started: float = field(default_factory=time.monotonic)
    _readings: deque[tuple[float, float]] = field(default_factory=deque)  # (time, done), where done had grown

    def advance(self, amount: float = 1) -> None:
        self.done += amount

    def observe(self, now: float) -> None:
        """The rate is that of the later half of the work so far: the first steps compile and load."""
        readings = self._readings
        if self.done > (readings[-1][1] if readings else 0):
            readings.append((now, self.done))
        while len(readings) > _FEWEST_READINGS and readings[1][1] <= self.done / 2:
            readings.popleft()

    def state(self, now: float) -> str:
        seconds = now - self._started
        if not self.done:
            return f"running for {seconds:.0f} s"
        if not self.total:
            return f"{self.done:,.0f} after {seconds:.0f} s"
        said = f"{min(self.done / self.total, 1):.0%} after {seconds:.0f} s"
        if len(self._readings) < _FEWEST_READINGS:
            return said
        (start, first), (end, last) = self._readings[0], self._readings[-1]
        left = max(self.total - last, 0) * (end - start) / (last - first) - (now - end)
        # A rate says little if it was measured over a small part of the time, or has stalled since.
        return f"{said}, about {left:.0f} s to go" if left > 0 and 5 * (end - start) > seconds else said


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
        _displayed.append(task)
        watcher.start()
        yield task
    finally:
        task._ended.set()
        _displayed.clear()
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


@contextlib.contextmanager
def signs_of_life() -> Iterator[None]:
    """Within this block, long work that is no task, or many short ones, gets a line now and then too."""
    task = Task("Working", None)
    watcher = threading.Thread(target=_write_lines, args=(task,), daemon=True)
    try:
        watcher.start()
        yield
    finally:
        task._ended.set()
        watcher.join()


def _is_worker() -> bool:
    """The workers of a pool would draw over each other."""
    return "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None


def _looks(task: Task) -> Iterator[float]:
    """The time, several times a second until the task ends."""
    while not task._ended.wait(_SECONDS_BETWEEN_LOOKS):
        task.observe(now := time.monotonic())
        yield now


def _draw_bar(task: Task) -> None:
    if not any(now > task._started + _SECONDS_BEFORE_A_BAR for now in _looks(task)):
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}")
    console = Console(stderr=True)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        row = bar.add_task("", total=task.total, state="")
        for now in _looks(task):
            description, state = printable(task.description), task.state(now)
            bar.update(row, description=description, total=task.total, completed=task.done, state=state, refresh=True)


def _write_lines(task: Task) -> None:
    pause, last = _SECONDS_BEFORE_A_LINE, task._started
    for now in _looks(task):
        if any(other is not task and other._started < now - _SECONDS_BEFORE_A_BAR for other in _displayed):
            last = now  # that one speaks for itself
        elif now > last + pause:
            print(f"{printable(task.description)}: {task.state(now)}", file=sys.stderr, flush=True)
            pause, last = min(2 * pause, 120), now
