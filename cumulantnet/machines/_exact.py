"""The parity, AND and committee machines at saturation, in exact fractions."""

from fractions import Fraction
from math import comb

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.machines._decoders import output_by_count

# K fractions of about K bits each: memory grows as K^2 and time as K^3.
MAX_EXACT_UNITS = 20_001


def exact_correlations(machine: str, units: int, outputs: tuple[int, ...]) -> list[Fraction]:
    _require_size(units)
    form = {"parity": _parity, "and": _and, "committee": _committee}[machine]
    return _averaged([form(units, output) for output in outputs])


def exact_probabilities(machine: str, units: int, outputs: tuple[int, ...]) -> list[Fraction]:
    """The probability of one state in which 0, 1, .. K units are -1."""
    _require_size(units)
    return _averaged([_equal_shares(machine, units, output) for output in outputs])


def _require_size(units: int) -> None:
    if units > MAX_EXACT_UNITS:
        raise CumulantNetError(
            f"exact fractions are given up to K = {MAX_EXACT_UNITS}, not {units}: "
            "use machines.gamma_form or machines.large_k_limit"
        )


def _averaged(results: list[list[Fraction]]) -> list[Fraction]:
    return results[0] if len(results) == 1 else [(a + b) / 2 for a, b in zip(*results, strict=True)]


def _equal_shares(machine: str, units: int, output: int) -> list[Fraction]:
    """Legal states keep their 2^-K, and those at the decision boundary share the rest equally."""
    prior = Fraction(1, 2**units)
    legal = output_by_count(machine, units) == output
    if machine == "parity":
        share = 2 * prior
        return [share if allowed else Fraction(0) for allowed in legal]
    if machine == "committee":
        boundary, eliminated = (units - output) // 2, Fraction(1, 2)
    else:
        boundary, eliminated = (0, 1 - prior) if output == 1 else (1, prior)
    probabilities = [prior if allowed else Fraction(0) for allowed in legal]
    probabilities[boundary] += eliminated / comb(units, boundary)
    return probabilities


def _parity(units: int, output: int) -> list[Fraction]:
    return [Fraction(0)] * (units - 1) + [Fraction(output)]


def _and(units: int, output: int) -> list[Fraction]:
    if output == 1:
        return [Fraction(1)] * units
    first = Fraction(-2, units * 2**units)
    return [n * first for n in range(1, units + 1)]


def _committee(units: int, output: int) -> list[Fraction]:
    """Eqs. 7, 10 and 12. Both parts have the factor `ratio` = +-(n - 2)!! / ((K - 2) .. (K - n + 1))."""
    regular = Fraction(comb(units - 1, units // 2), 2**units)
    ratio = Fraction(1)
    values = []
    for n in range(1, units + 1, 2):
        extra = Fraction(n, 2 * units)
        values.append(ratio * (output * (regular + extra)))
        if n < units:
            values.append(ratio * -extra)
            ratio *= Fraction(-n, units - n - 1)
    return values
