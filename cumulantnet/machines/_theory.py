"""The public face of the theory: exact where the letter has a closed form, Eq. 4 elsewhere."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import progress
from cumulantnet.machines._checks import non_negative, whole
from cumulantnet.machines._decoders import (
    Decoder,
    Output,
    State,
    asked_outputs,
    checked_machine,
    checked_units,
    negative_counts,
    require_table,
    states,
    truth_table,
)
from cumulantnet.machines._exact import exact_correlations, exact_probabilities
from cumulantnet.machines._sobol import Floats, checked_points, mean_and_error

MAX_SADDLE_UNITS = 11


class Distribution(dict[State, Any]):
    """Every state's probability. `error` holds the standard errors, which are zero for fractions."""

    error: dict[State, float]


class Correlations(list[Any]):
    """c_1 .. c_K. `error` holds the standard errors, which are zero for fractions."""

    error: list[float]


def distribution(
    decoder: Decoder,
    units: int,
    *,
    output: Output = None,
    Q: float | None = None,
    load: float | None = None,
    points: int | None = None,
    seed: int = 0,
) -> Distribution:
    """The probability of each internal representation, {(+1, -1, -1): probability, ...}, for up to 16 units.

    `decoder` is "parity", "and" or "committee", a function from a state to +1 or -1, or a truth table: a
    mapping from states, or 2^K values in the order of `itertools.product((+1, -1), repeat=K)`.
    `output` is +1, -1 or "both"; the default is the letter's, "both" for "and" and otherwise +1.

    The result is at saturation unless `Q` = sqrt(q / (1 - q)) is given, or, for a named machine of up to
    11 units, the `load` in patterns per coupling. A named machine at saturation gives Fractions. Anything
    else is Eq. 4 integrated over `points` quasi-random points, with standard errors in the result's `error`.
    """
    units, outputs = checked_units(decoder, units), asked_outputs(decoder, output)
    require_table(units)
    if isinstance(decoder, str) and _is_saturated(Q, load):
        by_count = exact_probabilities(decoder, units, outputs)
        values, errors = [by_count[count] for count in negative_counts(units)], [0.0] * 2**units
    else:
        values, errors = _listed(_integrate(decoder, units, outputs, Q, load, points, seed))
    result = Distribution(zip(states(units), values, strict=True))
    result.error = dict(zip(result, errors, strict=True))
    return result


def correlations(
    decoder: Decoder,
    units: int,
    *,
    output: Output = None,
    Q: float | None = None,
    load: float | None = None,
    points: int | None = None,
    seed: int = 0,
) -> Correlations:
    """[c_1 .. c_K], where c_n is the mean product of the first n units (Eq. 1).

    The arguments are those of `distribution`. A named machine at saturation may have up to 20,001 units.
    """
    units, outputs = checked_units(decoder, units), asked_outputs(decoder, output)
    if isinstance(decoder, str) and _is_saturated(Q, load):
        values, errors = exact_correlations(decoder, units, outputs), [0.0] * units
    else:
        replicas = _integrate(decoder, units, outputs, Q, load, points, seed)
        values, errors = _listed(replicas @ np.cumprod(list(states(units)), axis=1))
    result = Correlations(values)
    result.error = errors
    return result


def distribution_by_count(machine: str, units: int, *, output: Output = None) -> list[Fraction]:
    """A named machine's distribution at saturation, for up to 20,001 units.

    Entry m, from 0 to K, is the probability of each one of the C(K, m) states in which m units are -1.
    """
    units = checked_units(checked_machine(machine), units)
    return exact_probabilities(machine, units, asked_outputs(machine, output))


def capacity(machine: str, units: int, *, output: Output = None) -> float:
    """The load at which a named machine saturates under replica symmetry.

    Where that symmetry breaks, as it does for the committee and for parity, the true capacity is lower.
    """
    from cumulantnet.machines._replica import saturation_load

    units, outputs = checked_units(checked_machine(machine), units), asked_outputs(machine, output)
    return saturation_load(machine, units, outputs)


def _is_saturated(q: float | None, load: float | None) -> bool:
    return load is None and (q is None or non_negative(q, "Q") == math.inf)


def _listed(replicas: Floats) -> list[Any]:
    return [part.tolist() for part in mean_and_error(replicas)]


def _integrate(
    decoder: Decoder,
    units: int,
    outputs: tuple[int, ...],
    q: float | None,
    load: float | None,
    points: int | None,
    seed: int,
) -> Floats:
    from cumulantnet.machines._replica import default_points, state_probabilities

    table = truth_table(decoder, units, outputs)
    points = default_points(units) if points is None else checked_points(points)
    seed = whole(seed, "seed", 0)
    if load is None:
        q = math.inf if q is None else non_negative(q, "Q")
    elif q is not None:
        raise CumulantNetError("give Q or load, not both: each fixes the other")
    elif not isinstance(decoder, str):
        raise CumulantNetError("load needs a named machine, whose units share one overlap: give Q instead")
    else:
        q = _q_at_load(decoder, units, outputs, non_negative(load, "load"), seed)
    return state_probabilities(table, outputs, q, points, seed)


def _q_at_load(machine: str, units: int, outputs: tuple[int, ...], load: float, seed: int) -> float:
    from cumulantnet.machines._replica import default_points, saddle_point

    if machine == "parity":
        return 0.0  # its saddle point has several branches, but every Q gives the same distribution
    if units > MAX_SADDLE_UNITS:
        raise CumulantNetError(f"the saddle point is solved for up to K = {MAX_SADDLE_UNITS}, not {units}")
    with progress("Solving for the saddle point"):
        return saddle_point(truth_table(machine, units, outputs), outputs, load, default_points(units) // 8, seed)
