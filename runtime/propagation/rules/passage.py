"""What the lowering of every kind of vertex takes and gives."""

from collections.abc import Callable
from typing import NamedTuple

from cumulantnet.runtime.propagation.program import Value
from cumulantnet.runtime.propagation.schedule import Block
from cumulantnet.runtime.propagation.storage.state import State, Through


class Passed(NamedTuple):
    state: State  # after the vertex
    entering_cov: Value | None = None  # the dense covariance before it, where that was formed


# Takes the state before the block's linear map, so that it can ask that map for only what it reads.
Passage = Callable[[Block, State, Through], Passed]
