"""The arrays that the launches of one activation's vertices share."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numba

from cumulantnet._base.jit import Function
from cumulantnet._support.numba_executor import JIT_OPTIONS, Array, Pointer
from cumulantnet._support.numba_lanes import view
from cumulantnet.runtime.backends.capture import Capturer, Loop, doubles

# Cached loops are renewed when the code of `opened` changes, and not when these numbers do.
# Entries of `state`: the length of the series or 0 until it is chosen; the rows that each power has in `hermite`; the
# number of close pairs; and whether a unit is faint.
TERMS, ROWS, PAIRS, FAINT = range(4)
# Rows of `spread`.
STD, SCALE, STRETCH, INVERSE_STD = range(4)
# Entries of `sizes`. A loop's own sizes and arrays come after those of the workspace.
GROUPS, WIDTH, ACTIVE = 0, 1, 6
OWN_SIZE, OWN_ARRAY = 7, 9

_njit: Any = numba.njit


def helper(function: Function) -> Function:
    """It is compiled into the loops that call it, and cached with them."""
    return cast(Function, _njit(no_cpython_wrapper=True, **JIT_OPTIONS)(function))


class Workspace(NamedTuple):
    """In float64, and laid out as `Spreads` and `Averages` are. Units are those of all groups."""

    unusual: Array
    state: Array
    mean: Array  # (units,)
    rho: Array  # (room,): of the close pairs
    spread: Array  # (4, units)
    pairs: Array  # (2, room)
    shift: Array  # (units,)
    values: Array  # (powers, legs + 1, units)
    hermite: Array  # (series_powers, state[ROWS], units), at the start of a larger array


class Bench(NamedTuple):
    """Launches loops on a workspace, which they find with `opened`."""

    run: Capturer
    space: Workspace
    groups: int
    width: int
    active: int  # the units of a group that the activation acts on

    def launch(self, loop: Loop, sizes: Sequence[int] = (), arrays: Sequence[Array] = (), mixed: bool = False) -> None:
        """A `mixed` loop takes arrays in the machine's type. Any other is compiled once for both types."""
        space, dtype = self.space, self.run.dtype if mixed else self.space.mean.dtype
        shared = self.groups, self.width, len(space.rho), *space.values.shape[:2], len(space.hermite), self.active
        self.run.launch_allocating(loop, [*shared, *sizes], [*space, *arrays], dtype)


@helper
def opened(sizes: Pointer, tables: Pointer) -> Any:
    """The fields of the workspace."""
    units, state = sizes[GROUPS] * sizes[WIDTH], tables[1]
    return (
        tables[0],
        state,
        view(doubles(tables[2]), (units,)),
        view(doubles(tables[3]), (state[PAIRS],)),
        view(doubles(tables[4]), (4, units)),
        view(tables[5], (2, sizes[2])),
        view(doubles(tables[6]), (units,)),
        view(doubles(tables[7]), (sizes[3], sizes[4], units)),
        view(doubles(tables[8]), (sizes[5], state[ROWS], units)),
    )
