"""Train tree machines on random patterns and measure the correlations of their hidden units (Eq. 1)."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.limits import require_at_most
from cumulantnet._base.progress import Task, progress
from cumulantnet.machines._checks import non_negative, whole
from cumulantnet.machines._decoders import (
    Decoder,
    Output,
    asked_outputs,
    checked_units,
    output_by_count,
    truth_table,
)
from cumulantnet.machines._exact import MAX_EXACT_UNITS
from cumulantnet.machines._sobol import Floats, mean_and_error

# Large steps early leave poor minima, and small steps late can settle. No fixed margin tried stored as much.
_FIRST_MARGIN, _LAST_MARGIN = 1.0, 0.02
# Each epoch reads every input of every pattern, and there are thousands of epochs.
_MOST_PATTERN_BITS = 2_000_000_000
_MOST_RUNS, _MOST_EPOCHS, _MOST_LOADS = 100_000, 1_000_000_000, 10_000


@dataclass(frozen=True, eq=False)
class Simulation:
    """Means over all runs, whether or not they stored every pattern. The first axis is the load."""

    loads: Floats  # patterns per coupling, after rounding to whole patterns
    correlations: Floats  # (loads, K): c_1 .. c_K
    error: Floats  # (loads, K): standard errors over the runs; NaN for a single run
    solved: Floats  # the fraction of runs that stored every pattern
    training_error: Floats  # the fraction of patterns left wrong


@dataclass(frozen=True, eq=False)
class _Task:
    units: int
    inputs: int  # of each unit
    decoder: NDArray[np.int8]  # the output by count of negative units, or by state
    by_count: bool
    outputs: tuple[int, ...]
    epochs: int


def simulate(
    decoder: Decoder,
    units: int,
    loads: float | Iterable[float],
    *,
    output: Output = None,
    inputs_per_unit: int = 100,
    runs: int = 5,
    epochs: int = 2000,
    seed: int = 0,
) -> Simulation:
    """Train `runs` tree machines with spherical couplings at each load, by least action, and measure c_n.

    `decoder` and `output` are as for `distribution`; with "both", each pattern's output is drawn at random.
    Training ends when every pattern is stored, or after `epochs` passes. For a named machine c_n is the mean
    over all sets of n units (Eq. 2), and otherwise that of the first n.
    """
    from cumulantnet.runtime.base.memory import require_memory

    units, outputs = checked_units(decoder, units), asked_outputs(decoder, output)
    require_at_most(units, MAX_EXACT_UNITS, "units")
    inputs = whole(inputs_per_unit, "inputs_per_unit", 2, _MOST_PATTERN_BITS)
    runs, epochs = whole(runs, "runs", most=_MOST_RUNS), whole(epochs, "epochs", most=_MOST_EPOCHS)
    seed = whole(seed, "seed", 0)
    counts = _pattern_counts(loads, units * inputs)
    advice = "lower the load, the units or inputs_per_unit"
    size = "the size of the patterns, load times (units times inputs_per_unit) squared,"
    require_at_most(max(counts) * units * inputs, _MOST_PATTERN_BITS, size, advice)
    nbytes = max(counts) * units * (inputs + 32) + 16 * units * inputs
    require_memory(nbytes, f"{max(counts)} patterns", advice)
    table = output_by_count(decoder, units) if isinstance(decoder, str) else truth_table(decoder, units, outputs)
    task = _Task(units, inputs, table, isinstance(decoder, str), outputs, epochs)

    # A run's stream depends on its own load only, so adding a load changes no other result.
    with progress("Training machines", runs * epochs * sum(counts)) as shown:
        results = [
            [_run(task, count, np.random.default_rng([seed, count, run]), shown) for count in counts]
            for run in range(runs)
        ]
    measured = np.array([[values for values, _ in row] for row in results])
    wrong = np.array([[fraction for _, fraction in row] for row in results])
    mean, error = mean_and_error(measured) if runs > 1 else (measured[0], np.full_like(measured[0], np.nan))
    return Simulation(np.array(counts) / (units * inputs), mean, error, (wrong == 0).mean(axis=0), wrong.mean(axis=0))


def _pattern_counts(loads: Any, couplings: int) -> list[int]:
    is_list = np.iterable(loads) and not isinstance(loads, str)
    listed = list(itertools.islice(loads, _MOST_LOADS + 1)) if is_list else [loads]
    if len(listed) > _MOST_LOADS:
        raise CumulantNetError(f"the number of loads is above the limit of {_MOST_LOADS:,}")
    if not listed:
        raise CumulantNetError("give at least one load")
    counts = []
    for load in listed:
        patterns = non_negative(load, "a load") * couplings
        if not 0.5 < patterns < math.inf:
            raise CumulantNetError(f"a load must be finite and give {couplings} couplings a pattern, not {load}")
        counts.append(round(patterns))
    return counts


def _run(task: _Task, count: int, generator: np.random.Generator, shown: Task) -> tuple[Floats, float]:
    """One machine's correlations, and the fraction of its patterns that are wrong."""
    from cumulantnet.machines._learning import train_epoch

    patterns = generator.integers(2, size=(count, task.units, task.inputs), dtype=np.int8)
    patterns *= 2
    patterns -= 1
    targets = generator.choice(np.array(task.outputs, dtype=np.int8), count)
    couplings = generator.standard_normal((task.units, task.inputs), dtype=np.float32)
    couplings *= math.sqrt(task.inputs) / np.linalg.norm(couplings, axis=1, keepdims=True)
    for epoch in range(task.epochs):
        margin = _FIRST_MARGIN * (_LAST_MARGIN / _FIRST_MARGIN) ** (epoch / task.epochs)
        order = generator.permutation(count)
        if not train_epoch(couplings, patterns, targets, order, task.decoder, task.by_count, margin):
            shown.advance(count * (task.epochs - epoch))
            break
        shown.advance(count)

    negative = np.einsum("pki,ki->pk", patterns, couplings) < 0
    if task.by_count:
        index = negative.sum(axis=1)
        values = _mean_over_sets(index, task.units)
    else:
        index = negative @ 2 ** np.arange(task.units)[::-1]
        values = np.cumprod(np.where(negative, -1, 1), axis=1).mean(axis=0)
    return values, float(np.mean(task.decoder[index] != targets))


def _mean_over_sets(negative_counts: NDArray[Any], units: int) -> Floats:
    """c_1 .. c_K over all sets of units, from each pattern's count m of negative units.

    The sum over sets of n is the coefficient of x^n in (1 - x)^m (1 + x)^(K - m), a Krawtchouk polynomial.
    Its recurrence is unstable in floats, so it runs on Python's integers.
    """
    counts, repeats = (part.astype(object) for part in np.unique(negative_counts, return_counts=True))
    vote = units - 2 * counts
    previous, current, sets = np.ones_like(vote), vote, units
    values = np.empty(units)
    for n in range(1, units + 1):
        values[n - 1] = repeats @ current / (sets * len(negative_counts))
        previous, current = current, (vote * current - (units - n + 1) * previous) // (n + 1)
        sets = sets * (units - n) // (n + 1)
    return values
