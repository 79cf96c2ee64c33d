"""Runs a trainer in chunks of steps, and reports its progress and its failures."""

import time
from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base import progress as display
from cumulantnet._base.errors import DivergenceError
from cumulantnet.runtime.base.checks import whole_number
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.propagation.schedule import Schedule
from cumulantnet.runtime.propagation.validity import invalid
from cumulantnet.runtime.training.trainers import Trainer

# Python sees Ctrl-C and draws progress between chunks.
_CHUNK_SECONDS = 0.05


def run_steps(
    make_trainer: Callable[[], Trainer],
    snapshot: Callable[[], NDArray[np.floating]],
    steps: int,
    progress: bool,
    snapshot_every: int | None,
    method: str,
    schedule: Schedule | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.floating] | None]:
    """The loss before each step, and the snapshots."""
    every = steps + 1 if snapshot_every is None else whole_number(snapshot_every, "snapshot_every")

    # One block each: small arrays kept from every chunk split the heap's free blocks, so that it grows with the steps.
    losses, snapshots = array("d"), None
    if snapshot_every:
        first, taken = snapshot(), steps // every + 1
        require_memory(taken * first.nbytes, f"keeping {taken:,} snapshots", "Raise snapshot_every.")
        snapshots = np.tile(first, (taken, 1))
    done, chunk = 0, 1
    with display.progress(f"Preparing to train on {method}", steps, shown=progress) as task:
        trainer = make_trainer()
        while done < steps:
            count, start = min(chunk, steps - done, every - done % every), time.perf_counter()
            outcome = trainer.advance(count, is_last=done + count == steps)
            done += len(outcome.losses)
            if outcome.negative_at and schedule:
                raise invalid(
                    schedule, f"training stopped at step {done}: a variance {outcome.negative_at} is negative"
                )
            if outcome.failed:
                advice = "The model keeps its last finite weights. " if done else ""
                advice += "Lower the learning rate, scale the inputs down, or use float64."
                raise DivergenceError(f"the loss is not finite at step {done}. {advice}")
            losses.frombytes(outcome.losses.tobytes())
            if snapshots is not None and done % every == 0:
                snapshots[done // every] = snapshot()
            task.done, task.description = done, f"Training on {method}, loss {outcome.losses[-1]:.4g}"
            chunk = max(1, int(count * _CHUNK_SECONDS / max(time.perf_counter() - start, 1e-6)))
    return np.array(losses), snapshots
