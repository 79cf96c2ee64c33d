"""The arrays that the launches of one activation's vertices share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba

from cumulantnet._support.numba_lanes import view
from cumulantnet._support.numba_machine import JIT_OPTIONS, Array, Pointer
from cumulantnet.runtime.kernels.recorder import Loop, Recorder, doubles

# Cached loops are renewed when the code of `opened` changes, and not when these numbers do.
# Entries of `state`: the length of the series or 0 until it is chosen; the rows that each power has in `hermite`; the
# number of close pairs; and whether a unit is faint.
TERMS, ROWS, PAIRS, FAINT = range(4)
# Rows of `spread`.
STD, SCALE, STRETCH, INVERSE_STD = range(4)
# A loop's own sizes and arrays start here.
OWN_SIZE, OWN_ARRAY = 7, 9

_njit: Any = numba.njit
# Compiled into the loops that call it, and cached with them.
helper: Any = _njit(no_cpython_wrapper=True, **JIT_OPTIONS)


class Workspace(NamedTuple):
    """In float64, and laid out as `Spreads` and `Averages` are. Units are those of all groups."""

    unusual: Array
    state: Array
    mean: Array  # (units,)
    cov: Array  # (groups, m, m)
    spread: Array  # (4, units)
    pairs: Array  # (2, room)
    shift: Array  # (units,)
    values: Array  # (powers, legs + 1, units)
    hermite: Array  # (series_powers, state[ROWS], units), at the start of a larger array


class Bench(NamedTuple):
    """Launches loops on a workspace, which they find with `opened`."""

    run: Recorder
    space: Workspace
    active: int  # the units of a group that the activation acts on

    def launch(self, loop: Loop, sizes: Sequence[int] = (), arrays: Sequence[Array] = (), mixed: bool = False) -> None:
        """A `mixed` loop takes arrays in the machine's type."""
        space = self.space
        shared = *space.cov.shape[:2], space.pairs.shape[1], *space.values.shape[:2], len(space.hermite), self.active
        (self.run.launch if mixed else self.run.launch_in_double)(loop, [*shared, *sizes], [*space, *arrays])


@helper
def opened(sizes: Pointer, tables: Pointer) -> Any:
    """The fields of the workspace."""
    groups, m = sizes[0], sizes[1]
    units, state = groups * m, tables[1]
    return (
        tables[0],
        state,
        view(doubles(tables[2]), (units,)),
        view(doubles(tables[3]), (groups, m, m)),
        view(doubles(tables[4]), (4, units)),
        view(tables[5], (2, sizes[2])),
        view(doubles(tables[6]), (units,)),
        view(doubles(tables[7]), (sizes[3], sizes[4], units)),
        view(doubles(tables[8]), (sizes[5], state[ROWS], units)),
    )
