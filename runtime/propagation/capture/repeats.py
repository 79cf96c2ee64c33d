"""Counts the runs of each Program, and keeps the recordings of those that are small and repeat. numba is not loaded."""

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cumulantnet.runtime.backends.backends import NUMBA
from cumulantnet.runtime.propagation.choice import Choice
from cumulantnet.runtime.propagation.program.costs import plan_of
from cumulantnet.runtime.propagation.program.program import Program
from cumulantnet.runtime.propagation.program.running import Values
from cumulantnet.runtime.propagation.source import InputSource

if TYPE_CHECKING:
    from cumulantnet.runtime.propagation.capture.recording import Recording

# Above this average, Python's share of a call is small, and threads and reused arrays gain more.
_MOST_OPERATIONS_A_CALL = 1e6
# A recording keeps all its arrays. A backward pass may add as many again.
_MOST_BYTES, _MOST_BYTES_IN_ALL = 2**24, 2**26


@dataclass
class _Standing:
    is_hopeless: bool
    runs: int = 0
    recording: "Recording | None" = None


_standings: weakref.WeakKeyDictionary[Program, _Standing] = weakref.WeakKeyDictionary()


def replayed(program: Program, choice: Choice, values: Values, source: InputSource) -> bool:
    """Fills in the results, given the feeds in `values`; or else says that the Program has to run call by call."""
    if choice.backend is not NUMBA:
        return False
    standing = _standings.get(program) or _standings.setdefault(program, _Standing(not _is_small(program)))
    if standing.is_hopeless:
        return False
    if recording := standing.recording:
        return recording.fill(values, source)
    standing.runs += 1
    if not choice.replay_pays(program, standing.runs):
        return False
    from cumulantnet.runtime.propagation.capture.recording import recorded  # loads numba

    if not (recording := recorded(program, source.like.dtype, _MOST_BYTES)):
        standing.is_hopeless = True
        return False
    _make_room(recording.nbytes)
    standing.recording, is_filled = recording, recording.fill(values, source)
    choice.note_replay(program)
    return is_filled


def _is_small(program: Program) -> bool:
    plan = plan_of(program, NUMBA)
    return plan.operations < _MOST_OPERATIONS_A_CALL * len(program.calls) and plan.peak_bytes <= _MOST_BYTES


def _make_room(nbytes: int) -> None:
    # Through a list of references, since another thread may add a Program meanwhile.
    standings = [_standings.get(program) for key in _standings.keyrefs() if (program := key())]
    held = [(standing, recording.nbytes) for standing in standings if standing and (recording := standing.recording)]
    if nbytes + sum(own for _, own in held) > _MOST_BYTES_IN_ALL:
        for standing, _ in held:
            standing.runs, standing.recording = 0, None
