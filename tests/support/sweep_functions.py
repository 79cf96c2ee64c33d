"""Functions for the sweep tests, in a light module that worker processes can import."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from cumulantnet import DivergenceError


def draw(seed, scale=1.0):
    return {"value": scale * np.random.default_rng(seed).normal(), "pair": np.array([seed, scale])}


def logged(seed, folder, scale=1.0):
    """Logs each call, and fails at the seed for which a file stop-SEED exists."""
    if Path(folder, f"stop-{seed}").exists():
        raise RuntimeError("stopped")
    with Path(folder, "calls").open("a") as file:
        file.write(f"{seed}\n")
    return draw(seed, scale)


def dying(seed, folder):
    """The first process to reach seed 5 is killed."""
    marker = Path(folder, "killed")
    if seed == 5 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return draw(seed)


def fragile(seed):
    if seed == 1:
        raise DivergenceError("overflow at step 3")
    return {"value": np.inf if seed == 2 else seed, "diverged": "negative" if seed == 3 else ""}


def threads(seed):
    return {"threads": os.environ["OMP_NUM_THREADS"], "process": os.getpid()}


def slow_beside_a_failure(seed, folder):
    """Seed 0 fails while seed 1 is under way."""
    Path(folder, f"started-{seed}").touch()
    while not Path(folder, "started-1").exists():
        time.sleep(0.01)
    if seed == 0:
        raise RuntimeError("stopped")
    time.sleep(0.3)
    return draw(seed)


def fatal(seed):
    os.kill(os.getpid(), signal.SIGKILL)
