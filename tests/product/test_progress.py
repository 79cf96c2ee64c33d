import io
import re
import time

import pytest

from cumulantnet._base import progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@pytest.fixture
def stderr(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_BAR", 0.01)
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_LINE", 0.01)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setenv("TERM", "xterm")

    def replace(is_terminal):
        monkeypatch.setattr("sys.stderr", stream := Stream(is_terminal))
        return stream

    return replace


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_the_outermost_task(stderr, is_terminal):
    stream, deadline = stderr(is_terminal), time.monotonic() + 60
    with progress.logging_progress(), progress.progress("[red]outer", 4) as task, progress.progress("inner"):
        task.advance()
        while "25%" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "[red]outer" in stream.getvalue() and "25%" in stream.getvalue() and "inner" not in stream.getvalue()


def test_the_library_writes_nothing_into_a_log(stderr):
    stream = stderr(False)
    assert [time.sleep(0.05) or item for item in progress.tracked("ab", "work")] == ["a", "b"]
    assert not stream.getvalue()


def test_the_estimate_ignores_a_slow_start():
    """Five seconds of compiling, and then 600 steps of 1/30 s."""
    task, said = progress.Task("work", 600, _started=0), {}
    for look in range(25, 125):
        task.done = max(1, 6 * (look - 25))
        task.observe(look / 5)
        if found := re.search(r"about (\d+) s", task.state(look / 5)):
            said[look / 5] = int(found[1])
    assert min(said) <= 10 and all(abs(left - (25 - now)) <= 2 for now, left in said.items())


def test_work_that_is_no_task_shows_too(stderr):
    stream, deadline = stderr(False), time.monotonic() + 60
    with progress.signs_of_life():
        while not stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "Working: running for" in stream.getvalue()
