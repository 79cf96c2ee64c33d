"""Decoders: the Boolean function between the hidden units and the output.

States are numbered as in `itertools.product((+1, -1), repeat=K)`: unit 1 is the top bit, and a set bit is -1.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.machines._checks import whole

State = tuple[int, ...]
Decoder = str | Callable[[State], Any] | Mapping[State, int] | Sequence[int] | NDArray[Any]
Output = int | Literal["both"] | None

MACHINES = ("parity", "and", "committee")
MAX_TABLE_UNITS = 16
_MOST_UNITS = 10**15  # a float still tells K from K + 1


def states(units: int) -> Iterator[State]:
    return itertools.product((1, -1), repeat=units)


def negative_counts(units: int) -> NDArray[np.intp]:
    """How many units are -1 in each state."""
    return np.bitwise_count(np.arange(2**units)).astype(np.intp)


def checked_machine(machine: object) -> str:
    if not isinstance(machine, str) or machine not in MACHINES:
        raise CumulantNetError(f"unknown machine {machine!r}: choose parity, and or committee")
    return machine


def checked_units(decoder: Decoder, units: object) -> int:
    count = whole(units, "the number of hidden units K", most=_MOST_UNITS)
    if isinstance(decoder, str) and checked_machine(decoder) == "committee" and count % 2 == 0:
        raise CumulantNetError(f"the committee needs an odd number of units K, or its vote can tie: got {count}")
    return count


def asked_outputs(decoder: Decoder, output: Output) -> tuple[int, ...]:
    """The outputs to average over. The default is the letter's: both for AND, otherwise +1."""
    if output is None:
        output = "both" if isinstance(decoder, str) and decoder == "and" else 1
    if isinstance(output, str) and output == "both":
        return (1, -1)
    if not _is_sign(output):
        raise CumulantNetError(f"output must be +1, -1 or 'both', not {output!r}")
    return (int(output),)


def output_by_count(machine: str, units: int) -> NDArray[np.int8]:
    """A named machine's output when 0, 1, .. K units are -1."""
    negative = np.arange(units + 1)
    positive = {"parity": negative % 2 == 0, "and": negative == 0, "committee": 2 * negative < units}
    return np.where(positive[machine], 1, -1).astype(np.int8)


def require_table(units: int) -> None:
    if units > MAX_TABLE_UNITS:
        raise CumulantNetError(
            f"K = {units} has 2^{units} states; the largest K that is handled state by state is "
            f"{MAX_TABLE_UNITS}. For a larger parity, and or committee machine at saturation, "
            "pass its name to correlations or distribution_by_count"
        )


def truth_table(decoder: Decoder, units: int, outputs: tuple[int, ...]) -> NDArray[np.int8]:
    """The output in each state. Every one of `outputs` must occur."""
    require_table(units)
    if isinstance(decoder, str):
        return output_by_count(decoder, units)[negative_counts(units)]
    values = _values(decoder, units)
    for state, value in zip(states(units), values, strict=True):
        if not _is_sign(value):
            raise CumulantNetError(f"a decoder must give +1 or -1, but gives {value!r} for {state}")
    for output in outputs:
        if output not in values:
            raise CumulantNetError(f"the decoder never gives the output {output:+d}, so no state is legal")
    return np.array(values, dtype=np.int8)


def _is_sign(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) in (1, -1)


def _values(decoder: Decoder, units: int) -> list[Any]:
    if callable(decoder):
        return [_call(decoder, state) for state in states(units)]
    if not isinstance(decoder, Mapping | Sequence | np.ndarray):
        raise CumulantNetError(
            f"a decoder is a machine's name, a function or a truth table, not {type(decoder).__name__}"
        )
    entries = decoder.size if isinstance(decoder, np.ndarray) else len(decoder)
    if entries != 2**units:
        raise CumulantNetError(f"a truth table for K = {units} needs {2**units} entries, not {entries}")
    if not isinstance(decoder, Mapping):
        return list(decoder.flat if isinstance(decoder, np.ndarray) else decoder)
    for state in states(units):
        if state not in decoder:
            raise CumulantNetError(f"the truth table has no entry for {state}")
    return [decoder[state] for state in states(units)]


def _call(decoder: Callable[[State], Any], state: State) -> Any:
    try:
        return decoder(state)
    except Exception as error:
        raise CumulantNetError(f"the decoder failed on {state}: {error!r}") from error
